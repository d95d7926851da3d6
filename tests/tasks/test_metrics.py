import numpy as np
import pytest
from sklearn import metrics as sklearn

from cnf_jax import UserError, register_metric
from cnf_jax.tasks.registry import get_metric

RANDOM = np.random.RandomState(0)
PROBABILITIES, LABELS = RANDOM.dirichlet([1, 1, 1], 200), RANDOM.randint(3, size=200)
PREDICTED = PROBABILITIES.argmax(-1)


def compute_score(name, probabilities=PROBABILITIES, labels=LABELS, batch_count=7):
    metric = get_metric(name)
    batches = zip(np.array_split(probabilities, batch_count), np.array_split(labels, batch_count), strict=True)
    return metric.compute_score([metric.compute_state(name, *batch) for batch in batches])


def test_metrics_match_scikit_learn():
    assert compute_score("accuracy") == pytest.approx(sklearn.accuracy_score(LABELS, PREDICTED))
    assert compute_score("loss") == pytest.approx(sklearn.log_loss(LABELS, PROBABILITIES))
    assert compute_score("mean_iou") == pytest.approx(sklearn.jaccard_score(LABELS, PREDICTED, average="macro"))
    assert compute_score("balanced_accuracy") == pytest.approx(sklearn.balanced_accuracy_score(LABELS, PREDICTED))
    foreground_classes = np.argsort(np.bincount(LABELS))[:2]
    expected_dice = sklearn.f1_score(LABELS, PREDICTED, labels=foreground_classes, average="macro")
    assert compute_score("dice") == pytest.approx(expected_dice)
    precision, recall, _, count = sklearn.precision_recall_fscore_support(LABELS, PREDICTED, average=None)
    for name, expected in {"precision": precision, "recall": recall, "count": count}.items():
        assert [scores[name] for scores in compute_score("per_class")] == pytest.approx(expected)


def test_auc_is_the_fraction_of_correctly_ordered_pairs():
    positive, labels = PROBABILITIES[:, 0], (LABELS == 0).astype(int)
    expected = (positive[labels == 1, None] > positive[labels == 0]).mean()
    assert compute_score("auc", np.stack([1 - positive, positive], -1), labels) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["accuracy", "loss", "mean_iou", "dice", "balanced_accuracy", "auc"])
def test_score_of_no_examples_is_none(name):
    assert compute_score(name, PROBABILITIES[:0], LABELS[:0]) is None


def test_counts_neither_saturate_in_float32_nor_overflow_in_uint8():
    pixel_count, batch_count = 4097, 8193  # their product exceeds 2**24
    probabilities = np.tile(np.eye(20, dtype=np.float32)[19], (pixel_count, 1))
    labels = np.full(pixel_count, 19, np.uint8)
    labels[0] = 18

    def score_repeated_batch(name):
        metric = get_metric(name)
        return metric.compute_score([metric.compute_state(name, probabilities, labels)] * batch_count)

    assert score_repeated_batch("accuracy") == (pixel_count - 1) / pixel_count
    counts = [scores["count"] for scores in score_repeated_batch("per_class")[18:]]
    assert counts == [batch_count, (pixel_count - 1) * batch_count]


def test_metric_that_returns_a_batch_mean_is_rejected():
    register_metric("mean_of_means", lambda probabilities, labels: (probabilities.argmax(-1) == labels).mean())
    with pytest.raises(UserError, match="one value per row"):
        compute_score("mean_of_means")
