"""Tests that need a GPU. `make test-gpu` runs them together with test_parity.py."""

import functools
import json
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cnf_jax
from tests.helpers import run_python
from tests.kernels.parity import compute_results, create_case

pytestmark = pytest.mark.gpu

# Large enough for every block size of `block_sizes.py`.
LARGE_CASES = {
    "dense": ({"channels": (24, 128, 72), "residual": True}, (48, 33, 30, 3)),
    "band": ({"channels": 160, "scales": 2, "connectivity": "sparse"}, (32, 32, 32, 3)),
    "volume": ({"channels": (8, 16), "task": "segmentation"}, (2, 21, 40, 32, 1)),
}
_TRAIN_SCRIPT = """
import json, os, signal, sys
import pytest, cnf_jax
from tests.helpers import call_at_step, create_bar_dataset
config, workdir, stop_step = json.loads(sys.argv[1])
call_at_step(pytest.MonkeyPatch(), stop_step, lambda: os.kill(os.getpid(), signal.SIGTERM))
cnf_jax.train(config, workdir, create_bar_dataset(("mask",), train=256, size=24))
"""


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def compute_on_cpu(model, variables, x):
    with jax.default_device(jax.devices("cpu")[0]):
        return compute_results(model.clone(lowering="cpu"), variables, x)


@pytest.mark.parametrize("name", LARGE_CASES)
def test_bfloat16_kernel_error_is_comparable_to_xla(name):
    model, variables, x = create_case("fabric", *LARGE_CASES[name])
    expected, (dtype, options) = compute_on_cpu(model, variables, x), cnf_jax.choose_execution("bfloat16")
    fused, unfused = (
        compute_results(model.clone(lowering=lowering, dtype=dtype), variables, x, options)
        for lowering in ("triton", "accelerator")
    )
    for (path, expected_leaf), *results in zip(
        jax.tree.leaves_with_path(expected), *map(jax.tree.leaves, (fused, unfused)), strict=True
    ):
        fused_error, unfused_error = (compute_relative_error(result, expected_leaf) for result in results)
        assert fused_error < min(0.5, 2 * unfused_error + 0.01), jax.tree_util.keystr(path)


def test_float32_is_not_tf32():
    model, variables, x = create_case("fabric", {"layers": 2, "channels": 64, "scales": 2}, (64, 8, 8, 64))
    with jax.default_matmul_precision(None):
        logits = compute_results(model, variables, x, cnf_jax.choose_execution("float32").compiler_options)[1][0]
    assert compute_relative_error(logits, compute_on_cpu(model, variables, x)[1][0]) < 1e-5  # TF32 gives about 3e-4


def test_feature_map_larger_than_int32_range_is_indexed_correctly():
    model, variables, x = create_case("fabric", {"layers": 2, "channels": 64, "scales": 1}, (1, 24, 24, 32, 1))
    model, batch_size = model.clone(lowering="triton", dtype=jnp.bfloat16), 2048
    assert batch_size * x.size * 64 > 2**31

    @functools.partial(jax.jit, static_argnums=0)
    def differentiate(copy_count, params):
        """Repeats `x` `copy_count` times, which changes neither the batch statistics nor the gradients."""

        def compute_loss(params):
            batch = jnp.repeat(x, copy_count, axis=0)
            logits, _ = model.apply(variables | {"params": params}, batch, True, mutable=["batch_stats"])
            return jnp.sin(logits).mean(), logits[-1]

        return jax.grad(compute_loss, has_aux=True)(params)

    actual, expected = (jax.device_get(differentiate(count, variables["params"])) for count in (batch_size, 1))
    assert max(jax.tree.leaves(jax.tree.map(compute_relative_error, actual, expected))) < 0.1


@pytest.mark.parametrize("lowering", ["accelerator", "triton"])
def test_resume_in_new_process_is_bitwise_identical(lowering, tmp_path):
    config = {
        "model": {"layers": 3, "channels": 32, "scales": 2, "connectivity": "sparse", "lowering": lowering},
        "train": {"steps": 40, "batch_size": 32},
        "augment": {"shift": 2, "flip": True},
        "evaluate": {"every_epochs": 100, "test": False},
        "log": {"tensorboard": False, "every_steps": 10},
    }

    def run_training(name, stop_step=None):
        arguments = json.dumps([config, str(tmp_path / name), stop_step])
        return run_python(
            "-c", _TRAIN_SCRIPT, arguments, JAX_ENABLE_COMPILATION_CACHE="false"
        )  # so each process compiles

    with ThreadPoolExecutor() as pool:
        uninterrupted = pool.submit(run_training, "uninterrupted")
        assert "Stopped and saved at step 20" in run_training("resumed", stop_step=20).stderr
        for process in (run_training("resumed"), uninterrupted.result()):
            assert process.returncode == 0, process.stderr
    assert json.loads((tmp_path / "resumed/result.json").read_text())["resumed_from"] == 20
    jax.tree.map(
        np.testing.assert_array_equal, *(cnf_jax.load(tmp_path / run).variables for run in ("resumed", "uninterrupted"))
    )
