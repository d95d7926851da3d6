"""Streaming, patches and `train.keep=best`, through `train`."""

import os
import signal

import pytest

import cnf_jax
from cnf_jax.runtime.signals import RunInterrupted
from tests.helpers import assert_trees_close, call_at_step, create_bar_dataset, create_tiny_config, run_python
from tests.subprocess_jobs import create_lazy_bar_dataset, read_result, read_rows


def test_streamed_data_trains_same_model_as_arrays(finished_run, tmp_path):
    result = cnf_jax.train(create_tiny_config(), tmp_path, create_lazy_bar_dataset())
    assert result["test"] == pytest.approx(read_result(finished_run)["test"], rel=1e-4)
    assert_trees_close(cnf_jax.load(tmp_path).variables, cnf_jax.load(finished_run).variables)


def test_best_weights_are_stored_and_restored_after_interruption(tmp_path, monkeypatch):
    """The validation masks are inverted, so training lowers their score and an early step is the best."""
    dataset = create_bar_dataset(("mask",), train=16, size=8)
    dataset.validation["mask"] = 1 - dataset.validation["mask"]
    train = {"epochs": 6, "patch_size": 4, "keep": "best"}
    config = create_tiny_config(
        model={"scales": 1}, train=train, augment={"preset": "light"}, loss={"dice": 1}, log={"every_steps": 2}
    )
    result = cnf_jax.train(config, tmp_path / "reference", dataset)
    rows = read_rows(tmp_path / "reference")
    best_row = max((row for row in rows if "validation" in row), key=lambda row: row["validation"]["accuracy"])
    assert result["best_step"] == best_row["step"] < 18 < result["steps"]
    trained = cnf_jax.load(tmp_path / "reference")
    assert cnf_jax.evaluate(trained, dataset.validation, precision="float32") == best_row["validation"]

    call_at_step(monkeypatch, 18, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(RunInterrupted):
        cnf_jax.train(config, tmp_path / "resumed", dataset)
    cnf_jax.train(config, tmp_path / "resumed", dataset)
    assert (tmp_path / "resumed/metrics.jsonl").read_text() == (tmp_path / "reference/metrics.jsonl").read_text()
    assert_trees_close(cnf_jax.load(tmp_path / "resumed").variables, trained.variables, 0)


@pytest.mark.slow
@pytest.mark.parametrize("device_count", ["2", "3"])
def test_streamed_patches_train_same_model_on_several_devices(device_count, tmp_path):
    config = create_tiny_config(train={"steps": 4, "patch_size": 4}, optimizer={"name": "sgd"})
    script = f"""
import cnf_jax, tests.helpers
cnf_jax.train({config}, {str(tmp_path / "many")!r}, tests.helpers.create_bar_dataset(["mask"], 48, 8))
"""
    process = run_python("-c", script, JAX_NUM_CPU_DEVICES=device_count, JAX_PLATFORMS="cpu")
    assert process.returncode == 0, process.stderr
    cnf_jax.train(config, tmp_path / "one", create_bar_dataset(["mask"], 48, 8))
    assert_trees_close(cnf_jax.load(tmp_path / "many").variables, cnf_jax.load(tmp_path / "one").variables, 1e-5)
