"""The State Block, which projects one stage's features to an update of the state.

For a vector state: average pooling to a small grid, 1×1 convolution, layer norm, ReLU, global mean.
For a map state: 1×1 convolution, ReLU.

Neither has running statistics, so a block is the same function in training and in evaluation, and at any batch size.
"""

import functools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from cnf_jax.fabric import lowerings
from cnf_jax.fabric.activation import ActivationSpec, apply_norm_activation
from cnf_jax.fabric.norms import EPSILON
from cnf_jax.fabric.rules import Params

_MAX_GRID_SIZE = 4  # cells per axis, so the cost of a vector's block is almost independent of the feature map's size
_MAX_UNROLLED_WINDOW = 16

# The mean of ReLU on a standard normal input. It would accumulate over the stages and make the head ill-conditioned.
_RELU_MEAN = 1 / math.sqrt(2 * math.pi)


def init_pointwise(key: PRNGKeyArray, inputs: int, outputs: int, gain: float = 2.0) -> Params:
    """Initializes a 1×1 convolution with variance `gain / inputs`. Optimizers identify its kernel by the tap axis."""
    noise = jax.random.normal(key, (inputs * outputs,), jnp.float32).reshape(1, inputs, outputs)
    return {"kernel": noise * math.sqrt(gain / inputs), "bias": jnp.zeros(outputs, jnp.float32)}


def apply_pointwise(params: Params, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
    """Applies a 1×1 convolution to the last axis of `x`, in the dtype of `x`."""
    y = x.reshape(-1, x.shape[-1]) @ params["kernel"][0].astype(x.dtype) + params["bias"].astype(x.dtype)[None]
    return y.reshape(*x.shape[:-1], y.shape[-1])


def init_block(key: PRNGKeyArray, inputs: int, channels: int, is_map: bool) -> Params:
    params = init_pointwise(key, inputs, channels)
    return params if is_map else params | {"scale": jnp.ones(channels), "offset": jnp.zeros(channels)}


def apply_vector_block(params: Params, features: Array, batch_axis: int) -> Float[Array, "batch channels"]:
    """Returns a float32 vector per example. It reads `features` once, and allocates no other array of that size."""
    cells = jnp.moveaxis(pool_to_grid(features, batch_axis), batch_axis, 0)
    y = apply_pointwise(params, cells.reshape(len(cells), -1, cells.shape[-1])).astype(jnp.float32)
    y -= y.mean(-1, keepdims=True)
    y *= lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + EPSILON)
    return jax.nn.relu(y * params["scale"][None, None] + params["offset"][None, None]).mean(1) - _RELU_MEAN


def apply_map_block(params: Params, features: Array, lowering: str) -> Float[Array, "... channels"]:
    """Returns a map in the dtype of `features`. It has no norm, which would cost more than the convolution."""
    y = lowerings.apply_pointwise_convolution(features, params["kernel"][0], lowering)
    activation = ActivationSpec(lowering, "none", train=False)
    return apply_norm_activation(activation, {}, {"offset": params["bias"]}, {}, y, None)[0] - _RELU_MEAN


def pool_to_grid(x: Float[Array, "batch *size channels"], batch_axis: int = 0) -> Float[Array, "batch *cells channels"]:
    """Averages `x` over windows of ceil(length / 4) positions per spatial axis. The last window may be shorter.

    >>> pool_to_grid(jnp.arange(7.0).reshape(1, 7, 1)).ravel()
    Array([0.5, 2.5, 4.5, 6. ], dtype=float32)
    """
    dtype = x.dtype
    for axis, length in enumerate(x.shape[:-1]):
        if axis == batch_axis % x.ndim or length <= _MAX_GRID_SIZE:
            continue
        window_size = -(-length // _MAX_GRID_SIZE)
        counts = np.diff([*range(0, length, window_size), length]).astype(np.float32)
        x = jnp.pad(x, [(0, -length % window_size if other == axis else 0) for other in range(x.ndim)])
        windows = x.reshape(*x.shape[:axis], len(counts), window_size, -1)
        sums = _sum_windows(windows) if batch_axis else windows.sum(-2, jnp.float32)
        x = (sums / lax.broadcast_to_rank(counts[:, None], sums.ndim)).reshape(*sums.shape[:-1], *x.shape[axis + 1 :])
    return x.astype(dtype)


@jax.custom_jvp
def _sum_windows(x: Float[Array, "... window values"]) -> Float[Array, "... values"]:
    """Adds the slices of axis -2, which is three times faster than a reduction on a CPU. Its VJP is a broadcast."""
    x = lax.optimization_barrier(x).astype(jnp.float32)  # otherwise XLA recomputes the features for this sum
    return functools.reduce(operator.add, jnp.unstack(x, axis=-2)) if x.shape[-2] <= _MAX_UNROLLED_WINDOW else x.sum(-2)


_sum_windows.defjvps(lambda tangent, sums, x: tangent.sum(-2, jnp.float32))
