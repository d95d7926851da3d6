"""Semantic segmentation: one class per pixel."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from cnf_jax.data.columns import IGNORE, get_index_dtype
from cnf_jax.data.dataset import Dataset, Examples
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.runtime.hardware import materialize_on_cpu
from cnf_jax.tasks.base import DatasetStatistics, InferredOverride
from cnf_jax.tasks.class_metrics import compute_dice, select_scored_items
from cnf_jax.tasks.classification import Classification, ConfusionAnalysis, compute_log_normalizer, move_classes_first
from cnf_jax.tasks.error_analysis import ErrorAnalysis, Table
from cnf_jax.tasks.losses import LossConfig
from cnf_jax.tasks.metrics import Metric, divide_or_none
from cnf_jax.tasks.writers import InputFiles, MaskWriter, PredictionWriter

_SUPERPIXEL_ACCURACY = "superpixel_accuracy"


def compute_dice_loss(logits: Float[Array, "*items classes"], labels: Int[Array, "*items"]) -> Array:
    """Returns one minus the soft Dice score of the batch, averaged over the classes with equal weights."""
    axes = tuple(range(1, logits.ndim))
    targets = jax.nn.one_hot(labels, logits.shape[-1], axis=0)  # all zeros where ignored
    normalizer = materialize_on_cpu(jnp.where(labels != IGNORE, compute_log_normalizer(logits), jnp.inf))
    predicted = jnp.exp(move_classes_first(logits) - normalizer[None])
    # The added 1 gives a score of 1 to a class that is absent and is not predicted.
    return 1 - ((2 * (predicted * targets).sum(axes) + 1) / ((predicted + targets).sum(axes) + 1)).mean()


class Segmentation(Classification):
    """Classifies each pixel, and adds the Dice loss, overlap scores and mask files."""

    target_name = "mask"
    reader_name = "segmentation"
    metric_names = ("accuracy", "loss", "mean_iou", "dice", "per_class")
    loss_keys = ("class_weights", "dice")

    @classmethod
    def matches_dataset(cls, dataset: Dataset) -> bool:
        return cls is Segmentation

    @classmethod
    def get_output_names(cls, dataset: Dataset) -> tuple[str, ...]:
        return tuple(map(str, dataset.mask_class_names))

    def infer_config(self, statistics: DatasetStatistics, known: Mapping[str, Any]) -> list[InferredOverride]:
        # It is fixed for the run, since a few validation masks may have another most frequent class.
        background = known.get("data.background", int(np.argmax(statistics.class_counts)))
        return [
            InferredOverride({"data.background": background}, "the index of the most frequent class; Dice excludes it"),
            InferredOverride(
                {"loss.dice": 1.0, "loss.label_smoothing": 0.0, "evaluate.best_by": "dice"},
                f"{statistics.compute_foreground_fraction(background):.1%} of the pixels are foreground",
            ),
        ]

    def compute_loss(self, outputs: Array, targets: Array, config: LossConfig, batch_targets: Array) -> Array:
        outputs = outputs.astype(jnp.float32)
        loss = super().compute_loss(outputs, targets, config, batch_targets)
        if config.dice:
            loss += config.dice * (len(targets) / len(batch_targets)) * compute_dice_loss(outputs, targets)
        return loss

    @property
    def background(self) -> int | None:
        return self.config.get("data", {}).get("background")

    def get_metric(self, name: str) -> Metric:
        return super().get_metric("accuracy" if name == _SUPERPIXEL_ACCURACY else name)

    def collect_metric_states(self, names: Iterable[str], predictions: np.ndarray, batch: Examples) -> dict[str, Any]:
        states = super().collect_metric_states(names, predictions, batch)
        if "superpixels" in batch:
            pooled = map(_pool_superpixels, predictions, batch["mask"], batch["superpixels"])
            items = map(np.concatenate, zip(*pooled, strict=True))
            states[_SUPERPIXEL_ACCURACY] = self.get_metric("accuracy").compute_state("accuracy", *items)
        return states

    def reduce_prediction(self, prediction: np.ndarray) -> np.ndarray:
        return prediction.argmax(-1).astype(get_index_dtype(self.output_count))

    def open_writer(
        self, inputs: InputFiles, output: Path | None, input_spec: InputSpec
    ) -> contextlib.AbstractContextManager[PredictionWriter]:
        return contextlib.nullcontext(MaskWriter(inputs, output, input_spec))

    def create_error_analysis(self, example_names: Sequence[Any]) -> ErrorAnalysis:
        return _MaskAnalysis(self.spec.output_names, example_names, self.background)


class _MaskAnalysis(ConfusionAnalysis):
    """Counts the confusions of pixels, and ranks the examples by their Dice score."""

    item_name = "pixels"

    def __init__(self, output_names: Sequence[str], example_names: Sequence[Any], background: int | None) -> None:
        super().__init__(output_names, example_names)
        self._background = background

    def create_record(self, prediction: np.ndarray, target: np.ndarray) -> Any:
        probabilities, labels = select_scored_items(prediction, target)
        pair_indices = labels * len(self.output_names) + probabilities.argmax(-1)
        confusion = np.bincount(pair_indices, minlength=self.confusion.size).reshape(self.confusion.shape)
        self.confusion += confusion
        return np.stack([confusion.diagonal(), confusion.sum(1), confusion.sum(0)])

    def create_example_table(self) -> Table:
        background = int(self.confusion.sum(1).argmax()) if self._background is None else self._background
        rows: Table = []
        for name, counts in self.records:
            correct_count, pixel_count, _ = counts.sum(1)
            accuracy = divide_or_none(correct_count, pixel_count)
            rows.append([name, compute_dice([counts], background), accuracy, int(pixel_count - correct_count)])
        rows.sort(key=lambda row: (1 if row[1] is None else row[1], -row[3]))
        return [["file", "dice", "accuracy", "wrong_pixels"], *rows]


def _pool_superpixels(probabilities: np.ndarray, mask: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mean probabilities and the most frequent label of each superpixel of one image."""
    probabilities, labels = select_scored_items(probabilities, mask)
    unique_ids, groups = np.unique(ids[mask != IGNORE], return_inverse=True)
    class_count = probabilities.shape[-1]
    totals = np.stack([np.bincount(groups, column, len(unique_ids)) for column in probabilities.T], axis=-1)
    label_counts = np.bincount(groups * class_count + labels, minlength=totals.size).reshape(-1, class_count)
    return totals / label_counts.sum(-1, keepdims=True), label_counts.argmax(-1)
