"""The image encoders that take timm's pretrained weights: ResNet, MobileNetV3 and EfficientNet."""

import functools
from collections.abc import Callable, Iterator

import flax.linen as nn
from jax import lax
from jaxtyping import Array, Float

from cnf_jax.errors import UserError, require_choice, require_count
from cnf_jax.fabric import lowerings
from cnf_jax.models.backbone import Backbone
from cnf_jax.models.encoder_architectures import ARCHITECTURES, MobileArchitecture, ResNetArchitecture, round_channels
from cnf_jax.models.encoder_blocks import BottleneckBlock, InvertedResidualBlock
from cnf_jax.models.heads import DenseHead
from cnf_jax.models.layers import ConvNorm, FeatureMap, LayerOptions, apply_max_pool
from cnf_jax.models.resnet import STAGE_CHANNELS, ResidualBlock
from cnf_jax.runtime import hardware

LEVEL_COUNT = 5  # the feature maps have strides of 2, 4, 8, 16 and 32
DEFAULT_ENCODER = "mobilenetv3_large_100"

Layer = Callable[[FeatureMap], FeatureMap]
Layers = Iterator[tuple[int, Layer]]  # the stride and the function of each layer


def require_image_rank(rank: int) -> None:
    if rank != 2:
        raise UserError(
            f"A pretrained encoder takes 2-D images, and these inputs are {rank}-D. "
            "Unset init_from to train a fabric, which takes 1-D, 2-D and 3-D inputs."
        )


class Encoder(Backbone):
    """One of timm's image classifiers, for 2-D inputs of any size. It also takes the options of `Backbone`.

    `features` returns the last feature map at each of the strides 2, 4, 8, 16 and 32.

    Attributes:
        encoder: timm's name of the architecture, such as "resnet50" or "efficientnet_b0".
        levels: The number of feature maps, finest first. The layers after the last of them are omitted.

    Examples:
        >>> import cnf_jax
        >>> model = cnf_jax.create_model("encoder", encoder="mobilenetv3_small_100", num_classes=1000)
        >>> cnf_jax.summarize(model, (224, 224, 3)).parameters
        2542856
    """

    encoder: str = DEFAULT_ENCODER
    levels: int = LEVEL_COUNT

    def __post_init__(self) -> None:
        require_choice("encoder", self.encoder, ARCHITECTURES)
        require_count("levels", self.levels, 1, LEVEL_COUNT)
        super().__post_init__()

    @nn.compact
    def __call__(self, x: FeatureMap, train: bool = False) -> Float[Array, "batch classes"]:
        # A new head starts at zero, so that its random weights do not disturb the pretrained ones.
        head = nn.Dense(self.num_classes, kernel_init=nn.initializers.zeros, name="label_head")
        with hardware.configure_tracing(self.dtype):
            return head(self._compute_embedding(x, train))

    def _apply_stages(self, x: FeatureMap, options: LayerOptions) -> tuple[FeatureMap, ...]:
        require_image_rank(x.ndim - 2)
        architecture = ARCHITECTURES[self.encoder]
        if isinstance(architecture, ResNetArchitecture):
            layers = self._create_resnet_layers(architecture, options)
        else:
            layers = self._create_mobile_layers(architecture._replace(width=architecture.width * self.width), options)
        features = []
        for level in _group_by_level(layers)[: self.levels]:
            for layer in level:
                x = layer(x)
            x = self._apply_dropout(lax.stop_gradient(x) if self.frozen else x, options)
            features.append(x)
        return tuple(features)

    def _compute_embedding(self, x: FeatureMap, train: bool) -> Float[Array, "batch channels"]:
        architecture, options = ARCHITECTURES[self.encoder], self._create_layer_options(train)
        x = lowerings.convert_to_backend_layout(self.features(x, train)[-1], self.lowering)
        if isinstance(architecture, ResNetArchitecture):
            return options.average_pixels(x)
        channels = round_channels(architecture.final_channels * architecture.width * self.width)
        embedding = options.average_pixels(ConvNorm(channels, options, 1, 1, architecture.activation, name="final")(x))
        if architecture.hidden_channels:
            embedding = architecture.activation({}, DenseHead(architecture.hidden_channels, name="hidden")(embedding))
        return lax.stop_gradient(embedding) if self.frozen else embedding

    @nn.nowrap
    def _create_resnet_layers(self, architecture: ResNetArchitecture, options: LayerOptions) -> Layers:
        yield 2, ConvNorm(self._scale_channels(STAGE_CHANNELS[0]), options, 7, 2, name="stem")
        yield 2, functools.partial(apply_max_pool, options=options, overlap=True)
        create_block: Callable[..., nn.Module] = ResidualBlock
        if architecture.bottleneck_width:
            create_block = functools.partial(BottleneckBlock, inner_width=architecture.bottleneck_width)
        for stage, (channels, block_count) in enumerate(zip(STAGE_CHANNELS, architecture.block_counts, strict=True), 1):
            for index in range(block_count):
                stride, name = 2 if stage > 1 and index == 0 else 1, f"stage_{stage}_block_{index}"
                yield stride, create_block(self._scale_channels(channels), stride, options, name=name)

    @nn.nowrap
    def _create_mobile_layers(self, architecture: MobileArchitecture, options: LayerOptions) -> Layers:
        stem_channels = round_channels(architecture.stem_channels * architecture.width)
        yield 2, ConvNorm(stem_channels, options, 3, 2, architecture.activation, name="stem")
        for name, row in architecture.list_blocks():
            yield row.stride, InvertedResidualBlock(row, options, architecture.is_mobilenet, name=name)


def _group_by_level(layers: Layers) -> list[list[Layer]]:
    """Splits `layers` before each one that halves the resolution."""
    levels: list[list[Layer]] = []
    for stride, layer in layers:
        if stride > 1:
            levels.append([])
        levels[-1].append(layer)
    return levels
