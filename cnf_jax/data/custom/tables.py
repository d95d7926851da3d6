"""Parses CSV files in which one column names the input files."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from cnf_jax.data.custom.names import get_class_key, normalize_name, parse_split_name, remove_suffix
from cnf_jax.data.custom.relative_path import RelativePath
from cnf_jax.data.file import File, read_bytes, wrap_decode_errors
from cnf_jax.data.formats.registry import SUFFIXES
from cnf_jax.data.formats.text import read_text
from cnf_jax.errors import UserError, create_unknown_name_error

TABLE_SUFFIXES = (".csv", ".tsv")
_FILE_SUFFIXES = (*SUFFIXES, *TABLE_SUFFIXES)  # a label table may name recordings that are tables
_SAMPLE_ROW_COUNT = 1000
_UNIT_PLACEHOLDER = re.compile(r"\W*|#?units?:?|n/?a|none|text|str(ing)?|[(\[].*[)\]]")  # in the file column

_ColumnScores = dict[int, tuple[bool, int]]  # by column index: whether cells have file suffixes, and the file count


class Table(NamedTuple):
    name: str
    delimiter: str
    titles: dict[str, str]  # maps normalized column names to their original spelling; empty without a header
    split: str | None  # the split in the table's path, as in `train.csv`


class TableRow(NamedTuple):
    table: Table
    location: str
    file_cell: str
    files: list[RelativePath]  # the files that `file_cell` may refer to
    cells: dict[str, str]  # the other cells, by normalized column name


class FileLookup:
    """Finds files by trailing path components, with or without the file suffix, or by a longer path."""

    def __init__(self, files: Sequence[RelativePath]) -> None:
        self._files_by_path = {normalize_name(file.name): [file] for file in files}
        self._files_by_tail: dict[str, list[RelativePath]] = defaultdict(list)
        for file in files:
            for tail in _list_path_tails(normalize_name(file.name)):
                self._files_by_tail[tail].append(file)
                self._files_by_tail[get_class_key(remove_suffix(tail))].append(file)  # spreadsheets drop leading zeros

    def find_files(self, cell: str) -> list[RelativePath]:
        path = normalize_name(cell).replace("\\", "/").removeprefix("./")
        files = self._files_by_tail.get(path) or self._files_by_tail.get(get_class_key(path))
        return files or next(filter(None, map(self._files_by_path.get, _list_path_tails(path))), [])


def _list_path_tails(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _read_table_text(path: Path) -> str:
    content = read_bytes(path)
    return read_text(File(path, content)) if content.strip() else ""


def has_file_column(path: Path) -> bool:
    """Returns whether most lines of the table at `path` have a file name and at least one other cell."""
    lines = _read_table_text(path).lower().splitlines()[:_SAMPLE_ROW_COUNT]
    rows = (re.split(r"\s*[,;\t|]\s*", line) for line in lines)
    count = sum(len(cells) > 1 and any(cell.strip('" ').endswith(SUFFIXES) for cell in cells) for cells in rows)
    return 2 * count > len(lines)


def read_table(root: Path, name: str, lookup: FileLookup, file_column: str | None) -> list[TableRow]:
    """Returns the rows of the table `root / name`, or no rows if it names none of the files in `lookup`.

    The delimiter is the one with which a single column names the most files.
    """
    path = root / name
    text = _read_table_text(path)

    def parse_lines(delimiter: str, limit: int | None) -> list[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        lines = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
        return list(islice((line for line in lines if any(line[1]) and not line[1][0].startswith("# ")), limit))

    with wrap_decode_errors(path, "a CSV file"):
        scores_by_delimiter = {
            delimiter: _score_columns([cells for _, cells in parse_lines(delimiter, _SAMPLE_ROW_COUNT)], lookup)
            for delimiter in ",;\t|"
        }
        delimiter, scores = max(scores_by_delimiter.items(), key=lambda item: max(item[1].values(), default=(False, 0)))
        if not scores:
            return []
        lines = parse_lines(delimiter, None)
    best_index = max(scores, key=scores.__getitem__)
    start = _find_first_data_line([cells for _, cells in lines], best_index, lookup)
    titles = _find_header([cells for _, cells in lines[:start]], best_index, column_count=len(lines[start][1]))
    header = list(map(normalize_name, titles)) or [str(index + 1) for index in range(len(lines[start][1]))]
    file_column_index = _select_file_column(path, header, scores, file_column)
    if duplicates := [column for column in header if column and header.count(column) > 1]:
        raise UserError(f"{path} has two columns named {duplicates[0]!r}. Rename one, or remove the row of units.")
    split = next(filter(None, map(parse_split_name, reversed(name.split("/")))), None)
    table = Table(name, delimiter, dict(zip(header, titles, strict=False)), split)
    rows = []
    for line_number, cells in lines[start:]:
        location = f"Line {line_number} of {path}"
        if any(cells[len(header) :]):
            raise UserError(f"{location} has more cells than the header. Quote the cells that contain {delimiter!r}.")
        cells += [""] * (len(header) - len(cells))
        file_cell = cells[file_column_index]
        if file_cell and list(map(normalize_name, cells)) != header:  # concatenated tables repeat their header
            other_cells = {key: cells[index] for index, key in enumerate(header) if key and index != file_column_index}
            files = _select_nearest_files(lookup.find_files(file_cell), table)
            rows.append(TableRow(table, location, file_cell, files, other_cells))
    return rows


def _score_columns(sample: list[list[str]], lookup: FileLookup) -> _ColumnScores:
    """Scores the columns that name files. A column without file suffixes must name a file in half of `sample`."""
    file_cells: dict[int, set[str]] = defaultdict(set)
    for cells in sample:
        for index, cell in enumerate(cells):
            if cell and lookup.find_files(cell):
                file_cells[index].add(cell.lower())
    scores = {
        index: (any(cell.endswith(_FILE_SUFFIXES) for cell in cells), len(cells)) for index, cells in file_cells.items()
    }
    return {index: score for index, score in scores.items() if score[0] or 2 * score[1] >= len(sample)}


def _find_first_data_line(lines: list[list[str]], column: int, lookup: FileLookup) -> int:
    """Returns the index of the first line after any captions and the header. The file on that line may be missing."""
    cells = [line[column] if column < len(line) and any(line[:column] + line[column + 1 :]) else "" for line in lines]
    cells = cells if any(cell and lookup.find_files(cell) for cell in cells) else ["".join(line) for line in lines]
    start = next(index for index, cell in enumerate(cells) if cell and lookup.find_files(cell))

    def resembles_file_name(cell: str) -> bool:
        has_suffix = cell.lower().endswith(_FILE_SUFFIXES)
        return has_suffix if cells[start].lower().endswith(_FILE_SUFFIXES) else any(map(str.isdigit, cell))

    def names_existing_file(line: list[str]) -> bool:  # `cells` omits a line whose other cells are empty
        return any(map(lookup.find_files, filter(None, line[column : column + 1])))

    while start and (resembles_file_name(cells[start - 1]) or names_existing_file(lines[start - 1])):
        start -= 1
    return start


def _find_header(leading_lines: list[list[str]], file_column: int, column_count: int) -> list[str]:
    """Returns the last of `leading_lines`, or the one before it if the last has units, or [] if neither is a header."""
    previous_line, last_line = [[], [], *leading_lines][-2:]
    upper, lower = list(map(normalize_name, previous_line)), list(map(normalize_name, last_line))
    columns = list(zip_longest(upper, lower, fillvalue=""))
    title, unit = columns[file_column] if file_column < len(columns) else ("", "")
    has_units = title and _UNIT_PLACEHOLDER.fullmatch(unit) and all(above for above, below in columns if below)
    is_last_header = "label" in lower and "label" not in upper  # pandas also leaves the first title empty
    header = previous_line if has_units and not is_last_header and sum(map(bool, upper)) > 1 else last_line
    return header if sum(map(bool, header)) >= min(column_count, 2) else []


def _select_file_column(path: Path, header: list[str], scores: _ColumnScores, file_column: str | None) -> int:
    if file_column is not None:
        if normalize_name(file_column) not in header:
            raise create_unknown_name_error(f"column of {path}", file_column, header)
        return header.index(normalize_name(file_column))
    # pandas writes its row index in a column without a title.
    scores = {index: score for index, score in scores.items() if index < len(header) and header[index]} or scores
    has_suffix, max_count = max(scores.values())
    candidates = [index for index, score in scores.items() if score[0] == has_suffix and score[1] >= 0.9 * max_count]
    if len(candidates) > 1 and not has_suffix:
        titles = " or ".join(repr(header[index]) for index in candidates)
        raise UserError(f"The file column of {path} could be {titles}. Set data.file_column.")
    return max(candidates, key=scores.__getitem__)


def _select_nearest_files(files: list[RelativePath], table: Table) -> list[RelativePath]:
    """Narrows files of the same name to those below the directory of `table`, and then to those in its split."""
    if len(files) > 1:
        files = [file for file in files if file.name.startswith(table.name[: table.name.rfind("/") + 1])] or files
        files = [file for file in files if file.split == table.split] or files
    return files
