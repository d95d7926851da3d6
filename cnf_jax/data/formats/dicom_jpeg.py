"""A pydicom decoder plugin, on imagecodecs, for the JPEG variants that its Pillow plugin lacks."""

import functools
from typing import Any

_JPEG_SYNTAXES = tuple(f"1.2.840.10008.1.2.4.{number}" for number in (51, 57, 70))  # 12-bit, and lossless
_JPEG_LS_SYNTAXES = tuple(f"1.2.840.10008.1.2.4.{number}" for number in (80, 81))


@functools.cache
def get_decoder(syntax: str) -> Any:
    """Returns the pydicom decoder of the transfer `syntax`. pydicom's global decoders are not modified."""
    from pydicom import pixels
    from pydicom.pixels.decoders.base import Decoder

    if not is_available(syntax):
        return pixels.get_decoder(syntax)
    decoder = Decoder(syntax)  # type: ignore[arg-type]
    decoder.add_plugin("imagecodecs", (__name__, decode_frame.__name__))
    return decoder


def is_available(syntax: str) -> bool:
    """Returns whether `decode_frame` supports the transfer `syntax`. pydicom requires this function name."""
    return syntax in _JPEG_SYNTAXES + _JPEG_LS_SYNTAXES


def decode_frame(content: bytes, runner: Any) -> bytes:
    """Returns the interleaved samples of a frame, without color conversion. `runner` is pydicom's `DecodeRunner`."""
    import imagecodecs

    if b"\xff\xd9" not in content[-256:]:  # libjpeg would fill in the missing rows
        raise ValueError("the JPEG end marker is missing")
    buffer: Any = bytearray(runner.frame_length(unit="bytes"))  # a stream that declares a larger size is not decoded
    if runner.transfer_syntax in _JPEG_LS_SYNTAXES:
        samples = imagecodecs.jpegls_decode(content, out=buffer)
    else:
        color_space = "RGB" if runner.samples_per_pixel == 3 else None
        samples = imagecodecs.jpeg8_decode(content, colorspace=color_space, outcolorspace=color_space, out=buffer)
    if samples.shape[:2] != (runner.rows, runner.columns):
        raise ValueError(f"the JPEG frame has the shape {samples.shape}")
    precision = min(runner.get_option("jls_precision", runner.bits_stored), runner.bits_stored)
    runner.set_option("jls_precision", precision)  # pydicom extends the sign from this bit
    runner.set_option("planar_configuration", 0)
    return samples.astype(f"<u{runner.bits_allocated // 8}", copy=False).tobytes()
