"""The interface that every task implements."""

import abc
import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from cnf_jax.data.columns import Column, get_example_shapes
from cnf_jax.data.dataset import Dataset, Examples, TargetSpec, create_value_names
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.errors import UserError
from cnf_jax.tasks.error_analysis import ErrorAnalysis, ValueErrorAnalysis
from cnf_jax.tasks.losses import LossConfig, compute_weighted_mean
from cnf_jax.tasks.metrics import Metric, get_metric
from cnf_jax.tasks.writers import InputFiles, PredictionWriter, open_table_writer


class DatasetStatistics(NamedTuple):
    """The properties of a training split from which config keys are inferred."""

    is_per_pixel: bool  # of the main target
    example_count: int
    median_size: tuple[int, ...]
    class_counts: tuple[int, ...] = ()  # the examples or pixels of each class; empty for a task without classes
    has_mixed_sizes: bool = False
    is_audio: bool = False
    spacing: tuple[float, ...] | None = None  # of medical volumes, in millimeters per voxel
    run_lengths: tuple[float, ...] = ()  # of each class that occurs in a sample of the masks, in pixels along an axis
    validation_count: int = 0
    has_photographs: bool = False  # in color; not drawings or diagrams

    @property
    def is_series(self) -> bool:
        """Whether the inputs are 1-D, are not audio, and have one target each."""
        return len(self.median_size) == 1 and not (self.is_audio or self.is_per_pixel)

    @property
    def has_image_classes(self) -> bool:
        """Whether the inputs are 2-D, and the targets are classes of whole images."""
        return len(self.median_size) == 2 and bool(self.class_counts) and not self.is_per_pixel

    def compute_foreground_fraction(self, background: int | None) -> float:
        if not self.class_counts:
            return 1.0
        foreground_count = sum(count for index, count in enumerate(self.class_counts) if index != background)
        return foreground_count / max(sum(self.class_counts), 1)


class InferredOverride(NamedTuple):
    """Config values that follow from the data, with the reason that is printed beside them."""

    values: dict[str, Any]
    reason: str


MIRRORING = InferredOverride(
    {"augment.flip": True, "augment.flip_until": 0.75},
    "the remaining steps learn the classes that differ only by a reflection",
)


