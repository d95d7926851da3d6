"""NumPy .npy and .npz files, and inference of unnamed axes. Pickles are rejected, because they could execute code."""

import io
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cnf_jax.data.file import GIB, File, create_file_error, require_size, wrap_decode_errors
from cnf_jax.data.formats.base import (
    AxisSource,
    DecodedFile,
    DecodedImage,
    DecodeOptions,
    FileFormat,
    convert_to_native_byte_order,
)
from cnf_jax.data.formats.unsupported import reject_unsupported_content

_MAX_INFERRED_CHANNELS = 16
_MAX_COLOR_CHANNELS = 4
_MIN_SIGNAL_ASPECT_RATIO = 4


class SeriesArray(np.ndarray):
    """An array whose axes are known to be [length, channels], so that they are not inferred from its shape."""


class NpyFormat(FileFormat):
    suffixes = (".npy",)

    def decode_file(self, path: str | Path, content: bytes, options: DecodeOptions) -> DecodedFile:
        reject_unsupported_content(path, content)
        with wrap_decode_errors(path, "a numeric .npy file"):
            return decode_array(np.lib.format.read_array(io.BytesIO(content), allow_pickle=False), options)


def decode_array(array: np.ndarray, options: DecodeOptions, sample_rate: int | None = None) -> DecodedFile:
    if isinstance(array, SeriesArray):
        return DecodedFile(DecodedImage(np.asarray(array), None))
    pixels = _move_channels_last(array, options.rank or _infer_rank(array, options.is_mask), options.channels)
    axis_source: AxisSource = "shape" if pixels.ndim > array.ndim or pixels.shape[-1] > 1 else "format"
    return DecodedFile(DecodedImage(pixels, None), sample_rate, axis_source=axis_source)


def _move_channels_last(array: np.ndarray, rank: int, channels: int | None) -> np.ndarray:
    """Returns [*size, channels]. The channel axis is the first or last one of length `channels`, else the shorter."""
    array = convert_to_native_byte_order(array)
    if not array.ndim or array.ndim != rank + 1:
        return array[..., None]
    first, last = array.shape[0], array.shape[-1]
    is_channels_first = last != channels and (first == channels or first < last)
    return np.moveaxis(array, 0, -1) if is_channels_first else array


def _infer_rank(array: np.ndarray, is_mask: bool) -> int:
    """Returns the number of spatial axes, which excludes the channel axis."""
    if array.ndim == 2:
        return 1 if _is_signal(array, is_mask) else 2
    if array.ndim == 3:
        return 2 if has_trailing_channels(array.shape) or array.shape[0] <= _MAX_COLOR_CHANNELS else 3
    return array.ndim - (array.ndim > 3)


def has_trailing_channels(shape: tuple[int, ...]) -> bool:
    return shape[-1] <= _MAX_INFERRED_CHANNELS and shape[-1] < min(shape[:-1])


def is_elongated(shape: tuple[int, ...]) -> bool:
    return max(shape) >= _MIN_SIGNAL_ASPECT_RATIO * min(shape)


def has_image_dtype(dtype: np.dtype) -> bool:
    return dtype in (np.uint8, bool)


def _is_signal(array: np.ndarray, is_mask: bool) -> bool:
    if has_trailing_channels(array.shape) and array.shape[-1] <= _MAX_COLOR_CHANNELS:
        return True
    return not is_mask and min(array.shape) <= _MAX_INFERRED_CHANNELS and is_elongated(array.shape)


MAX_NPZ_BYTES = 4 * GIB
_EXPECTED_CONTENT = "an .npz file of plain arrays"


def map_npy(path: Path) -> np.ndarray:
    """Returns the array of a .npy file as a read-only memory map."""
    with wrap_decode_errors(path, "a .npy file of numbers of one shape, or of strings from astype(str)"):
        require_size(path, path.stat().st_size, MAX_NPZ_BYTES)
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))


def list_npz_keys(file: File) -> list[str]:
    with wrap_decode_errors(file.path, _EXPECTED_CONTENT), zipfile.ZipFile(io.BytesIO(file.content)) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


def read_npz(file: File, keys: Sequence[str]) -> dict[str, np.ndarray]:
    with wrap_decode_errors(file.path, _EXPECTED_CONTENT), zipfile.ZipFile(io.BytesIO(file.content)) as archive:
        require_size(file.path, sum(member.file_size for member in archive.infolist()), MAX_NPZ_BYTES)
        if missing_keys := [key for key in keys if f"{key}.npy" not in archive.namelist()]:
            raise create_file_error(file.path, f"it has no array {missing_keys[0]!r}", f"Expected {', '.join(keys)}.")
        arrays = {}
        for key in keys:
            try:
                arrays[key] = np.lib.format.read_array(archive.open(f"{key}.npy"), allow_pickle=False)
            except ValueError as error:
                if "allow_pickle" not in str(error):
                    raise
                cause = f"{key} contains pickled Python objects, which could execute code"
                advice = "Save plain arrays: numbers of one shape, or astype(str)."
                raise create_file_error(file.path, cause, advice) from error
        return arrays
