"""Assigns examples to the train, validation and test splits: seeded, stratified, and without dividing a group.

scikit-learn's splitters reject a class with one example, and reshuffle all examples when one is added. Here the sort
key of a group is a hash of the seed and the group, so adding a group does not change the order of the others.
"""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from itertools import compress

import numpy as np

from cnf_jax.data.custom.config import CustomDataConfig
from cnf_jax.data.custom.header_scan import ScannedExample
from cnf_jax.data.custom.manifest import Manifest
from cnf_jax.data.custom.names import format_name_list, normalize_name
from cnf_jax.errors import UserError

Splits = dict[str, list[ScannedExample]]  # the non-empty splits, in the order train, validation, test
_Group = list[int]  # example indices


def apply_group_pattern(manifest: Manifest, pattern: str | None) -> None:
    """Sets each entry's group to the match of `pattern`, unless a column has already provided the groups.

    The file name is searched first, and then the whole path. A pattern with a slash applies only to the path.
    """
    if pattern is None or any(entry.group for entry in manifest.entries):
        return
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise UserError(f"data.groups={pattern} is neither a column nor a regular expression: {error}.") from error
    unmatched_names = []
    for index, entry in enumerate(manifest.entries):
        file_name_match = None if "/" in pattern else regex.search(entry.name.rpartition("/")[2])
        if match := file_name_match or regex.search(entry.name):
            manifest.entries[index] = entry._replace(group=normalize_name("/".join(match.groups("")) or match[0]))
        else:
            unmatched_names.append(entry.name)
    if unmatched_names:
        raise UserError(
            f"data.groups={pattern} is not a column, and does not match {format_name_list(unmatched_names)}."
        )


def compute_splits(
    examples: list[ScannedExample], strata: list[int], config: CustomDataConfig, notes: list[str], merge_strata: bool
) -> Splits:
    """Divides `examples` into splits, without those whose input has a copy in another split.

    `merge_strata` allows unstratified splits if the strata are too small to yield a test set.
    """
    source_splits = [example.entry.split for example in examples]
    if len(set(source_splits)) == 1:  # a single table or directory does not define splits, whatever its name
        source_splits = [None] * len(examples)
    groups = [example.group for example in examples]
    splits = assign_splits(source_splits, groups, strata, config)
    if "test" not in splits and (config.groups or merge_strata):  # each stratum has a single group
        splits = assign_splits(source_splits, groups, [0] * len(strata), config)
    if "test" not in splits and not config.groups:  # the inputs of each stratum are all copies
        splits = assign_splits(source_splits, range(len(examples)), strata, config)
    if empty_splits := [split for split in ("train", "test") if split not in splits]:
        unit = "group(s)" if config.groups else "distinct example(s)"
        advice = "lower data.folds" if config.fold is not None else f"add a {empty_splits[0]}/ directory"
        raise UserError(
            f"The {empty_splits[0]} split is empty, since there are only {len(set(groups)):,} {unit}. "
            f"Add examples, or {advice}."
        )
    if config.groups:
        _require_undivided_groups(examples, splits)
    retained_splits = _remove_leaked_copies(examples, np.array(splits), np.array(strata), notes)
    if "validation" in source_splits and "test" not in source_splits:
        notes.append(
            "The data's validation split is used as the test set, and validation is taken from its train split."
        )
    if "validation" not in retained_splits and config.validation_share:
        notes.append("There are too few examples for a validation set.")
    members = {split: list(compress(examples, retained_splits == split)) for split in ("train", "validation", "test")}
    return {split: split_examples for split, split_examples in members.items() if split_examples}


def _require_undivided_groups(examples: Sequence[ScannedExample], splits: list[str]) -> None:
    training_groups = {example.group for example, split in zip(examples, splits, strict=True) if split == "train"}
    held_out_examples = [example for example, split in zip(examples, splits, strict=True) if split != "train"]
    if leaked_names := [example.entry.name for example in held_out_examples if example.group in training_groups]:
        raise UserError(
            f"The data's splits divide a group: {format_name_list(leaked_names)} share a group with training "
            "examples. Move them, or unset data.groups."
        )


