"""The output before a run starts: the inferred keys, the model's summary, and an image of an augmented batch."""

import functools
import io
import textwrap
from typing import Any

import jax
import numpy as np

from cnf_jax.data.anisotropy import get_spacing
from cnf_jax.data.boxes import BOXES, CROWD_FIELD, is_object
from cnf_jax.evaluation.case_scores import select_background
from cnf_jax.plots.boxes import draw_boxes
from cnf_jax.plots.overlays import draw_batch_preview, scale_to_uint8
from cnf_jax.plots.slices import extract_batch_slices, hide_background
from cnf_jax.runtime import hardware
from cnf_jax.tasks.base import InferredOverride
from cnf_jax.training.encoder_transfer import recommend_encoder
from cnf_jax.training.experiment import Experiment
from cnf_jax.training.plan import create_batch_sampler
from cnf_jax.training.step import derive_step_keys, prepare_batch

_PREVIEW_EXAMPLE_COUNT = 32


def format_run_summary(experiment: Experiment) -> str:
    config, summary, devices = experiment.config, experiment.summary, jax.devices()
    lines = [*experiment.dataset.notes]
    if config.infer:
        lines.append(_describe_data(experiment))
    if experiment.overrides:
        lines.append("Chosen for this data; --config.KEY=VALUE changes any of them:")
    lines += map(format_override, experiment.overrides)
    if config.infer and not experiment.source and (advice := recommend_encoder(experiment.dataset)):
        lines.append(advice)
    if experiment.source and experiment.inherited_weights:
        new_names = experiment.model_spec.weight_shapes.keys() - experiment.inherited_weights.keys()
        new_modules = ", ".join(sorted({name.split("/")[1] for name in new_names}))
        suffix = f", with new weights in {new_modules}" if new_modules else ""
        lines.append(f"Starting from a trained {experiment.source.model_name}{suffix}.")
    if config.train.teacher:
        lines.append(f"Distilling {config.train.teacher}.")
    dtype = hardware.choose_execution(config.train.precision).dtype
    execution = f"{dtype} on {len(devices)} × {devices[0].device_kind}"
    execution += f" of {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    return "\n".join([*lines, summary.title, f"{summary.parameters:,} parameters, training in {execution}"])


def format_override(override: InferredOverride) -> str:
    flags = " ".join(f"{key}={_format_flag_value(value)}" for key, value in override.values.items())
    return f"  {flags}  ({override.reason})"


def render_batch_preview(experiment: Experiment) -> bytes:
    """Returns a PNG of the first step's batch, with that step's augmentation."""
    config, model_spec = experiment.config, experiment.model_spec
    raw = create_batch_sampler(model_spec, config, experiment.dataset.train).read_batch(0)
    batch = jax.jit(functools.partial(prepare_batch, model_spec, config))(derive_step_keys(config.seed, 0)[0], raw)
    batch = {name: column[:_PREVIEW_EXAMPLE_COUNT] for name, column in jax.device_get(batch).items()}
    inputs, mask_task = batch["input"], model_spec.mask_task
    masks = batch[mask_task.spec.name] if mask_task else None
    if model_spec.file_intake.rank == 3:
        if mask_task and masks is not None:
            masks = hide_background(masks, select_background(mask_task, experiment.dataset.train))
        inputs, masks = extract_batch_slices(inputs, masks, get_spacing(model_spec.file_intake))
    if BOXES in batch:
        boxes = (each[is_object(each), :CROWD_FIELD] for each in batch[BOXES])
        inputs = np.array(list(map(draw_boxes, scale_to_uint8(inputs), boxes)))
    draw_batch_preview(inputs, masks).save(png := io.BytesIO(), "PNG")
    return png.getvalue()


def _describe_data(experiment: Experiment) -> str:
    model_spec, task = experiment.model_spec, experiment.model_spec.main_task
    *size, channels = model_spec.preprocessing.raw_shape
    counts = ", ".join(f"{len(examples['input']):,} {name}" for name, examples in experiment.dataset.splits.items())
    kind = "classes" if len(experiment.dataset.class_names) or task.has_classes else "value(s)"
    names = textwrap.shorten(", ".join(model_spec.class_names), 200, placeholder=" ...")
    return (
        f"{task.spec.task_name.capitalize()} of {len(size)}-D {model_spec.preprocessing.raw_dtype} inputs with "
        f"{channels} channel(s), {'in patches of' if model_spec.is_tiled else 'at'} {'×'.join(map(str, size))}. "
        f"Examples: {counts}.\n{len(model_spec.class_names):,} {kind}: {names}"
    )


def _format_flag_value(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value).lower()
