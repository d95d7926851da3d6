"""A fabric whose first layer also reads the feature maps of a pretrained encoder."""

from collections.abc import Sequence

import flax.linen as nn

from cnf_jax.errors import UserError, require_choice
from cnf_jax.fabric import forward, lowerings, rules
from cnf_jax.fabric.layer import FeatureMaps
from cnf_jax.fabric.spec import FabricSpec
from cnf_jax.models.encoder import DEFAULT_ENCODER, LEVEL_COUNT, Encoder, require_image_rank
from cnf_jax.models.encoder_architectures import ARCHITECTURES
from cnf_jax.models.fabric import Fabric, Signal
from cnf_jax.models.layers import ConvNorm, LayerOptions
from cnf_jax.runtime import hardware

ENCODER_MODULE = "encoder"  # the name of the encoder in the variables
_STRIDES = tuple(2**level for level in range(LEVEL_COUNT + 1))


class EncoderFabric(Fabric):
    """A fabric as the decoder or neck of an `Encoder`, for 2-D inputs. It also takes the options of `Fabric`.

    Each node of the first layer adds a lateral input: the encoder's feature map at its resolution, after a 1×1
    convolution and a norm. By default the coarsest scale is the encoder's, at 1/32 of the input. The variables are
    those of `Fabric`, and `encoder` and `lateral_N` in addition. Levels of the encoder that no node reads are omitted.

    Attributes:
        encoder: timm's name of the encoder's architecture.
        stride: The ratio of the input's resolution to that of the finest scale. It is a power of two.

    Examples:
        >>> import cnf_jax
        >>> model = cnf_jax.create_model("encoder_fabric", encoder="resnet18", task="segmentation", layers=3)
        >>> model.create_fabric_spec((100, 70, 1)).topology.sizes
        ((100, 70), (50, 35), (25, 18), (13, 9), (7, 5), (4, 3))
    """

    encoder: str = DEFAULT_ENCODER
    stride: int = 1

    def __post_init__(self) -> None:
        require_choice("encoder", self.encoder, ARCHITECTURES)
        if self.stride not in _STRIDES:
            raise UserError(f"stride must be a power of two up to {_STRIDES[-1]}, not {self.stride!r}.")
        super().__post_init__()

    @nn.nowrap
    def create_fabric_spec(self, input_shape: Sequence[int], scales: int | None = None) -> FabricSpec:
        require_image_rank(len(input_shape) - 1)
        return super().create_fabric_spec(input_shape, scales or len(_STRIDES) - _STRIDES.index(self.stride))

    @nn.compact
    def compute_lateral_inputs(self, x: Signal, train: bool = False) -> FeatureMaps:
        """Returns the lateral input of each scale that has one, in the layout of `lowering`."""
        fabric_spec, first_level = self.create_fabric_spec(x.shape[1:]), _STRIDES.index(self.stride)
        scales = [node.scale for node in fabric_spec.topology.layer_groups[0].nodes]
        if not (levels := {scale: first_level + scale for scale in scales if 0 < first_level + scale <= LEVEL_COUNT}):
            return {}
        encoder = Encoder(
            encoder=self.encoder,
            levels=max(levels.values()),
            dtype=self.dtype,
            lowering=self.lowering,
            name=ENCODER_MODULE,
        )
        features = lowerings.convert_to_backend_layout(encoder.features(x, train), self.lowering)
        options, lateral_inputs = LayerOptions(train and not self.is_initializing(), self.norm, self.lowering), {}
        with hardware.configure_tracing(self.dtype):
            for scale, level in levels.items():
                channels = fabric_spec.topology.widths[scale] * fabric_spec.node.pieces
                project = ConvNorm(channels, options, 1, 1, rules.identity, name=f"lateral_{scale}")
                lateral_inputs[scale] = project(features[level - 1])
        return lateral_inputs

    @nn.nowrap
    def _apply_layers(self, x: Signal, train: bool, lateral_inputs: FeatureMaps | None = None) -> forward.FabricOutputs:
        return super()._apply_layers(x, train, self.compute_lateral_inputs(x, train))
