"""The `FileFormat` interface, its argument and result types, and the operations that the formats share."""

import functools
import math
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from cnf_jax.data.file import create_file_error
from cnf_jax.data.formats.voxel_grid import VoxelGrid
from cnf_jax.errors import UserError

MAX_PIXELS = 2**28  # per image or volume: 16,384×16,384
ORIENTATION_TAG = 0x0112
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations that swap height and width

AxisSource = Literal["format", "shape", "pages"]
"""The evidence for the meaning of an example's axes: file metadata, the array shape, or only the TIFF page count."""


class DecodeOptions(NamedTuple):
    rank: int | None = None  # the expected number of spatial axes; None infers it
    size: tuple[int, ...] | None = None  # the target size; a much larger JPEG is decoded at a reduced scale
    channels: int | None = None  # the expected channel count, which identifies an unnamed channel axis
    is_mask: bool = False
    keep_background: bool = False  # see `remove_alpha`


class DecodedImage(NamedTuple):
    pixels: np.ndarray  # [*size, channels]
    palette: np.ndarray | None  # [256, 3], indexed by `pixels`

    @property
    def colors(self) -> np.ndarray:
        return self.pixels if self.palette is None else self.palette[self.pixels[..., 0]]


class DecodedFile(NamedTuple):
    image_data: DecodedImage  # upright, channels last
    sample_rate: int | None = None
    white_level: int | None = None  # set for uint16 pixels whose file declares 9 to 15 bits
    orientation: int = 1  # the EXIF orientation that was applied
    axis_source: AxisSource = "format"
    has_page_channels: bool = False  # whether the requested rank turned TIFF pages into channels
    grid: VoxelGrid | None = None  # set for NIfTI and DICOM, whose pixels are in the canonical orientation
    modalities: tuple[str, ...] = ()  # per channel, if declared
    subject_digests: tuple[bytes, ...] = ()  # see `DicomFile`


class Header(NamedTuple):
    """The metadata of one example. It includes every field of `DecodedFile` except `image_data`."""

    size: tuple[int, ...]  # upright
    channels: int  # without alpha
    dtype: str
    sample_rate: int | None = None  # the sample rate of audio
    peak: float | None = None  # the maximum value, if the file was decoded
    white_level: int | None = None
    orientation: int = 1
    axis_source: AxisSource = "format"
    has_page_channels: bool = False
    grid: VoxelGrid | None = None
    modalities: tuple[str, ...] = ()
    subject_digests: tuple[bytes, ...] = ()


class FileFormat(ABC):
    """A format that stores one example per file. To add one, subclass this and list it in `registry.FORMATS`."""

    suffixes: tuple[str, ...]  # lowercase, with the leading dot

    def matches_file(self, suffix: str | None, content: bytes) -> bool:
        """Returns whether this format decodes a file that has this registered `suffix` and this `content`."""
        return suffix in self.suffixes

    @abstractmethod
    def decode_file(self, path: str | Path, content: bytes, options: DecodeOptions) -> DecodedFile:
        """Decodes `content`, which was read from `path`. Raises a `UserError` if it is invalid."""

    def read_header(self, path: str | Path, content: bytes, rank: int | None) -> Header:
        """Validates `content` and returns its metadata. The default implementation decodes the whole file."""
        return create_header(path, self.decode_file(path, content, DecodeOptions(rank)))

    def write_mask(self, path: Path, mask: DecodedImage) -> None:
        raise UserError(f"Cannot write a mask in the format of {path}. Use the suffix .png or .tif.")


class VolumeFormat(FileFormat):
    """A format that positions its voxels in the patient."""

    @abstractmethod
    def read_grid(self, path: str | Path, content: bytes) -> VoxelGrid:
        """Returns the grid of a file without decoding its voxels."""


class CompositeSource(ABC):
    """An `ExampleSource` that has a voxel grid, and may consist of several files. Its `str` names it."""

    @abstractmethod
    def decode(self, options: DecodeOptions) -> DecodedFile: ...

    @abstractmethod
    def read_grid(self) -> VoxelGrid: ...

    def __call__(self) -> np.ndarray:
        return self.decode(DecodeOptions()).image_data.pixels


def decode_voxels(voxels: np.ndarray, grid: VoxelGrid, options: DecodeOptions) -> DecodedFile:
    """Converts `voxels`, [i, j, k, channels]. A single slice is 2-D unless `options.rank` is 3."""
    if options.is_mask and voxels.dtype.kind == "f" and np.allclose(rounded := np.rint(voxels), voxels, 0, 0.02):
        voxels = rounded  # a slope that was fitted to the range of the labels leaves rounding errors
    return DecodedFile(DecodedImage(grid.to_canonical(voxels, options.rank or 2), None), grid=grid)


def create_header(path: object, decoded: DecodedFile) -> Header:
    array = decoded.image_data.colors
    if array.dtype.kind not in "biuf" or not array.size or (array.dtype.kind == "f" and not np.isfinite(array).all()):
        cause = "it is empty, or contains NaN, infinity or non-numeric values"
        raise create_file_error(path, cause, "Replace those values.")
    metadata = {name: value for name, value in decoded._asdict().items() if name != "image_data"}
    return Header(array.shape[:-1], array.shape[-1], _get_dtype_name(array.dtype), peak=float(array.max()), **metadata)


@functools.cache
def _get_dtype_name(dtype: np.dtype) -> str:
    return dtype.name  # NumPy formats it in Python on each access, which is slow for the rows of an array


def require_pixel_count(path: object, size: tuple[int, ...], channels: int = 1) -> None:
    if math.prod(size) > MAX_PIXELS or math.prod(size) * channels > 4 * MAX_PIXELS:
        cause = f"it is {'×'.join(map(str, size))} with {channels} channel(s), and the limit is {MAX_PIXELS:,} pixels"
        raise create_file_error(path, f"{cause} of up to 4 channels", "Split it into smaller images.")


def pad_palette(colors: np.ndarray) -> np.ndarray:
    return np.pad(colors, [(0, max(256 - len(colors), 0)), (0, 0)]).astype(np.uint8)


def convert_to_native_byte_order(array: np.ndarray) -> np.ndarray:
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Transposes and flips `pixels` as the EXIF or TIFF `orientation` tag specifies."""
    if orientation in TRANSPOSED_ORIENTATIONS:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
