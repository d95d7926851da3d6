"""Checks the accuracy of a short training run on the real MNIST data set."""

import json

import pytest

import cnf_jax
from tests.helpers import run_python


@pytest.mark.slow
def test_small_dense_fabric_exceeds_paper_accuracy_on_mnist_in_five_epochs(real_data, tmp_path):
    overrides = ["--config.model.layers=4", "--config.model.channels=16", "--config.train.epochs=5"]
    flags = ["--config=cnf_jax/configs/mnist_dense.py", f"--config.data.dir={real_data / 'mnist'}", *overrides]
    process = run_python("experiments/main.py", f"--workdir={tmp_path}", *flags)
    assert process.returncode == 0, process.stderr
    scores = json.loads((tmp_path / "result.json").read_text())["test"]
    assert scores["count"] == 10_000 and scores["accuracy"] >= 0.994

    examples = cnf_jax.load_dataset("mnist", real_data / "mnist").test
    predicted_labels = cnf_jax.load(tmp_path).predict(examples["input"][..., 0]).argmax(-1)
    assert (predicted_labels == examples["label"]).mean() == scores["accuracy"]
