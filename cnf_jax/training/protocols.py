"""How each `train.protocol` uses the validation split."""

import dataclasses
import functools
from typing import Any

from cnf_jax.data.boxes import BOXES, concatenate_boxes
from cnf_jax.data.columns import concatenate_columns
from cnf_jax.data.dataset import TargetSpec
from cnf_jax.runtime import filesystem
from cnf_jax.runtime.filesystem import Location
from cnf_jax.training.calibration import calibrate_targets
from cnf_jax.training.experiment import Experiment
from cnf_jax.training.loop import TrainResult, run_training_loop, score_split
from cnf_jax.training.plan import select_best_row
from cnf_jax.training.progress import Stopwatch, log_message
from cnf_jax.training.workdir import SELECTION_DIRECTORY


def run_protocol(
    experiment: Experiment, workdir: Location, lock_file: Location, stopwatch: Stopwatch
) -> tuple[TrainResult, dict[str, Any]]:
    """Returns the result of the final training loop, and the validation entries of `result.json`."""
    config, train, validation = experiment.config, experiment.dataset.train, experiment.dataset.validation
    run_loop = functools.partial(run_training_loop, experiment, lock_file=lock_file, stopwatch=stopwatch)
    if validation is None:
        result = run_loop(train, None, workdir)
        return _replace_targets(result, calibrate_targets(experiment, result.trained, None)), {}
    if config.train.protocol == "holdout":
        result = run_loop(train, validation, workdir)
        row, targets = result.selected_row, calibrate_targets(experiment, result.trained, validation)
        if targets != result.trained.targets:
            result = _replace_targets(result, targets)
            row = row | {"validation": score_split(result.trained, validation, config)}
        if config.train.keep == "last":
            return result, {"validation": row["validation"]}
        log_message(f"Storing the weights of step {row['step']}, which had the best {config.evaluate.best_by}.")
        return result, {"best_step": row["step"], "validation": row["validation"]}

    columns = ("input", *experiment.model_spec.tasks)
    merged = {
        name: (concatenate_boxes if name == BOXES else concatenate_columns)(train[name], validation[name])
        for name in columns
    }
    if config.train.protocol == "merged":
        result = run_loop(merged, None, workdir)
        return _replace_targets(result, calibrate_targets(experiment, result.trained, None)), {}

    filesystem.create_directory(workdir / SELECTION_DIRECTORY)
    result = run_loop(train, validation, workdir / SELECTION_DIRECTORY)
    row = select_best_row(result.rows, config.evaluate.best_by, break_ties_by_loss=False)
    targets = calibrate_targets(experiment, result.trained, validation)  # the final weights are trained on `validation`
    del result  # frees the device memory of its weights
    epochs = round(row["epoch"])
    log_message(f"Epoch {epochs} was the best. Training as many epochs on the training and validation splits together.")
    result = run_loop(merged, None, workdir, stop_after_epochs=epochs)
    return _replace_targets(result, targets), {"chosen_epochs": epochs, "validation": row["validation"]}


def _replace_targets(result: TrainResult, targets: tuple[TargetSpec, ...]) -> TrainResult:
    return result._replace(trained=dataclasses.replace(result.trained, targets=targets))
