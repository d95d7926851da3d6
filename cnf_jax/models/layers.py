"""The layers of the backbones. Feature maps are in the layout of `lowerings.convert_to_backend_layout`."""

import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from cnf_jax.errors import UserError
from cnf_jax.fabric import lowerings, norms, rules
from cnf_jax.fabric.activation import ActivationSpec, apply_dropout, apply_norm_activation
from cnf_jax.fabric.bands import Band
from cnf_jax.fabric.geometry import EdgeGeometry, halve_size
from cnf_jax.fabric.lowerings import reference

FeatureMap = Float[Array, "... channels"]


class LayerOptions(NamedTuple):
    """The options that all layers share during one forward pass."""

    train: bool
    norm: str = "batch"
    lowering: str = "auto"
    frozen: bool = False

    def list_spatial_axes(self, x: FeatureMap) -> list[int]:
        return [axis for axis in range(x.ndim - 1) if axis != lowerings.get_batch_axis(self.lowering) % x.ndim]

    def average_pixels(self, x: FeatureMap) -> Float[Array, "batch channels"]:
        return x.astype(jnp.float32).mean(self.list_spatial_axes(x))


class ConvNorm(nn.Module):
    """A convolution, a norm, an optional skip connection and an activation.

    `kernel_size` is 1 or 3, or 7 with stride 2. A depthwise convolution is 2-D, and may have any odd `kernel_size`.
    """

    channels: int
    options: LayerOptions
    kernel_size: int = 3
    stride: int = 1
    activation: rules.Activation = rules.relu
    is_depthwise: bool = False

    @nn.compact
    def __call__(self, x: FeatureMap, skip: FeatureMap | None = None) -> FeatureMap:
        options = self.options
        size = tuple(x.shape[axis] for axis in options.list_spatial_axes(x))
        fan_in = 1 if self.is_depthwise else x.shape[-1]
        geometry = EdgeGeometry("same" if self.stride == 1 else "down", size, Band(fan_in, self.channels))
        shape = (*[self.kernel_size] * len(size), fan_in, self.channels)
        kernel = self.variable("params", "kernel", lambda: self._init_kernel(shape, geometry)).value
        if kernel.shape != shape:
            raise UserError(
                f"The kernel of {'/'.join(self.path)} has shape {kernel.shape}; this input needs {shape}. "
                "Pass this model's variables, and inputs with the rank and the channels that `init` received."
            )
        norm_params = self.variable("params", "norm", norms.init_params, options.norm, self.channels).value
        if options.frozen:
            kernel, norm_params = lax.stop_gradient((kernel, norm_params))
        stats = None
        if options.norm == "batch":
            stats = self.variable("batch_stats", "norm", norms.init_batch_stats, self.channels)

        if self.is_depthwise:
            y = lowerings.get_lowering(options.lowering).convolve_depthwise(x, kernel, self.stride)
        else:
            y = _apply_convolution(x, kernel.astype(x.dtype), geometry, options)
        spec = ActivationSpec(options.lowering, options.norm, options.train, self.activation)
        y, updated_stats = apply_norm_activation(spec, {}, norm_params, stats.value if stats else {}, y, skip)
        if stats and options.train and self.is_mutable_collection("batch_stats"):
            stats.value = updated_stats
        return y

    def _init_kernel(self, shape: tuple[int, ...], geometry: EdgeGeometry) -> Array:
        """Returns a He-initialized kernel. As in a fabric, taps that read only padding start at zero."""
        is_valid_tap = np.broadcast_to(geometry.valid_mask if self.kernel_size == 3 else True, (*shape[:-1], 1))
        noise = jax.random.normal(self.make_rng("params"), (math.prod(shape),), jnp.float32).reshape(shape)
        return noise * (is_valid_tap * np.float32(math.sqrt(2 / is_valid_tap.sum())))


