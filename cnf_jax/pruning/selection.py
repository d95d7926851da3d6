"""Selects the edges that pruning keeps, given a score for each edge."""

import heapq
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from cnf_jax.fabric.topology import STEM, Edge, Node, Topology
from cnf_jax.pruning.paths import EdgeValues, compute_negative_log_shares, find_shortest_paths

_MIN_BUDGET_UTILIZATION = 0.9  # a selection that uses less of its budget is retried


class Selection(NamedTuple):
    kept: frozenset[Edge]
    disconnected: frozenset[Edge]  # removed only because they lost their path from the stem or to an output


def select_above_mean(
    topology: Topology, outputs: Collection[Node], scores: EdgeValues, exempt: Collection[Edge] = ()
) -> Selection:
    """Keeps the edges that score at least the mean, as the paper does, and the strongest path to any cut-off output.

    The `exempt` edges are kept at any score, if they lead to an output.
    """
    mean = statistics.fmean(scores.values())
    selected = {edge for edge, score in scores.items() if score >= mean or edge in exempt}
    for output in outputs:
        if not any(edge.target == output for edge in _find_connected_edges(topology, outputs, selected)):
            selected |= _find_shortest_path_edges(topology, compute_negative_log_shares(topology, scores), [output])
    kept = _find_connected_edges(topology, outputs, selected)
    return Selection(kept, frozenset(selected - kept))


def compute_min_cost(topology: Topology, outputs: Collection[Node], costs: EdgeValues) -> float:
    """Returns the smallest budget that `select_within_budget` can meet."""
    return sum(costs[edge] for edge in _find_shortest_path_edges(topology, costs, outputs))


def select_within_budget(
    topology: Topology, outputs: Collection[Node], scores: EdgeValues, costs: EdgeValues, budget: float
) -> Selection:
    """Removes the edges with the lowest score per cost until the rest meet `budget`, then restores those that fit."""

    def sum_kept(values: EdgeValues, selection: Selection) -> float:
        return sum(values[edge] for edge in sorted(selection.kept))

    def select_greedily(protected: set[Edge]) -> tuple[Selection, set[Edge]]:
        kept, disconnected, last_group = _remove_edges_greedily(topology, outputs, scores, costs, budget, protected)
        kept = _restore_edges(kept, topology, scores, costs, budget)
        return Selection(frozenset(kept), frozenset(disconnected - kept)), last_group

    selection, last_group = select_greedily(set())
    if sum_kept(costs, selection) > budget:  # the last remaining path exceeds the budget, so protect the cheapest
        return select_greedily(_find_shortest_path_edges(topology, costs, outputs))[0]
    if sum_kept(costs, selection) < _MIN_BUDGET_UTILIZATION * budget:  # the last group was large, so try smaller ones
        alternative, _ = select_greedily(last_group)
        if sum_kept(costs, alternative) <= budget and sum_kept(scores, alternative) > sum_kept(scores, selection):
            return alternative
    return selection


def _restore_edges(
    kept: set[Edge], topology: Topology, scores: EdgeValues, costs: EdgeValues, budget: float
) -> set[Edge]:
    """Returns `kept` plus the removed edges between its nodes that fit in `budget`, highest score per cost first."""
    kept, nodes = set(kept), {node for edge in kept for node in edge}
    remaining_budget = budget - sum(costs[edge] for edge in kept)
    for edge in sorted(topology.edges - kept, key=lambda edge: (-scores[edge] / costs[edge], edge)):
        if costs[edge] <= remaining_budget and nodes.issuperset(edge):
            kept.add(edge)
            remaining_budget -= costs[edge]
    return kept


class _EdgeGraph:
    """A mutable set of edges, indexed by source and target node."""

    def __init__(self, edges: Iterable[Edge], outputs: Collection[Node]) -> None:
        self.edges, self._outputs = set(edges), outputs
        self._incoming: dict[Node, set[Edge]] = defaultdict(set)
        self._outgoing: dict[Node, set[Edge]] = defaultdict(set)
        for edge in self.edges:
            self._incoming[edge.target].add(edge)
            self._outgoing[edge.source].add(edge)

    def find_removal_group(self, edge: Edge) -> set[Edge] | None:
        """Returns `edge` and the edges that its removal disconnects, or None if it would disconnect an output."""
        group, pending = {edge}, [edge]
        while pending:
            source, target = pending.pop()
            disconnected: set[Edge] = set()
            if self._incoming[target] <= group:
                if target in self._outputs:
                    return None
                disconnected |= self._outgoing[target]
            if self._outgoing[source] <= group and source not in self._outputs:
                disconnected |= self._incoming[source]
            pending += disconnected - group
            group |= disconnected
        return group

    def remove_edges(self, edges: set[Edge]) -> None:
        self.edges -= edges
        for edge in edges:
            self._incoming[edge.target].remove(edge)
            self._outgoing[edge.source].remove(edge)


def _remove_edges_greedily(
    topology: Topology,
    outputs: Collection[Node],
    scores: EdgeValues,
    costs: EdgeValues,
    budget: float,
    protected: set[Edge],
) -> tuple[set[Edge], set[Edge], set[Edge]]:
    """Returns the remaining edges, the disconnected edges, and the group that was removed last.

    Each edge is ranked by the score per cost of its removal group, so a node's last input includes the node's outputs.
    """
    graph = _EdgeGraph(_find_connected_edges(topology, outputs, topology.edges), outputs)
    disconnected, total_cost = set(topology.edges - graph.edges), sum(costs[edge] for edge in graph.edges)
    queue = sorted((scores[edge] / costs[edge], edge) for edge in graph.edges)
    last_group: set[Edge] = set()
    while total_cost > budget and queue:
        queued_ratio, edge = heapq.heappop(queue)
        if edge not in graph.edges or (group := graph.find_removal_group(edge)) is None or group & protected:
            continue
        group_cost = sum(costs[member] for member in group)
        ratio = sum(scores[member] for member in sorted(group)) / group_cost
        if ratio > queued_ratio:  # the group has grown since the edge was queued
            heapq.heappush(queue, (ratio, edge))
            continue
        graph.remove_edges(group)
        disconnected |= group - {edge}
        total_cost, last_group = total_cost - group_cost, group
    return graph.edges, disconnected, last_group


def _find_connected_edges(topology: Topology, outputs: Collection[Node], edges: Collection[Edge]) -> frozenset[Edge]:
    """Returns the members of `edges` that lie on a path from the stem to an output."""
    reachable, reaches_output = {STEM}, set(outputs)
    ordered = [edge for incoming in topology.incoming.values() for edge in incoming if edge in edges]
    for forward, backward in zip(ordered, reversed(ordered), strict=True):
        if forward.source in reachable:
            reachable.add(forward.target)
        if backward.target in reaches_output:
            reaches_output.add(backward.source)
    return frozenset(edge for edge in ordered if edge.source in reachable and edge.target in reaches_output)


def _find_shortest_path_edges(topology: Topology, lengths: EdgeValues, outputs: Iterable[Node]) -> set[Edge]:
    return {edge for output in outputs for edge in find_shortest_paths(topology, lengths, output)[0][1]}
