import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cnf_jax.fabric import lowerings, norms, rules
from cnf_jax.fabric.activation import ActivationSpec, apply_norm_activation
from tests.helpers import assert_trees_close

RANDOM = np.random.RandomState(0)
X, SKIP, COTANGENT = RANDOM.normal(1, 2, (3, 6, 5, 4, 12)).astype(np.float32)
PARAMS = {name: RANDOM.normal(size=12).astype(np.float32) for name in ("scale", "offset")}
BATCH_STATS = {"mean": PARAMS["offset"], "variance": np.square(PARAMS["scale"]) + 1, "batches": np.float32(4)}


@functools.partial(jax.jit, static_argnums=0)
def compute_outputs_and_gradients(spec, x, skip):
    def apply(params, x, skip):
        y, batch_stats = apply_norm_activation(
            spec, {}, params, BATCH_STATS, *lowerings.convert_to_backend_layout((x, skip), spec.lowering)
        )
        return lowerings.convert_to_batch_first(y, spec.lowering), batch_stats

    y, vjp, batch_stats = jax.vjp(apply, PARAMS, x, skip, has_aux=True)
    return jax.tree.map(lambda leaf: leaf.astype(jnp.float32), (y, batch_stats, vjp(COTANGENT.astype(y.dtype))))


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 2e-2)])
@pytest.mark.parametrize(
    ("norm", "train", "function", "skip"),
    [
        ("batch", True, rules.relu, None),
        ("batch", True, rules.relu, SKIP),
        ("batch", True, rules.identity, SKIP),
        ("batch", False, rules.relu, SKIP),
        ("none", True, rules.relu, None),
        ("group", True, rules.relu, SKIP),
    ],
)
def test_cpu_lowering_matches_reference_outputs_and_gradients(norm, train, function, skip, dtype, tolerance):
    maps = jax.tree.map(lambda x: jnp.asarray(x, dtype), (X, skip))
    float32_maps = jax.tree.map(lambda x: x.astype(jnp.float32), maps)
    actual = compute_outputs_and_gradients(ActivationSpec("cpu", norm, train, function), *maps)
    assert_trees_close(
        actual,
        compute_outputs_and_gradients(ActivationSpec("reference", norm, train, function), *float32_maps),
        tolerance,
    )


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("std", [0, 0.01, 8])
def test_variance_error_with_large_mean_is_bounded_by_dtype_rounding(dtype, std):
    x = jnp.asarray(1000.1 + std * X, dtype)
    y, batch_stats = apply_norm_activation(
        ActivationSpec("cpu", "batch", True), {}, PARAMS, norms.init_batch_stats(12), x, None
    )
    assert np.isfinite(np.asarray(y, np.float32)).all() and (batch_stats["variance"] >= 0).all()
    rounding_variance = (1000 * float(jnp.finfo(dtype).eps) / 2) ** 2 / 12
    expected = np.asarray(x, np.float64).var((0, 1, 2), ddof=1)
    np.testing.assert_allclose(batch_stats["variance"], expected, rtol=1e-2, atol=max(rounding_variance, norms.EPSILON))


@pytest.mark.parametrize("frozen", [False, True])
def test_frozen_norm_uses_running_statistics_in_training(frozen):
    def apply(train, batch_stats):
        return apply_norm_activation(ActivationSpec("cpu", "batch", train), {}, PARAMS, batch_stats, X, None)

    assert_trees_close(apply(True, BATCH_STATS | {"frozen": frozen}), apply(not frozen, BATCH_STATS))
