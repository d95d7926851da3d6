"""Finds masks by their pixels, regardless of their file names, and distinguishes them from classes of drawings."""

import enum
import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cnf_jax.data.custom.file_index import FileIndex
from cnf_jax.data.custom.mask_pairing import find_sidecars, has_mask_word, list_words, pair_masks, split_tokens
from cnf_jax.data.custom.mask_validation import count_inner_pixels, find_edge_pixels
from cnf_jax.data.custom.parallel import map_in_parallel
from cnf_jax.data.custom.relative_path import RelativePath, infer_directory_labels, remove_files
from cnf_jax.data.formats.registry import AUDIO_SUFFIXES, decode_example, decode_file, read_header
from cnf_jax.data.mask_encoding import pack_colors
from cnf_jax.errors import UserError

_SAMPLE_FILE_COUNT = 48
_SAMPLE_PAIR_COUNT = 16
_MAX_SAMPLED_SIDE = 256
_MIN_JPEG_PIXEL_COUNT = 48 * 48  # in smaller images, a thick pen stroke resembles a flat region
_MAX_BLURRED_LEVELS = 5
_LEVEL_TOLERANCE = 11
_MAX_TEXTURE_VALUES = 4  # an image with so few values may be a mask even if its regions are thin
_MAX_FIRST_INDEX = 4
_MAX_INDEX_VALUE = 63  # an image of such values is nearly black, so it is not meant for display
_VISUALIZATION_WORD = re.compile(r"viz$|^vis$|visuali[sz]ation|overlay|preview")


class ContentType(enum.Enum):
    PHOTOGRAPH = enum.auto()  # or any other measurement, or a file that cannot be read
    REGIONS = enum.auto()  # a few values that fill areas: a mask, or a drawing
    BINARY = enum.auto()  # regions of black and white
    INDICES = enum.auto()  # regions of small values
    CONSTANT = enum.auto()


class _Content(NamedTuple):
    type: ContentType
    size: tuple[int, ...]


class DetectedMasks(NamedTuple):
    images: list[RelativePath]
    masks: list[RelativePath]
    image_by_mask: dict[str, RelativePath]  # by the mask's name
    is_certain: bool  # False if the masks could be drawings

    @property
    def confirmed_masks(self) -> list[RelativePath]:
        """The masks that are paired with an image, if `is_certain`."""
        return [mask for mask in self.masks if mask.name in self.image_by_mask] if self.is_certain else []


def detect_masks(file_index: FileIndex, files: list[RelativePath]) -> DetectedMasks | None:
    """Returns the images and masks among `files`, or None if no file resembles the mask of another."""
    masks, contents = _select_masks(file_index, files)
    images = remove_files(files, masks)
    if not (masks and images):
        return None
    images = [image for image in images if not any(map(_VISUALIZATION_WORD.search, list_words(image)))] or images
    image_by_mask = pair_masks(images, masks)
    pairs = [(image_by_mask[mask.name], mask) for mask in masks if mask.name in image_by_mask]
    type_counts = Counter(contents[mask.name].type for mask in masks)
    has_indices = 2 * type_counts[ContentType.INDICES] > len(masks) - type_counts[ContentType.CONSTANT]
    sidecars = find_sidecars(masks, images)
    sidecar_count = sum(contents[name].size == contents[image.name].size for name, image in sidecars.items())
    has_mask_names = 2 * max(sidecar_count, sum(map(has_mask_word, masks))) > len(masks)
    is_certain = has_indices or has_mask_names or are_aligned(file_index, pairs)
    if not is_certain and all(content.type is not ContentType.PHOTOGRAPH for content in contents.values()):
        return None  # black-and-white drawings among other drawings
    image_sizes = {contents[image.name].size for image in images if image.name in contents}
    have_image_sizes = 2 * sum(contents[mask.name].size in image_sizes for mask in masks) > len(masks)
    are_paired = len(set(image_by_mask.values())) >= 0.9 * max(len(images), len(masks))
    if not (is_certain or have_image_sizes or are_paired):
        return None
    return DetectedMasks(images, masks, image_by_mask, is_certain)


def select_masks_to_drop(files: Sequence[RelativePath], detected: DetectedMasks) -> list[RelativePath]:
    """Returns the masks to skip when the targets are labels. A directory that could be a class of drawings is kept."""
    if not detected.is_certain:
        return []
    labels = infer_directory_labels(files)
    image_labels = {labels.get(image.name) for image in detected.images}
    image_classes = set(infer_directory_labels(detected.images).values())
    has_other_classes = len(image_classes) > 1 or len(set(labels.values())) < 2
    return [
        mask
        for mask in detected.masks
        if labels.get(mask.name) in image_labels or (has_other_classes and mask.name in detected.image_by_mask)
    ]


