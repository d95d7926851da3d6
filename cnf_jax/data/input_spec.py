"""The input specification: how a file, a Pillow image or an array becomes a raw example. Stored models include it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from cnf_jax.data import conversion
from cnf_jax.data.digit_normalization import normalize_digits
from cnf_jax.data.formats.base import DecodedFile
from cnf_jax.data.formats.nifti import write_nifti_mask
from cnf_jax.data.formats.registry import ExampleSource, convert_mask_pixels, decode_file, read_header, write_mask
from cnf_jax.data.formats.voxel_grid import VoxelGrid
from cnf_jax.data.mask_encoding import MaskEncoding
from cnf_jax.data.transparency import remove_alpha
from cnf_jax.data.value_range import ValueRange
from cnf_jax.data.volume_spec import VolumeSpec
from cnf_jax.errors import UserError, require_choice, require_count

KINDS = ("image", "audio", "array")


@dataclass(frozen=True)
class InputSpec:
    """The conversion of inputs to the format of a model's training data. Invalid inputs raise a `UserError`.

    Attributes:
        kind: "image" (including volumes) is resized, "audio" is cropped or padded, and "array" is any other signal.
        rank: The number of spatial axes, from 1 to 3.
        channels: The number of channels.
        dtype: The dtype of a raw example.
        size: The spatial size of a raw example. None keeps the size of each input, as segmentation does.
        sample_rate: The rate to which audio is resampled. None keeps the rate of each file.
        masks: The encoding of classes in mask files. None means class indices.
        white: The white level, if `dtype` does not imply it.
        value_range: The range of the training values. None accepts every scale.
        normalize_digits: Whether an image is inverted, cropped and centered like those of MNIST.
        keep_background: Whether a transparent drawing keeps its stored background if that differs from its foreground.
        transpose_files: Whether files are transposed to match a data set with transposed images, such as EMNIST.
        allows_page_channels: Whether the pages of a TIFF may be used as channels.
        channel_names: The titles of the columns that are the channels of a CSV recording, if it had a header.
        volume: For a model of NIfTI or DICOM data, its voxel spacing and its intensity normalization.

    Examples:
        >>> import cnf_jax
        >>> input_spec = cnf_jax.load("mnist_sparse").file_intake
        >>> input_spec.kind, input_spec.size, input_spec.channels
        ('image', (28, 28), 1)
    """

    kind: str
    rank: int
    channels: int
    dtype: str
    size: tuple[int, ...] | None = None
    sample_rate: int | None = None
    masks: MaskEncoding | None = None
    white: int | None = None
    value_range: ValueRange | None = None
    normalize_digits: bool = False
    keep_background: bool = False
    transpose_files: bool = False
    allows_page_channels: bool = field(default=False, compare=False)
    volume: VolumeSpec | None = None
    channel_names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_choice("kind of input", self.kind, KINDS)
        require_count("The rank of an input", self.rank, 1, 3)

    def to_json(self) -> dict[str, Any]:
        """Returns the stored fields, in a fixed order. Those after `white` are omitted at their defaults."""
        optional_fields = {
            "value_range": self.value_range and self.value_range.to_json(),
            "channel_names": self.channel_names,
            "normalize_digits": self.normalize_digits,
            "keep_background": self.keep_background,
            "transpose_files": self.transpose_files,
            "allows_page_channels": self.allows_page_channels,
            "volume": self.volume and self.volume.to_json(),
        }
        return {
            "kind": self.kind,
            "rank": self.rank,
            "channels": self.channels,
            "dtype": self.dtype,
            "size": self.size,
            "sample_rate": self.sample_rate,
            "masks": self.masks and self.masks.to_json(),
            "white": self.white,
            **{key: value for key, value in optional_fields.items() if value},
        }

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "InputSpec":
        size, masks, value_range = fields.get("size"), fields.get("masks"), fields.get("value_range")
        return cls(
            kind=fields["kind"],
            rank=fields["rank"],
            channels=fields["channels"],
            dtype=fields["dtype"],
            size=tuple(size) if size else None,
            sample_rate=fields.get("sample_rate"),
            masks=MaskEncoding.from_json(masks) if masks else None,
            white=fields.get("white"),
            value_range=ValueRange.from_json(value_range) if value_range else None,
            channel_names=tuple(fields.get("channel_names", ())),
            normalize_digits=fields.get("normalize_digits", False),
            keep_background=fields.get("keep_background", False),
            transpose_files=fields.get("transpose_files", False),
            allows_page_channels=fields.get("allows_page_channels", False),
            volume=VolumeSpec.from_json(fields["volume"]) if fields.get("volume") else None,
        )

    def format_checksum_text(self) -> str:
        """Returns the text hashed into `data.json` for streamed data. If it changes, stored runs cannot resume."""

        def format_fields(fields: Mapping[str, Any]) -> dict[str, str]:
            return {key: f"{key}={value!r}" for key, value in fields.items() if key != "allows_page_channels"}

        fields = self.to_json()
        entries = format_fields(fields)
        if fields["masks"]:
            entries["masks"] = f"masks=MaskCode({', '.join(format_fields(fields['masks']).values())})"
        return f"Intake({', '.join(entries.values())})"

    @property
    def white_level(self) -> int | None:
        """The value of white in a raw example, or None if the scale of the values is unknown."""
        return self.white or conversion.WHITE_LEVELS.get(self.dtype)

    @property
    def ct_channel_flags(self) -> tuple[bool, ...] | None:
        """Whether each channel of a volume is in Hounsfield units rather than standardized. None for other inputs."""
        return tuple(window is not None for window in self.volume.windows) if self.volume else None

    def read(self, path: ExampleSource) -> np.ndarray:
        """Reads a file as one raw example, as training does.

        Args:
            path: An image, TIFF, audio, .npy, NIfTI or DICOM file, or the directory of a DICOM series.

        Returns:
            An array of shape [*size, channels] and type `dtype`.

        Examples:
            >>> import cnf_jax
            >>> from PIL import Image
            >>> Image.new("RGB", (90, 60), "white").save("blank.png")
            >>> cnf_jax.load("mnist_sparse").file_intake.read("blank.png").shape
            (28, 28, 1)
        """
        decoded = decode_file(path, self.rank, self.size, channels=self.channels, keep_background=self.keep_background)
        try:
            return self.resize(self.convert_file(decoded))
        except UserError as error:
            raise UserError(f"Cannot use {path}: {error}") from error

    def convert_file(self, decoded: DecodedFile) -> np.ndarray:
        """Converts the channels and the value scale of `decoded`. Only a volume is also resampled."""
        if decoded.has_page_channels and not self.allows_page_channels:
            raise UserError(
                f"it is a stack of {decoded.image_data.pixels.shape[-1]} pages, and the inputs are {self.rank}-D. "
                "Save each page as a file, or save the pages as the channels of one image."
            )
        example = self._convert_example(decoded.image_data.colors, decoded.sample_rate, decoded.white_level)
        if self.volume and decoded.grid:
            return self.volume.resample(example, self.size or self.volume.compute_size(decoded.grid))
        return example.swapaxes(0, 1) if self.transpose_files else example

    def convert_array(self, array: np.ndarray) -> np.ndarray:
        """Converts the channels, the value scale and the size of `array`, which is [*size] or [*size, channels]."""
        return self.resize(self._convert_example(array))

    def convert_batch(self, batch: np.ndarray) -> np.ndarray:
        """Converts the channels and the value scale of `batch`, [batch, *size, channels], without resizing it.

        Unlike in `convert_file`, values that may already be on the raw scale are kept, with their dtype.
        """
        if not batch.size:
            return batch
        if self.volume:
            return np.stack([self._convert_example(x) for x in batch])
        if self.kind == "audio" and self.sample_rate:
            is_raw = (batch.dtype.name, batch.shape[-1]) == (self.dtype, self.channels)
            return batch if is_raw else np.stack([self._convert_example(x) for x in batch])
        if self._has_alpha(batch):
            batch = np.stack([remove_alpha(x, keep_background=self.keep_background) for x in batch])
        if self.kind == "image" and batch.dtype.name in conversion.WHITE_LEVELS and not self._may_be_raw(batch):
            batch = self._rescale(batch, None)
        if self.white and self.dtype == "uint8" and batch.max() > self.white:
            raise UserError(f"the model takes values up to {self.white}, not {batch.max()}. Scale them.")
        return self._validate_and_convert_channels(batch)

    def resize(self, example: np.ndarray) -> np.ndarray:
        """Resizes a converted `example` to `size`."""
        if self.normalize_digits:
            return normalize_digits(example[None])[0]
        if self.size is None:
            return example
        if self.volume:
            return self.volume.resample(example, self.size)
        if self.kind == "audio":
            return conversion.crop_or_pad_center(example, self.size)
        max_stretch = math.inf if self.masks else conversion.MAX_STRETCH  # a mask is never padded
        return conversion.resize_with_padding(example, self.size, max_stretch)

    def read_original_size(self, path: ExampleSource) -> tuple[int, ...]:
        """Returns the upright size of the file at `path`, which `write_mask` needs if `size` is set."""
        return read_header(path, self.rank).size

    def read_mask(self, path: ExampleSource) -> np.ndarray:
        """Reads a mask file as class indices or IGNORE, resized or resampled like its image."""
        decoded = decode_file(path, self.rank, is_mask=True)
        try:
            mask = (self.masks or MaskEncoding()).compute_class_indices(convert_mask_pixels(path, decoded.image_data))
        except LookupError as error:
            raise UserError(f"Cannot use {path}: {error.args[0]}") from error
        size = self.size or (self.volume and decoded.grid and self.volume.compute_size(decoded.grid))
        return conversion.resize_nearest(mask, size) if size else mask

    @property
    def mask_suffix(self) -> str:
        """The suffix of a file format that can store this specification's masks."""
        fits_16_bits = self.masks is None or all(0 <= value <= 65535 for value in self.masks.values)
        return ".png" if self.rank == 2 and fits_16_bits else ".tif"

    def write_mask(self, path: Path, mask: np.ndarray, size: tuple[int, ...] | None = None) -> None:
        """Writes the class indices `mask`, resized to `size`, in the encoding of the training masks."""
        resized = mask if size is None else conversion.resize_nearest(mask, size)
        write_mask(path, (self.masks or MaskEncoding()).encode_mask(resized))

    def write_volume_mask(self, path: Path, mask: np.ndarray, grid: VoxelGrid) -> None:
        """Writes the class indices `mask` as NIfTI on `grid`, with the values of the training masks if they had any."""
        encoding = MaskEncoding((self.masks or MaskEncoding()).values)
        values = encoding.encode_mask(conversion.resize_nearest(mask, grid.get_size(self.rank))).pixels[..., 0]
        write_nifti_mask(path, grid.from_canonical(values), grid)

    def _convert_example(
        self, array: np.ndarray, sample_rate: int | None = None, source_white_level: int | None = None
    ) -> np.ndarray:
        x = array[..., None] if array.ndim == self.rank else array
        if x.ndim != self.rank + 1 or not x.size or x.dtype.kind not in "biuf":
            raise UserError(f"it is {x.dtype} of shape {array.shape}, but the inputs are numeric {self.rank}-D arrays.")
        if x.dtype.kind == "f" and not np.isfinite(x).all():
            raise UserError("it contains NaN or infinity. Replace those values.")
        if self.kind == "audio":
            return conversion.convert_audio(x, self.channels, np.dtype(self.dtype), sample_rate, self.sample_rate)
        if self.volume:
            is_rgb_or_gray = self.rank == 2 and not any(self.volume.windows) and x.dtype == np.uint8
            x = conversion.convert_channels(x, self.channels, is_image=is_rgb_or_gray)
            return self.volume.normalize_intensities(x)
        if self._has_alpha(x):
            x = remove_alpha(x, keep_background=self.keep_background)
        return self._validate_and_convert_channels(self._rescale(x, source_white_level))

    def _has_alpha(self, x: np.ndarray) -> bool:
        """Returns whether the last channel is alpha. With two channels, one must be constant, so no data is lost."""
        if self.kind != "image" or self.channels not in (1, 3) or x.dtype == bool:
            return False
        return x.shape[-1] == 4 or (x.shape[-1] == 2 and not np.ptp(x.reshape(-1, 2), axis=0).all())

    def _may_be_raw(self, x: np.ndarray) -> bool:
        """Returns whether the integer array `x` has `dtype`, or is within a white level below that of its dtype."""
        white_level = self.white_level or 0
        is_narrower = 0 < white_level < conversion.WHITE_LEVELS[x.dtype.name]
        return x.dtype.name == self.dtype or (is_narrower and x.max() <= white_level)

    def _rescale(self, x: np.ndarray, source_white_level: int | None) -> np.ndarray:
        """Maps the white level of `x` to `white_level` if both are known. The file declares `source_white_level`."""
        dtype, white_level, value_range = np.dtype(self.dtype), self.white_level, self.value_range
        if x.dtype == dtype == np.uint8 and white_level == (source_white_level or 255):
            return x
        if x.dtype == dtype == np.uint16 and not (source_white_level and self.white == 65535):
            return x  # 12-bit values in uint16 are kept unscaled, as in training
        if white_level and x.dtype.name in conversion.WHITE_LEVELS:
            source_white_level = source_white_level or conversion.infer_white_level(x, is_image=self.kind == "image")
            return conversion.scale_levels(x, source_white_level, white_level, dtype)
        if white_level and self.kind == "image" and dtype.kind == "u" and conversion.is_in_unit_range(x):
            return conversion.scale_levels(x, 1, white_level, dtype)
        is_8_bit_image = self.kind == "image" and x.dtype in (np.uint8, bool)
        if is_8_bit_image and value_range and x.any() and (value_range.minimum < 0 or value_range.maximum > 255):
            raise value_range.create_error(x)
        return conversion.cast_exactly(x, dtype)

    def _validate_and_convert_channels(self, x: np.ndarray) -> np.ndarray:
        """Checks the values of `x` against `value_range`, and converts it to `channels`."""
        if self.value_range:
            self.value_range.validate(x, is_image=self.kind == "image")
        return conversion.convert_channels(x, self.channels, is_image=self.kind == "image")
