"""Infers the `InputSpec` of a data set from the headers of its files."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from cnf_jax.data.conversion import BIT_DEPTHS
from cnf_jax.data.custom.config import CustomDataConfig
from cnf_jax.data.custom.header_scan import ScannedExample
from cnf_jax.data.digit_normalization import DIGIT_SIZE
from cnf_jax.data.formats.base import MAX_PIXELS, Header
from cnf_jax.data.formats.numpy_array import has_image_dtype, has_trailing_channels, is_elongated
from cnf_jax.data.formats.registry import decode_example
from cnf_jax.data.formats.voxel_grid import VoxelGrid
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.data.mask_encoding import MaskEncoding
from cnf_jax.data.volume_spec import VolumeSpec
from cnf_jax.errors import UserError

MAX_SIZES = {1: 2**16, 2: 64, 3: 32}
"""The limit on the inferred longest side by rank. It does not apply to segmentation."""

MAX_SAMPLE_RATE, MIN_SAMPLE_RATE = 16_000, 8_000
_MAX_INSPECTED_FILES = 1000


def infer_input_spec(examples: list[ScannedExample], config: CustomDataConfig, masks: MaskEncoding | None) -> InputSpec:
    rank = config.rank or find_mode([len(example.header.size) for example in examples])
    if not 1 <= rank <= 3:
        raise UserError(f"The examples have {rank} spatial axes; expected 1 to 3. Set data.rank.")
    examples = [example for example in examples if len(example.header.size) == rank]
    if not examples:
        raise UserError(f"No example has data.rank={rank} spatial axes. Unset data.rank.")
    if audio_headers := [example.header for example in examples if example.header.sample_rate]:
        return _infer_audio_spec(audio_headers, config)
    if config.normalize_digits:
        if masks or rank != 2:
            raise UserError("data.normalize_digits applies only to 2-D images without masks. Unset it.")
        return InputSpec("image", 2, 1, "uint8", DIGIT_SIZE, normalize_digits=True)
    if 2 * sum(example.header.grid is not None for example in examples) >= len(examples):
        return _infer_volume_input_spec(examples, config, masks)
    if config.rank is None and masks is None:
        _require_unambiguous_rank(examples)
    size = _infer_size(np.array([example.header.size for example in examples]), config, masks is not None)
    channels = config.channels or _infer_channel_count(examples, rank)
    kind, dtype = "image" if rank > 1 else "array", _infer_dtype(examples, rank)
    white_level = _infer_white_level(examples, rank, dtype)
    has_page_channels = any(example.header.has_page_channels for example in examples)
    return InputSpec(
        kind, rank, channels, dtype, size, masks=masks, white=white_level, allows_page_channels=has_page_channels
    )


def _infer_volume_input_spec(
    examples: list[ScannedExample], config: CustomDataConfig, masks: MaskEncoding | None
) -> InputSpec:
    """Returns a spec with a provisional `volume`, which `fit_volume_spec` replaces once the splits are known.

    An inferred size has the aspect ratio of the median extent, and no side above the median number of voxels.
    """
    rank, grids = len(examples[0].header.size), [example.header.grid for example in examples if example.header.grid]
    sizes, spacings = (
        np.array([read(grid, rank) for grid in grids]) for read in (VoxelGrid.get_size, VoxelGrid.get_spacing)
    )
    spacing = np.median(spacings, 0)
    size = _infer_size(np.rint(sizes * spacings / spacing.min()).astype(int), config, masks is not None)
    if size and config.size is None:
        size = tuple(np.minimum(size, np.median(sizes, 0)).astype(int).tolist())
    channels = config.channels or find_mode([example.header.channels for example in examples])
    return InputSpec("image", rank, channels, "float32", size, masks=masks, volume=VolumeSpec(tuple(spacing.tolist())))


def _require_unambiguous_rank(examples: list[ScannedExample]) -> None:
    """Raises `UserError` if most `examples` are long or narrow matrices, which may be signals or spectrograms."""
    ambiguous_examples = [
        example
        for example in examples
        if (example.header.axis_source, len(example.header.size), example.header.channels) == ("shape", 2, 1)
        and (is_elongated(example.header.size) or has_trailing_channels(example.header.size))
        and not has_image_dtype(np.dtype(example.header.dtype))
    ]
    if 2 * len(ambiguous_examples) > len(examples):
        name, size = ambiguous_examples[0].entry.name, ambiguous_examples[0].header.size
        raise UserError(
            f"{name} has shape {list(size)}, which may be a signal with {min(size)} channels or an image. "
            "Set data.rank=1 for a signal, or data.rank=2 for an image."
        )


def find_mode(values: Sequence[int]) -> int:
    """Returns the most frequent of `values`, or the largest one if several are equally frequent."""
    counts = Counter(values)
    return max(counts, key=lambda value: (counts[value], value))


def _has_matching_input(examples: list[ScannedExample], rank: int, predicate: Callable[[np.ndarray], object]) -> bool:
    """Returns whether `predicate` holds for the pixels of any of `examples`. For very many, it is assumed to."""
    inputs = (decode_example(example.entry.input, rank)[0] for example in examples)
    return len(examples) > _MAX_INSPECTED_FILES or any(map(predicate, inputs))


def _infer_channel_count(examples: list[ScannedExample], rank: int) -> int:
    """Returns the most frequent channel count, or 3 if that is 1 and any RGB file is not gray."""
    if (mode := find_mode([example.header.channels for example in examples])) != 1:
        return mode
    color_examples = [example for example in examples if example.header.channels in (3, 4)]
    return 3 if _has_matching_input(color_examples, rank, lambda rgb: (rgb[..., :3] != rgb[..., :1]).any()) else 1


def _infer_dtype(examples: list[ScannedExample], rank: int) -> str:
    """Returns the widest dtype of `examples`. A 16-bit copy of an 8-bit image counts as 8-bit."""
    dtypes = {example.header.dtype for example in examples} - {"bool"} or {"uint8"}
    if dtypes == {"uint8", "uint16"}:
        uint16_examples = [example for example in examples if example.header.dtype == "uint16"]
        return "uint16" if _has_matching_input(uint16_examples, rank, lambda pixels: (pixels % 257).any()) else "uint8"
    dtype = np.result_type(*dtypes)
    return "float32" if dtype.kind == "f" or dtype.itemsize > 4 else dtype.name  # JAX disables 64-bit dtypes


def _infer_white_level(examples: list[ScannedExample], rank: int, dtype: str) -> int | None:
    """Returns the value to which 8-bit white is scaled, or None if `dtype` implies it.

    It is 1 for floats in [0, 1], and 4095 for 12-bit data in uint16, whose range a factor of 257 would far exceed.
    """
    if peaks := [example.header.peak or 0 for example in examples if np.dtype(example.header.dtype).kind == "f"]:
        return 1 if max(peaks) <= 1 and rank > 1 else None
    if dtype != "uint16":
        return None
    peak = max(example.header.peak or 0 for example in examples if example.header.dtype == dtype)
    white_level = next(2**bits - 1 for bits in BIT_DEPTHS if peak < 2**bits)
    if white_level == 65535:  # files that declare fewer bits are scaled to this level
        return white_level if any(example.header.white_level for example in examples) else None
    if any(example.header.dtype == "bool" for example in examples):
        return white_level
    uint8_examples = [example for example in examples if example.header.dtype == "uint8"]
    exceeds_range = _has_matching_input(uint8_examples, rank, lambda pixels: 257 * int(pixels.max()) > 2 * white_level)
    return white_level if exceeds_range else None


def _infer_size(sizes: np.ndarray, config: CustomDataConfig, is_segmentation: bool) -> tuple[int, ...] | None:
    """Returns the median of `sizes`, scaled so that its longest side is `config.size`, or is within the limit."""
    rank, size = sizes.shape[1], config.size
    if size is None and is_segmentation:
        return None
    if not isinstance(size, tuple):
        median = np.quantile(sizes, 0.5, axis=0, method="lower")
        longest_side = size or min(median.max(), config.max_size or MAX_SIZES[rank])
        size = tuple(max(1, round(length * longest_side / median.max())) for length in median.tolist())
    if len(size) != rank or math.prod(size) > MAX_PIXELS:
        raise UserError(
            f"data.size={config.size} must have {rank} side(s), and at most {MAX_PIXELS:,} pixels in total."
        )
    return size


def _infer_audio_spec(headers: list[Header], config: CustomDataConfig) -> InputSpec:
    """Returns a spec whose length covers 95% of the clips. For long clips, the rate is lowered before cropping."""
    rates = [header.sample_rate or 1 for header in headers]
    seconds = float(np.quantile(np.divide([header.size[0] for header in headers], rates), 0.95, method="higher"))
    max_length = config.max_size or MAX_SIZES[1]
    rate = config.sample_rate or min(find_mode(rates), MAX_SAMPLE_RATE)
    if not config.sample_rate and seconds * rate > max_length:
        rate = min(rate, MIN_SAMPLE_RATE)
    length = min(256 * math.ceil(round(seconds * rate) / 256), max_length)
    size = _infer_size(np.array([[max(length, 1)]]), config, is_segmentation=False)
    needs_float = 2 * sum(header.dtype not in ("uint8", "int16", "int64") for header in headers) > len(headers)
    return InputSpec("audio", 1, config.channels or 1, "float32" if needs_float else "int16", size, rate)
