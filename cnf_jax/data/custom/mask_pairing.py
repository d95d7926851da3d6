"""Pairs masks with images whose paths differ in arbitrary words, such as `img_dir/1.jpg` and `ann_dir/1_manual.png`."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import takewhile

from cnf_jax.data.custom.names import split_words
from cnf_jax.data.custom.relative_path import RelativePath

_MASK_WORD = re.compile(r"mask|label|annot|segment|groundtruth|^(ann|anno|anns|gt|gts|gtfine|seg|segs|truth|trimaps?)$")

Tokens = tuple[str, ...]
_Key = tuple[Tokens, Tokens]  # the tokens of the directories and of the stem


@functools.lru_cache(maxsize=4096)
def split_tokens(name: str) -> Tokens:
    """Returns the words and numbers of `name`, without leading zeros."""
    runs = re.findall(r"\d+|\D+", name)
    return tuple(token for run in runs for token in ([str(int(run))] if run.isdecimal() else split_words(run)))


def list_words(file: RelativePath) -> list[str]:
    return [token for name in (*file.directories, file.stem) for token in split_tokens(name) if token.isalpha()]


def has_mask_word(file: RelativePath) -> bool:
    return any(map(_MASK_WORD.search, list_words(file)))


def find_sidecars(candidates: Sequence[RelativePath], images: Sequence[RelativePath]) -> dict[str, RelativePath]:
    """Maps each candidate's name to the image in its directory whose stem is the longest prefix of its own stem."""
    images_by_stem = defaultdict(list)
    for image in images:
        images_by_stem[image.directories, image.stem].append(image)
    sidecars = {}
    for file in candidates:
        stem = file.stem
        ends = [len(stem), *reversed([match.start() for match in re.finditer(r"[-_. ]|(?<=\d)\D", stem)])]
        siblings = (image for end in ends for image in images_by_stem.get((file.directories, stem[:end]), ()))
        if sibling := next((image for image in siblings if image != file), None):
            sidecars[file.name] = sibling
    return sidecars


def pair_masks(images: Sequence[RelativePath], masks: Sequence[RelativePath]) -> dict[str, RelativePath]:
    """Maps the name of each mask that matches exactly one of `images` to that image, which may have several masks."""
    image_words, mask_words = _find_exclusive_words(images, masks), _find_exclusive_words(masks, images)
    mask_series = defaultdict(list)  # such as SegmentationClass/ and SegmentationObject/
    for mask in masks:
        mask_series[frozenset(mask_words.intersection(list_words(mask)))].append(mask)
    shared_tokens = _list_directory_tokens(images) & _list_directory_tokens(masks)
    image_keys = _compute_pairing_keys(images, shared_tokens, image_words | mask_words)
    images_by_key = [_index_unique_keys(keys, images) for keys in image_keys]
    pairs: dict[str, RelativePath] = {}
    for series in mask_series.values() if len(mask_series) <= 16 else [list(masks)]:
        mask_keys = _compute_pairing_keys(series, shared_tokens, image_words | mask_words)
        matchings = [
            {mask.name: lookup[key] for mask, key in zip(series, keys, strict=True) if key in lookup}
            for lookup, keys in zip(images_by_key, mask_keys, strict=True)
        ]
        best_matching = max([find_sidecars(series, images), *matchings], key=len)
        pairs |= best_matching
    return pairs


def _compute_pairing_keys(
    files: Sequence[RelativePath], shared_tokens: set[str], exclusive_words: set[str]
) -> list[list[_Key]]:
    """Returns three lists of keys: of whole stems, without `exclusive_words`, and also without common affixes."""
    directories = [
        tuple(token for name in file.directories for token in split_tokens(name) if token in shared_tokens)
        for file in files
    ]
    whole_stems = [split_tokens(file.stem) for file in files]
    shared_stems = [tuple(token for token in stem if token not in exclusive_words) for stem in whole_stems]
    start = _count_common_tokens(shared_stems)
    suffix_length = _count_common_tokens([stem[start:][::-1] for stem in shared_stems])
    varying_stems = [stem[start : len(stem) - suffix_length] for stem in shared_stems]
    return [list(zip(directories, stems, strict=True)) for stems in (whole_stems, shared_stems, varying_stems)]


def _index_unique_keys(keys: list[_Key], files: Sequence[RelativePath]) -> dict[_Key, RelativePath]:
    counts = Counter(keys)
    return {key: file for key, file in zip(keys, files, strict=True) if counts[key] == 1 and any(key)}


def _count_common_tokens(stems: Sequence[Tokens]) -> int:
    """Returns the length of the common prefix of `stems`."""
    return sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, zip(*stems, strict=False)))


def _find_exclusive_words(files: Sequence[RelativePath], other_files: Sequence[RelativePath]) -> set[str]:
    """Returns the words that occur in several of `files` and in none of `other_files`. A unique word is an id."""
    counts = Counter(word for file in files for word in set(list_words(file)))
    return {word for word, count in counts.items() if count > 1}.difference(*map(list_words, other_files))


def _list_directory_tokens(files: Sequence[RelativePath]) -> set[str]:
    return {token for name in {name for file in files for name in file.directories} for token in split_tokens(name)}
