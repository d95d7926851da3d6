"""The training loop: it resumes, dispatches steps, validates, logs and saves."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from cnf_jax import hosts
from cnf_jax.data.dataset import Examples
from cnf_jax.data.device_loader import DeviceLoader, open_device_loader
from cnf_jax.evaluation.evaluator import score_examples
from cnf_jax.fabric.strengths import compute_strengths
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.models.fabric import Fabric
from cnf_jax.runtime import hardware
from cnf_jax.runtime.filesystem import Location
from cnf_jax.runtime.signals import RunInterrupted, capture_stop_signals
from cnf_jax.training.config import ExperimentConfig
from cnf_jax.training.experiment import Experiment
from cnf_jax.training.optimizers import create_model_optimizer
from cnf_jax.training.plan import TrainPlan, create_plan, sample_validation_set, select_best_row
from cnf_jax.training.progress import ProgressReporter, Stopwatch, log_message
from cnf_jax.training.saving import CheckpointSaver
from cnf_jax.training.sharding import copy_to_devices, copy_to_host, copy_to_local_devices, create_shardings
from cnf_jax.training.step import (
    TrainState,
    TrainSteps,
    create_divergence_error,
    create_train_steps,
    init_state,
    update_best_variables,
)
from cnf_jax.training.workdir import MetricsRow

DISPATCH_SECONDS = 2.0  # long enough to hide the cost of a dispatch, and short enough to respond to a signal


class TrainResult(NamedTuple):
    trained: TrainedModel
    steps: int
    resumed_from: int
    rows: list[MetricsRow]  # as in metrics.jsonl
    selected_row: MetricsRow  # the row of the weights in `trained`


@dataclasses.dataclass
class _TrainHistory:
    """The logged rows, and the per-step values since the last row. A checkpoint stores it beside the arrays."""

    rows: list[MetricsRow] = dataclasses.field(default_factory=list)
    losses: list[float] = dataclasses.field(default_factory=list)
    metrics: list[float] = dataclasses.field(default_factory=list)

    def add_row(self, step: int, epoch: float, metric_name: str | None) -> MetricsRow:
        metric = {metric_name: float(np.mean(self.metrics))} if metric_name else {}
        self.rows.append({"step": step, "epoch": epoch, "loss": float(np.mean(self.losses)), **metric})
        self.losses, self.metrics = [], []
        return self.rows[-1]

    def to_json(self) -> dict[str, Any]:
        return {"rows": list(self.rows), "losses": list(self.losses), "accuracies": list(self.metrics)}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "_TrainHistory":
        return cls(fields["rows"], fields["losses"], fields.get("accuracies", []))  # older checkpoints lack that key


class StepDispatcher:
    """Runs as many steps per call as take about `DISPATCH_SECONDS`, and the same number on every host."""

    def __init__(self, train_steps: TrainSteps, loader: DeviceLoader, *constant_arguments: Any) -> None:
        self._train_steps, self._loader, self._constant_arguments = train_steps, loader, constant_arguments
        self._step_count = 1
        self.dispatch_count = 0

    def __call__(self, state: TrainState, step: int, max_step: int) -> tuple[TrainState, list[float], list[float]]:
        """Returns the state after some of the steps up to `max_step`, and their losses and training metrics."""
        step_count, start_time = min(*hosts.gather_values(self._step_count), max_step - step), time.perf_counter()
        arguments = (state, *self._loader.load_batches(step, step_count), step_count, *self._constant_arguments)
        if not self.dispatch_count:
            hardware.compile_ahead(self._train_steps, *arguments)
        hosts.synchronize_hosts()
        state, step_metrics = self._train_steps(*arguments)
        self.dispatch_count += 1
        losses, metrics = np.asarray(step_metrics)[:step_count].T
        steps_per_second = step_count / (time.perf_counter() - start_time)
        self._step_count = int(np.clip(steps_per_second * DISPATCH_SECONDS, 1, self._loader.max_steps))
        if not np.isfinite(losses).all():
            raise create_divergence_error("The loss", step + 1 + int(np.isfinite(losses).argmin()))
        return state, losses.tolist(), metrics.tolist()


@contextlib.contextmanager
def open_dispatcher(
    experiment: Experiment,
    plan: TrainPlan,
    optimizer: optax.GradientTransformation,
    shardings: TrainState,
    start_step: int,
) -> Iterator[StepDispatcher]:
    """Yields the dispatcher of the steps of `plan` from `start_step`."""
    config, model_spec, distiller = experiment.config, experiment.model_spec, experiment.distiller
    raw_shape, raw_dtype = model_spec.preprocessing.raw_shape, np.dtype(model_spec.preprocessing.raw_dtype)
    batch_bytes = config.train.batch_size * math.prod(raw_shape) * raw_dtype.itemsize
    train_steps = create_train_steps(model_spec, optimizer, config, plan.schedule_steps, shardings, distiller)
    teacher_arguments = [_replicate(distiller.teacher.variables)] if distiller else []
    with open_device_loader(plan.sampler, batch_bytes, start_step, plan.last_step) as loader:
        yield StepDispatcher(train_steps, loader, *teacher_arguments)


def compute_state_shapes(experiment: Experiment, optimizer: optax.GradientTransformation) -> TrainState:
    return jax.eval_shape(functools.partial(init_state, experiment.model_spec, optimizer, experiment.config.seed))


def create_initial_state(experiment: Experiment, optimizer: optax.GradientTransformation) -> TrainState:
    """Returns the state at step 0, in host memory."""
    with jax.default_device(hardware.get_host_device()):  # the many small programs compile fastest there
        state = init_state(experiment.model_spec, optimizer, experiment.config.seed, experiment.inherited_weights)
        return copy_to_host(state)


def score_split(trained: TrainedModel, examples: Examples, config: ExperimentConfig) -> dict[str, Any]:
    """Scores a split of the run's data set. Every host must call it."""
    return score_examples(trained, examples, config.evaluate.metric_names, config.train.precision, distributed=True)


