"""Select the tasks of a data set, and validate its examples for them."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from cnf_jax.data.boxes import BOXES
from cnf_jax.data.columns import LazyColumn
from cnf_jax.data.dataset import TARGET_NAMES, Dataset, Examples, TargetSpec
from cnf_jax.errors import UserError
from cnf_jax.tasks.base import Task
from cnf_jax.tasks.registry import TASKS, create_task, get_task_type


def prepare_targets(
    dataset: Dataset, task_name: str | None = None, ignore_label: object = None
) -> tuple[Dataset, tuple[TargetSpec, ...]]:
    """Returns `dataset` with validated targets, and the specification of each target, in output order.

    `task_name` selects the task of its target. The tasks of the other targets follow from `dataset`.
    """
    tasks = [
        create_task(TargetSpec(TASKS[name].target_name, name, TASKS[name].get_output_names(dataset)))
        for name in _select_task_names(dataset, task_name)
    ]
    if dataset.intake is not None:  # its reader has applied `ignore_label` to the values in the files
        ignore_label = None
    splits: dict[str, Any] = {
        split: validate_examples(examples, tasks, ignore_label, split) for split, examples in dataset.splits.items()
    }
    dataset = dataclasses.replace(dataset, **splits)
    return dataset, tuple(dataclasses.replace(task.spec, parameters=task.fit_to_dataset(dataset)) for task in tasks)


def validate_examples(examples: Examples, tasks: Iterable[Task], ignore_label: object, split: str) -> Examples:
    """Returns `examples` as arrays, with targets as their tasks read them. Lazy columns were validated when listed."""
    columns: dict[str, Any] = {
        name: column if isinstance(column, LazyColumn) or name == BOXES else np.asarray(column)
        for name, column in examples.items()
    }
    task_by_target = {task.spec.name: task for task in tasks}
    if missing_names := {"input", *task_by_target} - columns.keys():
        raise UserError(f"The {split} split has no {min(missing_names)!r} array.")
    inputs = columns["input"]
    if not isinstance(inputs, LazyColumn):
        if inputs.ndim < 3 or not inputs.size:
            raise UserError(f"The {split} inputs have shape {inputs.shape}. They must be [examples, *size, channels].")
        if inputs.dtype.kind == "f" and not np.isfinite(inputs).all():
            raise UserError(f"The {split} inputs contain NaN or infinity. Replace those values.")
    for name, task in task_by_target.items():
        if not isinstance(columns[name], LazyColumn):
            columns[name] = task.validate_targets(columns[name], inputs, ignore_label, split)
    return columns


def _select_task_names(dataset: Dataset, requested_name: str | None) -> list[str]:
    requested_target = requested_name and get_task_type(requested_name).target_name
    if requested_target and requested_target not in dataset.train:
        raise UserError(f"data.task={requested_name} needs a {requested_target} per example, and the data has none.")
    names = []
    for target in filter(dataset.train.__contains__, TARGET_NAMES):
        if requested_name and target == requested_target:
            names.append(requested_name)
            continue
        task_types = {name: get_task_type(name) for name in TASKS.list_names()}
        candidates = [
            name for name, each in task_types.items() if each.target_name == target and each.matches_dataset(dataset)
        ]
        if len(candidates) > 1:
            raise UserError(f"The {target}s match the tasks {' and '.join(candidates)}. Set data.task to one of them.")
        names += candidates
    if not names:
        raise UserError("The data set has no targets: its examples need a 'label', a 'mask' or 'boxes'.")
    return names
