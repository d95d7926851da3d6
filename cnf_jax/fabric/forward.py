"""The forward pass: one `lax.scan` per group of identical layers, whose carry holds a feature map per scale."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from cnf_jax.fabric import lowerings
from cnf_jax.fabric.backends import Backend, choose_backend
from cnf_jax.fabric.layer import DropoutKeys, FeatureMaps
from cnf_jax.fabric.rules import Params
from cnf_jax.fabric.spec import FabricSpec
from cnf_jax.fabric.topology import STEM, LayerGroup

ScanBody = Callable[[Any, Any], tuple[Any, Any]]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ScanState:
    """An additional state in the scan's carry. After each layer, `step(params, maps, state)` returns the next state."""

    step: Callable[[Params, FeatureMaps, Any], Any] = field(metadata={"static": True})
    params: Params  # stacked per layer group
    state: Any


class FabricOutputs(NamedTuple):
    maps: FeatureMaps  # the last layer's, in the dtype of the input
    batch_stats: Params  # the running statistics after this batch
    states: tuple[Any, ...]  # the `ScanState.state` after each layer, stacked per layer group
    exits: dict[int, FeatureMaps]  # keyed by the number of layers before the early exit


@functools.partial(jax.jit, static_argnames=("spec", "train"))
def apply_fabric(
    spec: FabricSpec,
    params: Params,
    batch_stats: Params,
    x: Float[Array, "batch *size channels"],
    train: bool,
    key: PRNGKeyArray | None = None,
    scan_state: ScanState | None = None,
    lateral_inputs: FeatureMaps | None = None,
) -> FabricOutputs:
    """Applies every layer to `x`. Dropout and drop-connect are disabled if `key` is None.

    A group's `params` may include "gates": per edge name, [layers, batch] factors on the edge's output and skip.
    `lateral_inputs`, in the layout of the lowering, are added to the first layer's nodes before their norms.
    """
    max_copies = lowerings.get_lowering(spec.lowering).max_layer_copies
    scan = _scan_with_remat if spec.remat else functools.partial(scan_layers, max_copies=max_copies)
    maps = {STEM.scale: lowerings.convert_to_backend_layout(x, spec.lowering)}

    def apply_step(group: LayerGroup, backend: Backend, carry: tuple[FeatureMaps, Any], layer: tuple) -> tuple:
        (inputs, state), (layer_index, variables, state_params) = carry, layer
        maps, layer_stats = backend.apply_layer(variables, inputs, _derive_dropout_keys(spec, group, key, layer_index))
        state = scan_state and scan_state.step(state_params, maps, state)
        return (maps, state), (layer_stats, state)

    state, updated_stats, states, exits = scan_state and scan_state.state, {}, {}, {}
    for group in spec.topology.layer_groups:
        name, layer_indices = group.name, jnp.arange(group.layers.start, group.layers.stop)
        stem: Params = {"stem": {"kernel": params["stem"]["kernel"][None]}} if STEM in group.nodes else {}
        if STEM in group.nodes and lateral_inputs:
            stem["lateral_inputs"] = {scale: lateral[None] for scale, lateral in lateral_inputs.items()}
        group_params, group_stats = params[name] | stem, batch_stats.get(name, {})
        backend = choose_backend(spec, group, group_params, group_stats, x, train)
        carry = (maps if len(group.layers) == 1 else _init_carry_maps(spec, group, maps, x), state)
        with jax.named_scope(name):
            variables = backend.pack_variables(group_params, group_stats)
            layers = (layer_indices, variables, scan_state and scan_state.params[name])
            body = functools.partial(apply_step, group, backend)
            (maps, state), (layer_stats, states[name]) = scan(body, carry, layers)
            updated_stats[name] = backend.update_batch_stats(group_stats, layer_stats)
        if group.layers.stop in spec.topology.exits:
            exits[group.layers.stop] = maps
    maps, exits = lowerings.convert_to_batch_first((maps, exits), spec.lowering)
    return FabricOutputs(maps, {name: updated_stats[name] for name in batch_stats}, (*states.values(),), exits)


def _init_carry_maps(spec: FabricSpec, group: LayerGroup, maps: FeatureMaps, x: Array) -> FeatureMaps:
    """Returns `maps` at exactly the scales that `group` writes, with zeros for missing ones: a carry has one shape."""
    sizes, widths, scales = spec.topology.sizes, spec.topology.widths, [node.scale for node in group.nodes]
    missing = {s: jnp.zeros((len(x), *sizes[s], widths[s]), x.dtype) for s in scales if s not in maps}
    return {s: maps[s] for s in scales if s in maps} | lowerings.convert_to_backend_layout(missing, spec.lowering)


def _derive_dropout_keys(spec: FabricSpec, group: LayerGroup, key: Array | None, layer_index: Array) -> DropoutKeys:
    if key is None:
        return {}
    names = [*sorted(spec.list_weight_geometries(group)), *(node.name for node in group.nodes)]
    return dict(zip(names, jax.random.split(jax.random.fold_in(key, layer_index), len(names)), strict=True))


def scan_layers(body: ScanBody, carry: Any, layers: Any, max_copies: int = 1) -> tuple[Any, Any]:
    """Scans `body` over the stacked `layers`. A single layer runs without a loop, so it may change the carry's shape.

    The loop is unrolled into at most `max_copies` copies of `body`, including those of the remainder after the loop.
    """
    if (layer_count := len(jax.tree.leaves(layers)[0])) > 1:
        unroll = max(factor for factor in range(1, layer_count + 1) if factor + layer_count % factor <= max_copies)
        return lax.scan(body, carry, layers, unroll=unroll)
    carry, output = body(carry, jax.tree.map(lambda leaf: leaf[0], layers))
    return carry, jax.tree.map(lambda leaf: leaf[None], output)


def _scan_with_remat(body: ScanBody, carry: Any, layers: Any) -> tuple[Any, Any]:
    """Saves one carry per chunk of √n `layers`. The backward pass recomputes a chunk's carries, then a layer's maps."""
    scan_chunk, layer_count = functools.partial(scan_layers, jax.checkpoint(body)), len(jax.tree.leaves(layers)[0])
    if (chunk_size := math.isqrt(layer_count)) == 1:
        return scan_chunk(carry, layers)

    chunked_count = layer_count // chunk_size * chunk_size
    chunks = jax.tree.map(lambda leaf: leaf[:chunked_count].reshape(-1, chunk_size, *leaf.shape[1:]), layers)
    carry, outputs = lax.scan(jax.checkpoint(scan_chunk), carry, chunks)
    outputs = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), outputs)
    if chunked_count == layer_count:
        return carry, outputs
    carry, remaining_outputs = scan_chunk(carry, jax.tree.map(lambda leaf: leaf[chunked_count:], layers))
    return carry, jax.tree.map(lambda *parts: jnp.concatenate(parts), outputs, remaining_outputs)
