"""The registry of metrics. They run on the host in 64 bits, so that no pixel count saturates or overflows."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from cnf_jax.errors import UserError
from cnf_jax.runtime.registry import Registry

Collector = Callable[[np.ndarray, np.ndarray], Any]


class Metric(NamedTuple):
    """A score that is computed batch by batch, for `cnf_jax.register_metric`.

    Attributes:
        collect: Maps the predictions and targets of one batch to a state. Both have a row per example or pixel,
            without the ignored ones.
        finish: Maps the list of all states to the score. Without it, `collect` returns one value per row, and the
            score is their mean.
        higher_is_better: The direction in which `evaluate.best_by` and sweeps rank the score.
        target_dtype: If set, the metric is refused for a task with another `Task.target_dtype`.
        is_per_output: Whether `finish` returns a list with an entry per class or value, to be reported by name.
        task_name: If set, the metric is refused for a task with another `Task.reader_name`.

    Examples:
        >>> import cnf_jax, numpy as np
        >>> max_error = cnf_jax.Metric(lambda predicted, true: abs(predicted - true).max(), max, higher_is_better=False)
        >>> float(max_error.finish([max_error.collect(np.array([1.0, 4.0]), np.array([1.5, 2.0]))]))
        2.0
    """

    collect: Collector
    finish: Callable[[list[Any]], Any] | None = None
    higher_is_better: bool = True
    target_dtype: str | None = None
    is_per_output: bool = False
    task_name: str | None = None

    def compute_state(self, name: str, predictions: np.ndarray, targets: np.ndarray) -> Any:
        if self.finish:
            return self.collect(predictions, targets)
        values = np.asarray(self.collect(predictions, targets))
        if values.shape != (len(targets),):  # a mean of means would depend on the batch size
            raise UserError(f"The metric {name!r} must return one value per row, not shape {values.shape}.")
        return float(values.sum(dtype=np.float64)), values.size

    def compute_score(self, states: list[Any]) -> Any:
        score: Any = self.finish(states) if self.finish else divide_or_none(*np.sum(states, axis=0))
        return score.tolist() if hasattr(score, "tolist") else score


METRICS: Registry[Metric | Collector] = Registry("metric")


def get_metric(name: str) -> Metric:
    metric = METRICS[name]
    return metric if isinstance(metric, Metric) else Metric(metric)


def divide_or_none(numerator: float, denominator: float) -> float | None:
    """Returns None instead of NaN, which JSON cannot hold, if `denominator` is 0."""
    return float(numerator / denominator) if denominator else None


def average_defined(values: Iterable[float | None]) -> float | None:
    """Returns the mean of the values that are not None."""
    defined_values = [value for value in values if value is not None]
    return divide_or_none(sum(defined_values), len(defined_values))
