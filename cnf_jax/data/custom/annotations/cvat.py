"""Parses the `annotations.xml` of the format "CVAT for images"."""

import re
from collections import Counter
from typing import Any

import numpy as np

from cnf_jax.data.custom.annotations.files import ImageFinder, find_exports, parse_export_split, read_xml
from cnf_jax.data.custom.annotations.geometry import (
    compute_bounding_box,
    create_ellipse,
    create_rectangle,
    parse_box,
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
from cnf_jax.data.custom.names import format_name_list, parse_split_name
from cnf_jax.errors import UserError

_SIGNATURE = re.compile(rb"<annotations>\s*<(version|meta|image)\b")
_SHAPE_TAGS = ("polygon", "mask", "box", "ellipse")


def find_files(source: DataSource) -> list[str]:
    return find_exports(source, ".xml", _SIGNATURE.search)


def parse_files(source: DataSource, names: list[str], annotations: AnnotationSet) -> None:
    finder, get_path = ImageFinder(source), source.file_index.get_path
    skipped_tags: Counter[str] = Counter()
    for name in names:
        root = read_xml(path := get_path(name))
        if root.find("track") is not None:
            raise UserError(f'{path} is in the format "CVAT for video". Export the task as "CVAT for images".')
        annotations.file_names.append(name)
        with annotations.collect_errors(path):
            for label in root.iterfind("meta//labels/label"):
                annotations.register_class(label.findtext("name"))
        for element in root.iterfind("image"):
            skipped_tags.update(child.tag for child in element if child.tag not in _SHAPE_TAGS)
            with annotations.collect_errors(f"The image {element.get('name')} in {path}"):
                reference, subset = element.attrib["name"], element.get("subset", "")
                split = parse_split_name(subset) or parse_export_split(name)
                file = finder.find_relative(f"images/{subset}/{reference}", name)
                file = file or finder.find_image(reference, name, split)
                objects = tuple(_parse_shape(child, annotations) for child in element if child.tag in _SHAPE_TAGS)
                size, split = parse_declared_size(element.get("height"), element.get("width")), split or file.split
                image = AnnotatedImage(file.name, get_path(file.name), split, objects, path, size, element.get("id"))
                annotations.images.append(image)
    if skipped_tags:
        counts = format_name_list((f"{count:,} <{tag}>" for tag, count in skipped_tags.items()), 8)
        annotations.notes.append(f"Skipped the annotations without an area: {counts}.")


def _parse_shape(element: Any, annotations: AnnotationSet) -> AnnotatedObject:
    attributes = element.attrib
    class_name, z_order = annotations.register_class(attributes["label"]), int(attributes.get("z_order", 0))
    degrees = float(attributes.get("rotation", 0))
    kind: ShapeKind = "region"
    if element.tag == "mask":
        top, left, height, width = (int(float(attributes[key])) for key in ("top", "left", "height", "width"))
        counts = np.array(attributes["rle"].split(","), np.int64)
        if counts.sum() == (height + 1) * (width + 1):  # early versions of CVAT wrote right - left as the width
            height, width = height + 1, width + 1
        rle, box = RunLengthMask(counts, (height, width), (top, left)), (left, top, left + width, top + height)
        return AnnotatedObject(class_name, None, box, rle=rle, kind=kind, z_order=z_order)
    if element.tag == "polygon":
        polygon = parse_polygon(attributes["points"].strip("; ").replace(";", ",").split(","))
    elif element.tag == "ellipse":
        x_center, y_center, x_radius, y_radius = (float(attributes[key]) for key in ("cx", "cy", "rx", "ry"))
        polygon = create_ellipse((x_center, y_center), x_radius, y_radius, degrees)
    else:
        corners = parse_box(attributes[key] for key in ("xtl", "ytl", "xbr", "ybr"))
        polygon, kind = create_rectangle(corners, degrees), "box"
    return AnnotatedObject(class_name, None, compute_bounding_box([polygon]), (polygon,), kind=kind, z_order=z_order)
