"""Infers the options of a fabric from a data set's statistics."""

import math
from collections.abc import Mapping
from typing import Any

from cnf_jax.fabric.topology import count_full_scales
from cnf_jax.tasks.base import DatasetStatistics

Options = dict[str, Any]

_PER_SCALE_OPTIONS = ("scales", "widths", "doubling", "max_channels")
_BASE_CHANNELS = 16
# Multipliers of `channels`, for pixels of 1, 2, 4 and more input pixels per side. A fine scale is the most expensive.
_MASK_WIDTHS = {1: (0.5, 1.0, 1.5, 3.0, 4.0), 2: (0.5, 1.0, 1.5, 3.0, 4.0), 3: (0.5, 1.0, 2.0)}
_STRIDES = (4, 2)
_MIN_STRIDED_SIDE = 24  # of the finest scale, on every axis
_MIN_MEDIAN_RUN_STRIDES = 4  # a class's mean run length, in strides; every class must have at least 1
_MAX_SERIES_LENGTH = 2048  # of the finest scale, as far as the largest stride allows
_MAX_SERIES_STRIDE = 16


def infer_options(statistics: DatasetStatistics, size: tuple[int, ...], known: Mapping[str, Any]) -> Options:
    """Returns the options for inputs or patches of `size`. They are valid beside the options in `known`."""
    if statistics.is_per_pixel:
        options = _infer_mask_options(statistics, size, known)
    elif statistics.is_series:
        options = _infer_series_options(size, known)
    elif statistics.has_image_classes:
        options = _infer_image_options(size, known)
    else:
        options = _infer_label_options(statistics, size, known)
    if known.get("model.edge", "convolution") != "convolution":  # a custom edge may assume 3 taps per axis
        options.pop("resampling", None)
    if not isinstance(channels := known.get("model.channels", options["channels"]), int):
        # A tuple fixes the scales and their widths.
        return {key: value for key, value in options.items() if key not in _PER_SCALE_OPTIONS}
    if known.get("model.doubling", options.get("doubling") or "model.max_channels" in known):
        return options | {"doubling": True, "max_channels": 4 * channels}
    return options


def select_mask_stride(statistics: DatasetStatistics, size: tuple[int, ...]) -> int:
    """Returns the largest stride at which the interpolated logits can still resolve the objects of the masks."""
    lengths = sorted(statistics.run_lengths) if len(statistics.run_lengths) > 1 else [0]
    median_length = lengths[(len(lengths) - 1) // 2]
    return _select_stride(size, min(lengths[0], median_length / _MIN_MEDIAN_RUN_STRIDES))


def _select_stride(size: tuple[int, ...], max_stride: float = math.inf) -> int:
    return next((stride for stride in _STRIDES if stride <= min(max_stride, min(size) / _MIN_STRIDED_SIDE)), 1)


def _infer_mask_options(statistics: DatasetStatistics, size: tuple[int, ...], known: Mapping[str, Any]) -> Options:
    stride = known.get("model.stride") or select_mask_stride(statistics, size)
    widths, full_scale_count = _MASK_WIDTHS[len(size)], _count_strided_scales(size, stride)
    options = {
        "layers": 8 if stride >= 4 else 6 if len(size) < 3 else 4,
        "channels": _BASE_CHANNELS,
        "widths": widths[min(stride.bit_length(), len(widths)) - 1 :],
        "stride": stride,
        "resampling": "pooling",
        "residual": True,
    }
    if known.get("train.patch_size"):  # a coarser scale would be all border, and differ from tile to tile
        return options | {"scales": max(full_scale_count - 3, min(full_scale_count, 3))}
    return options | {"scales": max(full_scale_count - 1, 1)}


def _infer_series_options(size: tuple[int, ...], known: Mapping[str, Any]) -> Options:
    """The coarsest scale keeps about 16 samples, whose mean is less sensitive to a pattern's position than one is."""
    stride = min(1 << ((size[0] - 1) // _MAX_SERIES_LENGTH).bit_length(), _MAX_SERIES_STRIDE)
    full_scale_count = _count_strided_scales(size, stride := known.get("model.stride", stride))
    return {
        "layers": 8,
        "channels": 2 * _BASE_CHANNELS,
        "stride": stride,
        "scales": max(full_scale_count - 4, min(full_scale_count, 3)),
        "resampling": "pooling",
        "residual": True,
    }


def _infer_image_options(size: tuple[int, ...], known: Mapping[str, Any]) -> Options:
    """The coarsest scale keeps up to 8×8 pixels. A coarser one would cost as many weights, and use each less often."""
    full_scale_count = _count_strided_scales(size, stride := known.get("model.stride") or _select_stride(size))
    return {
        "layers": 6,
        "channels": _BASE_CHANNELS,
        "widths": (0.5 if stride == 1 else 1.0, 2.0, 3.5),
        "stride": stride,
        "scales": max(full_scale_count - 3, min(full_scale_count, 3)),
        "resampling": "pooling",
        "residual": True,
        "node": "hard_swish",
    }


def _infer_label_options(statistics: DatasetStatistics, size: tuple[int, ...], known: Mapping[str, Any]) -> Options:
    is_small = math.prod(size) <= 64 * 64 and len(size) == 2
    options: Options = {"layers": 6 if statistics.example_count >= 20_000 else 4}
    options["channels"] = 2 * _BASE_CHANNELS if is_small else _BASE_CHANNELS
    can_double = not (is_small or known.get("model.share_scales"))  # the coarse scales of a large input cost little
    return options | ({"doubling": True} if can_double else {})


def _count_strided_scales(size: tuple[int, ...], stride: int) -> int:
    return count_full_scales(tuple(-(-length // stride) for length in size))
