"""Reads annotation files within their size limits, identifies them from samples, and finds the images they name."""

import json
import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

from cnf_jax.data.custom.layouts.base import DataSource
from cnf_jax.data.custom.names import format_name_list, normalize_name, parse_split_name, remove_suffix
from cnf_jax.data.custom.relative_path import RelativePath
from cnf_jax.data.custom.tables import FileLookup
from cnf_jax.data.file import GIB, MIB, create_file_error, read_bytes, wrap_decode_errors
from cnf_jax.errors import UserError

MAX_JSON_BYTES = GIB  # COCO's instances_train2017.json has 448 MiB
MAX_XML_BYTES = 256 * MIB
SAMPLE_FILE_COUNT = 32
_EXCERPT_BYTES = 16_384


def read_json(path: str) -> Any:
    with wrap_decode_errors(path, "JSON"):
        return json.loads(read_bytes(path, MAX_JSON_BYTES))


def read_xml(path: str) -> Any:
    from defusedxml import DefusedXmlException, ElementTree

    with wrap_decode_errors(path, "XML"):
        try:
            return ElementTree.fromstring(read_bytes(path, MAX_XML_BYTES).lstrip())
        except DefusedXmlException as error:
            raise create_file_error(path, "it declares XML entities", "Remove its DOCTYPE.") from error


def read_excerpt(path: str) -> bytes:
    """Returns the start and the end of a file, without the zero bytes of UTF-16, or nothing if it is unreadable."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123 (creating a Path for each of 100,000 files is slow)
            head = file.read(_EXCERPT_BYTES)
            file.seek(max(len(head), file.seek(0, os.SEEK_END) - _EXCERPT_BYTES))
            return (head + file.read()).replace(b"\0", b"")
    except OSError:
        return b""


def select_sample(names: Sequence[str]) -> Sequence[str]:
    """Returns at most `SAMPLE_FILE_COUNT` evenly spaced `names`."""
    return names[:: 1 + (len(names) - 1) // SAMPLE_FILE_COUNT] if names else names


def find_candidates(source: DataSource, suffix: str, matches_excerpt: Callable[[bytes], object]) -> list[str]:
    """Returns all files with `suffix` if one in a sample satisfies `matches_excerpt`, and otherwise none.

    Files without an image of their stem are sampled separately, so that many sidecar files do not hide one export.
    """
    names = source.file_index.find_by_suffix(suffix)
    sample = set(select_sample(names))
    if len(sample) < len(names):
        image_stems = {get_stem(file.name) for file in source.media_files}
        sample.update(select_sample([name for name in names if get_stem(name) not in image_stems]))
    return names if any(matches_excerpt(read_excerpt(source.file_index.get_path(name))) for name in sample) else []


def find_exports(source: DataSource, suffix: str, matches_excerpt: Callable[[bytes], object]) -> list[str]:
    """Returns the files of a format that annotates many images per file, or only the one that `data.labels` names."""
    names = find_candidates(source, suffix, matches_excerpt)
    names = [str(source.config.labels)] if source.config.labels in names else names
    return [name for name in names if matches_excerpt(read_excerpt(source.file_index.get_path(name)))]


def get_stem(name: str) -> str:
    return name.rpartition("/")[2].rpartition(".")[0]


def parse_export_split(name: str) -> str | None:
    """Returns the split in the path of a file that annotates many images, such as `instances_val2017.json`."""
    return next(filter(None, map(parse_split_name, reversed(name.split("/")))), None)


class ImageFinder:
    """Resolves the image references in annotation files. It only returns files of the data source's index."""

    def __init__(self, source: DataSource) -> None:
        self._files, self._get_path = source.media_files, source.file_index.get_path
        self._file_by_name = {file.name: file for file in self._files}
        self._splits = {file.split for file in self._files}

    @cached_property
    def _lookup(self) -> FileLookup:
        return FileLookup(self._files)

    @cached_property
    def _files_by_base(self) -> dict[str, list[RelativePath]]:
        files_by_base = defaultdict(list)
        for file in self._files:
            files_by_base[normalize_name(file.name.rpartition(".")[0])].append(file)
        return files_by_base

    def find_relative(self, reference: str, annotation_name: str) -> RelativePath | None:
        """Returns the image at the path `reference`, relative to the directory of the annotation file."""
        path = posixpath.join(posixpath.dirname(annotation_name), reference.replace("\\", "/"))
        return self._file_by_name.get(posixpath.normpath(path))

    def find_siblings(self, path: str) -> list[RelativePath]:
        """Returns the images whose path differs from `path` only in the suffix and the letter case."""
        return self._files_by_base.get(normalize_name(path.rpartition(".")[0]), [])

    def find_image(
        self, reference: str, annotation_name: str, split: str | None, match_stem: bool = False
    ) -> RelativePath:
        """Returns the image that `reference` names. Raises `UserError` if there is none, or several.

        `reference` may be a path on another machine, a URL, a file name or a stem. Of several images with that name,
        the result is the one in `split` that is nearest to the annotation file. With `match_stem`, an image with the
        stem of the annotation file takes precedence, since renaming both files leaves `reference` outdated.
        """
        files: list[RelativePath] = []
        for path in filter(None, [annotation_name.rpartition(".")[0] if match_stem else "", reference]):
            if file := self.find_relative(path, annotation_name):
                return file
            files = _select_nearest(self._list_matches(path, split), annotation_name) or files
            if len(files) == 1:
                return files[0]
        subject = f"{self._get_path(annotation_name)} annotates the image {reference or get_stem(annotation_name)}"
        if files:
            candidates = format_name_list(file.name for file in files)
            raise UserError(f"{subject}, which could be {candidates}. Keep one, next to the annotation file.")
        raise UserError(f"{subject}, which is missing.")

    def _list_matches(self, reference: str, split: str | None) -> list[RelativePath]:
        """Returns the images that end with the most components of `reference`, except those of another split."""
        for path in dict.fromkeys([reference, unquote(reference)]):
            parts = path.replace("\\", "/").split("/")
            for start in range(len(parts)):
                files = list(dict.fromkeys(self._lookup.find_files("/".join(parts[start:]))))
                if split is not None and split in self._splits:
                    files = [file for file in files if file.split in (split, None)]
                if files:
                    return files
        return []


def _select_nearest(files: list[RelativePath], annotation_name: str) -> list[RelativePath]:
    """Prefers a common parent directory, and then a directory that the annotation file's stem ends with."""
    if len(files) < 2:
        return files
    directories, stem = annotation_name.split("/")[:-1], normalize_name(remove_suffix(annotation_name))

    def compute_score(file: RelativePath) -> tuple[int, bool]:
        shared_depth = sum(takewhile(bool, map(str.__eq__, directories, file.directories)))
        return shared_depth, stem.endswith(tuple(map(normalize_name, file.directories)))

    best_score = max(map(compute_score, files))
    return [file for file in files if compute_score(file) == best_score]
