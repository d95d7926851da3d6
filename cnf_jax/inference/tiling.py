"""Splitting of a large image into overlapping tiles, and weighted blending of the tiles' predictions."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from jaxtyping import Float, Shaped

from cnf_jax.data.patches import create_window, pad_to_size

_OVERLAP_DIVISOR = 4  # adjacent tiles overlap by the tile length divided by this


def split_into_tiles(image: Shaped[np.ndarray, "*size channels"], tile_size: Sequence[int]) -> Iterator[np.ndarray]:
    """Yields the tiles of `image` in row-major order. An image smaller than `tile_size` is padded."""
    padded = pad_to_size(image, tile_size)
    *corners, last_corner = itertools.product(*map(list_tile_starts, padded.shape, tile_size))
    for corner in corners:
        yield padded[create_window(corner, tile_size)].copy()  # a view would keep `image` in memory
    last_tile = padded[create_window(last_corner, tile_size)].copy()
    del image, padded  # the generator stays suspended while the caller writes the prediction
    yield last_tile


def blend_tiles(
    outputs: Iterator[Float[np.ndarray, "*tile channels"]], size: Sequence[int], tile_size: Sequence[int]
) -> Iterator[Float[np.ndarray, "rows *others channels"]]:
    """Consumes one of `outputs` per tile of an image of `size`, and yields strips of fully blended pixel rows.

    Only one row of tiles is in memory, so a caller that reduces each strip to class indices needs little memory.
    """
    padded_size = tuple(map(max, size, tile_size))
    row_weights, *column_weights = map(_compute_blend_weights, padded_size, tile_size)
    overlap = None
    for top, bottom in itertools.pairwise([*row_weights, size[0]]):
        strip = None
        for corner in itertools.product(*column_weights):
            output = next(outputs)
            if strip is None:
                strip = np.zeros((tile_size[0], *padded_size[1:], output.shape[-1]), np.float32)
            axis_weights = (weights[start] for weights, start in zip(column_weights, corner, strict=True))
            tile_weights = functools.reduce(np.multiply.outer, axis_weights, row_weights[top])
            strip[create_window((0, *corner), tile_size)] += output * tile_weights[..., None]
        assert strip is not None
        if overlap is not None:
            strip[: len(overlap)] += overlap
        overlap = strip[bottom - top :]
        yield strip[create_window([0] * len(size), (bottom - top, *size[1:]))]


def concatenate_strips(strips: Iterable[np.ndarray], row_count: int) -> np.ndarray:
    """Concatenates `strips`, which have `row_count` rows in total, without holding more than one of them."""
    result, start = None, 0
    for strip in strips:
        if result is None:
            result = np.empty((row_count, *strip.shape[1:]), strip.dtype)
        result[start : start + len(strip)] = strip
        start += len(strip)
    assert result is not None
    return result


def list_tile_starts(length: int, tile_length: int) -> list[int]:
    """Returns the start of each tile along an axis of `length`. The last tile is aligned with the end of the axis."""
    return [*range(0, length - tile_length, tile_length - tile_length // _OVERLAP_DIVISOR), length - tile_length]


def _compute_blend_weights(length: int, tile_length: int) -> dict[int, Float[np.ndarray, " tile_length"]]:
    """Returns the weights of each tile along one axis, by the tile's start.

    They sum to 1 at each pixel, and taper toward the borders of a tile, where the model has the least context.
    """
    border_distance = np.minimum(np.arange(tile_length), np.arange(tile_length)[::-1]) + 0.5
    taper = np.sin(np.pi / 2 * np.minimum(border_distance / max(tile_length // _OVERLAP_DIVISOR, 1), 1)) ** 2
    starts, total = list_tile_starts(length, tile_length), np.zeros(length)
    for start in starts:
        total[start : start + tile_length] += taper
    return {start: (taper / total[start : start + tile_length]).astype(np.float32) for start in starts}