def _select_masks(file_index: FileIndex, files: list[RelativePath]) -> tuple[list[RelativePath], dict[str, _Content]]:
    """Returns the `files` that resemble masks among photographs, and the content of each file by name.

    The result is empty unless a sample has both kinds, in which case all files are decoded. The mask paths must share
    a directory, word or suffix that the photographs lack, which excludes drawings that are mixed with photographs.
    """
    files = [file for file in files if not file.name.lower().endswith(AUDIO_SUFFIXES)]
    sidecars, generator = find_sidecars(files, files), random.Random(0)
    likely_masks = [file for file in files if file.name in sidecars or has_mask_word(file)]
    sample = generator.sample(files, min(len(files), _SAMPLE_FILE_COUNT))
    likely_masks = generator.sample(likely_masks, min(len(likely_masks), _SAMPLE_FILE_COUNT // 3))
    contents = _classify_files(file_index, list(dict.fromkeys(sample + likely_masks)))
    has_photographs = any(content.type is ContentType.PHOTOGRAPH for content in contents.values())
    mask_types = {ContentType.INDICES, ContentType.BINARY, *([ContentType.REGIONS] if has_photographs else [])}

    def is_mask(file: RelativePath) -> bool:
        return contents[file.name].type in mask_types

    def may_be_mask(file: RelativePath) -> bool:
        return is_mask(file) or contents[file.name].type is ContentType.CONSTANT

    is_mixed = not all(map(may_be_mask, sample + likely_masks))
    has_many_masks = any(map(is_mask, sample)) and 10 * sum(map(may_be_mask, sample)) > len(sample)
    if not (is_mixed and (has_many_masks or any(map(is_mask, likely_masks)))):
        return [], {}
    contents |= _classify_files(file_index, [file for file in files if file.name not in contents])
    candidates = list(filter(may_be_mask, files))
    file_counts, candidate_counts, mask_counts = (
        Counter(marker for file in group for marker in set(_list_markers(file)))
        for group in (files, candidates, filter(is_mask, files))
    )
    min_count = max(2, len(candidates) / 10)
    markers = {key for key in mask_counts if candidate_counts[key] >= max(min_count, 0.9 * file_counts[key])}
    image_sidecar_names = {name for name, image in sidecars.items() if not is_mask(image)}
    sidecar_masks = {file for file in candidates if is_mask(file) and file.name in image_sidecar_names}
    return [file for file in candidates if file in sidecar_masks or markers.intersection(_list_markers(file))], contents


def are_aligned(file_index: FileIndex, pairs: Sequence[tuple[RelativePath, RelativePath]]) -> bool:
    """Returns whether the masks in `pairs` explain more variance in their own images than in other images."""
    sample = random.Random(0).sample(pairs, min(len(pairs), _SAMPLE_PAIR_COUNT))
    try:
        arrays = [
            [_subsample(decode_example(file_index.get_path(file.name), None)[0], 64) for file in pair]
            for pair in sample
        ]
    except UserError:  # the header scan reports the file
        return False
    outcomes = [
        _compute_explained_variance(image, mask) > 1.5 * _compute_explained_variance(other_image, mask)
        for (image, mask), (other_image, _) in zip(arrays, arrays[1:] + arrays[:1], strict=True)
        if mask.min() < mask.max() and image.shape[:-1] == other_image.shape[:-1] == mask.shape[:-1]
    ]
    return len(outcomes) >= 4 and sum(outcomes) >= 0.85 * len(outcomes)


def _compute_explained_variance(image: np.ndarray, mask: np.ndarray) -> float:
    _, regions, counts = np.unique(_compute_keys(mask).ravel(), return_inverse=True, return_counts=True)
    values = image.reshape(len(regions), -1).astype(np.float64)
    values -= values.mean(0)
    explained = sum((np.bincount(regions, channel) ** 2 / counts).sum() for channel in values.T)
    return float(explained / max((values**2).sum(), 1e-12))


def _list_markers(file: RelativePath) -> Iterator[str]:
    """Yields the parts of the path of `file` that could distinguish masks from images."""
    stem = file.stem
    yield from (f"{directory}/" for directory in file.directories)
    yield from (token for directory in file.directories for token in split_tokens(directory) if token.isalpha())
    yield from (token for token in split_tokens(stem) if token.isalpha())
    yield from (re.sub(r"\d+", "#", stem), f"*{stem[-2:]}", f".{file.name.rpartition('.')[2].lower()}")


def _classify_files(file_index: FileIndex, files: Sequence[RelativePath]) -> dict[str, _Content]:
    paths = [file_index.get_path(file.name) for file in files]
    results = list(map_in_parallel(_classify_file, paths, "Detecting masks", use_workers=True))
    return {
        file.name: _Content(ContentType.PHOTOGRAPH, ()) if isinstance(result, UserError) else result
        for file, result in zip(files, results, strict=True)
    }


def _classify_file(path: str) -> _Content:
    is_jpeg = path.lower().endswith((".jpg", ".jpeg"))  # JPEG decodes much faster at a reduced size
    pixels = decode_file(path, None, (_MAX_SAMPLED_SIDE,) * 2 if is_jpeg else None).image_data.colors
    size = read_header(path, None).size if is_jpeg else pixels.shape[:-1]
    is_numeric = pixels.dtype.kind in "biuf" and pixels.size and np.isfinite(pixels).all()
    return _Content(_classify_pixels(pixels) if is_numeric else ContentType.PHOTOGRAPH, size)


def _classify_pixels(pixels: np.ndarray) -> ContentType:
    if pixels.min() == pixels.max():
        return ContentType.CONSTANT
    sample = _subsample(pixels, _MAX_SAMPLED_SIDE)
    keys = _compute_keys(sample)
    if 4 * np.count_nonzero(~find_edge_pixels(keys)) <= keys.size and len(np.unique(keys[0])) > _MAX_TEXTURE_VALUES:
        return ContentType.REGIONS if _is_blurred_mask(sample) else ContentType.PHOTOGRAPH  # no region can be flat
    values, first_indices, ranks, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    inner_counts = count_inner_pixels(ranks.reshape(keys.shape), counts)
    are_regions = 2 * (5 * inner_counts >= counts).sum() > len(values) and 2 * inner_counts.sum() >= keys.size
    if 8 * len(values) <= keys.size and (len(values) <= _MAX_TEXTURE_VALUES or (are_regions and len(values) <= 1000)):
        levels = values[(values != 0) & (values != 255)]
        if not levels.size:
            return ContentType.BINARY
        are_indices = pixels.dtype.kind in "iu" and levels[0] <= _MAX_FIRST_INDEX and levels[-1] <= _MAX_INDEX_VALUE
        return ContentType.INDICES if are_indices else ContentType.REGIONS
    flat_ranks = np.flatnonzero((2 * inner_counts >= counts) & (50 * counts >= keys.size))
    flat_pixels = sample.reshape(keys.size, -1)[first_indices[flat_ranks]].astype(np.float64)
    # JPEG keeps the exact color inside large regions. A photograph has at most one such color, its background.
    has_flat_colors = 2 * counts[flat_ranks].sum() > keys.size and np.ptp(flat_pixels, axis=0).max() > 32
    has_flat_colors &= keys.size >= _MIN_JPEG_PIXEL_COUNT
    return ContentType.REGIONS if has_flat_colors or _is_blurred_mask(sample) else ContentType.PHOTOGRAPH


def _is_blurred_mask(pixels: np.ndarray) -> bool:
    """Returns whether most foreground `pixels` are near a few distant levels. A pen stroke has all levels."""
    if pixels.dtype != np.uint8 or pixels.shape[-1] not in (1, 3):
        return False
    luma = np.rint(pixels @ (0.299, 0.587, 0.114)).astype(np.uint8) if pixels.shape[-1] == 3 else pixels[..., 0]
    histogram = np.bincount(luma.ravel(), minlength=256)
    if 3 * histogram.max() < luma.size:  # noise leaves no level so common
        return False
    level_counts = []
    for _ in range(_MAX_BLURRED_LEVELS):
        distances = abs(np.arange(256) - histogram.argmax())
        level_counts.append(int(histogram[distances <= _LEVEL_TOLERANCE].sum()))
        histogram[distances <= 3 * _LEVEL_TOLERANCE] = 0
    foreground_count = luma.size - level_counts[0]
    flat_count = sum(count for count in level_counts[1:] if 8 * count >= foreground_count)
    return flat_count > 0.75 * foreground_count


def _subsample(pixels: np.ndarray, max_side: int) -> np.ndarray:
    return pixels[tuple(slice(None, None, -(-length // max_side)) for length in pixels.shape[:-1])]


def _compute_keys(pixels: np.ndarray) -> np.ndarray:
    """Returns one number per pixel, which is equal for equal pixels."""
    if pixels.shape[-1] == 3 and pixels.dtype == np.uint8:
        return pack_colors(pixels)
    return pixels @ np.sqrt(np.arange(1, pixels.shape[-1] + 1)) if pixels.shape[-1] > 1 else pixels[..., 0]
