"""ResNet-18 (He et al., 2015)."""

import flax.linen as nn

from cnf_jax.errors import require_choice
from cnf_jax.fabric import rules
from cnf_jax.models.backbone import Backbone, BackboneWithStates
from cnf_jax.models.layers import ConvNorm, FeatureMap, LayerOptions, apply_max_pool

STAGE_CHANNELS = (64, 128, 256, 512)  # at width=1


class ResidualBlock(nn.Module):
    channels: int
    stride: int
    options: LayerOptions

    @nn.compact
    def __call__(self, x: FeatureMap) -> FeatureMap:
        y = ConvNorm(self.channels, self.options, stride=self.stride, name="conv_0")(x)
        if self.stride > 1:
            x = ConvNorm(self.channels, self.options, 1, self.stride, rules.identity, name="shortcut")(x)
        return ConvNorm(self.channels, self.options, name="conv_1")(y, skip=x)


class ResNet18(Backbone):
    """Four stages of two residual blocks each. It also takes the options of `Backbone`.

    Attributes:
        stem: "cifar" for one 3×3 convolution, or "imagenet" for a 7×7 convolution and a max-pool, each of stride 2.
    """

    stem: str = "cifar"

    def __post_init__(self) -> None:
        require_choice("stem", self.stem, ("cifar", "imagenet"))
        super().__post_init__()

    def _apply_stages(self, x: FeatureMap, options: LayerOptions) -> tuple[FeatureMap, ...]:
        kernel_size, stride = (7, 2) if self.stem == "imagenet" else (3, 1)
        x = ConvNorm(self._scale_channels(STAGE_CHANNELS[0]), options, kernel_size, stride, name="stem")(x)
        x = apply_max_pool(x, options, overlap=True) if self.stem == "imagenet" else x
        features = []
        for stage, channels in enumerate(map(self._scale_channels, STAGE_CHANNELS), 1):
            for index, stride in enumerate((1 if stage == 1 else 2, 1)):
                x = ResidualBlock(channels, stride, options, name=f"stage_{stage}_block_{index}")(x)
            x = self._apply_dropout(x, options)
            features.append(x)
        return tuple(features)


class ResNet18States(BackboneWithStates, ResNet18):
    """ResNet-18 with a State Block after each stage."""
