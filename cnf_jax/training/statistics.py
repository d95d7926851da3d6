"""Measures the properties of a data set from which config keys are inferred."""

import math
from collections.abc import Iterable

import numpy as np

from cnf_jax.data.anisotropy import get_spacing
from cnf_jax.data.columns import Column, count_classes, get_common_shape, get_example_shapes
from cnf_jax.data.dataset import Dataset
from cnf_jax.tasks.base import DatasetStatistics, Task
from cnf_jax.zoo.input_specs import sample_examples

_MASK_SAMPLE_COUNT, _PHOTO_SAMPLE_COUNT = 16, 8
_MIN_PHOTO_SIDE = 32
_MIN_DISTINCT_COLOR_FRACTION = 0.25  # of the sampled pixels; drawings and diagrams have fewer colors
_MIN_CHROMA = 4  # the mean range of a pixel's three channels, in 8-bit levels


def compute_statistics(task: Task, dataset: Dataset) -> DatasetStatistics:
    inputs, targets = dataset.train["input"], dataset.train[task.spec.name]
    shapes = [get_common_shape(examples["input"]) for examples in dataset.splits.values()]
    has_masks = task.spec.is_per_pixel and task.has_classes
    masks = targets[:: math.ceil(len(inputs) / _MASK_SAMPLE_COUNT)] if has_masks else ()  # read one at a time
    return DatasetStatistics(
        task.spec.is_per_pixel,
        example_count=len(inputs),
        median_size=tuple(np.median(get_example_shapes(inputs)[:, :-1], axis=0).astype(int).tolist()),
        class_counts=tuple(count_classes(targets, task.output_count).tolist()) if task.has_classes else (),
        has_mixed_sizes=None in shapes or len(set(shapes)) > 1,
        is_audio=dataset.intake is not None and dataset.intake.kind == "audio",
        spacing=get_spacing(dataset.intake),
        run_lengths=measure_run_lengths(masks, task.output_count),
        validation_count=len(dataset.validation["input"]) if dataset.validation else 0,
        has_photographs=has_color_photographs(inputs),
    )


def measure_run_lengths(masks: Iterable[np.ndarray], class_count: int) -> tuple[float, ...]:
    """Returns the mean length of the runs of equal pixels along all axes, for each class that occurs in `masks`.

    >>> measure_run_lengths([np.array([0, 0, 0, 2, 0, 0])], 3)
    (2.5, 1.0)
    """
    pixel_counts, run_counts = np.zeros((2, class_count), np.int64)
    for mask in masks:
        pixel_counts += mask.ndim * count_classes(mask.ravel(), class_count)
        for lines in (np.moveaxis(mask, axis, 0) for axis in range(mask.ndim)):
            run_counts += count_classes(np.append(lines[0], lines[1:][lines[1:] != lines[:-1]]), class_count)
    return tuple((pixel_counts[run_counts > 0] / run_counts[run_counts > 0]).tolist())


def has_color_photographs(inputs: Column) -> bool:
    """Returns whether most of a sample of `inputs` are 8-bit RGB images with many colors."""
    if inputs.dtype != np.uint8 or tuple(get_example_shapes(inputs)[0, 2:]) != (3,):
        return False
    return bool(np.mean(list(map(_is_color_photograph, sample_examples(inputs, _PHOTO_SAMPLE_COUNT)))) > 0.5)


def _is_color_photograph(image: np.ndarray) -> bool:
    if min(size := image.shape[:-1]) < _MIN_PHOTO_SIDE:
        return False
    pixels = image[*(slice(None, None, math.ceil(length / _MIN_PHOTO_SIDE)) for length in size)].reshape(-1, 3)
    has_many_colors = len(np.unique(pixels, axis=0)) >= _MIN_DISTINCT_COLOR_FRACTION * len(pixels)
    return bool(has_many_colors and np.ptp(pixels, axis=1).mean() >= _MIN_CHROMA)
