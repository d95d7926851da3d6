"""Curves by epoch from the rows of `metrics.jsonl`: the metrics, and the strength of each edge."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cnf_jax.errors import UserError
from cnf_jax.fabric.topology import Edge
from cnf_jax.plots.output import create_figure, get_scale_and_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Rows = Sequence[Mapping[str, Any]]
Curve = tuple[np.ndarray, np.ndarray, np.ndarray]  # epochs, means and standard deviations
_SPLITS = ("training", "validation")
_MAX_MARKERS = 30
_MAX_COLUMNS = 3


def compute_mean_curve(runs: Sequence[Rows], split: str, metric_name: str) -> Curve:
    """Returns the epochs at which any run logged the metric, and its mean and standard deviation (0 for one run)."""
    by_epoch: dict[float, list[float]] = {}
    for rows in runs:
        for row in rows:
            if (value := _select_scalar_metrics(row, split).get(metric_name)) is not None:
                by_epoch.setdefault(row["epoch"], []).append(value)
    epochs = sorted(by_epoch)
    stds = [np.std(by_epoch[epoch], ddof=1) if len(by_epoch[epoch]) > 1 else 0.0 for epoch in epochs]
    return np.array(epochs), np.array([np.mean(by_epoch[epoch]) for epoch in epochs]), np.array(stds)


def draw_curves(runs_by_model: Mapping[str, Sequence[Rows]], metric_name: str, title: str = "") -> "Figure":
    """Draws one panel per split that has the metric, with each model's mean over its runs ± one standard deviation."""
    curves_by_split = {}
    for split in _SPLITS:
        curves = [compute_mean_curve(runs, split, metric_name) for runs in runs_by_model.values()]
        if any(len(epochs) for epochs, _, _ in curves):
            curves_by_split[split] = curves
    if not curves_by_split:
        raise UserError(f"No run has logged a scalar metric {metric_name!r} yet, so there is nothing to draw.")
    scale, axis_label = get_scale_and_label(metric_name)
    figure = create_figure(2 + 4.5 * len(curves_by_split), 4)
    panels = figure.subplots(1, len(curves_by_split), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (split, curves) in zip(panels, curves_by_split.items(), strict=True):
        for epochs, means, stds in curves:
            (line,) = axes.plot(epochs, scale * means, marker="." if len(epochs) <= _MAX_MARKERS else "")
            bounds = scale * (means - stds), scale * (means + stds)
            axes.fill_between(epochs, *bounds, color=line.get_color(), alpha=0.2, linewidth=0)
        axes.set(title=split, xlabel="epoch")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel(axis_label, parse_math=False)
    legend = figure.legend(panels[0].lines, list(runs_by_model), loc="outside right center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.suptitle(title, parse_math=False)
    return figure


def draw_run_curves(rows: Rows) -> "Figure":
    """Draws one panel per scalar metric of a run, with its training curve and its validation curve."""
    logged_names = (name for split in _SPLITS for row in rows for name in _select_scalar_metrics(row, split))
    metric_names = sorted(dict.fromkeys(logged_names), key=lambda name: name != "loss")
    if not metric_names:
        raise UserError("The run has logged no metrics yet.")
    column_count = 2 if len(metric_names) == 4 else min(len(metric_names), _MAX_COLUMNS)
    row_count = math.ceil(len(metric_names) / column_count)
    figure = create_figure(4.6 * column_count, 3.6 * row_count)
    for index, metric_name in enumerate(metric_names, 1):
        scale, axis_label = get_scale_and_label(metric_name)
        axes = figure.add_subplot(row_count, column_count, index, xlabel="epoch", sharex=next(iter(figure.axes), None))
        for color, split in zip(("C0", "C1"), _SPLITS, strict=True):
            epochs, values, _ = compute_mean_curve([rows], split, metric_name)
            if len(epochs):
                axes.plot(epochs, scale * values, color, marker="." if len(epochs) <= _MAX_MARKERS else "", label=split)
        axes.set_ylabel(axis_label, parse_math=False)
        axes.legend(frameon=False)
        axes.grid(alpha=0.3)
    return figure


def _select_scalar_metrics(row: Mapping[str, Any], split: str) -> dict[str, float]:
    """Returns the float metrics of `split` in `row`, including the mask metrics of a joint model.

    Counts, null scores and nested scores such as "per_class" and "per_value" are omitted.
    """
    entries = row if split == "training" else row.get(split, {})
    flattened = {**entries, **{f"mask {name}": value for name, value in entries.get("mask", {}).items()}}
    return {name: value for name, value in flattened.items() if isinstance(value, float) and name != "epoch"}


_PANEL_TITLES = {"same": "same scale", "down": "down, to a coarser scale", "up": "up, to a finer scale"}
_MAX_MARKED_POINTS = 2000
_MAX_VECTOR_POINTS = 50_000  # more points are rasterized, to keep an SVG file small


def draw_strengths(by_epoch: Mapping[float, Mapping[Edge, float]], axis_label: str) -> "Figure":
    """Draws one panel per edge kind, with one line per edge, colored by layer, and a line for their mean."""
    from matplotlib.collections import LineCollection
    from matplotlib.colors import Normalize
    from matplotlib.ticker import MaxNLocator

    epochs, edges = sorted(by_epoch), sorted(set().union(*by_epoch.values()))
    edges_by_kind = {kind: group for kind in _PANEL_TITLES if (group := [edge for edge in edges if edge.kind == kind])}
    figure = create_figure(1.8 + 3.5 * len(edges_by_kind), 4.3)
    panels = figure.subplots(1, len(edges_by_kind), sharex=True, sharey=True, squeeze=False)[0]
    coloring: dict[str, Any] = {"cmap": "viridis", "norm": Normalize(0, max(edge.target.layer for edge in edges))}
    for axes, (kind, group) in zip(panels, edges_by_kind.items(), strict=True):
        values = np.array([[by_epoch[epoch].get(edge, np.nan) for epoch in epochs] for edge in group], float)
        points = np.stack(np.broadcast_arrays(epochs, values), -1)
        layers = [edge.target.layer for edge in group]
        lines = LineCollection(list(points), array=layers, linewidths=1.1, alpha=0.75, **coloring)
        lines.set_rasterized(values.size > _MAX_VECTOR_POINTS)
        axes.add_collection(lines)
        if len(epochs) == 1 or values.size <= _MAX_MARKED_POINTS:
            axes.scatter(points[:, -1, 0], values[:, -1], 12, layers, **coloring)
        axes.plot(epochs, values.mean(0), "--", color="crimson", linewidth=2, marker="_" * (len(epochs) == 1))
        axes.set(title=_PANEL_TITLES[kind], xlabel="epoch", yscale="log" if (values > 0).any() else "linear")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel(axis_label)
    figure.legend(panels[0].lines, ["mean of the panel's edges"], loc="outside lower center", frameon=False)
    figure.colorbar(lines, ax=panels, label="layer", ticks=MaxNLocator(integer=True), pad=0.015)
    return figure
