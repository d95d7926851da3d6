"""Fits the target parameters that depend on the trained weights, such as decision thresholds."""

import dataclasses

import numpy as np

from cnf_jax import hosts
from cnf_jax.data.dataset import Examples, TargetSpec
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.training.experiment import Experiment
from cnf_jax.training.progress import log_message


def calibrate_targets(
    experiment: Experiment, trained: TrainedModel, validation: Examples | None
) -> tuple[TargetSpec, ...]:
    """Returns the targets of `trained`, with parameters from its predictions of `validation`. Every host must call it.

    Without `validation`, a calibrated task gets the parameters of a new model, also if `init_from` had others.
    """
    targets = []
    for name, task in trained.tasks.items():
        parameters = task.spec.parameters
        if task.is_calibrated and validation is None:
            parameters = task.fit_to_dataset(experiment.dataset)
            log_message(f"No validation split is held out, so the model has the default {', '.join(parameters)}.")
        elif task.is_calibrated and validation is not None:
            batches = trained.create_predictor(experiment.config.train.precision).predict_column(validation["input"])
            predictions = np.concatenate([batch[name] for _, batch in batches])
            parameters = hosts.broadcast_value(task.calibrate_parameters(predictions, validation[name]))
            log_message(f"Chose the {', '.join(parameters)} on {len(predictions):,} validation examples.")
        targets.append(dataclasses.replace(task.spec, parameters=parameters))
    return tuple(targets)
