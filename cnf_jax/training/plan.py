"""The batches of a run, its length, its validation examples, and the choice of its best step."""

import math
from typing import NamedTuple

import numpy as np

from cnf_jax.data.box_patches import BoxPatchSampler, resize_examples
from cnf_jax.data.columns import count_classes, get_example_shapes
from cnf_jax.data.dataset import Examples
from cnf_jax.data.file import MIB
from cnf_jax.data.patches import PatchSampler
from cnf_jax.data.sampling import BatchOrder, BatchSampler
from cnf_jax.inference.model_spec import ModelSpec
from cnf_jax.tasks.detection import Detection
from cnf_jax.tasks.registry import is_higher_better
from cnf_jax.training.config import ExperimentConfig
from cnf_jax.training.workdir import MetricsRow

_MAX_VALIDATION_PIXELS = 2**23


class TrainPlan(NamedTuple):
    sampler: BatchSampler
    schedule_steps: int  # the length of the learning-rate schedule
    last_step: int
    log_interval: int
    validation_interval: int

    def get_next_log_step(self, step: int) -> int:
        """Returns the first step after `step` that gets a row in `metrics.jsonl`."""
        intervals = (self.log_interval, self.validation_interval)
        return min(self.last_step, *(step - step % interval + interval for interval in intervals))

    def is_validation_step(self, step: int) -> bool:
        return step % self.validation_interval == 0 or step == self.last_step


def create_plan(
    model_spec: ModelSpec, config: ExperimentConfig, examples: Examples, stop_after_epochs: int | None = None
) -> TrainPlan:
    """Creates the plan. `stop_after_epochs` ends the run early, without shortening its schedule."""
    sampler = create_batch_sampler(model_spec, config, examples)
    steps_per_epoch = sampler.steps_per_epoch
    epochs = max(config.train.epochs, math.ceil(config.train.min_steps / steps_per_epoch), stop_after_epochs or 0)
    schedule_steps = config.train.steps or epochs * steps_per_epoch
    last_step = stop_after_epochs * steps_per_epoch if stop_after_epochs else schedule_steps
    validation_interval = config.evaluate.every_epochs * steps_per_epoch
    return TrainPlan(sampler, schedule_steps, last_step, config.log.every_steps, validation_interval)


def create_batch_sampler(model_spec: ModelSpec, config: ExperimentConfig, examples: Examples) -> BatchSampler:
    task, patch_size = model_spec.main_task, model_spec.preprocessing.raw_shape[:-1]
    patches: PatchSampler | BoxPatchSampler | None = None
    if isinstance(task, Detection):
        examples = resize_examples(examples, task.compute_scaled_size, config.data.memory_mib * MIB)
        patches = BoxPatchSampler(patch_size, config.train.foreground)
    elif model_spec.is_tiled and task.has_classes:
        if (background := config.data.background) is None:
            background = int(count_classes(examples[task.spec.name], task.output_count).argmax())
        patches = PatchSampler(patch_size, config.train.foreground, background)
    elif model_spec.is_tiled:
        patches = PatchSampler(patch_size)
    order = BatchOrder(len(examples["input"]), config.train.batch_size, config.seed)
    return BatchSampler({name: examples[name] for name in ("input", *model_spec.tasks)}, order, patches)


def sample_validation_set(validation: Examples, patches: PatchSampler | BoxPatchSampler | None) -> Examples:
    """Returns `validation` itself, or fixed patches of it if its images are large, so that validation stays cheap."""
    inputs = validation["input"]
    if (
        not isinstance(patches, PatchSampler)
        or get_example_shapes(inputs)[:, :-1].prod(-1).sum() <= _MAX_VALIDATION_PIXELS
    ):
        return validation
    random, patch_count = np.random.RandomState(0), math.ceil(_MAX_VALIDATION_PIXELS / math.prod(patches.size))
    rows, counts = np.unique(np.arange(patch_count) * len(inputs) // patch_count, return_counts=True)
    samples = [
        patches.sample_patches(random, inputs[row], validation["mask"][row], count)
        for row, count in zip(rows, counts.tolist(), strict=True)
    ]
    return {name: np.concatenate([sample[name] for sample in samples]) for name in samples[0]}


def select_best_row(rows: list[MetricsRow], metric_name: str, break_ties_by_loss: bool = True) -> MetricsRow:
    """Returns the first of the rows with the best validation score."""
    names = (metric_name, "loss") if break_ties_by_loss else (metric_name,)

    def get_selection_score(row: MetricsRow, name: str) -> float:
        value = row["validation"].get(name)
        return -math.inf if value is None else value if is_higher_better(name) else -value

    validated_rows = (row for row in rows if "validation" in row)
    return max(validated_rows, key=lambda row: [get_selection_score(row, name) for name in names])
