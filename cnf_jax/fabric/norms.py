"""Batch norm and group norm. Both compute in float32 for every input dtype."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from cnf_jax.errors import UserError
from cnf_jax.fabric.rules import Params

NORMS = ("batch", "group", "none")  # "none" only adds an offset
EPSILON = 1e-5
MOMENTUM = 0.9
_MIN_GROUP_SIZE = 8  # in channels, so that a group on a single pixel has a nonzero variance

FeatureMap = Float[Array, "batch *size channels"]


def init_params(norm: str, channels: int) -> Params:
    offset = {"offset": jnp.zeros(channels, jnp.float32)}
    return offset if norm == "none" else offset | {"scale": jnp.ones(channels, jnp.float32)}


def init_batch_stats(channels: int) -> Params:
    mean, variance = jnp.zeros(channels, jnp.float32), jnp.ones(channels, jnp.float32)
    return {"mean": mean, "variance": variance, "batches": jnp.zeros((), jnp.float32)}


def apply_norm(norm: str, params: Params, batch_stats: Params, x: FeatureMap, train: bool) -> tuple[Array, Params]:
    """Returns `x` normalized by `norm`, which is one of `NORMS`, and `batch_stats` after this batch."""
    if norm == "batch":
        return apply_batch_norm(params, batch_stats, x, train)
    if norm == "group":
        return apply_group_norm(params, x), batch_stats
    return x + jnp.broadcast_to(params["offset"].astype(x.dtype), x.shape), batch_stats


def apply_batch_norm(params: Params, batch_stats: Params, x: FeatureMap, train: bool) -> tuple[FeatureMap, Params]:
    x = x.astype(jnp.float32)
    if not train:
        return _apply_affine(x, *compute_affine(params, batch_stats)), batch_stats

    value_count, axes = count_channel_values(x.shape), tuple(range(x.ndim - 1))
    mean = x.mean(axes)
    # Centering first keeps the variance exact and non-negative. The gradient of the mean flows through `mean_delta`,
    # whose value is zero, and not through `centered`, so the backward pass has two reductions instead of four.
    mean_delta = mean - lax.stop_gradient(mean)
    centered = x - lax.expand_dims(lax.stop_gradient(mean), axes)
    variance = jnp.square(centered).mean(axes) - jnp.square(mean_delta)
    gain = params["scale"] * lax.rsqrt(variance + EPSILON)
    batch_stats = update_batch_stats(batch_stats, mean, variance, value_count)
    return _apply_affine(centered, gain, params["offset"] - gain * mean_delta), batch_stats


def apply_group_norm(params: Params, x: FeatureMap) -> FeatureMap:
    """Normalizes groups of the smallest size of at least 8 that divides the channel count, or else a single group."""
    channels = x.shape[-1]
    group_size = next(size for size in range(min(_MIN_GROUP_SIZE, channels), channels + 1) if channels % size == 0)
    grouped = x.astype(jnp.float32).reshape(len(x), -1, channels // group_size, group_size)
    centered = grouped - grouped.mean((1, 3), keepdims=True)
    normalized = centered * lax.rsqrt(jnp.square(centered).mean((1, 3), keepdims=True) + EPSILON)
    return _apply_affine(normalized.reshape(x.shape), params["scale"], params["offset"])


def compute_affine(params: Params, batch_stats: Params) -> tuple[Array, Array]:
    """Returns the gain and the offset that batch norm applies in evaluation."""
    gain = params["scale"] * lax.rsqrt(batch_stats["variance"] + EPSILON)
    return gain, params["offset"] - gain * batch_stats["mean"]


def count_channel_values(shape: tuple[int, ...]) -> int:
    """Returns the number of values per channel in a feature map of `shape`, which must be at least 2."""
    if (value_count := math.prod(shape[:-1])) < 2:
        raise UserError(
            "Batch norm cannot train on a batch of 1: the coarsest scale has one value per channel, so its output "
            "would be constant. Use a batch of 2 or more, or group norm (model.norm=group)."
        )
    return value_count


def update_batch_stats(batch_stats: Params, mean: Array, variance: Array, value_count: int) -> Params:
    """Returns `batch_stats` updated with a batch's `mean` and biased `variance` over `value_count` values."""
    # The rate decays from 1 to 1 - MOMENTUM, so that the initial values do not bias the statistics of a short run.
    batch_count = batch_stats["batches"] + 1
    rate = jnp.maximum(1 - MOMENTUM, 3 / (batch_count + 2))
    mean = (1 - rate) * batch_stats["mean"] + rate * mean
    variance = (1 - rate) * batch_stats["variance"] + rate * (variance * (value_count / (value_count - 1)))
    return lax.stop_gradient({"mean": mean, "variance": variance, "batches": batch_count})


def _apply_affine(x: FeatureMap, gain: Array, offset: Array) -> FeatureMap:
    return x * jnp.broadcast_to(gain, x.shape) + jnp.broadcast_to(offset, x.shape)
