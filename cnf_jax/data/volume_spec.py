"""The physical grid and the intensity normalization of a model's volumes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from cnf_jax.data.conversion import resize_with_padding
from cnf_jax.data.formats.base import MAX_PIXELS
from cnf_jax.data.formats.voxel_grid import VoxelGrid, format_lengths
from cnf_jax.errors import UserError

Window = tuple[float, float]


@dataclass(frozen=True)
class VolumeSpec:
    spacing: tuple[float, ...]  # millimeters per voxel along each axis of a raw example
    windows: tuple[Window | None, ...] = ()  # per channel: the range to which CT is clipped, or None to standardize

    def to_json(self) -> dict[str, Any]:
        """Returns the stored fields, in a fixed order."""
        return {"spacing": self.spacing, "windows": self.windows}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "VolumeSpec":
        return cls(tuple(fields["spacing"]), tuple(window and tuple(window) for window in fields["windows"]))

    def compute_size(self, grid: VoxelGrid) -> tuple[int, ...]:
        """Returns the size at which `grid` has `spacing`. The extent is kept, so the spacing is rounded."""
        size, spacing = grid.get_size(len(self.spacing)), grid.get_spacing(len(self.spacing))
        new_size = tuple(max(1, round(length)) for length in (np.multiply(size, spacing) / self.spacing).tolist())
        if math.prod(new_size) > MAX_PIXELS:
            raise UserError(
                f"its spacing is {format_lengths(spacing)} mm, so at the model's {format_lengths(self.spacing)} mm it "
                f"exceeds the limit of {MAX_PIXELS:,} voxels. Check the spacing and its unit, or crop it."
            )
        return new_size

    def resample(self, example: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
        """Stretches the normalized `example` to `size`, and normalizes it again, since interpolation smooths it."""
        if example.shape[:-1] == size:
            return example
        return self.normalize_intensities(resize_with_padding(example, size, math.inf))

    def normalize_intensities(self, example: np.ndarray) -> np.ndarray:
        """Returns `example`, [*size, channels], as float32 with each channel clipped or standardized.

        It is idempotent, so an example that was already read can be passed to `predict` like a raw array.
        """
        normalized = example.astype(np.float32, order="C")
        for index, channel in enumerate(np.moveaxis(normalized, -1, 0)):
            if self.windows and (window := self.windows[index]):
                channel.clip(*window, out=channel)
            else:
                channel -= np.float32(channel.mean(dtype=np.float64))
                channel /= np.float32(np.sqrt(np.square(channel).mean(dtype=np.float64)) or 1)
        return normalized


class NativeMask(Protocol):
    """An element of the column `native_mask`: an example's mask on the voxel grid of its own file."""

    def __call__(self) -> tuple[np.ndarray, tuple[float, ...]]:
        """Returns the class indices or IGNORE, and their spacing in millimeters.

        They have the axis order, the directions and the extent of the column `mask`, so `resize_nearest` maps a
        prediction onto them.
        """
