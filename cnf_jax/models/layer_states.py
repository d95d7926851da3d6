"""Layer States as Linen modules: the chain of State Blocks, and a wrapper that adds it to any model."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Float

from cnf_jax.errors import UserError, create_unknown_name_error, require_count
from cnf_jax.fabric import lowerings
from cnf_jax.models.heads import HeadSpec, apply_head
from cnf_jax.models.layers import LayerOptions
from cnf_jax.models.validation import MAX_CLASSES, require_boolean
from cnf_jax.states.carry import Carry
from cnf_jax.states.combiners import COMBINERS

# The names that backbones use for their training flag, and the value of each during training.
_TRAIN_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


class LayerStates(nn.Module):
    """Computes the states C_1 ... C_N from the features of N stages, which may differ in shape."""

    carry: Carry

    @nn.compact
    def __call__(self, features: Sequence[Array]) -> tuple[Float[Array, "batch channels"], ...]:
        is_learned = self.carry.initial_state == "learned"
        start_params = self.variable("params", "start", self.carry.init_start).value if is_learned else {}
        states = [self.carry.start(start_params, features[0])]
        for stage, x in enumerate(features, 1):
            params = self.param(f"stage_{stage}", self.carry.init_step, x.shape[-1])
            with jax.named_scope(f"stage_{stage}"):
                states.append(self.carry.step(params, x, states[-1]))
        return tuple(states[1:])


def create_carry(model: Any, default_channels: int = 2, **layout_options: Any) -> Carry:
    """Validates the options `state_channels`, `combiner` and `initial_state` of `model`, and returns their `Carry`."""
    channels = max(2, default_channels) if model.state_channels is None else model.state_channels
    return Carry(channels, COMBINERS[model.combiner], model.initial_state, **layout_options)


class WithStates(nn.Module):
    """Adds a State Block to the output of each tapped submodule of a model, and a new head to the last state.

    In every collection, the subtree `backbone` holds the backbone's variables exactly as its own `init` creates them.

    Attributes:
        backbone: The Linen module to wrap. It receives the input, and `train`, `training`, `is_training`,
            `deterministic` or `use_running_average` if it has such a parameter.
        taps: The names of the submodules to read, as in the backbone's variables; "a/b" is b inside a. Each must
            return one array of shape [batch, ..., channels]. Each call of a submodule produces one state.
        num_classes: The output count of the head.
        state_channels: The width of the state. By default, the width of the last tap.
        combiner: "sum", "gated", "mlp", or a registered name.
        initial_state: "zeros" or "learned".
        frozen: Whether the backbone runs in evaluation mode, without gradients or updates of its statistics.

    Examples:
        >>> import cnf_jax, flax.linen as nn, jax, numpy as np
        >>> backbone = nn.Sequential([nn.Conv(4, (3, 3)), nn.relu, nn.Conv(8, (3, 3), strides=2)])
        >>> model = cnf_jax.WithStates(backbone, taps=["layers_0", "layers_2"])
        >>> images = np.ones((5, 6, 6, 3), np.float32)
        >>> variables = jax.jit(model.init)(jax.random.key(0), images)
        >>> [state.shape for state in model.apply(variables, images, method="states")]
        [(5, 8), (5, 8)]
    """

    backbone: nn.Module
    taps: Sequence[str]
    num_classes: int = 10
    state_channels: int | None = None
    combiner: str = "sum"
    initial_state: str = "zeros"
    frozen: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "taps", (self.taps,) if isinstance(self.taps, str) else tuple(self.taps))
        if not isinstance(self.backbone, nn.Module):
            raise UserError(f"backbone must be an instance of a Linen module, not {self.backbone!r}.")
        if not self.taps:
            raise UserError("taps is empty. Name at least one submodule of backbone.")
        require_count("num_classes", self.num_classes, 1, MAX_CLASSES)
        require_boolean("frozen", self.frozen)
        create_carry(self)  # validates the state options
        super().__post_init__()

    @nn.compact
    def __call__(self, x: Any, train: bool = False) -> Float[Array, "batch classes"]:
        return apply_head(HeadSpec("label", self.num_classes), self.states(x, train)[-1])

    @nn.compact
    def states(self, x: Any, train: bool = False) -> tuple[Float[Array, "batch channels"], ...]:
        """Computes the state after each tap. Call it with `apply(..., method="states")`.

        Args:
            x: A batch of the backbone's inputs.
            train: Whether the backbone runs in training mode. A frozen backbone ignores it.

        Returns:
            One float32 array of shape [batch, state_channels] per call of a tapped submodule. The head reads the last.

        Examples:
            >>> import cnf_jax, flax.linen as nn, jax, numpy as np
            >>> backbone = nn.Sequential([nn.Dense(4), nn.relu, nn.Dense(8)])
            >>> model, x = cnf_jax.WithStates(backbone, taps=["layers_0", "layers_2"]), np.ones((5, 6, 3), np.float32)
            >>> variables = jax.jit(model.init)(jax.random.key(0), x)
            >>> [state.shape for state in model.apply(variables, x, method="states")]
            [(5, 8), (5, 8)]
        """
        features = self.features(x, train)
        return LayerStates(create_carry(self, features[-1].shape[-1]), name="states")(features)

    def features(self, x: Any, train: bool = False) -> tuple[Array, ...]:
        """Computes the outputs of the tapped submodules. Call it with `apply(..., method="features")`.

        Args:
            x: A batch of the backbone's inputs.
            train: Whether the backbone runs in training mode. A frozen backbone ignores it.

        Returns:
            One array of shape [batch, ..., channels] per call of a tapped submodule, in the order of `taps`.

        Examples:
            >>> import cnf_jax, flax.linen as nn, jax, numpy as np
            >>> backbone = nn.Sequential([nn.Dense(4), nn.relu, nn.Dense(8)])
            >>> model, x = cnf_jax.WithStates(backbone, taps=["layers_0", "layers_2"]), np.ones((5, 6, 3), np.float32)
            >>> variables = jax.jit(model.init)(jax.random.key(0), x)
            >>> [output.shape for output in model.apply(variables, x, method="features")]
            [(5, 6, 4), (5, 6, 8)]
        """
        assert self.scope is not None
        train = train and not self.frozen and not self.is_initializing()
        parameter_names = inspect.signature(self.backbone.__call__).parameters
        flags: dict[str, Any] = {name: train == on for name, on in _TRAIN_FLAGS.items() if name in parameter_names}
        if self.is_initializing():
            self.backbone(x, **flags)

        lowering_by_path: dict[str, str] = {}  # this package's layers return maps in the layout of their lowering

        def should_capture(module: nn.Module, method_name: str) -> bool:
            if isinstance(options := vars(module).get("options"), LayerOptions):
                lowering_by_path["/".join(module.path)] = options.lowering
            return method_name == "__call__"

        # Only `apply` can capture outputs from inside a lifted transform, such as `nn.remat`.
        backbone, variables = self.backbone.unbind()
        mutable = [name for name in variables if train and name != "params" and self.is_mutable_collection(name)]
        _, updated = backbone.apply(
            jax.lax.stop_gradient(variables) if self.frozen else variables,
            x,
            **flags,
            rngs={name: self.make_rng(name) for name in sorted(self.scope.rngs)},
            mutable=[*mutable, "intermediates"],
            capture_intermediates=should_capture,
        )
        for collection in mutable:
            for name, value in updated[collection].items():
                self.backbone.put_variable(collection, name, value)
        return tuple(_read_taps(updated["intermediates"], self.taps, lowering_by_path))


def _read_taps(intermediates: Any, taps: Sequence[str], lowering_by_path: dict[str, str]) -> Iterator[Array]:
    """Yields the batch-first output of each call of each submodule in `taps`."""
    calls = {"/".join(key[:-1]): value for key, value in flatten_dict(intermediates).items() if key[-1] == "__call__"}
    for tap in taps:
        if tap not in calls:
            raise create_unknown_name_error("submodule to tap", tap, [name for name in calls if name])
        for output in calls[tap]:
            if getattr(output, "ndim", 0) < 2:
                shapes = jax.tree.map(lambda leaf: getattr(leaf, "shape", leaf), output)
                raise UserError(f"Tap {tap!r} must return one array of shape [batch, ..., channels], not {shapes}.")
            yield lowerings.convert_to_batch_first(output, lowering_by_path[tap]) if tap in lowering_by_path else output
