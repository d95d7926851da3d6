"""The interface between the forward pass and an implementation of whole layers, and the choice of implementation."""

import importlib.util
import math
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array

from cnf_jax.errors import UserError
from cnf_jax.fabric import rules
from cnf_jax.fabric.layer import DropoutKeys, FeatureMaps, apply_layer
from cnf_jax.fabric.lowerings.triton import launch, stages
from cnf_jax.fabric.lowerings.triton.weight_layout import VECTOR, pad_width
from cnf_jax.fabric.rules import CONVOLUTION, Params
from cnf_jax.fabric.spec import FabricSpec
from cnf_jax.fabric.topology import LayerGroup
from cnf_jax.runtime import hardware

_MAX_INDEX = 2**31 - 2**24  # the kernels index in int32, and masked lanes exceed the last valid index
_MIN_COMPUTE_CAPABILITY = 80


class Backend(Protocol):
    """Applies the layers of one `LayerGroup`."""

    def pack_variables(self, params: Params, batch_stats: Params) -> Any:
        """Converts the group's stacked variables to the stacked arrays that the scan slices for `apply_layer`."""

    def apply_layer(self, variables: Any, inputs: FeatureMaps, keys: DropoutKeys) -> tuple[FeatureMaps, Any]:
        """Returns one layer's feature maps, and its slice of the `layer_stats` of `update_batch_stats`."""

    def update_batch_stats(self, batch_stats: Params, layer_stats: Any) -> Params:
        """Returns the group's running statistics after this batch."""


@dataclass(frozen=True)
class XlaBackend:
    spec: FabricSpec
    group: LayerGroup
    train: bool

    def pack_variables(self, params: Params, batch_stats: Params) -> tuple[Params, Params]:
        return params, batch_stats

    def apply_layer(self, variables: Any, inputs: FeatureMaps, keys: DropoutKeys) -> tuple[FeatureMaps, Params]:
        return apply_layer(self.spec, self.group, self.train, variables, inputs, keys)

    def update_batch_stats(self, batch_stats: Params, layer_stats: Params) -> Params:
        return layer_stats


def choose_backend(
    spec: FabricSpec, group: LayerGroup, params: Params, batch_stats: Params, x: Array, train: bool
) -> Backend:
    """Returns the backend for `group`, given its variables and the fabric's input `x` of [batch, *size, channels]."""
    if not (_is_triton_enabled(spec.lowering) and supports_fused_layer(spec, group, params, batch_stats, x, train)):
        return XlaBackend(spec, group, train)
    if importlib.util.find_spec("triton") is None or not (launch.is_interpreted() or launch.is_installed()):
        raise UserError(
            'lowering="triton" needs Triton and jax-triton. With Python 3.12 or newer, run `pip install ".[cuda]"` '
            'in the cnf_jax checkout, or set lowering to "auto".'
        )
    from cnf_jax.fabric.lowerings.triton.backend import TritonBackend

    return TritonBackend(spec, group, train, x.shape[0], x.dtype)


def supports_fused_layer(
    spec: FabricSpec, group: LayerGroup, params: Params, batch_stats: Params, x: Array, train: bool
) -> bool:
    """Returns whether the Triton kernels implement the options, dtype and sizes of `group`."""
    topology, batch_size = spec.topology, x.shape[0] // hardware.count_batch_shards()
    shapes = [(topology.sizes[0], x.shape[-1]), *zip(topology.sizes, topology.widths, strict=True)]
    return (
        spec.edge is CONVOLUTION
        and spec.node == rules.NodeRule(rules.relu)
        and spec.norm != "group"
        and not topology.is_pooled
        and not (train and spec.drop_connect)
        and params.keys().isdisjoint(("gates", "lateral_inputs"))
        and not any("frozen" in node_stats for node_stats in batch_stats.values())
        and x.dtype in (jnp.bfloat16, jnp.float32)
        and 0 < batch_size * hardware.count_batch_shards() == x.shape[0]
        and all(batch_size * math.prod(size) * pad_width(width) // VECTOR < _MAX_INDEX for size, width in shapes)
        and all(stage.weight_count < _MAX_INDEX for stage in stages.split_into_stages(spec, group))
    )


def _is_triton_enabled(lowering: str) -> bool:
    """Returns whether `lowering` selects the Triton kernels, and JAX's default platform can run them."""
    platform = jax.default_backend()
    if lowering != "triton" or platform not in ("cpu", "gpu"):
        return False
    return launch.is_interpreted() if platform == "cpu" else launch.get_compute_capability() >= _MIN_COMPUTE_CAPABILITY
