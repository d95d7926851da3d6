"""Reads one or several numbers per example as float32 targets."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from cnf_jax.data.custom.header_scan import ScannedExample
from cnf_jax.data.custom.manifest import Entry
from cnf_jax.data.custom.names import format_name_list, get_class_key, normalize_name
from cnf_jax.data.custom.number_parsing import MISSING_NUMBERS, ParsedNumber, infer_decimal_separator, parse_number
from cnf_jax.data.custom.splitting import Splits, compute_splits
from cnf_jax.data.custom.target_readers.base import TargetReader
from cnf_jax.data.dataset import Examples, create_value_names
from cnf_jax.errors import UserError

_MAX_STRATUM_COUNT = 10
_GROUPS_PER_STRATUM = 20  # the default fractions split 20 groups exactly
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


class RegressionReader(TargetReader):
    names_field = "value_names"

    def read_targets(self) -> None:
        manifest = self.manifest
        if not manifest.entries:
            return
        columns = list(zip(*(entry.values or (entry.label,) for entry in manifest.entries), strict=True))
        if self.is_training:
            self.output_names = manifest.value_names or create_value_names(len(columns))
        else:
            columns = [columns[index] for index in self._match_model_columns(manifest.value_names, len(columns))]
        skipped_names: dict[str, list[str]] = defaultdict(list)
        named_columns = zip(self.output_names, columns, strict=True)
        rows = zip(*[self._parse_column(name, cells, skipped_names) for name, cells in named_columns], strict=True)
        for description, names in skipped_names.items():
            manifest.note_skipped(list(dict.fromkeys(names)), description)
        entries = (entry._replace(label="", values=row) for entry, row in zip(manifest.entries, rows, strict=True))
        manifest.entries = [entry for entry in entries if None not in entry.values]

    def _match_model_columns(self, value_names: Sequence[str], column_count: int) -> Sequence[int]:
        """Returns the column index of each of the model's values: by name, or by position if one side has no names."""
        keys, model_keys = (list(map(normalize_name, names)) for names in (value_names, self.output_names))
        if set(keys).issuperset(model_keys):
            return list(map(keys.index, model_keys))
        is_unnamed = not keys or self.output_names == create_value_names(column_count)
        if column_count == len(model_keys) and (is_unnamed or (column_count == 1 and self.config.label_column)):
            return range(column_count)
        raise UserError(
            f"The model predicts {format_name_list(self.output_names, 20)}, but the data has "
            f"{format_name_list(value_names, 20) or f'{column_count} unnamed value(s)'}. "
            "Rename the columns, or select them with data.label_column."
        )

    def _parse_column(self, name: str, cells: Sequence[Any], skipped_names: dict[str, list[str]]) -> list[float | None]:
        """Returns the value of each cell, or None after adding its entry to `skipped_names` or `manifest.errors`."""
        manifest, ignore_label = self.manifest, self.config.ignore_label
        ignored_key = None if ignore_label is None else get_class_key(str(ignore_label))
        ignored_number = parse_number(ignored_key) if ignored_key else None
        ignored_value = ignored_number.get_value(".") if ignored_number else None
        numbers = [parse_number(cell) if isinstance(cell, str) else None for cell in cells]
        are_ignored = [ignored_key is not None and get_class_key(str(cell)) == ignored_key for cell in cells]
        evidence = [number for number, ignored in zip(numbers, are_ignored, strict=True) if number and not ignored]
        separator = infer_decimal_separator(evidence, manifest.delimiter)
        values: list[float | None] = []
        first_cell_by_unit: dict[str, str] = {}
        for entry, cell, number, is_ignored in zip(manifest.entries, cells, numbers, are_ignored, strict=True):
            value = number.get_value(separator) if number else None if isinstance(cell, str) else float(cell)
            values.append(None)
            if is_ignored or _are_equal_in_float32(value, ignored_value):
                skipped_names["example(s) with data.ignore_label"].append(entry.name)
            elif normalize_name(str(cell)) in MISSING_NUMBERS:
                skipped_names["example(s) with a missing target"].append(entry.name)
            elif number and value is None:
                raise _create_ambiguity_error(entry, name, cell, number)
            elif value is None or abs(value) > _MAX_FLOAT32:
                manifest.errors.append(f"{entry.location} has {name}={cell!r}; expected a finite float32 number.")
            else:
                values[-1] = value
                if number and (number.unit or value):  # zero needs no unit
                    first_cell_by_unit.setdefault(_get_unit_key(number.unit), f"{entry.location} has {cell!r}")
        if len(first_cell_by_unit) > 1:
            first_cell, second_cell, *_ = first_cell_by_unit.values()
            raise UserError(f"The units of {name} differ. {first_cell}. {second_cell}. Convert all values to one unit.")
        if unit := next((number.unit for number in numbers if number and number.unit), None):
            manifest.notes.append(f"The values of {name} are in {unit}, and are not rescaled.")
        return values

    def split_examples(self, examples: list[ScannedExample]) -> Splits:
        self._require_varying_values(examples, "example")
        splits = compute_splits(examples, _compute_bins(examples), self.config, self.manifest.notes, merge_strata=True)
        training_digests = {example.digest for example in splits["train"]}
        if copy_names := [example.entry.name for example in splits["test"] if example.digest in training_digests]:
            raise UserError(
                f"Every test input is a copy of a training input: {format_name_list(copy_names)}. Add distinct inputs."
            )
        self._require_varying_values(splits["train"], "training example")
        return splits

    def _require_varying_values(self, examples: Sequence[ScannedExample], description: str) -> None:
        for name, column in zip(self.output_names, _stack_values(examples).T, strict=True):
            if column.min() == column.max():
                raise UserError(
                    f"Every {description} has {name}={column[0]:g}. Regression requires at least two different "
                    "values: add examples, or set data.label_column to another column."
                )

    def build_columns(self, examples: Sequence[ScannedExample]) -> Examples:
        values = _stack_values(examples)
        return {"label": values[:, 0] if len(self.output_names) == 1 else values}


