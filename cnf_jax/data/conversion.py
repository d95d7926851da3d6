"""Conversion of one example, [*size, channels], to the bit depth, channel count and size of a data set."""

import functools
import math

import numpy as np

from cnf_jax.data.strips import map_strips
from cnf_jax.data.transparency import LUMA_WEIGHTS
from cnf_jax.errors import UserError

MAX_STRETCH = 2.0
WHITE_LEVELS = {"bool": 1, "uint8": 255, "uint16": 65535}
BIT_DEPTHS = (8, 10, 12, 14, 16)  # the bit depths that a uint16 image may have

_MIN_PEAK_FRACTION = 0.75  # the fraction of a white level that a peak must reach to identify it
_MAX_AMBIGUOUS_PEAK = 4095  # equal to 16 on an 8-bit scale
_MAX_FLOAT_SAMPLE = 16  # a float array with a larger peak is treated as 16-bit samples
_MIN_ANTIPHASE_CORRELATION = 0.5


def is_in_unit_range(x: np.ndarray) -> bool:
    """Returns whether `x` has float values from 0 to 1 that are not all 0."""
    return bool(x.dtype.kind == "f" and x.size and 0 < x.max() <= 1 and x.min() >= 0)


def infer_white_level(x: np.ndarray, *, is_image: bool) -> int:
    """Returns the white level of bool, uint8 or uint16 `x`. The bit depth of a uint16 image follows from its peak."""
    if x.dtype != np.uint16 or not is_image:
        return WHITE_LEVELS[x.dtype.name]
    peak = int(x.max())
    if (peak > _MAX_AMBIGUOUS_PEAK and peak != 2**14 - 1) or not (x % 257).any():
        return 65535
    white_level = next(2**bits - 1 for bits in BIT_DEPTHS if peak < 2**bits)
    if peak < _MIN_PEAK_FRACTION * white_level:
        raise UserError(
            f"its uint16 values reach only {peak}, so it is either nearly black or has fewer than 16 bits. "
            "Save it with the bit depth of the training data."
        )
    return white_level


def scale_levels(x: np.ndarray, source_white: int, target_white: int, dtype: np.dtype) -> np.ndarray:
    if source_white == target_white:
        return x.astype(dtype, copy=False)
    if (source_white, target_white) == (255, 65535):
        return (x * np.uint16(257)).astype(dtype, copy=False)
    return map_strips(lambda strip: round_to_dtype(strip * (target_white / source_white), dtype), x)


def cast_exactly(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Casts `x` to `dtype`. Raises a `UserError` if an integer `dtype` cannot represent the values."""
    if x.dtype == dtype:
        return x
    with np.errstate(invalid="ignore"):
        cast = x.astype(dtype)
    if dtype.kind != "f" and not np.array_equal(cast, x):
        found = f"its {x.dtype} values run from {float(x.min()):.4g} to {float(x.max()):.4g}"
        raise UserError(f"{found}, and the inputs are {dtype}. Save it in the format of the training data.")
    return cast


def convert_channels(x: np.ndarray, channels: int, *, is_image: bool) -> np.ndarray:
    """Converts `x` to `channels`. Only images convert: gray is repeated to RGB, and RGB is reduced to luma."""
    if x.shape[-1] == channels:
        return x
    if not is_image or {x.shape[-1], channels} != {1, 3}:
        raise UserError(f"it has {x.shape[-1]} channel(s), but the inputs have {channels}. Convert its channels.")
    if channels == 3:
        return x.repeat(3, -1)
    return map_strips(lambda strip: round_to_dtype(strip @ LUMA_WEIGHTS, x.dtype), x)[..., None]


def resize_with_padding(
    x: np.ndarray, size: tuple[int, ...], max_stretch: float = MAX_STRETCH, lookup_table: np.ndarray | None = None
) -> np.ndarray:
    """Resizes `x` to `size` without cropping. The aspect ratio changes by at most `max_stretch`; zeros pad it.

    With a `lookup_table`, it resizes `lookup_table[x]` without creating that array at full size.
    """
    if x.shape[:-1] == size:
        return x if lookup_table is None else lookup_table[x]
    scales = np.divide(size, x.shape[:-1])
    unpadded_size = np.rint(np.minimum(scales, max_stretch * scales.min()) * x.shape[:-1]).clip(1).astype(int)
    return crop_or_pad_center(_resample_axes(x, tuple(unpadded_size.tolist()), lookup_table), size)


def _resample_axes(x: np.ndarray, size: tuple[int, ...], lookup_table: np.ndarray | None) -> np.ndarray:
    """Downsamples by area averaging and upsamples linearly, one axis at a time so that every rank is supported."""
    dtype = (x if lookup_table is None else lookup_table).dtype
    for axis, length in enumerate(size):
        if length != x.shape[axis]:
            resample = functools.partial(_resample_second_axis, length=length, lookup_table=lookup_table)
            x, lookup_table = np.moveaxis(map_strips(resample, np.moveaxis(x, axis, 1)), 1, axis), None
    return round_to_dtype((x if lookup_table is None else lookup_table[x]).astype(np.float32, copy=False), dtype)


def _resample_second_axis(x: np.ndarray, length: int, lookup_table: np.ndarray | None) -> np.ndarray:
    from PIL import Image

    lines = x.swapaxes(0, 1)
    lines = np.ascontiguousarray(lines if lookup_table is None else lookup_table[lines], np.float32)
    method = Image.Resampling.BOX if length < len(lines) else Image.Resampling.BILINEAR
    image = Image.fromarray(lines.reshape(len(lines), -1))
    return np.asarray(image.resize((image.width, length), method)).reshape(length, *lines.shape[1:]).swapaxes(0, 1)


def resize_nearest(mask: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Resizes `mask`, which has no channel axis, to `size` by nearest-neighbor sampling."""
    if mask.shape == tuple(size):
        return mask
    centers = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(mask.shape, size, strict=True))
    return mask[np.ix_(*centers)]


