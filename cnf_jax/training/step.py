"""The training step: one donated, jitted function, data-parallel over the devices of all hosts."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from cnf_jax.data.anisotropy import get_spacing
from cnf_jax.data.augmentation import PRESETS, Batch, apply_cutout, apply_preset, shift_and_flip
from cnf_jax.errors import UserError
from cnf_jax.fabric.naming import from_named, to_named
from cnf_jax.inference.model_spec import ModelSpec
from cnf_jax.models.fabric import EXITS_COLLECTION
from cnf_jax.models.tracing import init_variables
from cnf_jax.runtime import hardware
from cnf_jax.training.config import ExperimentConfig
from cnf_jax.training.distillation import Distiller
from cnf_jax.training.freezing import create_freeze_mask

_CHECKPOINT_KEYS = ("step", "variables", "optimizer", "best")  # one per field of `TrainState`, in order
_TEACHER_PREFIX = "teacher_"  # of the batch's columns with the teacher's predictions
_INIT_STREAM, _STEP_STREAM = range(2)
_PRESET_STREAM, _CUTOUT_STREAM = 2, 3  # folded into the augmentation key; the shift and the flip use 0 and 1


class TrainState(NamedTuple):
    step: Int[Array, ""]
    variables: Any
    optimizer_state: Any
    best_variables: Any = None  # those with the best validation score so far, with `train.keep=best`

    def to_checkpoint_tree(self) -> dict[str, Any]:
        """Returns the state under the keys that checkpoints store."""
        return dict(zip(_CHECKPOINT_KEYS, self, strict=True))

    @classmethod
    def from_checkpoint_tree(cls, tree: Mapping[str, Any]) -> "TrainState":
        return cls(*(tree[key] for key in _CHECKPOINT_KEYS))


TrainSteps = Callable[..., tuple[TrainState, Float[Array, "max_steps 2"]]]


def init_state(
    model_spec: ModelSpec,
    optimizer: optax.GradientTransformation,
    seed: int,
    inherited_weights: Mapping[str, np.ndarray] | None = None,
) -> TrainState:
    """Creates the state at step 0. `inherited_weights`, by stored name, replace the initialized arrays."""
    key = jax.random.fold_in(jax.random.key(seed), _INIT_STREAM)
    variables = init_variables(model_spec.model, key, model_spec.input_shape)
    if inherited_weights:
        variables = from_named({**to_named(variables), **inherited_weights}, variables)
    return TrainState(jnp.zeros((), jnp.int32), variables, optimizer.init(variables["params"]))


def update_best_variables(state: TrainState) -> TrainState:
    return state._replace(best_variables=_copy_tree(state.variables))  # the next step overwrites them in place


_copy_tree = jax.jit(functools.partial(jax.tree.map, jnp.copy))


def create_divergence_error(quantity: str, step: int) -> UserError:
    return UserError(
        f"{quantity} is no longer finite at step {step}; earlier checkpoints are kept. "
        "Lower optimizer.learning_rate or optimizer.muon_rate, and use a new workdir."
    )


def derive_step_keys(seed: int, step: int | Array) -> PRNGKeyArray:
    """Returns the augmentation key and the dropout key of `step`."""
    return jax.random.split(jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), _STEP_STREAM), step))


def prepare_batch(
    model_spec: ModelSpec, config: ExperimentConfig, key: PRNGKeyArray, raw: Batch, progress: float | Array = 0.0
) -> Batch:
    """Augments and normalizes a raw batch. `progress` is the completed fraction of the schedule."""
    batch = {"input": model_spec.preprocessing.resize(raw["input"])}
    batch |= {name: raw[name].astype(task.target_dtype) for name, task in model_spec.tasks.items()}
    flip = config.augment.flip and (config.augment.flip_until == 1 or progress < config.augment.flip_until)
    batch = shift_and_flip(key, batch, config.augment.shift, flip)
    batch |= {"input": model_spec.preprocessing.normalize(batch["input"])}
    spacing = get_spacing(model_spec.file_intake)
    batch = apply_preset(jax.random.fold_in(key, _PRESET_STREAM), batch, PRESETS[config.augment.preset], spacing)
    return apply_cutout(jax.random.fold_in(key, _CUTOUT_STREAM), batch, config.augment.cutout)


def prepare_distillation_batch(
    model_spec: ModelSpec, config: ExperimentConfig, key: PRNGKeyArray, raw: Batch, progress: float | Array = 0.0
) -> tuple[Batch, Array]:
    """Returns the student's batch, and its augmented inputs on the raw scale and before `data.downsample`."""
    preprocessing, augment = model_spec.preprocessing, config.augment
    mean, deviation = preprocessing.compute_statistics(preprocessing.resize(raw["input"]))
    statistics: dict[str, Any] = {"mean": mean, "deviation": deviation}
    full_size = dataclasses.replace(preprocessing, downsample=1, **statistics)
    lengths = {f"augment.{name}": getattr(augment, name) * preprocessing.downsample for name in ("shift", "cutout")}
    full_size_spec = dataclasses.replace(model_spec, preprocessing=full_size)
    batch = prepare_batch(full_size_spec, config.with_keys(lengths), key, raw, progress)
    downsampled = dataclasses.replace(preprocessing, pad=0).resize(batch["input"])
    return batch | {"input": downsampled}, batch["input"] * deviation + mean


