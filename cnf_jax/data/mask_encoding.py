"""The encoding of classes in mask files: as values, palette indices or colors.

A *key* is an integer that identifies a pixel's value, palette index or color, so that one lookup table serves all.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cnf_jax.data.columns import IGNORE, get_index_dtype
from cnf_jax.data.formats.base import DecodedImage
from cnf_jax.data.mask_runs import MaskRuns

Color = tuple[int, int, int]
FOREGROUND_VALUES = (1, 255, 65535)
"""The values that may encode the foreground class of a binary mask."""

_COLOR_KEY_OFFSET = 1 << 40  # greater than any mask value


def pack_colors(colors: Any) -> Any:
    """Returns the keys of `colors`, [..., 3]. The key of a gray color is its level."""
    red, green, blue = np.moveaxis(np.asarray(colors, np.int64), -1, 0)
    is_gray = (red == green) & (green == blue)
    return np.where(is_gray, red, _COLOR_KEY_OFFSET + (red << 16) + (green << 8) + blue)


def unpack_color(key: int) -> Color:
    return (key >> 16 & 255, key >> 8 & 255, key & 255) if is_color_key(key) else (key, key, key)


def is_color_key(key: int) -> bool:
    return key >= _COLOR_KEY_OFFSET


def _format_color(color: Color) -> str:
    return f"#{bytes(color).hex()}"


def format_key(key: int) -> str:
    return _format_color(unpack_color(key)) if is_color_key(key) else str(key)


def compute_pixel_keys(image_data: DecodedImage) -> np.ndarray:
    """Returns the key of each pixel: its value, its palette index, or the key of its color."""
    pixels = image_data.pixels
    return pixels[..., 0] if (pixels[..., 1:] == pixels[..., :1]).all() else pack_colors(pixels)


def encode_runs(image_data: DecodedImage) -> MaskRuns:
    """Returns the runs of the keys that `compute_pixel_keys` assigns. It reads the key of one pixel per run."""
    pixels = image_data.pixels.reshape(-1, image_data.pixels.shape[-1])
    is_boundary = functools.reduce(np.logical_or, (channel[1:] != channel[:-1] for channel in pixels.T))
    bounds = np.concatenate([[0], np.flatnonzero(is_boundary) + 1, [len(pixels)]], dtype=np.int32)
    keys, key_indices = np.unique(compute_pixel_keys(DecodedImage(pixels[bounds[:-1]], None)), return_inverse=True)
    colors = None if image_data.palette is None else tuple(pack_colors(image_data.palette[keys]).tolist())
    key_indices = key_indices.astype(np.min_scalar_type(len(keys)))
    return MaskRuns(image_data.pixels.shape[:-1], keys, colors, key_indices, np.diff(bounds))


def count_distinct_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sorted distinct `keys` and their counts."""
    runs = encode_runs(DecodedImage(keys[..., None], None))
    return runs.keys, runs.count_pixels()


@dataclass(frozen=True)
class MaskEncoding:
    """The pixel value, color or palette entry of each class. Without any, the pixel values are the class indices."""

    values: tuple[int, ...] = ()
    colors: tuple[Color, ...] = ()
    ignored: tuple[int, ...] = ()  # values, or color keys
    threshold: int | None = None  # the minimum foreground value of a binary mask

    def to_json(self) -> dict[str, Any]:
        """Returns the stored fields, in a fixed order."""
        return {"values": self.values, "colours": self.colors, "ignored": self.ignored, "threshold": self.threshold}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "MaskEncoding":
        colors: Any = tuple(map(tuple, fields["colours"]))
        return cls(tuple(fields["values"]), colors, tuple(fields["ignored"]), fields["threshold"])

    @property
    def is_binary(self) -> bool:
        return len(self.values) == 2 and self.values[0] == 0 and self.values[1] in FOREGROUND_VALUES

    @property
    def class_names(self) -> tuple[str, ...]:
        if self.is_binary:
            return ("background", "foreground")
        return tuple(map(str, self.values)) or tuple(map(_format_color, self.colors))

    def compute_class_indices(self, image_data: DecodedImage) -> np.ndarray:
        """Returns the class index of each pixel. Raises a `LookupError` for a value that encodes no class."""
        return self.expand_class_indices(encode_runs(image_data))

    def expand_class_indices(self, runs: MaskRuns) -> np.ndarray:
        """Returns the result of `compute_class_indices` for the mask that `runs` encodes."""
        return runs.expand_values(self.map_keys_to_classes(runs.keys.tolist(), runs.colors))

    def map_keys_to_classes(self, keys: Sequence[int], colors: Sequence[int] | None) -> np.ndarray:
        """Returns the class index of each of one mask's `keys`. `colors` are their `MaskRuns.colors`."""
        for candidate_keys in self._list_candidate_keys(keys, colors):
            class_by_key = self._create_class_table(candidate_keys) | dict.fromkeys(self.ignored, IGNORE)
            if not (unknown_keys := [key for key in candidate_keys if key not in class_by_key]):
                classes = [class_by_key[key] for key in candidate_keys]
                return np.array(classes, get_index_dtype(max(len(self.values), len(self.colors), max(classes) + 1)))
        value = format_key(unknown_keys[0])
        raise LookupError(f"it has the value {value}, which is not a class of the training masks.")

    def _list_candidate_keys(self, keys: Sequence[int], colors: Sequence[int] | None) -> list[Sequence[int]]:
        """Returns the key lists to try: palette indices first if the training masks shared a palette, else colors."""
        if colors is None:
            return [keys]
        return [keys, colors] if bool(self.values) == bool(self.colors) else [colors, keys]

    def _create_class_table(self, keys: Sequence[int]) -> dict[int, int]:
        if self.threshold is not None:
            return {key: int(max(unpack_color(key)) >= self.threshold) for key in keys}
        if self.colors and (not self.values or any(map(is_color_key, keys))):
            return {key: index for index, key in enumerate(pack_colors(self.colors).tolist())}
        if not self.values:
            return {key: key for key in keys if not is_color_key(key)}
        foreground_classes = dict.fromkeys(FOREGROUND_VALUES if self.is_binary else (), 1)
        return foreground_classes | {key: index for index, key in enumerate(self.values)}

    def encode_mask(self, mask: np.ndarray) -> DecodedImage:
        """Converts the class indices `mask` to pixels. It is the inverse of `compute_class_indices`."""
        if self.colors and not self.values:
            return DecodedImage(np.array(self.colors, np.uint8)[mask], None)
        values = np.array(self.values or range(int(mask.max()) + 1))
        dtype = np.result_type(np.min_scalar_type(values.min()), np.min_scalar_type(values.max()))
        palette = None
        if self.colors:
            palette = np.zeros((256, 3), np.uint8)
            palette[values] = self.colors
        return DecodedImage(values.astype(dtype)[mask][..., None], palette)
