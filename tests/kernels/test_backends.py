"""Tests the choice between the Triton and XLA backends, and the launch count of a fused layer."""

import jax
import jax.numpy as jnp
import pytest

from cnf_jax import UserError, create_model
from cnf_jax.fabric import backends
from cnf_jax.fabric.lowerings.triton import launch

pytest.importorskip("triton")


def get_backend_name(shape=(4, 8, 8, 3), dtype="bfloat16", params=(), batch_stats=(), **options):
    spec = create_model("fabric", **options).create_fabric_spec(shape[1:])
    x = jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))
    backend = backends.choose_backend(spec, spec.topology.layer_groups[1], dict(params), dict(batch_stats), x, True)
    return type(backend).__name__


@pytest.fixture
def mock_h100(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(launch, "get_compute_capability", lambda: 90)
    monkeypatch.setattr(launch, "is_installed", lambda: True)


@pytest.mark.parametrize(
    "arguments",
    [
        {"node": "maxout"},
        {"norm": "group"},
        {"drop_connect": 0.1},
        {"dtype": "float16"},
        {"params": {"gates": {}}},
        {"batch_stats": {"scale_0": {"frozen": True}}},
        {"shape": (2, 1024, 1024, 1024, 1)},
    ],
    ids=str,
)
def test_unsupported_options_fall_back_to_xla(arguments, mock_h100):
    assert get_backend_name(lowering="triton") == "TritonBackend"
    assert get_backend_name(lowering="triton", **arguments) == "XlaBackend"


def test_tpu_falls_back_to_xla(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert get_backend_name(lowering="triton") == "XlaBackend"


def test_missing_cuda_extra_raises_error_only_for_triton_lowering(mock_h100, monkeypatch):
    monkeypatch.setattr(launch, "is_installed", lambda: False)
    assert get_backend_name() == "XlaBackend"
    with pytest.raises(UserError, match=r"\[cuda\]"):
        get_backend_name(lowering="triton")


@pytest.mark.parametrize(
    ("options", "launch_count"), [({"channels": 32}, 9), ({"channels": (16, 64, 128), "residual": True}, 12)], ids=str
)
def test_middle_layer_launch_count(options, launch_count):
    from jax.extend.core import jaxprs_in_params

    def count_launches(jaxpr):
        return sum(
            (equation.primitive.name == "custom_vmap_call")
            or equation.params.get("length", 1) * sum(map(count_launches, jaxprs_in_params(equation.params)))
            for equation in jaxpr.eqns
        )

    def trace_step(layers):
        model = create_model("fabric", layers=layers, lowering="triton", **options)
        x = jax.ShapeDtypeStruct((4, 4, 4, 3), jnp.float32)
        variables = jax.eval_shape(model.clone(lowering="reference").init, jax.random.key(0), x)
        step = jax.grad(lambda variables, x: model.apply(variables, x, True, mutable=["batch_stats"])[0].sum())
        return jax.make_jaxpr(step)(variables, x).jaxpr

    assert count_launches(trace_step(5)) - count_launches(trace_step(4)) == launch_count
