"""Chooses a decision threshold per class from validation predictions.

The threshold with the best exact F1 score overfits a class with few examples. Here each example counts fractionally for
the thresholds near its logit, and the F1 curve of a class is mixed with the mean curve of all classes.
"""

import numpy as np
from jaxtyping import Float, Int

DEFAULT_THRESHOLD = 0.5

_CANDIDATE_LOGITS = np.linspace(-10, 10, 401)
_SMOOTHING_SCALE = 0.2  # in logits
_PRIOR_EXAMPLE_COUNT = 10  # a class with this many positive examples has the same weight as the mean curve
_DISTANCE_PENALTY = 0.1  # F1 per logit of distance from `DEFAULT_THRESHOLD`, divided by the count of all positives


def choose_thresholds(
    probabilities: Float[np.ndarray, "examples classes"], targets: Int[np.ndarray, "examples classes"]
) -> list[float]:
    """Returns the threshold of each class. A target other than 0 and 1 is unknown.

    A class without positive or without negative examples gets the best threshold of the mean curve.

    >>> choose_thresholds(np.array([[0.9], [0.1]]), np.array([[1], [0]]))
    [0.5]
    """
    positives, negatives = (_compute_logit_histograms(probabilities, targets == value) for value in (1, 0))
    positive_counts = positives.sum(1, keepdims=True)
    evidence_counts = np.minimum(positive_counts, negatives.sum(1, keepdims=True))
    if not evidence_counts.any():
        return [DEFAULT_THRESHOLD] * targets.shape[1]
    # The fraction with which an example at the row's logit is above the column's threshold.
    acceptance = _compute_sigmoid(np.subtract.outer(_CANDIDATE_LOGITS, _CANDIDATE_LOGITS) / _SMOOTHING_SCALE)
    true_positives, false_positives = positives @ acceptance, negatives @ acceptance
    curves = 2 * true_positives / (true_positives + false_positives + np.maximum(positive_counts, 1))
    weights = evidence_counts / (evidence_counts + _PRIOR_EXAMPLE_COUNT)
    mean_curve = (weights * curves).sum(0) / weights.sum()
    penalties = _DISTANCE_PENALTY * np.abs(_CANDIDATE_LOGITS) / evidence_counts.sum()
    best_indices = (weights * curves + (1 - weights) * mean_curve - penalties[None]).argmax(1)
    return [float(f"{threshold:.6g}") for threshold in _compute_sigmoid(_CANDIDATE_LOGITS[best_indices])]


def _compute_logit_histograms(probabilities: np.ndarray, is_counted: np.ndarray) -> np.ndarray:
    """Returns [classes, candidates]: the number of counted examples whose logit is nearest to each candidate."""
    edges = _compute_sigmoid((_CANDIDATE_LOGITS[1:] + _CANDIDATE_LOGITS[:-1]) / 2)
    columns = (column[mask] for column, mask in zip(probabilities.T, is_counted.T, strict=True))
    return np.array([np.bincount(np.searchsorted(edges, column), minlength=len(edges) + 1) for column in columns])


def _compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits))
