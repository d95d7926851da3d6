"""The 95% Hausdorff distance between two binary masks."""

from collections.abc import Sequence

import numpy as np

_PERCENTILE = 95
_VOXELS_PER_QUERY = 32  # a k-d tree query costs about as much as the distance transform of this many voxels


def compute_hd95(first_mask: np.ndarray, second_mask: np.ndarray, spacing: Sequence[float]) -> float:
    """Returns the larger of the two directed 95th percentiles of the surface distances, in the unit of `spacing`.

    This is the definition of MONAI's `HausdorffDistanceMetric(percentile=95)`. Neither boolean mask may be empty.
    """
    first, second = _find_surface(first_mask), _find_surface(second_mask)
    directed_distances = (_measure_distances(*surfaces, spacing) for surfaces in ((first, second), (second, first)))
    return float(max(np.percentile(distances, _PERCENTILE) for distances in directed_distances))


def _find_surface(mask: np.ndarray) -> np.ndarray:
    """Returns the voxels of `mask` that share a face with a voxel outside it, or with the border of the array."""
    padded, is_interior = np.pad(mask, 1), mask.copy()  # many times faster than `scipy.ndimage.binary_erosion`
    for axis in range(mask.ndim):
        for neighbors in (slice(None, -2), slice(2, None)):
            is_interior &= padded[tuple(neighbors if each == axis else slice(1, -1) for each in range(mask.ndim))]
    return mask ^ is_interior


def _measure_distances(source: np.ndarray, target: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    """Returns the distance from the center of each voxel of `source` to that of the nearest voxel of `target`.

    One distant false positive extends the bounding box to the whole scan, so a k-d tree of the surface is usually much
    faster than a distance transform. The transform bounds the cost of a noisy prediction, which is nearly all surface.
    """
    from scipy import ndimage, spatial

    if _VOXELS_PER_QUERY * max(np.count_nonzero(source), np.count_nonzero(target)) > source.size:
        nearest = ndimage.distance_transform_edt(~target, spacing, return_distances=False, return_indices=True)
        return np.linalg.norm(nearest[:, source].T * spacing - _list_positions(source, spacing), axis=1)
    tree = spatial.KDTree(_list_positions(target, spacing), leafsize=64, balanced_tree=False)
    return tree.query(_list_positions(source, spacing))[0]


def _list_positions(mask: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    return np.column_stack(np.unravel_index(np.flatnonzero(mask), mask.shape)) * spacing
