"""The packed layout in which the kernels read an edge's weights. A band's size is linear in the channel count.

Each tap is a matrix whose entry (input, output) is at `input * row_pitch + output`. For a dense edge, `row_pitch` is
the number of outputs. For a band it is smaller, so the rows overlap outside the blocks that the kernels access.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from cnf_jax.fabric.bands import Band

VECTOR = 8
"""Channels per 16-byte load in bfloat16. Every width and channel offset in the kernels is a multiple of it."""

MAX_BAND_BLOCK = 64
"""The largest `block_size` for a band. Smaller powers of two access a subset of its entries."""


class Block(NamedTuple):
    """A range of result channels (columns), and the range of operand channels that they depend on."""

    column_start: int
    column_count: int
    channel_start: int
    channel_count: int


def pad_width(width: int) -> int:
    return width + -width % VECTOR


def pad_channels(x: Array, axis_count: int = 1) -> Array:
    """Pads the last `axis_count` axes with zeros, to multiples of `VECTOR`."""
    padding = [(0, -length % VECTOR) for length in x.shape[-axis_count:]]
    return jnp.pad(x, [(0, 0)] * (x.ndim - axis_count) + padding) if np.any(padding) else x


@functools.cache
def list_blocks(band: Band, block_size: int, transpose: bool) -> tuple[Block, ...]:
    """Splits the outputs of `band`, or with `transpose` its inputs, into blocks of `block_size` columns."""
    first, stop = np.clip(band.windows, 0, band.inputs)
    width, blocks = band.inputs if transpose else band.outputs, []
    for start in range(0, width, block_size):
        end = min(start + block_size, width)
        if transpose:
            low, high = np.searchsorted(stop, start, "right"), np.searchsorted(first, end)
        else:
            low, high = first[start], stop[end - 1]
        low -= low % VECTOR
        blocks.append(Block(start, pad_width(end) - start, int(low), pad_width(int(high - low))))
    return tuple(blocks)


@functools.cache
def get_row_pitch(band: Band) -> int:
    """Returns the smallest row pitch at which the entries that the kernels access have distinct addresses."""
    input_count, output_count = pad_width(band.inputs), pad_width(band.outputs)
    low, high = np.full(input_count, output_count), np.zeros(input_count, int)
    for transpose in (False, True):
        for block in list_blocks(band, MAX_BAND_BLOCK, transpose):
            row_start, row_count, start, count = block if transpose else (*block[2:], *block[:2])
            rows = slice(row_start, row_start + row_count)
            low[rows], high[rows] = np.minimum(low[rows], start), np.maximum(high[rows], start + count)
    return int((high - low).max())


def get_tap_size(band: Band) -> int:
    """Returns the number of packed values per tap."""
    return (pad_width(band.inputs) - 1) * get_row_pitch(band) + pad_width(band.outputs)


def pack_kernel(band: Band, kernel: Float[Array, "layers *taps fan_in outputs"]) -> Float[Array, "layers packed"]:
    if band.is_dense:
        return pad_channels(kernel, axis_count=2).reshape(len(kernel), -1)
    return _pack_band(band, kernel.reshape(-1, band.fan_in * band.outputs)).reshape(len(kernel), -1)


def _compute_addresses(band: Band) -> np.ndarray:
    """Returns the packed address of each entry of a flat [fan_in, outputs] kernel, or the tap size if it is clipped."""
    addresses = band.sources * get_row_pitch(band) + np.arange(band.outputs)
    return np.where(band.connected, addresses, get_tap_size(band)).ravel().astype(np.int32)


def _gather_columns(values: Array, indices: np.ndarray) -> Array:
    """Returns `values[:, indices]`, with zeros for an index that equals the column count."""
    return jnp.pad(values, [(0, 0), (0, 1)]).at[:, indices].get(mode="promise_in_bounds")


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _pack_band(band: Band, taps: Float[Array, "taps fan_in*outputs"]) -> Float[Array, "taps tap_size"]:
    """Packs `taps` with a gather whose gradient is a gather too. Autodiff's scatter is slow when deterministic."""
    addresses = _compute_addresses(band)
    entries = np.full(get_tap_size(band) + 1, len(addresses), np.int32)
    entries[addresses] = np.arange(len(addresses))
    return _gather_columns(taps, entries[:-1])


_pack_band.defvjp(
    lambda band, taps: (_pack_band(band, taps), None),
    lambda band, _, gradient: (_gather_columns(gradient, _compute_addresses(band)),),
)
