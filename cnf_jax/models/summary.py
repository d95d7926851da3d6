"""Counts the parameters and operations of a model without allocating it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from cnf_jax.fabric import costs
from cnf_jax.models.encoder_fabric import EncoderFabric
from cnf_jax.models.fabric import Fabric
from cnf_jax.models.tracing import trace_products


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """The exact costs of a model for one example. It prints as a table.

    Attributes:
        title: A one-line description of the model and the input shape.
        parameters: The number of trainable parameters.
        multiply_adds: The number of multiply-adds in the convolutions and matrix products.
        activations: The number of values that the nodes of a fabric, or the products of another model, output.
        response_maps: The number of single-channel maps that the nodes of a fabric output; None for other models.
        paths: The number of paths from the input of a fabric to its outputs; None for other models.
        table_1: The estimates of Table 1 of the fabric paper, or None if they do not apply to the model.

    Examples:
        >>> import cnf_jax
        >>> cnf_jax.summarize(cnf_jax.create_model("fabric", layers=2, channels=4), (4, 1)).paths
        7
    """

    title: str
    parameters: int
    multiply_adds: int
    activations: int
    response_maps: int | None = None
    paths: int | None = None
    table_1: costs.CostEstimate | None = None

    def __repr__(self) -> str:
        estimates = self.table_1._asdict() if self.table_1 else {}
        rows = [("", "exact", "paper's Table 1" if estimates else "")]
        for name in ("parameters", "multiply_adds", "activations", "response_maps", "paths"):
            if getattr(self, name) is not None:
                label = name.replace("multiply_adds", "multiply-adds").replace("_", " ")
                rows.append((label, _format_count(getattr(self, name)), _format_count(estimates.get(name))))
        return "\n".join([self.title, *(f"{label:<14}{exact:>22}{paper:>22}".rstrip() for label, exact, paper in rows)])


def summarize(model: nn.Module, input_shape: Sequence[int]) -> Summary:
    """Counts the parameters, multiply-adds and activations of a model without allocating it.

    Args:
        model: A Linen module whose `__call__` takes a batch and `train`.
        input_shape: The shape of one example, [*size, channels].

    Returns:
        The counts for one example.

    Examples:
        >>> import cnf_jax
        >>> cnf_jax.summarize(cnf_jax.create_model("fabric", layers=8, channels=128), input_shape=(32, 32, 3))
        Dense fabric on 32×32×3: 8 layers, 6 scales, 128 channels
                                       exact       paper's Table 1
        parameters                18,006,666            21,233,664
        multiply-adds          2,217,002,240
        activations                1,397,760             1,398,101
        response maps                  6,144                 6,144
        paths                          7,442
    """
    shape_text = "×".join(map(str, input_shape))
    variables = get_variable_shapes(model, input_shape)
    params = variables.get("params", {})
    parameter_count = sum(leaf.size for leaf in jax.tree.leaves(params))
    if not isinstance(model, Fabric):
        products = trace_products(model, variables, input_shape)
        multiply_adds = sum(product.multiply_adds for product in products)
        activations = sum(product.output_count for product in products)
        return Summary(f"{type(model).__name__} on {shape_text}", parameter_count, multiply_adds, activations)

    fabric_spec = model.create_fabric_spec(input_shape)
    topology = fabric_spec.topology
    output_nodes = model.list_output_nodes(topology.scales)
    if (
        type(model) is not Fabric or model.exits or model.task == "detection"
    ):  # states, exits and heads are the only matrix products
        products = trace_products(model, variables, input_shape)
        head_multiply_adds = sum(product.multiply_adds for product in products if not product.is_convolution)
    else:
        head_multiply_adds = sum(
            head.output_count * topology.widths[node.scale] * (math.prod(topology.sizes[0]) if head.is_per_pixel else 1)
            for head, node in zip(model.head_specs, output_nodes, strict=True)
        )
    # A fabric with only a pooled head serves several tasks, so its title names none.
    kind = f"{model.task} fabric" if model.task != "classification" else "fabric"
    widths = topology.widths[0] if len(set(topology.widths)) == 1 else "-".join(map(str, topology.widths))
    summary = Summary(
        title=f"{model.connectivity.title()} {kind} on {shape_text}: "
        f"{topology.layers} layers, {topology.scales} scales, {widths} channels"
        + (f", {len(topology.edges)} edges" if model.edges else ""),
        parameters=parameter_count - costs.count_clipped_entries(fabric_spec, params),
        multiply_adds=costs.count_multiply_adds(fabric_spec) + head_multiply_adds,
        activations=costs.count_activations(topology),
        response_maps=costs.count_response_maps(topology),
        paths=sum(map(topology.count_paths, output_nodes or topology.last_nodes)),
        table_1=None if model.edges else costs.estimate_table_1(topology),
    )
    return _add_encoder_costs(summary, model, variables, input_shape) if isinstance(model, EncoderFabric) else summary


def _add_encoder_costs(summary: Summary, model: EncoderFabric, variables: Any, input_shape: Sequence[int]) -> Summary:
    """Adds the encoder's convolutions and activations. `summary` already has its parameters and matrix products."""
    products = trace_products(model, variables, input_shape, "compute_lateral_inputs")
    return dataclasses.replace(
        summary,
        title=f"{summary.title}, on a {model.encoder} encoder",
        multiply_adds=summary.multiply_adds + sum(each.multiply_adds for each in products if each.is_convolution),
        activations=summary.activations + sum(product.output_count for product in products),
        table_1=None,
    )


def get_variable_shapes(model: nn.Module, input_shape: Sequence[int]) -> Any:
    """Returns the shapes and dtypes of the variables that `model.init` creates for `input_shape`."""
    example = jax.ShapeDtypeStruct((1, *input_shape), jnp.float32)
    return jax.eval_shape(lambda x: model.init(jax.random.key(0), x, train=False), example)


def _format_count(count: int | None) -> str:
    if count is None:
        return ""
    digits = str(count)  # the number of paths can be too large for a float
    return f"{count:,}" if len(digits) <= 15 else f"{digits[0]}.{digits[1:3]}e{len(digits) - 1}"
