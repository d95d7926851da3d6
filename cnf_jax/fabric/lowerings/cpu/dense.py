"""Dense edge convolutions for the CPU.

XLA has one fast CPU convolution: forward, channels last, without input dilation. oneDNN is efficient only on long
rows, so the batch axis is merged into the row, and even a 2×2 feature map runs at full speed.
"""

import itertools
import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from cnf_jax.fabric.bands import Band
from cnf_jax.fabric.geometry import EdgeGeometry
from cnf_jax.fabric.lowerings.cpu.adjoint import Padding, compute_padding, convolve_valid_taps, create_convolution
from cnf_jax.fabric.lowerings.reference import convolve_channels_last

# A call to the convolution library has a fixed overhead of tens of microseconds.
_MAX_PATCH_POSITIONS = 64  # in the whole batch; up to this count, gathering patches costs less than the overhead
_MIN_PER_PHASE_WORK = 2**21  # the positions × inputs × outputs from which an up edge is faster with one call per phase
_MIN_ROW_BATCH_SIZE = 8  # from this size, the batch axis alone is a long enough row
_ONEDNN_DTYPE = jnp.bfloat16  # other dtypes use Eigen, which is fastest with the batch axis first


def _convolve_forward(x: Array, kernel: Array, geometry: EdgeGeometry) -> Array:
    is_compute_bound = min(kernel.shape[-2:]) >= 32
    if geometry.kind != "up" or (is_compute_bound and x.size * kernel.shape[-1] >= _MIN_PER_PHASE_WORK):
        return convolve_valid_taps(_correlate, x, kernel, geometry)
    phase_kernel = _build_phase_kernel(kernel, geometry)  # it has zero taps, but needs one call and one pass over `x`
    y = _correlate(x, phase_kernel, [(0, tap_count - 1) for tap_count in phase_kernel.shape[:-2]], 1)
    y = _interleave_phases(y, geometry)
    if len(geometry.fine_size) == 1:  # in 1-D, interleaving is faster if it is not fused into the node's sum
        y = lax.optimization_barrier(lax.collapse(y, -2)).reshape(y.shape)
    return y


def _build_phase_kernel(kernel: Array, geometry: EdgeGeometry) -> Float[Array, "*taps inputs phases*outputs"]:
    """Converts an up edge's `kernel` to taps on x[i] and x[i+1], with the even and odd positions as output channels."""
    rank = len(geometry.fine_size)
    tap_counts, phase_counts = np.minimum([geometry.coarse_size, geometry.fine_size], 2).tolist()
    # After a flip and a leading zero, the taps are [0, w2, w1, w0]: the (even, odd) pairs for x[i+1] and for x[i].
    taps = jnp.pad(jnp.flip(kernel, range(rank)), [(1, 0)] * rank + [(0, 0)] * 2)
    taps = jnp.flip(taps.reshape(*(2, 2) * rank, *kernel.shape[-2:]), range(0, 2 * rank, 2))
    taps = taps[tuple(slice(count) for count in itertools.chain(*zip(tap_counts, phase_counts, strict=True)))]
    taps = taps.transpose(*range(0, 2 * rank + 1, 2), *range(1, 2 * rank + 2, 2))
    return taps.reshape(*tap_counts, kernel.shape[-2], -1)


def _interleave_phases(y: Array, geometry: EdgeGeometry) -> Array:
    """Rearranges `y` from [*coarse_size, batch, phases * outputs] to [*fine_size, batch, outputs]."""
    rank = len(geometry.fine_size)
    y = y.reshape(*y.shape[:-1], *(min(length, 2) for length in geometry.fine_size), -1)
    y = jnp.moveaxis(y, range(-1 - rank, -1), range(1, 2 * rank, 2))
    for axis, length in enumerate(geometry.fine_size):
        y = lax.slice_in_dim(lax.collapse(y, axis, axis + 2), 0, length, axis=axis)
    return y


