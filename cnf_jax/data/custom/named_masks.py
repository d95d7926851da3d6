"""Identifies masks by conventional names, such as `masks/1.png` or `1_mask.png`, and finds their images."""

import functools
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import dropwhile
from typing import NamedTuple

from cnf_jax.data.custom.config import CustomDataConfig
from cnf_jax.data.custom.names import normalize_name, remove_split_words
from cnf_jax.data.custom.relative_path import RelativePath

_IMAGE_DIRECTORY = re.compile(r"(jpeg)?(image|img|input|photo|volume)s?|raw")
_MASK_DIRECTORY = re.compile(r"(mask|label|annotation|seg|segmentation|gt|groundtruth|trimap)s?")
_MASK_HINT = re.compile(r"mask|labels|annot(ation|s?$)|^anndir|segmentation|groundtruth")
_IMAGE_WORD = r"(?:image|img|input|photo|volume|frame|scan|slice|tile)s?|raw"
_MASK_WORD = r"masks?|labels?|seg|segmentation|gt"
_MASK_SUFFIX = re.compile(rf"[-_. ]({_MASK_WORD})$")
_MASK_STEM = re.compile(rf"(?<![a-z])({_MASK_WORD})(?![a-z])")
_ROLE_WORD = re.compile(f"{_IMAGE_WORD}|{_MASK_WORD}")

PairKey = tuple[str | None, tuple[str, ...], str]  # the split, the directories that name no role, and the stem


class ImagesAndMasks(NamedTuple):
    images: list[RelativePath]
    masks: list[RelativePath]


def find_named_masks(files: Sequence[RelativePath], config: CustomDataConfig) -> ImagesAndMasks:
    """Partitions `files` by their names. There are no masks if the names are inconclusive, as `mask/`, `no_mask/`."""
    has_label_keys = config.labels is not None or config.label_column is not None
    allow_different_stems = config.task == "segmentation" or (config.task is None and not has_label_keys)
    partition = _partition_by_role(files, allow_different_stems)
    if not partition and config.task in (None, "segmentation"):
        partition = _partition_by_directory_hint(files, allow_different_stems)
    return partition or ImagesAndMasks(list(files), [])


def _partition_by_role(files: Sequence[RelativePath], allow_different_stems: bool) -> ImagesAndMasks | None:
    masks = [file for file in files if _get_role(file) == "mask"]
    if masks and (images := [file for file in files if _get_role(file) == "image"]):
        return ImagesAndMasks(images, masks)
    masks = masks or [file for file in files if _MASK_SUFFIX.search(file.stem)]
    if not masks and allow_different_stems:
        masks = [file for file in files if _MASK_STEM.search(file.stem)]
        masks = masks if 3 * len(masks) > len(files) else []  # a few photographs may be named `label_1.jpg`
    if not masks:
        return None
    images = sorted(set(files) - set(masks), key=lambda file: file.name)
    return ImagesAndMasks(images, masks) if _are_paired(images, masks, allow_different_stems) else None


def _partition_by_directory_hint(files: Sequence[RelativePath], allow_different_stems: bool) -> ImagesAndMasks | None:
    """Handles two directories of equal stems, one of which mentions masks, such as `frames/` and `binary_masks/`."""
    kinds = {name: remove_split_words(name) for name in {file.directories[-1] for file in files if file.directories}}
    mask_kinds = {kind for kind in kinds.values() if _MASK_HINT.search(kind)}
    if len(set(kinds.values())) != 2 or len(mask_kinds) != 1:
        return None
    files_by_role: dict[str, list[RelativePath]] = {"images": [], "masks": []}
    for file in files:
        if file.directories:
            role = "masks" if kinds[file.directories[-1]] in mask_kinds else "images"
            files_by_role[role].append(file._replace(directories=(*file.directories[:-1], role)))
    partition = ImagesAndMasks(**files_by_role)
    return partition if _are_paired(*partition, allow_different_stems) else None


def _are_paired(images: list[RelativePath], masks: list[RelativePath], allow_different_stems: bool) -> bool:
    """Returns whether most `masks` match exactly one of `images`.

    Directories that could be classes must share their stems: `mask/mask_1.jpg` is not the mask of `face/1.jpg`.
    """
    image_parents, mask_parents = ({file.name.rpartition("/")[0] for file in files} for files in (images, masks))
    may_be_classes = image_parents.isdisjoint(mask_parents) and not any(
        re.fullmatch(_IMAGE_WORD, remove_split_words(parent.rpartition("/")[2])) for parent in image_parents
    )
    paired_count = sum(
        len(keys) == 1 and ((allow_different_stems and not may_be_classes) or mask.stem.startswith(keys[0][2]))
        for mask, keys in zip(masks, find_image_keys(masks, images, match_by_number=False), strict=True)
    )
    return 2 * paired_count > len(masks)


def find_image_keys(
    masks: Sequence[RelativePath], images: Sequence[RelativePath], match_by_number: bool
) -> list[list[PairKey]]:
    """Returns the keys of the candidate images of each mask. `match_by_number` also matches `mask_1` to `cell_1`."""
    image_keys = set(map(get_pair_key, images))
    keys_by_tokens: dict[tuple[object, ...], list[PairKey]] = defaultdict(list)
    for split, directories, stem in image_keys:
        tokens = _remove_role_words(stem)
        for variant in {tokens, tuple(dropwhile(str.isalpha, tokens)) if match_by_number else tokens}:
            keys_by_tokens[split, directories, variant].append((split, directories, stem))

    def find_candidates(split: str | None, directories: tuple[str, ...], stem: str) -> list[PairKey]:
        # `_L` is CamVid's suffix. It does not identify a mask, since it also means "left".
        keys = ((split, directories, name) for name in (stem, _MASK_SUFFIX.sub("", stem), stem.removesuffix("_l")))
        exact_keys = [key for key in keys if key in image_keys]
        return exact_keys[:1] or sorted(keys_by_tokens[split, directories, _remove_role_words(stem)])

    return [find_candidates(*get_pair_key(mask)) for mask in masks]


def get_pair_key(file: RelativePath) -> PairKey:
    directories = tuple(normalize_name(name) for name in file.non_split_directories if not _get_directory_role(name))
    return file.split, directories, file.stem


@functools.lru_cache(maxsize=4096)
def _get_directory_role(name: str) -> str | None:
    word = remove_split_words(name)
    return "mask" if _MASK_DIRECTORY.fullmatch(word) else "image" if _IMAGE_DIRECTORY.fullmatch(word) else None


def _get_role(file: RelativePath) -> str | None:
    return next(filter(None, map(_get_directory_role, reversed(file.directories))), None)


def _remove_role_words(stem: str) -> tuple[str, ...]:
    """Returns the words and numbers of `stem` without those that name a role, so `img_1` equals `mask_1`."""
    return tuple(token for token in re.findall(r"\d+|[^\W\d_]+", stem) if not _ROLE_WORD.fullmatch(token))
