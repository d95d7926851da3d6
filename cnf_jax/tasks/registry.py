"""The tasks by name. Importing this module also registers the built-in losses and metrics."""

import inspect
from collections.abc import Mapping
from typing import Any

from cnf_jax.data.dataset import TARGET_NAMES, TargetSpec
from cnf_jax.errors import UserError
from cnf_jax.runtime.registry import Registry
from cnf_jax.tasks.base import Task
from cnf_jax.tasks.classification import Classification
from cnf_jax.tasks.detection import Detection
from cnf_jax.tasks.losses import LOSSES as LOSSES
from cnf_jax.tasks.metrics import METRICS as METRICS
from cnf_jax.tasks.metrics import get_metric
from cnf_jax.tasks.multilabel import Multilabel
from cnf_jax.tasks.regression import Regression
from cnf_jax.tasks.segmentation import Segmentation

TASKS: Registry[type[Task]] = Registry("task")
TASKS.register("classification", Classification)
TASKS.register("multilabel", Multilabel)
TASKS.register("segmentation", Segmentation)
TASKS.register("regression", Regression)
TASKS.register("detection", Detection)


def get_task_type(name: str) -> type[Task]:
    """Returns the registered task `name`, after checking that it implements `Task`."""
    task_type = TASKS[name]
    is_complete = isinstance(task_type, type) and issubclass(task_type, Task) and not inspect.isabstract(task_type)
    if not (is_complete and getattr(task_type, "metric_names", None) and task_type.target_name in TARGET_NAMES):
        raise UserError(
            f"The task {name!r} must be a subclass of cnf_jax.Task with metric_names, compute_item_losses, "
            f"and one of {', '.join(TARGET_NAMES)} as its target_name."
        )
    return task_type


def create_task(spec: TargetSpec, config: Mapping[str, Any] | None = None) -> Task:
    return get_task_type(spec.task_name)(spec, config)


def is_higher_better(metric_name: str) -> bool:
    return get_metric(metric_name).higher_is_better
