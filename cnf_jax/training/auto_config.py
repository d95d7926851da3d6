"""Infers config keys from a data set's statistics, never from the hardware, so a run can resume on any machine."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from cnf_jax.data.anisotropy import compute_patch_size
from cnf_jax.data.sampling import count_steps_per_round
from cnf_jax.models.registry import get_default_options
from cnf_jax.tasks.base import MIRRORING, DatasetStatistics, InferredOverride, Task
from cnf_jax.tasks.detection import Detection
from cnf_jax.tasks.losses import LossConfig
from cnf_jax.training import auto_model
from cnf_jax.training.config import EvaluateConfig, ExperimentConfig
from cnf_jax.training.freezing import BODY

INFERRED_KEYS = (
    *("data.normalize", "data.background", "evaluate.every_epochs", "evaluate.best_by"),
    *("augment.preset", "augment.flip", "augment.flip_until"),
    *("train.patch_size", "train.batch_size", "train.epochs", "train.min_steps", "train.freeze"),
    *("train.keep", "train.protocol"),
    *("optimizer.name", "optimizer.learning_rate", "optimizer.weight_decay"),
    *("optimizer.muon_rate", "optimizer.muon_stem"),
    *("loss.dice", "loss.class_weights", "loss.label_smoothing"),
)
"""The keys that `infer_config` may set, besides the model's options. A config sets one to None to have it inferred."""

# By whether the target is per pixel.
_TRAINING_PIXELS = {False: 2**28, True: 2**29}  # a few minutes on two CPU cores
_PIXELS_PER_BATCH = {False: 2**19, True: 2**17}

_MAX_UNPATCHED_PIXELS = 2**16
_PATCH_SIDES = {1: (8192, 32768), 2: (128, 256), 3: (32, 48)}  # by rank: for a sparse foreground, and for any other
_SPARSE_FOREGROUND_FRACTION = 0.1
VALIDATION_COUNT = 20
_PRESETS = {(False, 1): "series", (False, 2): "photos", (True, 3): "volumes"}  # by whether per pixel, and by rank
_MIN_UNDISTORTED_EXAMPLE_COUNT = 20_000
_SERIES_BATCH_SIZE, _MIN_SERIES_STEPS = 16, 1000

KnownKeys = Mapping[str, Any]


