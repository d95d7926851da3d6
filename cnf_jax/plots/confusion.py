"""The figure of a confusion matrix."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Int

from cnf_jax.plots.output import create_figure, format_caption

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.cm import ScalarMappable
    from matplotlib.figure import Figure

_MAX_ANNOTATED_CLASSES = 20  # up to this class count, each cell shows its value
_MAX_LABELED_CLASSES = 60  # up to this class count, each class has a tick label
_MAX_LABELS = 30  # tick labels and listed errors of a larger matrix
_MAX_NAME_LENGTH = 24


def draw_confusion(counts: Int[np.ndarray, "true predicted"], class_names: Sequence[str], title: str = "") -> "Figure":
    """Draws `counts` with each row normalized, so that rare classes are visible. It omits classes that never occur.

    A large matrix labels only some classes, and has a second panel with the most frequent errors.
    """
    class_indices = np.flatnonzero(counts.sum(0) + counts.sum(1)) if counts.any() else np.arange(len(counts))
    counts = counts[np.ix_(class_indices, class_indices)]
    names = [format_caption(class_names[index], _MAX_NAME_LENGTH) for index in class_indices.tolist()]
    is_large = len(names) > _MAX_LABELED_CLASSES
    side_inches = 10 if is_large else min(3.5 + 0.4 * len(names), 13) + 0.05 * max(map(len, names))
    has_error_panel = is_large and counts.sum() > counts.trace()
    fractions = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    figure = create_figure(side_inches + (6.5 if has_error_panel else 1), side_inches)
    width_ratios = (4, 1) if has_error_panel else (1,)
    axes, *error_panels = figure.subplots(1, len(width_ratios), width_ratios=width_ratios, squeeze=False)[0]
    axes.set(xlabel="predicted", ylabel="true")
    image = _scatter_cells(axes, fractions) if is_large else axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(image, label="fraction of the true class", shrink=0.7)
    ticks = range(0, len(names), math.ceil(len(names) / _MAX_LABELS) if is_large else 1)
    tick_labels = [names[index] for index in ticks]
    axes.set_xticks(ticks, tick_labels, rotation=45, ha="right", rotation_mode="anchor", parse_math=False)
    axes.set_yticks(ticks, tick_labels, parse_math=False)
    for row, column in np.argwhere(counts).tolist() if len(names) <= _MAX_ANNOTATED_CLASSES else ():
        color = "white" if fractions[row, column] > 0.5 else "black"
        text = f"{counts[row, column]:,}" if counts.max() < 10_000 else f"{fractions[row, column]:.1%}"
        axes.text(column, row, text, color=color, ha="center", va="center", fontsize=8)
    axes.set_title(title, fontsize=11, parse_math=False)
    if has_error_panel:
        _draw_frequent_errors(error_panels[0], counts, names)
    return figure


def _scatter_cells(axes: "Axes", fractions: np.ndarray) -> "ScalarMappable":
    """Draws the nonzero cells as markers, because `imshow` can drop cells that are smaller than a pixel."""
    from matplotlib.colors import PowerNorm

    cells = np.argwhere(fractions)
    rows, columns = cells[np.argsort(fractions[*cells.T])].T
    axes.set(aspect="equal", xlim=(-0.5, len(fractions) - 0.5), ylim=(len(fractions) - 0.5, -0.5))
    marker_area, values = max(560 / len(fractions), 2.5) ** 2, fractions[rows, columns]
    style: dict[str, Any] = {"marker": "s", "linewidths": 0, "rasterized": True}
    return axes.scatter(columns, rows, marker_area, values, cmap="Blues", norm=PowerNorm(0.4, 0, 1), **style)


def _draw_frequent_errors(axes: "Axes", counts: np.ndarray, names: Sequence[str]) -> None:
    pairs = np.argwhere((counts > 0) & ~np.eye(len(counts), dtype=bool))
    pairs = pairs[np.argsort(-counts[*pairs.T], kind="stable")[:_MAX_LABELS]]
    ticks, labels = range(len(pairs)), [f"{names[true]} → {names[predicted]}" for true, predicted in pairs]
    axes.bar_label(axes.barh(ticks, counts[*pairs.T]), fmt="{:,.0f}", padding=3, fontsize=9)
    axes.set_yticks(ticks, labels, fontsize=9, parse_math=False)
    axes.set(ylim=(_MAX_LABELS, -1), xticks=[], frame_on=False)
    axes.set_title("most frequent errors, true → predicted", fontsize=11, loc="right")