def create_train_steps(
    model_spec: ModelSpec,
    optimizer: optax.GradientTransformation,
    config: ExperimentConfig,
    schedule_steps: int,
    state_shardings: TrainState | None = None,
    distiller: Distiller | None = None,
) -> TrainSteps:
    """Returns `train_steps(state, data, indices, step_count)`, which trains on `data[indices[:step_count]]`.

    That function returns the new state, and the loss and the training metric of each step. Several steps per dispatch
    keep an accelerator busy, and on a CPU avoid repeated page faults on the temporaries. The result does not depend on
    how steps are grouped. Without `state_shardings`, the state is replicated. With `distiller`, the function
    takes the teacher's variables as a fifth argument. `augment.flip_until` is a fraction of `schedule_steps`.
    """
    dtype, compiler_options = hardware.choose_execution(config.train.precision)
    model, main_task = model_spec.create_model_in_dtype(dtype), model_spec.main_task
    freeze_mask = create_freeze_mask(model_spec, config.train.freeze)
    secondary_loss_config = dataclasses.replace(config.loss, class_weights=())  # the weights are the main target's
    replicated, batch_sharding = hardware.get_shardings()

    def compute_loss(params: Any, variables: Any, microbatch: Batch, batch: Batch, key: Array) -> tuple[Array, Any]:
        variables, mutable = variables | {"params": params}, [EXITS_COLLECTION, *(variables.keys() - {"params"})]
        with freeze_mask.use_running_averages() if freeze_mask else contextlib.nullcontext():
            variables = freeze_mask.stop_gradients(variables) if freeze_mask else variables
            outputs, collections = model.apply(
                variables, microbatch["input"], train=True, mutable=mutable, rngs={"dropout": key}
            )
        outputs, collections, main_name = model_spec.split_outputs(outputs), dict(collections), main_task.spec.name
        exit_outputs = [(main_name, output) for output in jax.tree.leaves(collections.pop(EXITS_COLLECTION, ()))]
        losses = [
            model_spec.tasks[name].compute_loss(
                output, microbatch[name], config.loss if name == main_name else secondary_loss_config, batch[name]
            )
            for name, output in (*outputs.items(), *exit_outputs)
        ]
        loss = functools.reduce(jnp.add, losses)
        if distiller:
            weight, temperature = config.train.distill_weight, config.train.distill_temperature
            teacher_loss = sum(
                model_spec.tasks[name]
                .compute_distillation_losses(
                    output.astype(jnp.float32), microbatch[_TEACHER_PREFIX + name], temperature
                )
                .mean()
                for name, output in (*outputs.items(), *exit_outputs)
            )
            loss = (1 - weight) * loss + weight * teacher_loss / config.train.accumulate
        metric = main_task.compute_train_metric(outputs[main_name], microbatch[main_name], batch[main_name])
        return loss, (collections, metric)

    def compute_gradients(variables: Any, microbatch: Batch, batch: Batch, key: Array) -> tuple[Any, Array, Any]:
        """Returns the gradients, the loss and the metric, and the variables with updated batch statistics."""
        (loss, (collections, metric)), gradients = jax.value_and_grad(compute_loss, has_aux=True)(
            variables["params"], dict(variables), microbatch, batch, key
        )
        return gradients, jnp.stack([loss, metric]), {"params": variables["params"], **collections}

    def accumulate_gradients(variables: Any, batch: Batch, key: Array) -> tuple[Any, Array, Any]:
        """Sums `compute_gradients` over strided microbatches, so that no example moves to another device."""
        params, microbatch_count = variables["params"], config.train.accumulate

        def add_microbatch(index: Array, carry: tuple[Any, Array, Any]) -> tuple[Any, Array, Any]:
            total_gradients, total_metrics, collections = carry
            microbatch = {name: x.reshape(-1, microbatch_count, *x.shape[1:])[:, index] for name, x in batch.items()}
            microbatch = lax.with_sharding_constraint(microbatch, batch_sharding)
            before = collections | {"params": params}
            gradients, metrics, after = compute_gradients(before, microbatch, batch, jax.random.fold_in(key, index))
            # The next microbatch reads the statistics, so the frozen ones are restored here too.
            after = freeze_mask.restore_frozen(before, after) if freeze_mask else after
            return jax.tree.map(jnp.add, total_gradients, gradients), total_metrics + metrics, after | {"params": None}

        initial = jax.tree.map(jnp.zeros_like, params), jnp.zeros(2, jnp.float32), dict(variables) | {"params": None}
        return lax.fori_loop(0, microbatch_count, add_microbatch, initial)

    def train_step(state: TrainState, raw: Batch, teacher_variables: Any) -> tuple[TrainState, Array]:
        augment_key, dropout_key = derive_step_keys(config.seed, state.step)
        progress = state.step / schedule_steps
        if distiller:
            batch, teacher_inputs = prepare_distillation_batch(model_spec, config, augment_key, raw, progress)
            predictions = distiller.predict(teacher_variables, teacher_inputs, dtype)
            batch |= {_TEACHER_PREFIX + name: prediction for name, prediction in predictions.items()}
        else:
            batch = prepare_batch(model_spec, config, augment_key, raw, progress)
        variables, params = state.variables, state.variables["params"]
        if config.train.shard_weights:  # gathered, so that the forward pass stays data-parallel
            variables = lax.with_sharding_constraint(variables, replicated)
        if config.train.accumulate == 1:
            gradients, metrics, variables = compute_gradients(variables, batch, batch, dropout_key)
        else:
            gradients, metrics, variables = accumulate_gradients(variables, batch, dropout_key)
        if state_shardings and config.train.shard_weights:
            gradients = lax.with_sharding_constraint(gradients, state_shardings.variables["params"])
        updates, optimizer_state = optimizer.update(gradients, state.optimizer_state, params)
        variables = variables | {"params": optax.apply_updates(params, updates)}
        variables = freeze_mask.restore_frozen(state.variables, variables) if freeze_mask else variables
        return TrainState(state.step + 1, variables, optimizer_state, state.best_variables), metrics

    out_shardings = (state_shardings or replicated, replicated)

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=out_shardings, compiler_options=compiler_options)
    def train_steps(
        state: TrainState, data: Batch, indices: Array, step_count: int, teacher_variables: Any = None
    ) -> tuple[TrainState, Array]:
        def run_step(index: Array, carry: tuple[TrainState, Array]) -> tuple[TrainState, Array]:
            raw = {name: lax.with_sharding_constraint(x[indices[index]], batch_sharding) for name, x in data.items()}
            with hardware.configure_tracing(dtype, batch_sharding.mesh):
                state, metrics = train_step(carry[0], raw, teacher_variables)
            return state, carry[1].at[index].set(metrics)

        return lax.fori_loop(0, step_count, run_step, (state, jnp.zeros((len(indices), 2), jnp.float32)))

    return train_steps
