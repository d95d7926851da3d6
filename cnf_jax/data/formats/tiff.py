"""TIFF images and stacks, with the values and the axes that their tags declare."""

import io
import math
from pathlib import Path
from typing import Any

import numpy as np

from cnf_jax.data.file import create_file_error, wrap_decode_errors
from cnf_jax.data.formats.base import (
    ORIENTATION_TAG,
    AxisSource,
    DecodedFile,
    DecodedImage,
    DecodeOptions,
    FileFormat,
    apply_orientation,
    convert_to_native_byte_order,
    pad_palette,
    require_pixel_count,
)
from cnf_jax.data.formats.numpy_array import has_trailing_channels
from cnf_jax.data.formats.pillow_image import decode_image, open_image
from cnf_jax.data.transparency import remove_alpha

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # TIFF and BigTIFF, in both byte orders
_NODATA_TAG = 42113  # GDAL_NODATA
_CHANNEL_AXES, _UNNAMED_AXES = "CS", "IQ"  # tifffile's axis codes
_PILLOW_COLOR_SPACES = ("SEPARATED", "YCBCR", "CIELAB")  # tifffile returns their samples unconverted
_UNSUPPORTED_COLOR_SPACES = ("SEPARATED", "CIELAB", "ICCLAB", "ITULAB")
_ALPHA_SAMPLES = ((1,), (2,))  # associated and unassociated


class TiffFormat(FileFormat):
    suffixes = (".tif", ".tiff")

    def matches_file(self, suffix: str | None, content: bytes) -> bool:
        return content.startswith(_SIGNATURES)

    def decode_file(self, path: str | Path, content: bytes, options: DecodeOptions) -> DecodedFile:
        import tifffile

        with wrap_decode_errors(path, "a TIFF image"), tifffile.TiffFile(io.BytesIO(content)) as tiff:
            page = tiff.series[0].keyframe
            color_space = tifffile.PHOTOMETRIC(page.photometric).name
            orientation = int(page.tags.valueof(ORIENTATION_TAG, 1))
            if color_space in _PILLOW_COLOR_SPACES and page.bitspersample == 8 and len(tiff.pages) == 1:
                with open_image(path, content) as image:
                    return decode_image(image, content, is_mask=options.is_mask)._replace(orientation=orientation)
            is_raw_ycbcr = color_space == "YCBCR" and page.compression != tifffile.COMPRESSION.JPEG
            if color_space in _UNSUPPORTED_COLOR_SPACES or is_raw_ycbcr:
                cause = f"{len(tiff.pages)} page(s) of {page.bitspersample}-bit {color_space} are not supported"
                raise create_file_error(path, cause, "Save it as RGB or grayscale.")

            array, axes = _read_series(path, tiff)
            pixels, axis_source, has_page_channels = _move_channels_last(array, axes, options.rank, tiff.is_shaped)
            if (nodata := page.tags.valueof(_NODATA_TAG)) is not None:
                pixels = _replace_nodata(path, pixels, float(str(nodata).replace(",", ".")), options.is_mask)
            palette, white_level = None, None
            if color_space == "PALETTE" and pixels.dtype in (np.uint8, bool):
                colors = np.asarray(page.colormap).T
                pixels, palette = pixels.astype(np.uint8), pad_palette(colors >> 8 if colors.max() > 255 else colors)
            elif not options.is_mask:  # ImageJ saves masks as MINISWHITE for display only, so they are not inverted
                pixels, white_level = _convert_levels(pixels, page.bitspersample, color_space == "MINISWHITE")
            if _has_alpha(tiff, pixels):
                pixels = remove_alpha(pixels, is_mask=options.is_mask, keep_background=options.keep_background)
            orientation = orientation if pixels.ndim == 3 else 1
            image_data = DecodedImage(apply_orientation(pixels, orientation), palette)
            return DecodedFile(image_data, None, white_level, orientation, axis_source, has_page_channels)

    def write_mask(self, path: Path, mask: DecodedImage) -> None:
        import tifffile

        is_rgb = mask.pixels.shape[-1] == 3
        pixels = mask.pixels if is_rgb else mask.pixels[..., 0]
        axes = "ZYX"[is_rgb - pixels.ndim :] + "S" * is_rgb
        photometric = "rgb" if is_rgb else "minisblack"
        tifffile.imwrite(path, pixels, photometric=photometric, compression="zlib", metadata={"axes": axes})


