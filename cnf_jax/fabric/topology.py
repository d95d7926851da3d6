"""The graph of a fabric: its nodes and edges, and the size and width of each scale."""

import bisect
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from cnf_jax.errors import UserError
from cnf_jax.fabric.bands import Band
from cnf_jax.fabric.geometry import EdgeGeometry, Kind, Size, halve_size


class Node(NamedTuple):
    layer: int
    scale: int  # 0 is the finest

    @property
    def name(self) -> str:
        return f"scale_{self.scale}"


STEM = Node(0, 0)
"""The node that reads the input."""


class Edge(NamedTuple):
    source: Node
    target: Node

    @property
    def kind(self) -> Kind:
        kinds: dict[int, Kind] = {0: "same", 1: "down", -1: "up"}
        return kinds[self.target.scale - self.source.scale]

    @property
    def is_inner(self) -> bool:
        """Whether the source and the target are in the same layer."""
        return self.source.layer == self.target.layer

    @property
    def type_name(self) -> str:
        return f"inner_{self.kind}" if self.is_inner else self.kind

    @property
    def name(self) -> str:
        """The identifier of this edge within the target's layer."""
        return f"{self.type_name}_to_{self.target.scale}"

    @property
    def label(self) -> str:
        """The identifier of this edge within the fabric."""
        return f"layer_{self.target.layer}/{self.name}"


def parse_edge(label: str) -> Edge:
    """Returns the edge whose `Edge.label` is `label`.

    >>> parse_edge("layer_3/down_to_2")
    Edge(source=Node(layer=2, scale=1), target=Node(layer=3, scale=2))
    """
    match = re.fullmatch(r"layer_(\d{1,9})/(inner_)?(same|down|up)_to_(\d{1,9})", str(label))
    if not match:
        raise UserError(
            f"{label!r} is not an edge label. Expected a target layer, kind and scale, as in 'layer_3/down_to_2'."
        )
    layer, scale = int(match[1]), int(match[4])
    source = Node(layer if match[2] else layer - 1, scale + {"same": 0, "down": -1, "up": 1}[match[3]])
    return Edge(source, Node(layer, scale))


@dataclass(frozen=True)
class LayerGroup:
    """Consecutive layers with identical edges. `incoming` lists the first layer's nodes in execution order."""

    layers: range
    incoming: tuple[tuple[Node, tuple[Edge, ...]], ...]

    @property
    def name(self) -> str:
        return f"layers_{self.layers[0]}_to_{self.layers[-1]}"

    @property
    def nodes(self) -> list[Node]:
        return [node for node, _ in self.incoming]

    @property
    def edges(self) -> list[Edge]:
        return [edge for _, edges in self.incoming for edge in edges]


