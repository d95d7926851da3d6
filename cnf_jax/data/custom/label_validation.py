"""Determines whether the labels in a column are classes, continuous numbers, lists of labels, or ignored."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from cnf_jax.data.custom.names import get_class_key, normalize_label, split_words
from cnf_jax.errors import UserError

MULTILABEL = "multilabel"
MULTILABEL_ADVICE = "If an example can have several labels, set data.task=multilabel."

_NUMBER = re.compile(r"[<>~$€£]?\s?(?P<number>[-+−]?(?:\d[\d ,.']*|\.\d+)(?:e[-+]?\d+)?)\s?(?P<unit>\D{0,6})")
_CLASS_COLUMN = re.compile(r"class|categor|species|diagnos|type|code|(^|label)id$|^id|digit")
_GENERIC_COLUMN = re.compile(r".*label.*|(targets?|y)?")
_LIST_PUNCTUATION = re.compile(r"""^[\[({]|[\])}]$|["']""")
_MAX_INTEGER_LEVELS = 10
_MAX_FRACTIONAL_LEVELS = 5
_MIN_EXAMPLES_PER_LEVEL = 5


def find_ignored_labels(labels: set[str], ignore_label: object) -> set[str]:
    """Returns the `labels` that match `ignore_label`. For a symbol such as `NA`, an exact match takes precedence."""
    if ignore_label is None:
        return set()
    text = str(ignore_label)
    matches = {label for label in labels - {""} if get_class_key(label) == get_class_key(text)}
    if isinstance(ignore_label, str) and sum(map(str.isalpha, text)) <= 2:
        return {label for label in matches if normalize_label(label) == normalize_label(text)} or matches
    return matches


def require_single_labels(labels: Iterable[str]) -> None:
    """Raises `UserError` if some of `labels` may be lists of several labels."""
    if description := describe_label_lists(labels):
        raise UserError(f"{description}. {MULTILABEL_ADVICE} If each cell is one class, set data.task=classification.")


def describe_label_lists(labels: Iterable[str]) -> str | None:
    """Returns a clause that quotes a label that may be a list of several labels, or None if there is none."""
    keys = dict.fromkeys(map(get_class_key, labels))
    for separators in (";|", ",+&/", ";|,+&/ "):
        parts = {label: _split_label(label, separators) for label in keys}
        if reordered := _find_reordered(parts):
            return f"Rows seem to have several labels, such as {reordered[0]!r} and {reordered[1]!r}"
        if combined := _find_combination(parts, separators):
            return f"Rows seem to have several labels, such as {combined!r}"
    return None


def is_number(label: str) -> bool:
    """Returns whether `label` resembles a number with an optional unit, such as `12`, `-1,5`, `3.2 kg` or `45%`."""
    return _NUMBER.fullmatch(get_class_key(label)) is not None


def are_continuous(labels: Iterable[str], column_name: str) -> bool:
    """Returns whether `labels` are regression targets.

    Many distinct integers are class ids only if `column_name` indicates so, or if they are indices from 0 or 1.
    """
    label_counts, column = Counter(map(get_class_key, labels)), "".join(split_words(column_name))
    matches = [match for label in label_counts if (match := _NUMBER.fullmatch(label))]
    if len(matches) < 0.8 * len(label_counts) or len({match["unit"] for match in matches}) > 2:
        return False
    numbers = [get_class_key(match["number"]) for match in matches]
    if not all(re.fullmatch(r"-?\d+", number) for number in numbers):
        if 2 * sum(bool(re.search(r"\d,? \d{1,2}\b", number)) for number in numbers) > 1:  # lists of class ids
            return False
        is_sparse = label_counts.total() < _MIN_EXAMPLES_PER_LEVEL * len(numbers)
        return is_sparse or (len(numbers) > _MAX_FRACTIONAL_LEVELS and not _CLASS_COLUMN.search(column))
    if len(numbers) <= _MAX_INTEGER_LEVELS or _CLASS_COLUMN.search(column):
        return False
    integers = list(map(int, numbers))
    are_indices = min(integers) in (-1, 0, 1) and max(integers) <= 1.25 * len(integers)
    return not (are_indices and _GENERIC_COLUMN.fullmatch(column))


def _split_label(label: str, separators: str) -> tuple[str, ...]:
    parts = re.split(f"[{re.escape(separators)}]", _LIST_PUNCTUATION.sub("", label))
    return tuple(part.strip() for part in parts if part.strip())


def _find_reordered(parts: dict[str, tuple[str, ...]]) -> list[str]:
    """Returns labels with the same `parts` in different orders, or []. `1,2` and `2,1` may be decimal numbers."""
    orders: dict[frozenset[str], dict[tuple[str, ...], str]] = defaultdict(dict)
    for label, label_parts in parts.items():
        if len(set(label_parts)) == len(label_parts) and not re.fullmatch(r"\d+[,/]\d+", label):
            orders[frozenset(label_parts)][label_parts] = label
    reordered = [list(labels.values()) for labels in orders.values() if len(labels) > 1]
    is_coincidence = len(parts) > 50 * len(reordered)  # "dog house" and "house dog" among hundreds of classes
    return [] if is_coincidence or not reordered else reordered[0]


def _find_combination(parts: dict[str, tuple[str, ...]], separators: str) -> str | None:
    """Returns a label that combines other labels, or None. Names such as `hot dog` also have several parts."""
    combined = {label: label_parts for label, label_parts in parts.items() if len(label_parts) > 1}
    single_parts = {label_parts[0] for label_parts in parts.values() if len(label_parts) == 1}
    part_counts = Counter(part for label_parts in parts.values() for part in set(label_parts))

    def is_combination(label_parts: Collection[str]) -> bool:
        if separators == ";|":
            return any(part_counts[part] > 1 for part in label_parts)
        return single_parts.issuperset(label_parts) if " " in separators else not single_parts.isdisjoint(label_parts)

    combinations = [label for label, label_parts in combined.items() if is_combination(label_parts)]
    if combinations and 10 * len(combinations) >= len(combined):
        return combinations[0]
    # Lists may have no part that occurs alone. Unlike the parts of names such as `red car`, theirs change position.
    positions = {(part, index) for label_parts in combined.values() for index, part in enumerate(label_parts)}
    vocabulary = {part for part, _ in positions}
    has_small_vocabulary = len(vocabulary) <= len(combined) and len(positions) > len(vocabulary)
    return next(iter(combined)) if combined and has_small_vocabulary else None
