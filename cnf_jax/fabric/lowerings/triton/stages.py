"""Splits a layer into stages. The edges of one stage are independent of each other, so they share a kernel launch."""

import dataclasses
import math
from typing import NamedTuple

from cnf_jax.fabric.geometry import ADJOINT_KINDS, EdgeGeometry, Kind, Size
from cnf_jax.fabric.lowerings.triton.weight_layout import get_tap_size, pad_width
from cnf_jax.fabric.spec import FabricSpec
from cnf_jax.fabric.topology import STEM, Edge, LayerGroup, Node

STEM_EDGE = Edge(Node(-1, 0), STEM)
"""The stem's convolution, as an edge from the input."""


class MapShape(NamedTuple):
    size: Size
    width: int  # padded to a multiple of VECTOR


class Connection(NamedTuple):
    """An edge within a stage, or with `transpose` the edge's input gradient."""

    source_index: int
    target_index: int
    geometry: EdgeGeometry
    weight_offset: int  # into the stage's packed weights
    transpose: bool = False

    @property
    def kind(self) -> Kind:
        return ADJOINT_KINDS[self.geometry.kind] if self.transpose else self.geometry.kind

    @property
    def source(self) -> MapShape:
        return _get_end_shapes(self.geometry)[self.transpose]

    @property
    def target(self) -> MapShape:
        return _get_end_shapes(self.geometry)[not self.transpose]

    @property
    def weight_count(self) -> int:
        return math.prod(self.geometry.taps) * get_tap_size(self.geometry.band)

    def reverse(self) -> "Connection":
        return Connection(self.target_index, self.source_index, self.geometry, self.weight_offset, not self.transpose)


@dataclasses.dataclass(frozen=True)
class Stage:
    """The edges of one launch. `connections[i]` describes `edges[i]`, with indices into `sources` and `targets`."""

    edges: tuple[Edge, ...]
    connections: tuple[Connection, ...]
    sources: tuple[Node, ...]
    targets: tuple[Node, ...]
    completed: tuple[int, ...]  # the indices of the targets that no later stage adds to, so they are activated

    @property
    def completed_nodes(self) -> list[Node]:
        return [self.targets[index] for index in self.completed]

    @property
    def weight_count(self) -> int:
        return sum(connection.weight_count for connection in self.connections)


def split_into_stages(spec: FabricSpec, group: LayerGroup) -> tuple[Stage, ...]:
    """Returns one stage for the edges from the previous layer, then one for each node that has inner edges."""
    outer_edges = [STEM_EDGE] if STEM in group.nodes else [edge for edge in group.edges if not edge.is_inner]
    inner_edges = [[edge for edge in edges if edge.is_inner] for _, edges in group.incoming]
    pending_nodes = {edge.target for edges in inner_edges for edge in edges}
    later_stages = [_create_stage(spec, edges, set()) for edges in inner_edges if edges]
    return (_create_stage(spec, outer_edges, pending_nodes), *later_stages)


def _create_stage(spec: FabricSpec, edges: list[Edge], pending_nodes: set[Node]) -> Stage:
    sources, targets = sorted({edge.source for edge in edges}), sorted({edge.target for edge in edges})
    connections, weight_offset = [], 0
    for edge in edges:
        geometry = spec.get_stem_geometry() if edge == STEM_EDGE else spec.get_edge_geometry(edge)
        connections.append(Connection(sources.index(edge.source), targets.index(edge.target), geometry, weight_offset))
        weight_offset += connections[-1].weight_count
    completed = tuple(index for index, node in enumerate(targets) if node not in pending_nodes)
    return Stage(tuple(edges), tuple(connections), tuple(sources), tuple(targets), completed)


def _get_end_shapes(geometry: EdgeGeometry) -> tuple[MapShape, MapShape]:
    source_width, target_width = pad_width(geometry.band.inputs), pad_width(geometry.band.outputs)
    return MapShape(geometry.source_size, source_width), MapShape(geometry.target_size, target_width)
