import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cnf_jax.data.columns import IGNORE
from cnf_jax.data.dataset import TargetSpec
from cnf_jax.tasks.losses import LossConfig
from cnf_jax.tasks.registry import create_task

LOGITS = np.random.RandomState(0).normal(size=(2, 2, 3)).astype(np.float32)
PROBABILITIES = np.exp(LOGITS) / np.exp(LOGITS).sum(-1, keepdims=True)


def compute_mask_loss(logits, masks, config):
    return create_task(TargetSpec("mask", "segmentation", ("a", "b", "c"))).compute_loss(logits, masks, config, masks)


def test_loss_is_the_mean_over_scored_pixels():
    scored_pixels = [(np.log(PROBABILITIES[0, 0]), 2), (np.log(PROBABILITIES[1, 1]), 0)]
    expected = np.mean([-0.9 * row[label] - 0.1 * row.mean() for row, label in scored_pixels])
    assert compute_mask_loss(LOGITS, jnp.array([[2, IGNORE], [IGNORE, 0]]), LossConfig()) == pytest.approx(expected)


def test_class_weights_and_dice_match_a_reference_loop():
    masks, label_by_pixel = jnp.array([[2, 2], [IGNORE, 0]]), {(0, 0): 2, (0, 1): 2, (1, 1): 0}
    pixels = [(PROBABILITIES[index], label) for index, label in label_by_pixel.items()]
    cross_entropy = np.average([-np.log(row[label]) for row, label in pixels], weights=[0.25, 0.25, 1])
    dice_scores = [
        (2 * sum(row[k] for row, label in pixels if label == k) + 1)
        / (sum(row[k] + (label == k) for row, label in pixels) + 1)
        for k in range(3)
    ]
    config = LossConfig(label_smoothing=0, class_weights=(1, 5, 0.25), dice=0.5)
    assert compute_mask_loss(LOGITS, masks, config) == pytest.approx(cross_entropy + 0.5 * (1 - np.mean(dice_scores)))


def test_fully_ignored_batch_has_zero_loss_and_gradient():
    loss, gradient = jax.value_and_grad(compute_mask_loss)(LOGITS, jnp.full((2, 2), IGNORE), LossConfig(dice=1))
    assert loss == 0 and not gradient.any()
