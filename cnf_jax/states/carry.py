"""The recurrence C_n = g(block_n(features), C_n-1), as pure functions for a Python loop or a `lax.scan`."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from cnf_jax.errors import UserError, require_choice, require_count
from cnf_jax.fabric import lowerings
from cnf_jax.fabric.rules import Params
from cnf_jax.states import block
from cnf_jax.states.combiners import COMBINERS, Combiner

INITIAL_STATES = ("zeros", "learned")
MAX_CHANNELS = 2**16


@dataclass(frozen=True)
class Carry:
    """The architecture of a layer state, without weights. It is hashable, so `jit` accepts it as a static argument.

    Attributes:
        channels: The width of the state.
        combiner: The function that merges a block's output into the state.
        initial_state: "zeros" or "learned".
        is_map: Whether the state has the size, layout and dtype of the features, or is a float32 [batch, channels].
        lowering: The lowering that defines the layout of the features. The default has the batch axis first.

    Examples:
        >>> import jax
        >>> from cnf_jax.states.carry import Carry
        >>> carry, features = Carry(channels=8), jax.numpy.ones((2, 4, 4, 3))
        >>> state = carry.start(carry.init_start(), features)
        >>> carry.step(carry.init_step(jax.random.key(0), inputs=3), features, state).shape
        (2, 8)
    """

    channels: int
    combiner: Combiner = COMBINERS["sum"]
    initial_state: str = "zeros"
    is_map: bool = False
    lowering: str = "reference"

    def __post_init__(self) -> None:
        require_count("state_channels", self.channels, 2, MAX_CHANNELS)  # the layer norm of one channel is constant
        require_choice("initial_state", self.initial_state, INITIAL_STATES)

    @property
    def batch_axis(self) -> int:
        return lowerings.get_batch_axis(self.lowering)

    def init_start(self) -> Params:
        """Initializes the parameters of `start`.

        Returns:
            `{"state": zeros}` if the initial state is learned, and otherwise an empty dictionary.

        Examples:
            >>> from cnf_jax.states.carry import Carry
            >>> Carry(8, initial_state="learned").init_start()["state"].shape
            (8,)
        """
        return {"state": jnp.zeros(self.channels, jnp.float32)} if self.initial_state == "learned" else {}

    def start(self, params: Params, features: Array) -> Array:
        """Creates the initial state.

        Args:
            params: The result of `init_start`.
            features: The first stage's features. Only their shape and dtype are read.

        Returns:
            C_0, broadcast over the batch, and for a map state over the spatial axes.

        Examples:
            >>> import numpy as np
            >>> from cnf_jax.states.carry import Carry
            >>> Carry(8, is_map=True).start({}, np.ones((2, 5, 3), np.float32)).shape
            (2, 5, 8)
        """
        shape = features.shape[:-1] if self.is_map else (features.shape[self.batch_axis],)
        vector = params["state"] if self.initial_state == "learned" else jnp.zeros(self.channels)
        return jnp.broadcast_to(vector.astype(features.dtype if self.is_map else jnp.float32), (*shape, self.channels))

    def init_step(self, key: PRNGKeyArray, inputs: int) -> Params:
        """Initializes the parameters of `step` for one stage.

        Args:
            key: The random key.
            inputs: The channel count of the stage's features.

        Returns:
            The parameters of the block, and those of the combiner if it has any.

        Examples:
            >>> import jax
            >>> from cnf_jax.states.carry import Carry
            >>> Carry(8).init_step(jax.random.key(0), inputs=3)["block"]["kernel"].shape
            (1, 3, 8)
        """
        block_key, combiner_key = jax.random.split(key)
        params = {"block": block.init_block(block_key, inputs, self.channels, self.is_map)}
        combiner_params = self.combiner.init(combiner_key, self.channels)
        return params | {"combiner": combiner_params} if combiner_params else params

    def step(self, params: Params, features: Array, state: Array) -> Array:
        """Applies one stage's State Block and the combiner.

        Args:
            params: The result of `init_step`.
            features: The stage's features, in the layout of `lowering`.
            state: The previous state.

        Returns:
            The next state, with the shape and dtype of `state`.

        Examples:
            >>> import jax
            >>> from cnf_jax.states.carry import Carry
            >>> params, features = Carry(8).init_step(jax.random.key(0), inputs=3), jax.numpy.ones((2, 4, 4, 3))
            >>> Carry(8).step(params, features, state=jax.numpy.zeros((2, 8))).shape
            (2, 8)
        """
        if self.is_map:
            update = block.apply_map_block(params["block"], features, self.lowering)
        else:
            update = block.apply_vector_block(params["block"], features, self.batch_axis)
        combined = self.combiner.apply(params.get("combiner", {}), update, state)
        if combined.shape != state.shape:
            raise UserError(f"The combiner returned shape {combined.shape}; expected the state's shape, {state.shape}.")
        return combined.astype(state.dtype)
