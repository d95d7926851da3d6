"""Processing of a large array in strips of rows, which limits the size of the temporary arrays."""

import math
from collections.abc import Callable

import numpy as np

MAX_STRIP_VALUES = 2**20


def list_strips(shape: tuple[int, ...]) -> list[slice]:
    """Splits the first axis of `shape` into slices of at most `MAX_STRIP_VALUES` values, or of one row."""
    row_count = max(MAX_STRIP_VALUES // max(math.prod(shape[1:]), 1), 1)
    return [slice(start, min(start + row_count, shape[0])) for start in range(0, shape[0], row_count)]


def map_strips(function: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> np.ndarray:
    """Returns `function(x)` for a `function` that processes each row of `x` independently."""
    if x.size <= MAX_STRIP_VALUES:
        return function(x)
    first_row = function(x[:1])
    result = np.empty((len(x), *first_row.shape[1:]), first_row.dtype)
    for rows in list_strips(x.shape):
        result[rows] = function(x[rows])
    return result