def run_training_loop(
    experiment: Experiment,
    examples: Examples,
    validation: Examples | None,
    workdir: Location,
    lock_file: Location,
    stopwatch: Stopwatch,
    stop_after_epochs: int | None = None,
) -> TrainResult:
    """Trains on `examples`, from the newest checkpoint in `workdir` if there is one. Every host must call it."""
    config, model_spec = experiment.config, experiment.model_spec
    plan = create_plan(model_spec, config, examples, stop_after_epochs)
    optimizer = create_model_optimizer(model_spec, config.optimizer, plan.schedule_steps)
    validation_sample = validation and sample_validation_set(validation, plan.sampler.patches)
    keeps_best = config.train.keep == "best" and validation_sample is not None
    trained: TrainedModel | None = None  # each replacement shares the compiled predictor
    pipe_error = reporter = None

    with contextlib.ExitStack() as stack:
        stop_event = stack.enter_context(capture_stop_signals())
        saver = stack.enter_context(CheckpointSaver(workdir, model_spec, lock_file))
        state, shardings, history = _restore_or_initialize(saver, experiment, optimizer, keeps_best, stopwatch)
        step = resumed_from = int(state.step)
        dispatcher = stack.enter_context(open_dispatcher(experiment, plan, optimizer, shardings, step))
        if hosts.is_primary_host():
            directory, batch_size, tensorboard = saver.log_directory, config.train.batch_size, config.log.tensorboard
            reporter = ProgressReporter(directory, history.rows, step, plan.last_step, batch_size, tensorboard)
            stack.enter_context(reporter)
        last_save_time = time.monotonic()

        while step < plan.last_step:
            log_step = plan.get_next_log_step(step)
            is_profiled = reporter and config.log.profile and dispatcher.dispatch_count == 1  # the first one compiles
            with jax.profiler.trace(saver.log_directory) if is_profiled else contextlib.nullcontext():
                state, losses, metrics = dispatcher(state, step, log_step)
            step += len(losses)
            history.losses += losses
            history.metrics += metrics
            if reporter:
                reporter.update_status(step, float(np.mean(history.losses)))

            if step == log_step:
                row = history.add_row(step, step / plan.sampler.steps_per_epoch, model_spec.main_task.train_metric_name)
                if plan.is_validation_step(step):
                    trained = TrainedModel.from_variables(trained or model_spec, copy_to_local_devices(state.variables))
                    row |= _validate_model(trained, validation_sample, config)
                    if keeps_best and select_best_row(history.rows, config.evaluate.best_by) is row:
                        state = update_best_variables(state)
                try:
                    if reporter:
                        reporter.record_row(row)
                except BrokenPipeError as error:  # Ctrl-C also ends a `tee` on standard output, before the save
                    pipe_error = error
                    stop_event.set()

            saver.raise_if_failed()
            is_save_due = time.monotonic() - last_save_time >= config.train.checkpoint_seconds
            is_stopping, is_save_due = np.any(hosts.gather_values((stop_event.is_set(), is_save_due)), axis=0)
            if is_stopping or is_save_due or step == plan.last_step:
                saver.save(state, history.to_json() | {"seconds": stopwatch.get_elapsed_seconds()})
                last_save_time = time.monotonic()
            if is_stopping:
                break

    if any(hosts.gather_values(stop_event.is_set())):  # the primary host has finished writing by now
        raise pipe_error or RunInterrupted(f"Stopped and saved at step {step}. Run the same command to resume.")
    variables = copy_to_local_devices(state.best_variables if keeps_best else state.variables)
    trained = TrainedModel.from_variables(trained or model_spec, variables)
    selected_row = select_best_row(history.rows, config.evaluate.best_by) if keeps_best else history.rows[-1]
    if validation is not None and validation_sample is not validation:
        log_message("Scoring the whole validation images.")
        selected_row = selected_row | {"validation": score_split(trained, validation, config)}
    return TrainResult(trained, step, resumed_from, history.rows, selected_row)


