"""Removal of the alpha channel, preserving a drawing that differs from its background only in alpha."""

from collections.abc import Callable

import numpy as np

from cnf_jax.data.strips import list_strips, map_strips

LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])  # ITU-R BT.601, as in Pillow

_MAX_DRAWING_COLORS = 16
_MAX_FOREGROUND_SPREAD = 0.25  # a fraction of the white level, per channel
_COLOR_TOLERANCE = 1 / 32  # a fraction of the white level
_MIN_LOST_FRACTION = 0.1
_LIGHT_FOREGROUND_LEVEL = 0.75
_MAX_SAMPLE_COUNT = 2**16


def remove_alpha(pixels: np.ndarray, *, is_mask: bool = False, keep_background: bool = False) -> np.ndarray:
    """Returns the color channels of `pixels`, [*size, 2 or 4], in the same dtype.

    A drawing is composited on white, or on black if its foreground is light. A photograph or a mask keeps its stored
    colors. With `keep_background`, so does a drawing whose foreground differs from its transparent pixels' color.
    """
    remove = create_alpha_remover(pixels, is_mask=is_mask, keep_background=keep_background)
    return remove(pixels) if remove is _get_colors else map_strips(remove, pixels)


def create_alpha_remover(
    pixels: np.ndarray, *, is_mask: bool, keep_background: bool
) -> Callable[[np.ndarray], np.ndarray]:
    """Returns the function that `remove_alpha` applies to each strip of rows of `pixels`."""
    min_alpha, max_alpha = pixels[..., -1].min(), pixels[..., -1].max()
    if min_alpha == max_alpha:
        return _get_colors
    white_level, strips = _get_white_level(pixels), [pixels[rows] for rows in list_strips(pixels.shape)]
    first_color = pixels[(0,) * (pixels.ndim - 1)][:-1]
    if all(
        (_get_colors(strip) == first_color).all() for strip in (pixels[:1], *strips)
    ):  # the alpha channel is the whole image
        is_inverted, channels = first_color.max() < white_level / 2 and not is_mask, len(first_color)
        return lambda strip: (white_level - strip[..., -1:] if is_inverted else strip[..., -1:]).repeat(channels, -1)
    if is_mask or min_alpha > 0:
        return _get_colors
    foreground = _sample_colors(strips, lambda alpha: alpha > max_alpha / 2) / white_level
    transparent_color = np.median(_sample_colors(strips, lambda alpha: alpha == 0), 0) / white_level
    lost_fraction = (np.abs(foreground - transparent_color).max(-1) <= _COLOR_TOLERANCE).mean()
    if lost_fraction < _MIN_LOST_FRACTION and (keep_background or not _is_drawing(foreground)):
        return _get_colors
    brightness = (np.ascontiguousarray(foreground) @ LUMA_WEIGHTS if foreground.shape[-1] == 3 else foreground).mean()
    background = white_level if brightness < _LIGHT_FOREGROUND_LEVEL else 0

    def composite_strip(strip: np.ndarray) -> np.ndarray:
        opacity = strip[..., -1:] / np.float32(white_level)
        composite = _get_colors(strip) * opacity + (1 - opacity) * background
        return (composite if strip.dtype.kind == "f" else np.rint(composite)).astype(strip.dtype)

    return composite_strip


def _get_colors(pixels: np.ndarray) -> np.ndarray:
    return pixels[..., :-1]


def _get_white_level(pixels: np.ndarray) -> int:
    if pixels.dtype == np.uint16:
        return 65535
    return 1 if pixels.dtype.kind == "f" and pixels.max() <= 1 else 255


def _sample_colors(strips: list[np.ndarray], select: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Returns the colors of evenly spaced pixels among those whose alpha `select` accepts, [samples, channels]."""
    counts = [np.count_nonzero(select(strip[..., -1])) for strip in strips]
    step, offsets = 1 + sum(counts) // _MAX_SAMPLE_COUNT, np.cumsum([0, *counts[:-1]])
    samples = []
    for strip, offset in zip(strips, offsets, strict=True):
        indices = np.flatnonzero(select(strip[..., -1]))[-offset % step :: step]
        samples.append(_get_colors(strip.reshape(-1, strip.shape[-1]).take(indices, 0)))
    return np.asfortranarray(np.concatenate(samples))  # reductions are several times faster in this layout


def _is_drawing(foreground: np.ndarray) -> bool:
    """Returns whether the opaque pixels `foreground` have nearly one color, or few distinct colors."""
    if np.ptp(foreground, axis=0).max() <= _MAX_FOREGROUND_SPREAD:
        return True
    # The subset rejects a photograph without sorting all of its colors.
    return all(len(np.unique(colors, axis=0)) <= _MAX_DRAWING_COLORS for colors in (foreground[::256], foreground))
