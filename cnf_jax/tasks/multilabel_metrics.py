"""The metrics of multi-label classification. Each takes probabilities and targets, both [examples, classes].

A target of IGNORE is not scored. The `finish` functions of `THRESHOLD_SCORES` also take the model's thresholds.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cnf_jax.data.columns import IGNORE
from cnf_jax.tasks.metrics import METRICS, Metric, average_defined, divide_or_none

Batches = list[tuple[np.ndarray, np.ndarray]]


def apply_thresholds(probabilities: np.ndarray, thresholds: Sequence[float]) -> np.ndarray:
    """Returns whether each class on the last axis of `probabilities` is predicted."""
    return probabilities >= np.array(thresholds)


def compute_cross_entropies(probabilities: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Returns the binary cross-entropy of each example: the mean over the classes, with 0 for an unknown one."""
    likelihoods = np.select([targets == 1, targets == 0], [probabilities, 1 - probabilities], 1)
    return -np.log(np.maximum(likelihoods, np.finfo(np.float32).epsneg), dtype=np.float64).mean(-1)


def iterate_classes(batches: Batches) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the boolean targets and the probabilities of each class, for the examples in which it is known."""
    probabilities, targets = map(np.concatenate, zip(*batches, strict=True))
    for class_targets, class_probabilities in zip(targets.T, probabilities.T, strict=True):
        is_known = class_targets != IGNORE
        yield class_targets[is_known] == 1, class_probabilities[is_known]


def compute_average_precisions(batches: Batches) -> list[float | None]:
    """Returns the average precision of each class, or None for a class without a positive example."""
    from sklearn.metrics import average_precision_score

    return [float(average_precision_score(*pair)) if pair[0].any() else None for pair in iterate_classes(batches)]


def _compute_auc(batches: Batches) -> float | None:
    from sklearn.metrics import roc_auc_score

    pairs = iterate_classes(batches)
    return average_defined(float(roc_auc_score(*pair)) for pair in pairs if pair[0].any() and not pair[0].all())


def _count_outcomes(batches: Batches, thresholds: Sequence[float]) -> np.ndarray:
    """Returns [classes, 3]: the numbers of true positive, positive and predicted examples."""
    probabilities, targets = map(np.concatenate, zip(*batches, strict=True))
    is_positive, is_predicted = targets == 1, apply_thresholds(probabilities, thresholds) & (targets != IGNORE)
    return np.stack([is_positive & is_predicted, is_positive, is_predicted], -1).sum(0)


def _compute_f1(true_positive_count: int, positive_count: int, predicted_count: int) -> float | None:
    return divide_or_none(2 * true_positive_count, positive_count + predicted_count)


def _compute_macro_f1(batches: Batches, thresholds: Sequence[float]) -> float | None:
    return average_defined(_compute_f1(*counts) for counts in _count_outcomes(batches, thresholds))


def _compute_micro_f1(batches: Batches, thresholds: Sequence[float]) -> float | None:
    return _compute_f1(*_count_outcomes(batches, thresholds).sum(0))


def _compute_class_scores(batches: Batches, thresholds: Sequence[float]) -> list[dict[str, Any]]:
    rows = zip(_count_outcomes(batches, thresholds), thresholds, compute_average_precisions(batches), strict=True)
    return [
        {
            "count": int(positive_count),
            "threshold": threshold,
            "recall": divide_or_none(true_positive_count, positive_count),
            "precision": divide_or_none(true_positive_count, predicted_count),
            "f1": _compute_f1(true_positive_count, positive_count, predicted_count),
            "average_precision": average_precision,
        }
        for (true_positive_count, positive_count, predicted_count), threshold, average_precision in rows
    ]


def _collect_batch(probabilities: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return probabilities, targets


def _create_metric(finish: Any, is_per_output: bool = False) -> Metric:
    return Metric(_collect_batch, finish, is_per_output=is_per_output, task_name="multilabel")


THRESHOLD_SCORES = (_compute_macro_f1, _compute_micro_f1, _compute_class_scores)

OVERRIDDEN_METRICS = {
    "loss": Metric(compute_cross_entropies, higher_is_better=False),
    "auc": _create_metric(_compute_auc),
    "per_class": _create_metric(_compute_class_scores, is_per_output=True),
}
"""The metrics whose registered definitions are those of classification."""

METRICS.register(
    "mean_average_precision", _create_metric(lambda batches: average_defined(compute_average_precisions(batches)))
)
METRICS.register("f1", _create_metric(_compute_macro_f1))
METRICS.register("micro_f1", _create_metric(_compute_micro_f1))
