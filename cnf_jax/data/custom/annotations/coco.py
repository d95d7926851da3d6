"""Parses COCO JSON, as the COCO data set, Roboflow, CVAT and Label Studio write it."""

import posixpath
import re
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from cnf_jax.data.custom.annotations.files import ImageFinder, find_exports, parse_export_split, read_json
from cnf_jax.data.custom.annotations.geometry import compute_bounding_box, decode_run_lengths, parse_box, parse_polygon
from cnf_jax.data.custom.annotations.records import (
    AnnotatedImage,
    AnnotatedObject,
    AnnotationSet,
    Box,
    RunLengthMask,
    parse_declared_size,
)
from cnf_jax.data.custom.layouts.base import DataSource
from cnf_jax.data.custom.names import format_name_list

_KEYS = (b'"images"', b'"annotations"', b'"categories"', b'"file_name"', b'"category_id"')
_OTHER_TASK_FILE = re.compile(r"(person_keypoints|captions|stuff|panoptic|image_info|labels)_", re.IGNORECASE)

_Categories = dict[str, tuple[str, int | None]]  # the class name and the category id, by the text of the id


def find_files(source: DataSource) -> list[str]:
    """Returns the COCO files, except those for other tasks if there are `instances_*.json`."""
    names = find_exports(source, ".json", lambda excerpt: sum(key in excerpt for key in _KEYS) > 1)
    if any(posixpath.basename(name).lower().startswith("instances_") for name in names):
        return [name for name in names if not _OTHER_TASK_FILE.match(posixpath.basename(name))]
    return names


def parse_files(source: DataSource, names: list[str], annotations: AnnotationSet) -> None:
    finder, empty_names = ImageFinder(source), []
    for name in names:
        document = read_json(path := source.file_index.get_path(name))
        records = document.get("annotations") if isinstance(document, dict) else None
        if not isinstance(records, list) or not any(map(_has_geometry, records)):
            empty_names.append(name)  # captions, or a test set whose annotations are withheld
            continue
        annotations.file_names.append(name)
        with annotations.collect_errors(path):
            _parse_document(document, name, source, finder, annotations)
    if empty_names:
        annotations.notes.append(f"Skipped the files without objects: {format_name_list(empty_names)}.")


def _has_geometry(record: Any) -> bool:
    return isinstance(record, dict) and bool(record.get("bbox") or record.get("segmentation"))


def _parse_document(
    document: dict[str, Any], name: str, source: DataSource, finder: ImageFinder, annotations: AnnotationSet
) -> None:
    path, split = source.file_index.get_path(name), parse_export_split(name)
    categories, records_by_image = _register_categories(document, annotations), defaultdict(list)
    for record in filter(_has_geometry, document["annotations"]):
        records_by_image[str(record["image_id"])].append(record)
    id_counts = Counter(str(entry["id"]) for entry in document["images"])
    for image_id in sorted(records_by_image.keys() - id_counts.keys()):
        annotations.errors.append(f'{path} annotates the image_id {image_id}, which is missing from its "images".')
    # Label Studio displays the upright image, but declares the stored size, and scales its polygons to that size.
    is_label_studio = "Label Studio" in str(document.get("info"))
    tool_fields: dict[str, Any] = {"has_stretched_polygons": True} if is_label_studio else {"default_orientation": None}
    for entry in document["images"]:
        with annotations.collect_errors(f"The image with id {entry['id']} in {path}"):
            if id_counts[str(entry["id"])] > 1:
                raise ValueError("several images have this id")
            file = finder.find_image(entry["file_name"], name, split)
            objects = tuple(_parse_object(record, categories) for record in records_by_image[str(entry["id"])])
            size = parse_declared_size(entry.get("height"), entry.get("width"))
            image_path = source.file_index.get_path(file.name)
            image = AnnotatedImage(file.name, image_path, split or file.split, objects, path, size, entry["id"])
            annotations.images.append(image._replace(**tool_fields))


def _register_categories(document: dict[str, Any], annotations: AnnotationSet) -> _Categories:
    """Registers the classes in the order of their ids, without the unused parent category that Roboflow adds."""
    entries, categories = document["categories"], {}
    parents = {str(entry.get("supercategory")) for entry in entries}
    used_ids = {str(record.get("category_id")) for record in filter(_has_geometry, document["annotations"])}
    for entry in sorted(entries, key=lambda entry: (len(str(entry["id"])), str(entry["id"]))):
        if (key := str(entry["id"])) in categories:
            raise ValueError(f"several categories have the id {key}")
        if key in used_ids or entry.get("supercategory") != "none" or entry["name"] not in parents:
            category_id = int(key) if key.isdecimal() else None
            categories[key] = annotations.register_class(entry["name"], category_id), category_id
    return categories


def _parse_object(record: dict[str, Any], categories: _Categories) -> AnnotatedObject:
    if (category := categories.get(str(record["category_id"]))) is None:
        raise ValueError(f'the category_id {record["category_id"]} is missing from "categories"')
    segmentation, rle = record.get("segmentation") or [], None
    polygons: tuple[np.ndarray, ...] = ()
    if isinstance(segmentation, dict):
        counts, (height, width) = segmentation["counts"], map(int, segmentation["size"])
        rle = RunLengthMask(counts if isinstance(counts, str) else np.array(counts, np.int64), (height, width))
    elif segmentation:
        parts = segmentation if isinstance(segmentation[0], list) else [segmentation]
        polygons = tuple(parse_polygon(part) for part in parts if part)
    if record.get("bbox"):
        x_min, y_min, box_width, box_height = map(float, record["bbox"])
        box = parse_box((x_min, y_min, x_min + box_width, y_min + box_height))
    else:
        box = _compute_rle_box(rle) if rle else compute_bounding_box(polygons)
    is_crowd = bool(int(record.get("iscrowd") or 0))
    return AnnotatedObject(*category, box, polygons, rle, is_crowd, "region" if polygons or rle else "box")


def _compute_rle_box(rle: RunLengthMask) -> Box:
    from pycocotools import mask as coco_mask

    compressed = coco_mask.frPyObjects({"counts": decode_run_lengths(rle), "size": rle.size}, *rle.size)
    x_min, y_min, width, height = coco_mask.toBbox(compressed).tolist()
    return x_min, y_min, x_min + width, y_min + height
