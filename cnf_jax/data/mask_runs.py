"""Run-length encoding of masks. A mask has far fewer runs than pixels, so runs are fast to count, map and store."""

from typing import NamedTuple

import numpy as np


class MaskRuns(NamedTuple):
    """The runs of equal pixels of one mask, in row-major order."""

    shape: tuple[int, ...]
    keys: np.ndarray  # sorted and distinct
    colors: tuple[int, ...] | None  # the color key of each of `keys`, if the mask has a palette
    key_indices: np.ndarray  # [runs]: indices into `keys`
    lengths: np.ndarray  # [runs]

    @property
    def nbytes(self) -> int:
        return self.key_indices.nbytes + self.lengths.nbytes

    def count_pixels(self) -> np.ndarray:
        """Returns the pixel count of each of `keys`."""
        return np.bincount(self.key_indices, self.lengths).astype(np.int64)

    def expand_values(self, values: np.ndarray) -> np.ndarray:
        """Returns an array of `shape` that has `values[i]` wherever the mask has `keys[i]`."""
        return values[self.key_indices].repeat(self.lengths).reshape(self.shape)
