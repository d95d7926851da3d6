"""Reads the text files that list the images of each split, such as Pascal VOC's `ImageSets/Segmentation/train.txt`."""

import codecs
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from cnf_jax.data.custom.file_index import FileIndex
from cnf_jax.data.custom.names import SPLIT_WORDS, normalize_name, remove_suffix
from cnf_jax.data.file import MIB, File, read_bytes
from cnf_jax.data.formats.registry import SUFFIXES
from cnf_jax.data.formats.text import read_lines

MAX_LIST_BYTES = 256 * MIB
SPLIT_PRIORITY = (None, "train", "validation", "test")  # an image in several splits is kept in the last
_SPLIT_BY_LIST_NAME: dict[str, str | None] = {**SPLIT_WORDS, "trainval": None, "default": None}
_IMAGE_SUFFIX = re.compile(rf"({'|'.join(map(re.escape, SUFFIXES))})(?![^\s,;\"]).*")  # and the rest of the line


class ListedImages(NamedTuple):
    """The result of `read_split_lists`."""

    split_by_name: dict[str, str | None]  # None for an image that only `trainval.txt` or `default.txt` lists
    errors: list[str]  # one per listed image that is missing
    unmatched_lists: list[str]  # the paths of the ignored lists, none of whose images exist
    repeated_names: list[str]  # the images that are listed in two splits; test precedes validation precedes train


def is_split_list_name(name: str) -> bool:
    return name.rpartition("/")[2].lower().removesuffix(".txt") in _SPLIT_BY_LIST_NAME


def read_split_lists(file_index: FileIndex, image_names: Sequence[str], image_set: str) -> ListedImages:
    """Matches the lines of `train.txt`, `val.txt`, `test.txt`, `trainval.txt` and `default.txt` to `image_names`.

    A list applies to the images below its directory, or below the parent of `splits/`, `lists/`, `ImageSets/` or
    `ImageSets/<image_set>/`. `image_set` is `Segmentation` for masks, and `Main` for boxes.
    """
    pattern = re.compile(rf"(|.*?/)(?:(?:imagesets(?:/{image_set})?|splits?|lists?)/)?(\w+)\.txt", re.IGNORECASE)
    lists_by_root = defaultdict(list)
    for name in file_index.find_by_suffix(".txt"):
        if (match := pattern.fullmatch(name)) and match[2].lower() in _SPLIT_BY_LIST_NAME:
            lists_by_root[match[1]].append((file_index.get_path(name), _SPLIT_BY_LIST_NAME[match[2].lower()]))
    splits_by_name, errors, unmatched_lists = defaultdict(set), [], []
    for root, root_names in _group_by_root(image_names, set(lists_by_root)).items():
        lookup = _index_path_suffixes(root_names)
        lists = [(path, split, _match_lines(path, lookup)) for path, split in lists_by_root[root]]
        has_matches = {path: any(names for _, _, names in rows) for path, _, rows in lists}
        for path, split, rows in lists:
            # Benchmarks list test images that they do not distribute.
            if rows and not has_matches[path] and (split == "test" or not any(has_matches.values())):
                unmatched_lists.append(path)
                continue
            for line_number, line, names in rows:
                if not names:
                    errors.append(f"{path}, line {line_number}, lists {line[:200]!r}, and there is no such image.")
                for name in names:
                    splits_by_name[name].add(split)
    split_by_name = {name: max(splits, key=SPLIT_PRIORITY.index) for name, splits in splits_by_name.items()}
    repeated_names = [name for name, splits in splits_by_name.items() if len(splits - {None}) > 1]
    return ListedImages(split_by_name, errors, unmatched_lists, repeated_names)


def read_nonblank_lines(path: str, max_bytes: int) -> dict[int, str]:
    """Returns the lines by number. Unlike in `read_lines`, an empty file is valid: tools write one per empty split."""
    content = read_bytes(path, max_bytes)
    return read_lines(File(PurePath(path), content)) if content.removeprefix(codecs.BOM_UTF8).strip() else {}


def _group_by_root(names: Sequence[str], roots: set[str]) -> dict[str, list[str]]:
    names_by_root = defaultdict(list)
    for name in names if roots else ():
        for root in roots.intersection(["", *(name[: match.end()] for match in re.finditer("/", name))]):
            names_by_root[root].append(name)
    return dict(sorted(names_by_root.items()))


def _index_path_suffixes(names: Sequence[str]) -> dict[str, list[str]]:
    """Maps `a/b/1`, `b/1` and `1` to `a/b/1.jpg`. Of several files with one key, the least nested are kept."""
    lookup: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: name.count("/")):
        parts = _split_path(remove_suffix(normalize_name(name)))
        for start in range(len(parts)):
            matches = lookup.setdefault("/".join(parts[start:]), [])
            if not matches or matches[0].count("/") == name.count("/"):
                matches.append(name)
    return lookup


def _split_path(path: str) -> list[str]:
    """mmsegmentation's lists omit the Cityscapes suffix of an image."""
    return [part for part in re.split(r"[/\\]", path.removesuffix("_leftimg8bit")) if part not in ("", ".")]


def _match_lines(path: str, lookup: dict[str, list[str]]) -> list[tuple[int, str, list[str]]]:
    """Returns the number, the text and the matching images of each line of the list at `path`."""
    lines = read_nonblank_lines(path, MAX_LIST_BYTES)
    rows = [(number, line, _find_images(normalize_name(line), lookup)) for number, line in lines.items()]
    return [row for row in rows if row[2] or not row[1].startswith("#")]


def _find_images(line: str, lookup: dict[str, list[str]]) -> list[str]:
    """`line` is an id or a path, optionally followed by a mask. A path may be absolute, or have another suffix."""
    for text in (_IMAGE_SUFFIX.sub("", line), line):
        parts = _split_path(text.strip('"'))[-32:]
        for start in range(max(len(parts) - 1, 1)):  # a path keeps its last directory: train/1 is not val/1
            if names := lookup.get("/".join(parts[start:])):
                return names
    return []
