"""2-D depthwise convolutions for the CPU, as shifted multiply-adds. XLA's grouped convolution is 20 times slower.

The batch and channel axes are merged, so that every operation is a vectorized loop over one long axis.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

_MAX_UNROLLED_COLUMNS = 8  # per iteration of the kernel gradient's loop; compile time grows with it

FeatureMap = Float[Array, "height width batch channels"]
Rows = Float[Array, "height width batch*channels"]


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve(x: FeatureMap, kernel: Float[Array, "side side 1 channels"], stride: int) -> FeatureMap:
    """Correlates each channel of `x` with its own filter, whose side is odd. The padding is `side // 2`."""
    padded, taps = _pad_rows(x, len(kernel) // 2), _tile_kernel(kernel, x.shape[2])
    size = [math.ceil(length / stride) for length in x.shape[:2]]
    y = _sum_products(padded, ((tap, taps[tap]) for tap in np.ndindex(taps.shape[:2])), size, stride)
    return lax.optimization_barrier(y.astype(x.dtype)).reshape(*size, *x.shape[2:])


def _pad_rows(x: FeatureMap, padding: int, extra_columns: int = 0) -> Rows:
    """Returns `x` in float32, with zeros around it."""
    rows = lax.collapse(x, 2).astype(jnp.float32)
    # The barrier prevents fusion into the loop that reads the result, which would disable vectorization.
    return lax.optimization_barrier(jnp.pad(rows, [(padding, padding), (padding, padding + extra_columns), (0, 0)]))


def _tile_kernel(kernel: Array, batch_size: int) -> Float[Array, "side side batch*channels"]:
    return lax.optimization_barrier(jnp.tile(kernel[:, :, 0].astype(jnp.float32), (1, 1, batch_size)))


def _sum_products(padded: Rows, terms: Iterable[tuple[tuple[int, ...], Array]], size: list[int], stride: int) -> Rows:
    """Sums the window of `size` at each term's corner of `padded`, multiplied by that term's weights."""

    def multiply_window(corner: tuple[int, ...], weights: Array) -> Array:
        stops = [start + stride * (length - 1) + 1 for start, length in zip(corner, size, strict=True)]
        window = lax.slice(padded, (*corner, 0), (*stops, len(weights)), (stride, stride, 1))
        return window * jnp.broadcast_to(weights, window.shape)

    return functools.reduce(operator.add, itertools.starmap(multiply_window, terms))


def _compute_input_gradient(x: FeatureMap, kernel: Array, cotangent: FeatureMap, stride: int) -> FeatureMap:
    """Computes each phase of the gradient separately. Pixel `stride * i + phase` is read by only some of the taps."""
    radius, size = len(kernel) // 2, list(cotangent.shape[:2])
    padded, taps = _pad_rows(cotangent, radius), _tile_kernel(kernel, x.shape[2])

    def compute_phase(*phase: int) -> Rows:
        offsets = {tap: np.add(phase, radius) - tap for tap in np.ndindex(taps.shape[:2])}
        terms = [
            (tuple((radius + offset // stride).tolist()), taps[tap])
            for tap, offset in offsets.items()
            if not (offset % stride).any()
        ]
        return lax.optimization_barrier(_sum_products(padded, terms, size, 1).astype(x.dtype))

    phases = [jnp.stack([compute_phase(row, column) for column in range(stride)], 2) for row in range(stride)]
    gradient = jnp.stack(phases, 1).reshape(stride * size[0], stride * size[1], *x.shape[2:])
    return gradient[: x.shape[0], : x.shape[1]]


def _compute_kernel_gradient(x: FeatureMap, cotangent: FeatureMap, side: int, stride: int) -> Array:
    """Accumulates all taps in one loop over short runs of pixels. One reduction per tap is ten times slower."""
    height, width, batch_size, channels = cotangent.shape
    run_count = math.ceil(width / _MAX_UNROLLED_COLUMNS)
    run_length, row_length = math.ceil(width / run_count), batch_size * channels
    extra_columns = run_count * run_length - width
    padded, cotangent = _pad_rows(x, side // 2, stride * extra_columns), _pad_rows(cotangent, 0, extra_columns)

    def add_run(index: Array, total: Array) -> Array:
        row, column, zero = index // run_count, index % run_count * run_length, jnp.zeros_like(index)
        window_shape = (side, stride * (run_length - 1) + side, row_length)
        window = lax.dynamic_slice(padded, (stride * row, stride * column, zero), window_shape)
        run = lax.dynamic_slice(cotangent, (row, column, zero), (1, run_length, row_length))
        window, run = lax.optimization_barrier((window, run))
        return sum((window[:, stride * i : stride * i + side] * run[:, i : i + 1] for i in range(run_length)), total)

    total = lax.fori_loop(0, height * run_count, add_run, jnp.zeros((side, side, row_length), jnp.float32))
    return total.reshape(side, side, batch_size, channels).sum(2, keepdims=True)


def _compute_gradients(stride: int, residuals: tuple[Array, Array], cotangent: FeatureMap) -> tuple[Array, Array]:
    x, kernel = residuals
    kernel_gradient = _compute_kernel_gradient(x, cotangent, len(kernel), stride)
    return _compute_input_gradient(x, kernel, cotangent, stride), kernel_gradient.astype(kernel.dtype)


convolve.defvjp(lambda x, kernel, stride: (convolve(x, kernel, stride), (x, kernel)), _compute_gradients)