class Task(abc.ABC):
    """Defines how one target is validated, learned, predicted, scored and written.

    A subclass sets `metric_names` and implements `compute_item_losses`. The other members default to float values per
    example. It is added with `cnf_jax.register_task`, and selected with `data.task`.

    Attributes:
        target_name: The column of the target: "label" for one per example, "mask" for one per pixel, or "boxes".
        target_dtype: The dtype of the targets in a training step. An integer dtype means class indices.
        reader_name: The built-in task whose file layouts `custom` reads for this one.
        prediction_name: What `decode_outputs` returns. It is part of the name of an exported output.
        metric_names: The registered metrics that are always scored. The first is the default `evaluate.best_by`.
        train_metric_name: The name under which `compute_item_scores` is logged, if the task has that method.
        loss_name: The default `loss.name`, if the task uses the registered losses.
        loss_keys: Those of `loss.class_weights` and `loss.dice` that the task applies. The others are refused.
        is_calibrated: Whether training ends with `calibrate_parameters`.
        max_inferred_epochs: The upper limit of an inferred `train.epochs`.
        spec: The `TargetSpec` of this instance.
        config: The resolved config of the run, as nested dicts. It is empty until the config is resolved.

    Examples:
        >>> import cnf_jax, jax.numpy as jnp
        >>> class Count(cnf_jax.Task):
        ...     metric_names = ("mae",)
        ...     def compute_item_losses(self, outputs, targets, config):
        ...         return jnp.exp(outputs[:, 0]) - targets * outputs[:, 0]
        ...     def decode_outputs(self, outputs):
        ...         return jnp.exp(outputs[:, 0])
        >>> Count(cnf_jax.TargetSpec("label", "count", ("cells",))).decode_outputs(jnp.zeros((2, 1))).tolist()
        [1.0, 1.0]
    """

    target_name: ClassVar[str] = "label"
    target_dtype: ClassVar[str] = "float32"
    reader_name: ClassVar[str] = "regression"
    prediction_name: ClassVar[str] = "values"
    metric_names: ClassVar[tuple[str, ...]]
    train_metric_name: ClassVar[str | None] = None
    loss_name: ClassVar[str | None] = None
    loss_keys: ClassVar[tuple[str, ...]] = ()
    is_calibrated: ClassVar[bool] = False
    max_inferred_epochs: ClassVar[int] = 100

    def __init__(self, spec: TargetSpec, config: Mapping[str, Any] | None = None) -> None:
        self.spec, self.config = spec, config or {}

    @property
    def has_classes(self) -> bool:
        return np.dtype(self.target_dtype).kind == "i"

    # The data and the config

    @classmethod
    def matches_dataset(cls, dataset: Dataset) -> bool:
        """Returns whether `dataset` implies this task when `data.task` is not set."""
        return False

    @classmethod
    def get_output_names(cls, dataset: Dataset) -> tuple[str, ...]:
        """Returns the names of the classes or values in `dataset`."""
        value_count = math.prod(np.shape(dataset.train[cls.target_name])[1:2]) if cls.target_name == "label" else 1
        names = dataset.value_names if len(dataset.value_names) else create_value_names(value_count)
        if isinstance(names, str) or not len(names) == len(set(names)) == value_count:
            raise UserError(f"value_names must be a tuple of {value_count} different name(s), not {names!r}.")
        return tuple(map(str, names))

    def validate_targets(self, targets: Any, inputs: Column, ignore_label: object, split: str) -> Column:
        """Returns the targets of `split` as training reads them, or raises `UserError`."""
        example_count, value_count = len(inputs), len(self.spec.output_names)
        shapes: list[tuple[int, ...]] = [(example_count, value_count)]
        if value_count == 1:
            shapes.insert(0, (example_count,))
        if self.spec.is_per_pixel:
            shapes = [(example_count, *get_example_shapes(inputs)[0, :-1].tolist())]
        if targets.shape not in shapes or targets.dtype.kind not in "biuf":
            found = f"{targets.dtype} of shape {targets.shape}"
            raise UserError(f"The {split} {self.spec.name}s must be numbers of shape {shapes[0]}, not {found}.")
        if ignore_label is not None and np.isin(targets, np.array(ignore_label)).any():
            raise UserError(f"data.ignore_label={ignore_label} cannot skip values in arrays. Remove those examples.")
        with np.errstate(over="ignore"):
            targets = targets.astype(self.target_dtype, copy=False)
        if not np.isfinite(targets).all():
            raise UserError(f"The {split} {self.spec.name}s contain NaN or infinity. Remove those examples.")
        return targets if self.spec.is_per_pixel else targets.reshape(shapes[0])

    def fit_parameters(self, train_targets: Column) -> dict[str, Any]:
        """Returns JSON values that are stored with the model, and are available as `self.spec.parameters`."""
        return {}

    def fit_to_dataset(self, dataset: Dataset) -> dict[str, Any]:
        """Replaces `fit_parameters` in a task whose parameters depend on more than the training targets."""
        return self.fit_parameters(dataset.train[self.spec.name])

    def calibrate_parameters(self, predictions: np.ndarray, targets: np.ndarray) -> dict[str, Any]:
        """Returns the parameters to store, from the trained model's `predictions` of the validation `targets`."""
        return dict(self.spec.parameters)

    def can_inherit_head(self, source: TargetSpec) -> bool:
        """Returns whether fine-tuning keeps the head, and with it the parameters, of the source model's target."""
        return (source.task_name, source.output_names) == (self.spec.task_name, self.spec.output_names)

    def infer_config(self, statistics: DatasetStatistics, known: Mapping[str, Any]) -> list[InferredOverride]:
        """Returns values for the keys that a config with `infer` leaves unset. `known` has the other keys."""
        values = {"data.normalize": "dataset", "augment.preset": "none"}
        return [InferredOverride(values, "a value may depend on position, size, angle or brightness")]

    def resolve_loss_config(self, config: LossConfig, train_targets: Column) -> LossConfig:
        """Returns `config` with the values that follow from `train_targets`, or raises `UserError`."""
        return config

    # Traced by JAX

    @property
    def output_count(self) -> int:
        """The number of channels of the head."""
        return len(self.spec.output_names)

    @abc.abstractmethod
    def compute_item_losses(self, outputs: Array, targets: Array, config: LossConfig) -> Array:
        """Returns one loss per example or pixel. `outputs` has `output_count` channels on its last axis."""

    def compute_item_scores(self, outputs: Array, targets: Array) -> Array:
        """Returns one value of the training metric per example or pixel."""
        return jnp.zeros(outputs.shape[:-1])

    def compute_item_weights(self, targets: Array, config: LossConfig) -> Array:
        """Returns the weight of each example or pixel in the loss. Augmentation marks a missing pixel with NaN."""
        return ~jnp.isnan(targets) if self.spec.is_per_pixel else jnp.ones(len(targets))

    def compute_loss(self, outputs: Array, targets: Array, config: LossConfig, batch_targets: Array) -> Array:
        """Returns a microbatch's contribution to the mean loss of the batch that has `batch_targets`."""
        finite_targets = targets if self.has_classes else jnp.nan_to_num(targets)
        losses = self.compute_item_losses(outputs.astype(jnp.float32), finite_targets, config)
        if jnp.shape(losses) != outputs.shape[:-1]:
            raise UserError(
                f"The loss {config.name!r} of the task {self.spec.task_name!r} must return a value per example or "
                f"pixel, of shape {outputs.shape[:-1]}, not {jnp.shape(losses)}."
            )
        weights, batch_weights = (self.compute_item_weights(each, config) for each in (targets, batch_targets))
        return compute_weighted_mean(losses, weights, batch_weights)

    def compute_distillation_losses(self, outputs: Array, predictions: Array, temperature: float) -> Array:
        """Returns losses whose mean is the distance to a teacher's `predictions`, which are decoded outputs."""
        return jnp.square(self.decode_outputs(outputs) - predictions)

    def compute_train_metric(self, outputs: Array, targets: Array, batch_targets: Array) -> Array:
        weights, batch_weights = (self.compute_item_weights(each, LossConfig()) for each in (targets, batch_targets))
        return compute_weighted_mean(self.compute_item_scores(outputs, targets), weights, batch_weights)

    def decode_outputs(self, outputs: Array) -> Array:
        """Maps float32 head outputs to what `predict` and exports return. Per pixel, the channel axis must stay."""
        return outputs[:, 0] if outputs.shape[1:] == (1,) else outputs

    def sample_output_gradients(self, key: PRNGKeyArray, outputs: Array) -> Array:
        """Returns noise whose covariance is the Fisher information of `outputs`, for the importance of edges."""
        return jax.random.rademacher(key, outputs.shape, outputs.dtype)

    # Scores and files, on the host

    def resolve_metric(self, name: str) -> Metric:
        """Returns the definition of the metric `name`, which `get_metric` then validates for this task."""
        return get_metric(name)

    def get_metric(self, name: str) -> Metric:
        metric = self.resolve_metric(name)
        if metric.task_name not in (None, self.reader_name):
            raise UserError(
                f"The metric {name!r} is for {metric.task_name}. Choose another from `cnf-jax list metrics`."
            )
        if metric.target_dtype not in (None, self.target_dtype):
            raise UserError(
                f"The metric {name!r} does not apply to {self.spec.task_name}: it takes {metric.target_dtype} targets, "
                f"not {self.target_dtype}. Choose another from `cnf-jax list metrics`."
            )
        if metric.is_per_output:
            finish, names = metric.compute_score, self.spec.output_names
            return metric._replace(finish=lambda states: dict(zip(names, finish(states), strict=True)))
        return metric

    def select_items(self, predictions: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the predictions and targets as metrics take them: a row per example or pixel that is scored."""
        if self.spec.is_per_pixel:
            return predictions.reshape(targets.size, -1), targets.ravel()
        return predictions, targets

    def collect_metric_states(self, names: Iterable[str], predictions: np.ndarray, batch: Examples) -> dict[str, Any]:
        items = self.select_items(predictions, batch[self.spec.name])
        metrics = {name: self.get_metric(name) for name in (*self.metric_names, *names)}
        keys = {name: (metric.collect, metric.finish is None) for name, metric in metrics.items()}
        name_by_key = {key: name for name, key in keys.items()}  # metrics with one key share a state
        states = {key: metrics[name].compute_state(name, *items) for key, name in name_by_key.items()}
        return {name: states[key] for name, key in keys.items()}

    def reduce_prediction(self, prediction: np.ndarray) -> np.ndarray:
        """Returns the part of a per-pixel `prediction` that the writer needs. It is applied to rows of the image."""
        return prediction

    def open_writer(
        self, inputs: InputFiles, output: Path | None, input_spec: InputSpec
    ) -> contextlib.AbstractContextManager[PredictionWriter]:
        """Returns the writer of `cnf-jax predict`. `output` is the value of `--output`."""
        self._require_per_example("open_writer")
        return open_table_writer(inputs, output, self.spec.output_names, np.ravel)

    def create_error_analysis(self, example_names: Sequence[Any]) -> ErrorAnalysis:
        """Returns the collector of the tables and the figure that `cnf-jax evaluate` and `cnf-jax plot` write."""
        self._require_per_example("create_error_analysis")
        return ValueErrorAnalysis(self.spec.output_names, example_names)

    def _require_per_example(self, method: str) -> None:
        if self.spec.is_per_pixel:
            raise UserError(f"The per-pixel task {self.spec.task_name!r} must implement {method} for this command.")
