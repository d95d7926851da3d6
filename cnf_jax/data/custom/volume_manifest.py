"""Builds a manifest in which each DICOM series is one example. Every layout sees a series as a single file."""

import contextlib
import re
from dataclasses import replace
from pathlib import PurePosixPath

from cnf_jax.data.custom.annotations.registry import find_annotation_files
from cnf_jax.data.custom.config import CustomDataConfig
from cnf_jax.data.custom.layouts import medical_volumes
from cnf_jax.data.custom.layouts.base import DataSource
from cnf_jax.data.custom.layouts.registry import build_manifest
from cnf_jax.data.custom.manifest import Manifest
from cnf_jax.data.custom.relative_path import parse_paths
from cnf_jax.data.custom.tables import FileLookup, read_table
from cnf_jax.data.custom.volume_files import name_series, read_dicom_headers
from cnf_jax.data.formats.dicom import DicomSeries, is_dicom_file
from cnf_jax.data.formats.registry import DICOM_SUFFIXES, NIFTI_SUFFIXES
from cnf_jax.errors import UserError

_MIN_SUBJECT_COUNT = 3  # one per split
_SUBJECT_ID = re.compile(r"(?<![a-z])(sub-[a-z0-9]+|(?:patient|subject)[-_ ]?\d+)", re.IGNORECASE)


def build_volume_manifest(source: DataSource, rank: int | None) -> tuple[Manifest, CustomDataConfig]:
    """Returns the manifest of any `source`, and its config with the ignore label that the data declares."""
    manifest, config = _build_ungrouped_manifest(source, rank)
    if config.groups is None:
        _group_nifti_files(manifest)
    return manifest, config


def _group_nifti_files(manifest: Manifest) -> None:
    """Groups NIfTI files by a subject id in their paths, such as BIDS's `sub-01`, since their headers have none."""
    entries = manifest.entries
    if not all(entry.name.lower().endswith(NIFTI_SUFFIXES) and not entry.group for entry in entries):
        return
    groups = [match[0].lower() if (match := _SUBJECT_ID.search(entry.name)) else None for entry in entries]
    subject_ids = list(filter(None, groups))
    if _MIN_SUBJECT_COUNT <= len(set(subject_ids)) < len(subject_ids):
        manifest.entries = [entry._replace(group=group) for entry, group in zip(entries, groups, strict=True)]
        manifest.notes.append(
            f"The files of a subject such as {subject_ids[0]} stay in one split, unless the data defines the splits."
        )


def _build_ungrouped_manifest(source: DataSource, rank: int | None) -> tuple[Manifest, CustomDataConfig]:
    file_index, config = source.file_index, source.config
    if root := medical_volumes.find_dataset_root(source):
        if config.ignore_label is None and config.task in (None, "segmentation"):
            config = replace(config, ignore_label=medical_volumes.read_description(source, root).ignore_label)
        return build_manifest(source), config
    media_names = [file.name for file in source.media_files]
    volume_names = {name for name in media_names if name.lower().endswith(NIFTI_SUFFIXES + DICOM_SUFFIXES)}
    volume_names.update(
        filter(lambda name: is_dicom_file(file_index.get_path(name)), {*file_index.files} - {*media_names})
    )
    other_names = [name for name in media_names if name not in volume_names]
    if not volume_names:
        return build_manifest(source), config
    if 2 * len(volume_names) < len(other_names):  # a few volumes next to the images that were exported from them
        return build_manifest(replace(source, media_files=parse_paths(other_names))), config
    return _build_series_manifest(source, sorted(volume_names), other_names, rank), config


def _build_series_manifest(
    source: DataSource, volume_names: list[str], other_names: list[str], rank: int | None
) -> Manifest:
    file_index, errors = source.file_index, list[UserError]()
    dicom_names = {
        file_index.get_path(name): name for name in volume_names if not name.lower().endswith(NIFTI_SUFFIXES)
    }
    other_names = sorted({*other_names, *volume_names}.difference(dicom_names.values()))
    headers = read_dicom_headers(list(dicom_names), errors.append)
    if errors and not headers:
        raise errors[0]
    slice_names = [dicom_names[file.path] for file in headers]
    as_volumes = rank == 3 or (rank is None and not _has_slice_targets(source, slice_names, len(other_names)))
    series_by_name = _shorten_names(name_series(headers, dicom_names, as_volumes), other_names)
    file_names = sorted({*file_index.files}.difference(dicom_names.values()).union(series_by_name))
    emptied_directories = _list_parents(list(dicom_names.values())) - _list_parents(file_names)
    directories = [name for name in file_index.directories if name not in emptied_directories]
    file_index = file_index._replace(files=file_names, directories=directories)
    media_files = parse_paths(sorted([*other_names, *series_by_name]))
    manifest = build_manifest(replace(source, file_index=file_index, media_files=media_files))

    series_by_path: dict[object, DicomSeries] = {
        file_index.get_path(name): each for name, each in series_by_name.items()
    }
    manifest.entries = [
        entry._replace(
            input=series_by_path.get(entry.input, entry.input), mask=series_by_path.get(entry.mask, entry.mask)
        )
        for entry in manifest.entries
    ]
    manifest.errors += map(str, errors)
    used_paths = {file.path for each in series_by_name.values() for file in each.files}
    if not errors:
        skipped_names = [name for path, name in dicom_names.items() if path not in used_paths]
        manifest.note_skipped(skipped_names, "DICOM file(s) with a localizer or without an image")
    return manifest


def _has_slice_targets(source: DataSource, slice_names: list[str], other_file_count: int) -> bool:
    """Returns whether most DICOM files have a mask file or a table row of their own, or there are annotation files."""
    if not slice_names or 2 * other_file_count > len(slice_names):
        return True
    if any(find_annotation_files(source)):
        return True
    lookup, listed_names = FileLookup(parse_paths(slice_names)), set()
    for name in source.table_names:
        with contextlib.suppress(UserError):  # the layout reports an invalid table
            rows = read_table(source.file_index.root, name, lookup, source.config.file_column)
            listed_names |= {row.files[0].name for row in rows if len(row.files) == 1}
    return 2 * len(listed_names) > len(slice_names)


def _shorten_names(series_names: dict[DicomSeries, str], other_names: list[str]) -> dict[str, DicomSeries]:
    """Names volumes after their patient directories, as `p1` for `p1/study/series`, while those hold nothing else."""
    names, other_parents = list(series_names.values()), _list_parents(other_names)
    while len(names) > 2 and all(len(series.files) > 1 for series in series_names):
        parents = [name.rpartition("/")[0] for name in names]
        if "" in parents or len(set(parents)) < len(parents) or not other_parents.isdisjoint(parents):
            break
        names = [f"{parent}.dcm" for parent in parents]
    return dict(zip(names, series_names, strict=True))


def _list_parents(names: list[str]) -> set[str]:
    directories = {name.rpartition("/")[0] for name in names}
    return directories | {str(parent) for name in directories for parent in PurePosixPath(name).parents}
