import json

import jax.numpy as jnp
import numpy as np
import pytest

import cnf_jax
from cnf_jax.tasks.registry import METRICS, TASKS
from tests.helpers import create_bar_dataset, create_tiny_config


class Depth(cnf_jax.Task):
    """Predicts a float per pixel, which no built-in task does."""

    target_name = "mask"
    metric_names = ("mae",)

    def compute_item_losses(self, outputs, targets, config):
        return jnp.square(outputs[..., 0] - targets)


@pytest.fixture(autouse=True)
def isolate_registry(monkeypatch):
    monkeypatch.setattr(TASKS, "_components", dict(TASKS._components))


def create_dataset():
    images = np.random.RandomState(0).randint(256, size=(48, 8, 8, 1)).astype(np.uint8)
    examples = {"input": images, "mask": images[..., 0] / 255 + 0.25}
    return cnf_jax.Dataset(examples, examples)


def test_per_pixel_task_trains_on_augmented_patches_and_needs_registration_to_load(tmp_path):
    cnf_jax.register_task("depth", Depth)
    config = create_tiny_config(data={"task": "depth"}, augment={"shift": 1}, train={"epochs": 15, "patch_size": 4})
    dataset = create_dataset()
    scores = cnf_jax.train(config, tmp_path, dataset)["test"]
    predictions = cnf_jax.load(tmp_path).predict(dataset.test["input"], precision="float32")
    assert scores["mae"] == pytest.approx(np.abs(predictions[..., 0] - dataset.test["mask"]).mean(), rel=1e-3)
    assert scores["mae"] < 0.15  # a constant prediction has 0.25

    del TASKS._components["depth"]
    with pytest.raises(cnf_jax.UserError, match=r"Unknown task 'depth'.*registers it"):
        cnf_jax.load(tmp_path)


def test_incomplete_task_is_refused(tmp_path):
    cnf_jax.register_task("incomplete", type("Incomplete", (cnf_jax.Task,), {"metric_names": ("mae",)}))
    with pytest.raises(cnf_jax.UserError, match="compute_item_losses"):
        cnf_jax.train(create_tiny_config(data={"task": "incomplete"}), tmp_path, create_dataset())


def test_metrics_may_share_a_collector_and_return_jax_scalars(finished_run, monkeypatch):
    monkeypatch.setattr(METRICS, "_components", dict(METRICS._components))

    def get_confidence(probabilities, labels):
        return probabilities.max(-1)

    cnf_jax.register_metric("mean_confidence", get_confidence)
    cnf_jax.register_metric(
        "max_confidence", cnf_jax.Metric(get_confidence, lambda states: jnp.concatenate(states).max())
    )
    trained, examples = cnf_jax.load(finished_run), create_bar_dataset().test
    scores = json.loads(json.dumps(cnf_jax.evaluate(trained, examples, metrics=("mean_confidence", "max_confidence"))))
    confidences = trained.predict(examples["input"]).max(-1)
    assert (scores["mean_confidence"], scores["max_confidence"]) == pytest.approx(
        (confidences.mean(), confidences.max())
    )
