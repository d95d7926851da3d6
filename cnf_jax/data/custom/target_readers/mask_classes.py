"""Names the classes of masks with a legend, and matches them to the classes of a model by name."""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from cnf_jax.data.columns import IGNORE, get_index_dtype
from cnf_jax.data.custom.mask_legends import get_legend_key
from cnf_jax.data.custom.mask_validation import MaskStatistics
from cnf_jax.data.custom.names import format_name_list
from cnf_jax.data.mask_encoding import MaskEncoding, format_key, is_color_key, pack_colors
from cnf_jax.errors import UserError

Legend = Mapping[int, str]  # see `Manifest.mask_legend`

VOID_VALUES = (-1, 255, 65535)  # the conventional values of unlabeled pixels
_VOID_NAMES = ("void", "ignore", "ignored", "unlabeled", "unlabelled")


def find_declared_name(label: object, legend: Legend) -> str | None:
    """Returns the name in `legend` that `label` spells. A number is always a mask value."""
    if not isinstance(label, str) or label.strip().lstrip("-").isdecimal():
        return None
    return next((legend[key] for key in find_keys(label, legend)), None)


def find_keys(name: str, legend: Legend) -> list[int]:
    return [key for key, other_name in legend.items() if get_legend_key(other_name) == get_legend_key(name)]


def is_void(key: int, legend: Legend) -> bool:
    """Returns whether `legend` leaves `key` undeclared, or gives it a name such as `void`."""
    return get_legend_key(legend.get(key, "void")) in _VOID_NAMES


def is_declared(mask: MaskStatistics, legend: Legend) -> bool:
    """Returns whether `legend` has all values of `mask`, which are then neither blur nor instance ids."""
    candidates = filter(None, (mask.keys, mask.colors))
    return bool(legend) and any(all(key in legend or key in (0, *VOID_VALUES) for key in keys) for keys in candidates)


def has_declared_names(encoding: MaskEncoding, class_names: Sequence[str]) -> bool:
    """Returns whether a model's `class_names` are more than the values or the colors of its `encoding`."""
    return tuple(class_names) != (encoding.class_names or tuple(map(str, range(len(class_names)))))


def name_classes(
    encoding: MaskEncoding, legend: Legend, ignored_name: str | None, notes: list[str]
) -> tuple[MaskEncoding, tuple[str, ...]]:
    """Returns `encoding` without the classes named `ignored_name`, and the names of its classes.

    A legend that lacks a class may belong to other masks, or be offset by one, so none of its names is used.
    """
    color_keys = pack_colors(encoding.colors).tolist() if encoding.colors else []
    keys = color_keys if color_keys and (not encoding.values or _has_colors(legend)) else list(encoding.values)
    if not (legend and keys):
        return encoding, encoding.class_names
    if undeclared_keys := [key for key in keys if key and key not in legend]:
        problem = f"The list of class names lacks the value(s) {format_name_list(map(format_key, undeclared_keys))}"
        if ignored_name:
            raise UserError(f"{problem}. Add them, or set data.ignore_label to a value instead of {ignored_name!r}.")
        notes.append(f"{problem}, so the classes are named by their values.")
        return encoding, encoding.class_names
    ignored_keys = find_keys(ignored_name, legend) if ignored_name else []
    used_keys = {*keys, *encoding.ignored, *ignored_keys}
    if absent_names := [name for key, name in legend.items() if key not in used_keys]:
        notes.append(f"No mask has these declared classes, so the model omits them: {format_name_list(absent_names)}.")
    is_kept = [key not in ignored_keys for key in keys]
    encoding, keys = _select_classes(encoding, is_kept), list(compress(keys, is_kept))
    names = [legend.get(key, "background") for key in keys]
    for name in dict.fromkeys(name for name in names if get_legend_key(name) in _VOID_NAMES):
        notes.append(f"{name} is trained and scored as a class. To ignore its pixels, set data.ignore_label={name}.")
    counts = Counter(map(get_legend_key, names))
    if repeated_names := sorted({name for name in names if counts[get_legend_key(name)] > 1}):
        notes.append(f"Several mask values are named {format_name_list(repeated_names)}. Each value is a class.")
    pairs = zip(names, keys, strict=True)
    return encoding, tuple(_append_key(name, key) if name in repeated_names else name for name, key in pairs)


def _select_classes(encoding: MaskEncoding, is_kept: list[bool]) -> MaskEncoding:
    """Moves the classes for which `is_kept` is False to the ignored keys."""
    is_removed = [not flag for flag in is_kept]
    color_keys = [int(pack_colors(color)) for color in compress(encoding.colors, is_removed)]
    removed_keys = [*compress(encoding.values, is_removed), *filter(is_color_key, color_keys)]
    return replace(
        encoding,
        values=tuple(compress(encoding.values, is_kept)),
        colors=tuple(compress(encoding.colors, is_kept)),
        ignored=(*encoding.ignored, *(removed_keys if encoding.values else color_keys)),
    )


@dataclass(frozen=True)
class _MatchedEncoding(MaskEncoding):
    """Reads masks whose legend differs from the training data's. It is used only for evaluation, and never stored."""

    classes: tuple[tuple[int, int], ...] = ()  # pairs of a key and the model's class index or IGNORE
    legend: tuple[tuple[int, str], ...] = ()
    model_names: tuple[str, ...] = ()

    def map_keys_to_classes(self, keys: Sequence[int], colors: Sequence[int] | None) -> np.ndarray:
        class_by_key, legend = dict(self.classes), dict(self.legend)
        has_colors, classes = _has_colors(legend), []
        for value, color in zip(keys, colors or keys, strict=True):
            key, other_key = (color, value) if has_colors else (value, color)
            if key in class_by_key:
                classes.append(IGNORE if other_key in self.ignored else class_by_key[key])
            elif other_key in self.ignored or (key not in legend and value in VOID_VALUES):
                classes.append(IGNORE)
            elif key in legend:
                raise LookupError(
                    f"it has the class {legend[key]!r}, and the model has {format_name_list(self.model_names, 20)}. "
                    "Rename the class, or set data.ignore_label to its name."
                )
            else:
                raise LookupError(f"it has the value {format_key(key)}, which its list of class names lacks.")
        return np.array(classes, get_index_dtype(len(self.model_names)))


def match_classes(
    encoding: MaskEncoding, model_names: Sequence[str], legend: Legend, ignored_keys: Set[int]
) -> MaskEncoding:
    """Returns an encoding that maps each key of `legend` to the index of its name in `model_names`.

    A key that the model's `encoding` ignores is a class here if `legend` gives it one of `model_names`.
    """
    index_by_name = {get_legend_key(name): index for index, name in enumerate(model_names)}
    legend, classes = {0: "background", **legend}, dict.fromkeys(ignored_keys, IGNORE)
    for key, name in legend.items():
        index = index_by_name.get(get_legend_key(_append_key(name, key)), index_by_name.get(get_legend_key(name)))
        if index is not None and (key not in ignored_keys or key in encoding.ignored):
            classes[key] = index
        elif key in (*encoding.ignored, *VOID_VALUES) and is_void(key, legend):
            classes[key] = IGNORE
    # These keys are ignored by palette index if `legend` has colors, and by palette color otherwise.
    ignored = tuple(key for key in sorted(ignored_keys) if key not in legend)
    return _MatchedEncoding(
        ignored=ignored, classes=tuple(classes.items()), legend=tuple(legend.items()), model_names=tuple(model_names)
    )


def _has_colors(legend: Legend) -> bool:
    return any(map(is_color_key, legend))


def _append_key(name: str, key: int) -> str:
    return f"{name} ({format_key(key)})"
