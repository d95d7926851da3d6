"""The layout of files with one series per row: .ts, .tsv and .txt files of the UCR and UEA archives, and wide CSV."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from cnf_jax.data.custom.annotations.registry import find_annotation_files
from cnf_jax.data.custom.file_index import MAX_PREVIEW_FILES
from cnf_jax.data.custom.layouts.base import LABEL_TASKS, DataSource, Layout, Match
from cnf_jax.data.custom.manifest import Entry, Manifest
from cnf_jax.data.custom.names import SPLIT_WORDS, format_name_list, get_class_key, normalize_name, parse_split_name
from cnf_jax.data.custom.table_columns import SPLIT_COLUMNS
from cnf_jax.data.custom.wide_tables import (
    extract_series,
    find_label_column,
    format_cells,
    has_ucr_name,
    is_wide_table,
    list_column_keys,
)
from cnf_jax.data.formats.numeric_table import read_numeric_table
from cnf_jax.data.formats.series import SeriesFile
from cnf_jax.data.formats.ts_file import is_ts_file, read_ts_file
from cnf_jax.errors import UserError

SERIES_SUFFIXES = (".ts", ".tsv", ".txt", ".csv")
"""In the order of preference for a split that is stored in several formats."""

_SPLIT_WORD = re.compile(rf"(^|[-_. /])({'|'.join(SPLIT_WORDS)})(?![a-z])", re.IGNORECASE)


def remove_format_copies(names: Iterable[str]) -> list[str]:
    """Returns one of each group of `names` that differ only in one of `SERIES_SUFFIXES`."""
    preferred_names: dict[str, str] = {}
    for name in sorted(names, key=lambda name: SERIES_SUFFIXES.index(PurePosixPath(name).suffix.lower())):
        preferred_names.setdefault(name.rpartition(".")[0].lower(), name)
    return sorted(preferred_names.values())


def _list_series_files(source: DataSource) -> list[str]:
    file_index, labels, media_files = source.file_index, source.config.labels, source.media_files
    if labels not in (None, "folders"):
        if any(find_annotation_files(source)):
            return []
        is_wide = (path := file_index.root / str(labels)).is_file() and is_wide_table(path)
        return [str(labels)] if is_wide and not (media_files and source.table_rows) else []
    if len(media_files) > MAX_PREVIEW_FILES or source.has_recordings:
        return []
    names = [name for name in file_index.find_by_suffix(".ts") if is_ts_file(file_index.root / name)]
    tables = [name for name in file_index.files if has_ucr_name(name)]
    if not (names or tables or any(file.directories for file in media_files)):
        tables = source.table_names
    tables = [name for name in tables if is_wide_table(file_index.root / name)]
    return remove_format_copies(names + ([] if tables and media_files and source.table_rows else tables))


def _match_source(source: DataSource) -> Match | None:
    names = _list_series_files(source)
    return Match(format_name_list(names), f"data.dir={names[0]}") if names else None


def _select_data_set(source: DataSource) -> list[str]:
    """Returns the files of the only data set. aeon's `_eq` and `_nmv` files are processed copies of the others."""
    names_by_data_set: dict[str, list[str]] = defaultdict(list)
    for name in _list_series_files(source):
        names_by_data_set[_SPLIT_WORD.sub("", name.rpartition(".")[0]).lower().strip("/")].append(name)
    data_sets = [
        names
        for key, names in names_by_data_set.items()
        if (original_key := re.sub(r"(_eq|_nmv)+$", "", key)) == key or original_key not in names_by_data_set
    ]
    if len(data_sets) > 1:
        directories = [names[0].rpartition("/")[0] for names in data_sets]
        has_own_directories = all(directories) and len(set(directories)) == len(directories)
        choices = directories if has_own_directories else [names[-1] for names in data_sets]
        raise UserError(
            f"{source.file_index.root} contains {len(data_sets):,} data sets of series: {format_name_list(choices, 20)}"
            ". Set data.dir to one of them. If each file is one recording, add class directories or a table of labels."
        )
    return data_sets[0]


