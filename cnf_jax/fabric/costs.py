"""The size and compute cost of a fabric: exact counts, and the estimates of the paper's Table 1."""

import math
from typing import NamedTuple

from cnf_jax.fabric.rules import Params
from cnf_jax.fabric.spec import FabricSpec
from cnf_jax.fabric.topology import Topology


class CostEstimate(NamedTuple):
    """A row of Table 1, which treats every node as an interior node and excludes the stem, the norms and the head."""

    response_maps: int
    parameters: int
    activations: int


def count_multiply_adds(spec: FabricSpec) -> int:
    """Returns the multiply-adds of the stem and the edges, per example."""
    groups = spec.topology.layer_groups
    counts = (len(group.layers) * spec.get_edge_geometry(e).multiply_adds for group in groups for e in group.edges)
    return spec.get_stem_geometry().multiply_adds + sum(counts)


def count_clipped_entries(spec: FabricSpec, params: Params) -> int:
    """Returns the number of zeros that pad the clipped bands. `params` stores them, but they are not parameters."""
    clipped_count = 0
    for group in spec.topology.layer_groups:
        for name, geometry in spec.list_weight_geometries(group).items():
            kernel = params[group.name].get("edges", {}).get(name, {}).get("kernel")
            if kernel is not None and kernel.shape[1:] == geometry.kernel_shape:  # a custom edge's shape may differ
                clipped_count += kernel.size - len(group.layers) * geometry.weight_count
    return clipped_count


def count_response_maps(topology: Topology) -> int:
    return sum(topology.widths[node.scale] for node in topology.nodes)


def count_activations(topology: Topology) -> int:
    """Returns the total number of output values of the nodes, per example."""
    return sum(topology.widths[node.scale] * math.prod(topology.sizes[node.scale]) for node in topology.nodes)


def estimate_table_1(topology: Topology) -> CostEstimate | None:
    """Returns the paper's estimate, or None if Table 1 has no row for the widths and the band of `topology`."""
    layer_count, scale_count, channels = topology.layers, topology.scales, topology.widths[0]
    rank, pixel_count = len(topology.sizes[0]), math.prod(topology.sizes[0])
    if topology.band not in (None, 3) or topology.is_pooled:
        return None
    if topology.widths == (channels,) * scale_count:
        map_count = channels * layer_count * scale_count
        dense_count = 3 ** (rank + 1) * channels * map_count
        pyramid_factor = 2**rank / (2**rank - 1)
    elif topology.widths == tuple(channels << scale for scale in range(scale_count)):
        map_count = channels * layer_count * 2**scale_count
        dense_count = 7 * 3 ** (rank + 1) * channels**2 * layer_count * 4**scale_count // 18
        pyramid_factor = scale_count if rank == 1 else 2**rank / (2**rank - 2)
    else:
        return None
    parameter_count = dense_count if topology.band is None else 3 ** (rank + 2) * map_count
    return CostEstimate(map_count, parameter_count, round(channels * layer_count * pixel_count * pyramid_factor))
