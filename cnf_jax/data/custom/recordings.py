"""Reads CSV files with one recording each, in which a row is a sample and a column is a channel."""

import contextlib
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from cnf_jax.data.custom.file_index import FileIndex
from cnf_jax.data.custom.manifest import Manifest
from cnf_jax.data.custom.names import format_name_list, normalize_name, parse_split_name
from cnf_jax.data.custom.parallel import map_in_parallel
from cnf_jax.data.custom.relative_path import parse_paths
from cnf_jax.data.custom.series_columns import list_sample_columns, parse_columns
from cnf_jax.data.custom.tables import TABLE_SUFFIXES, FileLookup, read_table
from cnf_jax.data.file import GIB, create_file_error, require_size
from cnf_jax.data.formats.numeric_table import NumericTable, read_numeric_table
from cnf_jax.data.formats.series import Series, cast_to_float32
from cnf_jax.data.formats.text import read_text_prefix
from cnf_jax.errors import UserError

MAX_TOTAL_BYTES = 4 * GIB  # of all samples as float32, since they are kept in memory

_LABEL_TABLE_STEM = re.compile(r".*(labels?|metadata|annotations?|targets?)(_[a-z]+)?|train|val|test", re.IGNORECASE)
_COUNTER_TITLE = re.compile(r"(t|ts|ms|sec|sample|frame|step|tick|row)s?([_ (\[].*)?|.*time.*", re.IGNORECASE)
_MAX_INSPECTED_TABLES = 20
_MAX_CHANNELS_IN_ROWS = 16
_MIN_TIMED_FRACTION = 0.9  # of the recordings whose first column increases; a clock may be reset in a few


class Recording(NamedTuple):
    path: Path
    values: np.ndarray  # [length, columns]
    titles: tuple[str, ...]  # normalized; empty without a header
    may_start_with_time: bool  # whether the first column of the file is in `values` and increases


def find_recordings(file_index: FileIndex, label_table: str | None) -> list[str]:
    """Returns the tables that are recordings in class directories, or that are next to a table that names them."""
    names = [name for name in file_index.find_by_suffix(*TABLE_SUFFIXES) if "submission" not in name.lower()]
    paths = list(map(PurePosixPath, names))
    split_file_count = sum(bool(parse_split_name(path.stem)) and not path.stem[-1].isdigit() for path in paths)
    has_one_per_split = len(paths) <= 3 and all(parse_split_name(path.parent.name) for path in paths)
    if len(names) < 2 or has_one_per_split or 2 * split_file_count > len(names):
        return []
    label_tables = {label_table, *find_label_tables(file_index.root, names)}.intersection(names)
    recordings = [name for name in names if name not in label_tables]
    return recordings if label_tables or any("/" in name for name in recordings) else []


def find_label_tables(root: Path, names: Sequence[str]) -> list[str]:
    """Returns the tables among `names` that name the others. Only those with an atypical header or path are parsed."""
    signatures = {name: (name.count("/"), _read_header_words(root / name)) for name in names}
    counts = Counter(signatures.values())
    label_tables = [name for name in names if _LABEL_TABLE_STEM.fullmatch(PurePosixPath(name).stem)]
    label_tables = label_tables if 2 * len(label_tables) <= len(names) else []
    max_count = max(counts.values(), default=0)
    candidates = [name for name in names if counts[signatures[name]] < max_count and name not in label_tables]
    candidates = sorted(candidates, key=lambda name: (counts[signatures[name]], name.count("/")))
    lookup = FileLookup(parse_paths(names if candidates else []))
    for name in candidates[:_MAX_INSPECTED_TABLES]:
        with contextlib.suppress(UserError):  # the error is reported if the file is read as a recording
            rows = read_table(root, name, lookup, None)
            has_index_only = signatures[name][0] >= counts.most_common(1)[0][0][0] > 0 and all(
                row.file_cell.replace(".", "", 1).isdigit() for row in rows
            )  # a column of sample indices matches files such as `walk/1.csv`
            label_tables += [name] if rows and not has_index_only else []
    return label_tables


def _read_header_words(path: Path) -> frozenset[str]:
    return frozenset(re.findall(r"[^\W\d]{2,}|[^\W\de]", read_text_prefix(path, 512).lower().partition("\n")[0]))