def crop_or_pad_center(x: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Center-crops or symmetrically zero-pads each leading axis of `x` to its length in `size`."""
    starts = [max(old - new, 0) // 2 for old, new in zip(x.shape, size, strict=False)]
    x = x[tuple(slice(start, start + new) for start, new in zip(starts, size, strict=True))]
    paddings = [new - old for old, new in zip(x.shape, size, strict=False)] + [0] * (x.ndim - len(size))
    return np.pad(x, [(padding // 2, padding - padding // 2) for padding in paddings]) if any(paddings) else x


def convert_audio(x: np.ndarray, channels: int, dtype: np.dtype, rate: int | None, new_rate: int | None) -> np.ndarray:
    """Converts the samples `x` to `channels`, `new_rate` and the full scale of `dtype` (-1 to 1 for floats)."""
    source_scale = 2.0**15 if rate is None and _has_16_bit_samples(x) else _get_full_scale(x.dtype)
    y = (x.astype(np.float64) - (128 if x.dtype == np.uint8 else 0)) * (_get_full_scale(dtype) / source_scale)
    if y.shape[-1] != channels:
        y = _downmix_channels(y).repeat(channels, -1)
    if rate and new_rate and rate != new_rate:
        from scipy.signal import resample_poly

        divisor = math.gcd(rate, new_rate)
        y = resample_poly(y, new_rate // divisor, rate // divisor)
    return round_to_dtype(y, dtype)


def _has_16_bit_samples(x: np.ndarray) -> bool:
    """Returns whether `x` appears to be int16 samples that were cast to a wider dtype."""
    peak = np.abs(x, dtype=np.float64).max()
    is_wider = peak > _MAX_FLOAT_SAMPLE if x.dtype.kind == "f" else x.dtype.kind == "i" and x.itemsize > 2
    return bool(is_wider and peak <= 2**15)


def _downmix_channels(samples: np.ndarray) -> np.ndarray:
    """Returns the channel mean, [samples, 1]. A channel of inverted polarity is negated first, so it cannot cancel."""
    centered = samples - samples.mean(0)
    norms = np.linalg.norm(centered, axis=0)
    reference = np.argmax(norms >= norms.max() / 2)
    is_inverted = centered[:, reference] @ centered < -_MIN_ANTIPHASE_CORRELATION * norms[reference] * norms
    return np.where(is_inverted, -samples, samples).mean(-1, keepdims=True)


def _get_full_scale(dtype: np.dtype) -> float:
    if dtype == np.int64:  # not a WAV dtype: TFDS stores 16-bit samples in it
        return 2.0**15
    return 1.0 if dtype.kind == "f" else 2.0 ** (8 * dtype.itemsize - 1)


def round_to_dtype(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind in "iu":
        x = np.rint(x).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return x > 0.5 if dtype.kind == "b" else x.astype(dtype)
