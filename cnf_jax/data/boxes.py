"""The column `boxes`, and its geometry on NumPy and JAX arrays.

It is float32 [examples, slots, 6]. A row is x_min, y_min, x_max, y_max in pixels from the top left corner of the image,
the class index, and 1 for a crowd region. The class index of an unused slot is IGNORE.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cnf_jax.data.columns import IGNORE
from cnf_jax.data.formats.registry import ExampleSource, is_volume_source
from cnf_jax.errors import UserError

BOXES = "boxes"
CLASS_FIELD, CROWD_FIELD, FIELD_COUNT = 4, 5, 6
MAX_BOX_SLOTS = 2**26  # the number of examples times the number of boxes in the fullest one

BoxArray = Any  # [..., FIELD_COUNT], of NumPy or JAX


def stack_boxes(box_lists: Sequence[np.ndarray], slot_count: int | None = None) -> np.ndarray:
    """Returns the column for one [boxes, FIELD_COUNT] array per example, each truncated or padded to `slot_count`."""
    slot_count = slot_count or max([1, *map(len, box_lists)])
    if len(box_lists) * slot_count > MAX_BOX_SLOTS:
        raise UserError(
            f"There are {len(box_lists):,} images with up to {slot_count:,} boxes, and the limit of that product is "
            f"{MAX_BOX_SLOTS:,}. Split the fullest images."
        )
    column = np.zeros((len(box_lists), slot_count, FIELD_COUNT), np.float32)
    column[..., CLASS_FIELD] = IGNORE
    for slots, boxes in zip(column, box_lists, strict=True):
        slots[: len(boxes)] = boxes[:slot_count]
    return column


def concatenate_boxes(*columns: np.ndarray) -> np.ndarray:
    """Returns the examples of all `columns`, with as many slots as the fullest one needs."""
    return stack_boxes([remove_unused_slots(boxes) for column in columns for boxes in column])


def remove_unused_slots(boxes: np.ndarray) -> np.ndarray:
    return boxes[boxes[..., CLASS_FIELD] != IGNORE]


def compute_areas(boxes: BoxArray) -> BoxArray:
    return (boxes[..., 2] - boxes[..., 0]).clip(0) * (boxes[..., 3] - boxes[..., 1]).clip(0)


def is_object(boxes: BoxArray) -> BoxArray:
    """Returns whether each slot has a box that a detector should find."""
    return (boxes[..., CLASS_FIELD] != IGNORE) & (boxes[..., CROWD_FIELD] == 0) & (compute_areas(boxes) > 0)


def transform_boxes(boxes: BoxArray, matrix: Any, offset: Any) -> BoxArray:
    """Returns the bounding boxes of `boxes` after each point (x, y) is mapped to `matrix @ (x, y) + offset`."""
    xp = boxes.__array_namespace__()
    centers, extents = (boxes[:, :2] + boxes[:, 2:4]) / 2, (boxes[:, 2:4] - boxes[:, :2]) / 2
    centers = (centers[:, None] * matrix[None]).sum(-1) + offset[None]  # an accelerator would round a matrix product
    extents = (extents[:, None] * abs(matrix)[None]).sum(-1)
    return xp.concat([centers - extents, centers + extents, boxes[:, 4:]], axis=-1).astype(boxes.dtype)


def clip_to_image(boxes: BoxArray, size: Sequence[int], min_visible_fraction: float = 0.3) -> BoxArray:
    """Clips `boxes` to an image of `size`. One below `min_visible_fraction` becomes a crowd region."""
    xp = boxes.__array_namespace__()
    corners = boxes[:, :4].clip(0, np.tile(size[::-1], (1, 2)).astype(np.float32))
    areas = compute_areas(corners)
    classes = xp.where(areas > 0, boxes[:, CLASS_FIELD], IGNORE)
    is_crowd = xp.where(areas < min_visible_fraction * compute_areas(boxes), 1, boxes[:, CROWD_FIELD])
    return xp.concat([corners, classes[:, None], is_crowd[:, None]], axis=-1)


def reject_volume_sources(sources: Iterable[ExampleSource]) -> None:
    """NIfTI and DICOM pixels are reoriented and resampled when they are read, and boxes would not follow them."""
    for source in filter(is_volume_source, sources):
        raise UserError(f"Boxes are not supported on NIfTI or DICOM files, such as {source}. Save the slices as PNG.")


def validate_boxes(box_lists: Any, sizes: np.ndarray, class_count: int, split: str) -> np.ndarray:
    """Returns the column for `box_lists`, whose rows may lack the crowd flag. `sizes` are those of the images."""
    advice = "Give each image an array with a row of x_min, y_min, x_max, y_max and the class index for each object."
    if sizes.shape[1] != 2:
        raise UserError(f"Boxes need 2-D images, and the {split} inputs are {sizes.shape[1]}-D.")
    try:
        arrays = [np.asarray(boxes if len(boxes) else np.zeros((0, FIELD_COUNT)), np.float32) for boxes in box_lists]
    except (TypeError, ValueError) as error:
        raise UserError(f"The {split} boxes are not arrays of numbers. {advice}") from error
    if len(arrays) != len(sizes) or any(boxes.shape[1:] not in ((CROWD_FIELD,), (FIELD_COUNT,)) for boxes in arrays):
        raise UserError(
            f"The {split} boxes do not have one array of 5 columns for each of {len(sizes):,} images. {advice}"
        )
    column = stack_boxes([np.pad(boxes, [(0, 0), (0, FIELD_COUNT - boxes.shape[1])]) for boxes in arrays])
    boxes = remove_unused_slots(column)
    if not np.isin(boxes[:, CLASS_FIELD], range(class_count)).all():
        raise UserError(f"A {split} box has a class index outside the {class_count} class_names. {advice}")
    if not (np.isfinite(boxes).all() and (boxes[:, 2:4] >= boxes[:, :2]).all()):
        raise UserError(f"A {split} box is not finite, or has a maximum below its minimum. {advice}")
    if len(boxes) and boxes[:, :4].max() <= 1:
        raise UserError(f"The {split} boxes are all within 0 to 1. Multiply them by the width and height in pixels.")
    return column
