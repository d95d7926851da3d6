"""Draws the objects of an annotated image into a mask. Polygons cover the same pixels as in pycocotools."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cnf_jax.data.custom.annotations.geometry import create_rectangle, decode_run_lengths, decompress_counts
from cnf_jax.data.custom.annotations.records import (
    AnnotatedImage,
    AnnotatedObject,
    resolve_coordinate_size,
    scale_objects,
)
from cnf_jax.data.formats.base import Header, require_pixel_count
from cnf_jax.errors import UserError

IGNORED_VALUE = -1
MAX_OUTLINE_LENGTH = 2**22  # pixels per polygon; pycocotools allocates 80 bytes for each
MAX_COORDINATE_RATIO = 10  # to the longest side of the image


@dataclass(frozen=True, eq=False, slots=True)
class AnnotationMask:
    """An `ExampleSource` that rasterizes `image`. Unless the image declares its size, call `fit_to_header` first."""

    image: AnnotatedImage
    value_by_class: Mapping[str, int]
    size: tuple[int, int] | None = None

    def fit_to_header(self, header: Header, orientation: str | None) -> "AnnotationMask":
        return replace(self, size=resolve_coordinate_size(self.image, header, orientation))

    def __call__(self) -> np.ndarray:
        size = self.size or self.image.declared_size
        assert size is not None, "call fit_to_header first"
        require_pixel_count(self, size)
        try:
            return rasterize_objects(scale_objects(self.image, size), size, self.value_by_class)
        except ValueError as error:
            raise UserError(f"Cannot draw the mask {self}: {error}. Correct it, or export it again.") from error

    def __str__(self) -> str:
        return f"{self.image.annotation_path} (for {self.image.name})"


def rasterize_objects(
    objects: Sequence[AnnotatedObject], size: tuple[int, int], value_by_class: Mapping[str, int]
) -> np.ndarray:
    """Returns the value of each pixel's class, [height, width], with 0 for the background.

    Of overlapping objects, the visible one has the highest `z_order`, then the smallest area, then the highest value.
    The box of an object without an outline is `IGNORED_VALUE`, below all other objects.
    """
    layers = []
    for item in objects:
        has_outline = bool(item.polygons) or item.rle is not None
        value = value_by_class[item.class_name] if has_outline else IGNORED_VALUE
        parts = _compute_run_lengths(item, size)
        area = sum(int(counts[1::2].sum()) for counts in parts)
        layers.append(((has_outline, item.z_order, -area, value), item.rle, parts))
    values = [key[-1] for key, _, _ in layers]
    dtype = np.uint8 if all(0 <= value < 256 for value in values) else np.int32
    columns = np.zeros(size[::-1], dtype)  # COCO's runs are column-major
    for (*_, value), rle, parts in sorted(layers, key=lambda layer: layer[0]):
        for counts in parts:
            if rle is not None and rle.offset is not None:
                _draw_crop(columns.T, _expand_runs(counts).reshape(rle.size), rle.offset, value)
            else:
                is_object = _expand_runs(counts[1 : len(counts) // 2 * 2], first_value=True)
                np.copyto(columns.ravel()[counts[0] : counts[0] + len(is_object)], value, where=is_object)
    return np.ascontiguousarray(columns.T)


def _compute_run_lengths(item: AnnotatedObject, size: tuple[int, int]) -> list[np.ndarray]:
    """Returns the run lengths of each part of `item`."""
    from pycocotools import mask as coco_mask

    if item.rle is not None:
        is_crop = item.rle.offset is not None and all(np.less_equal(item.rle.size, np.add(size, 1)))
        if item.rle.size != size and not is_crop:
            raise ValueError(f"a mask of {item.class_name!r} has height and width {item.rle.size}; expected {size}")
        return [decode_run_lengths(item.rle)]
    polygons = [polygon for polygon in item.polygons or [create_rectangle(item.box)] if len(polygon) >= 6]
    for polygon in polygons:
        if not (extent := np.abs(polygon).max()) <= MAX_COORDINATE_RATIO * max(size):
            raise ValueError(f"a shape of {item.class_name!r} has the coordinate {extent:g}, far outside the image")
        may_be_too_long = 2 * extent * len(polygon) > MAX_OUTLINE_LENGTH
        if may_be_too_long and np.abs(polygon[2:] - polygon[:-2]).sum() > MAX_OUTLINE_LENGTH:
            raise ValueError(f"an outline of {item.class_name!r} exceeds the limit of {MAX_OUTLINE_LENGTH:,} pixels")
    return [decompress_counts(rle["counts"]) for rle in coco_mask.frPyObjects(polygons, *size)] if polygons else []


def _expand_runs(counts: np.ndarray, first_value: bool = False) -> np.ndarray:
    return (np.arange(len(counts)) % 2 != first_value).repeat(counts)


def _draw_crop(mask: np.ndarray, crop: np.ndarray, offset: tuple[int, int], value: int) -> None:
    """Sets `mask` to `value` where `crop` is True. `crop` starts at `offset`, and may extend past any border."""
    top, left = offset
    crop = crop[max(-top, 0) :, max(-left, 0) :]
    region = mask[max(top, 0) :, max(left, 0) :][: crop.shape[0], : crop.shape[1]]
    region[crop[: region.shape[0], : region.shape[1]]] = value
