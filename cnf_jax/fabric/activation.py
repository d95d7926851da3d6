"""The operations that follow a convolution in fabrics and backbones: norm, skip, activation function and dropout."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from cnf_jax.fabric import lowerings, norms, rules
from cnf_jax.fabric.lowerings.cpu.fused_norm import apply_fused_norm
from cnf_jax.fabric.rules import Params

_ELEMENTWISE_FUNCTIONS = (rules.relu, rules.identity, rules.silu, rules.hard_swish)


class ActivationSpec(NamedTuple):
    lowering: str
    norm: str
    train: bool
    function: rules.Activation = rules.relu


@functools.partial(jax.jit, static_argnums=0)
def apply_norm_activation(
    spec: ActivationSpec, node_params: Params, norm_params: Params, batch_stats: Params, x: Array, skip: Array | None
) -> tuple[Array, Params]:
    """Returns `spec.function(node_params, norm(x) + skip)` in the dtype and layout of `x`, and the new `batch_stats`.

    If `batch_stats["frozen"]` is true, training uses the running statistics. It is an array: scanned layers may differ.
    """
    if "frozen" in batch_stats:
        batch_stats = dict(batch_stats)
        is_frozen = batch_stats.pop("frozen")
        branches = (functools.partial(apply_norm_activation, branch) for branch in (spec._replace(train=False), spec))
        return lax.cond(is_frozen, *branches, node_params, norm_params, batch_stats, x, skip)
    is_fusible = spec.norm != "group" and spec.function in _ELEMENTWISE_FUNCTIONS
    if is_fusible and lowerings.get_batch_axis(spec.lowering):
        return apply_fused_norm(spec.norm, spec.train, spec.function, norm_params, batch_stats, x, skip)
    batch_first = lowerings.convert_to_batch_first((x, skip), spec.lowering)
    y, batch_stats = _apply_unfused(spec, node_params, norm_params, batch_stats, *batch_first)
    return lowerings.convert_to_backend_layout(y.astype(x.dtype), spec.lowering), batch_stats


def _is_sum(primitive: object, *operands: object, **options: object) -> bool:
    return primitive is lax.reduce_sum_p


# The backward pass saves only the sums and recomputes the rest, which is cheaper than saving float32 feature maps.
@functools.partial(jax.checkpoint, static_argnums=0, prevent_cse=False, policy=_is_sum)
def _apply_unfused(
    spec: ActivationSpec, node_params: Params, norm_params: Params, batch_stats: Params, x: Array, skip: Array | None
) -> tuple[Array, Params]:
    y, batch_stats = norms.apply_norm(spec.norm, norm_params, batch_stats, x, spec.train)
    return spec.function(node_params, y if skip is None else y + skip.astype(y.dtype)), batch_stats


def apply_dropout(x: Array, rate: float, key: PRNGKeyArray | None, shape: Sequence[int] | None = None) -> Array:
    """Drops values of `x` at `rate`, with a mask of `shape` that broadcasts to `x`. Returns `x` if `key` is None."""
    if key is None or rate == 0:
        return x
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape if shape is None else shape), x / (1 - rate), 0)
