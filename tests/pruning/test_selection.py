import itertools
import math

import numpy as np
import pytest

from cnf_jax.fabric.topology import STEM, Node, Topology, create_trellis_edges, parse_edge
from cnf_jax.pruning import selection
from cnf_jax.pruning.paths import compute_negative_log_shares, find_shortest_paths


def create_topology(layers, scales, output_scales):
    topology = Topology((16, 16, 1), (4,) * scales, create_trellis_edges(layers, scales, output_scales[0]))
    return topology, [Node(layers - 1, scale) for scale in output_scales]


def create_random_scores(topology, seed):
    samples = np.random.RandomState(seed).lognormal(0, 2, len(topology.edges))
    return dict(zip(sorted(topology.edges), samples.tolist(), strict=True))


def list_all_paths(edges, node):
    if node == STEM:
        return [()]
    return [(*path, edge) for edge in edges if edge.target == node for path in list_all_paths(edges, edge.source)]


def find_edges_on_paths(edges, outputs):
    return {edge for output in outputs for path in list_all_paths(edges, output) for edge in path}


TOPOLOGIES = [
    create_topology(4, 3, [2]),
    create_topology(3, 4, [0]),
    create_topology(3, 3, [0, 2]),
    create_topology(2, 1, [0]),
]


@pytest.mark.parametrize(("topology", "outputs"), TOPOLOGIES)
@pytest.mark.parametrize("seed", range(3))
def test_shortest_paths_match_brute_force(topology, outputs, seed):
    scores = create_random_scores(topology, seed)

    def compute_share(path):
        return math.prod(scores[e] / sum(scores[other] for other in topology.incoming[e.target]) for e in path)

    expected = sorted(list_all_paths(topology.edges, outputs[0]), key=compute_share, reverse=True)
    assert sum(map(compute_share, expected)) == pytest.approx(1)
    for count in (1, 7, 1000):
        actual = find_shortest_paths(topology, compute_negative_log_shares(topology, scores), outputs[0], count)
        assert [path for _, path in actual] == expected[:count]
        assert [math.exp(-length) for length, _ in actual] == pytest.approx(
            [compute_share(path) for path in expected[:count]]
        )


@pytest.mark.parametrize(("topology", "outputs"), TOPOLOGIES)
def test_selection_meets_every_budget_and_is_connected(topology, outputs):
    multiply_add_costs = {edge: topology.get_edge_geometry(edge).multiply_adds for edge in topology.edges}
    for costs, seed in itertools.product([dict.fromkeys(topology.edges, 1), multiply_add_costs], range(5)):
        min_cost = selection.compute_min_cost(topology, outputs, costs)
        for budget in np.linspace(min_cost, sum(costs.values()), 8):
            kept, disconnected = selection.select_within_budget(
                topology, outputs, create_random_scores(topology, seed), costs, budget
            )
            assert sum(costs[edge] for edge in kept) <= budget
            assert kept == find_edges_on_paths(kept, outputs) and {edge.target for edge in kept} >= set(outputs)
            assert not kept & disconnected
        assert kept == topology.edges


def test_budget_keeps_the_highest_scoring_edges():
    topology, outputs = TOPOLOGIES[0]
    expected = {edge for path in list_all_paths(topology.edges, outputs[0])[::9] for edge in path}
    scores = {edge: 100.0 if edge in expected else 1.0 for edge in topology.edges}
    assert (
        selection.select_within_budget(topology, outputs, scores, dict.fromkeys(scores, 1), len(expected)).kept
        == expected
    )


def test_outputs_of_a_node_without_inputs_are_reported_as_disconnected():
    topology, outputs = create_topology(3, 2, [1])
    weak_edges = {parse_edge("layer_1/same_to_0"), parse_edge("layer_1/up_to_0")}
    kept, disconnected = selection.select_above_mean(
        topology, outputs, {e: float(e not in weak_edges) for e in topology.edges}
    )
    assert {edge.label for edge in disconnected} == {"layer_2/same_to_0", "layer_2/down_to_1"}
    assert kept == topology.edges - weak_edges - disconnected


def test_mean_threshold_keeps_the_output_connected():
    topology, outputs = TOPOLOGIES[0]
    scores = {edge: 0.001 if edge.target == outputs[0] else 1.0 for edge in topology.edges}
    kept = selection.select_above_mean(topology, outputs, scores).kept
    assert sum(edge.target == outputs[0] for edge in kept) == 1 and kept == find_edges_on_paths(kept, outputs)