@dataclass(frozen=True)
class Topology:
    """A set of edges between equal or adjacent scales, in which every node is reachable from the stem."""

    input_shape: tuple[int, ...]  # [*size, channels], without the batch axis
    widths: tuple[int, ...]  # channels per scale
    edges: frozenset[Edge]
    band: int | None = None  # the band width, or None for dense connectivity
    exits: tuple[int, ...] = ()  # the number of layers before each early exit
    is_pooled: bool = False  # of the down and up edges between layers, as in `EdgeGeometry`

    @property
    def scales(self) -> int:
        return len(self.widths)

    @property
    def layers(self) -> int:
        return self.nodes[-1].layer + 1

    @cached_property
    def sizes(self) -> tuple[Size, ...]:
        input_size = self.input_shape[:-1]
        return tuple(itertools.accumulate(self.widths[1:], lambda size, _: halve_size(size), initial=input_size))

    @cached_property
    def incoming(self) -> dict[Node, tuple[Edge, ...]]:
        """The incoming edges of each node, with the nodes in topological order."""
        grouped: dict[Node, list[Edge]] = defaultdict(list, {STEM: []})
        for edge in sorted(self.edges):
            grouped[edge.target].append(edge)

        def get_depth(node: Node) -> int:
            return max((1 + get_depth(edge.source) for edge in grouped[node] if edge.is_inner), default=0)

        nodes = sorted(grouped, key=lambda node: (node.layer, get_depth(node), node.scale))
        return {node: tuple(grouped[node]) for node in nodes}

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(self.incoming)

    @property
    def last_nodes(self) -> tuple[Node, ...]:
        return tuple(node for node in self.nodes if node.layer == self.layers - 1)

    @cached_property
    def layer_groups(self) -> tuple[LayerGroup, ...]:
        layers = [tuple(nodes) for _, nodes in itertools.groupby(self.incoming.items(), lambda item: item[0].layer)]

        def get_group_key(layer: tuple[tuple[Node, tuple[Edge, ...]], ...]) -> tuple[int, list[list[str]]]:
            exit_count = bisect.bisect(self.exits, layer[0][0].layer)  # a scan returns only its last layer's maps
            return exit_count, [[edge.name for edge in edges] for _, edges in layer]

        layer_groups = []
        for _, group in itertools.groupby(layers, get_group_key):
            first, *others = group
            start = first[0][0].layer
            layer_groups.append(LayerGroup(range(start, start + 1 + len(others)), first))
        return tuple(layer_groups)

    def get_edge_geometry(self, edge: Edge, pieces: int = 1) -> EdgeGeometry:
        source, target = edge.source.scale, edge.target.scale
        band = Band(self.widths[source], self.widths[target], self.band, pieces)
        is_pooled = self.is_pooled and source != target and not edge.is_inner
        return EdgeGeometry(edge.kind, self.sizes[min(source, target)], band, is_pooled)

    def get_stem_geometry(self, pieces: int = 1) -> EdgeGeometry:
        """Returns the geometry of the stem, which is dense in sparse fabrics too."""
        return EdgeGeometry("same", self.sizes[0], Band(self.input_shape[-1], self.widths[0], None, pieces))

    def count_paths(self, output: Node) -> int:
        """Returns the number of paths from the stem to `output`. Each is a chain CNN that the fabric embeds."""
        path_counts: dict[Node, int] = {}
        for node, edges in self.incoming.items():
            path_counts[node] = 1 if node == STEM else sum(path_counts[edge.source] for edge in edges)
        return path_counts[output]


def count_full_scales(size: Size) -> int:
    """Returns the number of scales from `size` down to a single pixel, inclusive."""
    return 1 + (max(size) - 1).bit_length()


def create_trellis_edges(layer_count: int, scale_count: int, output_scale: int | None) -> frozenset[Edge]:
    """Returns the paper's edges. Inner edges lead from the stem to every scale, and from every scale to the output.

    If `output_scale` is None, as in a fabric that ends at an early exit, the last layer has no inner edges.
    """
    last = layer_count - 1
    first_layer = [Edge(Node(0, scale - 1), Node(0, scale)) for scale in range(1, scale_count)]
    between_layers = [
        Edge(Node(layer - 1, source), Node(layer, target))
        for layer, target in itertools.product(range(1, layer_count), range(scale_count))
        for source in range(max(target - 1, 0), min(target + 2, scale_count))
    ]
    last_layer = [
        Edge(Node(last, scale), Node(last, scale + 1 if scale < output_scale else scale - 1))
        for scale in range(scale_count)
        if output_scale is not None and scale != output_scale
    ]
    return frozenset(first_layer + between_layers + last_layer)


@functools.lru_cache(maxsize=32)
def select_edges(
    labels: tuple[str, ...], trellis: frozenset[Edge], layer_count: int, outputs: Collection[Node]
) -> frozenset[Edge]:
    """Returns the edges of `trellis` with `labels`. Each must be reachable from the stem, as must `outputs`."""
    edges = frozenset(map(parse_edge, labels))
    if unknown := edges - trellis:
        raise UserError(f"This fabric has no edge {min(unknown).label}. Check layers, scales and task against edges.")
    reached = {STEM, *(edge.target for edge in edges)}  # a trellis is acyclic, so checking each source suffices
    if unreachable := [edge for edge in edges if edge.source not in reached]:
        raise UserError(f"No edge leads to the source of {min(unreachable).label}. Add one, or remove it from edges.")
    if not reached.issuperset(outputs) or max(reached).layer < layer_count - 1:
        raise UserError(
            f"These edges do not reach the output, in layer {layer_count - 1}. Add edges, or reduce layers."
        )
    return edges
