"""Parses YOLO's text files, one per image, in which each line is a class index with a box or a polygon."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import islice

import numpy as np

from cnf_jax.data.custom.annotations.files import SAMPLE_FILE_COUNT, ImageFinder, get_stem, read_excerpt, select_sample
from cnf_jax.data.custom.annotations.geometry import parse_box
from cnf_jax.data.custom.annotations.records import AnnotatedImage, AnnotatedObject, AnnotationSet
from cnf_jax.data.custom.annotations.yolo_config import CLASS_LIST_NAME, YoloConfig, read_config
from cnf_jax.data.custom.layouts.base import DataSource
from cnf_jax.data.custom.relative_path import RelativePath, parse_paths
from cnf_jax.data.file import MIB, read_bytes

MAX_LABEL_BYTES = 64 * MIB
_MIN_COORDINATE, _MAX_COORDINATE = -0.5, 1.5  # exporters let shapes extend past the border
_FIRST_LINE = re.compile(rb"\W*\d+(\.0*)?([ \t]+-?[\d.][\d.,eE+-]*){4}")
_LABELS_DIRECTORY = re.compile(r"^(.*/|)labels/", re.IGNORECASE)


def find_files(source: DataSource) -> list[str]:
    """Returns the text files, if a sample of those with the stem of an image contains YOLO lines."""
    if not (names := source.file_index.find_by_suffix(".txt")):
        return []
    image_stems = {get_stem(file.name).lower() for file in source.media_files}
    paths = [source.file_index.get_path(name) for name in names if get_stem(name).lower() in image_stems]
    # Images without objects have empty files, which may be the large majority.
    excerpts = (excerpt for path in [*select_sample(paths), *paths] if (excerpt := read_excerpt(path).strip()))
    if not any(map(_FIRST_LINE.match, islice(excerpts, SAMPLE_FILE_COUNT))):
        return []
    return [name for name in names if not CLASS_LIST_NAME.fullmatch(name)]


def parse_files(source: DataSource, names: list[str], annotations: AnnotationSet) -> None:
    config, get_path = read_config(source), source.file_index.get_path
    classes = {index: annotations.register_class(name, index) for index, name in config.class_names.items()}
    label_names = _pair_label_files(source, names, annotations)
    annotations.file_names += [*config.file_names, *(name for group in label_names.values() for name in group)]
    for file, split in _select_images(source.media_files, label_names, config):
        for path in [get_path(name) for name in label_names.get(file.name, ())] or [""]:
            with annotations.collect_errors(path):
                objects = _parse_label_file(path, classes, config.has_keypoints) if path else ()
                annotations.images.append(
                    AnnotatedImage(file.name, get_path(file.name), split, objects, path or "YOLO", is_normalized=True)
                )
    if not classes:
        for index in sorted({item.category_id or 0 for image in annotations.images for item in image.objects}):
            annotations.register_class(index, index)


def _pair_label_files(source: DataSource, names: list[str], annotations: AnnotationSet) -> dict[str, list[str]]:
    """Returns the label files by image name. `labels/a.txt` belongs to `images/a.jpg`, or else to any `a.jpg`."""
    finder, label_names = ImageFinder(source), defaultdict(list)
    for file in parse_paths(names):
        images = finder.find_siblings(_LABELS_DIRECTORY.sub(r"\1images/", file.name)) or finder.find_siblings(file.name)
        if len(images) == 1:
            label_names[images[0].name].append(file.name)
        elif _FIRST_LINE.match(read_excerpt(path := source.file_index.get_path(file.name))):
            with annotations.collect_errors(path):
                label_names[finder.find_image("", file.name, file.split, match_stem=True).name].append(file.name)
    return label_names


def _select_images(
    files: list[RelativePath], label_names: Mapping[str, object], config: YoloConfig
) -> list[tuple[RelativePath, str | None]]:
    """Returns the images of the data set with their splits.

    An image without a label file has no objects. But if its whole split has none, or its whole directory if the
    config does not list it, then it is unlabeled.
    """
    declared_splits, members = set(config.split_by_image.values()), []
    for file in files:
        if split := config.split_by_image.get(file.name):
            members.append((file, split, split))
        elif not declared_splits or file.split not in (None, *declared_splits):
            members.append((file, file.split or "", posixpath.dirname(file.name) + "/"))
    labeled_groups = {group for file, _, group in members if file.name in label_names}
    return [(file, split or None) for file, split, group in members if group in labeled_groups]


def _parse_label_file(path: str, classes: Mapping[int, str], has_keypoints: bool) -> tuple[AnnotatedObject, ...]:
    content, objects = read_bytes(path, MAX_LABEL_BYTES), []
    lines = content.decode(json.detect_encoding(content)).splitlines()
    for line, line_number in dict(zip(map(str.strip, lines), range(1, len(lines) + 1), strict=True)).items():
        try:  # Ultralytics also drops repeated lines
            if cells := line.split():
                objects.append(_parse_line(cells[:5] if has_keypoints else cells, classes))
        except ValueError as error:
            raise ValueError(f"in line {line_number}, {error}") from error
    return tuple(objects)


def _parse_line(cells: list[str], classes: Mapping[int, str]) -> AnnotatedObject:
    if len(cells) < 5 or len(cells) % 2 == 0:
        raise ValueError(f"there are {len(cells)} values; expected a class index, and a box or pairs of x and y")
    number, *coordinates = map(float, cells)
    if not (number.is_integer() and number >= 0) or (classes and number not in classes):
        raise ValueError(f"the class index {cells[0]} is not among the data set's class names")
    index, x_values, y_values = int(number), coordinates[::2], coordinates[1::2]
    box = parse_box((min(x_values), min(y_values), max(x_values), max(y_values)))
    if min(box) < _MIN_COORDINATE or max(box) > _MAX_COORDINATE:
        raise ValueError(f"a coordinate is {max(box, key=abs):g}; expected fractions of the image size, from 0 to 1")
    class_name = classes.get(index) or str(index)
    if len(coordinates) > 4:
        return AnnotatedObject(class_name, index, box, (np.array(coordinates),), kind="region")
    x_center, y_center, width, height = coordinates
    corners = x_center - width / 2, y_center - height / 2, x_center + width / 2, y_center + height / 2
    return AnnotatedObject(class_name, index, parse_box(corners))