def _read_series(path: str | Path, tiff: Any) -> tuple[np.ndarray, str]:
    """Returns the first series and its axes. A stack that was written page by page has a series for each page."""
    series = tiff.series[0]
    page, lengths = series.keyframe, dict(enumerate(series.shape))
    layouts = {(other.shape, other.dtype) for other in tiff.series}
    if is_stack := tiff.is_shaped and len(tiff.series) > 1 and layouts == {(page.shape, page.dtype)}:
        lengths[-1] = len(tiff.series)
    channels = math.prod(lengths.pop(axis) for axis, name in enumerate(series.axes) if name in _CHANNEL_AXES)
    require_pixel_count(path, tuple(lengths.values()), channels)
    array = np.stack([other.asarray() for other in tiff.series]) if is_stack else series.asarray()
    return convert_to_native_byte_order(array), "Q" * is_stack + series.axes


def _move_channels_last(
    array: np.ndarray, axes: str, rank: int | None, is_saved_array: bool
) -> tuple[np.ndarray, AxisSource, bool]:
    """Returns [*size, channels], the evidence for that axis order, and whether `rank` turned pages into channels."""
    if channel_axes := [axis for axis, name in enumerate(axes) if name in _CHANNEL_AXES]:
        moved = np.moveaxis(array, channel_axes, range(-len(channel_axes), 0))
        return moved.reshape(*moved.shape[: -len(channel_axes)], -1), "format", False
    if array.ndim == 2:
        return (array if rank == 1 else array[..., None]), "format", False
    is_unnamed = any(name in _UNNAMED_AXES for name in axes)
    if rank != array.ndim:
        if array.shape[0] == 1:
            return np.moveaxis(array, 0, -1), "format", False
        if is_unnamed and (has_trailing_channels(array.shape) or (is_saved_array and axes[-1] in _UNNAMED_AXES)):
            return array, "shape", False
    if rank == array.ndim - 1:
        is_channels_last = is_unnamed and array.shape[-1] <= array.shape[0]
        return (array, "shape", False) if is_channels_last else (np.moveaxis(array, 0, -1), "pages", True)
    return array[..., None], "pages" if is_unnamed else "format", False


def _replace_nodata(path: str | Path, pixels: np.ndarray, nodata: float, is_mask: bool) -> np.ndarray:
    """Replaces `nodata` by each channel's mean in an image, and by -1 in a mask unless it could be a class value."""
    with np.errstate(over="ignore"):
        value = pixels.dtype.type(nodata) if pixels.dtype.kind == "f" else nodata
    is_missing = np.isnan(pixels) if math.isnan(nodata) else pixels == value
    if is_mask:
        return pixels if 0 <= nodata <= 65535 or pixels.dtype.kind not in "if" else np.where(is_missing, -1, pixels)
    if pixels.dtype.kind in "bu" and nodata in (0, 255):  # one channel of a saturated color is a valid value
        is_missing = np.broadcast_to(is_missing.all(-1, keepdims=True), pixels.shape)
    if not is_missing.any():
        return pixels
    spatial_axes = tuple(range(pixels.ndim - 1))
    if is_missing.all(spatial_axes).any():
        cause = f"a channel contains only the declared no-data value {nodata:g}"
        raise create_file_error(path, cause, "Remove the file.")
    means = pixels.mean(spatial_axes, np.float64, where=~is_missing)
    return np.where(is_missing, (means if pixels.dtype.kind == "f" else np.rint(means)).astype(pixels.dtype), pixels)


def _convert_levels(pixels: np.ndarray, bit_count: Any, is_white_zero: bool) -> tuple[np.ndarray, int | None]:
    """Makes 0 black and expands 2 to 7 bits to 8. Values of 9 to 15 bits are kept, with their white level."""
    if pixels.dtype == bool:
        return pixels ^ is_white_zero, None
    if pixels.dtype.kind == "f":
        return 1 - pixels if is_white_zero and pixels.min() >= 0 and pixels.max() <= 1 else pixels, None
    if pixels.dtype.kind != "u" or not isinstance(bit_count, int):  # tifffile expands RGB 5-6-5 itself
        return pixels, None
    white_level = 2**bit_count - 1
    pixels = white_level - pixels if is_white_zero else pixels
    if bit_count < 8:
        return np.rint(pixels * np.float32(255 / white_level)).astype(np.uint8), None
    return pixels, white_level if 8 < bit_count < 16 else None


def _has_alpha(tiff: Any, pixels: np.ndarray) -> bool:
    """Returns whether the last channel is alpha. Writers also tag a fourth channel of measurements as alpha."""
    # Files above 8 bits, and saved arrays with a non-opaque last channel, are treated as measurements.
    is_declared = tuple(tiff.series[0].keyframe.extrasamples) in _ALPHA_SAMPLES
    return is_declared and pixels.dtype == np.uint8 and (not tiff.is_shaped or pixels[..., -1].min() == 255)
