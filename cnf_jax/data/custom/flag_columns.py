"""Finds multi-hot columns, in which each cell is a flag that states whether an example has the column's class."""

from collections import Counter
from collections.abc import Sequence

from cnf_jax.data.custom.config import CustomDataConfig
from cnf_jax.data.custom.label_validation import MULTILABEL
from cnf_jax.data.custom.names import get_class_key, normalize_name
from cnf_jax.data.custom.table_columns import LABEL_COLUMNS, list_unreserved_columns
from cnf_jax.data.custom.tables import TableRow
from cnf_jax.errors import create_unknown_name_error

# The class keys of flags. -1 is absent or unknown, depending on the other flags.
PRESENT_FLAGS = frozenset(("1", "true", "yes", "y", "x", "✓", "✔"))
ABSENT_FLAGS = frozenset(("0", "false", "no", "n", "-", ""))
UNKNOWN_FLAGS = frozenset(("?", "na", "n/a", "#n/a", "<na>", "nan", "null"))
FLAGS = PRESENT_FLAGS | ABSENT_FLAGS | UNKNOWN_FLAGS | {"-1"}

LIST_COLUMNS = (*LABEL_COLUMNS, "tags", "classes", "categories")


def find_flag_columns(rows: list[TableRow], config: CustomDataConfig, model_class_names: Sequence[str]) -> list[str]:
    """Returns the multi-hot columns that are the targets, or []. Without `config.task`, they must be unambiguous."""
    if config.task not in (None, MULTILABEL):
        return []
    all_columns = list(dict.fromkeys(column for row in rows for column in row.cells))  # including the empty ones
    columns = list(map(normalize_name, config.parse_label_columns(all_columns)))
    candidates = list(filter(set(list_unreserved_columns(rows, config)).__contains__, all_columns))  # in header order
    if config.task is None:
        columns = columns or candidates
        is_selectable = len(columns) > 1 and set(all_columns).difference(LABEL_COLUMNS).issuperset(columns)
        return columns if is_selectable and _are_multi_hot(rows, columns, config) else []
    model_columns = list(map(normalize_name, model_class_names))
    if not columns and model_columns and set(all_columns).issuperset(model_columns):
        return model_columns
    for column in columns:
        if column not in all_columns:
            raise create_unknown_name_error("data.label_column", column, all_columns)
    if columns:
        return columns if len(columns) > 1 and any(_is_flag_column(rows, column) for column in columns) else []
    columns = [column for column in candidates if _is_flag_column(rows, column)]
    has_list_column = any(column in LIST_COLUMNS for column in candidates if column not in columns)
    return columns if len(columns) > 1 and not has_list_column else []


def _count_keys(rows: list[TableRow], columns: Sequence[str]) -> Counter[str]:
    return Counter(get_class_key(cell) for row in rows for column in columns if (cell := row.cells.get(column)))


def _is_flag_column(rows: list[TableRow], column: str) -> bool:
    """Allows a minority of other cells, so that the reader reports a typing error instead of omitting the column."""
    counts = _count_keys(rows, [column])
    for key in UNKNOWN_FLAGS:
        del counts[key]
    return 3 * sum(counts[key] for key in FLAGS) > 2 * counts.total()


def _are_multi_hot(rows: list[TableRow], columns: Sequence[str], config: CustomDataConfig) -> bool:
    """Returns whether all cells are flags, and a row has several classes."""
    keys = _count_keys(rows, columns).keys()
    are_regression_targets = config.label_column is not None and keys - {"0", "1"} and keys & PRESENT_FLAGS == {"1"}
    if are_regression_targets or not FLAGS.issuperset(keys):
        return False
    flag_rows = ((get_class_key(row.cells.get(column, "")) for column in columns) for row in rows)
    return any(sum(flag in PRESENT_FLAGS for flag in flags) > 1 for flags in flag_rows)
