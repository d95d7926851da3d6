"""Classification: one class per example."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from cnf_jax.data.columns import IGNORE, Column, count_classes, get_index_dtype
from cnf_jax.data.dataset import Dataset
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.errors import UserError
from cnf_jax.plots.confusion import draw_confusion
from cnf_jax.runtime.hardware import materialize_on_cpu
from cnf_jax.tasks import class_metrics
from cnf_jax.tasks.base import DatasetStatistics, InferredOverride, Task
from cnf_jax.tasks.error_analysis import ErrorAnalysis, Table, create_score_table
from cnf_jax.tasks.losses import BALANCED, LOSSES, LossConfig
from cnf_jax.tasks.metrics import Metric
from cnf_jax.tasks.writers import InputFiles, PredictionWriter, open_table_writer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_IMBALANCE_RATIO = 3  # of the largest class to the smallest
_MIN_SERIES_VALIDATION_COUNT = 50
_VALIDATION_KEYS = ("train.protocol", "train.keep", "evaluate.best_by", "data.fold")  # each implies a validation split
_MAX_PROBABILITY_COLUMNS = 100


def move_classes_first(logits: Array) -> Array:
    """Transposes `logits`, since XLA's CPU loops over the few classes of each pixel are several times slower."""
    return jnp.moveaxis(logits, -1, 0)


def compute_log_normalizer(logits: Array) -> Array:
    """Returns `logsumexp(logits, -1)`. The barrier keeps its gradient out of a slow fusion with the sum."""
    logits = move_classes_first(logits)
    maxima = lax.stop_gradient(logits).max(0)
    return maxima + jnp.log(materialize_on_cpu(jnp.exp(logits - maxima[None]).sum(0)))


@LOSSES.register("cross_entropy")
def compute_cross_entropy(logits: Array, labels: Array, config: LossConfig) -> Array:
    targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1], axis=0), config.label_smoothing, axis=0)
    return compute_log_normalizer(logits) - (targets * move_classes_first(logits)).sum(0)


def compute_balanced_weights(class_counts: Sequence[int]) -> tuple[float, ...]:
    """Returns weights that give every class that occurs the same total weight.

    >>> compute_balanced_weights([90, 10, 0])
    (0.5556, 5.0, 1.0)
    """
    mean_count = sum(class_counts) / max(sum(count > 0 for count in class_counts), 1)
    return tuple(float(f"{mean_count / count:.4g}") if count else 1.0 for count in class_counts)


def has_multi_hot_labels(dataset: Dataset) -> bool:
    """Returns whether the labels are flags per class. One-hot arrays are ambiguous, and unnamed floats are values."""
    labels = np.asarray(dataset.train["label"])
    has_names = len(dataset.class_names) > 0
    if labels.ndim != 2 or not (has_names or (labels.dtype.kind in "biu" and not dataset.value_names)):
        return False
    return dataset.intake is not None or bool(((labels == 1).sum(1) > 1).any())


