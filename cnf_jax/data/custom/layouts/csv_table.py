"""The layout in which a table assigns labels or numeric values to each file."""

from cnf_jax.data.custom.config import CustomDataConfig
from cnf_jax.data.custom.flag_columns import LIST_COLUMNS, find_flag_columns
from cnf_jax.data.custom.label_lists import are_label_lists
from cnf_jax.data.custom.label_validation import MULTILABEL, MULTILABEL_ADVICE, are_continuous, find_ignored_labels
from cnf_jax.data.custom.layouts.base import LABEL_TASKS, DataSource, Layout, Match
from cnf_jax.data.custom.manifest import Entry, Manifest
from cnf_jax.data.custom.names import format_name_list, get_class_key, normalize_name
from cnf_jax.data.custom.number_parsing import parse_number
from cnf_jax.data.custom.table_columns import (
    LABEL_COLUMNS,
    find_missing_values,
    list_columns,
    list_target_candidates,
    list_unreserved_columns,
)
from cnf_jax.data.custom.tables import FileLookup, TableRow, has_file_column, read_table
from cnf_jax.errors import UserError, create_unknown_name_error

_SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".parquet")
_MAX_TEXT_FILES = 20


def _match_source(source: DataSource) -> Match | None:
    if not source.media_files:
        return None
    config, rows = source.config, source.table_rows
    is_requested = (
        config.label_column is not None or config.labels not in (None, "folders") or config.task == MULTILABEL
    )
    if config.labels is None and not rows:
        _require_no_unread_table(source)
    if is_requested and not rows:
        raise UserError(f"No table in {source.file_index.root} names its files. Expected a column of file names.")
    if config.labels == "folders" or not rows:
        return None
    table_names = list(dict.fromkeys(row.table.name for row in rows))
    match = Match(format_name_list(table_names), f"data.labels={table_names[0]}, or data.label_column")
    directory_labels = set(source.directory_labels.values())
    if config.task == "regression":
        directory_labels = set(filter(parse_number, directory_labels))
    if is_requested or len(set(map(get_class_key, directory_labels))) < 2:
        return match
    if _contradicts_directories(source, rows):
        return Match(f"{match.evidence}, whose labels differ from the directories", match.selector, is_conclusive=False)
    return None


def _require_no_unread_table(source: DataSource) -> None:
    """Raises `UserError` if a file that yielded no rows may contain other labels than the directories."""
    file_index, files = source.file_index, source.partition_for_labels.images
    advice = "or set data.labels=folders if the directories are the classes."
    if spreadsheets := [name for name in file_index.find_by_suffix(*_SPREADSHEET_SUFFIXES) if "~$" not in name]:
        raise UserError(f"Cannot read the table {file_index.get_path(spreadsheets[0])}. Save it as CSV, {advice}")
    for name in source.table_names:
        if has_file_column(path := file_index.root / name):
            raise UserError(f"None of the files that {path} names exists. Correct the names, {advice}")
    names = file_index.find_by_suffix(".txt")  # Excel saves "Unicode Text" and "Tab delimited" with this suffix
    if not 0 < len(names) <= _MAX_TEXT_FILES:
        return
    lookup = FileLookup(files)
    for name in names:
        try:
            rows = read_table(file_index.root, name, lookup, None)
        except UserError:  # most text files are not tables
            continue
        if 2 * len(rows) >= len(files) and _contradicts_directories(source, rows):
            path = file_index.root / name
            raise UserError(f"{path} is a table of labels. Set data.labels={name} to use it, {advice}")


def _contradicts_directories(source: DataSource, rows: list[TableRow]) -> bool:
    """Returns whether `rows` have candidate target columns, none of which is equivalent to the directory labels."""
    directory_keys = {name: get_class_key(label) for name, label in source.directory_labels.items()}
    columns = list_target_candidates(rows, source.config)
    for column in columns:
        pairs = {
            (directory_keys.get(row.files[0].name), get_class_key(row.cells[column]))
            for row in rows
            if len(row.files) == 1 and row.cells.get(column)
        }
        is_bijection = pairs and len(pairs) == len(dict(pairs)) == len({cell for _, cell in pairs})
        if is_bijection and (source.config.task != "regression" or all(key == cell for key, cell in pairs)):
            return False
    return bool(columns)


