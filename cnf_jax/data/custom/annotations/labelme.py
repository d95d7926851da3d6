"""Parses labelme's JSON files, one per image."""

import base64
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from cnf_jax.data.custom.annotations.files import ImageFinder, find_candidates, get_stem, read_excerpt, read_json
from cnf_jax.data.custom.annotations.geometry import (
    compute_bounding_box,
    create_ellipse,
    create_line_polygons,
    create_rectangle,
    encode_run_lengths,
    parse_polygon,
)
from cnf_jax.data.custom.annotations.records import (
    AnnotatedImage,
    AnnotatedObject,
    AnnotationSet,
    RunLengthMask,
    ShapeKind,
    parse_declared_size,
)
from cnf_jax.data.custom.layouts.base import DataSource
from cnf_jax.data.custom.relative_path import RelativePath, parse_paths
from cnf_jax.data.file import wrap_decode_errors
from cnf_jax.data.formats.base import DecodeOptions
from cnf_jax.data.formats.pillow_image import PillowFormat, open_image

_LINE_WIDTH, _POINT_RADIUS = 10, 5  # in pixels, as in labelme's own conversion to masks
_KEYS = (b'"imagePath"', b'"imageHeight"', b'"shape_type"', b'"points"')


@dataclass(frozen=True, slots=True)
class EmbeddedImage:
    """An `ExampleSource` that decodes the `imageData` of the labelme file at `path`."""

    path: str

    def __call__(self) -> np.ndarray:
        with wrap_decode_errors(self.path, "a labelme file with imageData"):
            content = base64.b64decode(read_json(self.path)["imageData"])
        return PillowFormat().decode_file(self.path, content, DecodeOptions(2)).image_data.colors

    def __str__(self) -> str:
        return self.path


def find_files(source: DataSource) -> list[str]:
    return find_candidates(source, ".json", _matches_excerpt)


def _matches_excerpt(excerpt: bytes) -> bool:
    return b'"shapes"' in excerpt and any(key in excerpt for key in _KEYS)


def parse_files(source: DataSource, names: list[str], annotations: AnnotationSet) -> None:
    finder, get_path = ImageFinder(source), source.file_index.get_path
    image_stems = {get_stem(file.name) for file in source.media_files}
    for file in parse_paths(names):
        path = get_path(file.name)
        if get_stem(file.name) not in image_stems and not _matches_excerpt(read_excerpt(path)):
            continue
        with annotations.collect_errors(path):
            document = read_json(path)
            if isinstance(document, dict) and "shapes" in document:
                annotations.file_names.append(file.name)
                objects = tuple(_parse_shape(*item, annotations) for item in enumerate(document["shapes"]))
                size = parse_declared_size(document.get("imageHeight"), document.get("imageWidth"))
                if image := _find_image_file(document, file, finder):
                    annotations.images.append(
                        AnnotatedImage(image.name, get_path(image.name), image.split, objects, path, size)
                    )
                else:
                    embedded = EmbeddedImage(path)
                    annotations.images.append(AnnotatedImage(file.name, embedded, file.split, objects, path, size))
    annotations.category_ids = dict(sorted(annotations.category_ids.items()))


def _find_image_file(document: dict[str, Any], file: RelativePath, finder: ImageFinder) -> RelativePath | None:
    """Returns the image of the labelme `file`, or None to use the embedded image."""
    reference = document.get("imagePath") or ""
    image, siblings = finder.find_relative(reference, file.name), finder.find_siblings(file.name)
    if len(siblings) == 1 and (image is None or image.stem != file.stem):  # both files were renamed
        return siblings[0]
    if image or document.get("imageData"):
        return image
    return finder.find_image(reference, file.name, file.split, match_stem=True)


def _parse_shape(index: int, shape: dict[str, Any], annotations: AnnotationSet) -> AnnotatedObject:
    class_name, shape_type = annotations.register_class(shape["label"]), shape.get("shape_type") or "polygon"
    points = parse_polygon(shape["points"]).reshape(-1, 2)
    box = compute_bounding_box([points])
    if shape_type == "mask":
        with open_image(f"a mask shape of {class_name!r}", base64.b64decode(shape["mask"])) as image:
            crop = np.asarray(image.convert("L")) > 0
        (height, width), top, left = crop.shape, int(box[1]), int(box[0])
        rle = RunLengthMask(encode_run_lengths(crop), (height, width), (top, left))
        box = (left, top, left + width, top + height)
        return AnnotatedObject(class_name, None, box, rle=rle, kind="region", z_order=index)
    kind: ShapeKind = "region"
    polygons: tuple[np.ndarray, ...]
    if shape_type in ("polygon", "oriented_rectangle", "rotation"):
        return AnnotatedObject(class_name, None, box, (points.ravel(),), kind=kind, z_order=index)
    if shape_type == "rectangle":
        polygons, kind = (create_rectangle(box),), "box"
    elif shape_type == "circle":
        radius = math.dist(points[0], points[-1])
        polygons = (create_ellipse(points[0], radius, radius),)
    elif shape_type in ("line", "linestrip") and len(points) > 1:
        polygons, kind = create_line_polygons(points, _LINE_WIDTH), "line"
    elif shape_type in ("point", "points", "line", "linestrip"):
        polygons, kind = tuple(create_ellipse(point, _POINT_RADIUS, _POINT_RADIUS) for point in points), "point"
    else:
        raise ValueError(f"the shape_type {shape_type!r} is not supported")
    return AnnotatedObject(class_name, None, compute_bounding_box(polygons), polygons, kind=kind, z_order=index)
