"""The metrics of classification and segmentation. Each takes probabilities, [items, classes], and labels, [items]."""

import functools
from typing import Any

import numpy as np
from jaxtyping import Int

from cnf_jax.data.columns import IGNORE
from cnf_jax.tasks.metrics import METRICS, Metric, average_defined, divide_or_none


def select_scored_items(probabilities: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns a row for each example or pixel whose label is not IGNORE."""
    probabilities, labels = probabilities.reshape(labels.size, -1), labels.ravel().astype(np.int64)
    is_scored = labels != IGNORE
    return (probabilities, labels) if is_scored.all() else (probabilities[is_scored], labels[is_scored])


def compute_class_scores(states: list[np.ndarray]) -> list[dict[str, Any]]:
    return [
        {
            "count": int(true_count),
            "recall": divide_or_none(correct_count, true_count),
            "precision": divide_or_none(correct_count, predicted_count),
            "iou": divide_or_none(correct_count, true_count + predicted_count - correct_count),
            "dice": divide_or_none(2 * correct_count, true_count + predicted_count),
        }
        for correct_count, true_count, predicted_count in np.sum(states, axis=0).T
    ]


def compute_dice(states: list[np.ndarray], background: int | None = None) -> float | None:
    """Returns the mean Dice score of the classes that occur, without `background` or else the most frequent class."""
    class_scores = compute_class_scores(states)
    del class_scores[np.argmax([scores["count"] for scores in class_scores]) if background is None else background]
    return average_defined(scores["dice"] for scores in class_scores)


def _average_class_score(name: str, states: list[np.ndarray]) -> float | None:
    return average_defined(scores[name] for scores in compute_class_scores(states))


def _count_outcomes(probabilities: np.ndarray, labels: np.ndarray) -> Int[np.ndarray, "3 classes"]:
    """Returns the numbers of correct, true and predicted items of each class."""
    predicted = probabilities.argmax(-1)
    groups = (labels[predicted == labels], labels, predicted)
    return np.stack([np.bincount(group, minlength=probabilities.shape[-1]) for group in groups])


def _compute_cross_entropy(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Applies no label smoothing, so that runs with different training losses are comparable."""
    return -np.log(np.maximum(probabilities[np.arange(len(labels)), labels], np.finfo(np.float32).tiny))


def _compute_auc(states: list[tuple[np.ndarray, np.ndarray]]) -> float | None:
    """Returns the area under the ROC curve of each class against the rest, averaged over the classes that occur."""
    from sklearn.metrics import roc_auc_score

    probabilities, labels = map(np.concatenate, zip(*states, strict=True))
    if len(classes := np.unique(labels)) < 2:
        return None
    return float(np.mean([roc_auc_score(labels == index, probabilities[:, index]) for index in classes]))


for _name, _metric in {
    "accuracy": Metric(lambda probabilities, labels: probabilities.argmax(-1) == labels),
    "loss": Metric(_compute_cross_entropy, higher_is_better=False),
    "per_class": Metric(_count_outcomes, compute_class_scores, is_per_output=True),
    "mean_iou": Metric(_count_outcomes, functools.partial(_average_class_score, "iou")),
    "dice": Metric(_count_outcomes, compute_dice),
    "balanced_accuracy": Metric(_count_outcomes, functools.partial(_average_class_score, "recall")),
    "auc": Metric(lambda probabilities, labels: (probabilities, labels), _compute_auc),
}.items():
    METRICS.register(_name, _metric._replace(target_dtype="int32"))