def _restore_or_initialize(
    saver: CheckpointSaver,
    experiment: Experiment,
    optimizer: optax.GradientTransformation,
    keeps_best: bool,
    stopwatch: Stopwatch,
) -> tuple[TrainState, TrainState, _TrainHistory]:
    """Returns the state on the devices, its shardings and the history."""
    shapes = compute_state_shapes(experiment, optimizer)
    shapes = shapes._replace(best_variables=shapes.variables if keeps_best else None)
    if restored := saver.restore(shapes):
        state, progress = restored
        history = _TrainHistory.from_json(progress)
        stopwatch.resume_from(progress.get("seconds", 0.0))  # 0.1.0 recorded none
        log_message(f"Resuming from step {int(state.step)}.")
    else:
        state, history = create_initial_state(experiment, optimizer), _TrainHistory()
        state = state._replace(best_variables=jax.tree.map(np.copy, state.variables) if keeps_best else None)
    shardings = create_shardings(shapes, experiment.config.train.shard_weights)
    return copy_to_devices(state, shapes, shardings), shardings, history


def _replicate(variables: Any) -> Any:
    replicated, _ = hardware.get_shardings()
    return jax.tree.map(lambda leaf: hardware.put_on_devices(np.asarray(leaf), replicated), variables)


def _validate_model(trained: TrainedModel, examples: Examples | None, config: ExperimentConfig) -> MetricsRow:
    """Returns the entries that a validation adds to a row: the scores, and a fabric's edge strengths."""
    entries: MetricsRow = {} if examples is None else {"validation": score_split(trained, examples, config)}
    if isinstance(trained.model, Fabric):
        strengths = compute_strengths(trained.fabric_spec, trained.variables["params"])
        entries["strengths"] = {edge.label: float(f"{value:.4g}") for edge, value in strengths.items()}
    return entries
