"""The report of a detector: the average precision per class, precision-recall curves, and the errors per image."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from cnf_jax.data.boxes import CLASS_FIELD, CROWD_FIELD, is_object, remove_unused_slots
from cnf_jax.data.columns import Column
from cnf_jax.plots.boxes import draw_box_comparison
from cnf_jax.plots.precision_recall import draw_precision_recall
from cnf_jax.tasks.detection_metrics import collect_batch, compute_precisions
from cnf_jax.tasks.error_analysis import ErrorAnalysis, Table, create_score_table
from cnf_jax.tasks.tiled_detection import DEFAULT_MIN_SCORE, LABEL_FIELD, SCORE_FIELD

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from PIL.Image import Image

_MIN_IOU = 0.5
_PICTURED_IMAGE_COUNT = 6


class DetectionAnalysis(ErrorAnalysis):
    """Ranks the images by their missed objects and false detections at `DEFAULT_MIN_SCORE`."""

    summary_files = ("per_class.csv",)
    figure_name = "precision_recall"
    picture_files = ("worst_images.png",)
    metric_names = ("ap_per_class", "map50_by_size")

    def create_record(self, prediction: np.ndarray, target: np.ndarray) -> Any:
        return prediction, remove_unused_slots(target)

    def rank_examples(self) -> list[tuple[int, tuple[int, int, int]]]:
        """Returns the index of each image and the result of `count_errors`, with the most errors first."""
        counts = (count_errors(select_confident(found), boxes) for _, (found, boxes) in self.records)
        return sorted(enumerate(counts), key=lambda item: -sum(item[1][1:]))

    def create_example_table(self) -> Table:
        rows = ([self.records[index][0], *counts] for index, counts in self.rank_examples())
        return [["file", "objects", "missed", "false_detections"], *rows]

    def create_summary_tables(self, scores: Mapping[str, Any]) -> list[Table]:
        return [create_score_table("class", scores["ap_per_class"])]

    def draw_figure(self, title: str) -> "Figure":
        detections, boxes = zip(*(record for _, record in self.records), strict=True)
        precisions = compute_precisions([collect_batch(detections, boxes, len(self.output_names))])[0, ..., 0]
        axis_label = "precision at an IoU of 0.5"
        return draw_precision_recall(precisions, precisions.mean(0), self.output_names, title, axis_label, "AP50")

    def draw_pictures(self, inputs: Column) -> list["Image"]:
        cases = []
        for index, (_, missed_count, false_count) in self.rank_examples()[:_PICTURED_IMAGE_COUNT]:
            name, (detections, boxes) = self.records[index]
            caption = f"{missed_count} missed, {false_count} false: {name}"
            cases.append((caption, inputs[index], boxes[is_object(boxes), :CROWD_FIELD], select_confident(detections)))
        return [draw_box_comparison(cases, self.output_names)]


def select_confident(detections: np.ndarray) -> np.ndarray:
    return detections[detections[:, SCORE_FIELD] >= DEFAULT_MIN_SCORE]


def count_errors(detections: np.ndarray, boxes: np.ndarray) -> tuple[int, int, int]:
    """Returns the numbers of objects, missed objects and false detections. `detections` are sorted by falling score."""
    from pycocotools import mask

    is_crowd, is_missed, false_count = ~is_object(boxes), is_object(boxes), 0
    found, true = (np.hstack([each[:, :2], each[:, 2:4] - each[:, :2]]).astype(float) for each in (detections, boxes))
    ious = np.reshape(mask.iou(found, true, is_crowd.tolist()), (len(detections), len(boxes)))
    for overlaps in ious * (detections[:, LABEL_FIELD, None] == boxes[:, CLASS_FIELD]):
        if (overlaps * is_missed).max(initial=0) >= _MIN_IOU:
            is_missed[(overlaps * is_missed).argmax()] = False
        elif (overlaps * is_crowd).max(initial=0) < _MIN_IOU:
            false_count += 1
    return int((~is_crowd).sum()), int(is_missed.sum()), false_count
