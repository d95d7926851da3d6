"""Delimited text that consists mostly of numbers, with any delimiter, decimal separator, caption and header."""

import csv
import io
import re
from itertools import islice
from operator import methodcaller
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cnf_jax.data.file import File, create_file_error, read_bytes, wrap_decode_errors
from cnf_jax.data.formats.text import read_text

MAX_CELLS, MAX_COLUMNS = 2**28, 2**17
MISSING_CELLS = ("", "?", "NaN", "nan", "N/A", "n/a", "#N/A", "<NA>")

_SAMPLE_LINE_COUNT = 60
_SAMPLE_CELL_COUNT = 64
_NUMBER = re.compile(r"'?[-+−]?([.,]?\d[\d.,]*(e[-+]?\d+)?|inf)", re.IGNORECASE)
_MISSING = re.compile(r"\??|#?n/?a|nan|<na>|null|none", re.IGNORECASE)
_PLAIN_NUMBER = re.compile(r"\d+(\.\d+)?")
_COMMENT = re.compile(r"[#%](?![,;\t]|N/A|[A-Z/0]+[!?])")  # not the title `#`, or an error value of Excel
_COMMA_NUMBER = re.compile(r"[-+]?\d+(,\d+)?")


class NumericTable(NamedTuple):
    path: Path
    titles: list[str]  # empty without a header
    numbers: np.ndarray  # [rows, columns], with NaN for missing cells and in the columns of `texts`
    texts: dict[int, list[str]]  # by column index, the cells of each column that is not all plain numbers
    delimiter: str
    line_numbers: np.ndarray  # of each row, from 1


def read_numeric_table(path: Path) -> NumericTable:
    lines = read_text(File(path, read_bytes(path))).splitlines()
    sample = dict(islice(((index, line) for index, line in enumerate(lines) if _has_cells(line)), _SAMPLE_LINE_COUNT))
    sample_lines = [line.strip(" ") for line in sample.values()]
    with wrap_decode_errors(path, "a table of numbers"):
        delimiter = _detect_delimiter(sample_lines)
        start = _find_first_data_line(sample_lines, delimiter) if sample else None
        if start is None:
            raise create_file_error(path, "it has no rows of numbers", "Remove it if it is not a series.")
        line_index = list(sample)[start]
        comment = lines[line_index - 1].lstrip("# ") if line_index else ""  # `np.savetxt` writes its header as one
        titles = _find_titles(sample_lines[:start] or [comment], sample_lines[start], delimiter, is_comment=not start)
        numbers, texts = _parse_rows(path, lines[line_index:], delimiter, len(titles))
    is_empty = np.isnan(numbers)
    for column, cells in texts.items():
        is_empty[:, column] = [not cell for cell in cells]
    rows = np.flatnonzero(~is_empty.all(1))
    column_count = len(titles)  # without empty columns at the end, which a delimiter after each line produces
    while column_count and not titles[column_count - 1]:
        column_count -= 1
    column_count = max(column_count, 1 + int(np.flatnonzero(~is_empty.all(0)).max(initial=0)))
    if not len(rows) or 0 < len(titles) < column_count:
        cause = f"its header has {len(titles)} cell(s), and its {len(rows):,} rows have {column_count}"
        raise create_file_error(path, cause, "Give each column a title, and quote numbers that contain the delimiter.")
    if len(rows) < len(numbers):
        numbers, texts = numbers[rows], {column: [cells[row] for row in rows] for column, cells in texts.items()}
    has_default_titles = all(title == str(index) for index, title in enumerate(titles))  # those of pandas
    titles = [] if has_default_titles else titles[:column_count]
    return NumericTable(path, titles, numbers[:, :column_count], texts, delimiter, rows + line_index + 1)


def _parse_rows(
    path: Path, lines: list[str], delimiter: str, min_column_count: int
) -> tuple[np.ndarray, dict[int, list[str]]]:
    """Returns `NumericTable.numbers` and `NumericTable.texts`, with a row for each of `lines`."""
    import pandas as pd

    body = "\n".join(lines := [" ".join(line.split()) for line in lines] if delimiter == " " else lines)
    if "#" in body or "%" in body:
        body = "\n".join(lines := [line if _has_cells(line) else "" for line in lines])
    column_count = max(min_column_count, 1 + max(map(methodcaller("count", delimiter), lines)))
    if column_count > MAX_COLUMNS or column_count * len(lines) > MAX_CELLS:
        cause = f"it has {len(lines):,} rows and {column_count:,} columns"
        raise create_file_error(path, cause, f"The limit is {MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells.")
    frame = pd.read_csv(
        io.BytesIO(body.encode()),
        sep=delimiter,
        decimal="," if delimiter != "," and "." not in body else ".",
        names=range(column_count),
        skipinitialspace=True,
        skip_blank_lines=False,
        na_values=MISSING_CELLS,
        keep_default_na=False,
        low_memory=False,
    )
    if (numbers := frame.to_numpy()).dtype.kind in "iuf":
        return numbers.astype(np.float64, copy=False), {}
    text_columns = [index for index, dtype in enumerate(frame.dtypes) if dtype.kind not in "iuf"]
    texts = {index: ["" if pd.isna(cell) else str(cell).strip() for cell in frame[index]] for index in text_columns}
    numbers = numbers.astype(object)
    numbers[:, text_columns] = np.nan
    return numbers.astype(np.float64), texts


