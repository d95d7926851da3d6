"""The output heads, which map a model's embeddings to logits."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from cnf_jax.fabric import lowerings
from cnf_jax.fabric.layer import FeatureMaps

# Flax's default initializer, a truncated normal, takes a second to compile.
DenseHead = functools.partial(nn.Dense, kernel_init=nn.initializers.lecun_uniform())


class HeadSpec(NamedTuple):
    """Describes one head of a model."""

    target: str  # the key of the head's output; its parameters are stored under "{target}_head"
    output_count: int
    is_per_pixel: bool = False  # whether the head reads a feature map, rather than one pooled vector per example


def apply_head(head: HeadSpec, embedding: Array, lowering: str = "auto") -> Array:
    """Creates `head` as a submodule of the calling compact module, and returns its float32 logits.

    `embedding` is [batch, channels], or [batch, *size, channels] for a per-pixel head. A per-pixel head computes in
    the layout of `lowering` and the dtype of `embedding`, so that only the logits are transposed and cast.
    """
    create_layer = functools.partial(DenseHead, head.output_count, name=f"{head.target}_head")
    if not head.is_per_pixel:
        return create_layer()(embedding)

    def convolve_pointwise(x: Array, kernel: Array, *dimension_numbers: Any, **precision: Any) -> Array:
        return lowerings.apply_pointwise_convolution(x.astype(embedding.dtype), kernel, lowering).astype(jnp.float32)

    logits = create_layer(dot_general=convolve_pointwise)(lowerings.convert_to_backend_layout(embedding, lowering))
    return lowerings.convert_to_batch_first(logits, lowering)


class ExitHead(nn.Module):
    """A pooled head on all scales of a layer. Each scale has its own kernel, so pruning a node removes only that."""

    output_count: int

    @nn.compact
    def __call__(self, feature_maps: FeatureMaps) -> Float[Array, "batch outputs"]:
        create_layer = functools.partial(nn.Dense, self.output_count, use_bias=False, kernel_init=nn.initializers.zeros)
        logits = sum(create_layer(name=f"scale_{scale}")(pool_spatial_axes(x)) for scale, x in feature_maps.items())
        return logits + self.param("bias", nn.initializers.zeros, (self.output_count,))[None]


def pool_spatial_axes(x: Float[Array, "batch *size channels"]) -> Float[Array, "batch channels"]:
    """Returns the float32 mean of `x` over its spatial axes."""
    return x.astype(jnp.float32).mean(range(1, x.ndim - 1))
