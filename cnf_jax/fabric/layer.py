"""The unfused implementation of one layer, in XLA operations per edge and per node. It supports every option."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from cnf_jax.fabric import lowerings
from cnf_jax.fabric.activation import ActivationSpec, apply_dropout, apply_norm_activation
from cnf_jax.fabric.rules import CONVOLUTION, Params, sum_inputs
from cnf_jax.fabric.spec import FabricSpec
from cnf_jax.fabric.topology import STEM, Edge, LayerGroup

FeatureMaps = dict[int, Array]
"""One layer's feature maps by scale: [batch, *size, channels], or the lowering's layout within the forward pass."""

DropoutKeys = dict[str, PRNGKeyArray]
"""Random keys by node name and by `FabricSpec.get_weights_name`. The dictionary is empty if dropout is disabled."""


def apply_layer(
    spec: FabricSpec, group: LayerGroup, train: bool, variables: tuple, inputs: FeatureMaps, keys: DropoutKeys
) -> tuple[FeatureMaps, Params]:
    """Returns the layer's feature maps and its updated running statistics.

    `variables` is one layer's `(params, batch_stats)`, and `inputs` is the previous layer's output. For the first
    layer, `inputs` holds the fabric's input at scale 0, and `params` includes the stem's and any lateral inputs.
    """
    (params, batch_stats), dtype = variables, jnp.result_type(*inputs.values())
    apply_edges = functools.partial(_apply_edges, spec, params.get("edges", {}), keys)
    edge_outputs: dict[Edge, Array] = {}
    for scale, x in inputs.items():
        edge_outputs |= apply_edges(x, [e for e in group.edges if not e.is_inner and e.source.scale == scale])

    apply_gate = functools.partial(_apply_gate, spec.lowering, params.get("gates", {}))
    activation = ActivationSpec(spec.lowering, spec.norm, train, spec.node.activate)
    maps, updated_stats = {}, {}
    for node, edges in group.incoming:
        node_inputs = [apply_gate(edge, edge_outputs[edge]) for edge in edges]
        if node == STEM:
            with jax.named_scope("stem"):
                kernel = params["stem"]["kernel"]
                node_inputs = [lowerings.convolve(inputs[STEM.scale], kernel, spec.get_stem_geometry(), spec.lowering)]
        same_edge = next((edge for edge in edges if edge.kind == "same"), None)
        skip = apply_gate(same_edge, inputs[node.scale]) if spec.residual and same_edge else None
        node_params, node_stats = params.get("nodes", {}).get(node.name, {}), batch_stats.get(node.name, {})
        with jax.named_scope(node.name):
            x = _combine_inputs(spec, node_params, node_inputs)
            if node.scale in params.get("lateral_inputs", {}):
                x += params["lateral_inputs"][node.scale]
            skip = None if skip is None else jnp.repeat(skip, spec.node.pieces, axis=-1)
            y, updated_stats[node.name] = apply_norm_activation(
                activation, node_params, params["norms"][node.name], node_stats, x, skip
            )
            maps[node.scale] = apply_dropout(y.astype(dtype), spec.dropout, keys.get(node.name))
        edge_outputs |= apply_edges(maps[node.scale], [edge for edge in group.edges if edge.source == node])
    return maps, updated_stats


def _apply_gate(lowering: str, gates: Params, edge: Edge, x: Array) -> Array:
    if edge.name not in gates:
        return x
    gate = lowerings.convert_to_backend_layout(jnp.expand_dims(gates[edge.name], range(1, x.ndim)), lowering)
    return x * gate.astype(x.dtype)


def _combine_inputs(spec: FabricSpec, node_params: Params, inputs: list[Array]) -> Array:
    if spec.node.combine is sum_inputs:
        return sum_inputs(node_params, inputs)
    combined = spec.node.combine(node_params, lowerings.convert_to_batch_first(inputs, spec.lowering))
    return lowerings.convert_to_backend_layout(combined, spec.lowering)


def _apply_edges(spec: FabricSpec, params: Params, keys: DropoutKeys, x: Array, edges: list[Edge]) -> dict[Edge, Array]:
    """Applies each of `edges` to their source map `x`, and returns the outputs by edge."""
    outputs, lowering = {}, spec.lowering
    for edge in edges:
        name, geometry = spec.get_weights_name(edge), spec.get_edge_geometry(edge)
        edge_params = dict(params.get(name, {}))
        if "kernel" in edge_params:
            edge_params["kernel"] = apply_dropout(edge_params["kernel"], spec.drop_connect, keys.get(name))
        with jax.named_scope(edge.name):
            if spec.edge is CONVOLUTION:  # the built-in edge needs no layout conversion
                outputs[edge] = lowerings.convolve(x, edge_params["kernel"], geometry, lowering)
            else:
                convolve = functools.partial(lowerings.convolve_batch_first, geometry=geometry, lowering=lowering)
                y = spec.edge.apply(edge_params, lowerings.convert_to_batch_first(x, lowering), geometry, convolve)
                outputs[edge] = lowerings.convert_to_backend_layout(y, lowering)
    return outputs
