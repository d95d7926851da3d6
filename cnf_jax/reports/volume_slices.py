"""The figure of slices of the first volumes of a split, with their true and predicted targets."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from cnf_jax.data.anisotropy import get_spacing
from cnf_jax.data.columns import IGNORE
from cnf_jax.data.dataset import Examples, select_examples
from cnf_jax.evaluation.case_scores import select_background
from cnf_jax.inference.predictor import Predictions
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.plots.slices import VolumePanels, draw_volume_panels, hide_background, render_planes
from cnf_jax.tasks.base import Task

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_VOLUME_COUNT = 6


def draw_volume_slices(trained: TrainedModel, examples: Examples, precision: str) -> "Figure":
    """Predicts the first of the converted, 3-D `examples`, and draws three orthogonal slices of each."""
    mask_task, class_names = trained.mask_task, {}
    if mask_task:
        background = select_background(mask_task, examples)
        class_names = {index: name for index, name in enumerate(mask_task.spec.output_names) if index != background}
    examples, rows = select_examples(examples, slice(_VOLUME_COUNT)), []
    for row, predictions in enumerate(_predict_examples(trained, examples, precision)):
        caption_lines, masks = [str(examples["name"][row]) if "name" in examples else f"example {row}"], {}
        for name, task in trained.tasks.items():
            if task is mask_task:
                masks["true"] = hide_background(examples[name][row], background)
                masks["predicted"] = hide_background(task.reduce_prediction(predictions[name]), background)
            elif not task.spec.is_per_pixel:
                caption_lines += _format_labels(task, examples[name][row], predictions[name])
        images = render_planes(examples["input"][row], masks, get_spacing(trained.file_intake))
        rows.append(VolumePanels(caption_lines, images))
    return draw_volume_panels(rows, class_names)


def _predict_examples(trained: TrainedModel, examples: Examples, precision: str) -> Iterator[Predictions]:
    for _, batch in trained.create_predictor(precision, None).predict_column(examples["input"]):
        yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))


def _format_labels(task: Task, target: np.ndarray, prediction: np.ndarray) -> list[str]:
    if task.has_classes and not np.ndim(target):
        names = task.spec.output_names
        true, predicted = "ignored" if target == IGNORE else names[target], names[prediction.argmax()]
    else:
        true, predicted = (", ".join(f"{value:.3g}" for value in np.ravel(each)) for each in (target, prediction))
    return [f"true: {true}", f"predicted: {predicted}"]