def _compute_bins(examples: Sequence[ScannedExample]) -> list[int]:
    """Returns quantile bins of the first value. A group has the bin of its mean, so it is in a single stratum."""
    values_by_group: dict[Hashable, list[float]] = defaultdict(list)
    for example in examples:
        values_by_group[example.group].append(example.entry.values[0])
    means = {group: math.fsum(values) / len(values) for group, values in values_by_group.items()}
    bin_count = min(max(round(len(means) / _GROUPS_PER_STRATUM), 1), _MAX_STRATUM_COUNT)
    edges = np.quantile(list(means.values()), np.arange(1, bin_count) / bin_count)
    return np.searchsorted(edges, [means[example.group] for example in examples]).tolist()


def _stack_values(examples: Sequence[ScannedExample]) -> np.ndarray:
    return np.array([example.entry.values for example in examples], np.float32)


def _are_equal_in_float32(value: float | None, other_value: float | None) -> bool:
    return value is not None and other_value is not None and math.isclose(value, other_value, rel_tol=2**-24)


def _get_unit_key(unit: str) -> str:
    """Returns a key that is equal for `year` and `Years`, but not for `m` and `ms`, or `mW` and `MW`."""
    return unit.lower().removesuffix("s") if len(unit) > 2 and unit[1:].islower() else unit


def _create_ambiguity_error(entry: Entry, name: str, cell: str, number: ParsedNumber) -> UserError:
    fraction, integer = sorted(number.values.values(), key=abs)
    return UserError(
        f"{entry.location} has {name}={cell!r}, which could be {fraction:g} or {integer:g}. Remove any thousands "
        f"separators, and use one decimal separator throughout: write {integer:g}, or {fraction:.4f}."
    )