def _build_manifest(source: DataSource) -> Manifest:
    config, rows, (files, masks) = source.config, source.table_rows, source.partition_for_labels
    flag_columns = find_flag_columns(rows, config, source.model_output_names)
    one_hot_columns = [] if flag_columns else _find_one_hot_columns(rows, config)
    columns = flag_columns or ([""] if one_hot_columns else _select_target_columns(source))
    is_multilabel = bool(flag_columns) or _has_label_lists(rows, columns, config)
    titles = {column: title for table in [row.table for row in rows] for column, title in table.titles.items()}
    delimiters = {row.table.delimiter for row in rows}
    column_list = format_name_list(titles.get(column, column) for column in one_hot_columns or columns)
    manifest = Manifest(
        [],
        task_name=MULTILABEL if is_multilabel else "regression" if len(columns) > 1 else None,
        class_names=tuple(titles.get(column, column) for column in flag_columns),
        notes=[f"The targets are in the table column(s) {column_list}."],
        value_names=tuple(titles[column] for column in columns) if all(map(titles.get, columns)) else (),
        label_column=columns[0],
        delimiter=delimiters.pop() if len(delimiters) == 1 else None,
    )
    missing_values = [find_missing_values(rows, column) for column in columns]
    if len(columns) == 1 and "nan" not in missing_values[0] and not is_multilabel:
        _require_no_nan_label(rows, columns[0], config)
    entries: dict[tuple[str, str], Entry] = {}  # by file name and table name
    for row in rows:
        one_hot_label = "".join(column for column in one_hot_columns if _get_flag(row, column) == "1")
        cells = tuple(one_hot_label or row.cells.get(column, "") for column in columns)
        if is_multilabel:
            cells = _read_multilabel_cells(row, columns, [] if flag_columns else missing_values)
        if not cells or (not is_multilabel and any(map(set.__contains__, missing_values, cells))):
            continue
        if len(row.files) != 1:
            candidates = format_name_list(file.name for file in row.files)
            cause = f"could be {candidates}" if candidates else "does not exist"
            manifest.errors.append(f"{row.location} names {row.file_cell!r}, which {cause}.")
            continue
        (file,) = row.files
        path = source.file_index.get_path(file.name)
        entry = Entry(file.name, path, cells[0], values=cells, split=file.split, location=row.location)
        first_entry = entries.setdefault((file.name, row.table.name), entry)
        if config.task == MULTILABEL and not flag_columns:  # a table may have a row per file and label
            merged_cells = tuple(sorted({*first_entry.values, *cells}))
            entries[file.name, row.table.name] = first_entry._replace(values=merged_cells)
        else:
            _require_equal_targets(entry, first_entry, is_multilabel)
    entry_by_name: dict[str, Entry] = {}
    for entry in entries.values():
        _require_equal_targets(entry, entry_by_name.setdefault(entry.name, entry), is_multilabel)
    manifest.entries = [entry_by_name[name] for name in sorted(entry_by_name)]
    unlabeled_names = [file.name for file in files if file.name not in entry_by_name]
    manifest.note_skipped(unlabeled_names, "file(s) without a target in the table")
    manifest.note_skipped([mask.name for mask in masks], "mask(s)")
    return source.complete_manifest(manifest)


def _has_label_lists(rows: list[TableRow], columns: list[str], config: CustomDataConfig) -> bool:
    if config.task is not None or len(columns) > 1:
        return config.task == MULTILABEL
    cells = [row.cells.get(columns[0], "") for row in rows]
    skipped_cells = find_missing_values(rows, columns[0]) | find_ignored_labels(set(cells), config.ignore_label)
    labels = [cell for cell in cells if cell not in skipped_cells]
    return not are_continuous(labels, columns[0]) and are_label_lists(labels)


