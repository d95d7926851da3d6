"""The list of examples that a layout produces before any input is read."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from cnf_jax.data.custom.annotations.records import AnnotatedImage
from cnf_jax.data.custom.names import format_name_list
from cnf_jax.data.formats.registry import ExampleSource
from cnf_jax.errors import UserError

MAX_REPORTED_ERRORS = 200


class Entry(NamedTuple):
    """One example. Its target is in `label`, `mask`, `values` or `annotation`."""

    name: str
    input: ExampleSource
    label: str = ""  # a class name, or the text of one number
    mask: ExampleSource | None = None
    values: tuple[Any, ...] = ()  # regression or multi-label targets, as numbers or as the texts of table cells
    split: str | None = None  # the split that the source assigns, if any
    group: str | None = None
    location: str = ""  # where the target is stored, for error messages
    annotation: AnnotatedImage | None = None  # the boxes


@dataclass(frozen=True, eq=False, slots=True)
class ArrayRow:
    """An `ExampleSource` that reads row `index` of `store`, or one `feature` of that row."""

    store: Any
    index: int
    name: str
    feature: str | None = None
    sample_rate: int | None = None

    def __call__(self) -> np.ndarray:
        row = self.store[self.index]
        return np.asarray(row if self.feature is None else row[self.feature])

    def __str__(self) -> str:
        return self.name


@dataclass
class Manifest:
    """The entries of a data source, with its notes and per-file errors. The loading steps update it in place."""

    entries: list[Entry]
    task_name: str | None = None  # None if the labels may be class names or numbers
    notes: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    class_names: tuple[str, ...] = ()  # set if the source declares its classes
    mask_legend: dict[int, str] = field(default_factory=dict)  # the declared class name of each mask key
    value_names: tuple[str, ...] = ()  # set if the source names its target columns
    label_column: str | None = None  # None for labels from directory names; empty for an unnamed column
    delimiter: str | None = None  # the delimiter of the tables, which is evidence for their decimal separator
    is_array_backed: bool = False  # whether the entries are rows with a defined order, rather than files

    def note_skipped(self, names: Sequence[object], description: str) -> None:
        if names:
            self.notes.append(f"Skipped {len(names):,} {description}: {format_name_list(names)}.")

    def raise_collected_errors(self, skip_bad_files: bool, has_examples: bool) -> None:
        """Raises one `UserError` that lists all `errors`. With `skip_bad_files`, adds them to `notes` instead."""
        errors = list(dict.fromkeys(self.errors))
        if errors and not (skip_bad_files and has_examples):
            count = "1 problem" if len(errors) == 1 else f"{len(errors):,} problems"
            lines = errors[:MAX_REPORTED_ERRORS]
            if len(errors) > len(lines):
                lines.append(f"And {len(errors) - len(lines):,} more.")
            advice = ", or set data.skip_bad_files to skip the affected examples" if has_examples else ""
            raise UserError("\n  ".join([f"The data has {count}. Fix the following{advice}.", *lines]))
        self.notes += [f"Skipped: {error}" for error in errors]
