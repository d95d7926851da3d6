"""The reference implementation of same, down and up edges in `lax.conv`. The other lowerings are tested against it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax
from jaxtyping import Array

from cnf_jax.fabric.geometry import EdgeGeometry, Size
from cnf_jax.fabric.upsampling import upsample_nearest


def convolve_channels_last(
    x: Array, kernel: Array, padding: Sequence[tuple[int, int]], stride: int | Sequence[int] = 1, **options: Any
) -> Array:
    """Calls `lax.conv_general_dilated` on a channels-last `x` of any rank."""
    rank = x.ndim - 2
    map_axes = (0, rank + 1, *range(1, rank + 1))
    layout = lax.ConvDimensionNumbers(map_axes, (rank + 1, rank, *range(rank)), map_axes)
    strides = (stride,) * rank if isinstance(stride, int) else stride
    return lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=layout, **options)


def convolve_depthwise(x: Array, kernel: Array, stride: int) -> Array:
    """Convolves each channel of `x` with its filter in `kernel`, whose shape is [*taps, 1, channels]."""
    padding = [(side // 2, side // 2) for side in kernel.shape[:-2]]
    return convolve_channels_last(x, kernel.astype(x.dtype), padding, stride, feature_group_count=x.shape[-1])


def pool(x: Array, fine_size: Size) -> Array:
    """Sums each block of 2 pixels per axis of `x`. An axis of odd length is padded with zeros."""
    window, padding = (1, *[2] * len(fine_size), 1), [(0, 0), *((0, length % 2) for length in fine_size), (0, 0)]
    return lax.reduce_window(x, np.zeros((), x.dtype), lax.add, window, window, padding)


def unpool(x: Array, fine_size: Size) -> Array:
    """Computes the adjoint of `pool`, which copies each pixel to its block."""
    return upsample_nearest(x, 2)[:, *map(slice, fine_size)]


def convolve(x: Array, kernel: Array, geometry: EdgeGeometry) -> Array:
    """Convolves `x` of shape [batch, *source_size, inputs] with a dense `kernel` of shape [*taps, inputs, outputs]."""
    if geometry.kind == "up":
        # Dilation writes the inputs to the even positions, so an even length needs one more trailing zero.
        padding = [(1, 2 - length % 2) for length in geometry.fine_size]
        return convolve_channels_last(x, kernel, padding, lhs_dilation=(2,) * len(geometry.fine_size))
    return convolve_channels_last(x, kernel, [(1, 1)] * len(geometry.fine_size), geometry.stride)
