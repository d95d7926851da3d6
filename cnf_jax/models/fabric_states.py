"""A fabric whose heads read Layer States."""

import operator

import flax.linen as nn
import jax
from jaxtyping import Array

from cnf_jax.errors import UserError
from cnf_jax.fabric import forward, lowerings
from cnf_jax.fabric.spec import FabricSpec
from cnf_jax.models.fabric import Fabric, Signal
from cnf_jax.models.layer_states import create_carry
from cnf_jax.states.fabric_carry import FabricCarry


class FabricStates(Fabric):
    """A fabric whose layers update one state per head: a vector, or a finest-scale map for a per-pixel head.

    It also takes the options of `Fabric`. It has the same variables under the same names, and `states` in addition.

    Attributes:
        state_channels: The width of each state. By default, the total width of all scales for a vector, and the
            width of the finest scale for a map.
        combiner: "sum", "gated", "mlp", or a registered name.
        initial_state: "zeros" or "learned".
    """

    state_channels: int | None = None
    combiner: str = "sum"
    initial_state: str = "zeros"

    def __post_init__(self) -> None:
        create_carry(self)  # validates the state options
        if self.edges or self.exits:
            raise UserError("fabric_states reads every node, so it takes neither edges nor exits. Use model 'fabric'.")
        if self.task == "detection":
            raise UserError("fabric_states has no detection head. Use model 'fabric'.")
        super().__post_init__()

    def states(self, x: Signal, train: bool = False) -> tuple[Array | dict[str, Array], ...]:
        """Returns each layer's state (a dict for a joint fabric). Call it with `apply(..., method="states")`."""
        states = [
            self._select_layer_states(group_states, index)
            for group_states in self._apply_layers(x, train).states
            for index in range(len(jax.tree.leaves(group_states)[0]))
        ]
        return tuple(by_target if len(by_target) > 1 else by_target.popitem()[1] for by_target in states)

    @nn.nowrap
    def _compute_embeddings(self, outputs: forward.FabricOutputs) -> dict[str, Array]:
        return self._select_layer_states(outputs.states[-1], -1)

    @nn.nowrap
    def _select_layer_states(self, group_states: dict[str, Array], index: int) -> dict[str, Array]:
        """Returns entry `index` of a layer group's stacked states, batch first, by target name."""
        states = jax.tree.map(operator.itemgetter(index), group_states)
        for head in self.head_specs:
            if head.is_per_pixel:
                states[head.target] = lowerings.convert_to_batch_first(states[head.target], self.lowering)
        return states

    @nn.nowrap
    def _create_scan_state(self, fabric_spec: FabricSpec, x: Signal) -> forward.ScanState:
        widths, carries = fabric_spec.topology.widths, {}
        for head in self.head_specs:
            channels = widths[0] if head.is_per_pixel else sum(widths)
            carries[head.target] = create_carry(self, channels, is_map=head.is_per_pixel, lowering=self.lowering)
        carry = FabricCarry(tuple(carries.items()))
        if self.is_initializing() and not self.has_variable("params", "states"):
            self.put_variable("params", "states", carry.init_params(self.make_rng("params"), fabric_spec.topology))
        state_params = self._read_variable("params", "states")
        return carry.create_scan_state(state_params, lowerings.convert_to_backend_layout(x, self.lowering))
