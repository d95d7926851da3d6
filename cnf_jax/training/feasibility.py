"""Checks that reject an infeasible run before anything is allocated or compiled."""

import functools
import math
import numbers

import jax
import numpy as np

from cnf_jax.errors import UserError, require_count
from cnf_jax.inference.model_spec import ModelSpec
from cnf_jax.models.summary import Summary, summarize
from cnf_jax.runtime import hardware
from cnf_jax.tasks.base import Task
from cnf_jax.tasks.detection import Detection
from cnf_jax.tasks.losses import LossConfig
from cnf_jax.training.config import ExperimentConfig
from cnf_jax.training.optimizers import list_encoder_modules


def check_feasibility(config: ExperimentConfig, model_spec: ModelSpec) -> Summary:
    """Raises `UserError` if the run would fail. Returns the model's summary, which the memory estimate needs."""
    size = model_spec.input_shape[:-1]
    if config.augment.shift >= max(size):
        raise UserError(f"augment.shift={config.augment.shift} must be smaller than the input size, {size}.")
    if config.data.background is not None:
        require_count("data.background", config.data.background, 0, len(model_spec.targets[-1].output_names) - 1)
    for key in ("class_weights", "dice"):
        if getattr(config.loss, key) and not any(key in task.loss_keys for task in model_spec.tasks.values()):
            raise UserError(f"loss.{key} does not apply to {model_spec.targets[0].task_name}. Remove it.")
    if config.optimizer.encoder_rate is not None:
        list_encoder_modules(model_spec)  # raises `UserError` for a model without an encoder
    summary = summarize(model_spec.model, model_spec.input_shape)
    check_training_memory(config, model_spec, summary)
    _trace_losses(config, model_spec)
    for task in model_spec.tasks.values():
        _check_metrics(config, task)
    return summary


def check_training_memory(
    config: ExperimentConfig, model_spec: ModelSpec, summary: Summary, data_bytes: int = 0
) -> None:
    """Raises `UserError` if the estimated memory of a step, plus `data_bytes`, exceeds that of a device."""
    item_bytes = np.dtype(hardware.choose_execution(config.train.precision).dtype).itemsize
    device_batch_size = math.ceil(config.train.batch_size / config.train.accumulate / jax.device_count())
    gradient_bytes = 4 * summary.parameters
    state_bytes = 2 * gradient_bytes // (jax.device_count() if config.train.shard_weights else 1)  # with one moment
    activation_bytes = 2 * device_batch_size * (summary.activations or 0) * item_bytes  # before and after the norm
    if model_spec.options.get("remat"):
        activation_bytes //= math.isqrt(model_spec.options.get("layers", 1)) + 1
    hardware.require_memory(
        state_bytes + gradient_bytes + activation_bytes + data_bytes,
        f"Training {summary.parameters:,} parameters on batches of {config.train.batch_size}",
        "Lower model.channels, model.layers or train.batch_size, "
        "or set model.remat, train.accumulate or train.shard_weights.",
    )


def _check_metrics(config: ExperimentConfig, task: Task) -> None:
    """Scores two synthetic items, so that an unusable metric fails now and not at the first validation."""
    for name in (*task.metric_names, *config.evaluate.metrics):
        task.get_metric(name)
    name, metric = config.evaluate.best_by, task.get_metric(config.evaluate.best_by)
    if not isinstance(metric.compute_score([metric.compute_state(name, *_create_items(task))]), numbers.Real | None):
        raise UserError(f"evaluate.best_by needs a metric that is one number, and {name!r} is not.")


def _create_items(task: Task) -> tuple[np.ndarray, np.ndarray]:
    """Returns the predictions and the targets of two examples or pixels."""
    if isinstance(task, Detection):
        return np.array([[[0.0, 0, 8, 8, 1, 0]]] * 2), np.array([[[0.0, 0, 8, 8, 0, 0]]] * 2)
    decoded = jax.eval_shape(task.decode_outputs, jax.ShapeDtypeStruct((2, task.output_count), np.float32))
    predictions = np.eye(2, math.prod(decoded.shape[1:]), dtype=np.float32).reshape(decoded.shape)
    targets = (np.arange(2) % task.output_count).astype(np.int64)
    if not task.has_classes:
        targets = np.zeros((2, *_get_value_shape(task)), task.target_dtype)
    return predictions, targets


def _trace_losses(config: ExperimentConfig, model_spec: ModelSpec) -> None:
    """Traces the model and its losses on the shapes of a microbatch, which raises the model's own errors."""
    shape = (config.train.batch_size // config.train.accumulate, *model_spec.input_shape)
    apply = functools.partial(model_spec.model.apply, train=True, mutable=True, rngs={"dropout": jax.random.key(0)})
    outputs, _ = jax.eval_shape(apply, model_spec.variable_shapes, jax.ShapeDtypeStruct(shape, np.float32))
    loss_config = LossConfig(config.loss.name, config.loss.label_smoothing, options=config.loss.options)
    for name, output in model_spec.split_outputs(outputs).items():
        task = model_spec.tasks[name]
        item_shape = shape[: -1 if task.spec.is_per_pixel else 1]
        if task.spec.is_spatial and output.ndim == 2:
            raise UserError(
                f"The model {model_spec.model_name!r} has one output per example, and this data has masks or boxes. "
                "Use a fabric, as model.name or as init_from."
            )
        if isinstance(task, Detection):  # the number of points is the model's choice
            continue
        if output.shape != (expected_shape := (*item_shape, task.output_count)):
            raise UserError(f"The model returns outputs of shape {output.shape}; the {name}s need {expected_shape}.")
        targets = jax.ShapeDtypeStruct((*item_shape, *_get_value_shape(task)), task.target_dtype)
        jax.eval_shape(functools.partial(task.compute_loss, config=loss_config), output, targets, batch_targets=targets)


def _get_value_shape(task: Task) -> tuple[int, ...]:
    """Returns the shape of the target of one example or pixel."""
    value_count = len(task.spec.output_names)
    return () if task.has_classes or task.spec.is_per_pixel or value_count == 1 else (value_count,)