def infer_config(task: Task, statistics: DatasetStatistics, explicit_values: KnownKeys) -> list[InferredOverride]:
    """Returns values for the keys outside `explicit_values`. The task's come first, and each rule sees earlier ones."""
    known, overrides = dict(explicit_values), []

    def add_override(override: InferredOverride | None) -> None:
        if override and (values := {key: value for key, value in override.values.items() if key not in known}):
            overrides.append(override._replace(values=values))
            known.update(values)

    for override in task.infer_config(statistics, known):
        add_override(override)
    infer_length = functools.partial(_infer_length, max_epochs=task.max_inferred_epochs)
    if isinstance(task, Detection):  # the model sees resized images
        scale = np.max(known["data.size"]) / max(statistics.median_size)
        statistics = statistics._replace(median_size=tuple(round(scale * length) for length in statistics.median_size))
    pad, downsample = known.get("data.pad", 0), known.get("data.downsample", 1)
    resized = tuple(max((length + 2 * pad) // downsample, 1) for length in statistics.median_size)
    statistics = statistics._replace(median_size=resized)
    data_rules = _infer_patches, _infer_mirroring, _infer_inputs
    for rule in (*data_rules, _infer_model, _infer_batch_size, infer_length, _infer_optimizer):
        add_override(rule(statistics, known))
    selection = {"train.keep": "best", "evaluate.best_by": task.metric_names[0]}
    add_override(InferredOverride(selection, "the weights with the best validation score are stored"))
    return overrides


def select_task_defaults(task: Task, config: ExperimentConfig) -> InferredOverride:
    """Replaces the default loss and selection metric, which are those of classification, with those of `task`."""
    values = {}
    if config.loss.name == LossConfig.name and task.loss_name not in (None, LossConfig.name):
        values["loss.name"] = task.loss_name
    if config.evaluate.best_by == EvaluateConfig.best_by != task.metric_names[0]:
        values["evaluate.best_by"] = task.metric_names[0]
    return InferredOverride(values, f"the task is {task.spec.task_name}")


def _infer_patches(statistics: DatasetStatistics, known: KnownKeys) -> InferredOverride | None:
    size = statistics.median_size
    is_large = math.prod(size) > _MAX_UNPATCHED_PIXELS
    if not (statistics.is_per_pixel and (is_large or statistics.has_mixed_sizes)):
        return None
    # A sparse foreground suggests small objects, which need little context.
    is_sparse = statistics.compute_foreground_fraction(known.get("data.background")) < _SPARSE_FOREGROUND_FRACTION
    side = _PATCH_SIDES[len(size)][not (is_sparse and is_large)]
    reason = "inputs of mixed sizes" if not is_large else "large inputs" + " with little foreground" * is_sparse
    if spacing := statistics.spacing:
        reason += f", in voxels of {'×'.join(f'{length:.3g}' for length in spacing)} mm"
        return InferredOverride({"train.patch_size": compute_patch_size(size, spacing, side ** len(size))}, reason)
    return InferredOverride({"train.patch_size": tuple(min(side, length) for length in size)}, reason)


def _infer_mirroring(statistics: DatasetStatistics, known: KnownKeys) -> InferredOverride | None:
    is_default_recipe = known.keys().isdisjoint(("augment.flip", "augment.preset", "init_from"))
    return MIRRORING if statistics.has_image_classes and statistics.has_photographs and is_default_recipe else None


def _infer_inputs(statistics: DatasetStatistics, known: KnownKeys) -> InferredOverride:
    if statistics.is_audio:
        values = {"data.normalize": "example", "augment.preset": "sound"}
        return InferredOverride(values, "recordings differ in loudness")
    preset = _PRESETS.get((statistics.is_per_pixel, len(statistics.median_size)), "light")
    values = {"data.normalize": "dataset", "augment.preset": preset}
    if statistics.has_image_classes and statistics.example_count >= _MIN_UNDISTORTED_EXAMPLE_COUNT:
        return InferredOverride(values | {"augment.preset": "shifts"}, "each example is seen only a few times")
    return InferredOverride(values, "by the rank of the inputs and the kind of target")


def _infer_model(statistics: DatasetStatistics, known: KnownKeys) -> InferredOverride | None:
    model_options = get_default_options(known.get("model.name", "fabric"))
    if "init_from" in known or not {"layers", "channels", "scales", "doubling"} <= model_options.keys():
        return None
    size = _get_training_size(statistics, known)
    options = auto_model.infer_options(statistics, size, known)
    reason = f"{statistics.example_count:,} examples of {'×'.join(map(str, size))}"
    if statistics.run_lengths:
        reason += f", with a mean run length per class from {min(statistics.run_lengths):.0f} pixels"
    return InferredOverride({f"model.{key}": value for key, value in options.items() if key in model_options}, reason)


def _infer_batch_size(statistics: DatasetStatistics, known: KnownKeys) -> InferredOverride:
    max_size = _PIXELS_PER_BATCH[statistics.is_per_pixel] // math.prod(_get_training_size(statistics, known))
    base_size = _SERIES_BATCH_SIZE if statistics.is_series else 32
    preferred_size = min(max_size, max(base_size, statistics.example_count // 128), 128)
    min_size = 8 if statistics.is_per_pixel or len(statistics.median_size) == 3 else 16  # for batch norm on one pixel
    batch_size = 1 << max(preferred_size, min_size).bit_length() - 1
    return InferredOverride({"train.batch_size": batch_size}, "by the size and number of the examples")


def _infer_length(statistics: DatasetStatistics, known: KnownKeys, max_epochs: int) -> InferredOverride:
    size, batch_size = _get_training_size(statistics, known), known["train.batch_size"]
    steps_per_round = count_steps_per_round(np.array([statistics.median_size]), size)
    steps_per_epoch = math.ceil(statistics.example_count / batch_size) * steps_per_round
    stride = known.get("model.stride", 1)  # it saves work, but less for masks, whose loss is at full resolution
    budget_factor = max(stride // 2, 1) if statistics.is_per_pixel else stride
    pixel_budget = budget_factor * _TRAINING_PIXELS[statistics.is_per_pixel]
    epochs = round(pixel_budget / (steps_per_epoch * batch_size * math.prod(size)))
    min_steps = _MIN_SERIES_STEPS if statistics.is_series else 500
    values = {"train.epochs": min(max(epochs, 5), max_epochs), "train.min_steps": min_steps}
    if "init_from" in known:
        values = {"train.epochs": min(max(epochs // 2, 3), 30), "train.min_steps": 200}
    if "train.epochs" in known or "train.steps" in known:
        values = {}
    final = {**values, **known}
    steps = final.get("train.steps") or max(final["train.epochs"] * steps_per_epoch, final.get("train.min_steps", 0))
    values["evaluate.every_epochs"] = math.ceil(steps / steps_per_epoch / VALIDATION_COUNT)
    return InferredOverride(values, f"an epoch has {steps_per_epoch:,} steps")


def _infer_optimizer(statistics: DatasetStatistics, known: KnownKeys) -> InferredOverride | None:
    values: dict[str, Any]
    if "init_from" not in known:
        if not known.get("model.residual") or known.get("optimizer.name", "muon") != "muon":
            return None
        return InferredOverride(_select_residual_optimizer_keys(statistics), "for a deep residual fabric")
    if "optimizer.name" in known:
        return None
    if BODY in known.get("train.freeze", ()):
        return InferredOverride({"optimizer.name": "adam", "optimizer.learning_rate": 0.01}, "only the head trains")
    values = {"optimizer.name": "adam", "optimizer.learning_rate": 0.003}
    if known["model.name"].startswith("fabric"):
        values = {"optimizer.learning_rate": 0.005, "optimizer.muon_rate": 0.01}
    return InferredOverride(values, "low rates preserve the pretrained weights")


def _select_residual_optimizer_keys(statistics: DatasetStatistics) -> dict[str, Any]:
    values: dict[str, Any] = {"optimizer.weight_decay": 0.1}
    if statistics.has_image_classes:
        return values | {"optimizer.learning_rate": 0.03, "optimizer.muon_stem": True}
    if statistics.is_per_pixel:
        return values | {"optimizer.muon_rate": 0.02, "optimizer.muon_stem": len(statistics.median_size) == 2}
    return values if statistics.is_series else {}


def _get_training_size(statistics: DatasetStatistics, known: KnownKeys) -> tuple[int, ...]:
    patch_size, rank = known.get("train.patch_size"), len(statistics.median_size)
    return (patch_size * rank)[:rank] if patch_size else statistics.median_size