def count_numeric_cells(line: str) -> int:
    """Returns the number of numeric cells among the first cells of `line`."""
    return _count_cell_types(line, _detect_delimiter([line]))[0]


def _has_cells(line: str) -> bool:
    """Returns whether `line` is neither empty nor a comment."""
    return bool(line.strip(',;|\t" ')) and not _COMMENT.match(line)


def _split_cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _detect_delimiter(lines: list[str]) -> str:
    """Returns the delimiter of `lines`, which is a semicolon for a single column."""
    data_lines = lines[len(lines) // 2 :]
    if lines and all(
        map(_COMMA_NUMBER.fullmatch, data_lines)
    ):  # one column with decimal commas, or two columns of integers
        has_single_title = not re.search(r"[,\d]", lines[0]) and not any(re.search(",[ a-zA-Z]", x) for x in lines)
        if has_single_title or any(re.search(r",0\d|^-0,", line) for line in lines):
            return ";"
    return next((char for char in "\t;|, " if 2 * sum(char in line for line in data_lines) > len(data_lines)), ";")


def _count_cell_types(line: str, delimiter: str) -> tuple[int, int]:
    """Returns the counts of numbers and of texts among the first and the last cells of `line`."""
    cells = _split_cells(line, delimiter)
    del cells[_SAMPLE_CELL_COUNT:-_SAMPLE_CELL_COUNT]
    are_numbers = [_NUMBER.fullmatch(cell) is not None for cell in cells if not _MISSING.fullmatch(cell)]
    return sum(are_numbers), len(are_numbers) - sum(are_numbers)


def _find_first_data_line(lines: list[str], delimiter: str) -> int | None:
    """Returns the index of the first line that has more numbers than texts in excess of those of the last line."""
    _, usual_text_count = _count_cell_types(lines[-1], delimiter)
    for index, line in enumerate(lines):
        number_count, text_count = _count_cell_types(line, delimiter)
        if number_count > max(text_count - usual_text_count, 0) or not text_count:
            return index + _is_numeric_header(lines[index : index + 2], delimiter, text_count > usual_text_count)
    return None


def _is_numeric_header(lines: list[str], delimiter: str, has_extra_text: bool) -> bool:
    """Returns whether the first of two `lines` has the titles 0, 1, 2 of pandas, or a name and wavelengths."""
    if len(lines) < 2:
        return False
    cells = _split_cells(lines[0], delimiter)
    if {"label", "class"} & {cells[0].lower(), cells[-1].lower()}:
        return True
    if has_extra_text and all(map(_PLAIN_NUMBER.fullmatch, cells[1:-1])) and len(cells) > 4:
        steps = np.diff(np.array(cells[1:-1], float))
        return bool((steps > 0).all() or (steps < 0).all())
    numbers = cells[not cells[0].isdecimal() : len(cells) - (not cells[-1].isdecimal())]
    is_range = bool(numbers) and all(number == str(index) for index, number in enumerate(numbers))
    return is_range and (len(numbers) > 3 or not cells[0] or (len(numbers) > 1 and "." in lines[1]))


def _find_titles(leading_lines: list[str], data_line: str, delimiter: str, is_comment: bool) -> list[str]:
    """Returns the last of `leading_lines`, or the one before it if the last has units, or [] for a caption."""
    upper, lower = (_split_cells(line, delimiter) for line in ["", *leading_lines][-2:])
    cell_count, title_count = sum(map(bool, _split_cells(data_line, delimiter))), sum(map(bool, lower))
    if len(upper) == len(lower) and sum(map(bool, upper)) >= max(title_count, 2):
        return upper
    if is_comment and (len(lower) != cell_count or delimiter not in leading_lines[-1] or delimiter == " "):
        return []
    return lower if title_count > 1 or cell_count <= len(lower) <= 2 else []
