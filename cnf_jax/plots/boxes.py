"""Pictures of boxes on images."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageDraw

from cnf_jax.data.formats.registry import decode_image_colors
from cnf_jax.errors import UserError
from cnf_jax.plots.output import format_caption
from cnf_jax.plots.overlays import convert_to_rgb, get_class_color

_MAX_NAME_LENGTH = 24
_PANEL_SIDE, _CAPTION_HEIGHT = 640, 24


def draw_boxes(
    image: np.ndarray | Image.Image, detections: Float[np.ndarray, "boxes fields"], class_names: Sequence[str] = ()
) -> Image.Image:
    """Draws boxes on an image, in the color of their class.

    Args:
        image: One 2-D image, as an array or a Pillow image.
        detections: What `predict` returns for it: rows of x_min, y_min, x_max, y_max, the score and the class index.
            The score may be omitted.
        class_names: If given, each box gets a caption with its class and its score.

    Returns:
        An RGB image of the same size.

    Examples:
        >>> import cnf_jax, numpy as np
        >>> picture = cnf_jax.draw_boxes(np.zeros((20, 20, 3), np.uint8), np.array([[2, 2, 12, 12, 0.9, 1]]))
        >>> picture.getpixel((2, 5)), picture.getpixel((7, 7))
        ((0, 158, 115), (0, 0, 0))
    """
    pixels = decode_image_colors(image) if isinstance(image, Image.Image) else np.asarray(image)
    if pixels.ndim not in (2, 3) or np.shape(detections)[1:] not in ((5,), (6,)):
        raise UserError(
            f"draw_boxes needs an image and its boxes, not shapes {pixels.shape} and {np.shape(detections)}."
        )
    picture = Image.fromarray(convert_to_rgb(pixels))
    canvas, line_width = ImageDraw.Draw(picture), max(1, round(max(picture.size) / 400))
    for x_min, y_min, x_max, y_max, *scores, label in np.asarray(detections)[::-1].tolist():
        color = get_class_color(int(label))
        canvas.rectangle((x_min, y_min, max(x_max - 1, x_min), max(y_max - 1, y_min)), None, color, line_width)
        if class_names:
            name = format_caption(class_names[int(label)], _MAX_NAME_LENGTH)
            caption, font_size = " ".join([name, *(f"{score:.2f}" for score in scores)]), 7 + 3 * line_width
            position = (max(x_min, 0), max(y_min - font_size - 2, 0))
            canvas.text(position, caption, "white", font_size=font_size, stroke_width=line_width, stroke_fill=color)
    return picture


def draw_box_comparison(
    cases: Sequence[tuple[str, np.ndarray, np.ndarray, np.ndarray]], class_names: Sequence[str]
) -> Image.Image:
    """Draws a row per case of (caption, image, true boxes, detections): the truth left, and the prediction right."""
    scales = [_PANEL_SIDE / max(image.shape[:2]) for _, image, _, _ in cases]
    heights = [max(1, round(scale * len(image))) for scale, (_, image, _, _) in zip(scales, cases, strict=True)]
    sheet = Image.new("RGB", (2 * _PANEL_SIDE + _CAPTION_HEIGHT, sum(heights) + _CAPTION_HEIGHT * len(cases)), "white")
    canvas, top = ImageDraw.Draw(sheet), 0
    for (caption, image, *box_sets), scale, height in zip(cases, scales, heights, strict=True):
        panel = Image.fromarray(convert_to_rgb(image)).resize((max(1, round(scale * image.shape[1])), height))
        for column, (boxes, title) in enumerate(zip(box_sets, ("true", f"predicted, {caption}"), strict=True)):
            left = column * (_PANEL_SIDE + _CAPTION_HEIGHT)
            canvas.text((left + 2, top + 5), format_caption(title, 80), "black", font_size=14)
            scaled_boxes = np.hstack([scale * boxes[:, :4], boxes[:, 4:]])
            sheet.paste(draw_boxes(panel, scaled_boxes, class_names), (left, top + _CAPTION_HEIGHT))
        top += height + _CAPTION_HEIGHT
    return sheet
