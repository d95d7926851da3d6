"""Multi-label classification: any number of classes per example."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from cnf_jax.data.columns import IGNORE, Column
from cnf_jax.data.dataset import Dataset, create_numbered_names
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.errors import UserError
from cnf_jax.tasks.base import DatasetStatistics, InferredOverride, Task
from cnf_jax.tasks.classification import has_multi_hot_labels
from cnf_jax.tasks.error_analysis import ErrorAnalysis
from cnf_jax.tasks.losses import LOSSES, LossConfig
from cnf_jax.tasks.metrics import Metric
from cnf_jax.tasks.multilabel_analysis import MultilabelAnalysis, format_label_list
from cnf_jax.tasks.multilabel_metrics import OVERRIDDEN_METRICS, THRESHOLD_SCORES, apply_thresholds
from cnf_jax.tasks.thresholds import DEFAULT_THRESHOLD, choose_thresholds
from cnf_jax.tasks.writers import InputFiles, PredictionWriter, open_table_writer


@LOSSES.register("binary_cross_entropy")
def compute_binary_cross_entropy(logits: Array, targets: Array, config: LossConfig) -> Array:
    if targets.shape != logits.shape or not jnp.issubdtype(targets.dtype, jnp.integer):
        raise UserError(f"loss.name={config.name} is for data.task=multilabel. Unset it, or set that task.")
    return optax.sigmoid_binary_cross_entropy(logits, targets.astype(logits.dtype)).mean(-1)


class Multilabel(Task):
    """Targets are [examples, classes] of 0, 1 or IGNORE, and predictions are an independent probability per class."""

    target_dtype = "int8"
    reader_name = "multilabel"
    prediction_name = "probabilities"
    metric_names = ("mean_average_precision", "f1", "loss")
    loss_name = "binary_cross_entropy"
    is_calibrated = True

    @property
    def has_classes(self) -> bool:
        return False  # the targets are flags, not class indices

    @property
    def thresholds(self) -> Sequence[float]:
        """The probability from which each class is predicted."""
        return self.spec.parameters["thresholds"]

    @classmethod
    def matches_dataset(cls, dataset: Dataset) -> bool:
        return cls is Multilabel and has_multi_hot_labels(dataset)

    @classmethod
    def get_output_names(cls, dataset: Dataset) -> tuple[str, ...]:
        shape = np.shape(dataset.train["label"])
        if len(shape) != 2 or shape[1] < 2:
            raise UserError(f"Multi-label targets must have shape [examples, 2 or more classes], not {shape}.")
        names = dataset.class_names if len(dataset.class_names) else create_numbered_names(shape[1])
        if isinstance(names, str) or not len(names) == len(set(names)) == shape[1]:
            raise UserError(f"class_names must be a tuple of {shape[1]} different names, not {names!r}.")
        return tuple(map(str, names))

    def validate_targets(self, targets: Any, inputs: Column, ignore_label: object, split: str) -> Column:
        shape = (len(inputs), self.output_count)
        if targets.shape != shape or targets.dtype.kind not in "biuf":
            found = f"{targets.dtype} of shape {targets.shape}"
            raise UserError(f"The {split} labels must be 0 or 1, with shape {shape}, not {found}.")
        if isinstance(ignore_label, str | tuple):
            raise UserError(f"data.ignore_label={ignore_label!r} must be a number, as these targets are numbers.")
        is_unknown = (targets == IGNORE) | np.isnan(targets) | (targets == ignore_label)
        if (invalid_values := targets[~is_unknown & (targets != 0) & (targets != 1)]).size:
            raise UserError(
                f"A {split} label is {invalid_values[0]}; expected 0, 1, or -1 for unknown. "
                "For numbers, set data.task=regression."
            )
        return np.where(is_unknown, np.int8(IGNORE), targets == 1)

    def fit_parameters(self, train_targets: Any) -> dict[str, Any]:
        for value, meaning in ((1, "present"), (0, "absent")):
            if not (train_targets == value).any():
                raise UserError(
                    f"No training label is {value}. Mark the {meaning} classes with {value}; -1 is unknown."
                )
        return {"thresholds": [DEFAULT_THRESHOLD] * self.output_count}

    def calibrate_parameters(self, predictions: np.ndarray, targets: np.ndarray) -> dict[str, Any]:
        return {"thresholds": choose_thresholds(predictions, targets)}

    def infer_config(self, statistics: DatasetStatistics, known: Mapping[str, Any]) -> list[InferredOverride]:
        return []  # the general rules select the model and the augmentation

    def compute_item_losses(self, outputs: Array, targets: Array, config: LossConfig) -> Array:
        """Passes each class to the loss as an item with one channel, so that any loss omits the unknown classes."""
        losses = LOSSES[config.name](outputs[..., None], jnp.maximum(targets, 0)[..., None], config)
        return jnp.where(targets != IGNORE, losses, 0).mean(-1)

    def decode_outputs(self, outputs: Array) -> Array:
        return jax.nn.sigmoid(outputs)

    def sample_output_gradients(self, key: PRNGKeyArray, outputs: Array) -> Array:
        probabilities = jax.nn.sigmoid(outputs)
        return jnp.sqrt(probabilities * (1 - probabilities)) * super().sample_output_gradients(key, outputs)

    def resolve_metric(self, name: str) -> Metric:
        metric = OVERRIDDEN_METRICS.get(name) or super().resolve_metric(name)
        if metric.finish and metric.finish in THRESHOLD_SCORES:
            return metric._replace(finish=functools.partial(metric.finish, thresholds=self.thresholds))  # type: ignore[call-arg]
        return metric

    def open_writer(
        self, inputs: InputFiles, output: Path | None, input_spec: InputSpec
    ) -> contextlib.AbstractContextManager[PredictionWriter]:
        names = self.spec.output_names

        def create_cells(probabilities: np.ndarray) -> list[str]:
            labels = format_label_list(names, apply_thresholds(probabilities, self.thresholds))
            return [labels, *(f"{value:.6g}" for value in probabilities)]

        return open_table_writer(inputs, output, ["labels", *(f"p({name})" for name in names)], create_cells)

    def create_error_analysis(self, example_names: Sequence[Any]) -> ErrorAnalysis:
        return MultilabelAnalysis(self.spec.output_names, example_names, self.thresholds)
