"""`cnf_jax.train`: from a config to a stored model and its scores."""

import contextlib
import functools
import importlib.metadata
import os
import platform
import shlex
import sys
from typing import Any

import jax

from cnf_jax import __version__, hosts
from cnf_jax.data.columns import LazyColumn
from cnf_jax.data.dataset import Dataset
from cnf_jax.errors import UserError
from cnf_jax.evaluation.evaluator import score_with_cases
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.runtime import filesystem, hardware
from cnf_jax.runtime.filesystem import Location
from cnf_jax.runtime.workdir_lock import check_lock_held
from cnf_jax.training import workdir as run_files
from cnf_jax.training.config import ExperimentConfig, get_explicit_values, parse_config
from cnf_jax.training.experiment import Experiment, prepare_experiment
from cnf_jax.training.feasibility import check_training_memory
from cnf_jax.training.progress import Stopwatch, format_scores, log_message
from cnf_jax.training.protocols import run_protocol
from cnf_jax.training.run_summary import format_override, format_run_summary, render_batch_preview
from cnf_jax.training.time_budget import plan_step_count
from cnf_jax.zoo.model_sources import LATEST_MODEL_FILE, MODEL_FILE
from cnf_jax.zoo.serialization import load, serialize_model

_RECORDED_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def train(
    config: Any, workdir: str | os.PathLike[str], dataset: Dataset | None = None, *, source: TrainedModel | None = None
) -> dict[str, Any]:
    """Trains a model, stores it in `workdir` and scores it.

    The same call resumes a stopped run, and returns the result of a finished one. On several hosts, each calls it.

    Args:
        config: A `ConfigDict`, or nested dicts with the keys that differ from their defaults.
        workdir: The directory for the logs, the checkpoints, the model and its result. It may be in a bucket.
        dataset: Arrays to train on, instead of the data set that `config.data.name` names.
        source: A loaded model to use instead of the one that `config.init_from` names.

    Returns:
        The contents of `result.json`, with `parameters`, `steps`, and the `validation` and `test` scores.

    Examples:
        >>> import cnf_jax
        >>> config = {"model": {"layers": 2, "channels": 4, "scales": 2}, "train": {"steps": 2}}
        >>> result = cnf_jax.train(config, "runs/example")  # doctest: +ELLIPSIS
        Dense fabric on 8×8×1...
        >>> result["steps"], result["test"]["count"]
        (2, 358)
    """
    stopwatch, requested_config = Stopwatch(), parse_config(config)
    directory = run_files.resolve_workdir(workdir, requested_config.data)
    hosts.join()
    with hosts.propagate_failures():
        prepare_with_config = functools.partial(
            prepare_experiment,
            explicit_values=get_explicit_values(config, requested_config),
            dataset=dataset,
            source=run_files.load_source_copy(directory, requested_config.init_from) or source,
            stored_run=run_files.read_stored_run(directory),
        )
        experiment = prepare_with_config(requested_config)
        if run_files.has_other_mask_data(directory, experiment.dataset):
            with contextlib.suppress(UserError):
                without_lists = prepare_with_config(requested_config.with_data(labels="folders"))
                if not run_files.has_other_mask_data(directory, without_lists.dataset):
                    experiment = without_lists
        config, dataset = experiment.config, experiment.dataset
        result = _read_finished_result(experiment, directory)
        if not result or _needs_test_scores(result, config):  # a finished run needs no lock and no write access
            check_training_memory(config, experiment.model_spec, experiment.summary, _count_resident_bytes(experiment))
            with run_files.lock_workdir(directory, config, dataset, experiment.source) as lock_file:
                result = result or _read_finished_result(experiment, directory)  # another process may have finished it
                result, trained = (result, None) if result else _train_and_store(experiment, lock_file, stopwatch)
                if _needs_test_scores(result, config):
                    trained, metric_names = trained or load(directory), config.evaluate.metric_names
                    result |= {"test": score_with_cases(trained, dataset.test, metric_names, config.train.precision)}
                if hosts.is_primary_host():
                    run_files.write_json(directory / run_files.RESULT_FILE, result)
        if "test" in result:
            suffix = " (agreement with the teacher)" if config.data.is_unlabeled else ""
            log_message(f"test {format_scores(result['test'])}{suffix}")
        log_message(f"The model and its result are in {directory}")
        return result


def _read_finished_result(experiment: Experiment, workdir: Location) -> dict[str, Any] | None:
    result = None
    if hosts.is_primary_host():
        result = run_files.read_finished_result(workdir, experiment.config, experiment.dataset)
    if result:
        log_message(f"The run in {workdir} has already finished.")
    return hosts.broadcast_value(result)


def _needs_test_scores(result: dict[str, Any], config: ExperimentConfig) -> bool:
    return config.evaluate.test and "test" not in result


def _train_and_store(
    experiment: Experiment, lock_file: Location, stopwatch: Stopwatch
) -> tuple[dict[str, Any], TrainedModel]:
    config, workdir = experiment.config, lock_file.parent
    hardware.enable_compilation_cache()
    log_message(format_run_summary(experiment))
    if config.log.preview and hosts.is_primary_host():
        filesystem.write_atomically(workdir / run_files.PREVIEW_FILE, render_batch_preview(experiment))
        log_message(f"{workdir / run_files.PREVIEW_FILE} shows an augmented batch.")
    is_new_run = hosts.broadcast_value(not run_files.has_saved_state(workdir))
    if config.train.needs_step_count:
        experiment = experiment.with_override(override := plan_step_count(experiment, stopwatch))
        log_message(format_override(override))
    if is_new_run and hosts.is_primary_host():
        run_files.write_config_files(workdir, experiment.config, experiment.inferred_keys)
    train_result, validation_entries = run_protocol(experiment, workdir, lock_file, stopwatch)
    if hosts.is_primary_host():
        check_lock_held(lock_file)
        filesystem.write_atomically(workdir / MODEL_FILE, serialize_model(train_result.trained))
        (workdir / LATEST_MODEL_FILE).unlink(missing_ok=True)

    library_versions = {name: importlib.metadata.version(name) for name in _RECORDED_LIBRARIES}
    result = {
        "parameters": experiment.summary.parameters,
        "steps": train_result.steps,
        "resumed_from": train_result.resumed_from,
        **({"scored_against": "teacher"} if config.data.is_unlabeled else {}),
        **validation_entries,
        "seconds": round(stopwatch.get_elapsed_seconds(), 1),
        "command": shlex.join(sys.argv),
        "versions": {"cnf_jax": __version__, "python": platform.python_version()} | library_versions,
        "devices": [device.device_kind for device in jax.devices()],
        "hosts": jax.process_count(),
        "dtype": str(hardware.choose_execution(config.train.precision).dtype),
    }
    return hosts.broadcast_value(result), train_result.trained


def _count_resident_bytes(experiment: Experiment) -> int:
    """Returns the size of the training examples that stay in device memory."""
    examples = experiment.dataset.train
    is_streamed = experiment.model_spec.is_tiled or isinstance(examples["input"], LazyColumn)
    return 0 if is_streamed else sum(column.nbytes for column in examples.values())
