"""Gives unlabeled examples the teacher's predictions as targets, so they are trained and scored like any others."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cnf_jax.data.boxes import BOXES, concatenate_boxes, is_object, stack_boxes
from cnf_jax.data.columns import (
    Column,
    LazyColumn,
    concatenate_columns,
    get_common_shape,
    get_example_shapes,
    get_index_dtype,
)
from cnf_jax.data.conversion import resize_nearest
from cnf_jax.data.custom.header_scan import compute_digest
from cnf_jax.data.custom.parallel import show_progress
from cnf_jax.data.custom.unlabeled import SOURCES, list_groups, read_unlabeled_examples, read_unlabeled_splits
from cnf_jax.data.dataset import Dataset, Examples, TargetSpec, select_examples
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.data.registry import create_default_input_spec
from cnf_jax.errors import UserError
from cnf_jax.inference.inputs import convert_example
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.tasks.base import Task
from cnf_jax.tasks.multilabel_metrics import apply_thresholds
from cnf_jax.tasks.tiled_detection import DEFAULT_MIN_SCORE, LABEL_FIELD
from cnf_jax.training.config import DataConfig
from cnf_jax.training.resume_validation import IS_PSEUDO_LABELED
from cnf_jax.training.teacher import match_outputs

_NAME_PREFIX = "(unlabeled)/"  # distinguishes the names from those of `data.dir`


def read_unlabeled_dataset(teacher: TrainedModel, data: DataConfig) -> Dataset:
    """Reads and splits `data.unlabeled_dir`, with the teacher's input specification and outputs."""
    assert data.unlabeled_path is not None
    notes: list[str] = []
    reader_config = replace(data, size=None, max_size=None) if teacher.is_detector else data  # its task resizes
    splits, input_spec = read_unlabeled_splits(data.unlabeled_path, teacher.file_intake, reader_config, notes)
    fields: dict[str, Any] = {
        split: label_examples(teacher, teacher.targets, examples, input_spec) for split, examples in splits.items()
    }
    if teacher.is_detector and not is_object(fields["train"][BOXES]).any():
        raise UserError(f"train.teacher finds no box in {data.unlabeled_dir}. Use images like its training images.")
    for target in teacher.targets:
        task = teacher.tasks[target.name]
        label_field = "value_names" if task.reader_name == "regression" else "class_names"
        fields["mask_class_names" if target.is_per_pixel and task.has_classes else label_field] = target.output_names
    notes.append("The files have no labels. The validation and test scores measure agreement with the teacher.")
    category_ids = tuple(teacher.targets[0].parameters.get("category_ids", ()))
    return Dataset(**fields, intake=input_spec, notes=tuple(notes), category_ids=category_ids)


def add_pseudo_labeled_examples(
    teacher: TrainedModel, data: DataConfig, dataset: Dataset, targets: Sequence[TargetSpec]
) -> Dataset:
    """Appends the files of `data.unlabeled_dir` to the training split, except copies of the examples of `dataset`.

    A detector has no loss in the step, so without that directory it labels a copy of the training images.
    """
    notes, input_spec = list(dataset.notes), dataset.intake or _create_array_input_spec(teacher, data, dataset)
    if data.unlabeled_path:
        examples = read_unlabeled_examples(data.unlabeled_path, input_spec, data, notes)
        examples = _remove_known_examples(examples, data, dataset, notes)
    elif teacher.is_detector:
        examples = {name: column for name, column in dataset.train.items() if name != BOXES}
    else:
        return dataset
    added = label_examples(teacher, targets, examples, input_spec)
    notes.append(f"The teacher labeled {len(added['input']):,} additional training examples.")
    if "name" in added:
        added["name"] = np.array([f"{_NAME_PREFIX}{name}" for name in added["name"]], object)
    splits: dict[str, Any] = dataset.splits
    splits["train"] = {**dataset.train, IS_PSEUDO_LABELED: np.zeros(len(dataset.train["input"]), bool)}
    inputs = added["input"], dataset.train["input"]
    if any(isinstance(each, LazyColumn) for each in inputs) or len(set(map(get_common_shape, inputs))) > 1:
        added = _convert_to_lazy(added, targets)
        splits = {split: _convert_to_lazy(examples, targets) for split, examples in splits.items()}
    train = splits["train"]
    splits["train"] = {
        name: (concatenate_boxes if name == BOXES else concatenate_columns)(train[name], column)
        for name, column in added.items()
        if name in train
    }
    return replace(dataset, **splits, notes=tuple(notes))


