"""Describes a network as a graph of channel groups, and writes it into a fabric whose other weights are zero."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from cnf_jax.errors import UserError
from cnf_jax.fabric import naming, norms
from cnf_jax.fabric.geometry import EdgeGeometry, Kind
from cnf_jax.fabric.topology import STEM, Edge, Node
from cnf_jax.models.fabric import Fabric
from cnf_jax.models.summary import get_variable_shapes
from cnf_jax.runtime import hardware

Bias = float | np.ndarray
SCALE_OFFSETS: dict[Kind, int] = {"same": 0, "down": 1, "up": -1}


@dataclass(frozen=True, eq=False)
class ChannelGroup:
    """Adjacent channels of one node, which hold the ReLU of `bias` plus a convolution of each source group.

    A kernel is [3, ..., 3, inputs, outputs], or an [inputs, outputs] matrix for the center tap alone. The group at
    `STEM` is the input: the stem copies it, and its ReLU changes nothing because inputs are non-negative.
    """

    node: Node
    rank: int
    channels: int
    kernels: dict["ChannelGroup", np.ndarray] = field(default_factory=dict, repr=False)  # by source group
    bias: Bias = 0.0


@dataclass(frozen=True, eq=False)
class Embedding:
    """A fabric whose weights compute a known operation. Calling it on a batch returns the result.

    Attributes:
        model: An ordinary `Fabric`.
        variables: The variables of `model`.
        output_scale: The index of the result among the outputs of the method `features`.
        output_channels: The channels of that feature map that hold the result.
        input_spacing: The distance between adjacent input pixels on the fabric's finest grid.
        bound: The largest valid input value.

    Examples:
        >>> from cnf_jax.tailoring import embedding
        >>> pool = embedding.max_pool(channels=3)
        >>> pool.model.layers, pool.output_scale, pool.output_channels
        (5, 1, slice(0, 3, None))
    """

    model: Fabric
    variables: dict[str, Any] = field(repr=False)
    output_scale: int
    output_channels: slice
    input_spacing: int = 1
    bound: float = math.inf

    def __call__(self, x: Float[ArrayLike, "batch *size channels"]) -> Float[Array, "batch *new_size new_channels"]:
        x = jnp.asarray(x, jnp.float32)
        if not isinstance(x, jax.core.Tracer) and not jnp.all(jnp.isfinite(x) & (x >= 0) & (x <= self.bound)):
            raise UserError(f"Inputs must be finite and from 0 to {self.bound:g}, not {x.min():g} to {x.max():g}.")
        gap = self.input_spacing - 1
        dilated = jax.lax.pad(x, 0.0, [(0, gap, gap) if 0 < axis < x.ndim - 1 else (0, 0, 0) for axis in range(x.ndim)])
        with jax.default_matmul_precision("highest"):  # by default, accelerators round the operands
            features: Any = self.model.apply(self.variables, dilated, method="features")
        return features[self.output_scale][..., self.output_channels]


def add_edge(source: ChannelGroup, kernel: np.ndarray, bias: Bias = 0.0, kind: Kind = "same") -> ChannelGroup:
    """Returns the group in the next layer that an edge with `kernel` computes from `source`."""
    node = Node(source.node.layer + 1, source.node.scale + SCALE_OFFSETS[kind])
    if node.scale < 0:
        raise UserError("An upsampling step starts at the input's scale, which is the finest. Downsample before it.")
    return ChannelGroup(node, source.rank, kernel.shape[-1], {source: kernel}, bias)


def add_identity_edge(source: ChannelGroup, kind: Kind = "same") -> ChannelGroup:
    """Copies `source` to the next layer. "down" keeps the even pixels, and "up" inserts zeros between the pixels."""
    return add_edge(source, np.eye(source.channels), kind=kind)


def concatenate_groups(earlier: ChannelGroup, later: ChannelGroup) -> ChannelGroup:
    """Concatenates two groups of one scale, after copying `earlier` forward to the layer of `later`."""
    while earlier.node.layer < later.node.layer:
        earlier = add_identity_edge(earlier)
    channels = earlier.channels + later.channels
    kernels = dict(zip((earlier, later), np.split(np.eye(channels), [earlier.channels]), strict=True))
    return ChannelGroup(Node(later.node.layer + 1, later.node.scale), later.rank, channels, kernels)


def create_embedding(output: ChannelGroup, connectivity: str = "dense") -> Embedding:
    """Returns the smallest fabric that holds the graph of `output`, with `output` in its last layer."""
    slices, widths = _allocate_channels(output)
    inputs = next(group for group in slices if group.node == STEM)
    model = Fabric(layers=output.node.layer + 1, channels=widths, num_classes=1, connectivity=connectivity)
    input_shape = (*[1] * inputs.rank, inputs.channels)  # the weights do not depend on the input size
    topology, shapes = model.create_fabric_spec(input_shape).topology, get_variable_shapes(model, input_shape)

    arrays = _create_zero_variables(shapes)
    stem_kernel = arrays["params/stem/kernel"]
    _add_kernel(stem_kernel, topology.get_stem_geometry(), np.eye(inputs.channels), slices[inputs], slices[inputs])
    for group, channel_slice in slices.items():
        prefix = f"params/layer_{group.node.layer}"
        arrays[f"{prefix}/norms/{group.node.name}/offset"][channel_slice] = group.bias
        for source, kernel in group.kernels.items():
            edge = Edge(source.node, group.node)
            edge_kernel = arrays[f"{prefix}/edges/{edge.name}/kernel"]
            _add_kernel(edge_kernel, topology.get_edge_geometry(edge), kernel, slices[source], channel_slice)
    return Embedding(model, naming.from_named(arrays, shapes), output.node.scale, slices[output])


def _allocate_channels(output: ChannelGroup) -> tuple[dict[ChannelGroup, slice], tuple[int, ...]]:
    """Returns the channel slice of `output` and of each group that it depends on, and the width of each scale."""
    slices: dict[ChannelGroup, slice] = {}
    node_widths: dict[Node, int] = defaultdict(int)
    groups = [output]
    while groups:
        for group in groups:
            slices[group] = slice(node_widths[group.node], node_widths[group.node] + group.channels)
            node_widths[group.node] += group.channels
        groups = list(dict.fromkeys(source for group in groups for source in group.kernels))
    scales = sorted({node.scale for node in node_widths})
    return slices, tuple(max(width for node, width in node_widths.items() if node.scale == scale) for scale in scales)


def _create_zero_variables(shapes: Any) -> dict[str, np.ndarray]:
    """Returns zero kernels and identity batch norms, by name. Each variance is 1 minus the norm's epsilon."""
    count = sum(leaf.size for leaf in jax.tree.leaves(shapes))
    hardware.require_memory(2 * 4 * count, f"An embedding of {count:,} weights", "Embed a smaller network.")
    fill_values = {"scale": 1, "variance": 1 - norms.EPSILON}
    variables = jax.tree.map_with_path(
        lambda path, leaf: np.broadcast_to(np.float32(fill_values.get(path[-1].key, 0)), leaf.shape), shapes
    )
    return naming.to_named(variables)


def _add_kernel(stored: np.ndarray, geometry: EdgeGeometry, kernel: np.ndarray, inputs: slice, outputs: slice) -> None:
    """Adds `kernel`, from channels `inputs` to channels `outputs`, to the banded edge kernel `stored` in place."""
    band = geometry.band
    dense = np.zeros((*kernel.shape[:-2], band.inputs, band.outputs), np.float32)
    dense[..., inputs, outputs] = kernel
    banded = dense[..., np.clip(band.sources, 0, band.inputs - 1), np.arange(band.outputs)] * band.connected
    assert np.count_nonzero(banded) == np.count_nonzero(dense), "a weight lies outside the band"
    center = (1,) * len(geometry.taps)
    stored[center if kernel.ndim == 2 else ...] += banded
