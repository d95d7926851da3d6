"""The layout of stacked arrays in .npz or .npy files, with the array names of Keras or MedMNIST."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cnf_jax.data.custom.config import CustomDataConfig
from cnf_jax.data.custom.label_validation import MULTILABEL, MULTILABEL_ADVICE
from cnf_jax.data.custom.layouts.base import ALL_TASKS, DataSource, Layout, Match
from cnf_jax.data.custom.manifest import ArrayRow, Entry, Manifest
from cnf_jax.data.custom.names import (
    format_name_list,
    get_class_key,
    normalize_name,
    parse_split_name,
    remove_split_words,
)
from cnf_jax.data.dataset import create_numbered_names
from cnf_jax.data.file import File, create_file_error, read_bytes
from cnf_jax.data.formats.base import DecodeOptions
from cnf_jax.data.formats.numpy_array import decode_array, list_npz_keys, map_npy, read_npz
from cnf_jax.data.formats.registry import ExampleSource
from cnf_jax.data.formats.series import Series, trim_padding
from cnf_jax.errors import UserError

_ROLE_PATTERNS = {
    "input": re.compile(r"x|data|(time)?series|(image|img|input|volume|signal)s?"),
    "target": re.compile(r"y|(label|target)s?"),
    "mask": re.compile(r"masks?"),
}
_MAX_STACK_FILES = 20
_ADVICE = (
    "Expected inputs and targets, such as x_train and y_train, train_images and train_labels, or images and masks."
)


class _NamedArray(NamedTuple):
    name: str
    array: np.ndarray


_ArraysByRole = dict[str, _NamedArray]


def get_array_role(name: str) -> str | None:
    """Returns "input", "target" or "mask" for the conventional name of a stack, such as `X_train`, and else None."""
    return None if re.search(r"\d", name) else _get_role(name, {})


def list_companion_files(path: Path) -> list[str]:
    """Returns the names of the .npy files next to `path` that have the same split, such as its labels."""
    siblings = (sibling for sibling in path.parent.iterdir() if sibling.suffix.lower() == ".npy")
    return sorted(sibling.name for sibling in siblings if parse_split_name(sibling.stem) == parse_split_name(path.stem))


def create_row_source(
    stack: np.ndarray, index: int, name: str, rank: int | None, channels: int | None
) -> ExampleSource:
    """Returns the source of `stack[index]`. A series that is padded with NaN is trimmed."""
    row = stack[index]
    if row.dtype.kind == "f" and row.size and np.isnan(row.flat[-1]):
        values = decode_array(row, DecodeOptions(rank, channels=channels)).image_data.pixels
        if values.ndim == 2 and not np.isnan(trimmed_values := trim_padding(values)).any():
            return Series(trimmed_values, name)
    return ArrayRow(stack, index, name)


def _list_array_files(source: DataSource) -> list[str]:
    """Returns the .npz files, or else the .npy files if they are a stack of inputs and its targets."""
    if (names := source.file_index.find_by_suffix(".npz")) and not source.media_files:
        return names
    if len(source.media_files) > _MAX_STACK_FILES:
        return []
    config, stems = source.config, {name: Path(name).stem for name in source.file_index.find_by_suffix(".npy")}
    configured_names = _get_configured_names(config, config.parse_label_columns(stems.values()))
    roles = {name: role for name, stem in stems.items() if (role := _get_role(stem, configured_names))}
    keys = {(_parse_file_split(Path(name)), role) for name, role in roles.items()}
    has_single_images = any(remove_split_words(stems[name]) in ("image", "img", "volume") for name in roles)
    is_stack = {"input", "target"} <= set(roles.values()) and len(keys) == len(roles) and not has_single_images
    return list(roles) if is_stack and 2 * len(roles) >= len(stems) else []


def _parse_file_split(path: Path) -> str | None:
    return parse_split_name(path.stem) or parse_split_name(path.parent.name)


def _match_source(source: DataSource) -> Match | None:
    names = _list_array_files(source)
    return Match(format_name_list(names), f"data.dir={names[0]}") if names else None


def _build_manifest(source: DataSource) -> Manifest:
    config = source.config
    root, names = source.file_index.root, _list_array_files(source)
    paths = [root / name for name in names]
    is_npz = names[0].lower().endswith(".npz")
    arrays_by_split, target_names = _read_arrays(paths, config) if is_npz else _map_arrays(root, names, config)
    manifest = Manifest([], label_column=",".join(target_names), delimiter=",", is_array_backed=True)
    targets_by_split = {}
    for split, arrays in arrays_by_split.items():
        if set(arrays) == {"input"} and split == "test":
            manifest.note_skipped([arrays["input"].name], "array without targets")
        else:
            targets_by_split[split] = _select_targets(paths[0], arrays, target_names, config)
    if _is_multilabel(paths[0], [(arrays_by_split[key], each) for key, each in targets_by_split.items()], config):
        manifest.task_name = MULTILABEL
    else:
        task_names = {
            _infer_task(paths[0], arrays_by_split[key], each, config) for key, each in targets_by_split.items()
        }
        manifest.task_name = next(filter(task_names.__contains__, ("segmentation", "regression")), None)
    shapes = {array.shape[1:] or (1,) for _, array in targets_by_split.values()}
    if manifest.task_name in ("regression", MULTILABEL) and len(shapes) > 1:
        cause = " and ".join(f"{name} has shape {array.shape}" for name, array in targets_by_split.values())
        raise create_file_error(paths[0], cause, "Each split needs the same number of values per example.")
    for split, targets in targets_by_split.items():
        _add_entries(manifest, split, arrays_by_split[split], targets, config)
    if not manifest.entries:
        raise create_file_error(paths[0], "it has no examples under a known array name", _ADVICE)
    if shapes == {(len(target_names),)}:
        manifest.value_names = target_names
    if manifest.task_name == MULTILABEL and shapes != {(1,)}:
        manifest.class_names = manifest.value_names or create_numbered_names(*shapes.pop())
    return manifest


def _read_arrays(
    paths: list[Path], config: CustomDataConfig
) -> tuple[dict[str | None, _ArraysByRole], tuple[str, ...]]:
    """Returns the arrays by split and role, and the array names in `config.label_column`."""
    arrays_by_split: dict[str | None, _ArraysByRole] = defaultdict(dict)
    for path in paths:
        file = File(path, read_bytes(path))
        keys = list_npz_keys(file)
        target_names = config.parse_label_columns(keys)
        configured_names = _get_configured_names(config, target_names)
        roles = {key: role for key in keys if (role := _get_role(key, configured_names))}
        for key, array in read_npz(file, list(roles)).items():
            split = parse_split_name(key) or (parse_split_name(path.stem) if len(paths) > 1 else None)
            name = key if len(paths) == 1 else f"{path.name}:{key}"
            first_name = arrays_by_split[split].setdefault(roles[key], _NamedArray(name, array)).name
            if first_name != name:
                raise UserError(f"{path} is ambiguous: {first_name} and {name} could both be the {roles[key]} array.")
    return arrays_by_split, target_names


def _map_arrays(
    root: Path, names: list[str], config: CustomDataConfig
) -> tuple[dict[str | None, _ArraysByRole], tuple[str, ...]]:
    """Returns the result of `_read_arrays` for the .npy files `names`."""
    arrays_by_split: dict[str | None, _ArraysByRole] = defaultdict(dict)
    target_names = config.parse_label_columns([Path(name).stem for name in names])
    for name in names:
        if role := _get_role(Path(name).stem, _get_configured_names(config, target_names)):
            arrays_by_split[_parse_file_split(Path(name))][role] = _NamedArray(name, map_npy(root / name))
    return arrays_by_split, target_names


def _get_configured_names(config: CustomDataConfig, target_names: tuple[str, ...]) -> dict[str, str | None]:
    return {"input": config.file_column, **_get_target_roles(target_names), "group": config.groups}


def _get_target_roles(target_names: tuple[str, ...]) -> dict[str, str]:
    """Maps the roles `target`, `target 2` and so on to `target_names`."""
    return {f"target {index + 1}" if index else "target": name for index, name in enumerate(target_names)}


def _get_role(key: str, configured_names: dict[str, str | None]) -> str | None:
    word = remove_split_words(key)
    for role, name in configured_names.items():
        if name is not None and normalize_name(name) in (word, normalize_name(key)):
            return role
    roles = (role for role, pattern in _ROLE_PATTERNS.items() if pattern.fullmatch(word))
    return next((role for role in roles if not configured_names.get(role)), None)


def _select_targets(
    path: Path, arrays: _ArraysByRole, target_names: tuple[str, ...], config: CustomDataConfig
) -> _NamedArray:
    """Validates the `arrays` of one split, and returns their labels, masks or stacked values."""
    array_list = format_name_list(name for name, _ in arrays.values())
    if "input" not in arrays or not arrays.keys() & {"target", "mask"}:
        raise create_file_error(path, f"it has no counterpart for {array_list}", _ADVICE)
    missing_names = [name for role, name in _get_target_roles(target_names).items() if role not in arrays]
    if missing_names and len(target_names) > 1:
        raise create_file_error(path, f"it has no array {missing_names[0]} for {array_list}", "Fix data.label_column.")
    if "mask" in arrays and "target" in arrays and config.task is None:
        raise UserError(f"{path} has both labels and masks. Set data.task to classification or segmentation.")
    input_name, inputs = arrays["input"]
    for role, (name, array) in arrays.items():
        if inputs.ndim < 2 or array.shape[:1] != inputs.shape[:1]:
            cause = f"{input_name} has shape {inputs.shape}, and {name} has shape {array.shape}"
            raise create_file_error(path, cause, "Each array needs one row per example.")
        if role.startswith("target") and len(target_names) > 1 and array.shape[1:] not in ((), (1,)):
            advice = "With several names in data.label_column, each array needs one value per example."
            raise create_file_error(path, f"{name} has shape {array.shape}", advice)
    if len(target_names) > 1:
        columns = [arrays[role] for role in _get_target_roles(target_names)]
        return _NamedArray(",".join(name for name, _ in columns), np.column_stack([array for _, array in columns]))
    uses_masks = "mask" in arrays and ("target" not in arrays or config.task == "segmentation")
    return arrays["mask" if uses_masks else "target"]


def _is_multilabel(path: Path, splits: list[tuple[_ArraysByRole, _NamedArray]], config: CustomDataConfig) -> bool:
    """Returns whether that is `config.task`, or else whether all targets are flags and a row has several classes."""
    mask_arrays = [targets for arrays, targets in splits if "target" not in arrays or targets.array.ndim > 2]
    if config.task == MULTILABEL and mask_arrays:
        name, array = mask_arrays[0]
        advice = "data.task=multilabel expects an array such as y, of shape [examples, classes]."
        raise create_file_error(path, f"{name} contains masks of shape {array.shape}", advice)
    if config.task is not None or mask_arrays:
        return config.task == MULTILABEL
    matrices = [array for _, (_, array) in splits]
    if not all(array.ndim == 2 and array.dtype.kind in "biuf" for array in matrices):
        return False
    are_flags = all((np.isin(array, (0, 1)) | np.isnan(array)).all() for array in matrices)
    return are_flags and any(((array == 1).sum(1) > 1).any() for array in matrices)


def _infer_task(path: Path, arrays: _ArraysByRole, targets: _NamedArray, config: CustomDataConfig) -> str | None:
    """Returns the task that `targets` imply, or None for labels that may be classes or numbers."""
    name, array = targets
    if "target" not in arrays or array.ndim > 2 or config.task == "segmentation":
        if config.task == "regression":
            advice = "data.task=regression expects an array such as y, of shape [examples] or [examples, values]."
            raise create_file_error(path, f"{name} contains masks of shape {array.shape}", advice)
        return "segmentation"
    if config.task == "regression":
        return "regression"
    numbers = array[np.isfinite(array)] if array.dtype.kind == "f" else array
    if array.size == len(array):
        return "regression" if config.task is None and array.dtype.kind == "f" and (numbers % 1).any() else None
    is_binary = np.isin(numbers, (0, 1)).all()
    if is_binary and (array.sum(1) == 1).all():
        return None
    if is_binary or config.task is not None or (array.dtype.kind != "f" and "target 2" not in arrays):
        advice = f"{MULTILABEL_ADVICE} For numeric targets, set data.task=regression."
        raise create_file_error(path, f"{name} gives an example several labels, or none", advice)
    return "regression"


def _add_entries(
    manifest: Manifest, split: str | None, arrays: _ArraysByRole, targets: _NamedArray, config: CustomDataConfig
) -> None:
    input_name, inputs = arrays["input"]
    groups = [get_class_key(str(group)) for group in arrays["group"].array.ravel()] if "group" in arrays else None
    unlabeled_names = []
    for index, target in enumerate(targets.array):
        name, location = f"{input_name}[{index}]", f"{targets.name}[{index}]"
        group = groups[index] if groups else None
        row_source = create_row_source(inputs, index, name, config.rank, config.channels)
        entry = Entry(name, row_source, split=split, group=group, location=location)
        if manifest.task_name == "segmentation":
            manifest.entries.append(entry._replace(mask=ArrayRow(targets.array, index, location)))
        elif manifest.task_name in ("regression", MULTILABEL):
            manifest.entries.append(entry._replace(values=tuple(map(_decode_scalar, target.ravel()))))
        elif target.dtype.kind != "f" or np.isfinite(target).all():
            manifest.entries.append(entry._replace(label=_format_label(target.ravel())))
        elif np.isnan(target).any():
            unlabeled_names.append(name)
        else:
            manifest.errors.append(f"{location} is infinite; expected a finite number.")
    manifest.note_skipped(unlabeled_names, "example(s) whose target is NaN")


def _decode_scalar(scalar: np.generic) -> str | float:
    value = scalar.item()
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _format_label(target: np.ndarray) -> str:
    """Returns the text of a label that is a single element or a one-hot row."""
    if len(target) > 1:
        return str(target.argmax())
    if target.dtype.kind in "bf":
        return str(target[0] if target[0] % 1 else int(target[0]))
    return str(_decode_scalar(target[0]))


LAYOUT = Layout(
    "an .npz file of inputs and targets, or X.npy with y.npy", (*ALL_TASKS, MULTILABEL), _match_source, _build_manifest
)