def _read_multilabel_cells(row: TableRow, columns: list[str], missing_values: list[set[str]]) -> tuple[str, ...]:
    """Returns the cells of `row`, or () if it has no target. `missing_values` is empty for columns of flags."""
    if row.cells.keys().isdisjoint(columns):
        return ()
    cells = tuple(row.cells.get(column, "N/A") for column in columns)
    if not missing_values:
        return cells
    pairs = zip(cells, missing_values, strict=True)
    return tuple(cell for cell, missing in pairs if not cell or not (cell in missing or cell == "nan"))


def _require_no_nan_label(rows: list[TableRow], column: str, config: CustomDataConfig) -> None:
    if config.task is None and config.ignore_label is None and any(row.cells.get(column) == "nan" for row in rows):
        raise UserError(
            "The label nan could be a class or a missing value. Set data.ignore_label=nan to skip those rows, "
            "or data.task=classification to keep them."
        )


def _require_equal_targets(entry: Entry, first_entry: Entry, is_multilabel: bool) -> None:
    if list(map(get_class_key, entry.values)) != list(map(get_class_key, first_entry.values)):
        advice = "" if is_multilabel else f" {MULTILABEL_ADVICE}"
        raise UserError(
            f"{entry.location} labels {entry.name} as {', '.join(entry.values)!r}, and l{first_entry.location[1:]} as "
            f"{', '.join(first_entry.values)!r}. List each file once, or set data.labels to the one table to use."
            f"{advice}"
        )


def _get_flag(row: TableRow, column: str) -> str:
    return get_class_key(row.cells.get(column) or "0")


def _find_one_hot_columns(rows: list[TableRow], config: CustomDataConfig) -> list[str]:
    """Returns the columns of a one-hot encoding, or []. Raises `UserError` for a multi-hot encoding."""
    if config.task in ("regression", MULTILABEL):
        return []
    columns = list_unreserved_columns(rows, config)
    if config.label_column is not None:
        selected_columns = config.parse_label_columns(list_columns(rows))
        columns = list(map(normalize_name, selected_columns)) if len(selected_columns) > 1 else []
    if len(columns) < 2 or not set(list_columns(rows)).difference(LABEL_COLUMNS).issuperset(columns):
        return []
    if not all(_get_flag(row, column) in ("0", "1") for row in rows for column in columns):
        return []
    active_columns = [[column for column in columns if _get_flag(row, column) == "1"] for row in rows]
    for row, labels in zip(rows, active_columns, strict=True):
        if len(labels) > 1:
            raise UserError(
                f"{row.location} has several labels: {format_name_list(labels)}. {MULTILABEL_ADVICE} "
                f"Otherwise set data.label_column to one of the columns {format_name_list(columns, 20)}."
            )
    return columns if all(active_columns) else []


def _select_target_columns(source: DataSource) -> list[str]:
    config, rows = source.config, source.table_rows
    all_columns = list_columns(rows)
    model_names = source.model_output_names if config.task == "regression" else ()
    names = config.parse_label_columns(all_columns)
    if not names and (len(model_names) > 1 or set(map(normalize_name, model_names)) & set(all_columns)):
        names = model_names
    for name in names:
        if normalize_name(name) not in all_columns:
            kind = "data.label_column" if config.label_column is not None else "column for the model's value"
            raise create_unknown_name_error(kind, name, all_columns)
    if names:
        return list(map(normalize_name, names))
    candidates = list_unreserved_columns(rows, config)
    if config.task == "regression":
        candidates = list_target_candidates(rows, config) or candidates
    conventional_names = LIST_COLUMNS if config.task == MULTILABEL else LABEL_COLUMNS
    if conventional_columns := [column for column in conventional_names if column in candidates]:
        return conventional_columns[:1]
    if not candidates or ("label" in rows[0].cells and config.task != "regression"):
        raise UserError("The table names the files, but has no labels. Put them in a column named 'label'.")
    if len(candidates) > 1:
        advice = "" if config.task else " If they are flags of classes, set data.task=multilabel."
        raise UserError(
            f"The targets could be in any of the columns {format_name_list(candidates, 20)}. Set data.label_column "
            "to one of them, or to several numeric ones, separated by commas. If these are units, remove their row."
            f"{advice}"
        )
    return candidates


LAYOUT = Layout("a CSV table of file names and targets", (*LABEL_TASKS, MULTILABEL), _match_source, _build_manifest)
