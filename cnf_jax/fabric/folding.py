"""Folds batch norm into the preceding convolution kernels, for inference."""

import functools
from typing import Any

import jax

from cnf_jax.fabric import norms
from cnf_jax.fabric.rules import CONVOLUTION, Params, sum_inputs
from cnf_jax.fabric.spec import FabricSpec
from cnf_jax.fabric.topology import STEM


def can_fold_batch_norm(spec: FabricSpec) -> bool:
    """Returns whether each node is linear before its batch norm, and shares no kernel with another node."""
    is_linear = spec.edge is CONVOLUTION and spec.node.combine is sum_inputs
    return spec.norm == "batch" and is_linear and not spec.share_scales


@functools.partial(jax.jit, static_argnames=("spec", "dtype"))
def fold_batch_norm(spec: FabricSpec, params: Params, batch_stats: Params, dtype: Any) -> Params:
    """Returns the parameters of the equivalent fabric with `norm="none"`, with its kernels cast to `dtype`."""

    def scale_kernel(edge_params: Params, gain: jax.Array) -> Params:
        kernel = edge_params["kernel"]
        return {"kernel": (kernel * jax.lax.broadcast_to_rank(gain, kernel.ndim)).astype(dtype)}

    folded = dict(params)
    for group in spec.topology.layer_groups:
        group_params, edges, offsets = params[group.name], {}, {}
        for node, incoming in group.incoming:
            gain, offset = norms.compute_affine(group_params["norms"][node.name], batch_stats[group.name][node.name])
            offsets[node.name] = {"offset": offset}
            for edge in incoming:
                edges[edge.name] = jax.vmap(scale_kernel)(group_params["edges"][edge.name], gain)
            if node == STEM:
                folded["stem"] = scale_kernel(params["stem"], gain[0])
        folded[group.name] = group_params | {"edges": edges, "norms": offsets}
    return folded
