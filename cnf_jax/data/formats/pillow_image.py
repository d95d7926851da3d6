"""The image formats that Pillow decodes."""

import functools
import io
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from cnf_jax.data.file import GIB, MIB, File, create_file_error, wrap_decode_errors
from cnf_jax.data.formats.base import (
    MAX_PIXELS,
    ORIENTATION_TAG,
    TRANSPOSED_ORIENTATIONS,
    DecodedFile,
    DecodedImage,
    DecodeOptions,
    FileFormat,
    Header,
    apply_orientation,
    convert_to_native_byte_order,
    pad_palette,
    require_pixel_count,
)
from cnf_jax.data.formats.pillow_buffer import can_decode_in_place, decode_in_place
from cnf_jax.data.formats.png_metadata import extract_png_metadata
from cnf_jax.data.formats.unsupported import reject_unsupported_content
from cnf_jax.data.transparency import remove_alpha

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "AVIF", "HEIF", "TIFF")  # none runs a subprocess
_HEIF_SUFFIXES = (".avif", ".heic", ".heif", ".hif")
_NETPBM_SUFFIXES = (".ppm", ".pgm", ".pbm", ".pnm", ".pfm")
_GRAY_MODES = ("1", "L", "I", "F", "I;16", "I;16B", "I;16L")
_BITS_PER_SAMPLE_TAG, _PHOTOMETRIC_TAG = 258, 262  # TIFF tags
_PNG_SIGNATURE, _PNG_BIT_DEPTH_OFFSET = b"\x89PNG\r\n\x1a\n", 24
_MIN_STREAMED_BYTES = 8 * MIB
_PIXEL_LIMIT_LOCK = threading.Lock()


class PillowFormat(FileFormat):
    """The image formats of Pillow. It detects them by content, so it also reads files that no other format matches."""

    suffixes = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", *_HEIF_SUFFIXES, *_NETPBM_SUFFIXES)

    def __init__(self, has_registered_suffix: bool = True) -> None:
        self._has_registered_suffix = has_registered_suffix

    def decode_file(self, path: str | Path, content: bytes, options: DecodeOptions) -> DecodedFile:
        with open_image(path, content, has_registered_suffix=self._has_registered_suffix) as image:
            if options.size:
                image.draft(None, (2 * max(options.size),) * 2)
            return decode_image(image, content, options.is_mask, options.keep_background, is_owned=True)

    def read_header(self, path: str | Path, content: bytes, rank: int | None) -> Header:
        if str(path).lower().endswith(self.suffixes):
            with open_image(path, content) as image:
                if header := _read_header_without_decoding(image, content):
                    return header
        return super().read_header(path, content, rank)

    def write_mask(self, path: Path, mask: DecodedImage) -> None:
        from PIL import Image

        if mask.pixels.shape[-1] == 3:  # Pillow would copy the mask at 4 bytes per pixel
            import imagecodecs

            path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(mask.pixels)))
            return
        image = Image.fromarray(mask.pixels[..., 0])
        if mask.palette is not None:
            image.putpalette(mask.palette.tobytes())
        image.save(path, "PNG")


def stream_large_png(path: str | Path, options: DecodeOptions) -> DecodedFile | None:
    """Decodes a large PNG without holding its bytes in memory. Returns None for 16-bit color, or any other file."""
    with suppress(OSError):  # `read_bytes` reports it
        if str(path).lower().endswith(".png") and _MIN_STREAMED_BYTES <= os.path.getsize(path) <= GIB:  # noqa: PTH202
            with Path(path).open("rb") as file:
                if (prefix := file.read(32)).startswith(_PNG_SIGNATURE) and not _has_16_bit_color(prefix):
                    with open_image(path, prefix, file=file) as image:
                        return decode_image(image, b"", options.is_mask, options.keep_background, is_owned=True)
    return None


def read_rgb_image(file: File, size: tuple[int, int]) -> np.ndarray:
    """Returns the stored pixels as uint8 [*size, 3]. An image of another size is rejected before it is decoded."""
    from PIL import Image

    with wrap_decode_errors(file.path, "an image"):
        image = Image.open(io.BytesIO(file.content), formats=("JPEG", "PPM", "PNG"))
        if (image.height, image.width) != size:
            cause = f"it is {image.height}×{image.width} pixels; expected {size[0]}×{size[1]}"
            raise create_file_error(file.path, cause)
        return np.asarray(image.convert("RGB"))


@functools.cache
def _register_heif_plugin() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener()


@contextmanager
def open_image(
    path: str | Path, content: bytes, *, has_registered_suffix: bool = True, file: IO[bytes] | None = None
) -> Iterator[Any]:
    """Opens `content` as a Pillow image. If `file` is given, it is opened instead, and `content` is its prefix."""
    from PIL import Image, UnidentifiedImageError

    _register_heif_plugin()
    with wrap_decode_errors(path, "an image"):
        try:
            image = _open_with_pixel_limit(file or io.BytesIO(content))
        except UnidentifiedImageError as error:  # `str(error)` identifies the file by a memory address
            reject_unsupported_content(path, content)
            if content and not has_registered_suffix:
                advice = "Convert it to PNG, JPEG, TIFF, WAV or .npy."
                raise create_file_error(path, "its format is not supported", advice) from error
            raise create_file_error(path, "it is damaged or is not an image" if content else "it is empty") from error
        except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
            cause = f"it is over the limit of {MAX_PIXELS:,} pixels"
            raise create_file_error(path, cause, "Split it into smaller images.") from error
        require_pixel_count(path, (image.height, image.width))
        yield image


