"""Reads masks as class indices, and infers which mask values or colors are the classes."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cnf_jax.data.columns import IGNORE
from cnf_jax.data.custom.header_scan import ScannedExample
from cnf_jax.data.custom.mask_validation import MaskStatistics, validate_masks
from cnf_jax.data.custom.names import format_name_list
from cnf_jax.data.custom.spec_inference import find_mode
from cnf_jax.data.custom.splitting import Splits, compute_splits
from cnf_jax.data.custom.target_readers.base import TargetReader, require_two_classes
from cnf_jax.data.custom.target_readers.mask_classes import (
    VOID_VALUES,
    Legend,
    find_declared_name,
    find_keys,
    has_declared_names,
    is_declared,
    is_void,
    match_classes,
    name_classes,
)
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.data.mask_encoding import (
    FOREGROUND_VALUES,
    MaskEncoding,
    format_key,
    is_color_key,
    pack_colors,
    unpack_color,
)
from cnf_jax.errors import UserError

MAX_MASK_CLASSES = 1000


class SegmentationReader(TargetReader):
    names_field = "mask_class_names"

    def inspect_examples(self, examples: list[ScannedExample]) -> list[ScannedExample]:
        manifest, config = self.manifest, self.config
        legend = manifest.mask_legend if config.mask_threshold is None else {}
        if not config.trust_masks and config.mask_threshold is None:
            masks = _list_masks(examples)
            errors = validate_masks(masks, [str(example.entry.mask) for example in examples])
            errors = [None if is_declared(mask, legend) else error for mask, error in zip(masks, errors, strict=True)]
            manifest.errors += filter(None, errors)
            examples = [example for example, error in zip(examples, errors, strict=True) if not error]
        if masks := _list_masks(examples):
            ignored_name = find_declared_name(config.ignore_label, legend)
            ignore_label = None if ignored_name else config.ignore_label
            encoding = _infer_encoding(masks, ignore_label, config.mask_threshold, legend, manifest.notes)
            self.mask_encoding, self.output_names = name_classes(encoding, legend, ignored_name, manifest.notes)
        return examples

    def adapt_input_spec(self, input_spec: InputSpec) -> InputSpec:
        """Ignores `config.ignore_label`, and matches declared classes by name. The classes keep their indices."""
        encoding, legend = input_spec.masks or MaskEncoding(), self.manifest.mask_legend
        ignored_keys = self._find_ignored_keys(encoding)
        if legend and has_declared_names(encoding, self.output_names):
            return replace(input_spec, masks=match_classes(encoding, self.output_names, legend, ignored_keys))
        if not ignored_keys:
            return input_spec
        ignored = (*encoding.ignored, *sorted(ignored_keys.difference(encoding.ignored)))
        return replace(input_spec, masks=replace(encoding, ignored=ignored))

    def _find_ignored_keys(self, encoding: MaskEncoding) -> set[int]:
        """Returns the keys of `config.ignore_label` in the data to evaluate. `encoding` is the model's."""
        label, legend = self.config.ignore_label, self.manifest.mask_legend
        if label is None:
            return set()
        if name := find_declared_name(label, legend):
            return set(find_keys(name, legend))
        model_keys = encoding.values or pack_colors(encoding.colors or np.zeros((0, 3))).tolist()
        model_legend = dict(zip(model_keys, self.output_names, strict=False))
        if name := find_declared_name(label, model_legend):
            return set() if legend else set(find_keys(name, model_legend))
        if (parsed_value := _parse_mask_value(label)) is None:
            if has_declared_names(encoding, self.output_names):  # a class that training ignored, and this data lacks
                return set()
            raise _create_ignore_label_error(label, legend)
        key, is_color = parsed_value
        if is_color and encoding.values and encoding.colors:
            pairs = zip(encoding.values, encoding.colors, strict=True)
            return {value for value, color in pairs if color == unpack_color(key)} | set(filter(is_color_key, [key]))
        return {key}

    def split_examples(self, examples: list[ScannedExample]) -> Splits:
        """Stratifies `examples` by the class of each mask that occurs in the fewest masks."""
        require_two_classes(self.output_names, "mask")
        is_present = np.array([example.class_counts for example in examples]) > 0
        strata = np.where(is_present, is_present.sum(0), len(examples) + 1).argmin(1).tolist()
        return compute_splits(examples, strata, self.config, self.manifest.notes, merge_strata=True)


def _list_masks(examples: Sequence[ScannedExample]) -> list[MaskStatistics]:
    return [example.mask for example in examples if example.mask]


def _infer_encoding(
    masks: Sequence[MaskStatistics], ignore_label: object, threshold: int | None, legend: Legend, notes: list[str]
) -> MaskEncoding:
    """Resolves `ignore_label`, which may be a value, a palette index or a color, and builds the encoding."""
    if ignore_label is None:
        return _build_encoding(masks, None, threshold, legend, notes)
    if (parsed_value := _parse_mask_value(ignore_label)) is None:
        raise _create_ignore_label_error(ignore_label, legend)
    key, is_color = parsed_value
    palette_entries = _collect_palette_entries(masks)
    keys = {value for mask in masks for value in mask.keys} | {color for _, color in palette_entries}
    if key not in keys and (is_color or (key not in VOID_VALUES and any(map(is_color_key, keys)))):
        names = map(format_key, sorted(keys))
        raise UserError(f"No mask has data.ignore_label={ignore_label}. Choose one of {format_name_list(names, 20)}.")
    encoding = _build_encoding(masks, -1 if is_color else key, threshold, legend, notes)
    if is_color:
        if not (encoding.values and encoding.colors):  # the classes are colors or gray levels, not palette indices
            return _build_encoding(masks, key, threshold, legend, [])
        indices = {index for index, color in palette_entries if color == key}
        classes = [pair for pair in zip(encoding.values, encoding.colors, strict=True) if pair[0] not in indices]
        ignored = (*sorted(indices), *filter(is_color_key, [key]))
        return MaskEncoding(tuple(value for value, _ in classes), tuple(color for _, color in classes), ignored)
    colors = {color for index, color in palette_entries if index == key} - {key}
    if encoding.values or not colors:
        return encoding
    if len(colors) > 1:
        raise UserError(f"The palettes differ at index {key}. Set data.ignore_label to a color, such as #e0e0c0.")
    return _build_encoding(masks, colors.pop(), threshold, legend, [])


