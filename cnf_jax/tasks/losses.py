"""The registry of losses, their config, and the weighted mean that reduces them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from cnf_jax.errors import UserError, require_fraction
from cnf_jax.runtime.registry import Registry

BALANCED = ("balanced",)


@dataclass(frozen=True)
class LossConfig:
    """The `loss` section of a config."""

    name: str = "cross_entropy"
    label_smoothing: float = 0.1
    class_weights: tuple[float | str, ...] = ()
    dice: float = 0.0
    options: dict[str, Any] = field(default_factory=dict)  # for a registered loss

    def __post_init__(self) -> None:
        require_fraction("loss.label_smoothing", self.label_smoothing)
        are_numbers = all(
            not isinstance(weight, str | tuple | None) and 0 <= weight < math.inf for weight in self.class_weights
        )
        if self.class_weights not in ((), BALANCED) and not (are_numbers and any(self.class_weights)):
            raise UserError("loss.class_weights must be 'balanced', or a number of 0 or more for each class.")


LOSSES: Registry[Callable[[Array, Array, LossConfig], Array]] = Registry("loss")
"""A loss maps a head's outputs, the targets and the config to one value per example or pixel."""


def compute_weighted_mean(values: Array, weights: Array, batch_weights: Array) -> Array:
    """Returns the weighted sum of a microbatch's `values`, divided by the total weight of the whole batch."""
    total_weight = batch_weights.sum().astype(jnp.float32)
    weighted_sum = jnp.where(weights > 0, weights.astype(jnp.float32) * values, 0).sum()
    return weighted_sum / jnp.where(total_weight > 0, total_weight, 1)
