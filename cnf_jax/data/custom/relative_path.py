"""Interprets the directories in a file's path as its split and its class."""

from collections.abc import Sequence
from typing import NamedTuple

from cnf_jax.data.custom.names import get_class_key, normalize_name, parse_split_name, remove_suffix

_UNLABELED_DIRECTORIES = ("images", "test", "unknown", "unlabeled", "unlabelled")


class RelativePath(NamedTuple):
    """A path relative to the data directory."""

    name: str
    split: str | None
    directories: tuple[str, ...]
    split_depth: int | None  # the depth of the data set's split directories, if it has any

    @property
    def stem(self) -> str:
        return normalize_name(remove_suffix(self.name.rpartition("/")[2]))

    @property
    def is_outside_splits(self) -> bool:
        """Whether the file is in a sibling of the split directories, such as `to_predict/` next to `train/`."""
        return self.split is None and self.split_depth is not None and self.split_depth < len(self.directories)

    @property
    def non_split_directories(self) -> tuple[str, ...]:
        """The directories without the split directory, which archives often repeat, as in `train/train/cat`."""
        if self.split is None or (depth := self.split_depth) is None:
            return self.directories
        is_repeated = self.directories[depth + 1 : -1][:1] == self.directories[depth : depth + 1]
        return self.directories[:depth] + self.directories[depth + 1 + is_repeated :]

    def may_be_unlabeled(self, class_directory: str) -> bool:
        """Returns whether `class_directory` may hold the unlabeled test set of a competition, as `test/images` does."""
        return self.split == "test" and normalize_name(class_directory) in _UNLABELED_DIRECTORIES


def parse_path(name: str, split_depth: int | None) -> RelativePath:
    directories = tuple(name.split("/")[:-1])
    has_split = split_depth is not None and split_depth < len(directories)
    split = parse_split_name(directories[split_depth or 0]) if has_split else None
    return RelativePath(name, split, directories, split_depth)


def parse_paths(names: Sequence[str]) -> list[RelativePath]:
    split_depth = _find_split_depth({tuple(name.split("/")[:-1]) for name in names})
    return [parse_path(name, split_depth) for name in names]


def remove_files(files: list[RelativePath], removed_files: list[RelativePath]) -> list[RelativePath]:
    """Returns the other `files`, parsed again, since removed directories may have prevented the detection of splits."""
    removed_names = {file.name for file in removed_files}
    return parse_paths([file.name for file in files if file.name not in removed_names]) if removed_files else files


def _find_split_depth(paths: set[tuple[str, ...]]) -> int | None:
    """Returns the first depth at which most directories name splits. A single `train` next to `bus` is a class."""
    for depth in range(max(map(len, paths), default=0)):
        splits = [parse_split_name(name) for name in {path[depth] for path in paths if len(path) > depth}]
        if len(set(splits) - {None}) > 1 and 2 * splits.count(None) <= len(splits):
            return depth
    return None


def infer_directory_labels(files: Sequence[RelativePath]) -> dict[str, str]:
    """Maps the name of each file in a class directory to its label: the first directory that not all `files` share."""
    class_root = find_class_root(files)
    labels = {file.name: get_class_directory(file, class_root) for file in files}
    training_keys = {get_class_key(labels[file.name]) for file in files if file.split in ("train", None)}
    for file in files:
        if file.may_be_unlabeled(label := labels[file.name]) and normalize_name(label) not in training_keys:
            labels[file.name] = ""
    return {name: label for name, label in labels.items() if label}


def find_class_root(files: Sequence[RelativePath]) -> tuple[str, ...]:
    """Returns the directories above the class directories, without the split directory."""
    paths, depth = {file.non_split_directories for file in files if not file.is_outside_splits} - {()}, 0
    while len({path[: depth + 1] for path in paths}) == 1 and any(len(path) > depth + 1 for path in paths):
        paths, depth = {path for path in paths if len(path) > depth + 1}, depth + 1
    return min(paths, default=())[:depth]


def get_class_directory(file: RelativePath, class_root: tuple[str, ...]) -> str:
    """Returns the directory of `file` directly below `class_root`, or an empty string if there is none."""
    directories, depth = () if file.is_outside_splits else file.non_split_directories, len(class_root)
    return directories[depth] if len(directories) > depth and directories[:depth] == class_root else ""
