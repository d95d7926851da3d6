"""Reads labels as class indices, and decides which spellings of a label denote the same class."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from cnf_jax.data.columns import get_index_dtype
from cnf_jax.data.custom.header_scan import ScannedExample
from cnf_jax.data.custom.label_validation import find_ignored_labels, require_single_labels
from cnf_jax.data.custom.names import format_name_list, get_class_key, normalize_label, normalize_name
from cnf_jax.data.custom.splitting import Splits, compute_splits
from cnf_jax.data.custom.target_readers.base import TargetReader, require_two_classes
from cnf_jax.data.dataset import Examples
from cnf_jax.errors import UserError

_MIN_DELIBERATE_COUNT = 5


class ClassificationReader(TargetReader):
    names_field = "class_names"

    def read_targets(self) -> None:
        entries = self.manifest.entries
        ignored_labels = find_ignored_labels({entry.label for entry in entries}, self.config.ignore_label)
        ignored_names = [entry.name for entry in entries if entry.label in ignored_labels]
        self.manifest.note_skipped(ignored_names, "example(s) with data.ignore_label")
        self.manifest.entries = [entry for entry in entries if entry.label not in ignored_labels]

    def resolve_names(self) -> None:
        manifest = self.manifest
        if self.is_training and manifest.class_names:
            return
        if self.config.task is None and manifest.label_column is not None:
            require_single_labels(entry.label for entry in manifest.entries)
        class_names = resolve_class_names([(entry.split, entry.label) for entry in manifest.entries])
        if not self.is_training:
            model_names = match_class_names(class_names.values(), self.output_names)
            class_names = {label: model_names[name] for label, name in class_names.items()}
        manifest.entries = [entry._replace(label=class_names[entry.label], values=()) for entry in manifest.entries]

    def inspect_examples(self, examples: list[ScannedExample]) -> list[ScannedExample]:
        self.output_names = self.manifest.class_names or sort_class_names(example.entry.label for example in examples)
        self._scanned_count = len(examples)
        return examples

    def split_examples(self, examples: list[ScannedExample]) -> Splits:
        require_two_classes(self.output_names, "label")
        labels = self.build_columns(examples)["label"].tolist()
        if len(set(labels)) == len(labels) or len(self.output_names) > max(20, 0.6 * self._scanned_count):
            raise UserError(
                f"There are {len(self.output_names):,} classes among {len(examples):,} examples "
                f"({format_name_list(self.output_names)}), so the labels look like measurements or ids. Set "
                "data.task=regression for measurements, set data.label_column to a column of classes, or add examples."
            )
        splits = compute_splits(examples, labels, self.config, self.manifest.notes, merge_strata=False)
        training_labels, test_labels = (self.build_columns(splits[split])["label"] for split in ("train", "test"))
        if untrained_names := [self.output_names[label] for label in np.setdiff1d(labels, training_labels)]:
            raise UserError(
                f"The class {format_name_list(untrained_names, 20)} is empty in the training split. Classes are "
                "matched across splits by name: add examples of the class, rename it or remove it."
            )
        if untested_names := [self.output_names[label] for label in np.setdiff1d(training_labels, test_labels)]:
            self.manifest.notes.append(f"The test set has no example of {format_name_list(untested_names)}.")
        return splits

    def build_columns(self, examples: Sequence[ScannedExample]) -> Examples:
        indices = {name: index for index, name in enumerate(self.output_names)}
        labels = [indices[example.entry.label] for example in examples]
        return {"label": np.array(labels, get_index_dtype(len(self.output_names)))}


def resolve_class_names(occurrences: Sequence[tuple[str | None, str]]) -> dict[str, str]:
    """Maps the label of each (split, label) in `occurrences` to the most frequent spelling of its class.

    Labels with the same class key are one class, such as `Cat` and `cat`. Symbols that occur together in a split,
    such as `CO` and `Co`, are not. Raises `UserError` where either is plausible.
    """
    spellings: dict[str, dict[str | None, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for (split, label), count in Counter(occurrences).items():
        spellings[get_class_key(label)][split][normalize_label(label)] += count
    varying_spellings = {
        key: counts
        for key, by_split in spellings.items()
        if len(counts := max(by_split.values(), key=lambda counts: (len(counts), counts.total()))) > 1
    }
    non_symbols = ("ok", "no") if "yes" in spellings else ("ok",)
    symbol_keys = {key for key, counts in varying_spellings.items() if key not in non_symbols and _are_symbols(counts)}
    for key in sorted(varying_spellings.keys() - symbol_keys):
        (first_name, _), (second_name, second_count) = varying_spellings[key].most_common(2)
        is_frequent = second_count >= max(_MIN_DELIBERATE_COUNT, varying_spellings[key].total() / 3)
        is_deliberate = is_frequent and 2 * len(varying_spellings.keys() - symbol_keys) <= len(spellings)
        if is_deliberate or (len(key) == 1 and key.isalpha()):
            first_name, second_name = sorted((first_name, second_name))
            raise UserError(
                f"The labels have both {first_name} and {second_name}, which could be one class or two. "
                f"Use one spelling if they are one class. Otherwise rename one, for example to {first_name}_2."
            )
    names: dict[str, str] = {}
    name_by_key: dict[str, str] = {}
    for label, _ in Counter(label for _, label in occurrences).most_common():
        key, name = get_class_key(label), unicodedata.normalize("NFC", label).strip()
        name = name if name.isdigit() or not key.lstrip("-").isdecimal() else key
        names[label] = name_by_key.setdefault(normalize_label(label) if key in symbol_keys else key, name)
    return names


def _are_symbols(spellings: Iterable[str]) -> bool:
    """Returns whether letter case is significant in `spellings`, as in `CO` and `Co`, or `mM` and `mm`."""
    letters = ["".join(filter(str.isalpha, spelling)) for spelling in spellings]
    if len(letters[0]) == 2 and all(text[0].isupper() for text in letters):
        return True
    return len(letters[0]) <= 4 and any(text not in (text.lower(), text.upper(), text.title()) for text in letters)


def sort_class_names(names: Iterable[str]) -> tuple[str, ...]:
    """Returns the distinct `names` in natural, case-insensitive order, so that 2 precedes 10."""

    def get_sort_key(name: str) -> tuple[str, str]:
        key = get_class_key(normalize_name(unicodedata.normalize("NFKC", name)))
        return re.sub(r"\d+", lambda number: number[0].zfill(20), key), name

    return tuple(sorted(set(names), key=get_sort_key))


def match_class_names(names: Iterable[str], model_names: Sequence[str]) -> dict[str, str]:
    """Maps each of `names` to the equal one of `model_names`, or else to the only one with the same class key."""
    exact_names = {normalize_label(name): name for name in model_names}
    matches = {name: exact_names.get(normalize_label(name), "") for name in sort_class_names(names)}
    for name in [name for name, match in matches.items() if not match]:
        candidates = [candidate for candidate in model_names if get_class_key(candidate) == get_class_key(name)]
        if len(candidates) == 1 and candidates[0] not in matches.values():
            matches[name] = candidates[0]
    if unknown_names := [name for name, match in matches.items() if not match]:
        raise UserError(
            f"The model has no class {format_name_list(unknown_names, 10)}. Rename or remove it. "
            f"Its classes are {format_name_list(model_names, 20)}."
        )
    return matches