class Classification(Task):
    """Targets are class indices or IGNORE, and predictions are class probabilities."""

    target_dtype = "int32"
    reader_name = "classification"
    prediction_name = "probabilities"
    metric_names: ClassVar[tuple[str, ...]] = ("accuracy", "loss")
    train_metric_name = "accuracy"
    loss_name = "cross_entropy"
    loss_keys: ClassVar[tuple[str, ...]] = ("class_weights",)

    @classmethod
    def matches_dataset(cls, dataset: Dataset) -> bool:
        is_continuous = np.asarray(dataset.train["label"]).dtype.kind == "f" or bool(dataset.value_names)
        has_classes = len(dataset.class_names) > 0 or not is_continuous
        return cls is Classification and has_classes and not has_multi_hot_labels(dataset)

    @classmethod
    def get_output_names(cls, dataset: Dataset) -> tuple[str, ...]:
        return tuple(map(str, dataset.class_names))

    def validate_targets(self, targets: Any, inputs: Any, ignore_label: object, split: str) -> Column:
        name, class_count = self.spec.name, self.output_count
        if isinstance(ignore_label, str | tuple):
            raise UserError(f"data.ignore_label={ignore_label!r} must be a class index, as these targets are indices.")
        shape = inputs.shape[:-1] if self.spec.is_per_pixel else (len(inputs),)
        if targets.shape != shape or targets.dtype.kind not in "biu":
            found = f"{targets.dtype} of shape {targets.shape}"
            advice = " For a flag per class, set data.task=multilabel." if (len(shape), targets.ndim) == (1, 2) else ""
            raise UserError(f"The {split} {name}s must be integers of shape {shape}, not {found}.{advice}")
        dtype = get_index_dtype(class_count)
        if ignore_label is None and targets.dtype == dtype and targets.min() >= IGNORE and targets.max() < class_count:
            return targets  # avoids a copy of large masks
        is_ignored = targets == IGNORE
        if ignore_label is not None:
            is_ignored |= targets == ignore_label
        if (unknown_values := targets[~is_ignored & ((targets < 0) | (targets >= class_count))]).size:
            raise UserError(
                f"A {split} {name} is {unknown_values[0]}, but the data set names {class_count} classes for it. "
                "Name every class, or set data.ignore_label to skip that value. For numbers, set data.task=regression."
            )
        indices = targets.astype(dtype)
        indices[is_ignored] = IGNORE
        return indices

    def infer_config(self, statistics: DatasetStatistics, known: Mapping[str, Any]) -> list[InferredOverride]:
        counts, overrides = statistics.class_counts, []
        has_few_series = statistics.is_series and 0 < statistics.validation_count < _MIN_SERIES_VALIDATION_COUNT
        if has_few_series and known.keys().isdisjoint(_VALIDATION_KEYS):
            reason = f"{statistics.validation_count} validation series cannot select an epoch, so they are trained on"
            overrides.append(InferredOverride({"train.protocol": "merged", "train.keep": "last"}, reason))
        if max(counts) < _IMBALANCE_RATIO * min(filter(None, counts), default=1):
            return overrides
        # Label smoothing adds target mass from every example to each class, which outweighs a rare class's own.
        values = {"loss.class_weights": BALANCED, "loss.label_smoothing": 0.0, "evaluate.best_by": "balanced_accuracy"}
        reason = f"the classes have from {min(counts):,} to {max(counts):,} examples"
        return [*overrides, InferredOverride(values, reason)]

    def resolve_loss_config(self, config: LossConfig, train_targets: Column) -> LossConfig:
        weights, class_count = config.class_weights, self.output_count
        if weights == BALANCED:
            weights = compute_balanced_weights(count_classes(train_targets, class_count).tolist())
        if len(weights) not in (0, class_count):
            raise UserError(f"loss.class_weights has {len(weights)} numbers, and there are {class_count} classes.")
        return dataclasses.replace(config, class_weights=weights)

    def compute_item_losses(self, outputs: Array, targets: Array, config: LossConfig) -> Array:
        return LOSSES[config.name](outputs, jnp.where(targets != IGNORE, targets, 0), config)

    def compute_distillation_losses(self, outputs: Array, predictions: Array, temperature: float) -> Array:
        """Returns the KL divergence at `temperature`, times its square (Hinton et al., 2015)."""
        targets = jax.nn.softmax(jnp.log(jnp.maximum(predictions, 1e-30)) / temperature)
        return temperature**2 * optax.kl_divergence(jax.nn.log_softmax(outputs / temperature), targets)

    def compute_item_scores(self, outputs: Array, targets: Array) -> Array:
        return (move_classes_first(outputs).argmax(0) == targets).astype(jnp.float32)

    def compute_item_weights(self, targets: Array, config: LossConfig) -> Array:
        is_scored = targets != IGNORE
        return jnp.where(is_scored, jnp.array(config.class_weights)[targets], 0) if config.class_weights else is_scored

    def decode_outputs(self, outputs: Array) -> Array:
        return jax.nn.softmax(outputs)

    def sample_output_gradients(self, key: PRNGKeyArray, outputs: Array) -> Array:
        probabilities = jax.nn.softmax(outputs)
        noise = jnp.sqrt(probabilities) * super().sample_output_gradients(key, outputs)
        return noise - probabilities * noise.sum(-1, keepdims=True)

    @property
    def background(self) -> int | None:
        """The class that the Dice score excludes. None selects the most frequent class of the scored targets."""
        return None

    def get_metric(self, name: str) -> Metric:
        metric = super().get_metric(name)
        if metric.finish is class_metrics.compute_dice:
            return metric._replace(finish=functools.partial(metric.finish, background=self.background))
        return metric

    def select_items(self, predictions: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return class_metrics.select_scored_items(predictions, targets)

    def open_writer(
        self, inputs: InputFiles, output: Path | None, input_spec: InputSpec
    ) -> contextlib.AbstractContextManager[PredictionWriter]:
        names = self.spec.output_names
        listed_count = len(names) if len(names) <= _MAX_PROBABILITY_COLUMNS else 0

        def create_cells(probabilities: np.ndarray) -> list[Any]:
            values = probabilities.max(), *probabilities[:listed_count]
            return [names[probabilities.argmax()], *(f"{value:.6g}" for value in values)]

        header = ["label", "probability", *(f"p({name})" for name in names[:listed_count])]
        return open_table_writer(inputs, output, header, create_cells)

    def create_error_analysis(self, example_names: Sequence[Any]) -> ErrorAnalysis:
        return ConfusionAnalysis(self.spec.output_names, example_names)


class ConfusionAnalysis(ErrorAnalysis):
    """Counts the confusions between classes, and ranks the examples by the probability of their true class."""

    summary_files = ("per_class.csv", "confusion.csv")
    figure_name = "confusion"
    metric_names = ("per_class",)
    item_name = "examples"

    def __init__(self, output_names: Sequence[str], example_names: Sequence[Any]) -> None:
        super().__init__(output_names, example_names)
        self.confusion = np.zeros((len(output_names),) * 2, np.int64)  # [true, predicted]

    def create_record(self, prediction: np.ndarray, target: np.ndarray) -> Any:
        if target == IGNORE:
            return None
        self.confusion[target, prediction.argmax()] += 1
        return int(target), int(prediction.argmax()), float(prediction.max()), float(prediction[target])

    def create_example_table(self) -> Table:
        table: Table = [["file", "true", "predicted", "correct", "predicted_probability", "true_probability"]]
        ranked_records = sorted(self.records, key=lambda item: (item[1][0] == item[1][1], item[1][3]))
        for name, (true, predicted, *probabilities) in ranked_records:
            classes = self.output_names[true], self.output_names[predicted]
            table.append([name, *classes, int(true == predicted), *(f"{value:.6g}" for value in probabilities)])
        return table

    def create_summary_tables(self, scores: Mapping[str, Any]) -> list[Table]:
        rows = ([name, *row] for name, row in zip(self.output_names, self.confusion.tolist(), strict=True))
        return [create_score_table("class", scores["per_class"]), [["true \\ predicted", *self.output_names], *rows]]

    def draw_figure(self, title: str) -> "Figure":
        accuracy = self.confusion.trace() / max(int(self.confusion.sum()), 1)
        return draw_confusion(
            self.confusion, self.output_names, f"{title}: {accuracy:.2%} of the {self.item_name} correct"
        )
