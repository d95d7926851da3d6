"""Detects masks that would silently corrupt training: blurred masks, instance ids, and conflicting legends."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cnf_jax.data.formats.base import DecodedImage
from cnf_jax.data.mask_encoding import encode_runs
from cnf_jax.data.mask_runs import MaskRuns

_MIN_BLUR_VALUE = 64  # smaller values are assumed to be class indices, whose regions may be thin
_MIN_BLUR_KEY_COUNT = 8
_MAX_CLASS_OBJECT_COUNT = 40
_MIN_INSTANCE_COUNT = 8


class MaskStatistics(NamedTuple):
    keys: tuple[int, ...]  # the sorted distinct results of `compute_pixel_keys`
    counts: tuple[int, ...]
    colors: tuple[int, ...] | None  # the color key of each palette index, if the mask has a palette
    thin_keys: tuple[int, ...]  # the keys that occur mostly on edges or as isolated pixels
    object_count: int  # the number of foreground keys if most are single connected components, and otherwise 0
    has_separate_objects: bool  # whether no two of those objects touch
    digest: int


def compute_mask_statistics(image_data: DecodedImage, digest: int) -> MaskStatistics:
    runs = encode_runs(image_data)
    return add_shape_statistics(compute_key_statistics(runs, digest), runs)


def compute_key_statistics(runs: MaskRuns, digest: int) -> MaskStatistics:
    """Returns statistics without thin keys and objects, which only `validate_masks` needs."""
    return MaskStatistics(
        tuple(runs.keys.tolist()), tuple(runs.count_pixels().tolist()), runs.colors, (), 0, False, digest
    )


def add_shape_statistics(statistics: MaskStatistics, runs: MaskRuns) -> MaskStatistics:
    """Returns `statistics` with the thin keys and the objects of the mask that `runs` encodes."""
    if (key_count := len(runs.keys)) <= 2:
        return statistics
    ranks, counts = runs.expand_values(np.arange(key_count, dtype=runs.key_indices.dtype)), runs.count_pixels()
    object_count = key_count - 1 if _are_single_components(ranks, key_count - 1) else 0
    return statistics._replace(
        thin_keys=tuple(runs.keys[5 * count_inner_pixels(ranks, counts) < counts].tolist()),
        object_count=object_count,
        has_separate_objects=object_count > 0 and _are_objects_separate(ranks),
    )


def find_edge_pixels(values: np.ndarray) -> np.ndarray:
    """Returns whether each of `values` lacks an equal next neighbor on some axis."""
    is_edge = np.zeros(values.shape, bool)
    for axis in range(values.ndim):
        lines, is_line_edge = values.swapaxes(0, axis), is_edge.swapaxes(0, axis)
        is_line_edge[:-1] |= lines[:-1] != lines[1:]
        is_line_edge[-1] = True
    return is_edge


def count_inner_pixels(ranks: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns how many pixels of each value in `ranks` are not edge pixels. `counts` has the total of each value."""
    return counts - np.bincount(ranks[find_edge_pixels(ranks)], minlength=len(counts))


def _are_objects_separate(ranks: np.ndarray) -> bool:
    lines = (np.moveaxis(ranks, axis, 0) for axis in range(ranks.ndim))
    return not any(((line[1:] != line[:-1]) & (line[1:] > 0) & (line[:-1] > 0)).any() for line in lines)


