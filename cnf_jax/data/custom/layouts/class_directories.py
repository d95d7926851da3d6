"""The layout with one directory per class or per numeric value, with or without split directories."""

import re
from collections import defaultdict
from collections.abc import Sequence

from cnf_jax.data.custom.layouts.base import LABEL_TASKS, DataSource, Layout, Match, format_suffix_counts
from cnf_jax.data.custom.manifest import Entry, Manifest
from cnf_jax.data.custom.names import format_name_list, get_class_key, normalize_name, parse_split_name
from cnf_jax.data.custom.number_parsing import parse_number
from cnf_jax.data.custom.relative_path import RelativePath, find_class_root, get_class_directory, parse_path
from cnf_jax.data.formats.unsupported import describe_unsupported_files
from cnf_jax.errors import UserError

_CLASS_ROOT_NAME = re.compile(r"data(set)?$|images$|photos$|^data")
_FORMAT_NAME = re.compile(r"(dicom|dcm|nifti|nii)s?([_ -]?(files|series))?", re.IGNORECASE)


def _match_source(source: DataSource) -> Match | None:
    labels = set(source.directory_labels.values())
    if not labels or (source.config.task == "regression" and not any(map(parse_number, labels))):
        return None
    if source.config.labels is None and all(map(_FORMAT_NAME.fullmatch, labels)):
        return None
    return Match(format_name_list(sorted(labels), 5), "data.labels=folders")


def _build_manifest(source: DataSource) -> Manifest:
    (files, masks), labels = source.partition_for_labels, source.directory_labels
    if source.config.labels is None:
        _require_unambiguous_class_root(files)
    manifest = Manifest([])
    for file in files:
        if label := labels.get(file.name):
            path = source.file_index.get_path(file.name)
            manifest.entries.append(Entry(file.name, path, label, split=file.split, location="A directory name"))
    unlabeled_names = [file.name for file in files if file.name not in labels]
    manifest.note_skipped(unlabeled_names, "file(s) outside the class and split directories")
    manifest.note_skipped([mask.name for mask in masks], "mask(s)")
    for name in _find_empty_classes(source):
        path = source.file_index.get_path(name)
        if file_names := [file for file in source.file_index.files if file.startswith(f"{name}/")]:
            causes = describe_unsupported_files(file_names) or [f"It has only {format_suffix_counts(file_names)}."]
            manifest.errors.append(" ".join([f"The directory {path} has no file in a supported format.", *causes]))
        else:
            manifest.errors.append(f"The class directory {path} is empty. Add examples or remove it.")
    return source.complete_manifest(manifest)


def _find_empty_classes(source: DataSource) -> list[str]:
    files, masks = source.partition_for_labels
    mask_directories = _list_directories(masks) - _list_directories(files) if source.detected_masks else set()
    class_root, class_keys = find_class_root(files), set(map(get_class_key, source.directory_labels.values()))
    empty_classes = []
    for name in source.file_index.directories:
        directory = parse_path(f"{name}/", files[0].split_depth)
        is_at_class_depth = len(directory.non_split_directories) == len(class_root) + 1
        label = get_class_directory(directory, class_root) if is_at_class_depth else ""
        is_unlabeled = directory.may_be_unlabeled(label)
        if label and get_class_key(label) not in class_keys and not is_unlabeled and name not in mask_directories:
            empty_classes.append(name)
    return empty_classes


def _list_directories(files: Sequence[RelativePath]) -> set[str]:
    return {"/".join(file.directories[: depth + 1]) for file in files for depth in range(len(file.directories))}


def _require_unambiguous_class_root(files: Sequence[RelativePath]) -> None:
    """Raises `UserError` if a class may be the parent of the real classes, as `PetImages/` is next to `samples/`."""
    class_root = find_class_root(files)
    subdirectories: dict[str, set[str]] = defaultdict(set)
    for file in files:
        if label := get_class_directory(file, class_root):
            subdirectories[label].update(file.non_split_directories[len(class_root) + 1 :][:1])
    for label, names in subdirectories.items():
        if len(names) > 1 and (parse_split_name(label) or _CLASS_ROOT_NAME.search(normalize_name(label))):
            raise UserError(
                f"The classes could be {format_name_list(sorted(subdirectories), 5)}, or the directories in {label}: "
                f"{format_name_list(sorted(names), 5)}. For the former, set data.labels=folders. For the latter, set "
                f"data.dir to {label}, or name its sibling directories as splits: train, val and test."
            )


LAYOUT = Layout("one directory per class, or per number for regression", LABEL_TASKS, _match_source, _build_manifest)
