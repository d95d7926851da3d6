"""Upsampling by an integer factor. The ONNX exporter recognizes these jitted functions by name, as `Resize`."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from cnf_jax.runtime.hardware import materialize_on_cpu

Signal = Float[Array, "batch *size channels"]


@functools.partial(jax.jit, static_argnums=1)
def upsample_nearest(x: Signal, factor: int) -> Signal:
    for axis in range(1, x.ndim - 1):
        x = jnp.repeat(x, factor, axis)
    return x


@functools.partial(jax.jit, static_argnums=1)
def upsample_linear(x: Signal, factor: int) -> Signal:
    """Interpolates between pixel centers. `jax.image.resize` does that with matrices, quadratic in an axis's length.

    It computes with the channel axis first, as the losses of masks do, so that XLA cancels the transposes between them.
    """
    offsets = [(phase + 0.5) / factor - 0.5 for phase in range(factor)]
    x = jnp.moveaxis(x, -1, 0)
    for axis in reversed(range(2, x.ndim)):  # interleaving the last axis is slowest, so it gets the smallest array
        select = functools.partial(lax.slice_in_dim, x := materialize_on_cpu(x), axis=axis)
        padded, length = jnp.concatenate([select(0, 1), x, select(-1, None)], axis), x.shape[axis]
        before, center, after = (lax.slice_in_dim(padded, start, start + length, axis=axis) for start in range(3))
        phases = [(1 - abs(offset)) * center + abs(offset) * (before if offset < 0 else after) for offset in offsets]
        x = lax.collapse(jnp.stack(phases, axis + 1), axis, axis + 2)
    return jnp.moveaxis(materialize_on_cpu(x), 0, -1)
