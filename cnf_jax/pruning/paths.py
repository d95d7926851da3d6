"""Finds paths of edges from the stem to the output of a fabric. Each path is an ordinary CNN."""

import heapq
import math
from collections.abc import Mapping
from typing import NamedTuple

from cnf_jax.errors import UserError, require_count
from cnf_jax.fabric.strengths import compute_strengths
from cnf_jax.fabric.topology import STEM, Edge, Node, Topology
from cnf_jax.inference.subnetworks import get_output_nodes
from cnf_jax.inference.trained_model import TrainedModel

MAX_PATHS = 1000

EdgeValues = Mapping[Edge, float]


class FabricPath(NamedTuple):
    edges: tuple[str, ...]  # the edge labels, in order from the stem
    share: float  # the shares of all paths sum to 1


def strongest_paths(
    trained: TrainedModel, count: int = 1, scores: Mapping[str, float] | None = None
) -> list[FabricPath]:
    """Finds the paths with the largest shares in a fabric that has one output.

    An edge's share is its score divided by the total score of the edges into its target, so it does not depend on the
    scale that batch norm removes. A path's share is the product of the shares of its edges.

    Args:
        trained: A fabric that `cnf_jax.load` returned.
        count: The maximum number of paths, from 1 to 1,000.
        scores: A finite, non-negative score for each edge, by label. By default, the edge strengths.

    Returns:
        The paths, strongest first. Each has `edges`, the labels in order from the stem, and `share`.

    Examples:
        >>> import cnf_jax
        >>> best, second = cnf_jax.strongest_paths(cnf_jax.load("mnist_dense"), count=2)
        >>> 1 >= best.share >= second.share > 0
        True
    """
    require_count("count", count, 1, MAX_PATHS)
    topology, outputs = trained.fabric_spec.topology, get_output_nodes(trained)
    if len(outputs) > 1:
        raise UserError(
            f"A path leads to one output, but this fabric has {len(outputs)} outputs. Prune it to a budget."
        )
    if scores is None:
        strengths = compute_strengths(trained.fabric_spec, trained.variables["params"])
        scores = {edge.label: strength for edge, strength in strengths.items()}
    lengths = compute_negative_log_shares(topology, parse_scores(topology, scores))
    paths = find_shortest_paths(topology, lengths, outputs[0], count)
    return [FabricPath(tuple(edge.label for edge in edges), math.exp(-length)) for length, edges in paths]


def parse_scores(topology: Topology, scores: Mapping[str, float]) -> dict[Edge, float]:
    """Validates `scores`, which are keyed by label, and returns them by edge. A NaN would make rankings arbitrary."""
    for edge in sorted(topology.edges):
        if edge.label not in scores:
            raise UserError(f"scores has no score for {edge.label}. Pass one score per edge, keyed by its label.")
        if not 0 <= scores[edge.label] < math.inf:
            raise UserError(
                f"The score of {edge.label} is {scores[edge.label]}; expected a finite number of 0 or more. "
                "If it was measured, check that the model's predictions are finite."
            )
    return {edge: scores[edge.label] for edge in topology.edges}


def compute_negative_log_shares(topology: Topology, scores: EdgeValues) -> dict[Edge, float]:
    """Returns the negative logarithm of each edge's share. With these lengths, the strongest path is the shortest."""
    totals = {node: sum(scores[edge] for edge in edges) for node, edges in topology.incoming.items()}

    def compute_length(edge: Edge) -> float:
        if not totals[edge.target]:  # all scores into this node are 0, so its edges get equal shares
            return math.log(len(topology.incoming[edge.target]))
        return math.log(totals[edge.target] / scores[edge]) if scores[edge] else math.inf

    return {edge: compute_length(edge) for edge in scores}


def find_shortest_paths(
    topology: Topology, lengths: EdgeValues, output: Node, count: int = 1
) -> list[tuple[float, tuple[Edge, ...]]]:
    """Returns the length and the edges of the `count` shortest paths to `output`, by dynamic programming."""
    # For each node's shortest paths: the length, the last edge, and the rank of the path to that edge's source.
    shortest: dict[Node, list[tuple[float, Edge, int]]] = {}

    def list_lengths(node: Node) -> list[float]:
        return [0.0] if node == STEM else [length for length, _, _ in shortest[node]]

    for node, edges in topology.incoming.items():
        candidates = (
            (length + lengths[edge], edge, rank)
            for edge in edges
            for rank, length in enumerate(list_lengths(edge.source))
        )
        shortest[node] = heapq.nsmallest(count, candidates)

    def reconstruct_path(node: Node, rank: int) -> tuple[Edge, ...]:
        path = []
        while node != STEM:
            _, edge, rank = shortest[node][rank]
            path.append(edge)
            node = edge.source
        return tuple(reversed(path))

    return [(length, reconstruct_path(output, rank)) for rank, length in enumerate(list_lengths(output))]
