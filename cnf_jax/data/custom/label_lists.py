"""Splits table cells that list several labels, such as `a;b`, `haze primary` or `['a', 'b']`."""

import ast
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable

from cnf_jax.data.custom.label_validation import describe_label_lists
from cnf_jax.data.custom.names import get_class_key, normalize_label

_QUOTED_STRING = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_QUOTED_STRINGS = re.compile(rf"(?:(?:{_QUOTED_STRING})[\s,;]*)+")  # NumPy prints arrays without commas
_SEPARATOR_SETS = (";|", ",", " ")  # in order of precedence


def infer_separators(cells: Collection[str], class_names: Collection[str] = (), allow_spaces: bool = True) -> str:
    """Returns the characters that separate the labels in a column of `cells`, or "" if each cell is one label.

    A character in the known `class_names` is not a separator. Without `class_names`, spaces separate labels only if
    a word occurs in several distinct cells.

    >>> infer_separators(["hot dog; pizza", "pizza"]), infer_separators(["haze water", "water"])
    (';', ' ')
    """
    texts = {text for text in map(_remove_brackets, cells) if not _QUOTED_STRINGS.fullmatch(text)}
    characters = set("".join(texts)).difference(*class_names)
    word_counts = Counter(word for key in set(map(get_class_key, texts)) for word in set(key.split()))
    if not class_names and not (allow_spaces and max(word_counts.values(), default=0) > 1):
        characters.discard(" ")
    separator_sets = ("".join(filter(characters.__contains__, separators)) for separators in _SEPARATOR_SETS)
    return next(filter(None, separator_sets), "")


def split_label_list(cell: str, separators: str) -> list[str]:
    """Returns the labels in `cell`. A list of quoted strings is split regardless of `separators`.

    >>> split_label_list("['hot dog', 'a, b']", ""), split_label_list("[1, 7]", ","), split_label_list("", ";")
    (['hot dog', 'a, b'], ['1', '7'], [])
    """
    text = _remove_brackets(cell)
    if _QUOTED_STRINGS.fullmatch(text):
        labels = list(map(_decode_string, re.findall(_QUOTED_STRING, text)))
    else:
        labels = re.split(f"[{re.escape(separators)}]", text) if separators else [text]
    return [label.strip() for label in labels if label.strip()]


def are_label_lists(labels: Iterable[str]) -> bool:
    """Returns whether `labels` are lists, and not plausibly class names of several words such as `orange juice`."""
    cells = list(dict.fromkeys(labels))
    if not describe_label_lists(cells):
        return False
    separators = infer_separators(cells)
    label_lists = {tuple(map(get_class_key, split_label_list(cell, separators))) for cell in cells}
    combinations = [label_list for label_list in label_lists if len(label_list) > 1]
    if separators not in (",", " ") or all(_remove_brackets(cell) != normalize_label(cell) for cell in cells):
        return bool(combinations)
    vocabulary = {label for label_list in label_lists for label in label_list}
    return 4 * len(combinations) >= len(label_lists) >= len(vocabulary)


def _remove_brackets(cell: str) -> str:
    text = normalize_label(cell)
    if text == "set()":
        return ""
    is_enclosed = text[:1] + text[-1:] in ("[]", "()", "{}")
    inner_text = text[1:-1].strip()
    has_several_pairs = is_enclosed and text[-1] in re.sub(_QUOTED_STRING, "", inner_text)  # `(a) x; y (b)`
    return inner_text if is_enclosed and not has_several_pairs else text


def _decode_string(literal: str) -> str:
    """Resolves the escape sequences of a JSON or Python string literal. An invalid literal only loses its quotes."""
    if "\\" not in literal:
        return literal[1:-1]
    try:
        return json.loads(literal) if literal[0] == '"' else ast.literal_eval(literal)
    except (ValueError, SyntaxError):
        return literal[1:-1]
