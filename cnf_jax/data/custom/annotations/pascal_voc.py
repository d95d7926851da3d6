"""Parses the boxes in Pascal VOC's XML files, one per image."""

import re
from typing import Any

from cnf_jax.data.custom.annotations.files import ImageFinder, find_candidates, get_stem, read_excerpt, read_xml
from cnf_jax.data.custom.annotations.geometry import parse_box
from cnf_jax.data.custom.annotations.records import AnnotatedImage, AnnotatedObject, AnnotationSet, parse_declared_size
from cnf_jax.data.custom.layouts.base import DataSource
from cnf_jax.data.custom.relative_path import parse_paths

_SIGNATURE = re.compile(rb"<annotation[\s>].*<(bndbox|size)>", re.DOTALL)


def find_files(source: DataSource) -> list[str]:
    return find_candidates(source, ".xml", _SIGNATURE.search)


def parse_files(source: DataSource, names: list[str], annotations: AnnotationSet) -> None:
    finder, get_path = ImageFinder(source), source.file_index.get_path
    image_stems = {get_stem(file.name) for file in source.media_files}
    for file in parse_paths(names):
        path, stem = get_path(file.name), get_stem(file.name)
        if stem not in image_stems and not _SIGNATURE.search(read_excerpt(path)):
            continue
        with annotations.collect_errors(path):
            if (root := read_xml(path)).tag == "annotation":
                annotations.file_names.append(file.name)
                image = finder.find_image(root.findtext("filename", "").strip(), file.name, file.split, match_stem=True)
                objects = tuple(_parse_object(element, annotations) for element in root.iterfind("object"))
                size = parse_declared_size(*(root.findtext(f"size/{key}", "").strip() for key in ("height", "width")))
                annotations.images.append(
                    AnnotatedImage(image.name, get_path(image.name), image.split, objects, path, size, stem)
                )
    annotations.category_ids = dict(sorted(annotations.category_ids.items()))


def _parse_object(element: Any, annotations: AnnotationSet) -> AnnotatedObject:
    """Reads only direct children, since each <part> of a person has a <name> and a <bndbox> too."""
    if (corners := element.find("bndbox")) is None:
        raise KeyError("bndbox")
    texts = {child.tag: child.text or "" for child in corners}
    x_min, y_min, x_max, y_max = parse_box(texts[key] for key in ("xmin", "ymin", "xmax", "ymax"))
    box = (x_min - 1, y_min - 1, x_max, y_max)  # from inclusive pixel numbers that start at 1
    is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
    return AnnotatedObject(annotations.register_class(element.findtext("name")), None, box, is_crowd=is_difficult)
