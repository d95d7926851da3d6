"""The diagram of a fabric, and the HTML representation of a model in a notebook."""

import base64
import html
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import flax.linen as nn

from cnf_jax.errors import UserError
from cnf_jax.fabric.strengths import compute_strengths
from cnf_jax.fabric.topology import Edge, Topology, parse_edge
from cnf_jax.inference.model_spec import ModelSpec
from cnf_jax.models.fabric import Fabric
from cnf_jax.models.summary import summarize
from cnf_jax.plots.output import format_caption, render_figure
from cnf_jax.plots.trellis import TrellisDiagram, draw_trellis

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STRENGTH_LABEL = "strength (mean squared weight)"
_MAX_LISTED_NAMES, _MAX_NAME_LENGTH = 20, 40


def draw_fabric(
    trained: ModelSpec | nn.Module,
    values: Mapping[Any, float] | None = None,
    highlight: Iterable[str | Edge] = (),
    *,
    measure: str | None = None,
    title: str | None = None,
    input_shape: Sequence[int] | None = None,
) -> "Figure":
    """Draws a fabric's trellis. The width and color of each edge show its strength, or its entry in `values`.

    Args:
        trained: The result of `cnf_jax.load`, or a fabric from `cnf_jax.create_model`, which has no strengths.
        values: Scores to show instead of the strengths, by edge label, such as "layer_3/down_to_2". An edge without
            a finite score has the default style.
        highlight: The labels of the edges to highlight.
        measure: The label of the color bar.
        title: Replaces the default title, which describes the model.
        input_shape: The shape [*size, channels] of one example. It is required for a model from `create_model`.

    Returns:
        A matplotlib figure.

    Examples:
        >>> import cnf_jax
        >>> model = cnf_jax.create_model("fabric", layers=3)
        >>> figure = cnf_jax.draw_fabric(model, highlight=["layer_1/down_to_1"], input_shape=(4, 4, 1))
        >>> figure.savefig("fabric.svg")
    """
    model = trained if isinstance(trained, nn.Module) else getattr(trained, "model", None)
    if model is None:
        raise UserError(f"draw_fabric takes a model from cnf_jax.load or create_model, not a {type(trained).__name__}.")
    if not isinstance(model, Fabric):
        raise UserError(f"A {type(model).__name__} has no edges to draw. Pass a fabric.")
    measure, scale_count = measure or (STRENGTH_LABEL if values is None else "value"), None
    if not isinstance(trained, nn.Module):
        input_shape, scale_count = input_shape or trained.input_shape, trained.fabric_spec.topology.scales
        if values is None and (variables := getattr(trained, "variables", None)):
            values = compute_strengths(trained.fabric_spec, variables["params"])
    if input_shape is None:
        raise UserError("input_shape is required to determine the fabric's scales, as in input_shape=(32, 32, 3).")

    topology = model.create_fabric_spec(input_shape, scale_count).topology
    unpruned_edges = model.clone(edges=()).create_fabric_spec(topology.input_shape, topology.scales).topology.edges
    scores = {_resolve_edge(label, unpruned_edges): float(value) for label, value in (values or {}).items()}
    captions = [f"output\n({head.target})" for head in model.head_specs]
    if model.task == "detection":
        captions = [f"boxes\n(stride {model.stride << scale})" for scale in range(topology.scales)]
    highlighted_labels = [highlight] if isinstance(highlight, str | Edge) else highlight
    diagram = TrellisDiagram(
        topology,
        outputs=dict(zip(captions, model.list_output_nodes(topology.scales) or (None,), strict=True)),
        values={edge: score for edge, score in scores.items() if edge in topology.edges and math.isfinite(score)},
        measure=measure,
        title=_format_title(model, topology, len(unpruned_edges)) if title is None else title,
        highlight={_resolve_edge(label, topology.edges) for label in highlighted_labels},
        removed=unpruned_edges - topology.edges,
        clip_outliers=measure == STRENGTH_LABEL,  # edges between 1-pixel maps have few taps, and larger initial weights
    )
    return draw_trellis(diagram)


def format_html(model_spec: ModelSpec) -> str:
    """Returns the HTML that a notebook shows: the diagram of a fabric, then the model's summary and output names."""
    lines = [repr(summarize(model_spec.model, model_spec.input_shape)), ""]
    for target, names in model_spec.classes.items():
        name_list = ", ".join(format_caption(name, _MAX_NAME_LENGTH) for name in names[:_MAX_LISTED_NAMES])
        omitted_count = len(names) - _MAX_LISTED_NAMES
        lines.append(f"{target} outputs: {name_list}" + (f", and {omitted_count:,} more" if omitted_count > 0 else ""))
    text, image_tag = html.escape("\n".join(lines)), ""
    if isinstance(model_spec.model, Fabric):
        png = base64.b64encode(render_figure(draw_fabric(model_spec, title=""), "png", dpi=90)).decode()
        image_tag = f'<img src="data:image/png;base64,{png}" alt="The fabric and its edges" style="max-width:100%">'
    # Jupyter renders text between two dollar signs as LaTeX, except inside <pre>.
    return f'<div>{image_tag}<pre style="white-space:pre-wrap">{text}</pre></div>'


def _resolve_edge(label: str | Edge, valid_edges: frozenset[Edge]) -> Edge:
    edge = label if isinstance(label, Edge) else parse_edge(label)
    if edge not in valid_edges:
        raise UserError(f"This fabric has no edge {edge.label}. Use a label such as {min(valid_edges).label}.")
    return edge


def _format_title(model: Fabric, topology: Topology, unpruned_count: int) -> str:
    min_width, max_width, edge_count = min(topology.widths), max(topology.widths), len(topology.edges)
    channels = max_width if min_width == max_width else f"{min_width} to {max_width}"
    edges = f"{edge_count:,}" if edge_count == unpruned_count else f"{edge_count:,} of {unpruned_count:,}"
    return f"{model.connectivity.title()} fabric: {topology.layers} layers, {channels} channels, {edges} edges"
