"""The file size and memory limits of an export."""

import math

import jax

from cnf_jax.errors import UserError
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.models.fabric import Fabric
from cnf_jax.runtime import hardware

_MAX_WEIGHT_BYTES = 2**31 - 2**26  # Protocol Buffers and FlatBuffers are limited to 2 GiB, including the graph
_FLOAT32_BYTES = 4
_WEIGHT_COPY_COUNT = 3  # as traced, with batch norm folded in, and serialized
_SIZE_HINT = "Prune the model, or train one with fewer channels or layers."


def check_export_limits(trained: TrainedModel) -> None:
    """Raises `UserError` if the shapes of `trained` imply an export that exceeds the file size or memory limit."""
    stored_count = dense_count = sum(leaf.size for leaf in jax.tree.leaves(trained.variables))
    if isinstance(trained.model, Fabric):
        fabric_spec = trained.fabric_spec
        geometries = [fabric_spec.get_edge_geometry(edge) for edge in fabric_spec.topology.edges]
        dense_sizes = (math.prod(each.taps) * each.band.inputs * each.band.outputs for each in geometries)
        dense_count = max(stored_count, sum(dense_sizes))
        if fabric_spec.norm == "batch":  # folding copies a shared kernel for each of its edges
            stored_count = max(stored_count, sum(geometry.weight_count for geometry in geometries))
    check_weight_size(_FLOAT32_BYTES * stored_count)
    hardware.require_memory(_FLOAT32_BYTES * _WEIGHT_COPY_COUNT * dense_count, "Exporting this model", _SIZE_HINT)


def check_weight_size(byte_count: int) -> None:
    if byte_count > _MAX_WEIGHT_BYTES:
        sizes = f"at least {byte_count / 1e9:.2f} GB; the limit of an exported file is {_MAX_WEIGHT_BYTES / 1e9:.2f} GB"
        raise UserError(f"The model's weights take {sizes}. {_SIZE_HINT}")
