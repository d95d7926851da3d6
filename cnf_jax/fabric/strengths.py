"""The paper's edge strength: the mean square of an edge's weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from cnf_jax.fabric.rules import Params
from cnf_jax.fabric.spec import FabricSpec
from cnf_jax.fabric.topology import Edge, LayerGroup


def compute_strengths(spec: FabricSpec, params: Params) -> dict[Edge, float]:
    """Returns each edge's strength over its valid kernel entries, or over all weights for an edge without a kernel.

    A pooled edge counts as 3 taps per axis, since at an equal norm its one tap would dominate the other edges.
    """
    return unstack_by_edge(spec, _compute_stacked_strengths(spec, params))


def unstack_by_edge(spec: FabricSpec, stacked: Params) -> dict[Edge, float]:
    """Converts `stacked`, of the form `{layer group name: {edge name: [layers]}}`, to one value per edge."""
    stacked, groups = jax.device_get(stacked), spec.topology.layer_groups
    locations = {layer: (group.name, index) for group in groups for index, layer in enumerate(group.layers)}
    entries = ((edge, *locations[edge.target.layer]) for edge in sorted(spec.topology.edges))
    return {edge: float(stacked[group_name][edge.name][index]) for edge, group_name, index in entries}


@functools.partial(jax.jit, static_argnums=0)
def _compute_stacked_strengths(spec: FabricSpec, params: Params) -> Params:
    def compute_mean_square(group: LayerGroup, edge: Edge) -> jax.Array:
        edge_params = params[group.name].get("edges", {}).get(spec.get_weights_name(edge), {})
        geometry, layer_count, kernel = spec.get_edge_geometry(edge), len(group.layers), edge_params.get("kernel")
        if kernel is not None and kernel.shape[1:] == geometry.kernel_shape:
            mask = np.broadcast_to(geometry.valid_mask, geometry.kernel_shape)
            entry_count = int(mask.sum()) * (3 ** len(geometry.taps) if geometry.is_pooled else 1)
            return jnp.where(mask[None], jnp.square(kernel), 0).reshape(layer_count, -1).sum(1) / entry_count
        weights = [leaf.reshape(layer_count, -1) for leaf in jax.tree.leaves(edge_params)]
        return jnp.square(jnp.concatenate(weights, 1)).mean(1) if weights else jnp.ones(layer_count)

    groups = spec.topology.layer_groups
    return {group.name: {edge.name: compute_mean_square(group, edge) for edge in group.edges} for group in groups}
