"""Conversion of the arguments of `predict` to a batch of raw examples."""

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from cnf_jax.data.digit_normalization import normalize_digits
from cnf_jax.data.formats.pillow_image import decode_image
from cnf_jax.errors import UserError
from cnf_jax.inference.model_spec import ModelSpec

_MAX_CONVERTIBLE_CHANNELS = 4


def convert_inputs(raw: Any, model_spec: ModelSpec) -> tuple[np.ndarray, bool]:
    """Converts an array, a Pillow image or a list of them to the channels, scale and dtype of the model's inputs.

    Returns [batch, *size, channels], and whether `raw` was a single example.
    """
    batch, is_single = _convert_to_batch(raw, model_spec)
    return normalize_digits(batch) if model_spec.file_intake.normalize_digits else batch, is_single


def convert_example(raw: Any, model_spec: ModelSpec) -> np.ndarray:
    """Converts `raw` like `convert_inputs`, but requires a single example and returns it without a batch axis."""
    batch, is_single = convert_inputs(raw, model_spec)
    if not is_single:
        raise UserError(f"Expected one example, not a batch of shape {list(np.shape(raw))}. Pass a batch to predict.")
    return batch[0]


def has_mixed_shapes(examples: Any) -> bool:
    return isinstance(examples, list | tuple) and len({_convert_to_array(each).shape for each in examples}) > 1


def require_same_shape(examples: Sequence[np.ndarray]) -> None:
    if has_mixed_shapes(examples):
        raise UserError("The inputs differ in size, and cannot form a batch. Resize them, or pass them one at a time.")


def _convert_to_batch(raw: Any, model_spec: ModelSpec) -> tuple[np.ndarray, bool]:
    input_spec = model_spec.file_intake
    if isinstance(raw, list | tuple) and not _is_homogeneous(raw):
        batches, is_single_flags = zip(*(_convert_to_batch(each, model_spec) for each in raw), strict=True)
        if not all(is_single_flags):
            raise UserError("Expected a list of single examples, but it contains batches. Concatenate them.")
        require_same_shape(batches)
        return np.concatenate(batches), False
    if isinstance(raw, str | os.PathLike):
        raise UserError(f"Expected an array or a Pillow image, not the path {raw}. Use file_intake.read(path).")
    if _is_pillow_image(raw) and input_spec.rank == 2 and input_spec.channels in (1, 3):
        try:
            return input_spec.convert_file(decode_image(raw, keep_background=input_spec.keep_background))[None], True
        except UserError as error:
            raise UserError(f"Cannot use this image: {error}") from error
    batch, is_single = _add_missing_axes(_convert_to_array(raw), model_spec)
    try:
        batch = input_spec.convert_batch(batch)
    except UserError as error:
        raise UserError(f"Cannot use this array: {error}") from error
    return _cast_losslessly(batch, model_spec.preprocessing.raw_dtype), is_single


def _convert_to_array(raw: Any) -> np.ndarray:
    try:
        return np.asarray(raw)
    except ValueError as error:
        raise UserError("The rows of an input differ in length. Pass each example as a rectangular array.") from error


def _is_pillow_image(raw: Any) -> bool:
    return hasattr(raw, "getbands")


def _is_homogeneous(items: list[Any] | tuple[Any, ...]) -> bool:
    """Returns whether `items` can be stacked before they are converted."""
    if any(_is_pillow_image(item) or isinstance(item, str | os.PathLike) for item in items):
        return False
    return len({(item.dtype, item.shape) for item in items if getattr(item, "ndim", 0)}) < 2


def _add_missing_axes(x: np.ndarray, model_spec: ModelSpec) -> tuple[np.ndarray, bool]:
    """Returns `x` as [batch, *size, channels], and whether the batch axis was missing."""
    input_spec, raw_shape = model_spec.file_intake, model_spec.preprocessing.raw_shape
    rank, channels = input_spec.rank, input_spec.channels
    if rank > 1 and input_spec.size and x.ndim == 2 and len(x) != x.shape[1] == math.prod(raw_shape):
        raise UserError(f"The shape {list(x.shape)} suggests flattened images. Reshape them to {[-1, *raw_shape]}.")
    batch, is_single = x, x.ndim == rank
    if x.ndim == rank:
        batch = x[None, ..., None]
    elif x.ndim == rank + 1:  # one example with a channel axis, or a batch without one
        length = x.shape[-1]
        is_single = length == channels or (length <= _MAX_CONVERTIBLE_CHANNELS and length != raw_shape[-2])
        batch = x[None] if is_single else x[..., None]
    may_be_channels_first = x.ndim == rank + 1 and not is_single and len(x) == channels > 1
    is_convertible = batch.ndim == rank + 2 and (
        batch.shape[-1] == channels or (batch.size > 0 and batch.shape[-1] <= _MAX_CONVERTIBLE_CHANNELS)
    )
    if not is_convertible or may_be_channels_first or x.dtype.kind not in "biuf":
        raise UserError(
            f"This model takes numbers of shape [batch, {', '.join(map(str, raw_shape))}], channels last "
            f"(the size may differ), not {x.dtype} of shape {list(x.shape)}."
        )
    if 0 in batch.shape[1:]:
        raise UserError(f"An input of shape {list(x.shape)} is empty. Check how it was cropped.")
    return batch, is_single


def _cast_losslessly(batch: np.ndarray, dtype: str) -> np.ndarray:
    """Casts `batch` to `dtype`. An integer `dtype` rejects values that it cannot hold, and floats in [0, 1]."""
    with np.errstate(invalid="ignore"):
        cast = batch.astype(dtype, copy=False)
    is_unit_scaled = batch.dtype.kind in "bf" and batch.size and 0 < batch.max() <= 1  # 0.0 and 1.0 would cast exactly
    if cast is not batch and cast.dtype.kind != "f" and (is_unit_scaled or not np.array_equal(cast, batch)):
        raise UserError(
            f"This model takes raw {dtype} values and normalizes them itself, but these {batch.dtype} values "
            f"run from {float(batch.min()):.4g} to {float(batch.max()):.4g}. Pass them as the data set stores them."
        )
    return cast
