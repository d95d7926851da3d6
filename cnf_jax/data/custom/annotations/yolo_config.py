"""Reads the class names and the splits of a YOLO data set from its YAML file or its list of classes."""

import posixpath
import re
from pathlib import Path
from typing import Any, NamedTuple

from cnf_jax.data.custom.annotations.files import read_excerpt, select_sample
from cnf_jax.data.custom.layouts.base import DataSource
from cnf_jax.data.custom.names import SPLIT_WORDS, format_name_list
from cnf_jax.data.custom.tables import FileLookup
from cnf_jax.data.file import MIB, File, read_bytes, wrap_decode_errors
from cnf_jax.data.formats.text import read_lines, read_text
from cnf_jax.errors import UserError

MAX_CONFIG_BYTES = MIB
MAX_IMAGE_LIST_BYTES = 256 * MIB
CLASS_LIST_NAME = re.compile(r"(.*/)?(_?classes\.txt|[^/]*\.names|_darknet\.labels)", re.IGNORECASE)
_NAMES_KEY = re.compile(rb"\bnames[\"']?\s*:")


class YoloConfig(NamedTuple):
    file_names: list[str]
    class_names: dict[int, str]  # by class index; empty if no file names the classes
    split_by_image: dict[str, str]  # empty if no file defines the splits
    has_keypoints: bool = False


def read_config(source: DataSource) -> YoloConfig:
    """Reads the YAML files with `names`, or else the class lists. Raises `UserError` if they disagree."""
    file_index = source.file_index
    names = [
        name
        for name in select_sample(file_index.find_by_suffix(".yaml", ".yml"))
        if _NAMES_KEY.search(read_excerpt(file_index.get_path(name)))
    ]
    names = names or list(filter(CLASS_LIST_NAME.fullmatch, file_index.find_by_suffix(".txt", ".names", ".labels")))
    names = [str(source.config.labels)] if source.config.labels in names else names
    configs = [_read_config_file(source, name) for name in names] or [YoloConfig([], {}, {})]
    if any(config[1:] != configs[0][1:] for config in configs):
        raise UserError(
            f"The YOLO files {format_name_list(names)} in {file_index.root} define different classes or splits. "
            f"If one applies to all labels, select it, as in data.labels={names[0]}."
        )
    return configs[0]._replace(file_names=names)


def _read_config_file(source: DataSource, name: str) -> YoloConfig:
    import yaml

    path = source.file_index.get_path(name)
    text = read_text(File(Path(path), read_bytes(path, MAX_CONFIG_BYTES)))
    if CLASS_LIST_NAME.fullmatch(name):
        return YoloConfig([name], dict(enumerate(filter(None, map(str.strip, text.splitlines())))), {})
    with wrap_decode_errors(path, "a YOLO data set's YAML"):
        document = yaml.safe_load(text)  # the key `download`, which holds a script or a URL, is never used
        labels = document["names"]
        items = list(enumerate(labels) if isinstance(labels, list) else labels.items())
        if any(isinstance(label, list | dict | None) or not str(label).strip() for _, label in items):
            raise ValueError("expected one text per class in `names`")
        class_names = dict(sorted((int(index), str(label)) for index, label in items))
        return YoloConfig([name], class_names, _resolve_splits(source, name, document), "kpt_shape" in document)


def _resolve_splits(source: DataSource, config_name: str, document: dict[str, Any]) -> dict[str, str]:
    """An image in several splits is held out, unless that split repeats all of `train`, as in coco128.yaml."""
    split_by_image: dict[str, str] = {}
    root = document["path"] if isinstance(document.get("path"), str) else ""
    for key in ("train", "val", "valid", "validation", "test"):
        paths = document[key] if isinstance(document.get(key), list) else [document.get(key)]
        paths = dict.fromkeys(f"{root}/{path}" for path in paths if isinstance(path, str) and path)
        names = {name for path in paths for name in _list_images(source, config_name, path)}
        if not split_by_image or not names.issuperset(split_by_image):
            split_by_image |= dict.fromkeys(names, SPLIT_WORDS[key])
    return split_by_image


def _list_images(source: DataSource, config_name: str, path: str) -> list[str]:
    """Returns the images in the directory or the text file `path`.

    `path` is often from another machine, or starts with Roboflow's `../`, so its longest existing tail is used.
    """
    file_index, parts = source.file_index, [part for part in re.split(r"[/\\]", path) if part not in ("", ".")]
    known_names = {name.lower(): name for name in (*file_index.directories, *file_index.find_by_suffix(".txt"))}
    for start in range(len(parts)):
        for base in (posixpath.dirname(config_name), ""):
            name = known_names.get(posixpath.normpath(posixpath.join(base, *parts[start:])).lower())
            if name and name.lower().endswith(".txt"):
                list_path, lookup = file_index.root / name, FileLookup(source.media_files)
                content = read_bytes(list_path, MAX_IMAGE_LIST_BYTES)
                lines = read_lines(File(list_path, content)).values() if content.strip() else ()
                return [file.name for line in lines for file in lookup.find_files(line)]
            if name:
                return [file.name for file in source.media_files if file.name.startswith(f"{name}/")]
    return []
