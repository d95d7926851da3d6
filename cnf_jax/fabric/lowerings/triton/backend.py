"""The `Backend` that applies each layer as a few fused stages. It imports Triton."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from cnf_jax.fabric import norms
from cnf_jax.fabric.activation import apply_dropout
from cnf_jax.fabric.layer import DropoutKeys, FeatureMaps
from cnf_jax.fabric.lowerings.triton import gradients
from cnf_jax.fabric.lowerings.triton.stages import STEM_EDGE, Stage, split_into_stages
from cnf_jax.fabric.lowerings.triton.weight_layout import pack_kernel, pad_channels, pad_width
from cnf_jax.fabric.rules import Params
from cnf_jax.fabric.spec import FabricSpec
from cnf_jax.fabric.topology import LayerGroup, Node
from cnf_jax.runtime import hardware


class StageVariables(NamedTuple):
    weights: Float[Array, "*layers packed"]
    affine: Float[Array, "*layers 2 channels"] | Float[Array, "*layers channels"]  # (offset, scale), or only a bias


@dataclass(frozen=True)
class TritonBackend:
    spec: FabricSpec
    group: LayerGroup
    train: bool
    batch_size: int  # the total over all devices
    dtype: Any

    @property
    def uses_batch_moments(self) -> bool:
        return self.train and self.spec.norm == "batch"

    @functools.cached_property
    def stages(self) -> tuple[Stage, ...]:
        return split_into_stages(self.spec, self.group)

    def pack_variables(self, params: Params, batch_stats: Params) -> list[StageVariables]:
        """Packs the variables per stage. In evaluation, it folds batch norm into the weights and the biases."""
        gains: dict[Node, Array] = {}
        affine: dict[Node, Array] = {}
        for node in self.group.nodes:
            norm_params = params["norms"][node.name]
            if self.uses_batch_moments:
                affine[node] = jnp.stack([norm_params["offset"], norm_params["scale"]], axis=1)
            elif self.spec.norm == "batch":
                gains[node], affine[node] = norms.compute_affine(norm_params, batch_stats[node.name])
            else:
                affine[node] = norm_params["offset"]

        def pack_stage(stage: Stage) -> StageVariables:
            weights = []
            for edge, connection in zip(stage.edges, stage.connections, strict=True):
                edge_params = params["stem"] if edge == STEM_EDGE else params["edges"][self.spec.get_weights_name(edge)]
                kernel = edge_params["kernel"]
                if gains:
                    kernel *= jnp.expand_dims(gains[edge.target], range(1, kernel.ndim - 1))
                weights.append(pack_kernel(connection.geometry.band, kernel.astype(self.dtype)))
            channels = [pad_channels(affine[node].astype(jnp.float32)) for node in stage.completed_nodes]
            return StageVariables(jnp.concatenate(weights, axis=-1), jnp.concatenate(channels, axis=-1))

        return [pack_stage(stage) for stage in self.stages]

    def apply_layer(self, variables: list, inputs: FeatureMaps, keys: DropoutKeys) -> tuple[FeatureMaps, list]:
        """Returns the feature maps and each stage's batch moments. `variables` has a `StageVariables` per stage."""
        layer = self.group.layers.start
        maps = {Node(layer - 1, scale): pad_channels(x) for scale, x in inputs.items()}
        same_edges = [edge for edge in self.group.edges if edge.kind == "same" and self.spec.residual]
        skips = {edge.target: maps[edge.source] for edge in same_edges}
        sums, skips = ({}, skips) if self.uses_batch_moments else (skips, {})
        outputs, moments = {}, []
        for stage, stage_variables in zip(self.stages, variables, strict=True):
            targets, stage_moments = _apply_stage(
                stage,
                self.uses_batch_moments,
                stage_variables,
                [maps[node] for node in stage.sources],
                {index: sums[node] for index, node in enumerate(stage.targets) if node in sums},
                {index: skips[stage.targets[index]] for index in stage.completed if stage.targets[index] in skips},
            )
            sums.update(zip(stage.targets, targets, strict=True))
            moments.append(stage_moments)
            for node in stage.completed_nodes:
                y = sums[node][..., : self.spec.topology.widths[node.scale]]
                outputs[node.scale] = apply_dropout(y, self.spec.dropout, keys.get(node.name))
                maps[node] = sums[node] if outputs[node.scale] is y else pad_channels(outputs[node.scale])
        return outputs, moments

    def update_batch_stats(self, batch_stats: Params, layer_stats: list) -> Params:
        if not self.uses_batch_moments:
            return batch_stats
        topology, updated_stats = self.spec.topology, {}
        for stage, moments in zip(self.stages, layer_stats, strict=True):
            start = 0
            for node in stage.completed_nodes:
                width = topology.widths[node.scale]
                value_count = norms.count_channel_values((self.batch_size, *topology.sizes[node.scale], width))
                update = functools.partial(norms.update_batch_stats, value_count=value_count)
                mean, variance = jnp.unstack(moments[..., start : start + width], axis=1)
                updated_stats[node.name] = jax.vmap(update)(batch_stats[node.name], mean, variance)
                start += pad_width(width)
        return updated_stats


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply_stage(
    stage: Stage,
    uses_batch_moments: bool,
    variables: StageVariables,
    sources: list[Array],
    addends: dict[int, Array],
    skips: dict[int, Array],
) -> tuple[list[Array], Array | None]:
    """Applies `stage`, through `shard_map` on a mesh of several devices, since XLA cannot partition the kernels."""
    axis_name = hardware.BATCH_AXIS if hardware.count_batch_shards() > 1 else None

    def apply_to_shard(variables: StageVariables, sources: list[Array], addends: dict, skips: dict) -> tuple:
        if not uses_batch_moments:
            return gradients.convolve_and_activate(stage, sources, *variables, addends), None
        targets, moments = gradients.convolve_and_normalize(stage, axis_name, sources, *variables, addends, skips)
        return targets, lax.stop_gradient(moments)

    if axis_name is None:
        return apply_to_shard(variables, sources, addends, skips)
    replicated, sharded = PartitionSpec(), PartitionSpec(axis_name)
    in_specs, out_specs = (replicated, sharded, sharded, sharded), (sharded, replicated)
    apply_sharded = jax.shard_map(apply_to_shard, in_specs=in_specs, out_specs=out_specs, check_vma=False)
    return apply_sharded(variables, sources, addends, skips)
