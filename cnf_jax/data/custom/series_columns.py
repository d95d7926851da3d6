"""Distinguishes the columns of a numeric table that hold samples from those that hold times, ids and labels."""

import re
from collections.abc import Sequence

import numpy as np

from cnf_jax.data.custom.names import normalize_name
from cnf_jax.data.custom.number_parsing import MISSING_NUMBERS, infer_decimal_separator, parse_number
from cnf_jax.data.custom.table_columns import LABEL_COLUMNS, SPLIT_COLUMNS
from cnf_jax.data.file import create_file_error
from cnf_jax.data.formats.numeric_table import NumericTable

_METADATA_TITLE = re.compile(
    r"(unnamed: \d+|index|idx|(.*[_ ])?id|subject|patient|user|participant|activity|date|datetime|.*timestamp.*"
    r"|((elapsed|relative|unix)[_ ]?)?time([_ ]?(step|n?s|[mu]s|secs?|seconds))?|seconds([_ ]elapsed)?|#)?( ?[(\[].*)?"
)
_SAMPLE_CELL_COUNT = 20


def is_metadata_title(title: str) -> bool:
    """Returns whether `title` names a column of times, indices, ids, splits or labels."""
    key = normalize_name(title)
    return key in LABEL_COLUMNS or key in SPLIT_COLUMNS or _METADATA_TITLE.fullmatch(key) is not None


def is_text_column(table: NumericTable, column: int) -> bool:
    """Returns whether most cells of `column` are not numbers, as for dates and class names."""
    cells = [cell for cell in table.texts.get(column, ()) if cell.lower() not in MISSING_NUMBERS][:_SAMPLE_CELL_COUNT]
    return 2 * sum(parse_number(cell) is None for cell in cells) > len(cells)


def list_sample_columns(table: NumericTable) -> list[int]:
    """Returns the numeric columns, except those with a metadata title."""
    return [
        column
        for column in range(table.numbers.shape[1])
        if not (table.titles and is_metadata_title(table.titles[column]))
        and not (column in table.texts and is_text_column(table, column))
    ]


def parse_columns(table: NumericTable, columns: Sequence[int]) -> np.ndarray:
    """Returns the values of `columns`, [rows, columns]. Raises `UserError` for a cell that is not a number."""
    values = table.numbers[:, columns]
    text_columns = {index: table.texts[column] for index, column in enumerate(columns) if column in table.texts}
    numbers = {cell: parse_number(cell) for cells in text_columns.values() for cell in cells}
    separator = infer_decimal_separator(list(filter(None, numbers.values())), table.delimiter)
    for index, cells in text_columns.items():
        for row, cell in enumerate(cells):
            value = number.get_value(separator) if (number := numbers[cell]) else None
            if value is not None:
                values[row, index] = value
            elif cell.lower() not in MISSING_NUMBERS:
                cause = f"line {table.line_numbers[row]} has {cell[:40]!r} in column {columns[index] + 1}"
                raise create_file_error(table.path, cause, "Expected a number without thousands separators.")
    return values
