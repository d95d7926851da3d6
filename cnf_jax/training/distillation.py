"""The teacher's part of the training step: it predicts the student's augmented batch, converted to its own inputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from cnf_jax.data.columns import Column
from cnf_jax.data.conversion import LUMA_WEIGHTS, MAX_STRETCH
from cnf_jax.data.custom.spec_inference import MAX_SIZES
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.errors import UserError
from cnf_jax.inference.model_spec import ModelSpec
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.models.fabric import Fabric
from cnf_jax.tasks.base import DatasetStatistics, InferredOverride
from cnf_jax.training.teacher import match_outputs
from cnf_jax.zoo.input_specs import sample_examples


@dataclass(frozen=True, eq=False)
class Distiller:
    """Maps a student's raw inputs to the teacher's predictions, in the student's output order and size."""

    teacher: TrainedModel
    student: ModelSpec
    value_scale: float  # from the student's raw values to the teacher's

    def predict(self, variables: Any, raw: Array, dtype: Any) -> dict[str, Array]:
        """Runs the teacher with `variables` in evaluation mode. `raw` is float32, and includes `data.pad`."""
        teacher: ModelSpec = self.teacher
        if isinstance(teacher.model, Fabric):  # the number of scales would otherwise follow from the input size
            options = teacher.options | {"scales": teacher.fabric_spec.topology.scales}
            teacher = replace(self.teacher.model_spec, options=options)
        inputs = teacher.preprocessing(self.convert_inputs(raw))
        predictions = teacher.decode_outputs(teacher.create_model_in_dtype(dtype).apply(variables, inputs, train=False))
        matched = {}
        for target in self.student.targets:
            prediction = predictions[target.name]
            if prediction.ndim > 1:
                prediction = prediction[..., np.array(match_outputs(teacher, target))]
            matched[target.name] = _resize(prediction, raw.shape[1:-1]) if target.is_per_pixel else prediction
        return matched

    def convert_inputs(self, raw: Array) -> Array:
        """Converts the value scale, the channels and the size, as the teacher's `InputSpec` does for a file."""
        input_spec, original_size = self.teacher.file_intake, self.student.preprocessing.raw_shape[:-1]
        x = _crop_or_pad_center(raw, original_size) * self.value_scale  # reverts `data.pad`
        if x.shape[-1] != input_spec.channels:
            x = (
                x.repeat(3, -1)
                if x.shape[-1] == 1
                else (x * jnp.array(LUMA_WEIGHTS, ndmin=x.ndim)).sum(-1, keepdims=True)
            )
        if input_spec.transpose_files != self.student.file_intake.transpose_files:
            x = x.swapaxes(1, 2)
        x = _resize(x, np.rint(self._compute_zoom(x.shape[1:-1]) * x.shape[1:-1]).clip(1).astype(int).tolist())
        return x if self.teacher.is_per_pixel else _crop_or_pad_center(x, self.teacher.preprocessing.raw_shape[:-1])

    def _compute_zoom(self, size: Sequence[int]) -> np.ndarray:
        """Returns the factor per axis that gives an input of `size` the teacher's resolution."""
        teacher_spec, student_spec = self.teacher.file_intake, self.student.file_intake
        if teacher_spec.kind == "audio":
            rates = teacher_spec.sample_rate, student_spec.sample_rate
            return np.array([rates[0] / rates[1] if rates[0] and rates[1] else 1.0])
        if not self.teacher.is_per_pixel:
            zoom = np.divide(self.teacher.preprocessing.raw_shape[:-1], size)
            max_stretch = math.inf if teacher_spec.masks or teacher_spec.volume else MAX_STRETCH
            return np.minimum(zoom, max_stretch * zoom.min())
        if teacher_spec.volume and student_spec.volume:
            return np.divide(student_spec.volume.spacing, teacher_spec.volume.spacing)
        return np.divide(teacher_spec.size or size, student_spec.size or size)