def _read_file(path: Path, source: DataSource) -> tuple[SeriesFile, dict[str, list[str]]]:
    """Returns the series of `path`, and the cells of any `split` and `group` column."""
    if path.suffix.lower() == ".ts":
        return read_ts_file(path), {}
    table, config = read_numeric_table(path), source.config
    keys = list_column_keys(table)
    names = config.parse_label_columns(keys)
    names = names or tuple(name for name in source.model_output_names if _is_value_name(name, table.titles, source))
    if len(names) > 1:
        raise UserError(f"{path} has a series per row, which takes one target. Set data.label_column to one column.")
    label_column = find_label_column(table, *names)
    split_keys = [key for key in SPLIT_COLUMNS if key in keys]
    columns = {"split": keys.index(split_keys[0])} if split_keys else {}
    if config.groups and normalize_name(config.groups) in keys:
        columns["group"] = keys.index(normalize_name(config.groups))
    cells = {role: format_cells(table, column) for role, column in columns.items()}
    return extract_series(table, label_column, columns.values()), cells


def _is_value_name(name: str, titles: list[str], source: DataSource) -> bool:
    return source.config.task == "regression" and name in titles


def _build_manifest(source: DataSource) -> Manifest:
    names = _select_data_set(source)
    manifest = Manifest([], is_array_backed=True, delimiter=",")
    unlabeled_files, unlabeled_names = [], []
    for name in names:
        (series, labels, task_name, title), cells = _read_file(source.file_index.root / name, source)
        if labels is None:
            unlabeled_files.append(name)
            continue
        manifest.task_name, manifest.label_column = source.config.task or task_name, None if task_name else title
        manifest.value_names = (title,) if title else ()
        file_split = next(filter(None, map(parse_split_name, reversed(name.split("/")))), None)
        for index, (example, label) in enumerate(zip(series, labels, strict=True)):
            split = parse_split_name(cells["split"][index]) if "split" in cells else file_split
            group = get_class_key(cells["group"][index]) if "group" in cells else None
            entry = Entry(f"{name}[{index}]", example, label, split=split, group=group, location=example.name)
            if label in ("", "?"):
                unlabeled_names.append(entry.name)
            elif group == "" or (split is None and "split" in cells):
                manifest.errors.append(f"{example} has no group, or a split other than train, val or test.")
            else:
                manifest.entries.append(entry)
    if unlabeled_files and not any(entry.split != "test" for entry in manifest.entries):
        raise UserError(
            f"{source.file_index.root / unlabeled_files[0]} has no labels. A .ts file declares them with @classLabel "
            "or @targetLabel. For a table, name a column label, or set data.label_column to its title or number."
        )
    manifest.note_skipped(unlabeled_files, "file(s) without labels")
    manifest.note_skipped(unlabeled_names, "series without a label")
    manifest.notes.append(f"Each row of {format_name_list(names)} is one series.")
    _remove_copies_of_test_series(manifest)
    return manifest


def _remove_copies_of_test_series(manifest: Manifest) -> None:
    """Keeps the test split whole: `evaluate` would skip a test series whose copy was drawn for validation."""

    def get_content(entry: Entry) -> bytes:
        return entry.input.values.tobytes()  # type: ignore[union-attr]

    test_contents = {get_content(entry) for entry in manifest.entries if entry.split == "test"}
    copy_names = [
        x.name for x in manifest.entries if x.split != "test" and test_contents and get_content(x) in test_contents
    ]
    manifest.note_skipped(copy_names, "training example(s) with a copy in the test split")
    removed_names = set(copy_names)
    manifest.entries = [entry for entry in manifest.entries if entry.name not in removed_names]


LAYOUT = Layout("UCR or UEA files, or a table with one series per row", LABEL_TASKS, _match_source, _build_manifest)
