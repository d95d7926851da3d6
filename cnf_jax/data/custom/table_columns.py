"""Classifies the columns of tables, and applies the split and group columns to a manifest."""

from collections import defaultdict

from cnf_jax.data.custom.config import CustomDataConfig
from cnf_jax.data.custom.label_validation import is_number
from cnf_jax.data.custom.manifest import Manifest
from cnf_jax.data.custom.names import get_class_key, normalize_name, parse_split_name
from cnf_jax.data.custom.number_parsing import MISSING_NUMBERS, parse_number
from cnf_jax.data.custom.tables import TableRow

LABEL_COLUMNS = ("label", "labels", "class", "class_name", "category", "target", "diagnosis", "species")
SPLIT_COLUMNS = ("split", "set", "subset", "partition")
_MISSING_VALUES = ("", "N/A", "n/a", "#N/A", "#n/a", "<NA>", "NaN")


def list_columns(rows: list[TableRow]) -> list[str]:
    """Returns the columns that have at least one non-empty cell, except the file column."""
    return list(dict.fromkeys(column for row in rows for column, cell in row.cells.items() if cell))


def list_unreserved_columns(rows: list[TableRow], config: CustomDataConfig) -> list[str]:
    """Returns the columns that hold no file names, splits, ids or groups."""
    reserved_columns = (*SPLIT_COLUMNS, "id", "index", normalize_name(config.groups or ""))
    return [column for column in list_columns(rows) if column not in reserved_columns]


def list_target_candidates(rows: list[TableRow], config: CustomDataConfig) -> list[str]:
    """Returns the unreserved columns that may hold targets: numbers for regression, and otherwise classes."""
    is_candidate = _is_numeric_column if config.task == "regression" else _is_class_column
    return [column for column in list_unreserved_columns(rows, config) if is_candidate(rows, column)]


def _is_class_column(rows: list[TableRow], column: str) -> bool:
    """Rejects columns that are unique per file, such as URLs, or constant, such as a license."""
    keys = [get_class_key(cell) for row in rows if (cell := row.cells.get(column))]
    return column in LABEL_COLUMNS or 1 < len(set(keys)) <= 0.6 * len(keys)


def _is_numeric_column(rows: list[TableRow], column: str) -> bool:
    cells = {row.cells.get(column, "") for row in rows}
    are_numbers = [parse_number(cell) is not None for cell in cells if normalize_name(cell) not in MISSING_NUMBERS]
    return 2 * sum(are_numbers) > len(are_numbers)


def find_missing_values(rows: list[TableRow], column: str) -> set[str]:
    """Returns the cells that denote a missing value in `column`.

    `NA`, `null` and `None` do so only among numbers. Among texts, they may be sodium or North America.
    """
    cells = {row.cells.get(column, "") for row in rows}.difference(_MISSING_VALUES)
    markers = {cell for cell in cells if normalize_name(cell) in ("na", "n/a", "nan", "null", "none")}
    is_numeric = cells != markers and all(is_number(cell) and cell[-1].isdigit() for cell in cells - markers)
    return {*_MISSING_VALUES, *(markers if is_numeric else ())}


def apply_split_and_group_columns(manifest: Manifest, rows: list[TableRow], config: CustomDataConfig) -> None:
    columns, group_column = list_columns(rows), normalize_name(config.groups or "")
    split_column = next(
        (name for name in SPLIT_COLUMNS if any(parse_split_name(row.cells.get(name, "")) for row in rows)), ""
    )
    rows_by_file: dict[str, list[TableRow]] = defaultdict(list)  # several tables may list one file
    for row in rows:
        if len(row.files) == 1:
            rows_by_file[row.files[0].name].append(row)
    missing_groups = find_missing_values(rows, group_column)
    entries = []
    for entry in manifest.entries:
        cells = {column: cell for row in rows_by_file[entry.name] for column, cell in row.cells.items() if cell}
        table_splits = {row.table.split for row in rows_by_file[entry.name]}
        path_split = entry.split or next((key for key in ("test", "validation", "train") if key in table_splits), None)
        split_cell, group_cell = cells.get(split_column), cells.get(group_column, "")
        split = parse_split_name(split_cell) if split_cell else path_split
        group = None if group_cell in missing_groups else get_class_key(group_cell)
        if split_cell and not split:
            manifest.errors.append(f"The split of {entry.name} is {split_cell!r}; expected train, val or test.")
        elif group is None and group_column in columns:
            manifest.errors.append(f"{entry.name} has no value in the column data.groups={config.groups}.")
        else:
            entries.append(entry._replace(split=split, group=group))
    manifest.entries = entries