def apply_max_pool(x: FeatureMap, options: LayerOptions, overlap: bool = False) -> FeatureMap:
    """Max-pools each axis to ceil(n/2). Output i reads inputs 2i and 2i+1, and also 2i-1 with `overlap`.

    In a tie, the first maximum receives the gradient. This uses `where`, because the gradient of `reduce_window` is
    very slow on a CPU.
    """
    for axis in reversed(options.list_spatial_axes(x)):
        x = _pad_axis(x, axis, 0, x.shape[axis] % 2, -np.inf)
        even, odd = jnp.unstack(x.reshape(*x.shape[:axis], -1, 2, *x.shape[axis + 1 :]), axis=axis + 1)
        x = jnp.where(odd > even, odd, even)
        if overlap:
            previous = _pad_axis(odd, axis, 1, -1, -np.inf)
            x = jnp.where(previous >= x, previous, x)
    return x


def apply_spatial_dropout(x: FeatureMap, options: LayerOptions, rate: float, key: PRNGKeyArray) -> FeatureMap:
    """Drops each whole channel of each example with probability `rate`."""
    mask_shape = [1 if axis in options.list_spatial_axes(x) else length for axis, length in enumerate(x.shape)]
    return apply_dropout(x, rate, key, mask_shape)


def _pad_axis(x: Array, axis: int, before: int, after: int, value: float = 0) -> Array:
    padding = [(before, after, 0) if index == axis else (0, 0, 0) for index in range(x.ndim)]
    return lax.pad(x, np.array(value, x.dtype), padding) if before or after else x


def _apply_convolution(x: FeatureMap, kernel: Array, geometry: EdgeGeometry, options: LayerOptions) -> FeatureMap:
    lowering = options.lowering
    if len(kernel) == 3:
        return lowerings.convolve(x, kernel, geometry, lowering)
    if len(kernel) == 1:
        strides = [geometry.stride if axis in options.list_spatial_axes(x) else 1 for axis in range(x.ndim)]
        subsampled = lax.slice(x, (0,) * x.ndim, x.shape, strides)
        return lowerings.apply_pointwise_convolution(subsampled, kernel.reshape(kernel.shape[-2:]), lowering)
    if lowering == "reference":
        return reference.convolve_channels_last(x, kernel, [(3, 3)] * (x.ndim - 2), stride=2)
    y = _apply_7_tap_convolution(lowerings.convert_to_batch_first(x, lowering), kernel, lowering)
    return lowerings.convert_to_backend_layout(y, lowering)


def _apply_7_tap_convolution(x: Float[Array, "batch *size inputs"], kernel: Array, lowering: str) -> Array:
    """Computes a 7-tap convolution of stride 2 as a 3-tap one of stride 1, which has fast gradients.

    Blocks of 4 input pixels and of 2 output pixels become channels. On each axis, output 2j+p reads inputs 4j+2p-3 to
    4j+2p+3, which all lie in blocks j-1, j and j+1.
    """
    batch_size, *size, input_channels = x.shape
    rank, output_channels, output_size = len(size), kernel.shape[-1], halve_size(tuple(size))
    block_counts = halve_size(output_size)
    x = jnp.pad(x, [(0, 0), *[(0, -length % 4) for length in size], (0, 0)])
    x = x.reshape(batch_size, *(length for count in block_counts for length in (count, 4)), input_channels)
    x = x.transpose(0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), -1).reshape(batch_size, *block_counts, -1)

    for axis in range(rank):  # adds an axis for the phase p, just before the output channels
        kernel = jnp.stack([_pad_axis(kernel, axis, 1 + 2 * phase, 4 - 2 * phase) for phase in range(2)], -2)
    kernel = kernel.reshape(*(3, 4) * rank, input_channels, -1)
    kernel = kernel.transpose(*range(0, 2 * rank, 2), *range(1, 2 * rank, 2), -2, -1)
    kernel = kernel.reshape(*[3] * rank, x.shape[-1], -1)

    geometry = EdgeGeometry("same", block_counts, Band(*kernel.shape[-2:]))
    y = lowerings.convolve_batch_first(x, kernel, geometry, lowering)
    y = y.reshape(batch_size, *block_counts, *[2] * rank, output_channels)
    y = y.transpose(0, *(axis + shift for axis in range(1, rank + 1) for shift in (0, rank)), -1)
    return y.reshape(batch_size, *(2 * count for count in block_counts), output_channels)[:, *map(slice, output_size)]
