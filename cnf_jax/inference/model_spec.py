"""Everything that defines a model except its weights."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from cnf_jax.data.boxes import BOXES
from cnf_jax.data.dataset import TargetSpec
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.data.preprocessing import Preprocessing
from cnf_jax.errors import UserError
from cnf_jax.fabric.naming import to_named
from cnf_jax.fabric.spec import FabricSpec
from cnf_jax.models.fabric import Fabric
from cnf_jax.models.registry import accepts_option, create_model
from cnf_jax.models.summary import get_variable_shapes
from cnf_jax.tasks.base import Task
from cnf_jax.tasks.registry import create_task

OUTPUT_COUNT_OPTIONS = ("num_classes", "num_mask_classes")
"""The model options that set the number of outputs of the first and the second target."""


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """The architecture, the inputs and the targets of a model."""

    model_name: str
    options: dict[str, Any]
    preprocessing: Preprocessing
    targets: tuple[TargetSpec, ...]  # the first is the main target
    file_intake: InputSpec  # converts files, Pillow images and arrays to raw examples
    config: dict[str, Any] = field(default_factory=dict, repr=False)  # the resolved config of the training run
    dataset_input_spec: InputSpec | None = None  # `Dataset.intake` of the training data
    is_tiled: bool = False  # whether it was trained on patches, and so predicts in tiles of that size
    card: dict[str, Any] = field(default_factory=dict, repr=False)  # a pretrained model's scores and data license

    @property
    def model(self) -> nn.Module:
        return create_model(self.model_name, **self.options)

    def create_model_in_dtype(self, dtype: Any) -> nn.Module:
        """Returns the model with its `dtype` option set, if it accepts that option."""
        dtype_option = {"dtype": dtype} if accepts_option(self.model_name, "dtype") else {}
        return create_model(self.model_name, **self.options | dtype_option)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one training example after preprocessing."""
        return self.preprocessing.compute_input_shape(self.preprocessing.raw_shape)

    @property
    def fabric_spec(self) -> FabricSpec:
        if not isinstance(model := self.model, Fabric):
            raise UserError(f"The model {self.model_name!r} has no edges. This operation needs a fabric.")
        return model.create_fabric_spec(self.input_shape)

    @functools.cached_property
    def tasks(self) -> dict[str, Task]:
        """The task of each target, by the target's name."""
        return {target.name: create_task(target, self.config) for target in self.targets}

    @property
    def main_task(self) -> Task:
        return self.tasks[self.targets[0].name]

    @property
    def mask_task(self) -> Task | None:
        """The task that predicts a class per pixel, if the model has one."""
        return next((task for task in self.tasks.values() if task.spec.is_per_pixel and task.has_classes), None)

    @property
    def is_per_pixel(self) -> bool:
        """Whether every target is per pixel, so that the model takes inputs of any size in tiles."""
        return all(target.is_per_pixel for target in self.targets)

    @property
    def is_detector(self) -> bool:
        return self.targets[0].name == BOXES

    @property
    def has_pixel_target(self) -> bool:
        return any(target.is_per_pixel for target in self.targets)

    @property
    def classes(self) -> dict[str, tuple[str, ...]]:
        """The names of the classes or values of each target."""
        return {target.name: target.output_names for target in self.targets}

    @property
    def class_names(self) -> tuple[str, ...]:
        """The names of the classes or values of the main target."""
        return self.targets[0].output_names

    @functools.cached_property
    def variable_shapes(self) -> Any:
        """The shapes and dtypes of what `model.init` returns."""
        return get_variable_shapes(self.model, self.input_shape)

    @functools.cached_property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each array, by its name in a stored model."""
        placeholders = jax.tree.map(lambda leaf: np.empty(leaf.shape, []), self.variable_shapes)  # zero-size dtype
        return {name: array.shape for name, array in to_named(placeholders).items()}

    @functools.cached_property
    def head_weight_names(self) -> dict[str, set[str]]:
        """For each target, the names of the arrays whose shapes depend on its number of outputs."""
        names = {}
        for target, option in zip(self.targets, OUTPUT_COUNT_OPTIONS, strict=False):
            changes = {option: self.options[option] + 1} if option in self.options else {}
            wider_shapes = dataclasses.replace(self, options=self.options | changes).weight_shapes
            names[target.name] = {name for name, shape in self.weight_shapes.items() if wider_shapes.get(name) != shape}
        return names

    def split_outputs(self, outputs: Any) -> dict[str, Any]:
        """Returns the model's `outputs` by target. A model with one target returns a bare array."""
        return dict(outputs) if isinstance(outputs, Mapping) else dict.fromkeys(self.tasks, outputs)

    def decode_outputs(self, outputs: Any) -> dict[str, jax.Array]:
        """Returns the prediction of each target from the model's `outputs`."""
        outputs = self.split_outputs(outputs)
        return {name: task.decode_outputs(outputs[name].astype(jnp.float32)) for name, task in self.tasks.items()}
