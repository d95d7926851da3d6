"""The blocks of the pretrained encoders. Feature maps are in the layout of `lowerings.convert_to_backend_layout`."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from cnf_jax.fabric import rules
from cnf_jax.fabric.rules import Activation
from cnf_jax.models.encoder_architectures import BlockRow, round_channels
from cnf_jax.models.heads import DenseHead
from cnf_jax.models.layers import ConvNorm, FeatureMap, LayerOptions

_BOTTLENECK_EXPANSION = 4
_SQUEEZE_RATIO = 0.25


class BottleneckBlock(nn.Module):
    channels: int  # a quarter of the output channels
    stride: int
    options: LayerOptions
    inner_width: int = 1

    @nn.compact
    def __call__(self, x: FeatureMap) -> FeatureMap:
        inner_channels, output_channels = self.inner_width * self.channels, _BOTTLENECK_EXPANSION * self.channels
        y = ConvNorm(inner_channels, self.options, kernel_size=1, name="conv_0")(x)
        y = ConvNorm(inner_channels, self.options, stride=self.stride, name="conv_1")(y)
        if self.stride > 1 or x.shape[-1] != output_channels:
            x = ConvNorm(output_channels, self.options, 1, self.stride, rules.identity, name="shortcut")(x)
        return ConvNorm(output_channels, self.options, kernel_size=1, name="conv_2")(y, skip=x)


class SqueezeExcitation(nn.Module):
    """Multiplies each channel by a gate that is computed from the spatial means (Hu et al., 2018)."""

    hidden_channels: int
    options: LayerOptions
    activation: Activation
    has_hard_gate: bool

    @nn.compact
    def __call__(self, x: FeatureMap) -> FeatureMap:
        hidden = DenseHead(self.hidden_channels, name="reduce")(self.options.average_pixels(x))
        logits = DenseHead(x.shape[-1], name="expand")(self.activation({}, hidden))
        gates = rules.compute_hard_sigmoid(logits) if self.has_hard_gate else jax.nn.sigmoid(logits)
        return x * jnp.expand_dims(gates, self.options.list_spatial_axes(x)).astype(x.dtype)


class InvertedResidualBlock(nn.Module):
    """A 1×1 expansion, a depthwise convolution, an optional gate and a linear 1×1 projection."""

    row: BlockRow
    options: LayerOptions
    is_mobilenet: bool  # MobileNetV3 and EfficientNet differ in their gates

    @nn.compact
    def __call__(self, x: FeatureMap) -> FeatureMap:
        row, options, activation, y = self.row, self.options, self.row.activation or rules.relu, x
        if row.expansion != 1:
            y = ConvNorm(round_channels(row.expansion * x.shape[-1]), options, 1, 1, activation, name="expand")(y)
        channels = y.shape[-1]
        y = ConvNorm(channels, options, row.kernel_size, row.stride, activation, is_depthwise=True, name="depthwise")(y)
        if row.has_squeeze and self.is_mobilenet:
            y = SqueezeExcitation(round_channels(_SQUEEZE_RATIO * channels), options, rules.relu, True, name="gate")(y)
        elif row.has_squeeze:
            y = SqueezeExcitation(round(_SQUEEZE_RATIO * x.shape[-1]), options, activation, False, name="gate")(y)
        skip = x if row.stride == 1 and row.channels == x.shape[-1] else None
        return ConvNorm(row.channels, options, 1, 1, rules.identity, name="project")(y, skip)
