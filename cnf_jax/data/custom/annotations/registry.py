"""The list of annotation formats, and the functions that find and parse the annotations of a data source."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cnf_jax.data.custom.annotations import box_table, coco, cvat, labelme, pascal_voc, yolo
from cnf_jax.data.custom.annotations.records import AnnotatedImage, AnnotationSet
from cnf_jax.data.custom.annotations.yolo_config import CLASS_LIST_NAME
from cnf_jax.data.custom.layouts.base import DataSource
from cnf_jax.data.custom.names import format_name_list
from cnf_jax.data.custom.split_lists import SPLIT_PRIORITY


class AnnotationFormat(NamedTuple):
    name: str
    find_files: Callable[[DataSource], list[str]]  # reads only excerpts, and of few files unless one matches
    parse_files: Callable[[DataSource, list[str], AnnotationSet], None]


YOLO_FORMAT = AnnotationFormat("YOLO", yolo.find_files, yolo.parse_files)
FORMATS = (
    AnnotationFormat("COCO JSON", coco.find_files, coco.parse_files),
    AnnotationFormat("CVAT XML", cvat.find_files, cvat.parse_files),
    AnnotationFormat("labelme JSON", labelme.find_files, labelme.parse_files),
    YOLO_FORMAT,
    AnnotationFormat("Pascal VOC XML", pascal_voc.find_files, pascal_voc.parse_files),
    AnnotationFormat("CSV", box_table.find_files, box_table.parse_files),
)
"""The formats in the order of preference, for a directory that has several."""


def find_annotation_files(source: DataSource) -> Iterator[tuple[AnnotationFormat, list[str]]]:
    """Yields the formats that `source` seems to have, with their files. `data.labels` selects the format of a file."""
    labels = source.config.labels
    is_yolo_config = labels and (labels.lower().endswith((".yaml", ".yml")) or CLASS_LIST_NAME.fullmatch(labels))
    for annotation_format in (YOLO_FORMAT,) if is_yolo_config else FORMATS:
        names = annotation_format.find_files(source)
        if names and (labels is None or is_yolo_config or labels in names):
            yield annotation_format, names


def read_annotations(source: DataSource) -> AnnotationSet | None:
    """Parses the annotations of `source`: the first format with polygons or masks, or else the first with any content.

    No image is opened. The result's `errors` name each annotation that is invalid or whose image is missing.
    """
    first_result = None
    for annotation_format, names in find_annotation_files(source):
        annotations = AnnotationSet(annotation_format.name)
        annotation_format.parse_files(source, names, annotations)
        image_names = {image.name for image in annotations.images}
        other_names = [file.name for file in source.media_files if file.name not in image_names]
        if other_names:
            count, name_list = len(other_names), format_name_list(other_names)
            annotations.notes.append(f"Skipped {count:,} image(s) that the annotations do not cover: {name_list}.")
        annotations.images = _remove_duplicates(annotations.images, annotations.errors)
        if annotations.has_regions:
            return annotations
        if first_result is None and (annotations.images or annotations.errors):
            first_result = annotations
    return first_result


def _remove_duplicates(images: list[AnnotatedImage], errors: list[str]) -> list[AnnotatedImage]:
    """Keeps one record per image, from its most held-out split. Records with different objects are an error."""
    records_by_name = defaultdict(list)
    for image in images:
        records_by_name[image.name].append(image)
    unique_images = []
    for name, records in records_by_name.items():
        if len(records) > 1 and len(set(map(_summarize_objects, records))) > 1:
            paths = format_name_list(record.annotation_path for record in records)
            errors.append(f"{name} has different annotations in {paths}. Remove all but one.")
        else:
            unique_images.append(max(records, key=lambda image: SPLIT_PRIORITY.index(image.split)))
    return unique_images


def _summarize_objects(image: AnnotatedImage) -> tuple[object, ...]:
    return tuple(sorted((item.class_name, item.box, item.kind) for item in image.objects))
