"""Layer States in a fabric: one step of the carry after each layer, inside the scan."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from cnf_jax.fabric.forward import ScanState
from cnf_jax.fabric.layer import FeatureMaps
from cnf_jax.fabric.rules import Params
from cnf_jax.fabric.topology import Topology
from cnf_jax.states.carry import Carry


@dataclass(frozen=True)
class FabricCarry:
    """One `Carry` per head, by target name. A map state reads the finest scale, and a vector state every scale."""

    carries: tuple[tuple[str, Carry], ...]

    def init_params(self, key: PRNGKeyArray, topology: Topology) -> Params:
        params: Params = {}
        for head_index, (target, carry) in enumerate(self.carries):
            if start_params := carry.init_start():
                params.setdefault("start", {})[target] = start_params
            for group_index, group in enumerate(topology.layer_groups):
                scales = [0] if carry.is_map else [node.scale for node in group.nodes]
                init_step = functools.partial(carry.init_step, inputs=sum(topology.widths[scale] for scale in scales))
                group_key = jax.random.fold_in(jax.random.fold_in(key, head_index), group_index)
                layer_keys = jax.random.split(group_key, len(group.layers))
                params.setdefault(group.name, {})[target] = jax.vmap(init_step)(layer_keys)
        return params

    def create_scan_state(self, params: Params, x: Array) -> ScanState:
        """Returns the initial states for the fabric's input `x`, which is in the layout of the lowering."""
        states = {target: carry.start(params.get("start", {}).get(target, {}), x) for target, carry in self.carries}
        return ScanState(self, params, states)

    def __call__(self, params: Params, maps: FeatureMaps, states: dict[str, Array]) -> dict[str, Array]:
        return {
            name: carry.step(params[name], _select_features(carry, maps), states[name]) for name, carry in self.carries
        }


def _select_features(carry: Carry, maps: FeatureMaps) -> Array:
    if carry.is_map:
        return maps[0]
    return jnp.concatenate([_compute_spatial_mean(maps[scale], carry.batch_axis) for scale in sorted(maps)], -1)


def _compute_spatial_mean(x: Array, batch_axis: int) -> Array:
    """Averages `x` over its spatial axes in float32, and keeps those axes with length 1."""
    if batch_axis == 0:
        return x.astype(jnp.float32).mean(range(1, x.ndim - 1), keepdims=True)
    rows = lax.collapse(x, -2)  # a CPU sums long rows faster, and the barrier keeps XLA from undoing the reshape
    means = lax.optimization_barrier(rows.astype(jnp.float32).mean(range(rows.ndim - 1), keepdims=True))
    return means.reshape(*means.shape[:-1], *x.shape[-2:])
