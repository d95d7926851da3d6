"""Tests the strength and the importance of edges, and the penalty that weakens expensive edges."""

import jax
import numpy as np
import optax
import pytest

import cnf_jax
from cnf_jax.fabric.naming import to_named
from cnf_jax.fabric.strengths import compute_strengths
from cnf_jax.fabric.topology import parse_edge
from cnf_jax.pruning.importance import add_edge_gates
from cnf_jax.training.optimizers import create_edge_cost_penalty
from tests.pruning.random_fabrics import RAW_INPUTS, create_gates, create_random_fabric


def test_strength_excludes_padding_taps_and_clipped_band_entries():
    full = create_random_fabric(connectivity="sparse", channels=4)
    kernel = to_named(full.variables)["params/layer_2/edges/same_to_2/kernel"]
    valid_weights = kernel[1, 1].ravel()[1:-1]  # the center tap, without the two clipped corners
    actual = compute_strengths(full.fabric_spec, full.variables["params"])[parse_edge("layer_2/same_to_2")]
    assert actual == pytest.approx(np.mean(valid_weights**2), rel=1e-5)


def test_importance_matches_finite_difference_fisher_information():
    full = create_random_fabric(layers=2)
    actual = cnf_jax.importances(full, [RAW_INPUTS] * 400, "float32")
    apply, step = jax.jit(full.model.apply), 1e-3
    before = np.float64(
        apply(add_edge_gates(full.variables, create_gates(full, lambda _: 1)), full.preprocessing(RAW_INPUTS))
    )
    for label in actual:
        perturbed = add_edge_gates(
            full.variables, create_gates(full, lambda other, label=label: 1 - step * (other == label))
        )
        slopes = (np.float64(apply(perturbed, full.preprocessing(RAW_INPUTS))) - before) / step
        probabilities = np.exp(before) / np.exp(before).sum(-1, keepdims=True)
        fisher = ((probabilities * slopes**2).sum(-1) - (probabilities * slopes).sum(-1) ** 2).mean()
        assert actual[label] == pytest.approx(fisher, rel=0.2, abs=1e-7)
    assert max(actual.values()) > 1e-4


def test_penalty_shrinks_kernel_norms_in_proportion_to_cost():
    full = create_random_fabric()
    params, penalty = full.variables["params"], create_edge_cost_penalty(full.fabric_spec, optax.constant_schedule(0.1))
    updates, _ = jax.jit(penalty.update)(jax.tree.map(np.zeros_like, params), penalty.init(params), params)
    norm_changes = {name: np.linalg.norm(change) for name, change in to_named(updates).items()}
    assert norm_changes["layer_2/edges/same_to_0/kernel"] == pytest.approx(0.1)
    assert norm_changes["layer_1/edges/down_to_1/kernel"] == pytest.approx(0.1 / 4)
    assert norm_changes["stem/kernel"] == norm_changes["layer_2/norms/scale_0/scale"] == 0
