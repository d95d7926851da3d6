"""A fused norm, skip and activation for the CPU, with few passes over the feature map and no float32 copy of it.

Feature maps are flattened to long rows, because XLA's loops over a few channels are up to six times slower. The
optimization barriers fix which arrays are materialized and in which shape; without them XLA undoes the flattening.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from cnf_jax.fabric import norms, rules
from cnf_jax.fabric.rules import Activation, Params

_MIN_ROW_LENGTH = 128

Vector = Float[Array, " channels"]


def apply_fused_norm(
    norm: str, train: bool, activation: Activation, params: Params, batch_stats: Params, x: Array, skip: Array | None
) -> tuple[Array, Params]:
    """Returns the output and the new `batch_stats`. `norm` is "batch" or "none", and `x` has its channel axis last."""
    rows, skip = _flatten_to_rows(x), None if skip is None else _flatten_to_rows(skip)
    if norm == "batch" and train:
        value_count = norms.count_channel_values(x.shape)
        mean, variance = _compute_moments(lax.stop_gradient(rows), x.shape[-1])
        batch_stats = norms.update_batch_stats(batch_stats, mean, variance, value_count)
        y = _normalize_rows(activation, rows, skip, params, mean, lax.rsqrt(variance + norms.EPSILON))
    else:
        gain, offset = norms.compute_affine(params, batch_stats) if norm == "batch" else (None, params["offset"])
        y = jax.checkpoint(functools.partial(_compute_output, activation), prevent_cse=False)(rows, skip, gain, offset)
    return y.reshape(x.shape), batch_stats


def _flatten_to_rows(x: Array) -> Array:
    start_axis = next((axis for axis in range(x.ndim - 1, 0, -1) if math.prod(x.shape[axis:]) >= _MIN_ROW_LENGTH), 1)
    return lax.optimization_barrier(lax.collapse(x, start_axis))


def _compute_moments(rows: Array, channels: int) -> tuple[Vector, Vector]:
    mean = _compute_mean(channels, rows)
    if rows.dtype != jnp.bfloat16:
        return mean, _compute_mean(channels, jnp.square(_apply_affine(rows, None, -mean)))
    rows, mean = lax.optimization_barrier((rows, mean))
    # The cancellation error of E[x²] - E[x]² is no larger than the rounding error of bfloat16.
    return mean, jnp.maximum(_compute_mean(channels, rows, square=True) - jnp.square(mean), 0)


def _compute_mean(channels: int, *factors: Array, square: bool = False) -> Vector:
    """Returns the per-channel mean of the product of `factors`, or with `square` of the square of that product."""
    if factors[0].dtype == jnp.bfloat16:  # each sum needs a distinct barrier, or XLA stores one shared float32 copy
        factors = lax.optimization_barrier(factors)
    product = functools.reduce(jnp.multiply, (factor.astype(jnp.float32) for factor in factors))
    sums = (jnp.square(product) if square else product).sum(range(product.ndim - 1))
    return lax.optimization_barrier(sums).reshape(-1, channels).sum(0) / (product.size // channels)


def _apply_affine(rows: Array, gain: Vector | None, offset: Vector | None, skip: Array | None = None) -> Array:
    """Returns `rows * gain + offset + skip` in float32, without the operands that are None."""

    def broadcast_to_rows(vector: Vector) -> Array:
        row = lax.optimization_barrier(jnp.tile(vector, rows.shape[-1] // len(vector)))
        return jnp.broadcast_to(row, rows.shape)

    y = rows.astype(jnp.float32) if gain is None else rows.astype(jnp.float32) * broadcast_to_rows(gain)
    y = y if offset is None else y + broadcast_to_rows(offset)
    return y if skip is None else y + skip.astype(jnp.float32)


def _compute_output(
    activation: Activation, rows: Array, skip: Array | None, gain: Vector | None, offset: Vector
) -> Array:
    y = _apply_affine(rows, gain, offset, skip)
    return lax.optimization_barrier(activation({}, y).astype(rows.dtype))


def _compute_gain_and_offset(params: Params, mean: Vector, inverse_std: Vector) -> tuple[Vector, Vector]:
    gain = params["scale"] * inverse_std
    return gain, params["offset"] - gain * mean


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _normalize_rows(
    activation: Activation, rows: Array, skip: Array | None, params: Params, mean: Vector, inverse_std: Vector
) -> Array:
    """Applies batch norm with the `mean` and `inverse_std` of `rows`. The gradient of `rows` includes their terms."""
    return _compute_output(activation, rows, skip, *_compute_gain_and_offset(params, mean, inverse_std))


def _compute_gradients(activation: Activation, residuals: tuple, cotangent: Array) -> tuple:
    rows, skip, params, mean, inverse_std = residuals
    rows, channels = lax.optimization_barrier(rows), len(mean)
    gain, offset = _compute_gain_and_offset(params, mean, inverse_std)
    if activation is rules.relu:
        cotangent = jnp.where(_apply_affine(rows, gain, offset, skip) > 0, cotangent, 0)
    elif activation is not rules.identity:
        _, vjp = jax.vjp(functools.partial(activation, {}), _apply_affine(rows, gain, offset, skip))
        cotangent = vjp(cotangent.astype(jnp.float32))[0].astype(cotangent.dtype)
    cotangent = lax.optimization_barrier(cotangent)

    offset_term = _compute_mean(channels, cotangent)
    scale_term = (_compute_mean(channels, cotangent, rows) - mean * offset_term) * inverse_std
    slope = -gain * inverse_std * scale_term
    gradient = _apply_affine(cotangent, gain, None) + _apply_affine(rows, slope, -gain * offset_term - slope * mean)
    value_count = rows.size // channels
    params_gradient = {"scale": scale_term * value_count, "offset": offset_term * value_count}
    skip_gradient = None if skip is None else cotangent
    return lax.optimization_barrier(gradient.astype(rows.dtype)), skip_gradient, params_gradient, None, None


_normalize_rows.defvjp(lambda activation, *inputs: (_normalize_rows(activation, *inputs), inputs), _compute_gradients)