def _remove_leaked_copies(
    examples: Sequence[ScannedExample], splits: np.ndarray, strata: np.ndarray, notes: list[str]
) -> np.ndarray:
    """Returns `splits`, with "" for the training copy of each held-out input.

    If its stratum would then be untrained, the held-out copy is removed instead. The held-out copies are kept, with a
    warning in `notes`, if the test set would otherwise be empty.
    """
    digests, is_training = np.array([example.digest for example in examples], np.uint64), splits == "train"
    is_copy = is_training & np.isin(digests, digests[~is_training])
    is_removed = is_copy & np.isin(strata, strata[is_training & ~is_copy])
    is_leaked = ~is_training & np.isin(digests, digests[is_copy & ~is_removed])
    has_other_tests = "test" in splits[~is_leaked]
    action = "Skipped" if has_other_tests else "The metrics will be too optimistic. Kept"
    for is_reported, template in (
        (is_removed, "Skipped {:,} training example(s) with a held-out copy: {}."),
        (is_leaked, action + " {:,} held-out example(s) with a training copy: {}."),
    ):
        if names := sorted(example.entry.name for example in compress(examples, is_reported)):
            notes.append(template.format(len(names), format_name_list(names)))
    return np.where(is_removed | (is_leaked & has_other_tests), "", splits)


def assign_splits(
    source_splits: Sequence[str | None], groups: Sequence[Hashable], strata: Sequence[int], config: CustomDataConfig
) -> list[str]:
    """Returns the split of each example. A split that `source_splits` lacks is taken from the training examples."""
    splits = [split or "train" for split in source_splits]
    if "test" not in splits:  # the source's validation split is kept out of model selection, so it can be the test set
        splits = ["test" if split == "validation" else split for split in splits]
    if config.fold is not None:
        splits = ["train" if split == "validation" else split for split in splits]
    all_fractions = {"test": config.test_share, "validation": config.validation_share}
    fractions = {split: fraction for split, fraction in all_fractions.items() if fraction and split not in splits}
    training_indices = [index for index, split in enumerate(splits) if split == "train"]
    fold_sizes = np.zeros(config.folds, int)
    for stratum_groups in _shuffle_groups(training_indices, groups, strata, config.split_seed):
        if config.fold is None:
            group_splits = _split_by_fractions(stratum_groups, fractions)
        else:
            group_splits = _split_by_folds(stratum_groups, list(fractions), config.fold, fold_sizes)
        for group, split in zip(stratum_groups, group_splits, strict=True):
            for index in group:
                splits[index] = split
    return splits


def _shuffle_groups(
    indices: list[int], groups: Sequence[Hashable], strata: Sequence[int], seed: int
) -> list[list[_Group]]:
    """Returns the groups of each stratum in seeded order. A group that spans strata belongs to the smallest one."""
    members: dict[Hashable, _Group] = defaultdict(list)
    for index in indices:
        members[groups[index]].append(index)
    stratum_sizes = Counter(strata[index] for index in indices)
    groups_by_stratum: dict[int, list[_Group]] = defaultdict(list)
    for key in sorted(members, key=lambda key: hashlib.sha256(ascii((seed, key)).encode()).digest()):
        _, stratum = min((stratum_sizes[strata[index]], strata[index]) for index in members[key])
        groups_by_stratum[stratum].append(members[key])
    return [groups_by_stratum[stratum] for stratum in sorted(groups_by_stratum)]


def _split_by_fractions(groups: list[_Group], fractions: dict[str, float]) -> list[str]:
    """Returns the split of each group. Train, test and validation each get one group, in that order of priority."""
    cumulative_sizes = np.cumsum(list(map(len, groups)))
    fractions = dict(list(fractions.items())[: len(groups) - 1])
    splits: list[str] = []
    for index, (split, fraction) in enumerate(fractions.items()):
        assigned_count = cumulative_sizes[len(splits) - 1] if splits else 0
        candidate_sizes = cumulative_sizes[len(splits) : len(groups) - (len(fractions) - index)] - assigned_count
        splits += [split] * (1 + int(np.abs(candidate_sizes - fraction * cumulative_sizes[-1]).argmin()))
    return splits + ["train"] * (len(groups) - len(splits))


def _split_by_folds(groups: list[_Group], held_out_splits: list[str], fold: int, fold_sizes: np.ndarray) -> list[str]:
    """Returns the split of each group. Over all values of `fold`, a group is in each of `held_out_splits` once.

    `fold_sizes` is updated in place, and balances the folds across strata.
    """
    split_by_fold = {(fold + offset) % len(fold_sizes): split for offset, split in enumerate(held_out_splits)}
    fold_order, added_sizes = np.argsort(fold_sizes, kind="stable").tolist(), [0] * len(fold_sizes)
    splits = [""] * len(groups)
    for index in sorted(range(len(groups)), key=lambda index: -len(groups[index])):
        smallest_fold = min(fold_order, key=added_sizes.__getitem__)
        added_sizes[smallest_fold] += len(groups[index])
        splits[index] = split_by_fold.get(smallest_fold, "train")
    fold_sizes += added_sizes
    for held_out_split in ("validation", "test"):  # even the smallest stratum needs a training group
        if "train" not in splits:
            splits = ["train" if split == held_out_split else split for split in splits]
    return splits
