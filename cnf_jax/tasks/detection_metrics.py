"""The average precision of detections, as pycocotools computes it."""

import contextlib
import functools
import io
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from cnf_jax.data.boxes import FIELD_COUNT, remove_unused_slots
from cnf_jax.tasks.metrics import METRICS, Metric

SIZE_NAMES = ("small", "medium", "large")  # COCO's ranges of area, which are divided at 32² and 96² pixels
_COCO_MAX_DETECTIONS = 100


DetectionBatch = tuple[list[np.ndarray], list[np.ndarray], int]  # detections and boxes per image; the class count


def collect_batch(
    predictions: Iterable[np.ndarray], targets: Iterable[np.ndarray], class_count: int = 0
) -> DetectionBatch:
    return list(predictions), list(map(remove_unused_slots, targets)), class_count


def compute_precisions(batches: Sequence[DetectionBatch]) -> np.ndarray:
    """Returns the precision as [IoU threshold, recall, class, all sizes or one of `SIZE_NAMES`]. -1 is undefined.

    COCO's limit of 100 detections per image and class is raised for data with more objects than that in an image.
    """
    detections = tuple(rows.astype(np.float32).tobytes() for images, _, _ in batches for rows in images)
    boxes = tuple(rows.astype(np.float32).tobytes() for _, images, _ in batches for rows in images)
    return _run_coco_evaluation(detections, boxes, batches[0][2])


@functools.lru_cache(maxsize=1)  # the metrics of one evaluation share the result
def _run_coco_evaluation(detections: tuple[bytes, ...], boxes: tuple[bytes, ...], class_count: int) -> np.ndarray:
    from pycocotools.cocoeval import COCOeval

    with contextlib.redirect_stdout(io.StringIO()):
        truth = _create_coco_index(boxes, ("category_id", "iscrowd"), class_count)
        evaluator = COCOeval(truth, _create_coco_index(detections, ("score", "category_id"), class_count), "bbox")
        max_count = max(map(len, truth.imgToAnns.values()), default=0)
        evaluator.params.maxDets = [2 * max_count if max_count > _COCO_MAX_DETECTIONS else _COCO_MAX_DETECTIONS]
        evaluator.evaluate()
        evaluator.accumulate()
    return evaluator.eval["precision"][..., 0]


def _create_coco_index(images: Sequence[bytes], field_names: tuple[str, str], class_count: int) -> Any:
    """`images` are float32 rows of the four corners and the two fields in `field_names`."""
    from pycocotools.coco import COCO

    arrays = (np.frombuffer(image, np.float32).reshape(-1, FIELD_COUNT) for image in images)
    rows = ((image_id, row) for image_id, array in enumerate(arrays) for row in array.tolist())
    index = COCO()
    index.dataset = {
        "images": [{"id": image_id} for image_id in range(len(images))],
        "categories": [{"id": class_index} for class_index in range(class_count)],
        "annotations": [
            {"id": box_id, "image_id": image_id, "bbox": [x, y, right - x, bottom - y], "iscrowd": 0}
            | {"area": (right - x) * (bottom - y), **dict(zip(field_names, fields, strict=True))}
            for box_id, (image_id, (x, y, right, bottom, *fields)) in enumerate(rows, start=1)
        ],
    }
    index.createIndex()
    return index


def average_precisions(precisions: np.ndarray) -> float | None:
    """Returns the mean of a part of the result of `compute_precisions`, or None if it has no objects."""
    return float(defined.mean()) if (defined := precisions[precisions >= 0]).size else None


def compute_class_scores(precisions: np.ndarray) -> list[dict[str, float | None]]:
    return [
        {"ap50": average_precisions(each[0]), "ap50_95": average_precisions(each)}
        for each in np.moveaxis(precisions[..., 0], -1, 0)
    ]


def compute_size_scores(precisions: np.ndarray) -> dict[str, float | None]:
    return {name: average_precisions(precisions[0, ..., 1 + index]) for index, name in enumerate(SIZE_NAMES)}


def _register_metric(name: str, compute_score: Callable[[np.ndarray], Any], is_per_output: bool = False) -> None:
    def finish(batches: list[DetectionBatch]) -> Any:
        return compute_score(compute_precisions(batches))

    METRICS.register(name, Metric(collect_batch, finish, is_per_output=is_per_output, task_name="detection"))


_register_metric("map50_95", lambda precisions: average_precisions(precisions[..., 0]))
_register_metric("map50", lambda precisions: average_precisions(precisions[0, ..., 0]))
_register_metric("map50_by_size", compute_size_scores)
_register_metric("ap_per_class", compute_class_scores, is_per_output=True)
