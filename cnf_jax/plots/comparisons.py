"""Figures that compare many configurations: a heat map, and a score against its cost."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cnf_jax.plots.output import create_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_LABELS = 40  # per axis or scatter panel; more labels would overlap
_MAX_LABEL_LENGTH = 40


def draw_heat_map(
    values: np.ndarray, rows: tuple[str, Sequence[str]], columns: tuple[str, Sequence[str]], title: str
) -> "Figure":
    """Draws the matrix `values`, with NaN cells empty. `rows` and `columns` are each (axis title, tick labels)."""
    height, width = np.minimum(values.shape, _MAX_LABELS)
    margin = 0.08 * max(len(_truncate_label(label)) for label in rows[1])
    figure = create_figure(2.6 + margin + 0.8 * width, 2 + 0.45 * height)
    axes = figure.subplots()
    image = axes.imshow(values, aspect="auto")
    figure.colorbar(image).set_label(title, parse_math=False)
    for axis, (axis_title, labels) in ((axes.yaxis, rows), (axes.xaxis, columns)):
        ticks = range(0, len(labels), math.ceil(len(labels) / _MAX_LABELS))
        is_rotated = axis is axes.xaxis and max(map(len, labels)) > 8
        style: dict[str, Any] = {"rotation": 30, "ha": "right"} if is_rotated else {}
        axis.set_ticks(ticks, [_truncate_label(labels[index]) for index in ticks], parse_math=False, **style)
        axis.set_label_text(axis_title, parse_math=False)
    if max(values.shape) <= _MAX_LABELS:
        number_format = ".2f" if 1 <= np.abs(np.nan_to_num(values)).max() < 10_000 else ".3g"
        for row, column in np.argwhere(~np.isnan(values)).tolist():
            color = "black" if np.asarray(image.norm(values[row, column])) > 0.6 else "white"
            axes.text(column, row, format(values[row, column], number_format), ha="center", va="center", color=color)
    return figure


def draw_score_against_cost(
    names: Sequence[str],
    means: np.ndarray,
    stds: np.ndarray,
    costs: Mapping[str, np.ndarray],
    score_label: str,
    title: str = "",
    higher_is_better: bool = True,
) -> "Figure":
    """Draws the scores `means` ± `stds` against each entry of `costs` that is not all NaN, with the Pareto front."""
    costs = {cost_name: values for cost_name, values in costs.items() if not np.isnan(values).all()}
    figure = create_figure(0.5 + 5 * len(costs), 4.2)
    panels = figure.subplots(1, len(costs), sharey=True, squeeze=False)[0]
    for axes, (cost_name, values) in zip(panels, costs.items(), strict=True):
        front = find_pareto_front(values, means, higher_is_better)
        axes.plot(values[front], means[front], color="0.7", drawstyle="steps-post")
        axes.errorbar(values, means, np.nan_to_num(stds), fmt="o", capsize=2)
        for index in np.flatnonzero(~np.isnan(values)).tolist() if len(names) <= _MAX_LABELS else front:
            position, label = (values[index], means[index]), _truncate_label(names[index])
            axes.annotate(label, position, (5, -10), textcoords="offset points", fontsize="small", parse_math=False)
        is_narrow_range = np.nanmax(values) < 2 * np.nanmin(values)  # the labels of a logarithmic axis would overlap
        axes.set(xscale="linear" if is_narrow_range else "log", xlabel=cost_name)
        axes.margins(0.18, 0.1)
        axes.grid(alpha=0.3)
    panels[0].set_ylabel(score_label, parse_math=False)
    figure.suptitle(title, parse_math=False)
    return figure


def find_pareto_front(costs: np.ndarray, scores: np.ndarray, higher_is_better: bool = True) -> list[int]:
    """Returns the indices of the entries that score better than all cheaper entries, in order of increasing cost."""
    scores = scores if higher_is_better else -scores
    front: list[int] = []
    for index in np.lexsort((-scores, costs)):
        if not np.isnan(costs[index]) and (not front or scores[index] > scores[front[-1]]):
            front.append(int(index))
    return front


def _truncate_label(label: str) -> str:
    """Truncates the start of a long `label`, because file paths tend to differ at the end."""
    return label if len(label) <= _MAX_LABEL_LENGTH else "…" + label[-_MAX_LABEL_LENGTH:]
