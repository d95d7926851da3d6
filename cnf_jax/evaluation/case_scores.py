"""The Dice score and the 95% Hausdorff distance of each volume, on the voxel grid of its own file."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cnf_jax import hosts
from cnf_jax.data.columns import IGNORE, count_classes
from cnf_jax.data.conversion import resize_nearest
from cnf_jax.data.dataset import Examples
from cnf_jax.evaluation.surface_distance import compute_hd95
from cnf_jax.inference.model_spec import ModelSpec
from cnf_jax.tasks.base import Task
from cnf_jax.tasks.error_analysis import Table
from cnf_jax.tasks.metrics import average_defined

_NATIVE_MASK_COLUMN = "native_mask"


class ClassScores(NamedTuple):
    """The scores of one class in one case. They are None if neither mask contains the class."""

    dice: float | None = None
    hd95_mm: float | None = None
    is_unmatched: bool = False  # whether only one of the two masks contains the class


def score_case(
    predicted: np.ndarray, true: np.ndarray, spacing: Sequence[float], class_indices: Sequence[int]
) -> list[ClassScores]:
    """Scores each of `class_indices` in two masks of one shape. Voxels that `true` ignores are removed from both.

    The distance of an unmatched class is the diagonal of the volume, so that omitting a class never improves a mean.
    """
    from scipy import ndimage

    predicted = np.where(true == IGNORE, np.int8(IGNORE), predicted)
    # `find_objects` skips 0, which IGNORE becomes, and finds the bounding boxes of all classes in one pass.
    boxes = [ndimage.find_objects(mask + 1, max(class_indices, default=0) + 1) for mask in (predicted, true)]
    scores = []
    for class_index in class_indices:
        predicted_box, true_box = (mask_boxes[class_index] for mask_boxes in boxes)
        if predicted_box and true_box:
            axis_ranges = zip(predicted_box, true_box, strict=True)
            box = tuple(slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in axis_ranges)
            first, second = predicted[box] == class_index, true[box] == class_index
            dice = 2 * np.count_nonzero(first & second) / (np.count_nonzero(first) + np.count_nonzero(second))
            scores.append(ClassScores(float(dice), compute_hd95(first, second, spacing)))
        elif predicted_box or true_box:
            scores.append(ClassScores(0.0, math.hypot(*np.multiply(true.shape, spacing)), is_unmatched=True))
        else:
            scores.append(ClassScores())
    return scores


def select_background(task: Task, examples: Examples) -> int:
    """Returns `data.background`, or else the most frequent class in the masks of `examples`."""
    background = task.config.get("data", {}).get("background")
    return (
        int(count_classes(examples[task.spec.name], task.output_count).argmax()) if background is None else background
    )


class CaseScorer:
    """Collects the scores of the foreground classes in each of `examples`, in order."""

    def __init__(self, task: Task, examples: Examples) -> None:
        self.task, background = task, select_background(task, examples)
        self._class_names = {index: name for index, name in enumerate(task.spec.output_names) if index != background}
        self._case_names = examples.get("name", range(len(examples["input"])))
        self._cases: list[list[ClassScores]] = []

    def add_batch(self, predictions: Mapping[str, np.ndarray], batch: Examples) -> None:
        for prediction, read_mask in zip(predictions[self.task.spec.name], batch[_NATIVE_MASK_COLUMN], strict=True):
            true, spacing = read_mask()
            predicted = resize_nearest(self.task.reduce_prediction(prediction), true.shape)
            self._cases.append(score_case(predicted, true, spacing, list(self._class_names)))

    def gather_cases(self) -> None:
        """Concatenates the cases of all hosts. Every host must call it."""
        cases_by_host: list[Any] = hosts.gather_values([list(map(tuple, case)) for case in self._cases])
        self._cases = [[ClassScores(*values) for values in case] for cases in cases_by_host for case in cases]

    def extend_scores(self, scores: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the task's `scores` with each class's means over the cases, and their means over the classes."""
        per_class = {}
        for column, name in enumerate(self._class_names.values()):
            cases = [case[column] for case in self._cases]
            per_class[name] = {
                "case_dice": average_defined(case.dice for case in cases),
                "hd95_mm": average_defined(case.hd95_mm for case in cases),
                "unmatched_cases": sum(case.is_unmatched for case in cases),
            }
        means = {key: average_defined(row[key] for row in per_class.values()) for key in ("case_dice", "hd95_mm")}
        background_row = dict.fromkeys((*means, "unmatched_cases"))
        rows = {
            name: scores.get("per_class", {}).get(name, {}) | per_class.get(name, background_row)
            for name in self.task.spec.output_names
        }
        return {name: score for name, score in scores.items() if name != "per_class"} | means | {"per_class": rows}

    def create_table(self) -> Table:
        """Returns a row per case: the means over the classes, and then the scores of each class."""
        keys = ("dice", "hd95_mm")
        table: Table = [["file", *keys, *(f"{key}({name})" for name in self._class_names.values() for key in keys)]]
        for name, case in zip(self._case_names, self._cases, strict=True):
            means = (average_defined(getattr(scores, key) for scores in case) for key in keys)
            table.append([str(name), *means, *(getattr(scores, key) for scores in case for key in keys)])
        return table


def create_case_scorer(model_spec: ModelSpec, examples: Examples) -> CaseScorer | None:
    """Returns a scorer if the model predicts masks, and `examples` has masks on the grids of volume files."""
    task = model_spec.mask_task
    return CaseScorer(task, examples) if task and _NATIVE_MASK_COLUMN in examples else None
