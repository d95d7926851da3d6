"""The list of file formats, and the functions that dispatch to the format of a file."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cnf_jax.data.file import create_file_error, read_bytes
from cnf_jax.data.formats.audio import AudioFormat
from cnf_jax.data.formats.base import (
    CompositeSource,
    DecodedFile,
    DecodedImage,
    DecodeOptions,
    FileFormat,
    Header,
    VolumeFormat,
    apply_orientation,
    create_header,
)
from cnf_jax.data.formats.dicom import DicomFormat, is_dicom_file, open_series_directory
from cnf_jax.data.formats.nifti import NiftiFormat
from cnf_jax.data.formats.numpy_array import NpyFormat, decode_array
from cnf_jax.data.formats.pillow_image import PillowFormat, decode_image, stream_large_png
from cnf_jax.data.formats.tiff import TiffFormat
from cnf_jax.data.formats.unsupported import reject_unsupported_format
from cnf_jax.data.formats.voxel_grid import VoxelGrid

FORMATS: tuple[FileFormat, ...] = (
    NiftiFormat(),
    DicomFormat(),
    AudioFormat(),
    TiffFormat(),
    PillowFormat(),
    NpyFormat(),
)
"""The first format that matches a file decodes it."""

SUFFIXES = tuple(sorted(suffix for entry in FORMATS for suffix in entry.suffixes))
AUDIO_SUFFIXES, TIFF_SUFFIXES = AudioFormat.suffixes, TiffFormat.suffixes
NIFTI_SUFFIXES, DICOM_SUFFIXES = NiftiFormat.suffixes, DicomFormat.suffixes


@dataclass(frozen=True)
class OrientedMask:
    """A mask file that is aligned with the stored pixels of an image, and so needs that image's EXIF orientation."""

    path: "ExampleSource"
    orientation: int

    def __str__(self) -> str:
        return str(self.path)


ExampleSource = str | Path | OrientedMask | Callable[[], np.ndarray]
"""A file, or a callable that returns one row of a larger store. Its `str` identifies the row, and for audio it has a
`sample_rate` attribute."""


def find_suffix(path: str | Path) -> str | None:
    """Returns the longest registered suffix that `path` ends with, ignoring case, or None."""
    name = str(path).lower()
    matches = (suffix for entry in FORMATS for suffix in entry.suffixes if name.endswith(suffix))
    return max(matches, key=len, default=None)


def is_volume_source(source: ExampleSource | None) -> bool:
    """Returns whether `source` has a voxel grid, without decoding it."""
    if not isinstance(source, str | Path):
        return isinstance(source, CompositeSource)
    suffix = find_suffix(source)
    return suffix in NIFTI_SUFFIXES + DICOM_SUFFIXES if suffix else is_dicom_file(source)


def read_grid(source: ExampleSource) -> VoxelGrid:
    """Returns the grid of a `source` for which `is_volume_source` holds."""
    if isinstance(source, CompositeSource):
        return source.read_grid()
    file_format, content = _detect_format(str(source))
    assert isinstance(file_format, VolumeFormat)
    return file_format.read_grid(str(source), content)


def read_header(source: ExampleSource, rank: int | None, content: bytes | None = None) -> Header:
    """Validates `source` and returns its metadata. `content` is the file's bytes, if they are already read."""
    if not isinstance(source, str | Path):
        return create_header(source, decode_file(source, rank))
    file_format, content = _detect_format(source, content)
    return file_format.read_header(source, content, rank)


def decode_file(
    source: ExampleSource, rank: int | None, size: tuple[int, ...] | None = None, **other_options: Any
) -> DecodedFile:
    """Decodes `source`. `rank`, `size` and `other_options` are the fields of `DecodeOptions`."""
    if isinstance(source, OrientedMask):
        pixels, palette = decode_file(source.path, rank, is_mask=True).image_data
        image_data = DecodedImage(apply_orientation(pixels, source.orientation), palette)
        return DecodedFile(image_data, orientation=source.orientation)
    options = DecodeOptions(rank, size, **other_options)
    if isinstance(source, CompositeSource):
        return source.decode(options)
    if callable(source):
        return decode_array(source(), options, getattr(source, "sample_rate", None))
    if find_suffix(source) is None and Path(source).is_dir():
        return open_series_directory(Path(source)).decode(options)
    if decoded := stream_large_png(source, options):
        return decoded
    file_format, content = _detect_format(source)
    return file_format.decode_file(source, content, options)


def decode_example(source: ExampleSource, rank: int | None) -> tuple[np.ndarray, int | None]:
    """Returns the upright values of `source` without alpha, [*size, channels], and its sample rate."""
    decoded = decode_file(source, rank)
    return decoded.image_data.colors, decoded.sample_rate


def decode_image_colors(image: Any) -> np.ndarray:
    """Returns the upright colors of a Pillow `image` without alpha, [height, width, channels]."""
    return decode_image(image).image_data.colors


def decode_mask(source: ExampleSource, rank: int | None) -> DecodedImage:
    """Decodes `source` to integer pixels with 1 or 3 channels."""
    return convert_mask_pixels(source, decode_file(source, rank, is_mask=True).image_data)


def convert_mask_pixels(source: ExampleSource, image_data: DecodedImage) -> DecodedImage:
    """Returns `image_data`, which was decoded from `source`, as `decode_mask` does."""
    pixels, palette = image_data
    if pixels.shape[-1] not in (1, 3, 4):
        raise create_file_error(source, f"it has {pixels.shape[-1]} channels", "Save the mask as grayscale or RGB.")
    if pixels.dtype == bool:
        pixels = pixels * np.uint8(255)
    if pixels.dtype.kind == "f":
        if not (np.abs(pixels) < 2**31).all() or (pixels % 1).any():
            advice = "If it was interpolated, resize the original with nearest-neighbor sampling."
            raise create_file_error(source, "the mask has non-integer values", advice)
        pixels = pixels.astype(np.int32)
    return DecodedImage(pixels[..., :3], palette)


def write_mask(path: Path, mask: DecodedImage) -> None:
    """Writes `mask` in the format of the suffix of `path`, or as PNG if the suffix is not registered."""
    suffix = find_suffix(path)
    next((entry for entry in FORMATS if suffix in entry.suffixes), PillowFormat()).write_mask(path, mask)


def _detect_format(path: str | Path, content: bytes | None = None) -> tuple[FileFormat, bytes]:
    """Returns the format and the content of a file. Pillow gets any file that no format matches."""
    if (suffix := find_suffix(path)) is None:
        reject_unsupported_format(path)
    content = content or read_bytes(path)
    matches = (entry for entry in FORMATS if entry.matches_file(suffix, content))
    return next(matches, PillowFormat(has_registered_suffix=suffix is not None)), content
