"""Selects the XLA operations and the memory layout that implement convolutions on each platform."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from cnf_jax.fabric.geometry import Convolution, EdgeGeometry, Size
from cnf_jax.fabric.lowerings import band_tiles, gpu, reference
from cnf_jax.fabric.lowerings.cpu import dense, depthwise, narrow_band, pooling
from cnf_jax.fabric.lowerings.triton.launch import is_interpreted

LOWERING_NAMES = ("auto", "reference", "cpu", "accelerator", "triton")

_MAX_GPU_LAYER_COPIES = 8  # a CUDA graph overlaps only unrolled layers, and compile time grows with their number

Tree = TypeVar("Tree")


class Lowering(NamedTuple):
    convolve: Convolution
    batch_axis: int = 0  # the channel axis is always last
    max_layer_copies: int = 1  # bounds the unrolling of the scan over layers
    convolve_depthwise: Callable[[Array, Array, int], Array] = reference.convolve_depthwise  # (x, kernel, stride)
    pool: Callable[[Array, Size], Array] = reference.pool  # (x, fine_size)
    unpool: Callable[[Array, Size], Array] = reference.unpool


def _convolve_on_cpu(x: Array, kernel: Array, geometry: EdgeGeometry) -> Array:
    if narrow_band.supports_edge(geometry):
        return narrow_band.convolve(x, kernel, geometry)
    return band_tiles.convolve(x, kernel, geometry, dense.convolve, is_grouped=False)


_REFERENCE = Lowering(lambda x, kernel, geometry: reference.convolve(x, geometry.band.expand(kernel), geometry))
_CPU = Lowering(
    _convolve_on_cpu, batch_axis=-2, convolve_depthwise=depthwise.convolve, pool=pooling.pool, unpool=pooling.unpool
)
_GPU = Lowering(gpu.convolve, max_layer_copies=_MAX_GPU_LAYER_COPIES)
_TPU = Lowering(functools.partial(band_tiles.convolve, convolve_dense=reference.convolve, is_grouped=True))


def get_lowering(name: str) -> Lowering:
    """Returns the XLA operations of lowering `name` on the default platform. "triton" uses them for unfused layers."""
    platform = jax.default_backend()
    if name == "reference":
        return _REFERENCE
    if name == "cpu" or (platform == "cpu" and (name == "auto" or (name == "triton" and not is_interpreted()))):
        return _CPU
    return _TPU if platform == "tpu" else _GPU


def get_batch_axis(lowering: str) -> int:
    return get_lowering(lowering).batch_axis


def convert_to_backend_layout(maps: Tree, lowering: str) -> Tree:
    """Transposes each array of the pytree `maps` from [batch, *size, channels] to the layout of `lowering`."""
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, get_batch_axis(lowering)), maps)


def convert_to_batch_first(maps: Tree, lowering: str) -> Tree:
    """Transposes each array of the pytree `maps` from the layout of `lowering` to [batch, *size, channels]."""
    return jax.tree.map(lambda x: jnp.moveaxis(x, get_batch_axis(lowering), 0), maps)


def convolve(x: Array, kernel: Array, geometry: EdgeGeometry, lowering: str) -> Array:
    """Convolves `x`, in the layout of `lowering`, with a `kernel` of `geometry.kernel_shape`, in the dtype of `x`."""
    implementation = get_lowering(lowering)
    if not geometry.is_pooled:
        return implementation.convolve(x, kernel.astype(x.dtype), geometry)
    expand_band = geometry.band.expand_by_mask if implementation is _GPU else geometry.band.expand
    matrix, fine_size = expand_band(kernel.reshape(kernel.shape[-2:])), geometry.fine_size
    if geometry.kind == "down":
        return apply_pointwise_convolution(implementation.pool(x, fine_size), matrix / 2 ** len(fine_size), lowering)
    return implementation.unpool(apply_pointwise_convolution(x, matrix, lowering), fine_size)


def convolve_batch_first(x: Array, kernel: Array, geometry: EdgeGeometry, lowering: str) -> Array:
    """Applies `convolve` to an `x` of shape [batch, *size, channels], as a custom edge requires."""
    y = convolve(convert_to_backend_layout(x, lowering), kernel, geometry, lowering)
    return convert_to_batch_first(y, lowering)


def apply_pointwise_convolution(x: Array, kernel: Array, lowering: str) -> Array:
    """Multiplies `x` of shape [..., inputs] by `kernel` of shape [inputs, outputs], in the dtype of `x`."""
    rows, implementation = x.reshape(-1, x.shape[-1]), get_lowering(lowering)
    if implementation is _GPU:
        y = gpu.convolve_pointwise(x, kernel)
    else:
        y = (dense.convolve_pointwise if implementation is _CPU else jnp.matmul)(rows, kernel.astype(x.dtype))
    return y.reshape(*x.shape[:-1], y.shape[-1])
