"""`train.minutes`. The measured timings are replaced, so that no test depends on the machine's speed."""

import os
import signal

import pytest

import cnf_jax
from cnf_jax import UserError
from cnf_jax.runtime.signals import RunInterrupted
from cnf_jax.training import time_budget
from cnf_jax.training.config import parse_config
from cnf_jax.training.time_budget import Timings, compute_step_count
from cnf_jax.training.workdir import read_json
from tests.helpers import assert_trees_close, call_at_step, create_bar_dataset, create_tiny_config


@pytest.mark.parametrize("validation_seconds", [0, 1, 20])
@pytest.mark.parametrize("every_epochs", [None, 3])
def test_planned_steps_and_validations_fill_the_remaining_time(validation_seconds, every_epochs):
    values = compute_step_count(Timings(15, 0.1, validation_seconds, 40), 600, 25, every_epochs)
    interval = 40 * values.get("evaluate.every_epochs", every_epochs)
    validation_count = -(-values["train.steps"] // interval)
    total_seconds = 25 + 15 + 0.1 * values["train.steps"] + validation_seconds * validation_count
    assert 599.8 - validation_seconds <= total_seconds <= 600
    assert every_epochs or (validation_count <= 20 and validation_seconds * (validation_count - 1) <= 60)


def test_half_of_the_time_remains_after_a_slow_start():
    assert compute_step_count(Timings(50, 0.5, 0, 10), 60, 70, 1) == {"train.steps": 60}
    assert compute_step_count(Timings(50, 500, 0, 10), 60, 70, 1) == {"train.steps": 1}


def test_stored_plan_resumes_exactly(tmp_path, monkeypatch, finished_run):
    planned_lengths = iter([30, 99])

    def compute_fixed_step_count(timings, total_seconds, *_):
        assert timings.steps_per_epoch == 3 and timings.step_seconds > 0 and total_seconds == 90
        return {"train.steps": next(planned_lengths)}

    monkeypatch.setattr(time_budget, "compute_step_count", compute_fixed_step_count)
    config = create_tiny_config(train={"minutes": 1.5})
    call_at_step(monkeypatch, 8, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(RunInterrupted):
        cnf_jax.train(config, tmp_path, create_bar_dataset())
    result = cnf_jax.train(config, tmp_path, create_bar_dataset())

    assert (result["steps"], result["resumed_from"]) == (30, 8)
    assert (
        read_json(tmp_path / "config.json")["train"]["steps"] == cnf_jax.load(tmp_path).config["train"]["steps"] == 30
    )
    assert_trees_close(cnf_jax.load(tmp_path).variables, cnf_jax.load(finished_run).variables, 0)
    assert cnf_jax.train(config, tmp_path, create_bar_dataset()) == result
    with pytest.raises(UserError, match=r"train\.minutes was 1\.5 and is now 2"):
        cnf_jax.train(create_tiny_config(train={"minutes": 2}), tmp_path, create_bar_dataset())


@pytest.mark.parametrize("keys", [{"minutes": 0}, {"minutes": 1e9}, {"minutes": 1, "protocol": "refit"}], ids=str)
def test_invalid_budget_is_rejected(keys):
    with pytest.raises(UserError, match=r"train\.minutes"):
        parse_config({"train": keys})
