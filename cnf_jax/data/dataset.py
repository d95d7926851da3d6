"""The splits of a data set, and the specification of a target."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cnf_jax.data.boxes import BOXES
from cnf_jax.data.input_spec import InputSpec

TARGET_NAMES = ("label", "mask", BOXES)
"""The columns that can hold a target, in the order of a model's outputs."""

PIXEL_TARGET_NAMES = ("mask",)
"""The targets that have a value per pixel, which resizing, augmentation and patches transform with the input."""

Examples = Mapping[str, Any]
"""Columns with one row per example. Each is an array, except that `input` and `mask` may both be a `LazyColumn`.

- `input`: [examples, *size, channels], raw, in the data set's own dtype.
- `label`: [examples] class indices, or for regression [examples] or [examples, values] floats.
- `mask`: [examples, *size] class indices.
- `boxes`: [examples, slots, 6], as `data.boxes` describes.
- `superpixels`: [examples, *size] optional superpixel ids from 0.
- `name`: [examples] strings, for custom data: the file's path inside the directory, or the array row.
"""


@dataclass(frozen=True)
class TargetSpec:
    """Describes one output of a model. It is stored with the model.

    Attributes:
        name: The column that holds the target: "label" for one per example, "mask" for one per pixel, or "boxes".
        task_name: The name under which its `Task` is registered.
        output_names: The class names, or the names of the regression values.
        parameters: The JSON values that `Task.fit_parameters` computed from the training targets.

    Examples:
        >>> import cnf_jax
        >>> cnf_jax.load("part_labels_sparse").targets[0].task_name
        'segmentation'
    """

    name: str
    task_name: str
    output_names: tuple[str, ...]
    parameters: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_per_pixel(self) -> bool:
        return self.name in PIXEL_TARGET_NAMES

    @property
    def is_spatial(self) -> bool:
        """Whether the target has positions in the input, so that a model can learn it from patches."""
        return self.is_per_pixel or self.name == BOXES

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "task": self.task_name, "outputs": self.output_names, "parameters": self.parameters}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "TargetSpec":
        return cls(fields["name"], fields["task"], tuple(fields["outputs"]), fields["parameters"])


@dataclass(frozen=True)
class Dataset:
    """The splits of a data set, for `cnf_jax.train`.

    Attributes:
        train: A dict with `input`, of shape [examples, *size, channels], and a `label` per example, a `mask` per
            pixel, or both. Integer targets are class indices. Float labels select regression. For detection, `boxes`
            has an array per image, with a row of x_min, y_min, x_max, y_max and the class index for each object.
        test: The examples that score the final model, in the same form.
        validation: The optional examples that are scored during training.
        class_names: The names of the classes of the labels or boxes.
        mask_class_names: The names of the masks' classes.
        intake: For custom data, the `InputSpec` of its files. Its targets already have `data.ignore_label` applied.
        notes: For custom data, messages on what was inferred or skipped.
        value_names: The optional names of the regression values.
        category_ids: For boxes, the id of each class in predicted COCO files. By default it is the class index.

    Examples:
        >>> import cnf_jax, numpy as np
        >>> examples = {"input": np.zeros((6, 8, 8, 1), np.uint8), "label": np.arange(6) % 2}
        >>> list(cnf_jax.Dataset(train=examples, test=examples, class_names=("oak", "ash")).splits)
        ['train', 'test']
    """

    train: Examples
    test: Examples
    validation: Examples | None = None
    class_names: tuple[str, ...] = ()
    mask_class_names: tuple[str, ...] = ()
    intake: InputSpec | None = None
    notes: tuple[str, ...] = ()
    value_names: tuple[str, ...] = ()
    category_ids: tuple[int, ...] = ()

    @property
    def splits(self) -> dict[str, Examples]:
        splits = {"train": self.train, "validation": self.validation, "test": self.test}
        return {name: examples for name, examples in splits.items() if examples is not None}


def create_labeled_examples(inputs: np.ndarray, labels: np.ndarray) -> Examples:
    """Returns classification examples. `inputs` is copied if it is read-only or not contiguous."""
    return {"input": np.require(inputs, requirements=["C", "W"]), "label": labels.astype(np.int32)}


def select_examples(examples: Examples, rows: slice | np.ndarray) -> Examples:
    return {key: column[rows] for key, column in examples.items()}


def hold_out_validation(examples: Examples, size_divisor: int) -> tuple[Examples, Examples | None]:
    """Splits off the last `1 / size_divisor` of `examples` for validation; None if that is under one example."""
    if not (row_count := len(examples["input"]) // size_divisor):
        return examples, None
    return select_examples(examples, slice(-row_count)), select_examples(examples, slice(-row_count, None))


def create_numbered_names(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def create_value_names(count: int) -> tuple[str, ...]:
    """Returns the names of regression values that the data does not name."""
    return ("value",) if count == 1 else tuple(f"value_{index}" for index in range(count))
