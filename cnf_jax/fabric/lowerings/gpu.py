"""The unfused GPU lowering: convolutions in the forms that XLA compiles to efficient cuDNN and cuBLAS calls."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from cnf_jax.fabric.geometry import EdgeGeometry
from cnf_jax.fabric.lowerings import reference
from cnf_jax.runtime import hardware

_MAX_CHUNKS = 512
_MIN_CHUNK_ROWS = 512
_MAX_THIN_KERNEL_SIZE = 128 * 128  # one thread block's tile of a matrix product


def convolve(x: Array, kernel: Array, geometry: EdgeGeometry) -> Array:
    """Expands a banded `kernel` to a dense one, which is faster than grouped convolutions to at least 256 channels."""
    kernel = geometry.band.expand_by_mask(kernel)
    if geometry.kind != "up":
        return reference.convolve(x, kernel, geometry)
    # XLA recognizes a transposed convolution only by its flipped kernel, so the two flips must not cancel.
    return _convolve_transposed(x, lax.optimization_barrier(_compute_adjoint(kernel)), geometry)


def _compute_adjoint(kernel: Array) -> Array:
    return jnp.flip(kernel, range(kernel.ndim - 2)).mT


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolve_transposed(x: Array, down_kernel: Array, geometry: EdgeGeometry) -> Array:
    """Computes an up edge as the transpose of the down edge with `down_kernel`, which also gives both gradients.

    Autodiff would store the input with its inserted zeros, and compute the kernel gradient as a forward convolution
    whose window is the whole feature map.
    """
    return reference.convolve(x, _compute_adjoint(down_kernel), geometry)


def _compute_transposed_gradients(geometry: EdgeGeometry, residuals: tuple, cotangent: Array) -> tuple[Array, Array]:
    (x, down_kernel), down = residuals, dataclasses.replace(geometry, kind="down")
    with hardware.configure_tracing(x.dtype):  # the backward pass is traced after the model's context has exited
        x_gradient, vjp = jax.vjp(lambda kernel: reference.convolve(cotangent, kernel, down), down_kernel)
    return x_gradient, vjp(x)[0]


_convolve_transposed.defvjp(lambda *inputs: (_convolve_transposed(*inputs), inputs[:2]), _compute_transposed_gradients)


def convolve_pointwise(x: Float[Array, "batch *size inputs"], kernel: Float[Array, "inputs outputs"]) -> Array:
    """Computes `x @ kernel`. A tall, thin product is split into chunks, to parallelize its kernel gradient."""
    row_count = math.prod(x.shape[1:-1])
    if row_count < _MIN_CHUNK_ROWS or kernel.size > _MAX_THIN_KERNEL_SIZE:
        return x @ kernel.astype(x.dtype)
    max_count = max(1, min(_MAX_CHUNKS // len(x), row_count // _MIN_CHUNK_ROWS))
    chunk_count = len(x) * max(count for count in range(1, max_count + 1) if row_count % count == 0)
    kernels = jnp.broadcast_to(kernel, (chunk_count, *kernel.shape)).astype(x.dtype)
    return x.reshape(chunk_count, -1, x.shape[-1]) @ kernels
