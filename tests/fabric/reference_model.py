"""A reference implementation of a fabric: a Python loop over its nodes, with dense convolutions and no scan."""

import jax
import jax.numpy as jnp

from cnf_jax.fabric.lowerings import reference
from cnf_jax.fabric.topology import STEM


def get_layer_variables(variables, collection, layer):
    """Returns the slice for `layer` of the stacked `variables[collection]`."""
    for name, stacked in variables.get(collection, {}).items():
        if name.startswith("layers_"):
            first, last = map(int, name.split("_")[1::2])
            if first <= layer <= last:
                return jax.tree.map(lambda leaf, index=layer - first: leaf[index], stacked)


@jax.numpy_rank_promotion("allow")
def compute_reference_maps(
    topology, variables, x, train, node_name="relu", residual=False, share_scales=False, norm="batch"
):
    """Returns the feature map of every node of `topology`."""
    pieces, axes = 1 + (node_name == "maxout"), tuple(range(x.ndim - 1))
    maps = {}
    for node in topology.nodes:
        params = get_layer_variables(variables, "params", node.layer)
        total = 0
        if node == STEM:
            total = reference.convolve(x, variables["params"]["stem"]["kernel"], topology.get_stem_geometry())
        incoming = [edge for edge in topology.edges if edge.target == node]
        for edge in incoming:
            geometry = topology.get_edge_geometry(edge, pieces)
            kernel = params["edges"][edge.type_name if share_scales else edge.name]["kernel"]
            total += reference.convolve(maps[edge.source], geometry.band.expand(kernel), geometry)

        if norm == "group":  # fewer than 16 channels form a single group
            mean, variance = (f(total, tuple(range(1, x.ndim)), keepdims=True) for f in (jnp.mean, jnp.var))
        elif train:
            mean, variance = total.mean(axes), total.var(axes)
        else:
            batch_stats = get_layer_variables(variables, "batch_stats", node.layer)[node.name]
            mean, variance = batch_stats["mean"], batch_stats["variance"]
        affine = params["norms"][node.name]
        y = (total - mean) / jnp.sqrt(variance + 1e-5) * affine["scale"] + affine["offset"]
        skip = sum(maps[edge.source] for edge in incoming if residual and edge.kind == "same")
        maps[node] = (
            jnp.maximum(y[..., ::2], y[..., 1::2]) + skip if pieces > 1 else getattr(jax.nn, node_name)(y + skip)
        )
    return maps


@jax.numpy_rank_promotion("allow")
def compute_reference_logits(model, variables, x, train):
    topology = model.create_fabric_spec(x.shape[1:]).topology
    options = model.node, model.residual, model.share_scales, model.norm
    last_maps = {node.scale: y for node, y in compute_reference_maps(topology, variables, x, train, *options).items()}
    features = {"label": last_maps[topology.scales - 1].mean(tuple(range(1, x.ndim - 1))), "mask": last_maps[0]}
    heads = {target: variables["params"].get(f"{target}_head") for target in features}
    logits = {target: features[target] @ head["kernel"] + head["bias"] for target, head in heads.items() if head}
    return logits if len(logits) == 2 else logits.popitem()[1]
