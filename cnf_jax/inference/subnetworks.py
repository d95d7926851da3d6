"""Specifications of smaller fabrics that take their weights from a larger one."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from cnf_jax.errors import UserError
from cnf_jax.fabric.topology import Node, parse_edge
from cnf_jax.inference.model_spec import ModelSpec
from cnf_jax.models.encoder_fabric import EncoderFabric
from cnf_jax.models.fabric import Fabric


def select_edges(model_spec: ModelSpec, labels: Iterable[str]) -> ModelSpec:
    """Returns the specification of the fabric that has only the edges `labels`."""
    edges, topology = sorted(set(map(parse_edge, labels))), model_spec.fabric_spec.topology
    if unknown_edges := set(edges) - topology.edges:
        raise UserError(f"This model has no edge {min(unknown_edges).label}. Remove it from the list of edges.")
    if not edges:
        raise UserError("The list of edges is empty. Pass the edges of at least one path from the input to the output.")
    return _replace_options(model_spec, edges=tuple(edge.label for edge in edges), scales=topology.scales)


def select_exit(model_spec: ModelSpec, depth: int) -> ModelSpec:
    """Returns the specification of the first `depth` layers and their exit head."""
    model = _get_plain_fabric(model_spec)
    if depth not in model.exits:
        advice = f"Choose from {', '.join(map(str, model.exits))}." if model.exits else "Train with model.exits."
        raise UserError(f"This model has no exit after {depth!r} layers. {advice}")
    edges = tuple(label for label in model.edges if parse_edge(label).target.layer < depth)
    return _replace_options(model_spec, layers=depth, exits=(depth,), **({"edges": edges} if edges else {}))


def get_output_nodes(model_spec: ModelSpec) -> tuple[Node, ...]:
    """Returns the nodes that the heads read, which pruning must keep."""
    if not (nodes := _get_plain_fabric(model_spec).list_output_nodes(model_spec.fabric_spec.topology.scales)):
        raise UserError("This fabric ends in an exit, which reads every scale. Use the fabric before truncation.")
    return nodes


def _get_plain_fabric(model_spec: ModelSpec) -> Fabric:
    model = model_spec.model
    if not isinstance(model, Fabric) or type(model) not in (Fabric, EncoderFabric):
        raise UserError(f"Only the model 'fabric' can be pruned or truncated, and this is {model_spec.model_name!r}.")
    return model


def _replace_options(model_spec: ModelSpec, **changes: Any) -> ModelSpec:
    config = model_spec.config and model_spec.config | {"model": model_spec.config.get("model", {}) | changes}
    return dataclasses.replace(model_spec, options=model_spec.options | changes, config=config, card={})
