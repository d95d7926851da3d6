"""Converts `train.minutes` to a number of steps, by timing trial steps whose results are discarded."""

import math
import time
import timeit
from typing import NamedTuple

from cnf_jax import hosts
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.tasks.base import InferredOverride
from cnf_jax.training.auto_config import VALIDATION_COUNT
from cnf_jax.training.config import MAX_STEPS
from cnf_jax.training.experiment import Experiment
from cnf_jax.training.loop import compute_state_shapes, create_initial_state, open_dispatcher, score_split
from cnf_jax.training.optimizers import create_model_optimizer
from cnf_jax.training.plan import create_plan, sample_validation_set
from cnf_jax.training.progress import Stopwatch, log_message
from cnf_jax.training.sharding import copy_to_devices, copy_to_local_devices, create_shardings

_TRIAL_SCHEDULE_STEPS = 10**6
_DISPATCH_COUNT = 4  # the first compiles, the second sets the steps per dispatch, and the others are timed
_MIN_TRAINING_FRACTION = 0.5  # of `train.minutes`, however long the start-up took
_MAX_VALIDATION_FRACTION = 0.1  # of the training time, if `evaluate.every_epochs` is inferred


class Timings(NamedTuple):
    compile_seconds: float
    step_seconds: float
    validation_seconds: float
    steps_per_epoch: int


def plan_step_count(experiment: Experiment, stopwatch: Stopwatch) -> InferredOverride:
    """Returns the keys with which training ends about `train.minutes` after the start. Every host must call it."""
    config = experiment.config
    assert config.train.minutes
    log_message(f"Timing trial steps, to convert train.minutes={config.train.minutes:g} to train.steps.")
    timings = _measure_timings(experiment)
    every_epochs = None if "evaluate.every_epochs" in experiment.inferred_keys else config.evaluate.every_epochs
    values = compute_step_count(timings, 60 * config.train.minutes, stopwatch.get_elapsed_seconds(), every_epochs)
    return InferredOverride(hosts.broadcast_value(values), f"a step takes {1000 * timings.step_seconds:,.1f} ms")


def compute_step_count(
    timings: Timings, total_seconds: float, elapsed_seconds: float, every_epochs: int | None
) -> dict[str, int]:
    """Returns `train.steps` for the remaining time, and `evaluate.every_epochs` if `every_epochs` is None."""
    # The step is compiled again, since the length of its schedule is a constant of the program.
    seconds = max(total_seconds - elapsed_seconds - timings.compile_seconds, _MIN_TRAINING_FRACTION * total_seconds)
    epoch_seconds, values = timings.steps_per_epoch * timings.step_seconds, {}
    if every_epochs is None:
        interval_seconds = max(seconds / VALIDATION_COUNT, timings.validation_seconds / _MAX_VALIDATION_FRACTION)
        every_epochs = values["evaluate.every_epochs"] = min(math.ceil(interval_seconds / epoch_seconds), 10**6)
    step_seconds = timings.step_seconds + timings.validation_seconds / (every_epochs * timings.steps_per_epoch)
    step_count = int((seconds - timings.validation_seconds) / step_seconds)  # the last step is validated too
    return {"train.steps": min(max(step_count, 1), MAX_STEPS), **values}


def _measure_timings(experiment: Experiment) -> Timings:
    config, model_spec = experiment.config.with_keys({"train.steps": _TRIAL_SCHEDULE_STEPS}), experiment.model_spec
    plan = create_plan(model_spec, config, experiment.dataset.train)
    optimizer = create_model_optimizer(model_spec, config.optimizer, plan.schedule_steps)
    shapes = compute_state_shapes(experiment, optimizer)
    shardings = create_shardings(shapes, config.train.shard_weights)
    state = copy_to_devices(create_initial_state(experiment, optimizer), shapes, shardings)
    steps, times = [0], [time.monotonic()]
    with open_dispatcher(experiment, plan, optimizer, shardings, 0) as dispatcher:
        for _ in range(_DISPATCH_COUNT):
            state, losses, _ = dispatcher(state, steps[-1], steps[-1] + config.log.every_steps)
            steps.append(steps[-1] + len(losses))
            times.append(time.monotonic())
    validation_seconds = 0.0
    if config.train.protocol == "holdout" and experiment.dataset.validation:
        trained = TrainedModel.from_variables(model_spec, copy_to_local_devices(state.variables))
        examples = sample_validation_set(experiment.dataset.validation, plan.sampler.patches)
        durations = timeit.repeat(lambda: score_split(trained, examples, config), number=1, repeat=2)
        validation_seconds = min(durations)  # the first call compiles
    step_seconds = (times[-1] - times[2]) / (steps[-1] - steps[2])
    return Timings(times[1] - times[0], step_seconds, validation_seconds, plan.sampler.steps_per_epoch)