def label_examples(
    teacher: TrainedModel, targets: Sequence[TargetSpec], examples: Examples, input_spec: InputSpec
) -> dict[str, Any]:
    """Returns `examples`, which were read with `input_spec`, with the teacher's predictions as `targets`."""
    inputs = examples["input"]
    teacher_inputs: Iterable[np.ndarray] = inputs
    if SOURCES not in examples:
        teacher_inputs = (convert_example(each, teacher) for each in inputs)
    elif input_spec != teacher.file_intake:
        teacher_inputs = map(teacher.file_intake.read, examples[SOURCES])
    predictor = teacher.create_predictor("float32", min_score=DEFAULT_MIN_SCORE)
    predictions = show_progress(predictor.predict_stream(teacher_inputs, reduce=True), "Labeling", len(inputs))
    orders = {target.name: np.array(match_outputs(teacher, target)) for target in targets}
    rows: dict[str, list[Any]] = {name: [] for name in orders}
    for prediction, shape in zip(predictions, get_example_shapes(inputs).tolist(), strict=True):
        for name, order in orders.items():
            row = _convert_prediction(teacher.tasks[name], prediction[name], order, tuple(shape[:-1]))
            rows[name].append(_CompressedMask(row, len(order)) if name == "mask" else row)
    columns = {name: column for name, column in examples.items() if name != SOURCES}
    for name, values in rows.items():
        if name == "mask":
            masks = _create_mask_column(values)
            columns[name] = masks if isinstance(inputs, LazyColumn) else np.stack(list(masks))
        else:
            columns[name] = stack_boxes(values) if name == BOXES else np.stack(values)
    return columns | {IS_PSEUDO_LABELED: np.ones(len(inputs), bool)}


def _convert_prediction(task: Task, prediction: np.ndarray, order: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Returns the target of one example. `order` is the result of `match_outputs`."""
    student_indices = np.argsort(order).astype(get_index_dtype(len(order)))
    if task.spec.name == BOXES:
        classes = student_indices[prediction[:, LABEL_FIELD].astype(int)]
        return np.column_stack([prediction[:, :4], classes, np.zeros(len(classes))])
    if task.spec.is_per_pixel:  # `reduce_prediction` has selected the classes
        return resize_nearest(student_indices[prediction] if task.has_classes else prediction[..., 0], size)
    if task.has_classes:
        return student_indices[prediction.argmax()]
    if "thresholds" in task.spec.parameters:  # a multi-label model
        prediction = apply_thresholds(prediction, task.spec.parameters["thresholds"]).astype(task.target_dtype)
    return prediction[order] if np.ndim(prediction) else prediction


class _CompressedMask:
    """A mask in a small fraction of its memory, since the inputs may be streamed from their files."""

    def __init__(self, mask: np.ndarray, class_count: int) -> None:
        self.content, self.shape, self.dtype = zlib.compress(mask.tobytes(), 1), mask.shape, mask.dtype
        self.class_counts = np.bincount(mask[mask >= 0].astype(np.int32), minlength=class_count)[:class_count]

    def decompress(self) -> np.ndarray:
        return np.frombuffer(zlib.decompress(self.content), self.dtype).reshape(self.shape)


def _create_mask_column(masks: Sequence[_CompressedMask]) -> LazyColumn:
    shapes, counts = np.array([mask.shape for mask in masks]), np.array([mask.class_counts for mask in masks])
    digests = np.array([compute_digest(mask.content) for mask in masks], np.uint64)
    return LazyColumn(_CompressedMask.decompress, np.fromiter(masks, object), shapes, masks[0].dtype, digests, counts)


def _convert_to_lazy(examples: Examples, targets: Sequence[TargetSpec]) -> dict[str, Any]:
    """Returns `examples` with a lazy `input` and `mask`, which can be concatenated with examples of other sizes."""
    columns, inputs = dict(examples), examples["input"]
    if not isinstance(inputs, LazyColumn):
        rows, shapes = np.arange(len(inputs)), get_example_shapes(inputs)
        columns["input"] = LazyColumn(inputs.__getitem__, rows, shapes, inputs.dtype, _compute_digests(inputs))
        if targets[-1].is_per_pixel:
            class_count = len(targets[-1].output_names)
            columns["mask"] = _create_mask_column([_CompressedMask(mask, class_count) for mask in examples["mask"]])
    return columns


def _compute_digests(inputs: Column) -> np.ndarray:
    return np.fromiter(map(compute_digest, inputs), np.uint64)


def _remove_known_examples(examples: Examples, data: DataConfig, dataset: Dataset, notes: list[str]) -> Examples:
    """Removes the copies of labeled examples, and the examples that share a group with a held-out one."""
    labeled_digests = np.concatenate([_compute_digests(each["input"]) for each in dataset.splits.values()])
    is_known = np.isin(_compute_digests(examples["input"]), labeled_digests)
    if data.groups:
        held_out_names = [name for split, each in dataset.splits.items() if split != "train" for name in each["name"]]
        held_out_groups = set(list_groups(held_out_names, data.groups))
        is_known |= [group in held_out_groups for group in list_groups(list(examples["name"]), data.groups)]
    description = "copies of labeled examples" + " or in a held-out group" * bool(data.groups)
    if is_known.all():
        raise UserError(f"All files in data.unlabeled_dir are {description}. Unset it, or add other files.")
    if is_known.any():
        notes.append(f"Skipped {is_known.sum():,} unlabeled file(s) that are {description}.")
    return select_examples(examples, ~is_known)


def _create_array_input_spec(teacher: TrainedModel, data: DataConfig, dataset: Dataset) -> InputSpec:
    """Returns the specification that converts a file to the format of the arrays in `dataset`."""
    inputs, preprocessing = dataset.train["input"], teacher.preprocessing
    shape = tuple(get_example_shapes(inputs)[0].tolist())
    if (shape, inputs.dtype.name) == (preprocessing.raw_shape, preprocessing.raw_dtype):
        return teacher.file_intake
    keeps_size = teacher.is_per_pixel or teacher.is_detector
    return create_default_input_spec(shape, inputs.dtype, segmentation=keeps_size, data_name=data.name)