def extract_recording(table: NumericTable) -> Recording:
    """Returns the numeric columns of `table`, except those whose titles name a time, an index or a label."""
    columns = [column for column in list_sample_columns(table) if not _is_counter_column(table, column)]
    if not columns:
        raise create_file_error(table.path, "it has no column of samples", "Expected a numeric column per channel.")
    values = parse_columns(table, columns)
    titles = tuple(normalize_name(table.titles[column]) for column in columns) if table.titles else ()
    if titles == tuple(map(str, range(len(titles)))):  # the default titles of pandas
        titles = ()
    if len(set(titles)) < len(titles):
        raise create_file_error(table.path, "two of its columns have the same title", "Rename one.")
    is_wide = len(values) <= _MAX_CHANNELS_IN_ROWS < len(columns) and len(columns) >= 4 * len(values)
    if not titles and (len(values) == 1 or is_wide):
        return Recording(table.path, cast_to_float32(values.T), (), False)
    may_start_with_time = columns[0] == 0 and len(columns) > 1 and _is_increasing(values[:, 0])
    return Recording(table.path, cast_to_float32(values), titles, may_start_with_time)


def _is_counter_column(table: NumericTable, column: int) -> bool:
    """Returns whether `column` increases and has a title such as `t`, which could otherwise be a temperature."""
    has_title = bool(table.titles) and _COUNTER_TITLE.fullmatch(table.titles[column]) is not None
    return has_title and _is_increasing(parse_columns(table, [column])[:, 0])


def _is_increasing(values: np.ndarray) -> bool:
    steps = np.diff(values)
    return bool((steps >= 0).all() and 2 * np.count_nonzero(steps) > len(steps))


def select_channels(recording: Recording, channel_names: tuple[str, ...], channel_count: int) -> Series:
    """Returns the columns `channel_names` of `recording`. If either side has no names, they are matched by position."""
    path, values, titles, may_start_with_time = recording
    if titles and channel_names:
        if missing_names := [name for name in channel_names if name not in titles]:
            cause = f"it has no numeric column {format_name_list(missing_names)}"
            raise create_file_error(path, cause, f"Expected the columns {format_name_list(channel_names, 20)}.")
        return Series(values[:, list(map(titles.index, channel_names))], str(path), channel_names)
    if values.shape[1] == channel_count + 1 and may_start_with_time:
        values = values[:, 1:]
    if values.shape[1] != channel_count:
        raise create_file_error(path, f"it has {values.shape[1]} channel(s)", f"Expected {channel_count}.")
    return Series(values, str(path), channel_names)


def load_recordings(manifest: Manifest, channel_names: tuple[str, ...], channel_count: int | None) -> None:
    """Replaces the path in each entry with its `Series`. Without `channel_count`, the channels are inferred."""
    paths, entries, recordings, byte_count = [Path(str(entry.input)) for entry in manifest.entries], [], [], 0
    results = map_in_parallel(lambda x: extract_recording(read_numeric_table(x)), paths, "Parsing", use_workers=False)
    for entry, result in zip(manifest.entries, results, strict=True):
        if isinstance(result, UserError):
            manifest.errors.append(str(result))
            continue
        entries.append(entry)
        recordings.append(result)
        require_size(
            f"the recordings up to {result.path}", byte_count := byte_count + result.values.nbytes, MAX_TOTAL_BYTES
        )
    if recordings and not channel_names:
        channel_names, channel_count = _infer_channels(recordings, channel_count)
        description = format_name_list(channel_names, 20) or f"the last {channel_count} numeric column(s)"
        manifest.notes.append(f"The channels of each recording are {description}.")
    manifest.entries, manifest.is_array_backed = [], True
    for entry, recording in zip(entries, recordings, strict=True):
        try:
            series = select_channels(recording, channel_names, channel_count or len(channel_names))
            manifest.entries.append(entry._replace(input=series))
        except UserError as error:
            manifest.errors.append(str(error))


def _infer_channels(recordings: list[Recording], channel_count: int | None) -> tuple[tuple[str, ...], int]:
    """Returns the names and the count of the most frequent columns, without a first one that increases."""
    keys = [(frozenset(recording.titles), recording.values.shape[1]) for recording in recordings]
    common_key = Counter(keys).most_common(1)[0][0]
    typical_recordings = [recording for recording, key in zip(recordings, keys, strict=True) if key == common_key]
    titles = Counter(recording.titles for recording in typical_recordings).most_common(1)[0][0]
    are_timed = [recording.may_start_with_time for recording in typical_recordings if recording.titles == titles]
    has_time = sum(are_timed) >= _MIN_TIMED_FRACTION * len(are_timed)
    start = int(has_time and channel_count != common_key[1])
    return titles[start:], common_key[1] - start
