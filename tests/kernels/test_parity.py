"""Compares the fused kernels with `lowering="reference"`, in Triton's interpreter or on a GPU (`make test-gpu`)."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cnf_jax import create_model
from cnf_jax.fabric.lowerings.triton import block_sizes
from tests.helpers import assert_trees_close, create_random_variables, run_python
from tests.kernels.parity import CASES, compute_results, create_case

pytest.importorskip("triton")

QUICK_CASES = {("band", True), ("pruned", True), ("pruned", False)}
_TWO_DEVICES_SCRIPT = """
import jax
from cnf_jax.runtime import hardware
from tests.kernels.parity import compute_results, create_case
from tests.helpers import assert_trees_close
model, variables, x = create_case("fabric", {"layers": 2, "channels": 4, "scales": 2, "residual": True}, (6, 2, 1))
x[:3] += 2  # the devices' means differ
expected = compute_results(model.clone(lowering="reference"), variables, x)
_, batch_sharding = hardware.get_shardings()
with hardware.configure_tracing(model.dtype, batch_sharding.mesh):
    fused, x = model.clone(lowering="triton"), jax.device_put(x, batch_sharding)
    assert "shard_map" in str(jax.make_jaxpr(fused.apply)(variables, x))
    assert_trees_close(compute_results(fused, variables, x), expected)
"""


def assert_matches_reference(model, variables, x, train):
    actual, expected = (
        compute_results(model.clone(lowering=name), variables, x, train=train) for name in ("triton", "reference")
    )
    assert_trees_close(actual, expected)


@pytest.mark.parametrize(
    ("name", "train"),
    [
        pytest.param(name, train, marks=() if (name, train) in QUICK_CASES else pytest.mark.slow)
        for name in CASES
        for train in (True, False)
    ],
)
def test_outputs_statistics_and_gradients_match_reference(name, train):
    assert_matches_reference(*create_case(*CASES[name]), train)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dense", "odd-widths-1d"])
def test_gpu_block_sizes_match_reference(name, monkeypatch):
    monkeypatch.setattr(block_sizes, "is_interpreted", lambda: False)
    jax.clear_caches()  # a cached stage would keep the interpreter's block sizes
    assert_matches_reference(*create_case(*CASES[name]), train=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dense", "band"])
def test_multiple_blocks_and_chunks_match_reference(name, monkeypatch):
    small_blocks = block_sizes.Tiling(16, 16, 16, chunk_rows=16)
    monkeypatch.setattr(block_sizes, "choose_convolution_tiling", lambda *_: small_blocks)
    monkeypatch.setattr(block_sizes, "choose_weight_gradient_tiling", lambda *_: small_blocks)
    monkeypatch.setattr(block_sizes, "choose_norm_tiling", lambda *_: small_blocks)
    model_name, options, (_, *shape) = CASES[name]
    assert_matches_reference(*create_case(model_name, options, (9, *shape)), train=True)


def test_variance_is_accurate_with_large_mean():
    model = create_model("fabric", layers=2, channels=8, scales=1, lowering="triton")
    variables = create_random_variables(model, (1, 1))
    x = (1e4 + np.random.RandomState(0).normal(size=(200, 1, 1))).astype(np.float32)
    variables["params"]["stem"]["kernel"][:] = 1
    variables["batch_stats"]["layers_0_to_0"]["scale_0"]["batches"][:] = 0  # so this batch replaces the averages
    _, updated = model.apply(variables, x, train=True, mutable=["batch_stats"])
    variance = updated["batch_stats"]["layers_0_to_0"]["scale_0"]["variance"]
    np.testing.assert_allclose(variance, x.astype(np.float64).var(ddof=1), rtol=1e-3)


def test_vmap_and_bfloat16_work_and_nan_propagates():
    model, variables, x = create_case("fabric", {"layers": 2, "channels": 8, "scales": 1}, (3, 4, 1))
    x = np.stack([x, np.full_like(x, np.nan)])
    logits = jax.vmap(model.clone(lowering="triton", dtype=jnp.bfloat16).apply, (None, 0))(variables, x)
    assert_trees_close(logits[0], model.apply(variables, x[0]), 2e-2)
    assert np.isnan(logits[1]).all()


@pytest.mark.slow
def test_two_devices_use_global_batch_statistics():
    process = run_python("-c", _TWO_DEVICES_SCRIPT, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2", TRITON_INTERPRET="1")
    assert process.returncode == 0, process.stderr


@pytest.mark.slow
def test_quickstart_losses_match_reference(tmp_path):
    pytest.importorskip("ml_collections")

    def collect_losses(lowering):
        overrides = {"model.lowering": lowering, "train.steps": 3, "train.batch_size": 16, "train.precision": "float32"}
        overrides |= {"log.every_steps": 1, "log.tensorboard": False, "evaluate.test": False}
        flags = [f"--config.{key}={value}" for key, value in overrides.items()]
        process = run_python(
            "-m", "cnf_jax.cli", "train", "--config=quickstart", f"--workdir={tmp_path / lowering}", *flags
        )
        assert process.returncode == 0, process.stderr
        rows = [json.loads(line) for line in (tmp_path / lowering / "metrics.jsonl").read_text().splitlines()]
        return [*(row["loss"] for row in rows), rows[-1]["validation"]["loss"]]

    expected = collect_losses("reference")
    assert len(expected) == 4
    for lowering in ("accelerator", "triton"):
        np.testing.assert_allclose(collect_losses(lowering), expected, rtol=1e-3)
