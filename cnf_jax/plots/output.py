"""Creates and renders matplotlib figures, and formats their text. Matplotlib is imported on first use."""

import functools
import io
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIGURE_FORMATS = ("png", "svg", "pdf")


def create_figure(width_inches: float, height_inches: float) -> "Figure":
    """Returns an empty figure with constrained layout that pyplot does not manage."""
    from matplotlib.figure import Figure

    return Figure((width_inches, height_inches), layout="constrained")


def render_figure(figure: "Figure", file_format: str, dpi: int = 150) -> bytes:
    import matplotlib

    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # SVG text stays text, and so can use the viewer's fonts
        figure.savefig(buffer, format=file_format, dpi=dpi)
    return buffer.getvalue()


def make_displayable(figure: "Figure") -> "Figure":
    """Adds `_repr_png_` to `figure`, so that a notebook displays it even if pyplot has not been used."""
    vars(figure)["_repr_png_"] = functools.partial(render_figure, figure, "png", 100)
    return figure


def is_percentage(metric_name: str) -> bool:
    """Returns whether figures and tables show the metric in percent."""
    return metric_name.endswith("accuracy")


def get_scale_and_label(metric_name: str) -> tuple[int, str]:
    """Returns the factor that converts a metric to its displayed unit, and its axis label."""
    return (100, f"{metric_name} (%)") if is_percentage(metric_name) else (1, metric_name)


def format_caption(text: str, max_length: int) -> str:
    """Replaces control characters, which SVG forbids, with spaces, and elides the middle of a long `text`.

    >>> format_caption("golden\\tretriever, puppy", 15)
    'golden …, puppy'
    """
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= max_length else f"{text[: max_length // 2]}…{text[-((max_length - 1) // 2) :]}"
