"""Pillow images of inputs and their masks: overlays, sheets of overlays, and the preview of a batch."""

import math
from collections.abc import Iterable

import numpy as np
from jaxtyping import Float, Int, Shaped, UInt8
from PIL import Image, ImageColor, ImageDraw

from cnf_jax.data.conversion import resize_nearest
from cnf_jax.data.formats.registry import decode_image_colors
from cnf_jax.data.patches import pad_to_size
from cnf_jax.errors import UserError

_GOLDEN_ANGLE = 137.5  # hues this far apart stay distinct for many classes
_BASE_COLORS = ("#d55e00", "#009e73", "#0072b2", "#f0e442", "#cc79a7", "#56b4e9", "#e69f00")  # Okabe-Ito palette


def overlay(
    image: Shaped[np.ndarray, "height width *channels"],
    mask: Shaped[np.ndarray, "height width *classes"],
    opacity: float = 0.5,
) -> Image.Image:
    """Tints each pixel of an image with the color of its class.

    Args:
        image: One 2-D image, as an array or a Pillow image.
        mask: The class index of each pixel, or the probabilities that `predict` returns. Pixels with a negative index
            are ignored, and keep their color.
        opacity: The weight of the class color, from 0 to 1.

    Returns:
        An RGB image of the same size.

    Examples:
        >>> import cnf_jax, numpy as np
        >>> tinted = cnf_jax.overlay(np.zeros((1, 2, 3), np.uint8), np.array([[-1, 1]]))
        >>> np.asarray(tinted).tolist()
        [[[0, 0, 0], [0, 79, 58]]]
    """
    image, mask = decode_image_colors(image) if isinstance(image, Image.Image) else np.asarray(image), np.asarray(mask)
    classes = mask.argmax(-1) if mask.ndim == 3 else mask.astype(int)
    if image.ndim not in (2, 3) or classes.shape != image.shape[:2]:
        raise UserError(f"overlay needs a 2-D image and a mask of its size, not shapes {image.shape} and {mask.shape}.")
    colors = np.array([get_class_color(class_index) for class_index in range(max(classes.max(), 0) + 1)])
    alpha = np.where(classes >= 0, opacity, 0)[..., None]
    blended = (1 - alpha) * convert_to_rgb(image) + alpha * colors[classes.clip(0)]
    return Image.fromarray(np.round(blended).astype(np.uint8))


def draw_overlay_sheet(
    images: Iterable[np.ndarray], masks: Iterable[np.ndarray], predictions: Iterable[np.ndarray]
) -> Image.Image:
    """Draws one column per example: the image, its true mask and its predicted mask."""
    columns = [
        np.vstack([convert_to_rgb(image), np.asarray(overlay(image, mask)), np.asarray(overlay(image, prediction))])
        for image, mask, prediction in zip(images, masks, predictions, strict=True)
    ]
    max_height = max(map(len, columns))
    return Image.fromarray(np.hstack([pad_to_size(column, [max_height], 255) for column in columns]))


def convert_to_rgb(image: np.ndarray) -> UInt8[np.ndarray, "height width 3"]:
    """Returns `image` with three uint8 channels. Other dtypes are rescaled from their value range to 0-255."""
    image = np.atleast_3d(image)
    if image.dtype != np.uint8:
        image = image.astype(np.float64)
        image = np.round(255 * (image - image.min()) / (np.ptp(image) or 1)).astype(np.uint8)
    return image[..., :3] if image.shape[-1] >= 3 else image[..., :1].repeat(3, -1)


def scale_to_uint8(values: np.ndarray, clipped_fraction: float = 0.001) -> np.ndarray:
    """Rescales `values` to 0-255, after clipping `clipped_fraction` of them at each end."""
    values = values.astype(np.float32)
    low, high = np.quantile(values, (clipped_fraction, 1 - clipped_fraction))
    return np.round(255 * np.clip((values - low) / (high - low or 1), 0, 1)).astype(np.uint8)


def get_class_color(class_index: int) -> tuple[int, ...]:
    hue = f"hsv({class_index * _GOLDEN_ANGLE % 360}, 90%, 95%)"
    return ImageColor.getrgb(_BASE_COLORS[class_index] if class_index < len(_BASE_COLORS) else hue)


_CELL_PIXELS, _GAP_PIXELS, _MAX_COLUMNS = 192, 4, 8
_MAX_SERIES_CHANNELS = 12


def draw_batch_preview(
    inputs: Float[np.ndarray, "batch *size channels"], masks: Int[np.ndarray, "batch ..."] | None
) -> Image.Image:
    """Draws a grid of images or series, with each mask overlay below its input."""
    if inputs.ndim == 3:
        channels = np.moveaxis(inputs[..., :_MAX_SERIES_CHANNELS], -1, 0)
        batch = np.stack([scale_to_uint8(channel, 0) for channel in channels], axis=1)
        cells = [[_draw_series(series)] for series in batch]
        for cell, mask in zip(cells, () if masks is None else masks, strict=False):
            columns = resize_nearest(mask[None], cell[0].size)
            cell.append(overlay(np.asarray(cell[0]), columns, opacity=0.3))
    else:
        pixels = scale_to_uint8(inputs)
        cells = [[Image.fromarray(convert_to_rgb(image))] for image in pixels]
        for cell, image, mask in zip(cells, pixels, () if masks is None else masks, strict=False):
            cell.append(overlay(image, mask))

    stride, column_count, tiles_per_cell = _CELL_PIXELS + _GAP_PIXELS, min(len(cells), _MAX_COLUMNS), len(cells[0])
    row_count = math.ceil(len(cells) / column_count) * tiles_per_cell
    grid = Image.new("RGB", (column_count * stride, row_count * stride), "white")
    for index, cell in enumerate(cells):
        cell_row, column = divmod(index, column_count)
        for row, tile in enumerate(cell, cell_row * tiles_per_cell):
            size = [max(1, _CELL_PIXELS * length // max(tile.size)) for length in tile.size]
            grid.paste(tile.resize(size, Image.Resampling.BOX), (column * stride, row * stride))
    return grid


def _draw_series(series: UInt8[np.ndarray, "channels length"]) -> Image.Image:
    """Draws the channels one below another, at twice the size of a cell, so that the lines are antialiased."""
    side = 2 * _CELL_PIXELS
    image, x = Image.new("RGB", (side, side), "gainsboro"), np.linspace(0, side - 1, series.shape[1])
    for channel_index, samples in enumerate(series):
        y = (channel_index + 1 - samples / 255) * (side - 1) / len(series)
        ImageDraw.Draw(image).line(list(zip(x, y, strict=True)), "black", width=2)
    return image
