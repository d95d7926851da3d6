"""Pruning budgets, and the comparison of a fabric's costs before and after pruning."""

import dataclasses
import math
import numbers
from collections import Counter
from collections.abc import Mapping
from typing import Any

from cnf_jax.errors import UserError, require_count
from cnf_jax.fabric.topology import Edge, parse_edge
from cnf_jax.inference.subnetworks import get_output_nodes
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.models.encoder_fabric import EncoderFabric
from cnf_jax.models.summary import summarize
from cnf_jax.pruning.paths import MAX_PATHS, parse_scores, strongest_paths
from cnf_jax.pruning.selection import Selection, compute_min_cost, select_above_mean, select_within_budget


@dataclasses.dataclass(frozen=True)
class PruningBudget:
    """The target size of a pruned fabric.

    Attributes:
        kind: "keep" (a number of edges), "multiply_adds", "parameters" or "path".
        amount: A fraction of the model's total if it is at most 1, and otherwise a count. For "path", it is the
            path's rank. For "keep", it may be "mean", which keeps the edges that score at least the mean.
    """

    kind: str
    amount: Any

    def __post_init__(self) -> None:
        if self.is_mean_threshold:
            return
        is_number = isinstance(self.amount, numbers.Real) and not isinstance(self.amount, bool)
        if self.kind == "path":
            require_count("path", self.amount, 1, MAX_PATHS)
        elif not (is_number and (0 < self.amount <= 1 or (self.amount > 1 and self.amount % 1 == 0))):
            raise UserError(f"{self.kind} must be a fraction up to 1, such as 0.25, or a count, not {self.amount!r}.")
        # JSON cannot serialize NumPy scalars.
        object.__setattr__(self, "amount", float(self.amount) if self.amount % 1 else int(self.amount))

    @property
    def is_mean_threshold(self) -> bool:
        return (self.kind, self.amount) == ("keep", "mean")

    def validate_for_model(self, trained: TrainedModel) -> None:
        """Raises UserError if `trained` cannot meet this budget. It needs no scores, so it can precede measurement."""
        self.select_edges(trained, {edge.label: 1.0 for edge in trained.fabric_spec.topology.edges})

    def select_edges(self, trained: TrainedModel, scores: Mapping[str, float]) -> Selection:
        """Selects the edges of `trained` that meet this budget, given `scores` by edge label."""
        topology, outputs = trained.fabric_spec.topology, get_output_nodes(trained)
        edge_scores = parse_scores(topology, scores)
        if self.is_mean_threshold:
            # A node of the first layer has one incoming edge, whose removal would also remove its lateral input.
            exempt = topology.layer_groups[0].edges if isinstance(trained.model, EncoderFabric) else ()
            return select_above_mean(topology, outputs, edge_scores, exempt)
        if self.kind != "path":
            return select_within_budget(topology, outputs, edge_scores, *self._compute_edge_budget(trained))
        paths = strongest_paths(trained, self.amount, scores)
        if len(paths) < self.amount:
            raise UserError(f"path is {self.amount:,}, but this fabric has only {len(paths):,} path(s). Lower path.")
        return Selection(frozenset(map(parse_edge, paths[-1].edges)), frozenset())

    def _compute_edge_budget(self, trained: TrainedModel) -> tuple[dict[Edge, float], float]:
        """Returns each edge's cost, and the budget that remains for edges after the stem, the heads and the norms."""
        fabric_spec, edges = trained.fabric_spec, trained.fabric_spec.topology.edges
        if self.kind == "keep":
            costs, total, unit = dict.fromkeys(edges, 1.0), len(edges), "edges"
        elif self.kind == "parameters" and (fabric_spec.share_scales or trained.options["edge"] != "convolution"):
            raise UserError(
                "A parameters budget needs one kernel per edge, but this fabric has share_scales or a custom edge. "
                "Use a multiply_adds budget."
            )
        else:
            cost_attribute = "weight_count" if self.kind == "parameters" else self.kind
            costs = {edge: getattr(fabric_spec.get_edge_geometry(edge), cost_attribute) for edge in edges}
            total, unit = getattr(summarize(trained.model, trained.input_shape), self.kind), self.kind.replace("_", "-")
        requested = self.amount if self.amount > 1 else math.floor(self.amount * total + 1e-6)
        fixed_cost = total - sum(costs.values())
        minimum = fixed_cost + compute_min_cost(fabric_spec.topology, get_output_nodes(trained), costs)
        if not minimum <= requested <= total:
            raise UserError(
                f"This fabric has {total:,} {unit}, and its cheapest path takes {minimum:,.0f}, a fraction of "
                f"{math.ceil(1000 * minimum / total) / 1000}. Set {self.kind} within that range, not {self.amount:,}."
            )
        return costs, requested - fixed_cost


def compare_costs(full: TrainedModel, pruned: TrainedModel) -> dict[str, dict[str, int]]:
    """Returns the counts before and after pruning: the totals, and the edges by kind and by target scale."""

    def count_costs(trained: TrainedModel) -> Counter[str]:
        topology, summary = trained.fabric_spec.topology, summarize(trained.model, trained.input_shape)
        totals = {"edges": len(topology.edges), "nodes": len(topology.nodes)}
        totals |= {"parameters": summary.parameters, "multiply_adds": summary.multiply_adds}
        kind_keys = sorted(f"{edge.kind}_edges" for edge in topology.edges)
        scale_keys = [f"edges_to_scale_{scale}" for scale in sorted(edge.target.scale for edge in topology.edges)]
        return Counter(totals) + Counter(kind_keys) + Counter(scale_keys)

    before, after = count_costs(full), count_costs(pruned)
    return {name: {"before": count, "after": after[name]} for name, count in before.items()}
