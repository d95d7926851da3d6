"""Regression: one or several values per example.

The head predicts standardized values. Their training mean and standard deviation are stored with the model, so
predictions, scores and exports are in the units of the data.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from cnf_jax.data.dataset import Dataset, TargetSpec
from cnf_jax.errors import UserError
from cnf_jax.tasks.base import DatasetStatistics, InferredOverride, Task
from cnf_jax.tasks.losses import LOSSES, LossConfig
from cnf_jax.tasks.metrics import METRICS, Metric, average_defined, divide_or_none

_MIN_SCALE_RATIO, _MAX_SCALE_RATIO = 1 / 32, 4  # to the standard deviation of a source model's values


class Regression(Task):
    """Targets and predictions have shape [examples] for one value, and [examples, values] for several."""

    metric_names = ("mae", "rmse", "r2", "loss", "per_value")
    train_metric_name = "mae"
    loss_name = "squared_error"

    @classmethod
    def matches_dataset(cls, dataset: Dataset) -> bool:
        is_continuous = np.asarray(dataset.train["label"]).dtype.kind == "f" or bool(dataset.value_names)
        return cls is Regression and is_continuous and len(dataset.class_names) == 0

    def fit_parameters(self, train_targets: Any) -> dict[str, Any]:
        values = train_targets.reshape(len(train_targets), -1).astype(np.float64)
        std = np.where(np.ptp(values, axis=0) > 0, values.std(0), 1)
        return {"mean": values.mean(0).tolist(), "std": std.tolist()}

    def can_inherit_head(self, source: TargetSpec) -> bool:
        """Also requires values on the source's scale. Otherwise its standardization would not suit them."""
        if not super().can_inherit_head(source):
            return False
        (mean, std), (source_mean, source_std) = self._get_moments(), type(self)(source)._get_moments()
        is_within_scale = np.maximum(np.abs(mean - source_mean), std) <= _MAX_SCALE_RATIO * source_std
        return bool((is_within_scale & (std >= _MIN_SCALE_RATIO * source_std)).all())

    def infer_config(self, statistics: DatasetStatistics, known: Mapping[str, Any]) -> list[InferredOverride]:
        selection = InferredOverride({"evaluate.best_by": "r2"}, "the values may differ in scale")
        return super().infer_config(statistics, known) + [selection] * (self.output_count > 1)

    def compute_item_losses(self, outputs: Array, targets: Array, config: LossConfig) -> Array:
        mean, std = self._get_moments()
        return LOSSES[config.name](outputs, (targets.reshape(outputs.shape) - mean) / std, config)

    def compute_distillation_losses(self, outputs: Array, predictions: Array, temperature: float) -> Array:
        return self.compute_item_losses(outputs, predictions, LossConfig(**self.config["loss"]))

    def compute_item_scores(self, outputs: Array, targets: Array) -> Array:
        return jnp.abs(self.decode_outputs(outputs) - targets).reshape(len(targets), -1).mean(-1)

    def decode_outputs(self, outputs: Array) -> Array:
        mean, std = self._get_moments()
        return super().decode_outputs(outputs * std + mean)

    def get_metric(self, name: str) -> Metric:
        if name == "loss":
            std = self._get_moments()[1]
            return Metric(lambda *items: np.square(_collect_errors(*items)[0] / std).mean(-1), higher_is_better=False)
        return super().get_metric(name)

    def _get_moments(self) -> tuple[np.ndarray, np.ndarray]:
        mean, std = (np.array([self.spec.parameters[key]], np.float32) for key in ("mean", "std"))
        return mean, std


def _compute_residuals(outputs: Array, targets: Array, config: LossConfig) -> Array:
    if not jnp.issubdtype(targets.dtype, jnp.floating):
        raise UserError(f"loss.name={config.name} is for regression, and these targets are classes. Use cross_entropy.")
    return outputs - targets


LOSSES.register("squared_error", lambda *arguments: jnp.square(_compute_residuals(*arguments)).mean(-1))
LOSSES.register("absolute_error", lambda *arguments: jnp.abs(_compute_residuals(*arguments)).mean(-1))


def _collect_errors(predictions: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the errors and the targets, both as [examples, values] in float64."""
    targets = targets.reshape(len(targets), -1).astype(np.float64)
    return predictions.reshape(targets.shape) - targets, targets


def _compute_value_scores(states: list[tuple[np.ndarray, np.ndarray]]) -> list[dict[str, float | None]]:
    """Returns the scores of each value. `r2` is None for a value whose targets are constant."""
    errors, targets = map(np.concatenate, zip(*states, strict=True))
    columns = zip(np.abs(errors).mean(0), np.square(errors).mean(0), (targets - targets[0]).var(0), strict=True)
    return [
        {"mae": float(mae), "rmse": float(np.sqrt(mse)), "r2": divide_or_none(variance - mse, variance)}
        for mae, mse, variance in columns
    ]


def _average_value_score(name: str, states: list[tuple[np.ndarray, np.ndarray]]) -> float | None:
    return average_defined(scores[name] for scores in _compute_value_scores(states))


for _name in ("mae", "rmse", "r2"):
    _finish = functools.partial(_average_value_score, _name)
    METRICS.register(_name, Metric(_collect_errors, _finish, higher_is_better=_name == "r2", target_dtype="float32"))
METRICS.register(
    "per_value", Metric(_collect_errors, _compute_value_scores, target_dtype="float32", is_per_output=True)
)
