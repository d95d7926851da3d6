"""The position of a file's voxels in the patient, and their reordering to the canonical orientation.

The canonical axes run from superior to inferior, from anterior to posterior, and from the patient's right to left. A
slice across any of them is then upright, as radiologists view it. Axes are permuted and flipped, and never rotated.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

AXIS_CODES = "IPL"  # the direction in which each canonical axis points
_CANONICAL_DIRECTIONS = np.array([[0, 0, -1], [0, -1, 0], [-1, 0, 0]])  # one row per axis, in RAS coordinates
_MAX_OFFSET = 0.1  # in voxels: the largest distance between the corners of equal grids


@dataclass(frozen=True, eq=False)
class VoxelGrid:
    """The three axes of a file in NIfTI's order, (i, j, k). For DICOM these are the column, the row and the slice."""

    shape: tuple[int, ...]
    affine: np.ndarray  # [4, 4]: maps a voxel index to RAS coordinates in millimeters
    nifti_header: Any = None  # the source of the exact geometry fields of a predicted mask

    @property
    def is_valid(self) -> bool:
        """Whether `affine` is finite and its axes span three dimensions."""
        axes = self.affine[:3, :3]
        return bool(np.isfinite(self.affine).all() and abs(np.linalg.det(axes)) > 1e-3 * self._voxel_size.prod() > 0)

    def get_spacing(self, rank: int) -> tuple[float, ...]:
        """Returns the millimeters per voxel along the canonical axes, rounded so that all file formats agree."""
        return tuple(float(f"{self._voxel_size[self._axis_order[axis]]:.5g}") for axis in self._list_kept_axes(rank))

    def get_size(self, rank: int) -> tuple[int, ...]:
        """Returns the lengths of the canonical axes. Unless `rank` is 3, an axis of length 1 is omitted."""
        return tuple(self.shape[self._axis_order[axis]] for axis in self._list_kept_axes(rank))

    def to_canonical(self, voxels: np.ndarray, rank: int) -> np.ndarray:
        """Returns a view of `voxels`, [i, j, k, channels], of shape [*get_size(rank), channels]."""
        return voxels.transpose(*self._axis_order, 3)[self._flips].reshape(*self.get_size(rank), -1)

    def from_canonical(self, mask: np.ndarray) -> np.ndarray:
        """Returns `mask`, which is canonical and has no channel axis, as [i, j, k]."""
        return mask.reshape(self.get_size(3))[self._flips].transpose(np.argsort(self._axis_order))

    def describe_difference(self, other: "VoxelGrid") -> str | None:
        """Returns how `other` differs from this grid, or None if they differ at most in axis order and direction."""
        if self.get_size(3) != other.get_size(3):
            return f"their sizes are {format_lengths(self.shape)} and {format_lengths(other.shape)}"
        offsets = self._compute_corners() - other._compute_corners()
        if np.abs(np.linalg.solve(self.affine[:3, :3], offsets)).max() <= _MAX_OFFSET:
            return None
        if not np.allclose(self.get_spacing(3), other.get_spacing(3), rtol=1e-3):
            spacing, other_spacing = (format_lengths(tuple(grid._voxel_size)) for grid in (self, other))
            return f"their spacings are {spacing} and {other_spacing} mm"
        return f"their origins or directions differ, by up to {np.linalg.norm(offsets, axis=0).max():.3g} mm"

    @cached_property
    def _voxel_size(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @cached_property
    def _cosines(self) -> np.ndarray:
        """[canonical axis, file axis]: the cosine of the angle between them."""
        return (_CANONICAL_DIRECTIONS @ self.affine[:3, :3] / self._voxel_size).round(4)

    @cached_property
    def _axis_order(self) -> tuple[int, ...]:
        """The file axis of each canonical axis. At 45°, `nibabel.io_orientation` would depend on the stored order."""
        columns = self._cosines.T.tolist()

        def rank_order(order: tuple[int, ...]) -> tuple[float, list[list[float]]]:
            cosines = [columns[file_axis][axis] for axis, file_axis in enumerate(order)]
            directions = [[value * cosines[axis] for value in columns[order[axis]]] for axis in range(3)]
            return round(sum(map(abs, cosines)), 4), directions

        return max(itertools.permutations(range(3)), key=rank_order)

    @cached_property
    def _flips(self) -> tuple[slice, ...]:
        cosines = self._cosines[range(3), self._axis_order]
        return tuple(slice(None, None, -1 if cosine < 0 else 1) for cosine in cosines)

    def _list_kept_axes(self, rank: int) -> list[int]:
        lengths = [self.shape[file_axis] for file_axis in self._axis_order]
        omitted_axis = lengths.index(1) if rank != 3 and 1 in lengths else None
        return [axis for axis in range(3) if axis != omitted_axis]

    def _compute_corners(self) -> np.ndarray:
        """Returns the coordinates of the centers of the corner voxels, [3, 8], in canonical order."""
        ends = [[0, length - 1][flip] for length, flip in zip(self.get_size(3), self._flips, strict=True)]
        indices = np.array(list(itertools.product(*ends))).T
        return self.affine[:3, self._axis_order] @ indices + self.affine[:3, 3:]


def format_lengths(lengths: tuple[float, ...]) -> str:
    return "×".join(f"{length:.5g}" for length in lengths)
