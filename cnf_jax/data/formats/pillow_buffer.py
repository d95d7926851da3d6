"""Decoding of a large image into one NumPy buffer. `np.asarray(image)` would hold the pixels twice."""

from typing import Any

import numpy as np

from cnf_jax.data.strips import list_strips
from cnf_jax.data.transparency import create_alpha_remover

_MIN_PIXELS = 2**22
_BYTES_PER_PIXEL = {"L": 1, "P": 1, "I;16": 2, "LA": 4, "RGB": 4, "RGBA": 4}  # in Pillow's memory layout


def can_decode_in_place(image: Any) -> bool:
    """Returns whether `image` is large, is not loaded yet, and has a format and a mode for `decode_in_place`."""
    is_supported = image.format in ("PNG", "JPEG", "MPO") and image.mode in _BYTES_PER_PIXEL and image.tile
    return bool(is_supported and image.height * image.width >= _MIN_PIXELS)


def decode_in_place(image: Any, *, is_mask: bool, keep_background: bool) -> np.ndarray:
    """Returns the stored pixels of `image` without alpha, [height, width, 1 or 3]. It invalidates `image`'s pixels."""
    from PIL import Image

    height, width = image.height, image.width
    has_color_key = image.mode in ("L", "P", "RGB") and image.has_transparency_data and not is_mask
    buffer = np.zeros((height, width, 4 if has_color_key else _BYTES_PER_PIXEL[image.mode]), np.uint8)
    offset = buffer.size - height * width * _BYTES_PER_PIXEL[image.mode]
    image.im = Image.core.map_buffer(buffer, image.size, "raw", offset, (image.mode, 0, 1))  # type: ignore[attr-defined]
    image.load()  # decodes into the existing `image.im`
    if buffer.shape[-1] < 4:
        return buffer.view(f"<u{buffer.shape[-1]}")
    if has_color_key:  # the stored pixels are at the end of `buffer`, so none is overwritten before it is read
        for rows in list_strips(buffer.shape):
            buffer[rows] = np.asarray(image.crop((0, rows.start, width, rows.stop)).convert("RGBA"))
    pixels, channel_count = (buffer[..., ::3], 1) if image.mode in ("L", "LA") else (buffer, 3)
    has_alpha = has_color_key or image.mode != "RGB"
    remove_alpha = create_alpha_remover(pixels, is_mask=is_mask, keep_background=keep_background) if has_alpha else None
    packed = buffer.reshape(-1)[: height * width * channel_count].reshape(height, width, channel_count)
    for rows in list_strips(buffer.shape):  # each strip is written at or before the offset from which it was read
        strip = remove_alpha(pixels[rows]) if remove_alpha else pixels[rows]
        packed[rows] = np.stack([strip[..., index] for index in range(channel_count)], -1)  # faster than a strided copy
    image.im = Image.new(image.mode, (1, 1)).im  # no pointer into `buffer` may outlive its reallocation
    del packed, pixels, strip
    buffer.resize((height, width, channel_count), refcheck=False)
    return buffer
