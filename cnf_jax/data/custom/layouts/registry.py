"""Selects the layout of a data source and builds its manifest."""

import hashlib
import shutil
from dataclasses import replace
from pathlib import Path

from cnf_jax.data.builtin.source import get_tfds_data_directory
from cnf_jax.data.custom.config import CustomDataConfig
from cnf_jax.data.custom.file_index import MAX_PREVIEW_FILES, FileIndex, index_directory
from cnf_jax.data.custom.layouts import (
    annotation_files,
    class_directories,
    csv_table,
    image_mask_pairs,
    mask_exports,
    medical_volumes,
    npz,
    series_files,
    tfds,
)
from cnf_jax.data.custom.layouts.base import DataSource, Layout, Match, format_suffix_counts
from cnf_jax.data.custom.manifest import Manifest
from cnf_jax.data.custom.names import format_name_list
from cnf_jax.data.custom.parallel import show_progress
from cnf_jax.data.custom.recordings import find_recordings
from cnf_jax.data.custom.relative_path import parse_paths
from cnf_jax.data.custom.tables import TABLE_SUFFIXES
from cnf_jax.data.custom.wide_tables import is_ucr_file
from cnf_jax.data.file import require_size, wrap_decode_errors
from cnf_jax.data.formats.archive import MAX_ARCHIVE_BYTES, extract_archive, is_archive
from cnf_jax.data.formats.registry import SUFFIXES
from cnf_jax.errors import UserError
from cnf_jax.runtime.filesystem import lock_file

LAYOUTS = [
    tfds.LAYOUT,
    npz.LAYOUT,
    series_files.LAYOUT,
    medical_volumes.LAYOUT,
    mask_exports.LAYOUT,
    annotation_files.LAYOUT,
    image_mask_pairs.LAYOUT,
    csv_table.LAYOUT,
    class_directories.LAYOUT,
]
"""The layouts in the order in which they are tried, from the most specific to the most general."""


def build_manifest(source: DataSource) -> Manifest:
    """Builds the manifest with the one layout that matches `source`. Raises `UserError` if none or several match."""
    task_name, root = source.config.task, source.file_index.root
    layouts = [layout for layout in LAYOUTS if task_name in (None, *layout.task_names)]
    matches: dict[Layout, Match] = {}
    for layout in layouts:
        if match := layout.match_source(source):
            matches[layout] = match
            if match.is_conclusive:
                break
    if len(matches) == 1:
        return next(iter(matches)).build_manifest(source)
    if matches:
        summary = f"{root} matches {len(matches)} layouts that conflict. Select one:"
        options = [
            f"{layout.description} ({match.evidence}): set {match.selector}" for layout, match in matches.items()
        ]
    else:
        task_text = f" for data.task={task_name}" if task_name else ""
        cause = f": no labels or masks were found for its {len(source.media_files):,} input(s)"
        summary = f"{root} matches no layout{task_text}{cause if source.media_files else ''}. Expected one of:"
        summary = "\n".join([*source.file_index.describe_unsupported_files(), summary])
        options = [layout.description for layout in layouts]
    raise UserError("\n".join([summary, *(f"  {option}" for option in options), *_describe_contents(source)]))


def _describe_contents(source: DataSource) -> list[str]:
    file_index = source.file_index
    archives = [name for name in file_index.files if is_archive(Path(name))]
    lines = [
        "Found:",
        f"  files: {format_suffix_counts(file_index.files) or 'none'}",
        f"  directories: {format_name_list(file_index.directories, 8) or 'none'}",
        f"  tables: {format_name_list(file_index.find_by_suffix(*TABLE_SUFFIXES), 8) or 'none'}",
    ]
    if archives:
        lines.append(f"  archives: {format_name_list(archives)}. Unpack them, or set data.dir to one of them.")
    if not source.media_files:
        lines.append(f"The supported input files are {', '.join(SUFFIXES)}.")
    return lines


def open_data_source(path: Path, config: CustomDataConfig) -> DataSource:
    """Indexes the directory, archive, table, file of series or file of arrays at `path`."""
    path = path.absolute()  # the files are read later, possibly by other processes
    with wrap_decode_errors(path, "a directory"):
        if not path.exists():
            raise UserError(f"{path} does not exist. Expected a directory, archive, CSV or .npz file.")
    if path.is_dir():
        return _open_directory(path, config, may_unpack=True)
    if path.suffix.lower() in (".npz", ".ts") or is_ucr_file(path):
        return DataSource(FileIndex(path.parent, [path.name], []), config)
    if path.suffix.lower() == ".npy":
        return DataSource(FileIndex(path.parent, npz.list_companion_files(path), []), config)
    if path.suffix.lower() in TABLE_SUFFIXES:
        return open_data_source(path.parent, replace(config, labels=path.name))
    if is_archive(path):
        return _open_directory(_unpack_to_cache(path), config, may_unpack=False)
    raise UserError(
        f"{path} is not a directory, archive, CSV or .npz file, or a file of series. "
        "Use the directory that contains the inputs and their labels or masks."
    )


def _open_directory(directory: Path, config: CustomDataConfig, may_unpack: bool) -> DataSource:
    file_index = index_directory(directory)
    media_names, npz_names = file_index.find_by_suffix(*SUFFIXES), file_index.find_by_suffix(".npz")
    may_unpack = may_unpack and len(media_names) <= MAX_PREVIEW_FILES
    archives = [name for name in file_index.files if may_unpack and is_archive(Path(name))]
    has_label_structure = any("/" in name for name in media_names) or file_index.find_by_suffix(*TABLE_SUFFIXES)
    if (npz_names or archives) and not has_label_structure:
        media_names = []  # preview images next to the data
    if len(archives) == 1 and not (media_names or npz_names):
        return open_data_source(directory / archives[0], config)
    table_count = len(file_index.find_by_suffix(*TABLE_SUFFIXES))
    may_have_recordings = not npz_names and len(media_names) <= min(MAX_PREVIEW_FILES, table_count // 4)
    if may_have_recordings and (recording_names := find_recordings(file_index, config.labels)):
        return DataSource(file_index, config, parse_paths(recording_names), has_recordings=True)
    return DataSource(file_index, config, parse_paths(media_names))


def _unpack_to_cache(archive: Path) -> Path:
    """Returns the cache directory for the content of `archive`, which is created atomically on first use."""
    with wrap_decode_errors(archive, "an archive"), archive.open("rb") as stream:
        require_size(archive, archive.stat().st_size, MAX_ARCHIVE_BYTES)
        key = hashlib.file_digest(stream, "sha256").hexdigest()[:24]
    directory = get_tfds_data_directory() / "cnf_jax_unpacked" / key
    partial_directory = directory.with_suffix(".partial")
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        with lock_file(directory.with_suffix(".lock")):
            if not directory.exists():
                shutil.rmtree(partial_directory, ignore_errors=True)
                partial_directory.mkdir()
                try:
                    for _ in show_progress(extract_archive(archive, partial_directory), f"Unpacking {archive.name}"):
                        pass
                    partial_directory.rename(directory)
                finally:
                    shutil.rmtree(partial_directory, ignore_errors=True)
    except OSError as error:
        raise UserError(
            f"Cannot unpack {archive} in {directory.parent}: {error.strerror or error}. "
            "Unpack it manually, or set TFDS_DATA_DIR to a writable directory with free space."
        ) from error
    return directory