def _build_encoding(
    masks: Sequence[MaskStatistics], ignored_key: int | None, threshold: int | None, legend: Legend, notes: list[str]
) -> MaskEncoding:
    ignored: tuple[int, ...] = () if ignored_key is None else (ignored_key,)
    if threshold is not None:
        return MaskEncoding((0, 255), ignored=ignored, threshold=threshold)
    palette = _find_shared_palette(masks)
    key_sets = [set(mask.keys if palette or mask.colors is None else mask.colors) for mask in masks]
    keys = sorted(set().union(*key_sets) - set(ignored))
    if ignored and legend and IGNORE in keys and IGNORE not in legend:  # rasterized annotations mark unknown pixels
        keys, ignored = [key for key in keys if key != IGNORE], (*ignored, IGNORE)
    has_binary_values = keys[:1] == [0] and set(keys[1:]) <= set(FOREGROUND_VALUES)
    are_declared = set(keys) <= legend.keys()
    if has_binary_values and not are_declared and len(keys) > 2 and all(len(key_set - {0}) < 2 for key_set in key_sets):
        notes.append(f"No mask has more than one of {format_name_list(keys[1:])}, so each is read as the foreground.")
        keys = [0, find_mode([key for key_set in key_sets for key in key_set - {0}])]
    elif ignored_key is None and (void_key := _find_void_key(keys, legend)) is not None:
        keys, ignored = [key for key in keys if key != void_key], (void_key,)
        notes.append(f"Mask pixels with the value {void_key} are ignored. Set data.ignore_label to choose another.")
    if len(keys) > MAX_MASK_CLASSES:
        advice = "Set data.mask_threshold to reduce them to two classes."
        raise UserError(f"The masks have {len(keys):,} values, and the limit is {MAX_MASK_CLASSES:,} classes. {advice}")
    if any(map(is_color_key, keys)):
        return MaskEncoding(colors=tuple(map(unpack_color, keys)), ignored=ignored)
    colors = tuple(unpack_color(palette.get(key, key)) for key in keys) if palette else ()
    return MaskEncoding(tuple(keys), colors, ignored)


def _find_void_key(keys: Sequence[int], legend: Legend) -> int | None:
    """Returns the conventional value of unlabeled pixels, if the sorted `keys` also have two class values."""
    if len(keys) < 3:
        return None
    if keys[0] == -1 and is_void(-1, legend):
        return -1
    are_indices = keys[-2] < 2 * len(keys) + 32 < keys[-1] or set(keys) - legend.keys() == {keys[-1]}
    return keys[-1] if keys[-1] in VOID_VALUES and are_indices and is_void(keys[-1], legend) else None


def _collect_palette_entries(masks: Sequence[MaskStatistics]) -> set[tuple[int, int]]:
    return {pair for mask in masks if mask.colors for pair in zip(mask.keys, mask.colors, strict=True)}


def _find_shared_palette(masks: Sequence[MaskStatistics]) -> dict[int, int] | None:
    """Returns the color key of each palette index, or None unless the indices have the same meaning in all `masks`."""
    palette_entries = _collect_palette_entries(masks)
    palette = dict(palette_entries)
    non_palette_keys = {key for mask in masks if mask.colors is None for key in mask.keys}
    palette_colors = set(palette.values())
    are_indices = all(key < 256 and (palette.get(key) == key or key not in palette_colors) for key in non_palette_keys)
    levels = [color for _, color in sorted(palette_entries)]  # a PNG optimizer may put white before black
    is_reordered = not any(map(is_color_key, levels)) and levels != sorted(levels)
    return palette if len(palette_entries) == len(palette) > 0 and are_indices and not is_reordered else None


def _parse_mask_value(value: object) -> tuple[int, bool] | None:
    """Returns the key of a number, `#e0e0c0` or `(224, 224, 192)`, and whether `value` is written as a color."""
    text = str(value).strip().strip("()[]")
    if re.fullmatch(r"-?\d+", text):
        return int(text), False
    if match := re.fullmatch(r"#?([0-9a-fA-F]{6})", text):
        return int(pack_colors(list(bytes.fromhex(match[1])))), True
    channels = re.split(r"[\s,]+", text)
    if len(channels) == 3 and all(channel.isdecimal() and int(channel) < 256 for channel in channels):
        return int(pack_colors(list(map(int, channels)))), True
    return None


def _create_ignore_label_error(value: object, legend: Legend) -> UserError:
    names = f", or one of the classes {format_name_list(legend.values(), 40)}" if legend else ""
    return UserError(f"For masks, data.ignore_label must be a number or a color such as #e0e0c0{names}, not {value!r}.")