def _open_with_pixel_limit(file: IO[bytes]) -> Any:
    """Parses the header with `MAX_PIXELS` as Pillow's limit. That limit is a global, so it is restored immediately."""
    from PIL import Image

    with _PIXEL_LIMIT_LOCK, warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
        previous_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
        try:
            return Image.open(file, formats=_FORMATS)
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit


def _read_header_without_decoding(image: Any, content: bytes) -> Header | None:
    """Returns the header of an intact 8-bit JPEG or PNG, or None if validating the file requires all pixels."""
    if image.mode not in ("L", "P", "RGB", "RGBA") or _is_16_bit_color_png(image, content):
        return None
    if image.format == "PNG":
        image.verify()  # checks the checksum of every chunk
        orientation = _read_png_orientation(content)
    elif image.format in ("JPEG", "MPO"):
        orientation = _get_orientation(image)
    else:
        return None
    size = image.size if orientation in TRANSPOSED_ORIENTATIONS else image.size[::-1]
    if image.format != "PNG" and (image.format == "MPO" or not content.endswith(b"\xff\xd9")):  # the end marker
        image.draft(None, (1, 1))  # phones append data to a JPEG, so only decoding detects truncation
        image.load()
    return Header(size, 1 if image.mode == "L" else 3, "uint8", orientation=orientation)


def decode_image(
    image: Any, content: bytes = b"", is_mask: bool = False, keep_background: bool = False, *, is_owned: bool = False
) -> DecodedFile:
    """Decodes a Pillow `image`, whose file has the bytes `content` if known. See `DecodeOptions` for the options.

    With `is_owned`, the caller discards `image`, so its pixels may be overwritten.
    """
    if is_16_bit_color := _is_16_bit_color_png(image, content):
        import imagecodecs

        pixels = imagecodecs.png_decode(content)
        if pixels.shape[-1] in (2, 4):
            pixels = remove_alpha(pixels, is_mask=is_mask, keep_background=keep_background)
    elif is_owned and can_decode_in_place(image):
        pixels = decode_in_place(image, is_mask=is_mask, keep_background=keep_background)
    elif image.mode in ("LA", "RGBA"):
        pixels = remove_alpha(np.asarray(image), is_mask=is_mask, keep_background=keep_background)
    elif image.has_transparency_data and image.mode in ("1", "L", "P", "PA", "RGB", "RGBa") and not is_mask:
        pixels = np.asarray(image.convert("LA" if image.mode in _GRAY_MODES else "RGBA"))
        pixels = remove_alpha(pixels, keep_background=keep_background)
    elif image.mode == "P":
        pixels = np.asarray(image)
    elif image.mode in _GRAY_MODES:
        pixels = convert_to_native_byte_order(np.asarray(image.convert("L") if image.mode == "1" else image))
        pixels = pixels.astype(np.uint16) if image.format == "PPM" and image.mode == "I" else pixels
    else:
        pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    is_indexed = image.mode == "P" and pixels.shape[2:] != (3,)
    palette = pad_palette(np.reshape(image.getpalette(), (-1, 3))) if is_indexed else None
    # Last, since `_get_orientation` may load the pixels.
    orientation = _read_png_orientation(content) if is_16_bit_color else _get_orientation(image)
    tiff_tags = getattr(image, "tag_v2", {})
    if pixels.dtype == np.uint16 and tiff_tags.get(_PHOTOMETRIC_TAG) == 0:  # Pillow inverts WhiteIsZero up to 8 bits
        pixels = ~pixels
    is_12_bit = tiff_tags.get(_BITS_PER_SAMPLE_TAG) == (12,)
    image_data = DecodedImage(apply_orientation(np.atleast_3d(pixels), orientation), palette)
    return DecodedFile(image_data, white_level=4095 if is_12_bit else None, orientation=orientation)


def _is_16_bit_color_png(image: Any, content: bytes) -> bool:
    """Returns whether `image` is a 16-bit color PNG, which Pillow would truncate to 8 bits."""
    return image.format == "PNG" and image.mode in ("RGB", "RGBA", "LA") and _has_16_bit_color(content)


def _has_16_bit_color(png_content: bytes) -> bool:
    """The color types 2, 4 and 6, which follow the bit depth, are RGB, gray with alpha, and RGBA."""
    return png_content.startswith((b"\x10\x02", b"\x10\x04", b"\x10\x06"), _PNG_BIT_DEPTH_OFFSET)


def _read_png_orientation(content: bytes) -> int:
    """Unlike `_get_orientation`, this does not decode the pixels."""
    metadata = extract_png_metadata(content)
    return _get_orientation(_open_with_pixel_limit(io.BytesIO(metadata))) if metadata else 1


def _get_orientation(image: Any) -> int:
    if image.format == "TIFF":  # Pillow itself orients a TIFF
        return 1
    if image.format == "PNG" and (profile := image.text.get("Raw profile type APP1")):  # from old ImageMagick versions
        image.info.setdefault("Raw profile type exif", profile)
    with suppress(SyntaxError, ValueError):  # damaged EXIF does not affect the pixels
        if (orientation := image.getexif().get(ORIENTATION_TAG)) in range(1, 9):
            return orientation
    return 1
