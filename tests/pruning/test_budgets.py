import numpy as np
import pytest

import cnf_jax
from cnf_jax.pruning.budgets import PruningBudget
from tests.pruning.random_fabrics import create_random_fabric, select_edge_labels


@pytest.mark.parametrize("kind", ["multiply_adds", "parameters"])
def test_pruned_summary_meets_the_budget(kind):
    full = create_random_fabric(channels=16)
    pruned = full.with_edges(select_edge_labels(full, PruningBudget(kind, 0.4)))
    before, after = (getattr(cnf_jax.summarize(trained.model, trained.input_shape), kind) for trained in (full, pruned))
    assert 0.25 < after / before <= 0.4


@pytest.mark.parametrize(
    ("budget", "message"),
    [
        (("keep", 33.5), "a fraction up to 1"),
        (("keep", "most"), "a fraction up to 1"),
        (("keep", 0), "a fraction up to 1"),
        (("keep", 0.01), "cheapest path takes 3,"),
        (("parameters", 10**9), "within that range"),
        (("path", 999), "has only"),
    ],
)
def test_invalid_or_infeasible_budget_raises_user_error(budget, message):
    with pytest.raises(cnf_jax.UserError, match=message):
        PruningBudget(*budget).validate_for_model(create_random_fabric())


@pytest.mark.parametrize("budget", [("keep", "mean"), ("keep", 0.5), ("path", 1)])
def test_invalid_scores_raise_user_error_and_zero_scores_keep_a_path(budget):
    full = create_random_fabric()
    zeros = {edge.label: 0.0 for edge in full.fabric_spec.topology.edges}
    for score in (np.nan, np.inf, -1):
        with pytest.raises(cnf_jax.UserError, match="score of layer_2/same_to_1"):
            PruningBudget(*budget).select_edges(full, zeros | {"layer_2/same_to_1": score})
    kept = {edge.label for edge in PruningBudget(*budget).select_edges(full, zeros).kept}
    assert cnf_jax.summarize(full.model.clone(edges=kept, scales=3), full.input_shape).paths >= 1
    assert sum(path.share for path in cnf_jax.strongest_paths(full, 1000, zeros)) == pytest.approx(1)
    with pytest.raises(cnf_jax.UserError, match="no score for"):
        cnf_jax.strongest_paths(full, 1, {})
