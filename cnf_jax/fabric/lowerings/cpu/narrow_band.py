"""A band of width 3 between equal channel counts, as shifted multiply-adds that XLA fuses into one vectorized loop."""

import functools
import operator

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from cnf_jax.fabric.geometry import EdgeGeometry
from cnf_jax.fabric.lowerings.cpu import dense
from cnf_jax.fabric.lowerings.cpu.adjoint import Padding, convolve_valid_taps, create_convolution

_MIN_CHANNELS = 32  # with fewer channels, one dense convolution is faster
_TILE_WIDTHS = ((4096, 16), (512, 32), (0, 64))  # (minimum positions, channels): call overhead dominates small maps
_MAX_UNROLLED_TILES = 4  # without a loop, XLA shares the common slices of different edges


def supports_edge(geometry: EdgeGeometry) -> bool:
    band = geometry.band
    return band.width == 3 and band.inputs == band.channels == band.outputs >= _MIN_CHANNELS


def _correlate(x: Array, kernel: Array, padding: Padding, stride: int) -> Array:
    """Correlates `x` with `kernel`, whose band is treated as an additional tap axis along the channels."""
    # The barriers prevent the fusion of producers and consumers into the loop, which would disable vectorization.
    padded, kernel = lax.optimization_barrier((_pad_input(x), kernel.astype(jnp.float32)))
    kernel = kernel[..., None, :, :]  # the batch axis has a single tap
    before, after = np.transpose([*padding, (1, 1), (1, 1)])
    start, stop = 1 - before, padded.shape - (1 - after) - np.subtract(kernel.shape[:-1], 1)
    strides = (*[stride] * len(padding), 1, 1)

    def multiply_tap(tap: tuple[int, ...]) -> Array:
        window = lax.slice(padded, start + tap, stop + tap, strides)
        return window.astype(jnp.float32) * jnp.broadcast_to(kernel[tap], window.shape)

    total = functools.reduce(operator.add, map(multiply_tap, np.ndindex(kernel.shape[:-1])))
    return lax.optimization_barrier(total.astype(x.dtype))


def _pad_input(x: Array) -> Array:
    """Pads the spatial and channel axes of `x` by 1 for every edge, so that XLA pads each feature map only once."""
    bits = lax.bitcast_convert_type(x, f"uint{8 * x.itemsize}")  # XLA would convert bfloat16 to float32 and back
    return lax.bitcast_convert_type(jnp.pad(bits, [(1, 1)] * (x.ndim - 2) + [(0, 0), (1, 1)]), x.dtype)


def _transpose_channels(kernel: Array) -> Array:
    """Transposes the banded `kernel`: the weight from channel c to c + 1 becomes the weight from c + 1 to c."""
    padded = jnp.pad(kernel, [(0, 0)] * (kernel.ndim - 1) + [(1, 1)])
    return jnp.stack([padded[..., 2 - offset, offset : offset + kernel.shape[-1]] for offset in range(3)], -2)


def _compute_kernel_gradient(x: Array, cotangent: Array, geometry: EdgeGeometry) -> Array:
    """Extracts three diagonals from the gradients of dense tiles, which is four times faster than 27 reductions."""
    *_, batch_size, channels = x.shape
    position_count = cotangent.size // channels
    tile_width = min(next(width for minimum, width in _TILE_WIDTHS if position_count >= minimum), channels)
    window_width = min(tile_width + 2, channels)
    output_starts = np.minimum(np.arange(0, channels, tile_width), channels - tile_width)
    input_starts = np.clip(output_starts - 1, 0, channels - window_width)
    rows = lax.optimization_barrier(dense.move_batch_last(x))

    def compute_tile(carry: None, start: Array) -> tuple[None, Array]:
        inputs = lax.dynamic_slice_in_dim(rows, start[0] * batch_size, window_width * batch_size, -1)
        tile_cotangent = lax.dynamic_slice_in_dim(cotangent, start[1], tile_width, -1)
        return None, dense.compute_kernel_gradient(inputs, tile_cotangent, geometry)

    starts = jnp.asarray(np.stack([input_starts, output_starts], -1), jnp.uint32)
    _, tiles = lax.scan(compute_tile, None, starts, unroll=len(starts) <= _MAX_UNROLLED_TILES)
    outputs = np.arange(channels)
    tile_indices = outputs // tile_width
    sources = np.clip(geometry.band.sources - input_starts[tile_indices], 0, window_width - 1)
    diagonals = jnp.moveaxis(tiles, 0, -3)[..., tile_indices, sources, outputs - output_starts[tile_indices]]
    return jnp.where(np.broadcast_to(geometry.band.connected, diagonals.shape), diagonals, 0)


_convolve_forward = functools.partial(convolve_valid_taps, _correlate)
convolve = create_convolution(_convolve_forward, _transpose_channels, _compute_kernel_gradient)
