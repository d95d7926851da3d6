"""The initialization and the layout of a fabric's parameters and running statistics.

Each layer group stacks its arrays along a leading layer axis, so the size of the program is independent of the depth:

    params       {"stem": {"kernel"}, "layers_1_to_6": {"edges": {"down_to_1": {"kernel"}, ...},
                                                        "norms": {"scale_0": {"scale", "offset"}, ...},
                                                        "nodes": {...}}, ...}
    batch_stats  {"layers_1_to_6": {"scale_0": {"mean", "variance", "batches"}, ...}, ...}
"""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from cnf_jax.errors import UserError
from cnf_jax.fabric import norms
from cnf_jax.fabric.geometry import EdgeGeometry
from cnf_jax.fabric.rules import CONVOLUTION, Params
from cnf_jax.fabric.spec import FabricSpec
from cnf_jax.fabric.topology import LayerGroup, Node

_EDGES_PER_NODE = 3
_RESAMPLING_FILTERS = {"same": [0, 1, 0], "down": [0.25, 0.5, 0.25], "up": [0.5, 1, 0.5]}
_IDENTITY_NOISE_SCALE = 0.5


def _init_he_normal(key: PRNGKeyArray, geometry: EdgeGeometry) -> Float[Array, "*taps fan_in outputs"]:
    """Returns a He normal kernel for a node that sums three edges. Entries that cannot affect the output are zero."""
    tap_count = math.prod(taps.stop - taps.start for taps in geometry.valid_taps)
    std = math.sqrt(2 / (_EDGES_PER_NODE * tap_count * geometry.band.fan_in))
    # Sampling a flat array gives the same values, and compiles several times faster.
    noise = jax.random.normal(key, (math.prod(geometry.kernel_shape),), jnp.float32).reshape(geometry.kernel_shape)
    return noise * (geometry.valid_mask * np.float32(std))


def _init_near_identity(key: PRNGKeyArray, geometry: EdgeGeometry) -> Float[Array, "*taps fan_in outputs"]:
    """Returns a noisy kernel that resamples each output's nearest input channel, so signals pass through any depth."""
    band = geometry.band
    axis_filter = np.array([1] if geometry.is_pooled else _RESAMPLING_FILTERS[geometry.kind])
    taps = functools.reduce(np.multiply.outer, [axis_filter] * len(geometry.taps))
    nearest_inputs = (2 * (np.arange(band.outputs) // band.pieces) + 1) * band.inputs // (2 * band.channels)
    is_nearest = jax.nn.one_hot(nearest_inputs - band.first_sources, band.fan_in, axis=0)
    identity = jnp.tensordot(taps.astype(np.float32), is_nearest, axes=0)
    return identity * geometry.valid_mask.astype(np.float32) + _IDENTITY_NOISE_SCALE * _init_he_normal(key, geometry)


INITIALIZERS = {"he": _init_he_normal, "identity": _init_near_identity}


def init_params(spec: FabricSpec, key: PRNGKeyArray) -> Params:
    params = {"stem": {"kernel": _init_he_normal(jax.random.fold_in(key, 0), spec.get_stem_geometry())}}
    for index, group in enumerate(spec.topology.layer_groups, start=1):
        # Each layer is initialized separately, so the layer axis does not count as fan-in.
        keys = jax.random.split(jax.random.fold_in(key, index), len(group.layers))
        params[group.name] = jax.vmap(functools.partial(_init_layer, spec, group))(keys)
    return params


def init_batch_stats(spec: FabricSpec) -> Params:
    def init_group(group: LayerGroup) -> Params:
        layer_stats = {node.name: norms.init_batch_stats(_count_norm_channels(spec, node)) for node in group.nodes}
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (len(group.layers), *leaf.shape)), layer_stats)

    return {group.name: init_group(group) for group in spec.topology.layer_groups} if spec.norm == "batch" else {}


def check_kernels(spec: FabricSpec, params: Params) -> None:
    """Raises `UserError` unless the kernel shapes match `spec`. A mismatch could silently give wrong results."""
    kernels = [("stem", params["stem"], spec.get_stem_geometry().kernel_shape)]
    for group in spec.topology.layer_groups if spec.edge is CONVOLUTION else ():
        edges = params[group.name].get("edges", {})
        for name, geometry in spec.list_weight_geometries(group).items():
            kernels.append((name, edges.get(name, {}), (len(group.layers), *geometry.kernel_shape)))
    for name, edge_params, expected in kernels:
        if (shape := getattr(edge_params.get("kernel"), "shape", None)) != expected:
            raise UserError(f"Kernel {name} has shape {shape}; expected {expected}. Pass this fabric's variables.")


def _init_layer(spec: FabricSpec, group: LayerGroup, key: PRNGKeyArray) -> Params:
    """Returns one layer's parameters without empty subtrees, which a stored model cannot represent."""
    keys, init_kernel = (jax.random.fold_in(key, index) for index in itertools.count()), INITIALIZERS[spec.initializer]
    edges = {
        name: spec.edge.init(next(keys), geometry, functools.partial(init_kernel, geometry=geometry))
        for name, geometry in sorted(spec.list_weight_geometries(group).items())
    }
    nodes = {
        node.name: spec.node.init(next(keys), spec.topology.widths[node.scale], max(len(incoming), 1))
        for node, incoming in group.incoming
    }
    node_norms = {node.name: norms.init_params(spec.norm, _count_norm_channels(spec, node)) for node in group.nodes}
    return _drop_empty({"edges": _drop_empty(edges), "nodes": _drop_empty(nodes), "norms": node_norms})


def _count_norm_channels(spec: FabricSpec, node: Node) -> int:
    return spec.topology.widths[node.scale] * spec.node.pieces


def _drop_empty(params: Params) -> Params:
    return {name: subtree for name, subtree in params.items() if subtree}
