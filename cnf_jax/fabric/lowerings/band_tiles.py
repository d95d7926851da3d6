"""A banded convolution as small dense tiles, for CPUs and TPUs. Its cost is linear in the channel count."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from cnf_jax.fabric.geometry import Convolution, EdgeGeometry

_MIN_TILE_WIDTH = 16  # in output channels: one vector register of float32; narrower convolutions are no faster


def convolve(x: Array, kernel: Array, geometry: EdgeGeometry, convolve_dense: Convolution, is_grouped: bool) -> Array:
    """Applies `convolve_dense` to each tile: as one grouped convolution if `is_grouped`, and otherwise in a loop."""
    band = geometry.band
    if band.is_dense:
        return convolve_dense(x, kernel, geometry)

    # A tile spans at least one window of the band; otherwise most of its inputs would overlap the adjacent tiles.
    tile_width = _MIN_TILE_WIDTH * -(-band.fan_in * band.outputs // (band.inputs * _MIN_TILE_WIDTH))
    output_starts = np.arange(0, band.outputs, tile_width)
    sources = np.clip(band.sources, 0, band.inputs - 1)
    input_starts = sources[0, output_starts]
    window_width = int((np.maximum.reduceat(sources[-1], output_starts) - input_starts).max()) + 1
    if 2 * window_width > band.inputs:  # slicing would cost more than the tiles save
        return convolve_dense(x, band.expand(kernel), geometry)

    input_starts = np.minimum(input_starts, band.inputs - window_width)
    kernel = band.scatter_rows(kernel, band.sources - np.repeat(input_starts, tile_width)[: band.outputs], window_width)
    kernel = jnp.pad(kernel, [(0, 0)] * (kernel.ndim - 1) + [(0, -band.outputs % tile_width)])
    kernels = jnp.moveaxis(kernel.reshape(*kernel.shape[:-1], -1, tile_width), -2, 0)
    windows = jnp.stack([x[..., start : start + window_width] for start in input_starts])

    def convolve_tile(operands: tuple[Array, Array]) -> Array:
        return convolve_dense(*operands, geometry)

    tiles = jax.vmap(convolve_tile)((windows, kernels)) if is_grouped else lax.map(convolve_tile, (windows, kernels))
    return jnp.moveaxis(tiles, 0, -2).reshape(*tiles.shape[1:-1], -1)[..., : band.outputs]
