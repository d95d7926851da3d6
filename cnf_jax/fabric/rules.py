"""The functions that nodes and edges compute, and the registries that select them by name."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from cnf_jax.fabric.geometry import EdgeGeometry
from cnf_jax.runtime.registry import Registry

Params = dict[str, Any]
Activation = Callable[[Params, Array], Array]


def sum_inputs(params: Params, inputs: Sequence[Array]) -> Array:
    return functools.reduce(operator.add, inputs)


def relu(params: Params, x: Array) -> Array:
    return jax.nn.relu(x)


def identity(params: Params, x: Array) -> Array:
    return x


def silu(params: Params, x: Array) -> Array:
    return jax.nn.silu(x)


def hard_swish(params: Params, x: Array) -> Array:
    return x * compute_hard_sigmoid(x)


def compute_hard_sigmoid(x: Array) -> Array:
    return jnp.clip(x / 6 + 0.5, 0, 1)


def _apply_maxout(params: Params, x: Float[Array, "... 2*channels"]) -> Float[Array, "... channels"]:
    # The gradient of `max` selects the inputs that equal the output. If they are recomputed and rounded, none may.
    first, second = jnp.unstack(x.reshape(*x.shape[:-1], -1, 2), axis=-1)
    return jnp.where(first < second, second, first)


class NodeRule(NamedTuple):
    """A node type for `register_node`. A node computes `activate(params, norm(combine(params, inputs)))`.

    Attributes:
        activate: `activate(params, x)` maps the normalized [batch, *size, channels * pieces] to `channels` channels.
        combine: `combine(params, inputs)` merges a list of one feature map per incoming edge. The default is the sum.
        init: `init(key, channels, input_count)` returns the node's parameters. By default it has none.
        pieces: The number of adjacent feature maps that each incoming edge computes per channel: 2 for MaxOut.

    Examples:
        >>> import cnf_jax
        >>> rule = cnf_jax.NodeRule(activate=lambda params, x: x * x)
        >>> rule.activate({}, rule.combine({}, [1.0, 2.0]))
        9.0
    """

    activate: Callable[[Params, Array], Array]
    combine: Callable[[Params, Sequence[Array]], Array] = sum_inputs
    init: Callable[[PRNGKeyArray, int, int], Params] = lambda key, channels, input_count: {}
    pieces: int = 1


class EdgeRule(NamedTuple):
    """An edge type for `register_edge`. Its gradients come from autodiff.

    Attributes:
        init: `init(key, geometry, init_kernel)` returns the edge's parameters. `init_kernel(key)` samples a kernel with
            the fabric's initializer. Weight decay, Muon and drop-connect apply to a parameter named `kernel`.
        apply: `apply(params, x, geometry, convolve)` maps [batch, *geometry.source_size, geometry.band.inputs] to
            [batch, *geometry.target_size, geometry.band.outputs]. `geometry.kind` is "same", "down" or "up", and
            `convolve(x, kernel)` is the optimized convolution for this geometry.

    Examples:
        >>> import cnf_jax
        >>> rule = cnf_jax.EdgeRule(
        ...     init=lambda key, geometry, init_kernel: {"kernel": init_kernel(key)},
        ...     apply=lambda params, x, geometry, convolve: convolve(x, params["kernel"]) / 2,
        ... )
    """

    init: Callable[[PRNGKeyArray, EdgeGeometry, Callable[[PRNGKeyArray], Array]], Params]
    apply: Callable[[Params, Array, EdgeGeometry, Callable[[Array, Array], Array]], Array]


NODES: Registry[NodeRule] = Registry("node", NodeRule)
NODES.register("relu", NodeRule(relu))
NODES.register("hard_swish", NodeRule(hard_swish))
NODES.register("maxout", NodeRule(_apply_maxout, pieces=2))

CONVOLUTION = EdgeRule(
    init=lambda key, geometry, init_kernel: {"kernel": init_kernel(key)},
    apply=lambda params, x, geometry, convolve: convolve(x, params["kernel"]),
)
EDGES: Registry[EdgeRule] = Registry("edge", EdgeRule)
EDGES.register("convolution", CONVOLUTION)
