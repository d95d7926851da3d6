"""Weights that make a `Fabric` compute a known operation, as in section 3.2 of the fabric paper.

Each result equals the ReLU of the operation with zero padding, in evaluation mode and on non-negative inputs.
Kernels have the layout of `flax.linen.Conv`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cnf_jax.errors import UserError, require_choice, require_count
from cnf_jax.fabric.geometry import Kind
from cnf_jax.fabric.topology import STEM
from cnf_jax.models.fabric import MAX_CHANNELS, MAX_LAYERS
from cnf_jax.tailoring import _constructions, _graph
from cnf_jax.tailoring._graph import ChannelGroup, Embedding, create_embedding

RESAMPLERS: dict[str, Callable[[ChannelGroup], ChannelGroup]] = {
    "average_pool": functools.partial(_constructions.add_separable_filter, taps=(0, 0.5, 0.5), kind="down"),
    "max_pool": _constructions.add_max_pool,
    "bilinear_upsample": functools.partial(_constructions.add_separable_filter, taps=(0.5, 1, 0.5), kind="up"),
    "nearest_upsample": functools.partial(_constructions.add_separable_filter, taps=(1, 1, 0), kind="up"),
}
_MAX_SPARSE_WIDTH = MAX_LAYERS // 2 - 1  # each copy of a channel needs up to two layers


class Conv(NamedTuple):
    """A step of `chain` or `unet`: a convolution and its ReLU.

    Attributes:
        kernel: An array of shape [*sides, inputs, outputs], with odd sides.
        bias: One number, or one per output.
        kind: "same", "down" for stride 2, or "up", which first inserts zeros between the pixels.

    Examples:
        >>> from cnf_jax.tailoring import embedding
        >>> embedding.chain([embedding.Conv([[[2]]], kind="down")])([[[1], [2], [3]]]).ravel().tolist()
        [2.0, 6.0]
    """

    kernel: ArrayLike
    bias: ArrayLike = 0.0
    kind: Kind = "same"


def average_pool(channels: int, rank: int = 2) -> Embedding:
    """Embeds the mean of each 2×2 block. On an axis of odd length, the last mean includes the zero padding.

    Args:
        channels: The number of input channels.
        rank: The number of spatial axes: 1, 2 or 3.

    Returns:
        The fabric and its weights.

    Examples:
        >>> from cnf_jax.tailoring import embedding
        >>> embedding.average_pool(channels=1, rank=1)([[[1], [3], [4]]]).ravel().tolist()
        [2.0, 2.0]
    """
    return _embed_resampler("average_pool", channels, rank)


def max_pool(channels: int, rank: int = 2) -> Embedding:
    """Embeds the maximum of each 2×2 block.

    Args:
        channels: The number of input channels.
        rank: The number of spatial axes: 1, 2 or 3.

    Returns:
        The fabric and its weights.

    Examples:
        >>> from cnf_jax.tailoring import embedding
        >>> embedding.max_pool(channels=1, rank=1)([[[1], [3], [4]]]).ravel().tolist()
        [3.0, 4.0]
    """
    return _embed_resampler("max_pool", channels, rank)


def bilinear_upsample(channels: int, rank: int = 2) -> Embedding:
    """Embeds linear upsampling: pixel i moves to 2i, and the last pixel is interpolated with the zero padding.

    Args:
        channels: The number of input channels.
        rank: The number of spatial axes: 1, 2 or 3.

    Returns:
        The fabric and its weights.

    Examples:
        >>> from cnf_jax.tailoring import embedding
        >>> embedding.bilinear_upsample(channels=1, rank=1)([[[2], [4]]]).ravel().tolist()
        [2.0, 3.0, 4.0, 2.0]
    """
    return _embed_resampler("bilinear_upsample", channels, rank, input_spacing=2)


def nearest_upsample(channels: int, rank: int = 2) -> Embedding:
    """Embeds nearest-neighbor upsampling, which turns each pixel into a 2×2 block.

    Args:
        channels: The number of input channels.
        rank: The number of spatial axes: 1, 2 or 3.

    Returns:
        The fabric and its weights.

    Examples:
        >>> from cnf_jax.tailoring import embedding
        >>> embedding.nearest_upsample(channels=1, rank=1)([[[2], [4]]]).ravel().tolist()
        [2.0, 2.0, 4.0, 4.0]
    """
    return _embed_resampler("nearest_upsample", channels, rank, input_spacing=2)


def convolution(kernel: ArrayLike, bias: ArrayLike = 0.0) -> Embedding:
    """Embeds a convolution of any odd size, using only the fabric's 3-tap kernels.

    Args:
        kernel: An array of shape [*sides, inputs, outputs], with odd sides.
        bias: One number, or one per output.

    Returns:
        The fabric and its weights.

    Examples:
        >>> from cnf_jax.tailoring import embedding
        >>> embedding.convolution([[[1]]] * 5)([[[1], [3], [4]]]).ravel().tolist()
        [8.0, 8.0, 8.0]
    """
    return chain([Conv(kernel, bias)])


def maxout(kernel: ArrayLike, bias: ArrayLike = 0.0, pieces: int = 2) -> Embedding:
    """Embeds a maxout layer, using only ReLU nodes.

    The ReLU of a maximum is the maximum of the ReLUs, so negative pieces need no shift and the input needs no bound.

    Args:
        kernel: An array of shape [*sides, inputs, outputs], with odd sides.
        bias: One number, or one per output.
        pieces: The number of adjacent outputs in each maximum. It must divide the output count.

    Returns:
        The fabric and its weights.

    Examples:
        >>> from cnf_jax.tailoring import embedding
        >>> embedding.maxout([[[1, -1]]], bias=[0, 5])([[[1], [3], [4]]]).ravel().tolist()
        [4.0, 3.0, 4.0]
    """
    kernel, bias = _parse_weights(kernel, bias)
    require_count("pieces", pieces, 1, kernel.shape[-1])
    if kernel.shape[-1] % pieces:
        raise UserError(f"The kernel's {kernel.shape[-1]} outputs do not split into groups of {pieces} pieces.")
    convolved = _constructions.add_convolution(_create_input(kernel), kernel, bias)
    return create_embedding(_constructions.add_maxout(convolved, pieces))


def dense_on_sparse(kernel: ArrayLike, bias: ArrayLike = 0.0, bound: float = 1.0) -> Embedding:
    """Embeds a densely connected convolution in a sparse fabric.

    Args:
        kernel: An array of shape [*sides, inputs, outputs], with sides of 1 or 3 and inputs × outputs at most 511.
        bias: One number, or one per output.
        bound: The largest input value. The rounding error grows with it.

    Returns:
        The fabric and its weights.

    Examples:
        >>> from cnf_jax.tailoring import embedding
        >>> embedding.dense_on_sparse([[[2], [-1]]], bound=4)([[[4, 3]]]).ravel().tolist()
        [5.0]
    """
    kernel, bias = _parse_weights(kernel, bias)
    *sides, input_count, output_count = kernel.shape
    if max(sides) > 3:
        raise UserError(f"On a sparse fabric, the sides of kernel must be 1 or 3, not {tuple(sides)}.")
    if not 0 < bound < math.inf:
        raise UserError(f"bound must be positive and finite, not {bound!r}.")
    require_count("On a sparse fabric, the kernel's inputs × outputs", input_count * output_count, 1, _MAX_SPARSE_WIDTH)
    output = _constructions.add_sparse_convolution(_create_input(kernel), kernel, bias, bound)
    embedding = create_embedding(output, "sparse")
    return dataclasses.replace(embedding, output_channels=slice(0, None, input_count), bound=bound)


def chain(steps: Sequence[Conv | str]) -> Embedding:
    """Embeds a sequential CNN as one path through a fabric.

    Args:
        steps: At least one `Conv`, and any of "average_pool", "max_pool", "bilinear_upsample" and "nearest_upsample".

    Returns:
        The fabric and its weights.

    Examples:
        >>> from cnf_jax.tailoring import embedding
        >>> embedding.chain([embedding.Conv([[[2]]]), "max_pool"])([[[1], [3], [4]]]).ravel().tolist()
        [6.0, 8.0]
    """
    return _embed_steps(steps, has_skips=False)


def unet(steps: Sequence[Conv | str]) -> Embedding:
    """Embeds a U-Net: a `chain` that puts the last maps of each scale before the channels that are upsampled to it.

    Args:
        steps: At least one `Conv`, and any of "average_pool", "max_pool", "bilinear_upsample" and "nearest_upsample".

    Returns:
        The fabric and its weights.

    Examples:
        >>> from cnf_jax.tailoring import embedding
        >>> embedding.unet([embedding.Conv([[[1]]]), "max_pool", "nearest_upsample"])([[[2], [4]]]).tolist()
        [[[2.0, 4.0], [4.0, 4.0]]]
    """
    return _embed_steps(steps, has_skips=True)


def _embed_resampler(name: str, channels: int, rank: int, input_spacing: int = 1) -> Embedding:
    require_count("channels", channels, 1, MAX_CHANNELS)
    require_count("rank", rank, 1, 3)
    group = ChannelGroup(STEM, rank, channels)
    if input_spacing == 2:  # the stem is at the finest scale, so an upsampler's input enters on the even pixels
        group = _graph.add_identity_edge(group, "down")
    return dataclasses.replace(create_embedding(RESAMPLERS[name](group)), input_spacing=input_spacing)


def _embed_steps(steps: Sequence[Conv | str], has_skips: bool) -> Embedding:
    first_conv = next((step for step in steps if isinstance(step, Conv)), None)
    if first_conv is None:
        raise UserError("steps must include at least one Conv, whose kernel determines the rank and the channels.")
    group = _create_input(_parse_weights(first_conv.kernel, first_conv.bias)[0])
    last_group_by_scale: dict[int, ChannelGroup] = {}
    for step in steps:
        previous, group = group, _add_step(group, step)
        last_group_by_scale[previous.node.scale] = previous
        if has_skips and group.node.scale < previous.node.scale:
            group = _graph.concatenate_groups(last_group_by_scale[group.node.scale], group)
    return create_embedding(group)


def _add_step(group: ChannelGroup, step: Conv | str) -> ChannelGroup:
    if isinstance(step, str):
        require_choice("step", step, RESAMPLERS)
        return RESAMPLERS[step](group)
    if not isinstance(step, Conv):
        raise UserError(f"A step must be a Conv or a name such as 'max_pool', not a {type(step).__name__}.")
    require_choice("kind", step.kind, _graph.SCALE_OFFSETS)
    kernel, bias = _parse_weights(step.kernel, step.bias)
    if (kernel.ndim - 2, kernel.shape[-2]) != (group.rank, group.channels):
        raise UserError(f"A kernel of shape {kernel.shape} cannot read {group.channels} channels of rank {group.rank}.")
    return _constructions.add_convolution(group, kernel, bias, step.kind)


def _create_input(kernel: np.ndarray) -> ChannelGroup:
    return ChannelGroup(STEM, rank=kernel.ndim - 2, channels=kernel.shape[-2])


def _parse_weights(kernel: ArrayLike, bias: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Validates `kernel` and `bias`, and returns them as float32 arrays."""
    kernel, bias = np.asarray(kernel, np.float32), np.asarray(bias, np.float32)
    if not 3 <= kernel.ndim <= 5 or kernel.size == 0 or any(side % 2 == 0 for side in kernel.shape[:-2]):
        raise UserError(f"kernel must have 1 to 3 odd sides, then inputs and outputs, not shape {kernel.shape}.")
    if bias.shape not in ((), kernel.shape[-1:]):
        raise UserError(f"bias must be one number, or one per output ({kernel.shape[-1]}), not shape {bias.shape}.")
    if not (np.isfinite(kernel).all() and np.isfinite(bias).all()):
        raise UserError("kernel and bias must be finite, but contain NaN or infinity.")
    return kernel, bias
