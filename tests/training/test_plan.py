import numpy as np
import pytest

from cnf_jax.data.patches import PatchSampler
from cnf_jax.training import plan
from tests.helpers import create_bar_dataset, create_tiny_config, prepare_test_experiment


def create_test_plan(train_config, example_count=48, **options):
    prepared = prepare_test_experiment(create_tiny_config(train=train_config), create_bar_dataset(train=example_count))
    return plan.create_plan(prepared.model_spec, prepared.config, prepared.dataset.train, **options)


@pytest.mark.parametrize(
    ("train_config", "expected_steps"), [({}, 30), ({"min_steps": 100}, 102), ({"min_steps": 100, "steps": 7}, 7)]
)
def test_min_steps_adds_whole_epochs_unless_steps_is_set(train_config, expected_steps):
    assert create_test_plan(train_config).last_step == expected_steps


def test_refit_schedule_covers_epochs_that_min_steps_added():
    refit_plan = create_test_plan({"epochs": 1, "min_steps": 30}, example_count=96, stop_after_epochs=10)
    assert refit_plan.last_step == refit_plan.schedule_steps == 60


def test_large_validation_set_is_sampled_deterministically(monkeypatch):
    monkeypatch.setattr(plan, "_MAX_VALIDATION_PIXELS", 160)
    examples = create_bar_dataset(("mask",), size=8).validation
    first, second = (plan.sample_validation_set(examples, PatchSampler((4, 4))) for _ in range(2))
    assert first["mask"].shape == (10, 4, 4) and np.array_equal(first["input"], second["input"])
