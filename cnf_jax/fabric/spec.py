"""The static description of a fabric: its topology, its node and edge rules, and its options."""

from dataclasses import dataclass

from cnf_jax.fabric.geometry import EdgeGeometry
from cnf_jax.fabric.rules import EdgeRule, NodeRule
from cnf_jax.fabric.topology import Edge, LayerGroup, Topology


@dataclass(frozen=True)
class FabricSpec:
    """The architecture of a fabric, without weights. It is hashable, so `jit` accepts it as a static argument."""

    topology: Topology
    node: NodeRule
    edge: EdgeRule
    norm: str
    residual: bool
    share_scales: bool
    dropout: float
    drop_connect: float
    initializer: str
    remat: bool
    lowering: str

    def get_stem_geometry(self) -> EdgeGeometry:
        return self.topology.get_stem_geometry(self.node.pieces)

    def get_edge_geometry(self, edge: Edge) -> EdgeGeometry:
        return self.topology.get_edge_geometry(edge, self.node.pieces)

    def get_weights_name(self, edge: Edge) -> str:
        """Returns the key of the parameters of `edge` within its layer."""
        return edge.type_name if self.share_scales else edge.name

    def list_weight_geometries(self, group: LayerGroup) -> dict[str, EdgeGeometry]:
        """Returns a geometry per weights name. For shared weights it is the finest edge's, with the most valid taps."""
        coarsest_first = sorted(group.edges, key=lambda edge: -edge.target.scale)
        return {self.get_weights_name(edge): self.get_edge_geometry(edge) for edge in coarsest_first}
