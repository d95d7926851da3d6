"""A stage as a differentiable function, with either batch statistics or a bias.

Both functions return a feature map per target of the stage. The completed targets are activated, and the others are
partial sums that a later stage takes as `addends`. `addends` and `skips` are keyed by target index.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cnf_jax.fabric.lowerings.triton import operations
from cnf_jax.fabric.lowerings.triton.stages import Stage

MapsByTarget = dict[int, Array]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def convolve_and_normalize(
    stage: Stage,
    axis_name: str | None,
    sources: list[Array],
    weights: Array,
    affine: Array,
    addends: MapsByTarget,
    skips: MapsByTarget,
) -> tuple[list[Array], Array]:
    """Returns the targets, and the completed targets' batch moments over mesh axis `axis_name`, without a gradient."""
    return _normalize_forward(stage, axis_name, sources, weights, affine, addends, skips)[0]


def _normalize_forward(stage: Stage, axis_name: str | None, *operands: Any) -> tuple:
    sources, weights, affine, addends, skips = operands
    targets, partial_moments = operations.convolve("moments", stage.connections, sources, weights, addends)
    sums = _select_completed(stage, targets)
    moments = operations.reduce_statistics(_select_completed(stage, partial_moments))
    if axis_name:
        means, variances = jnp.unstack(lax.all_gather(moments, axis_name), axis=1)
        moments = jnp.stack([means.mean(0), variances.mean(0) + means.var(0)])
    activations, _ = operations.apply_batch_norm("forward", sums, _reindex_skips(stage, skips), moments, affine)
    residuals = sources, weights, affine, dict.fromkeys(addends), skips, sums, moments
    return (_replace_completed(stage, targets, activations), moments), residuals


def _normalize_backward(stage: Stage, axis_name: str | None, residuals: tuple, cotangents: tuple) -> tuple:
    (sources, weights, affine, addends, skips, sums, moments), (gradients, _) = residuals, cotangents
    operands = sums, _reindex_skips(stage, skips), moments, affine, _select_completed(stage, gradients)
    affine_gradient = operations.reduce_statistics(operations.apply_batch_norm("affine_gradient", *operands)[0])
    # The input gradient needs the totals over all devices. `shard_map` sums the returned gradient itself.
    totals = (lax.psum(affine_gradient, axis_name), lax.axis_size(axis_name)) if axis_name else (affine_gradient, 1)
    sum_gradients, skip_gradients = operations.apply_batch_norm("input_gradient", *operands, *totals)
    gradients = _replace_completed(stage, gradients, sum_gradients)
    return (
        *_differentiate_convolution(stage, sources, weights, gradients),
        affine_gradient,
        {index: gradients[index] for index in addends},
        {stage.completed[index]: gradient for index, gradient in skip_gradients.items()},
    )


convolve_and_normalize.defvjp(_normalize_forward, _normalize_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def convolve_and_activate(
    stage: Stage, sources: list[Array], weights: Array, biases: Array, addends: MapsByTarget
) -> list[Array]:
    """Convolves, and applies `biases` and ReLU to the completed targets, in one launch. Skips are in `addends`."""
    return operations.convolve("activate", stage.connections, sources, weights, addends, biases, stage.completed)[0]


def _activate_forward(stage: Stage, sources: list, weights: Array, biases: Array, addends: MapsByTarget) -> tuple:
    targets = convolve_and_activate(stage, sources, weights, biases, addends)
    return targets, (sources, weights, dict.fromkeys(addends), _select_completed(stage, targets))


def _activate_backward(stage: Stage, residuals: tuple, gradients: list[Array]) -> tuple:
    sources, weights, addends, activations = residuals
    pairs = zip(activations, _select_completed(stage, gradients), strict=True)
    masked = [jnp.where(activation > 0, gradient, 0) for activation, gradient in pairs]
    bias_gradient = jnp.concatenate([x.sum(range(x.ndim - 1), jnp.float32) for x in masked])
    gradients = _replace_completed(stage, gradients, masked)
    addend_gradients = {index: gradients[index] for index in addends}
    return *_differentiate_convolution(stage, sources, weights, gradients), bias_gradient, addend_gradients


convolve_and_activate.defvjp(_activate_forward, _activate_backward)


def _differentiate_convolution(stage: Stage, sources: list, weights: Array, gradients: list) -> tuple[list, Array]:
    reversed_connections = [connection.reverse() for connection in stage.connections]
    source_gradients, _ = operations.convolve("transpose", reversed_connections, gradients, weights, {})
    return source_gradients, operations.compute_weight_gradient(stage.connections, sources, gradients)


def _select_completed(stage: Stage, maps: Sequence[Array]) -> list[Array]:
    return [maps[index] for index in stage.completed]


def _replace_completed(stage: Stage, maps: Sequence[Array], replacements: Sequence[Array]) -> list[Array]:
    by_index = dict(zip(stage.completed, replacements, strict=True))
    return [by_index.get(index, x) for index, x in enumerate(maps)]


def _reindex_skips(stage: Stage, skips: MapsByTarget) -> dict[int, Array]:
    """Returns `skips` keyed by their index in `stage.completed`."""
    return {stage.completed.index(index): skip for index, skip in skips.items()}
