"""Measures on data how sensitive a fabric's predictions are to each edge."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray
from numpy.typing import ArrayLike

from cnf_jax.errors import UserError
from cnf_jax.fabric.rules import Params
from cnf_jax.fabric.strengths import unstack_by_edge
from cnf_jax.inference.inputs import convert_inputs
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.runtime import hardware


def importances(trained: TrainedModel, batches: Iterable[ArrayLike], precision: str = "auto") -> dict[str, float]:
    """Computes the importance of each edge: the Fisher information of a multiplier on its output.

    Half of it estimates the KL divergence between the predictions with and without that edge (Theis et al., 2018). For
    regression, it is the squared gradient of the standardized outputs. It needs no targets, and unlike an edge's
    strength, it is invariant to the rescaling of batch norm.

    Args:
        trained: A fabric from `cnf_jax.load`.
        batches: At least one batch of raw inputs, as `predict` takes them.
        precision: "auto", "float32" or "bfloat16".

    Returns:
        The mean importance over the batches, by edge label.

    Examples:
        >>> import cnf_jax
        >>> images = cnf_jax.load_dataset("digits").train["input"][:32]
        >>> cnf_jax.importances(cnf_jax.load("runs/quickstart"), [images])["layer_1/same_to_0"] > 0
        True
    """
    fabric_spec, (dtype, compiler_options) = trained.fabric_spec, hardware.choose_execution(precision)
    model = trained.create_model_in_dtype(dtype)

    @hardware.configure_tracing(dtype)
    def compute_importances(variables: Params, raw: Array, key: PRNGKeyArray) -> Params:
        def apply_model(gates: Params) -> Any:
            outputs = model.apply(add_edge_gates(variables, gates), trained.preprocessing(raw), train=False)
            return trained.split_outputs(outputs)

        # With one gate per example, a single backward pass computes all per-example gradients.
        gates = {
            layer_group.name: {edge.name: jnp.ones((len(layer_group.layers), len(raw))) for edge in layer_group.edges}
            for layer_group in fabric_spec.topology.layer_groups
        }
        outputs, vjp = jax.vjp(apply_model, gates)
        (gradients,) = vjp({name: trained.tasks[name].sample_output_gradients(key, outputs[name]) for name in outputs})
        return jax.tree.map(lambda gradient: jnp.square(gradient).mean(1), gradients)

    jitted_function = jax.jit(compute_importances, compiler_options=compiler_options)
    batch_importances = [
        jitted_function(trained.variables, convert_inputs(raw, trained)[0], jax.random.key(index))
        for index, raw in enumerate(batches)
    ]
    if not batch_importances:
        raise UserError("batches is empty. Importance is measured on data, so pass at least one batch of inputs.")
    means = jax.tree.map(lambda *values: sum(values) / len(values), *jax.device_get(batch_importances))
    return {edge.label: value for edge, value in unstack_by_edge(fabric_spec, means).items()}


def add_edge_gates(variables: Params, gates: Params) -> Params:
    """Returns `variables` with multipliers on the edges: `gates` is `{layer group: {edge name: [layers, batch]}}`."""
    params = variables["params"]
    return variables | {"params": params | {name: params[name] | {"gates": gates[name]} for name in gates}}
