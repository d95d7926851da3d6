"""The base classes of VGG, ResNet and the encoders: their shared options, and a head on a sequence of stages."""

import numbers
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from cnf_jax.errors import UserError, require_choice, require_count, require_fraction
from cnf_jax.fabric import lowerings
from cnf_jax.fabric.activation import apply_dropout
from cnf_jax.fabric.norms import NORMS
from cnf_jax.models.heads import HeadSpec, apply_head
from cnf_jax.models.layer_states import LayerStates, create_carry
from cnf_jax.models.layers import FeatureMap, LayerOptions, apply_spatial_dropout
from cnf_jax.models.validation import MAX_CLASSES, require_boolean, validate_input_shape
from cnf_jax.runtime import hardware

_MAX_WIDTH = 64


class Backbone(nn.Module):
    """A sequence of stages and a pooled head, for signals of rank 1, 2 or 3 and of any size.

    Attributes:
        num_classes: The output count of the head.
        width: The multiplier of every layer's channel count.
        spatial_dropout: The fraction of each stage's output channels that is dropped in training.
        dropout: The fraction of each stage's output activations that is dropped in training.
        norm: "batch", "group", or "none" for only a bias.
        frozen: Whether the stages run in evaluation mode without gradients, so that only the states and head train.
        dtype: The dtype of the feature maps. Weights, statistics, states and logits are always float32.
        lowering: The implementation of the convolutions. "auto" selects it by backend; "reference" supports
            forward-mode autodiff.
    """

    num_classes: int = 10
    width: float = 1.0
    spatial_dropout: float = 0.0
    dropout: float = 0.0
    norm: str = "batch"
    frozen: bool = False
    dtype: Any = jnp.float32
    lowering: str = "auto"

    def __post_init__(self) -> None:
        require_count("num_classes", self.num_classes, 1, MAX_CLASSES)
        if isinstance(self.width, bool) or not isinstance(self.width, numbers.Real) or not 0 < self.width <= _MAX_WIDTH:
            raise UserError(f"width must be a number above 0 and at most {_MAX_WIDTH}, not {self.width!r}.")
        require_fraction("spatial_dropout", self.spatial_dropout)
        require_fraction("dropout", self.dropout)
        require_choice("norm", self.norm, NORMS)
        require_choice("lowering", self.lowering, lowerings.LOWERING_NAMES)
        require_boolean("frozen", self.frozen)
        super().__post_init__()

    @nn.compact
    def __call__(self, x: FeatureMap, train: bool = False) -> Float[Array, "batch classes"]:
        with hardware.configure_tracing(self.dtype):
            return apply_head(HeadSpec("label", self.num_classes), self._compute_embedding(x, train))

    @nn.compact
    def features(self, x: FeatureMap, train: bool = False) -> tuple[FeatureMap, ...]:
        """Returns each stage's output, finest first. Call it with `apply(..., method="features")`."""
        validate_input_shape(x.shape[1:])
        x = lowerings.convert_to_backend_layout(jnp.asarray(x, self.dtype), self.lowering)
        with hardware.configure_tracing(self.dtype):
            stage_outputs = self._apply_stages(x, self._create_layer_options(train))
        return lowerings.convert_to_batch_first(stage_outputs, self.lowering)

    def _compute_embedding(self, x: FeatureMap, train: bool) -> Float[Array, "batch channels"]:
        """Returns the input of the head."""
        last_output = lowerings.convert_to_backend_layout(self.features(x, train)[-1], self.lowering)
        return self._pool_last_stage(last_output, LayerOptions(train, lowering=self.lowering))

    def _apply_stages(self, x: FeatureMap, options: LayerOptions) -> tuple[FeatureMap, ...]:
        raise NotImplementedError

    def _pool_last_stage(self, x: FeatureMap, options: LayerOptions) -> Float[Array, "batch channels"]:
        return options.average_pixels(x)

    @nn.nowrap
    def _create_layer_options(self, train: bool) -> LayerOptions:
        train = train and not self.frozen and not self.is_initializing()
        return LayerOptions(train, self.norm, self.lowering, self.frozen)

    @nn.nowrap
    def _scale_channels(self, channels: int) -> int:
        return max(1, round(channels * self.width))

    def _apply_dropout(self, x: FeatureMap, options: LayerOptions) -> FeatureMap:
        if options.train and self.spatial_dropout:
            x = apply_spatial_dropout(x, options, self.spatial_dropout, self.make_rng("dropout"))
        if options.train and self.dropout:
            x = apply_dropout(x, self.dropout, self.make_rng("dropout"))
        return x


class BackboneWithStates(Backbone):
    """A backbone with a State Block on each stage. The stages keep their names, and the head reads the last state.

    Attributes:
        state_channels: The width of the state. By default, the width of the last stage.
        combiner: "sum", "gated", "mlp", or a registered name.
        initial_state: "zeros" or "learned".
    """

    state_channels: int | None = None
    combiner: str = "sum"
    initial_state: str = "zeros"

    def __post_init__(self) -> None:
        create_carry(self)  # validates the state options
        super().__post_init__()

    @nn.compact
    def states(self, x: FeatureMap, train: bool = False) -> tuple[Float[Array, "batch channels"], ...]:
        """Returns the state after each stage. Call it with `apply(..., method="states")`."""
        # XLA cancels this transposition against the one in `features`.
        features = lowerings.convert_to_backend_layout(self.features(x, train), self.lowering)
        return LayerStates(create_carry(self, features[-1].shape[-1], lowering=self.lowering), name="states")(features)

    def _compute_embedding(self, x: FeatureMap, train: bool) -> Float[Array, "batch channels"]:
        return self.states(x, train)[-1]