def create_distiller(teacher: TrainedModel, student: ModelSpec, train_inputs: Column) -> Distiller:
    """Raises `UserError` if the student's inputs cannot be converted to the teacher's."""
    teacher_spec, student_spec = teacher.file_intake, student.file_intake
    layouts = [_describe_layout(teacher_spec), _describe_layout(student_spec)]
    is_gray_and_rgb = teacher_spec.kind == "image" and {teacher_spec.channels, student_spec.channels} == {1, 3}
    if layouts[0] != _describe_layout(replace(student_spec, channels=teacher_spec.channels)) or (
        teacher_spec.channels != student_spec.channels and not is_gray_and_rgb
    ):
        raise UserError(f"train.teacher takes {layouts[0]}, and these are {layouts[1]}. Use another teacher.")
    has_unknown_zoom = bool(teacher_spec.size) != bool(student_spec.size) and not teacher_spec.volume
    if teacher.is_per_pixel and has_unknown_zoom and (student.is_tiled or student_spec.size):
        raise UserError(f"train.teacher segments inputs with data.size={teacher_spec.size}. Use the same value.")
    value_scale = _compute_value_scale(teacher_spec, student_spec)
    values = value_scale * np.concatenate([example.ravel() for example in sample_examples(train_inputs)])
    if teacher_spec.value_range:
        try:
            teacher_spec.value_range.validate(values, is_image=teacher_spec.kind == "image")
        except UserError as error:
            raise UserError(f"train.teacher cannot use this data: {error}") from error
    if teacher_spec.normalize_digits and np.median(values) > 255 / 2:
        raise UserError("train.teacher takes light digits on a dark background. Set data.normalize_digits=true.")
    return Distiller(teacher, student, value_scale)


def infer_student_size(statistics: DatasetStatistics, known: Mapping[str, Any]) -> InferredOverride:
    """Downsamples inputs that were read at the teacher's size to about the size that a run without it would have."""
    size = statistics.median_size
    factor = min(math.ceil(max(size) / MAX_SIZES[len(size)]), *size)
    is_inferred = factor > 1 and known.keys().isdisjoint(("data.size", "data.max_size", "data.downsample"))
    return InferredOverride({"data.downsample": factor} if is_inferred else {}, "only the teacher needs its size")


def _describe_layout(input_spec: InputSpec) -> str:
    kind = f"volumes (CT: {input_spec.ct_channel_flags})" if input_spec.volume else "inputs"
    return f"{input_spec.rank}-D {kind} with {input_spec.channels} channel(s)"


def _compute_value_scale(teacher_spec: InputSpec, student_spec: InputSpec) -> float:
    """Returns the ratio of the white levels, or for audio that of the full scales."""
    specs = teacher_spec, student_spec
    if teacher_spec.kind == "audio":
        teacher_level, student_level = (2**15 if each.dtype == "int16" else 1 for each in specs)
        return teacher_level / student_level
    if teacher_spec.white_level and student_spec.white_level and {each.dtype for each in specs} != {"uint16"}:
        return teacher_spec.white_level / student_spec.white_level
    if teacher_spec.kind == "image" and teacher_spec.white_level and teacher_spec.dtype != student_spec.dtype:
        raise UserError(
            f"train.teacher takes values from 0 to {teacher_spec.white_level}, and the scale of these "
            f"{student_spec.dtype} inputs is unknown. Save them as {teacher_spec.dtype}."
        )
    return 1.0


def _crop_or_pad_center(x: Array, size: Sequence[int]) -> Array:
    margins = np.subtract(size, x.shape[1:-1]).tolist()  # negative to crop
    widths = [(int(margin / 2), margin - int(margin / 2), 0) for margin in margins]
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *widths, (0, 0, 0)])


def _resize(x: Array, size: Sequence[int]) -> Array:
    return jax.image.resize(x, (len(x), *size, x.shape[-1]), "linear")
