"""Reads tables with one series per row: the .tsv and .txt files of the UCR archive, and wide CSV files."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from cnf_jax.data.custom.names import normalize_name
from cnf_jax.data.custom.series_columns import is_text_column, list_sample_columns, parse_columns
from cnf_jax.data.custom.table_columns import LABEL_COLUMNS
from cnf_jax.data.formats.numeric_table import NumericTable, count_numeric_cells
from cnf_jax.data.formats.series import Series, SeriesFile, cast_to_float32
from cnf_jax.data.formats.text import read_text_prefix
from cnf_jax.errors import UserError, create_unknown_name_error

MIN_SERIES_LENGTH = 5

_UCR_NAME = re.compile(r".*_(train|test)\.(tsv|txt)", re.IGNORECASE)
_UCR_CONTENT = re.compile(r"[-+.,\d\sena]*", re.IGNORECASE)


def has_ucr_name(path: Path | str) -> bool:
    return _UCR_NAME.fullmatch(str(path)) is not None


def is_wide_table(path: Path) -> bool:
    """Returns whether one of the first lines of `path` has enough numbers to be a series."""
    lines = read_text_prefix(path).splitlines()[:20]
    return any(count_numeric_cells(line) >= MIN_SERIES_LENGTH for line in lines)


def is_ucr_file(path: Path) -> bool:
    """Returns whether `path` has the name of a UCR split and only numbers, unlike a table that labels other files."""
    return has_ucr_name(path) and is_wide_table(path) and _UCR_CONTENT.fullmatch(read_text_prefix(path)) is not None


def find_label_column(table: NumericTable, name: str | None = None) -> int | None:
    """Returns the index of the column `name`, or else of the one that holds the labels, or None if there is none."""
    column_count = table.numbers.shape[1]
    keys = list_column_keys(table)
    if name is not None:
        if normalize_name(name) not in keys:
            raise create_unknown_name_error("data.label_column", name, keys[:3] + keys[3:][-3:])
        return keys.index(normalize_name(name))
    if titled_columns := [keys.index(key) for key in (*LABEL_COLUMNS, "activity", "y") if key in keys]:
        return titled_columns[0]
    text_columns = [column for column in table.texts if is_text_column(table, column) and keys[column] != "split"]
    if table.titles:
        outer_columns = [column for column in _find_irregular_titles(table) if column in list_sample_columns(table)]
        candidates = [column for column in text_columns if _has_repeated_cells(table, column)] + outer_columns
    else:
        outer_columns = [int(_has_row_index(table)), column_count - 1]
        candidates = text_columns or [column for column in outer_columns if _has_class_indices(table, column)]
    if has_ucr_name(table.path) and not table.titles and (not candidates or _has_integers(table, 0)):
        return 0
    if len(candidates) > 1:
        raise UserError(
            f"The labels of {table.path} could be in the column {' or '.join(keys[index] for index in candidates[:5])}."
            " Set data.label_column, or add a header in which that column is named label."
        )
    return candidates[0] if candidates else None


def list_column_keys(table: NumericTable) -> list[str]:
    """Returns the normalized titles or, without a header, the column numbers from 1."""
    return list(map(normalize_name, table.titles)) or [str(index + 1) for index in range(table.numbers.shape[1])]


def extract_series(table: NumericTable, label_column: int | None, other_columns: Iterable[int] = ()) -> SeriesFile:
    """Returns each row of `table` as a series of one channel, without its label, `other_columns` and other metadata."""
    excluded_columns = {
        label_column,
        *other_columns,
        *_find_irregular_titles(table),
        0 if _has_row_index(table) else None,
    }
    columns = [column for column in list_sample_columns(table) if column not in excluded_columns]
    if not columns:
        raise UserError(f"{table.path} has no column of samples. Expected one series per row.")
    rows = cast_to_float32(parse_columns(table, columns))
    series = [Series(row[:, None], f"{table.path}[{index}]") for index, row in enumerate(rows)]
    if label_column is None:
        return SeriesFile(series, None)
    task_name = "classification" if has_ucr_name(table.path) and _has_integers(table, label_column) else None
    title = table.titles[label_column] if table.titles else ""
    return SeriesFile(series, format_cells(table, label_column), task_name, title)


def format_cells(table: NumericTable, column: int) -> list[str]:
    """Returns the texts of `column`, with `1` for `1.0e+00` and an empty string for a missing value."""
    numbers = table.numbers[:, column].tolist()
    return table.texts.get(column) or ["" if np.isnan(x) else repr(x).removesuffix(".0") for x in numbers]


def _find_irregular_titles(table: NumericTable) -> list[int]:
    """Returns the columns whose titles have no digit, such as `age`, if most titles are numbered like `t0` and `t1`."""
    columns = [column for column, title in enumerate(table.titles) if not re.search(r"\d", title)]
    return columns if 2 * len(columns) < len(table.titles) else []


def _has_row_index(table: NumericTable) -> bool:
    """Returns whether `table` has no header, and its first column counts the rows."""
    return not table.titles and len(table.numbers) > 3 and bool((np.diff(table.numbers[:, 0]) == 1).all())


def _has_repeated_cells(table: NumericTable, column: int) -> bool:
    return len(set(table.texts[column])) < len(table.texts[column])


def _has_integers(table: NumericTable, column: int) -> bool:
    values = table.numbers[:, column]
    return bool(np.isfinite(values).all() and not (values % 1).any())


def _has_class_indices(table: NumericTable, column: int) -> bool:
    """Returns whether `column` has integers that are not all equal. Zero padding makes the last column constant."""
    values = table.numbers[:, column]
    return _has_integers(table, column) and len(np.unique(values)) > 1
