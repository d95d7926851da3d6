"""Inference of a model's input specification from its training data, or from a model file of format 1 or 2."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from cnf_jax.data.boxes import BOXES
from cnf_jax.data.columns import Column
from cnf_jax.data.dataset import Dataset, TargetSpec
from cnf_jax.data.digit_normalization import DIGIT_SIZE, has_plain_background, is_first_mnist_image
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.data.mask_encoding import MaskEncoding
from cnf_jax.data.preprocessing import Preprocessing
from cnf_jax.data.registry import create_default_input_spec
from cnf_jax.data.value_range import ValueRange, measure_value_range
from cnf_jax.inference.model_spec import ModelSpec

SAMPLE_COUNT = 32
_MIN_PLAIN_FRACTION = 0.75  # of the sampled images that must have a plain background
_MAX_UNDERSHOOT = 0.25  # of the white level; data with a more negative minimum is signed, and has no white level
_ESTIMATED_STD_COUNT = 4  # standard deviations from the mean to each end of an estimated value range


def create_base_input_spec(
    preprocessing: Preprocessing, targets: Sequence[TargetSpec], data_name: str | None = None
) -> InputSpec:
    """Returns the input specification that the shapes imply, for a data set that was not read from custom files."""
    is_per_pixel = [target.is_per_pixel for target in targets]
    shape, dtype = preprocessing.raw_shape, preprocessing.raw_dtype
    input_spec = create_default_input_spec(shape, dtype, segmentation=all(is_per_pixel), data_name=data_name)
    if targets[0].name == BOXES:  # the task resizes the images
        return replace(input_spec, size=None)
    return replace(input_spec, masks=input_spec.masks or MaskEncoding()) if any(is_per_pixel) else input_spec


def fit_input_spec(model_spec: ModelSpec, dataset: Dataset, source: ModelSpec | None) -> InputSpec:
    """Returns `model_spec.file_intake` with the value range and the digit normalization that suit `dataset`."""
    input_spec, inputs = model_spec.file_intake, dataset.train["input"]
    if dataset.intake is None:
        if source and model_spec.config["data"]["normalize"] == "source" and _has_same_data_layout(source, model_spec):
            input_spec = replace(source.file_intake, value_range=None, normalize_digits=False)
        if (input_spec.size, input_spec.channels, input_spec.dtype) == (DIGIT_SIZE, 1, "uint8"):
            read_samples = functools.partial(sample_examples, inputs)
            if is_first_mnist_image(inputs[0]) or (
                source
                and not model_spec.has_pixel_target
                and needs_digit_normalization(source, model_spec.class_names, read_samples)
            ):
                return replace(input_spec, normalize_digits=True)
    if input_spec.kind == "audio" or input_spec.volume or model_spec.preprocessing.mean is None:
        return input_spec
    if input_spec.dtype == "uint8" and (dataset.intake or input_spec.white):  # the scale is already known
        return input_spec
    value_range = measure_value_range(examples["input"] for examples in dataset.splits.values())
    if input_spec.dtype == "uint8" and value_range.maximum > 127:
        return input_spec
    white_level = value_range.infer_white_level(np.dtype(input_spec.dtype)) if input_spec.kind == "image" else None
    if input_spec.white and value_range.minimum > -_MAX_UNDERSHOOT * input_spec.white:
        white_level = input_spec.white
    return replace(input_spec, white=white_level, value_range=value_range)


def needs_digit_normalization(
    source: ModelSpec, class_names: Sequence[str], read_samples: Callable[[], list[np.ndarray]]
) -> bool:
    """Returns whether `source` normalizes digits and has all of `class_names`, and most backgrounds are plain."""
    if not (source.file_intake.normalize_digits and set(class_names) <= set(source.class_names)):
        return False
    return bool(np.mean([x.ndim == 3 and has_plain_background(x) for x in read_samples()]) >= _MIN_PLAIN_FRACTION)


def sample_examples(inputs: Column, count: int = SAMPLE_COUNT) -> list[np.ndarray]:
    """Returns up to `count` evenly spaced examples of `inputs`."""
    return list(inputs[:: -(-len(inputs) // count)])


def migrate_input_spec(model_spec: ModelSpec) -> InputSpec:
    """Returns the input specification of a model of format 1 or 2, where `data.name` and `card` implied it."""
    input_spec = model_spec.file_intake
    if model_spec.dataset_input_spec:
        # Training discarded the alpha channel, so dark data may be transparent drawings with a black background.
        is_dark = np.mean(model_spec.preprocessing.mean or 0) < (input_spec.white_level or 255) / 2
        input_spec = replace(input_spec, allows_page_channels=input_spec.channels > 1, keep_background=bool(is_dark))
    elif model_spec.card:
        is_mnist = model_spec.config["data"]["name"] == "mnist"
        input_spec = replace(input_spec, size=model_spec.preprocessing.raw_shape[:-1], normalize_digits=is_mnist)
    if input_spec.kind != "image" or input_spec.dtype == "uint8":
        return input_spec
    if not (value_range := _estimate_value_range(model_spec.preprocessing, input_spec)):
        return input_spec
    white_level = value_range.infer_white_level(np.dtype(input_spec.dtype))
    # Dark 16-bit images, and counts stored as floats, have the statistics of a lower white level.
    is_uncertain = white_level == 255 or (input_spec.dtype == "uint16" and white_level != 65535)
    white_level = input_spec.white or (None if is_uncertain else white_level)
    return replace(input_spec, white=white_level, value_range=value_range)


def _has_same_data_layout(source: ModelSpec, model_spec: ModelSpec) -> bool:
    source_layout, layout = (
        (each.classes, each.preprocessing.raw_shape, each.preprocessing.raw_dtype, each.is_tiled)
        for each in (source, model_spec)
    )
    return source_layout == layout


def _estimate_value_range(preprocessing: Preprocessing, input_spec: InputSpec) -> ValueRange | None:
    """Estimates the range of the training values from their normalization statistics, or returns None without them.

    Values from 0 to `white_level` have a variance of at most mean × (white_level - mean).
    """
    if not any(preprocessing.mean or ()):
        return None
    mean, std = np.array(preprocessing.mean), np.array(preprocessing.deviation)
    variance = np.where(std == 1, 0, std**2)  # a constant channel is stored with a deviation of 1
    for white_level in (1, 255) if np.dtype(input_spec.dtype).kind == "f" else ():
        if (variance <= 1.001 * mean * (white_level - mean)).all():
            return ValueRange(0, white_level, float(mean.min()))
    minimum, maximum = (mean - _ESTIMATED_STD_COUNT * std).min(), (mean + _ESTIMATED_STD_COUNT * std).max()
    if input_spec.dtype == "uint16":
        minimum, maximum = 0, np.clip(maximum, input_spec.white or 4095, 65535)
    return ValueRange(float(minimum), float(maximum))
