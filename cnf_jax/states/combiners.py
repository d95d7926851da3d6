"""The combiners, g in the Layer States paper, which merge a block's output into the state."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from cnf_jax.fabric.rules import Params
from cnf_jax.runtime.registry import Registry
from cnf_jax.states.block import apply_pointwise, init_pointwise

_GATE_BIAS = 3.0  # gates start at 0.95, so that the first stage of a deep model still affects the prediction


class Combiner(NamedTuple):
    """A state update rule for `register_combiner`.

    Attributes:
        apply: `apply(params, update, state)` returns the next state, given the State Block's output `update`. All three
            arrays are [..., channels]: vectors or maps.
        init: `init(key, channels)` returns one stage's parameters, by default none. Weight decay applies to those
            named `kernel`.

    Examples:
        >>> import cnf_jax
        >>> combiner = cnf_jax.Combiner(lambda params, update, state: (update + state) / 2)
        >>> combiner.apply({}, 1.0, 2.0)
        1.5
    """

    apply: Callable[[Params, Array, Array], Array]
    init: Callable[[PRNGKeyArray, int], Params] = lambda key, channels: {}


def _init_gates(key: PRNGKeyArray, channels: int) -> Params:
    return init_pointwise(key, 2 * channels, 2 * channels, gain=1.0)


def _apply_gates(params: Params, update: Array, state: Array) -> Array:
    gates = jax.nn.sigmoid(apply_pointwise(params, jnp.concatenate([update, state], -1)) + _GATE_BIAS)
    input_gate, forget_gate = jnp.split(gates, 2, -1)
    return input_gate * update + forget_gate * state


def _init_mlp(key: PRNGKeyArray, channels: int) -> Params:
    hidden_key, output_key = jax.random.split(key)
    hidden_params = init_pointwise(hidden_key, 2 * channels, channels)
    return {"hidden": hidden_params, "output": init_pointwise(output_key, channels, channels, gain=0.01)}


def _apply_mlp(params: Params, update: Array, state: Array) -> Array:
    """Returns `update + state`, plus the initially small output of an MLP with one hidden layer."""
    hidden = jax.nn.relu(apply_pointwise(params["hidden"], jnp.concatenate([update, state], -1)))
    return update + state + apply_pointwise(params["output"], hidden)


COMBINERS: Registry[Combiner] = Registry("combiner", Combiner)
COMBINERS.register("sum", Combiner(lambda params, update, state: update + state))
COMBINERS.register("gated", Combiner(_apply_gates, _init_gates))
COMBINERS.register("mlp", Combiner(_apply_mlp, _init_mlp))
