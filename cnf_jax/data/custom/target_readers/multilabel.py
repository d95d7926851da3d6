"""Reads any number of classes per example, from multi-hot flags or from lists of labels.

A layout puts the cells of an example in `Entry.values`. They are flags if it sets `Manifest.class_names`, and otherwise
lists. The reader replaces them with pairs of a class name and its target, 1 or IGNORE, and omits the absent classes.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from cnf_jax.data.columns import IGNORE
from cnf_jax.data.custom.flag_columns import ABSENT_FLAGS, FLAGS, PRESENT_FLAGS, UNKNOWN_FLAGS
from cnf_jax.data.custom.header_scan import ScannedExample
from cnf_jax.data.custom.label_lists import infer_separators, split_label_list
from cnf_jax.data.custom.label_validation import describe_label_lists, find_ignored_labels
from cnf_jax.data.custom.manifest import Entry
from cnf_jax.data.custom.names import format_name_list, get_class_key
from cnf_jax.data.custom.splitting import Splits, compute_splits
from cnf_jax.data.custom.target_readers.base import TargetReader
from cnf_jax.data.custom.target_readers.classification import match_class_names, resolve_class_names, sort_class_names
from cnf_jax.data.dataset import Examples, create_numbered_names
from cnf_jax.errors import UserError

_MAX_TARGET_COUNT = 2**30  # examples times classes; a target takes one byte


class MultilabelReader(TargetReader):
    names_field = "class_names"

    def read_targets(self) -> None:
        manifest = self.manifest
        if self.config.task is None:
            manifest.notes.append("Some examples have several labels, so the task is multilabel.")
        if not manifest.class_names:
            self._split_lists()
        if manifest.class_names:  # `_split_lists` sets them if each list is a vector of flags
            self._parse_flags()
        labeled_splits = {entry.split for entry in manifest.entries if _list_present_classes(entry)}
        if labeled_splits and "test" not in labeled_splits:  # competitions leave the cells of the test files empty
            test_names = [entry.name for entry in manifest.entries if entry.split == "test"]
            manifest.note_skipped(test_names, "test example(s), since none of them has a label")
            manifest.entries = [entry for entry in manifest.entries if entry.split != "test"]

    def _split_lists(self) -> None:
        manifest, entries = self.manifest, self.manifest.entries
        cells = {str(cell) for entry in entries for cell in entry.values}
        ignored_cells = find_ignored_labels(cells, self.config.ignore_label)  # `No Finding` is not a list of two
        has_one_cell = all(len(entry.values) == 1 for entry in entries)
        separators = infer_separators(cells - ignored_cells, self.output_names, allow_spaces=has_one_cell)
        lists = {cell: [] if cell in ignored_cells else split_label_list(cell, separators) for cell in cells}
        labels = {label for label_list in lists.values() for label in label_list}
        lengths = {len(label_list) for label_list in lists.values()}
        has_repeats = any(len(set(label_list)) < len(label_list) for label_list in lists.values())
        if has_one_cell and has_repeats and len(lengths) == 1 and FLAGS.issuperset(map(get_class_key, labels)):
            manifest.class_names, ignored_labels = create_numbered_names(lengths.pop()), set[str]()
        else:
            ignored_labels = find_ignored_labels(labels, self.config.ignore_label)
        if self.is_training and has_one_cell and max(lengths, default=0) == 1 and describe_label_lists(labels):
            raise UserError(
                f"{describe_label_lists(labels)}, with an unknown separator. Separate the labels with semicolons."
            )
        if separators:
            manifest.notes.append(f"The lists of labels are split at {' and '.join(map(repr, separators))}.")
        for index, entry in enumerate(entries):
            entry_labels = (label for cell in entry.values for label in lists[str(cell)] if label not in ignored_labels)
            values = entry_labels if manifest.class_names else ((label, 1) for label in entry_labels)
            entries[index] = entry._replace(label="", values=tuple(values))

    def _parse_flags(self) -> None:
        manifest, ignore_label = self.manifest, self.config.ignore_label
        keys = {get_class_key(str(cell)) for entry in manifest.entries for cell in entry.values}
        unknown_keys = UNKNOWN_FLAGS | ({get_class_key(str(ignore_label))} if ignore_label is not None else set())
        has_absent_flags = not (ABSENT_FLAGS - unknown_keys).isdisjoint(keys)
        target_by_key = dict.fromkeys(ABSENT_FLAGS, 0) | dict.fromkeys(PRESENT_FLAGS, 1)
        target_by_key |= {"-1": IGNORE if has_absent_flags else 0} | dict.fromkeys(unknown_keys, IGNORE)
        for key, description in (("-1", "-1"), ("", "An empty cell")):
            if key in keys:
                meaning = "unknown, and is neither learned nor scored" if target_by_key[key] else "absent"
                manifest.notes.append(f"{description} means that the class is {meaning}.")
        entries, unlabeled_names = [], []
        for entry in manifest.entries:
            targets = [target_by_key.get(get_class_key(str(cell))) for cell in entry.values]
            if None in targets:
                index = targets.index(None)
                manifest.errors.append(
                    f"{entry.location} has {entry.values[index]!r} for the class {manifest.class_names[index]}; "
                    "expected 0 or 1. If that is not a class, select the classes with data.label_column."
                )
            elif set(targets) == {IGNORE}:
                unlabeled_names.append(entry.name)
            else:
                pairs = zip(manifest.class_names, targets, strict=True)
                entries.append(entry._replace(label="", values=tuple(pair for pair in pairs if pair[1])))
        manifest.note_skipped(unlabeled_names, "example(s) whose classes are all unknown")
        manifest.entries = entries

    def resolve_names(self) -> None:
        manifest = self.manifest
        if manifest.class_names:
            names = {name: name for name in manifest.class_names}
        else:
            names = resolve_class_names([(entry.split, name) for entry in manifest.entries for name, _ in entry.values])
        if self.is_training:
            self.output_names = manifest.class_names or sort_class_names(names.values())
        else:
            model_names = self._match_model_names(list(names.values()))
            names = {label: model_names[name] for label, name in names.items()}
        manifest.entries = [
            entry._replace(values=tuple(sorted({(names[label], target) for label, target in entry.values})))
            for entry in manifest.entries
        ]
        if len(manifest.entries) * len(self.output_names) > _MAX_TARGET_COUNT:
            raise UserError(
                f"{len(manifest.entries):,} examples of {len(self.output_names):,} classes exceed the limit of "
                f"{_MAX_TARGET_COUNT:,} targets. Remove the rarest labels."
            )

    def _match_model_names(self, names: list[str]) -> dict[str, str]:
        """Matches the classes by name. Flags are matched by position if the data or the model has numbered classes."""
        column_names, model_names = self.manifest.class_names, self.output_names
        is_numbered = create_numbered_names(len(model_names)) in (column_names, model_names)
        if is_numbered and len(column_names) == len(model_names) and set(column_names) != set(model_names):
            return dict(zip(column_names, model_names, strict=True))
        matches = match_class_names(names, model_names)
        if column_names and (missing_names := [name for name in model_names if name not in matches.values()]):
            raise UserError(
                f"The data has no column for the model's class {format_name_list(missing_names, 10)}. "
                "Add one, with 0 for absent or ? for unknown."
            )
        return matches

    def split_examples(self, examples: list[ScannedExample]) -> Splits:
        if len(self.output_names) < 2:
            found = format_name_list(self.output_names) or "none"
            raise UserError(f"data.task=multilabel requires at least two classes, and the data has: {found}.")
        splits = compute_splits(
            examples, _compute_strata(examples), self.config, self.manifest.notes, merge_strata=True
        )
        for split, members in splits.items():
            present_names = {name for example in members for name in _list_present_classes(example.entry)}
            if missing_names := [name for name in self.output_names if name not in present_names]:
                self.manifest.notes.append(f"The {split} split has no example of {format_name_list(missing_names)}.")
        return splits

    def build_columns(self, examples: Sequence[ScannedExample]) -> Examples:
        indices = {name: index for index, name in enumerate(self.output_names)}
        targets = np.zeros((len(examples), len(indices)), np.int8)
        for row, example in zip(targets, examples, strict=True):
            for name, target in example.entry.values:
                row[indices[name]] = target
        return {"label": targets}


def _list_present_classes(entry: Entry) -> list[str]:
    return [name for name, target in entry.values if target == 1]


def _compute_strata(examples: Sequence[ScannedExample]) -> list[int]:
    """Returns the frequency rank of each example's rarest class. The examples without a class are one more stratum."""
    class_lists = [_list_present_classes(example.entry) for example in examples]
    counts = Counter(name for names in class_lists for name in names)
    ranks = {name: rank for rank, name in enumerate(sorted(counts, key=lambda name: (counts[name], name)))}
    return [min(map(ranks.__getitem__, names), default=len(ranks)) for names in class_lists]
