"""The diagram of a fabric's edges and their strengths, as in Figures 5 and 6 of the fabric paper."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from cnf_jax.fabric.topology import STEM, Edge, Node, Topology
from cnf_jax.plots.output import create_figure, make_displayable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.cm import ScalarMappable
    from matplotlib.figure import Figure

_MAX_STEPS_PER_ROW = 32  # layer-to-layer steps; a deeper fabric continues in further rows
_LOG_SCALE_RATIO = 50  # the color scale is logarithmic if the maximum exceeds the minimum by this factor
_MAX_COLOR_RATIO = 1e4  # the range of a logarithmic scale, so that near-zero edges do not occupy most of it
_MARGIN_INCHES = 1.1  # beside the first and the last layer, for the input and output labels
_TEXT_COLOR, _AXIS_COLOR, _REMOVED_COLOR = "#1d2433", "#667085", "#d5d9e0"
_DEFAULT_EDGE_COLOR, _HIGHLIGHT_COLOR, _EXIT_COLOR = "#7d8fb3", "#ff8a1f", "#c2255c"
_STRENGTH_COLORS = ("#cfe9da", "#8fd3c1", "#3fa7c0", "#2468ac", "#1b2a6b")  # from weak to strong


@dataclass(frozen=True)
class TrellisDiagram:
    """The topology, edge values and labels that `draw_trellis` draws."""

    topology: Topology
    outputs: Mapping[str, Node | None]  # by caption; None for a head that pools the whole last layer
    values: Mapping[Edge, float]  # an edge without a value has the default color and width
    measure: str  # the label of the color bar
    title: str
    highlight: Collection[Edge] = ()
    removed: Collection[Edge] = ()
    clip_outliers: bool = False  # whether the color bar ends at Tukey's fence, so that outliers do not reduce contrast


def draw_trellis(trellis: TrellisDiagram) -> "Figure":
    """Draws `trellis` with layers from left to right, and scales from the finest at the top to the coarsest."""
    step_count, scale_count = trellis.topology.layers - 1, trellis.topology.scales
    steps_per_row = math.ceil(step_count / math.ceil(step_count / _MAX_STEPS_PER_ROW))
    first_layers = range(0, step_count, steps_per_row)
    layer_spacing = min(1.45, max(9 / steps_per_row, 0.42))  # in inches, like the next three
    scale_spacing = min(0.66, 0.9 * layer_spacing, 7 / scale_count)
    row_width = layer_spacing * steps_per_row + 2 * _MARGIN_INCHES
    row_height = max(scale_spacing * scale_count + 0.75, 2.6)  # the minimum fits the label of the color bar
    node_size, margin = 13 * min(layer_spacing, scale_spacing), _MARGIN_INCHES / layer_spacing  # in points; in layers
    figure = create_figure(row_width + 2.1, len(first_layers) * row_height + 0.6)
    panels = figure.subplots(len(first_layers), squeeze=False)[:, 0]
    color_scale = _create_color_scale(list(trellis.values.values()), trellis.clip_outliers)
    for axes, first_layer in zip(panels, first_layers, strict=True):
        layers = range(first_layer, min(first_layer + steps_per_row, step_count) + 1)
        _draw_edges(axes, trellis, layers, color_scale, node_size)
        _draw_nodes(axes, trellis, layers, node_size)
        _draw_input_and_outputs(axes, trellis, layers, node_size)
        _label_axes(axes, trellis.topology, layers)
        axes.set_xlim(first_layer - margin, first_layer + steps_per_row + margin)
        axes.set_ylim(scale_count - 0.5, -0.5 - 0.12 / scale_spacing)
    panels[-1].set_xlabel("layer", color=_AXIS_COLOR)
    if trellis.values:
        _add_color_bar(panels[0], trellis, color_scale, width=0.14 / row_width)
    figure.suptitle(trellis.title, color=_TEXT_COLOR, fontsize=11, wrap=True, parse_math=False)
    return make_displayable(figure)


def _create_color_scale(values: list[float], clip_outliers: bool) -> "ScalarMappable":
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import LinearSegmentedColormap, LogNorm, Normalize

    low, q1, q3, high = np.quantile(values or [0], (0, 0.25, 0.75, 1))
    if low > 0 and high > _LOG_SCALE_RATIO * low:
        norm: Normalize = LogNorm(max(low, high / _MAX_COLOR_RATIO), high)
    elif low == high:
        norm = Normalize(low - (abs(low) or 1), high + (abs(low) or 1))
    else:
        norm = Normalize(low, min(high, q3 + 1.5 * (q3 - q1)) if clip_outliers and q1 < q3 else high)
    return ScalarMappable(norm, LinearSegmentedColormap.from_list("strength", _STRENGTH_COLORS))


def _add_color_bar(axes: "Axes", trellis: TrellisDiagram, color_scale: "ScalarMappable", width: float) -> None:
    """Adds a color bar to the right of `axes`, with an arrow at each end that some values exceed."""
    low, high = np.asarray(color_scale.norm(np.quantile(list(trellis.values.values()), (0, 1))))
    extend = (("neither", "max"), ("min", "both"))[bool(low < -1e-6)][bool(high > 1 + 1e-6)]
    color_bar = axes.figure.colorbar(color_scale, cax=axes.inset_axes((1.01, 0.06, width, 0.88)), extend=extend)
    color_bar.set_label(trellis.measure, color=_AXIS_COLOR, parse_math=False)
    color_bar.ax.tick_params(which="both", colors=_AXIS_COLOR, labelsize=9)
    color_bar.ax.spines[:].set_visible(False)


def _draw_edges(
    axes: "Axes", trellis: TrellisDiagram, layers: range, color_scale: "ScalarMappable", node_size: float
) -> None:
    from matplotlib.collections import LineCollection

    def select_visible(edges: Iterable[Edge]) -> list[Edge]:
        return sorted(edge for edge in edges if edge.source.layer in layers and edge.target.layer in layers)

    def add_lines(label: str, edges: list[Edge], **style: Any) -> None:
        axes.add_collection(LineCollection(np.reshape(edges, (-1, 2, 2)), label=label, **style))  # type: ignore[arg-type]

    edges, highlighted = select_visible(trellis.topology.edges), select_visible(trellis.highlight)
    scored = sorted((edge for edge in edges if edge in trellis.values), key=trellis.values.__getitem__)
    unscored = [edge for edge in edges if edge not in trellis.values]
    values = np.array([trellis.values[edge] for edge in scored])
    normalized = np.clip(color_scale.norm(values), 0, 1) if scored else values
    widths = dict.fromkeys(edges, 0.14 * node_size)
    widths.update(zip(scored, node_size * (0.08 + 0.62 * normalized), strict=True))
    colors = dict(zip(scored, color_scale.cmap(normalized), strict=True))
    outline_widths = [widths[edge] + 0.5 * node_size for edge in highlighted]
    add_lines("removed", select_visible(trellis.removed), colors=_REMOVED_COLOR, linewidths=0.9, linestyles=":")
    add_lines("highlight", highlighted, colors=_HIGHLIGHT_COLOR, linewidths=outline_widths, zorder=2.1)
    add_lines("plain", unscored, colors=_DEFAULT_EDGE_COLOR, linewidths=0.14 * node_size)
    # Stronger edges are drawn over weaker ones, and highlighted edges over all others.
    for label, zorder, group in (("edges", 2, scored), ("highlighted", 2.2, [e for e in highlighted if e in colors])):
        style = {"colors": [colors[edge] for edge in group], "linewidths": [widths[edge] for edge in group]}
        add_lines(label, group, zorder=zorder, **style)


def _draw_nodes(axes: "Axes", trellis: TrellisDiagram, layers: range, node_size: float) -> None:
    nodes = [Node(layer, scale) for layer in layers for scale in range(trellis.topology.scales)]
    present = np.reshape([node for node in nodes if node in trellis.topology.incoming], (-1, 2))
    removed = np.reshape([node for node in nodes if node not in trellis.topology.incoming], (-1, 2))
    axes.scatter(removed[:, 0], removed[:, 1], (0.45 * node_size) ** 2, _REMOVED_COLOR, linewidths=0, zorder=3)
    outline: dict[str, Any] = {"edgecolors": _TEXT_COLOR, "linewidths": 0.14 * node_size}
    axes.scatter(present[:, 0], present[:, 1], (1.15 * node_size) ** 2, "white", zorder=3, label="nodes", **outline)


def _draw_input_and_outputs(axes: "Axes", trellis: TrellisDiagram, layers: range, node_size: float) -> None:
    topology = trellis.topology

    def add_label(text: str, position: tuple[float, float], is_output: bool, color: str = _TEXT_COLOR) -> None:
        arrow_style = "<|-" if is_output else "-|>"
        axes.annotate(
            text,
            position,
            ((1 if is_output else -1) * (18 + node_size), 0),
            textcoords="offset points",
            ha="left" if is_output else "right",
            va="center",
            multialignment="center",
            color="white",
            fontsize=9,
            bbox={"boxstyle": "round,pad=0.4", "facecolor": color, "linewidth": 0},
            arrowprops={"arrowstyle": arrow_style, "color": color, "shrinkA": 1, "shrinkB": 0.7 * node_size + 1},
        )

    if STEM.layer in layers:
        add_label("input", STEM, is_output=False)
    for layer in (depth - 1 for depth in topology.exits if depth - 1 in layers):
        span = (layer, layer), (0, topology.scales - 1)
        axes.plot(*span, color=_EXIT_COLOR, alpha=0.16, linewidth=2.3 * node_size, solid_capstyle="round", zorder=1)
        placement = {"xytext": (0, 1.15 * node_size + 2), "textcoords": "offset points", "ha": "center", "va": "bottom"}
        axes.annotate("exit", (layer, 0), color=_EXIT_COLOR, fontsize=9, fontweight="bold", **placement)  # type: ignore[arg-type]
    for text, node in trellis.outputs.items() if topology.layers - 1 in layers else ():
        position = node or (topology.layers - 1, (topology.scales - 1) / 2)
        add_label(text, position, is_output=True, color=_TEXT_COLOR if node else _EXIT_COLOR)


def _label_axes(axes: "Axes", topology: Topology, layers: range) -> None:
    names = ["×".join(map(str, size)) for size in topology.sizes]
    is_uniform = len(set(topology.widths)) == 1
    names = names if is_uniform else [f"{name}, {width}" for name, width in zip(names, topology.widths, strict=True)]
    axes.set_xticks(layers)
    axes.set_yticks(range(topology.scales), names)
    axes.set_ylabel("scale" if is_uniform else "scale, channels", color=_AXIS_COLOR)
    axes.tick_params(length=0, colors=_AXIS_COLOR, labelsize=9)
    axes.spines[:].set_visible(False)
