"""The figure of a regression model's predictions against their targets."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Real

from cnf_jax.plots.output import create_figure, format_caption

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_PANELS = 9
_MAX_POINTS = 5000  # per panel
_MAX_NAME_LENGTH = 36


def draw_predicted_against_true(
    targets: Real[np.ndarray, "examples values"],
    predictions: Real[np.ndarray, "examples values"],
    value_names: Sequence[str],
    title: str = "",
) -> "Figure":
    """Draws a scatter panel with the identity line for each of the first 9 values.

    Above 5,000 examples, it draws a fixed random sample of 5,000 and rasterizes it. A footnote states any omissions.
    """
    example_count, panel_count = len(targets), min(len(value_names), _MAX_PANELS)
    notes = [f"the first {panel_count} of {len(value_names):,} values"] if panel_count < len(value_names) else []
    if is_sampled := example_count > _MAX_POINTS:
        indices = np.random.default_rng(0).choice(example_count, _MAX_POINTS, replace=False)
        targets, predictions = targets[indices], predictions[indices]
        notes.append(f"{_MAX_POINTS:,} of {example_count:,} examples")
    column_count = 2 if panel_count == 4 else min(panel_count, 3)
    row_count = math.ceil(panel_count / column_count)
    figure = create_figure(0.8 + 3.6 * column_count, 0.6 + 3.6 * row_count)
    marker_area, alpha = (18, 0.7) if example_count <= 500 else (6, 0.3)
    for index in range(panel_count):
        axes = figure.add_subplot(row_count, column_count, index + 1, xlabel="true", ylabel="predicted", box_aspect=1)
        x, y = targets[:, index], predictions[:, index]
        axes.scatter(x, y, marker_area, alpha=alpha, linewidths=0, rasterized=is_sampled)
        bounds = (*axes.get_xlim(), *axes.get_ylim())  # autoscaling skips non-finite points and pads constant data
        limits = min(bounds), max(bounds)
        axes.plot(limits, limits, "--", color="0.3", linewidth=1)
        axes.set(xlim=limits, ylim=limits)
        axes.locator_params(nbins=5)
        axes.ticklabel_format(scilimits=(-2, 5))  # longer tick labels would overlap
        axes.set_title(format_caption(value_names[index], _MAX_NAME_LENGTH), fontsize=11, parse_math=False)
        axes.grid(alpha=0.3)
    figure.suptitle(title, wrap=True, parse_math=False)
    if notes:
        figure.supxlabel(f"Showing {' and '.join(notes)}", fontsize="small")
    return figure
