"""Sum pooling and its adjoint, nearest-neighbor upsampling, for the CPU. Both run on rows of batch × channels."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from cnf_jax.fabric.geometry import Size


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def pool(x: Float[Array, "*fine_size batch channels"], fine_size: Size) -> Float[Array, "*size batch channels"]:
    rows = lax.optimization_barrier(lax.collapse(x, -2))
    for axis, length in enumerate(fine_size):
        rows = jnp.pad(rows, [(0, length % 2 * (other == axis)) for other in range(rows.ndim)])
        rows = lax.slice_in_dim(rows, 0, None, 2, axis) + lax.slice_in_dim(rows, 1, None, 2, axis)
    return lax.optimization_barrier(rows).reshape(*rows.shape[:-1], *x.shape[-2:])


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def unpool(x: Float[Array, "*size batch channels"], fine_size: Size) -> Float[Array, "*fine_size batch channels"]:
    rows = lax.optimization_barrier(lax.collapse(x, -2))
    for axis, length in enumerate(fine_size):
        rows = lax.slice_in_dim(jnp.repeat(rows, 2, axis), 0, length, axis=axis)
    return lax.optimization_barrier(rows).reshape(*fine_size, *x.shape[-2:])


pool.defvjp(lambda x, size: (pool(x, size), None), lambda size, _, cotangent: (unpool(cotangent, size),))
unpool.defvjp(lambda x, size: (unpool(x, size), None), lambda size, _, cotangent: (pool(cotangent, size),))
