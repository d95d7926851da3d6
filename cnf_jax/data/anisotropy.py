"""The patch size and the rotation plane that suit the spacing of a volume's voxels."""

import itertools
import math
from collections.abc import Sequence

from cnf_jax.data.input_spec import InputSpec

_MIN_PATCH_LENGTH = 4
_MAX_IN_PLANE_SPACING_RATIO = 1.1


def get_spacing(input_spec: InputSpec | None) -> tuple[float, ...] | None:
    """Returns the millimeters per voxel along each axis, or None if the inputs are not medical volumes."""
    return input_spec.volume.spacing if input_spec and input_spec.volume else None


def compute_patch_size(median_size: Sequence[int], spacing: Sequence[float], voxel_count: int) -> tuple[int, ...]:
    """Returns a patch of about `voxel_count` voxels with a similar extent in millimeters along each axis.

    No length exceeds that of `median_size`. The voxels that a limited axis cannot use go to the other axes.

    >>> compute_patch_size((512, 512, 90), (0.7, 0.7, 5.0), 32**3)
    (64, 64, 8)
    """
    lengths: dict[int, int] = {}
    while free_axes := [axis for axis in range(len(spacing)) if axis not in lengths]:
        free_measure = voxel_count / math.prod(lengths.values()) * math.prod(spacing[axis] for axis in free_axes)
        ideal_lengths = {axis: free_measure ** (1 / len(free_axes)) / spacing[axis] for axis in free_axes}
        short_axes = [axis for axis in free_axes if ideal_lengths[axis] < _MIN_PATCH_LENGTH]
        long_axes = [axis for axis in free_axes if ideal_lengths[axis] > median_size[axis]]
        for axis in short_axes or long_axes or free_axes:
            lengths[axis] = _round_length(ideal_lengths[axis], median_size[axis])
    return tuple(lengths[axis] for axis in range(len(spacing)))


def _round_length(length: float, max_length: int) -> int:
    """Returns the nearest of 4, 8, ..., 32, 40, ..., 64, 80, ... that does not exceed `max_length`.

    A fabric halves these lengths without a remainder, down to the coarsest scale that is inferred for them.
    """
    multiple = max(_MIN_PATCH_LENGTH, 2 ** int(min(length, max_length)).bit_length() // 8)
    return multiple * min(max(round(length / multiple), 1), max_length // multiple) or max_length


def select_rotation_axes(spacing: Sequence[float]) -> tuple[int, ...]:
    """Returns the last two axes of about equal spacing, which for isotropic voxels span the axial plane.

    Without such axes it returns (), since a rotation of the voxel grid would shear the anatomy.
    """
    for axes in reversed(list(itertools.combinations(range(len(spacing)), 2))):
        smaller, larger = sorted(spacing[axis] for axis in axes)
        if larger <= _MAX_IN_PLANE_SPACING_RATIO * smaller:
            return axes
    return ()
