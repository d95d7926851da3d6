"""The constructions of section 3.2 of the fabric paper. Each appends layers to a channel group."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from cnf_jax.fabric.geometry import Kind
from cnf_jax.tailoring._graph import Bias, ChannelGroup, add_edge, add_identity_edge

_CENTER_TAP, _NEXT_TAP = (0, 1, 0), (0, 0, 1)


def add_separable_filter(group: ChannelGroup, taps: Sequence[float], kind: Kind) -> ChannelGroup:
    """Applies the three `taps` along every axis of each channel, on one edge of the given `kind`."""
    return add_edge(group, _create_depthwise_kernel(group, [taps] * group.rank), kind=kind)


def add_max_pool(group: ChannelGroup) -> ChannelGroup:
    """Takes the maximum of each pixel and the next along each axis in turn. The last edge also subsamples."""
    axes = range(group.rank)
    for axis in axes:
        pixel = _create_depthwise_kernel(group, [_CENTER_TAP for _ in axes])
        neighbor = _create_depthwise_kernel(group, [_NEXT_TAP if index == axis else _CENTER_TAP for index in axes])
        group = _add_maximum(group, pixel, neighbor, "down" if axis == axes[-1] else "same")
    return group


def add_maxout(group: ChannelGroup, pieces: int) -> ChannelGroup:
    """Takes the maximum of every `pieces` adjacent channels by pairwise reduction. An odd count reuses one channel."""
    while pieces > 1:
        selectors = np.eye(group.channels).reshape(group.channels, -1, pieces)
        pieces = (pieces + 1) // 2
        first, last = selectors[..., :pieces], selectors[..., -pieces:]
        group = _add_maximum(group, first.reshape(group.channels, -1), last.reshape(group.channels, -1))
    return group


def add_convolution(group: ChannelGroup, kernel: np.ndarray, bias: Bias = 0.0, kind: Kind = "same") -> ChannelGroup:
    """Applies a `kernel` of any odd size: copies a smaller patch into the channels, then sums 3 patches per axis."""
    kernel_size, (input_count, output_count) = np.array(kernel.shape[:-2]), kernel.shape[-2:]
    patch_size = np.maximum(kernel_size - 2, 1)
    if patch_size.max() > 1:
        if kind == "up":  # the patches must come from the finer grid
            group, kind = add_identity_edge(group, "up"), "same"
        one_hot = np.eye(math.prod(patch_size) * input_count, dtype=np.float32).reshape(*patch_size, input_count, -1)
        group = add_convolution(group, one_hot)

    taps = (3,) * group.rank
    patch_kernel = np.zeros((*taps, *patch_size, input_count, output_count), np.float32)
    for index in np.ndindex(*kernel_size):
        # Several patches hold this pixel. Use the one in its direction, which is padding only if the pixel is too.
        offset = np.array(index) - kernel_size // 2
        direction = np.sign(offset)
        patch_kernel[*(1 + direction), *(patch_size // 2 + offset - direction)] = kernel[index]
    return add_edge(group, patch_kernel.reshape(*taps, -1, output_count), bias, kind)


def add_sparse_convolution(group: ChannelGroup, kernel: np.ndarray, bias: Bias, bound: float) -> ChannelGroup:
    """Applies a dense `kernel` with edges between adjacent channels only. Output i is channel i × the input count."""
    *kernel_size, input_count, output_count = kernel.shape
    width = input_count * output_count

    # Copy and swap channels until each output has a block of channels with all the inputs.
    for before, after in itertools.pairwise(_generate_channel_orders(input_count, output_count)):
        is_adjacent = abs(np.subtract.outer(range(len(before)), range(len(after)))) <= 1
        is_source = is_adjacent & np.equal.outer(before, after)
        group = add_edge(group, is_source & (is_source.cumsum(axis=0) == 1))

    # Convolve each copy, and subtract the minimum possible result, so that the ReLUs do not clip it.
    filters = kernel.swapaxes(-1, -2).reshape(*kernel_size, 1, width)
    minimums = bound * np.minimum(filters, 0).reshape(-1, output_count, input_count).sum(axis=0)
    block_starts = np.arange(output_count) * input_count
    final_bias = np.zeros(width)
    final_bias[block_starts] = bias + minimums.sum(axis=1)
    group = add_convolution(group, filters * np.eye(width), -minimums.ravel())

    # Sum each block from its last channel. These edges use only the center tap, so no padding enters the shifted sums.
    for offset in reversed(range(1, input_count)):
        sum_kernel = np.eye(width, dtype=bool)
        sum_kernel[block_starts + offset] = sum_kernel[block_starts + offset - 1]
        group = add_edge(group, sum_kernel)
    return add_edge(group, np.eye(width), final_bias)


def _generate_channel_orders(input_count: int, output_count: int) -> Iterator[list[int]]:
    """Yields the input that each channel holds, per layer: abc becomes aabbcc by copies, then abcabc by swaps."""
    order = [(0, channel) for channel in range(input_count)]  # (block, input) pairs; the final order is sorted
    yield [channel for _, channel in order]
    for channel, block in itertools.product(range(input_count), range(1, output_count)):
        order.insert(channel * output_count + block, (block, channel))
        yield [channel for _, channel in order]
    for parity in itertools.cycle((1, 0)):  # an odd-even transposition sort
        if order == sorted(order):
            return
        for left in range(parity, len(order) - 1, 2):
            order[left : left + 2] = sorted(order[left : left + 2])
        yield [channel for _, channel in order]


def _add_maximum(group: ChannelGroup, a: np.ndarray, b: np.ndarray, kind: Kind = "same") -> ChannelGroup:
    """Takes the maximum of the outputs of kernels `a` and `b`: the sum of the ReLUs of (a+b)/2, (a-b)/2 and (b-a)/2."""
    terms = add_edge(group, np.concatenate([a + b, a - b, b - a], axis=-1) / 2)
    return add_edge(terms, np.tile(np.eye(a.shape[-1]), (3, 1)), kind=kind)


def _create_depthwise_kernel(group: ChannelGroup, filters: Sequence[Sequence[float]]) -> np.ndarray:
    """Returns the kernel that applies `filters[i]` along axis i of each channel separately."""
    return functools.reduce(np.multiply.outer, [*map(np.array, filters), np.eye(group.channels)])