def _correlate(x: Array, kernel: Array, padding: Padding, stride: int) -> Array:
    *size, batch_size, _ = x.shape
    strides = [stride] * len(size)
    if math.prod(x.shape[:-1]) <= _MAX_PATCH_POSITIONS * math.prod(strides):
        return _correlate_patches(x, kernel, padding, strides)
    if batch_size == 1 or x.dtype != _ONEDNN_DTYPE:
        y = jnp.moveaxis(convolve_channels_last(jnp.moveaxis(x, -2, 0), kernel, padding, stride), 0, -2)
    elif stride > 1 and batch_size >= _MIN_ROW_BATCH_SIZE and len(size) < 3:  # oneDNN supports at most 3 spatial axes
        y = convolve_channels_last(x[None], kernel[..., None, :, :], [*padding, (0, 0)], [*strides, 1])[0]
    else:
        y = _correlate_rows(x, kernel, padding, stride=stride)[..., ::stride, :, :]
    return lax.optimization_barrier(y)  # otherwise the next addition is fused into oneDNN, where it is slow


def _correlate_patches(x: Array, kernel: Array, padding: Padding, strides: list[int]) -> Array:
    padded, taps = jnp.pad(x, [*padding, (0, 0), (0, 0)]), kernel.shape[:-2]
    stops = np.subtract(padded.shape[:-2], taps) + 1
    patches = [padded[*map(slice, tap, stops + tap, strides)] for tap in np.ndindex(taps)]
    return jnp.concatenate(patches, -1) @ kernel.reshape(-1, kernel.shape[-1])


def _correlate_rows(x: Array, kernel: Array, padding: Padding, stride: int = 1, dilation: int = 1) -> Array:
    """Correlates `x` with its last spatial axis merged into axis -2. That axis has dilated taps and no `stride`."""
    *size, batch_size, channels = x.shape
    *outer_padding, (before, after) = padding
    rows, outer_rank = x.reshape(1, *size[:-1], -1, channels), len(outer_padding)
    row_padding = [*outer_padding, (before * batch_size, after * batch_size)]
    dilations = [*[dilation] * outer_rank, dilation * batch_size]
    y = convolve_channels_last(rows, kernel, row_padding, [*[stride] * outer_rank, 1], rhs_dilation=dilations)[0]
    return y.reshape(*y.shape[:-2], -1, batch_size, y.shape[-1])


def move_batch_last(x: Float[Array, "*size batch channels"]) -> Float[Array, "*size channels*batch"]:
    # If the producer of `x` were fused into the transpose, its memory accesses would be strided.
    return lax.collapse(lax.optimization_barrier(x).swapaxes(-1, -2), -2)


def compute_kernel_gradient(x: Float[Array, "*size inputs*batch"], cotangent: Array, geometry: EdgeGeometry) -> Array:
    """Correlates `x` with `cotangent`, with the batch as the contracted axis. `geometry` is a same or down edge."""
    x = x.reshape(*x.shape[:-1], -1, cotangent.shape[-2])
    return _correlate_rows(x, cotangent, compute_padding(geometry), dilation=geometry.stride)


convolve = create_convolution(
    _convolve_forward,
    lambda kernel: kernel.swapaxes(-1, -2),
    lambda x, cotangent, geometry: compute_kernel_gradient(move_batch_last(x), cotangent, geometry),
)


def convolve_pointwise(x: Float[Array, "positions inputs"], kernel: Float[Array, "inputs outputs"]) -> Array:
    """Computes `x @ kernel` as a convolution on one pixel, which is several times faster than XLA's tall matmul."""
    if x.dtype != _ONEDNN_DTYPE:
        return x @ kernel
    pixel, taps = x[None], jnp.pad(kernel[None], [(1, 1), (0, 0), (0, 0)])
    return convolve(pixel, taps, EdgeGeometry("same", (1,), Band(*kernel.shape)))[0]