def _are_single_components(ranks: np.ndarray, object_count: int) -> bool:
    """Returns whether at least 80% of a sample of the foreground values are one connected component each."""
    from scipy import ndimage

    sample, connectivity = range(1, object_count + 1, 1 + object_count // 20), np.ones((3,) * ranks.ndim)
    divided_count, undecided_objects = 0, []
    for rank in reversed(sample):  # the last classes tend to be the smallest, and so the most likely to have a gap
        if (is_object := _crop_gapless_object(ranks == rank)) is not None:
            undecided_objects.append(is_object)
        elif 5 * (divided_count := divided_count + 1) > len(sample):
            return False
    for is_object in sorted(undecided_objects, key=np.size):
        divided_count += ndimage.label(is_object, connectivity)[1] > 1
        if 5 * divided_count > len(sample):
            return False
    return True


def _crop_gapless_object(is_object: np.ndarray) -> np.ndarray | None:
    """Returns the bounding box of `is_object`, or None if an empty row, column or slice divides the object."""
    for axis in range(is_object.ndim):
        indices = np.flatnonzero(is_object.any(tuple(set(range(is_object.ndim)) - {axis})))
        if indices[-1] - indices[0] >= len(indices):
            return None
        is_object = is_object[(slice(None),) * axis + (slice(indices[0], indices[-1] + 1),)]
    return is_object.copy()  # a view would keep the uncropped array in memory


def validate_masks(masks: Sequence[MaskStatistics], names: Sequence[str]) -> list[str | None]:
    """Returns an error message or None for each of `masks`.

    In a single mask, a few instances resemble a few classes, so each mask is also compared with the others.
    """
    binary_keys = _find_binary_keys(masks)
    key_counts = Counter(key for mask in masks for key in mask.keys[1:] if key not in mask.thin_keys)
    unique_keys = {key for key, count in key_counts.items() if count == 1}
    # Detects ids that continue from mask to mask, and a random color per object.
    has_unique_ids = len(key_counts) > max(_MIN_INSTANCE_COUNT, len(masks)) and len(unique_keys) > 0.9 * len(key_counts)
    are_all_instances = has_unique_ids or _have_sequential_ids(masks)

    def find_error(mask: MaskStatistics, name: str) -> str | None:
        has_instance_ids = mask.object_count > 0 and (
            are_all_instances
            or mask.object_count > _MAX_CLASS_OBJECT_COUNT
            or _has_similar_objects(mask)
            or _has_outlier_keys(mask, binary_keys, unique_keys)
        )
        is_lossy = name.lower().endswith((".jpg", ".jpeg"))
        if (is_lossy and mask.thin_keys) or (
            _is_blurred(mask, binary_keys) and not (has_instance_ids and _has_consecutive_keys(mask))
        ):
            return (
                f"The mask {name} is blurred by resizing or JPEG: it has {len(mask.keys):,} values. Save it as PNG "
                "and resize with nearest-neighbor interpolation, or set data.mask_threshold=128 for two classes. "
                "If it is not a mask, set data.task=classification."
            )
        if has_instance_ids:
            return (
                f"The mask {name} contains instance ids: each of its {mask.object_count:,} values is one object. Set "
                "data.mask_threshold=1 to merge them into one class, or data.trust_masks if they are classes."
            )
        return None

    return [find_error(mask, name) for mask, name in zip(masks, names, strict=True)]


def _find_binary_keys(masks: Sequence[MaskStatistics]) -> set[int]:
    """Returns the keys of the binary masks if most `masks` are binary, and otherwise an empty set."""
    key_pairs = [mask.keys for mask in masks if len(mask.keys) == 2]
    keys = set().union(*key_pairs)
    return keys if len(keys) <= 3 and 3 * len(key_pairs) >= 2 * sum(len(mask.keys) > 1 for mask in masks) else set()


def _is_blurred(mask: MaskStatistics, binary_keys: set[int]) -> bool:
    if mask.colors is not None:
        return False
    blur_keys, other_keys = {key for key in mask.thin_keys if key >= _MIN_BLUR_VALUE}, set(mask.keys) - binary_keys
    if binary_keys == {0, 255} and other_keys and other_keys <= blur_keys:
        return True
    if 254 in blur_keys and 255 in mask.keys:  # the mildest JPEG artifact
        return True
    if blur_keys:
        return len(mask.thin_keys) > 2 and 2 * len(mask.thin_keys) >= len(mask.keys)
    return len(mask.thin_keys) >= _MIN_BLUR_KEY_COUNT and 4 * len(mask.thin_keys) >= 3 * len(mask.keys)


def _has_consecutive_keys(mask: MaskStatistics) -> bool:
    return mask.keys == tuple(range(len(mask.keys)))


def _has_outlier_keys(mask: MaskStatistics, binary_keys: set[int], unique_keys: set[int]) -> bool:
    """Returns whether `mask` has keys that other masks lack. Unlike instances, rare classes usually touch others."""
    if binary_keys and len(set(mask.keys) - binary_keys) > 1:
        return mask.has_separate_objects or mask.object_count > 3
    return mask.has_separate_objects and _has_consecutive_keys(mask) and len(unique_keys.intersection(mask.keys)) > 2


def _have_sequential_ids(masks: Sequence[MaskStatistics]) -> bool:
    """Returns whether all `masks` number their objects from 1 to a varying maximum, and are not nested classes."""
    counts = {len(mask.keys) - 1 for mask in masks}
    if not all(map(_has_consecutive_keys, masks)):
        return False
    are_separate = [mask.has_separate_objects for mask in masks if len(mask.keys) > 2]
    are_mostly_separate = 2 * sum(are_separate) > len(are_separate)
    return (len(counts) > 2 and max(counts) > 4) or (len(counts - {0}) > 2 and are_mostly_separate)


def _has_similar_objects(mask: MaskStatistics) -> bool:
    """Returns whether `mask` has many objects of similar size, as cells are and the parts of a scene are not."""
    lower_size, upper_size = np.percentile(mask.counts[1:], [25, 90])
    is_mostly_background = 2 * mask.counts[0] > sum(mask.counts)
    return bool(mask.object_count >= _MIN_INSTANCE_COUNT and upper_size <= 5 * lower_size and is_mostly_background)
