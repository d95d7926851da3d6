"""Compares the outputs of pruned and truncated fabrics with those of the full fabric."""

import jax
import pytest

import cnf_jax
from cnf_jax.fabric.naming import from_named, to_named
from cnf_jax.models.fabric import EXITS_COLLECTION
from cnf_jax.pruning.budgets import PruningBudget
from cnf_jax.pruning.importance import add_edge_gates
from cnf_jax.zoo.serialization import serialize_model
from tests.fabric.reference_model import compute_reference_logits, compute_reference_maps
from tests.helpers import assert_trees_close
from tests.pruning.random_fabrics import RAW_INPUTS, create_gates, create_random_fabric, select_edge_labels


def compute_logits(trained, variables=None):
    return jax.jit(trained.model.apply)(variables or trained.variables, trained.preprocessing(RAW_INPUTS))


@pytest.mark.parametrize("options", [{}, {"task": "segmentation", "connectivity": "sparse", "doubling": True}])
def test_pruned_fabric_equals_full_fabric_with_zeroed_kernels(options, tmp_path):
    full = create_random_fabric(**options)
    kept, arrays = select_edge_labels(full, PruningBudget("keep", 0.33)), to_named(full.variables)
    for edge in full.fabric_spec.topology.edges:
        arrays[f"params/layer_{edge.target.layer}/edges/{edge.name}/kernel"] *= edge.label in kept
    (tmp_path / "pruned.safetensors").write_bytes(serialize_model(full.with_edges(kept)))
    pruned = cnf_jax.load(tmp_path / "pruned.safetensors")
    assert len(pruned.fabric_spec.topology.nodes) < len(full.fabric_spec.topology.nodes)
    masked = compute_reference_logits(
        full.model, from_named(arrays, full.variables), full.preprocessing(RAW_INPUTS), train=False
    )
    assert_trees_close(compute_logits(pruned), masked, 1e-5)


def test_pruning_removes_skip_connections_and_keeps_shared_kernels():
    full = create_random_fabric(residual=True, share_scales=True)
    kept = select_edge_labels(full, PruningBudget("keep", 0.6))
    pruned = full.with_edges(kept)
    masked = compute_logits(full, add_edge_gates(full.variables, create_gates(full, kept.__contains__)))
    assert_trees_close(compute_logits(pruned), masked, 1e-5)
    assert_trees_close(
        compute_reference_logits(pruned.model, pruned.variables, full.preprocessing(RAW_INPUTS), False), masked, 1e-5
    )


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        (["down"], "is not an edge label"),
        (["layer_1/up_to_1"], "has no edge layer_1/up_to_1"),
        (["layer_1/same_to_1"], "No edge leads to the source"),
        (["layer_1/same_to_0"], "do not reach the output"),
    ],
)
def test_invalid_edge_list_raises_user_error(edges, message):
    with pytest.raises(cnf_jax.UserError, match=message):
        cnf_jax.summarize(cnf_jax.create_model("fabric", layers=2, scales=2, edges=edges), (4, 4, 1))


def test_exit_pools_every_scale_and_omits_later_layers():
    full = create_random_fabric(layers=5, exits=3)
    early, arrays = full.at_exit(3), to_named(full.variables)
    maps = compute_reference_maps(
        full.fabric_spec.topology, full.variables, full.preprocessing(RAW_INPUTS), train=False
    )
    expected = arrays["params/exit_3/bias"][None] + sum(
        y.mean((1, 2)) @ arrays[f"params/exit_3/scale_{node.scale}/kernel"]
        for node, y in maps.items()
        if node.layer == 2
    )
    assert_trees_close(compute_logits(early), expected, 1e-5)
    assert {name.split("/")[1] for name in to_named(early.variables)} == {"stem", "exit_3"} | {
        f"layer_{layer}" for layer in range(3)
    }
    _, updated = jax.eval_shape(
        lambda v: full.model.apply(v, RAW_INPUTS / 255, train=True, mutable=True), full.variables
    )
    assert [logits.shape for logits in updated[EXITS_COLLECTION]["logits"]] == [(3, 2)]
    with pytest.raises(cnf_jax.UserError, match="Choose from 3"):
        full.at_exit(2)
