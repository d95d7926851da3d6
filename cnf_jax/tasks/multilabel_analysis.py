"""The report of a multi-label model: the scores per class, precision-recall curves, and the errors per example."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cnf_jax.plots.precision_recall import draw_precision_recall
from cnf_jax.tasks.error_analysis import ErrorAnalysis, Table, create_score_table
from cnf_jax.tasks.multilabel_metrics import (
    apply_thresholds,
    compute_average_precisions,
    compute_cross_entropies,
    iterate_classes,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CURVE_POINT_COUNT = 501


def format_label_list(class_names: Sequence[str], is_listed: np.ndarray) -> str:
    return ";".join(itertools.compress(class_names, is_listed))


class MultilabelAnalysis(ErrorAnalysis):
    """Ranks the examples by their number of missed and false labels, and then by their loss."""

    summary_files = ("per_class.csv",)
    figure_name = "precision_recall"
    metric_names = ("per_class",)

    def __init__(self, output_names: Sequence[str], example_names: Sequence[Any], thresholds: Sequence[float]) -> None:
        super().__init__(output_names, example_names)
        self._thresholds = thresholds

    def create_record(self, prediction: np.ndarray, target: np.ndarray) -> Any:
        return prediction, target

    def create_example_table(self) -> Table:
        probabilities, targets = self._stack_records()
        is_true, is_predicted = targets == 1, apply_thresholds(probabilities, self._thresholds)
        is_missed, is_false = is_true & ~is_predicted, (targets == 0) & is_predicted
        losses = compute_cross_entropies(probabilities, targets)
        table: Table = [["file", "true", "predicted", "missed", "false_positives", "loss"]]
        for index in np.lexsort((-losses, -(is_missed | is_false).sum(1))):
            masks = (mask[index] for mask in (is_true, is_predicted, is_missed, is_false))
            label_lists = (format_label_list(self.output_names, mask) for mask in masks)
            table.append([self.records[index][0], *label_lists, f"{abs(losses[index]):.6g}"])
        return table

    def create_summary_tables(self, scores: Mapping[str, Any]) -> list[Table]:
        return [create_score_table("class", scores["per_class"])]

    def draw_figure(self, title: str) -> "Figure":
        batches = [self._stack_records()]
        precisions = np.stack(list(itertools.starmap(_sample_precisions, iterate_classes(batches))), axis=1)
        scores = np.array(compute_average_precisions(batches), float)
        return draw_precision_recall(precisions, scores, self.output_names, title, "precision", "AP")

    def _stack_records(self) -> tuple[np.ndarray, np.ndarray]:
        probabilities, targets = zip(*(record for _, record in self.records), strict=True)
        return np.stack(probabilities), np.stack(targets)


def _sample_precisions(is_positive: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Returns the precision at the highest threshold that reaches each of evenly spaced recalls, or -1 if undefined."""
    from sklearn.metrics import precision_recall_curve

    if not is_positive.any():
        return np.full(_CURVE_POINT_COUNT, -1.0)
    precisions, recalls = (values[-2::-1] for values in precision_recall_curve(is_positive, probabilities)[:2])
    return precisions[np.searchsorted(recalls, np.linspace(0, 1, _CURVE_POINT_COUNT))]
