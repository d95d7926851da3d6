"""The records that every annotation format is parsed into.

Coordinates are continuous: the image spans 0 to its width and height, and the first pixel's center is (0.5, 0.5).
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from cnf_jax.data.custom.names import get_class_key, normalize_label
from cnf_jax.data.formats.base import TRANSPOSED_ORIENTATIONS, Header
from cnf_jax.data.formats.registry import ExampleSource
from cnf_jax.errors import UserError

Box = tuple[float, float, float, float]  # x_min, y_min, x_max, y_max
ShapeKind = Literal["region", "box", "line", "point"]


class RunLengthMask(NamedTuple):
    """A binary mask, as the lengths of its alternating runs. The first run is background."""

    counts: np.ndarray | str  # a string is in COCO's compressed encoding
    size: tuple[int, int]  # height, width
    offset: tuple[int, int] | None = None  # top, left of a row-major crop; None for COCO's column-major whole image


class AnnotatedObject(NamedTuple):
    """One object. If it has neither `polygons` nor `rle`, its pixels within `box` are unknown."""

    class_name: str  # a key of `AnnotationSet.category_ids`
    category_id: int | None  # COCO's category id or YOLO's class index
    box: Box  # as in the file: it may have no area, or extend past the border
    polygons: tuple[np.ndarray, ...] = ()  # each is x, y, x, y, ...; the object is their union
    rle: RunLengthMask | None = None
    is_crowd: bool = False
    kind: ShapeKind = "box"  # the shape that was drawn
    z_order: int = 0  # an object covers those with a lower value


class AnnotatedImage(NamedTuple):
    """One image with its objects."""

    name: str  # relative to the data directory
    source: ExampleSource
    split: str | None
    objects: tuple[AnnotatedObject, ...]
    annotation_path: str
    declared_size: tuple[int, int] | None = None  # height, width
    image_id: int | str | None = None
    is_normalized: bool = False  # whether coordinates are fractions of the width and height; see `scale_objects`
    default_orientation: str | None = "upright"  # the pixels that the tool displays; None if the tool is unknown
    has_stretched_polygons: bool = False  # whether polygons, but not boxes, are upright and scaled to `declared_size`


@dataclass
class AnnotationSet:
    """The parsed annotations of a data source, with its notes and per-file errors. Parsers update it in place."""

    format_name: str
    file_names: list[str] = field(default_factory=list)  # the annotation files that were read
    images: list[AnnotatedImage] = field(default_factory=list)
    category_ids: dict[str, int | None] = field(default_factory=dict)  # by class name, in the declared order
    notes: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # the images that they concern are not in `images`
    _class_name_by_key: dict[str, str] = field(default_factory=dict)

    @property
    def has_regions(self) -> bool:
        """Whether any object has an outline, so that the annotations define masks."""
        return any(item.kind in ("region", "line") for image in self.images for item in image.objects)

    def register_class(self, label: object, category_id: int | None = None) -> str:
        """Adds the class `label` unless it is known in any spelling, and returns its name."""
        if not isinstance(label, str | int | float) or not (name := normalize_label(str(label))):
            raise ValueError("a class name is empty, or is not text")
        name = self._class_name_by_key.setdefault(get_class_key(name), name)
        self.category_ids.setdefault(name, category_id)
        return name

    @contextmanager
    def collect_errors(self, location: str) -> Iterator[None]:
        """Appends an exception from invalid content at `location` to `errors`, instead of raising it."""
        try:
            yield
        except UserError as error:
            self.errors.append(str(error))
        except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError) as error:
            cause = f"the field {error} is missing" if isinstance(error, KeyError) else str(error)[:200]
            self.errors.append(f"{location} is not valid {self.format_name}: {cause}. Correct it, or export it again.")


def parse_declared_size(height: object, width: object) -> tuple[int, int] | None:
    """Returns None if a length is missing or 0, which some tools write if they could not open the image."""
    size = int(float(str(height or 0))), int(float(str(width or 0)))
    return size if min(size) > 0 else None


def resolve_coordinate_size(image: AnnotatedImage, header: Header, orientation: str | None) -> tuple[int, int]:
    """Returns the height and width of the pixel grid that the coordinates of `image` refer to.

    This is `header.size`, or its transpose if the objects were drawn on the stored pixels of a file with an EXIF
    rotation. The declared size decides, or else `orientation`, the value of `data.mask_orientation`.
    """
    if len(header.size) != 2:
        raise UserError(f"{image.annotation_path} annotates {image.name}, which is {len(header.size)}-D; expected 2-D.")
    height, width = header.size
    stored_size = (width, height) if header.orientation in TRANSPOSED_ORIENTATIONS else (height, width)
    if image.declared_size is None:
        return stored_size if orientation == "stored" else (height, width)
    if image.declared_size not in (stored_size, header.size):
        raise UserError(
            f"{image.annotation_path} declares height {image.declared_size[0]} and width {image.declared_size[1]} for "
            f"{image.name}, which has height {height} and width {width}. Use the image that was annotated, without "
            "resizing or rotating it."
        )
    return (height, width) if image.has_stretched_polygons else image.declared_size


def scale_objects(image: AnnotatedImage, size: tuple[int, int]) -> tuple[AnnotatedObject, ...]:
    """Returns the objects of `image` in pixels. `size` is the result of `resolve_coordinate_size`."""
    if image.is_normalized:
        return tuple(_scale_object(item, size[1], size[0]) for item in image.objects)
    if image.has_stretched_polygons and image.declared_size:
        x_scale, y_scale = size[1] / image.declared_size[1], size[0] / image.declared_size[0]
        return tuple(_scale_object(item, x_scale, y_scale) if item.polygons else item for item in image.objects)
    return image.objects


def _scale_object(item: AnnotatedObject, x_scale: float, y_scale: float) -> AnnotatedObject:
    x_min, y_min, x_max, y_max = item.box
    return item._replace(
        box=(x_min * x_scale, y_min * y_scale, x_max * x_scale, y_max * y_scale),
        polygons=tuple((polygon.reshape(-1, 2) * (x_scale, y_scale)).ravel() for polygon in item.polygons),
    )
