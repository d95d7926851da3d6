"""Tables and a figure that show which examples a model predicts worst."""

import abc
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from cnf_jax.data.columns import Column
from cnf_jax.errors import UserError
from cnf_jax.plots.regression import draw_predicted_against_true

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from PIL.Image import Image

Table = list[list[Any]]
"""Rows of cells. The first row is the header."""


class ErrorAnalysis(abc.ABC):
    """Keeps a small record of each scored example, and creates a report from the records."""

    summary_files: ClassVar[tuple[str, ...]]  # one for each of `create_summary_tables`
    figure_name: ClassVar[str]
    picture_files: ClassVar[tuple[str, ...]] = ()  # one for each of `draw_pictures`
    metric_names: ClassVar[tuple[str, ...]]  # the scores that `create_summary_tables` needs

    def __init__(self, output_names: Sequence[str], example_names: Sequence[Any]) -> None:
        self.output_names, self._example_names = output_names, example_names
        self.records: list[tuple[str, Any]] = []

    def add_batch(self, rows: slice, predictions: np.ndarray, targets: np.ndarray) -> None:
        for name, prediction, target in zip(self._example_names[rows], predictions, targets, strict=True):
            if (record := self.create_record(prediction, target)) is not None:
                self.records.append((str(name), record))

    @abc.abstractmethod
    def create_record(self, prediction: np.ndarray, target: np.ndarray) -> Any:
        """Returns what the report needs of one example, or None if the example is ignored."""

    @abc.abstractmethod
    def create_example_table(self) -> Table:
        """Returns a row per example, with the worst first."""

    @abc.abstractmethod
    def create_summary_tables(self, scores: Mapping[str, Any]) -> list[Table]: ...

    @abc.abstractmethod
    def draw_figure(self, title: str) -> "Figure": ...

    def draw_pictures(self, inputs: Column) -> list["Image"]:
        """Returns pictures of the worst examples. `inputs` are those of all scored examples."""
        return []


class ValueErrorAnalysis(ErrorAnalysis):
    """Compares predicted and true values, and ranks the examples by their error in standard deviations."""

    summary_files = ("per_value.csv",)
    figure_name = "predicted_against_true"
    metric_names = ("per_value",)

    def create_record(self, prediction: np.ndarray, target: np.ndarray) -> Any:
        if np.size(prediction) != np.size(target):
            raise UserError("This task's predictions and targets differ in shape. Implement create_error_analysis.")
        return np.stack([np.ravel(target), np.ravel(prediction)])

    def create_example_table(self) -> Table:
        targets, predictions = self._stack_records()
        std = targets.std(0)
        errors = np.abs((predictions - targets) / np.where(std > 0, std, 1)).mean(1)
        header = [f"{kind}({name})" for name in self.output_names for kind in ("true", "predicted")]
        ranked_records = (self.records[index] for index in np.argsort(-errors, kind="stable"))
        return [["file", *header], *([name, *values.T.ravel()] for name, values in ranked_records)]

    def create_summary_tables(self, scores: Mapping[str, Any]) -> list[Table]:
        return [create_score_table("value", scores["per_value"])]

    def draw_figure(self, title: str) -> "Figure":
        targets, predictions = self._stack_records()
        return draw_predicted_against_true(targets, predictions, self.output_names, title)

    def _stack_records(self) -> np.ndarray:
        return np.stack([values for _, values in self.records], axis=1)


def create_score_table(title: str, scores: Mapping[str, Mapping[str, Any]]) -> Table:
    """Returns a row for each class or value in `scores`. `title` is the header of the first column."""
    return [[title, *next(iter(scores.values()))], *([name, *row.values()] for name, row in scores.items())]
