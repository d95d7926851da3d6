"""Fine-tuning: the config keys, input scale and weights that a run inherits from its source, the `init_from` model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from cnf_jax.data.boxes import BOXES
from cnf_jax.data.columns import LazyColumn, get_example_shapes
from cnf_jax.data.custom.config import CustomDataConfig
from cnf_jax.data.dataset import Dataset, TargetSpec
from cnf_jax.errors import UserError
from cnf_jax.inference.inputs import convert_inputs
from cnf_jax.inference.model_spec import OUTPUT_COUNT_OPTIONS, ModelSpec
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.models.encoder import require_image_rank
from cnf_jax.models.fabric import TASK_TARGETS, Fabric
from cnf_jax.models.registry import accepts_option, get_serializable_defaults
from cnf_jax.tasks.base import InferredOverride
from cnf_jax.tasks.registry import TASKS, create_task
from cnf_jax.training.config import DataConfig, ExperimentConfig
from cnf_jax.training.encoder_transfer import convert_source_arrays, get_encoder_name, is_timm_model, needs_fabric
from cnf_jax.training.freezing import FreezeMask
from cnf_jax.zoo.input_specs import SAMPLE_COUNT, needs_digit_normalization, sample_examples

if TYPE_CHECKING:
    from cnf_jax.data.custom.loading import DatasetPreview

INHERITED_KEYS = ("model.name", "model.connectivity", "data.normalize", "data.pad", "data.downsample")
"""The keys that are inherited from the source and that `default_config` sets."""

_IMAGE_SIZE_KEYS = ("image_sides", "image_extent")  # of a detector's parameters

RUNTIME_MODEL_KEYS = ("model.dropout", "model.drop_connect", "model.remat", "model.lowering")
"""The model options that affect no weight shape, and so may differ from the source's."""


def inherit_model_keys(source: ModelSpec, known: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the source's model keys that are not `known`. Its scales are kept for inputs of any size."""
    name, options = known.get("model.name", source.model_name), source.options | {"encoder": get_encoder_name(source)}
    if isinstance(source.model, Fabric):
        options["scales"] = source.fabric_spec.topology.scales
    derived_options = (*OUTPUT_COUNT_OPTIONS, "task", "dtype")
    options = {key: value for key, value in options.items() if accepts_option(name, key) and key not in derived_options}
    return _remove_known_keys({f"model.{key}": value for key, value in ({"name": name} | options).items()}, known)


class ReaderKeys:
    """Sets the keys of `data` that read custom files as the source's files were read."""

    def __init__(self, source: ModelSpec, known: Mapping[str, Any], data: DataConfig) -> None:
        self._source, self._known = source, known
        keys = {key: getattr(source.file_intake, key) for key in ("rank", "channels", "sample_rate", "size")}
        if "data.max_size" in known or (source.is_per_pixel and source.dataset_input_spec is None):
            del keys["size"]  # a built-in data set's size does not constrain masks
        if is_timm_model(source):  # the files determine the rank and the channels, and `adapt` sets the size
            keys = {"channels": keys["channels"]} if known.get("data.normalize") == "source" else {}
        self.data = replace(data, **{key: value for key, value in keys.items() if f"data.{key}" not in known})

    def adapt(self, preview: "DatasetPreview") -> CustomDataConfig:
        """Updates `data` once the reader has listed the files, and returns it."""
        if is_timm_model(self._source):
            self._adapt_to_encoder(preview)
        target = TargetSpec(TASKS[preview.task_name].target_name, preview.task_name, ())
        has_source_size = target.is_per_pixel and self._source.has_pixel_target
        if target.is_spatial and not has_source_size and "data.size" not in self._known:
            self.data = replace(self.data, size=None)  # a classifier's input size suits neither masks nor boxes
        is_size_inherited = self._known.keys().isdisjoint(("data.normalize_digits", "data.size", "data.max_size"))
        if is_size_inherited and not target.is_spatial:
            class_names, read_samples = preview.output_names, lambda: preview.read_samples(SAMPLE_COUNT)
            if needs_digit_normalization(self._source, class_names, read_samples):
                self.data = replace(self.data, normalize_digits=True)
        return replace(self.data, task=preview.task_name if self.data.task else None)

    def _adapt_to_encoder(self, preview: "DatasetPreview") -> None:
        """Checks that the files are images. Those with labels are read at the size of the encoder's pretraining."""
        for example in preview.read_samples(1):
            require_image_rank(example.ndim - 1)
        has_size = not self._known.keys().isdisjoint(("data.size", "data.max_size"))
        if not (has_size or needs_fabric([TASKS[preview.task_name].target_name])):
            self.data = replace(self.data, size=self._source.file_intake.size)


def convert_dataset(
    source: ModelSpec, dataset: Dataset, targets: Sequence[TargetSpec], *, keeps_normalization: bool
) -> Dataset:
    """Converts input arrays to the channels of `source`, and to its scale if the run keeps its normalization.

    Files have already been read with the channels of `source`, at their own scale.
    """
    inputs, input_spec = dataset.train["input"], source.file_intake
    if is_timm_model(source):
        require_image_rank(get_example_shapes(inputs).shape[1] - 1)
        if not keeps_normalization:  # the stem is adapted instead
            return dataset
    needs_scaling = keeps_normalization and not _has_source_scale(source, dataset)
    if dataset.intake is not None or isinstance(inputs, LazyColumn):
        if needs_scaling:
            raise UserError(
                f"These {inputs.dtype} inputs are not on the scale of init_from, whose inputs are {input_spec.dtype}. "
                "Save them as its training data was saved, or set data.normalize=dataset."
            )
        return dataset
    if inputs.ndim - 2 != input_spec.rank:
        return dataset
    may_be_digits = inputs.dtype == np.uint8 and not targets[-1].is_spatial
    is_digits = may_be_digits and needs_digit_normalization(
        source, targets[0].output_names, lambda: sample_examples(inputs)
    )
    if not (needs_scaling or is_digits):
        if input_spec.kind != "image" or inputs.shape[-1] == input_spec.channels:
            return dataset
        input_spec = replace(input_spec, dtype=inputs.dtype.name, white=None, value_range=None)
    conversion_spec = replace(
        source,
        file_intake=replace(input_spec, normalize_digits=is_digits),
        preprocessing=replace(source.preprocessing, raw_dtype=input_spec.dtype),
    )
    splits: dict[str, Any] = {
        name: {**examples, "input": convert_inputs(examples["input"], conversion_spec)[0]}
        for name, examples in dataset.splits.items()
    }
    return replace(dataset, **splits)


def inherit_preprocessing_keys(
    source: ModelSpec, dataset: Dataset, targets: Sequence[TargetSpec], known: Mapping[str, Any]
) -> InferredOverride:
    """Returns the source's preprocessing keys. Its normalization is inherited only for inputs on the same scale."""
    _check_topology(source, targets, known)
    preprocessing, channels = source.preprocessing, get_example_shapes(dataset.train["input"])[0, -1]
    if is_timm_model(source) and known.get("data.normalize") == "source" and channels != source.input_shape[-1]:
        raise UserError(f"data.normalize=source needs RGB inputs, and these have {channels} channel(s). Unset it.")
    values: dict[str, Any] = {"data.normalize": "source"} if _has_source_scale(source, dataset) else {}
    if not needs_fabric([targets[0].name]):
        values |= {"data.pad": preprocessing.pad, "data.downsample": preprocessing.downsample}
    elif targets[0].name == BOXES:
        has_same_sizes = all(
            source.targets[0].parameters.get(key) == targets[0].parameters[key] for key in _IMAGE_SIZE_KEYS
        )
        if has_same_sizes and "data.size" not in known:
            values |= {"data.size": source.config["data"]["size"], "train.patch_size": preprocessing.raw_shape[:-1]}
    elif source.is_tiled:
        values["train.patch_size"] = preprocessing.raw_shape[:-1]
    return InferredOverride(_remove_known_keys(values, known), "as in init_from")


def inherit_target(source: ModelSpec, target: TargetSpec) -> TargetSpec:
    """Returns the source's target if its head can be inherited, so that predictions start unchanged, else `target`."""
    if target.name == BOXES:  # its parameters describe the data, and not the head
        return target
    return next(filter(create_task(target).can_inherit_head, source.targets), target)


def select_inherited_weights(
    source: TrainedModel, model_spec: ModelSpec, config: ExperimentConfig
) -> dict[str, np.ndarray]:
    """Returns the source's arrays by stored name, without the heads whose task or outputs differ."""
    source_layout, layout = (
        f"{len(each.input_shape) - 1}-D with {each.input_shape[-1]} channel(s)" for each in (source, model_spec)
    )
    if source_layout != layout and not is_timm_model(source):
        raise UserError(f"The inputs of init_from are {source_layout}, and these are {layout}. Use another model.")
    source_arrays, shapes = convert_source_arrays(source, model_spec), model_spec.weight_shapes
    is_same_architecture = (source.model_name, list(source.tasks)) == (model_spec.model_name, list(model_spec.tasks))
    new_head_names = {
        name
        for target in model_spec.targets
        if not is_same_architecture or not any(map(create_task(target).can_inherit_head, source.targets))
        for name in model_spec.head_weight_names[target.name]
    }
    inherited = {name: source_arrays[name] for name in shapes.keys() - new_head_names if name in source_arrays}
    has_other_shapes = any(array.shape != shapes[name] for name, array in inherited.items())
    if has_other_shapes or not inherited or (is_same_architecture and source_arrays.keys() != shapes.keys()):
        raise _create_mismatch_error(source, model_spec)
    if config.train.freeze and (new_names := FreezeMask(model_spec, config.train.freeze).names - inherited.keys()):
        raise UserError(
            f"train.freeze includes {min(new_names)}, which is new and must be trained. List other modules."
        )
    return inherited


def _has_source_scale(source: ModelSpec, dataset: Dataset) -> bool:
    """Returns whether the normalization of `source` suits the values of `dataset`."""
    inputs, input_spec = dataset.train["input"], source.file_intake
    if (dataset.intake and dataset.intake.ct_channel_flags) != input_spec.ct_channel_flags:
        return False
    if source.preprocessing.mean is None:
        return True
    if inputs.dtype.name != input_spec.dtype:
        return False
    if is_timm_model(source) and get_example_shapes(inputs)[0, -1] != input_spec.channels:
        return False
    if inputs.dtype == np.uint8 and input_spec.white and max(map(np.max, sample_examples(inputs))) > input_spec.white:
        return False
    declared_spec = source.dataset_input_spec or input_spec  # an inferred white level has a `value_range` beside it
    if dataset.intake and not declared_spec.value_range and dataset.intake.white != declared_spec.white:
        return False
    if input_spec.value_range:
        try:
            sample = np.concatenate([example.ravel() for example in sample_examples(inputs)])
            input_spec.value_range.validate(sample, is_image=input_spec.kind == "image")
        except UserError:
            return False
    return True


def _check_topology(source: ModelSpec, targets: Sequence[TargetSpec], known: Mapping[str, Any]) -> None:
    """Raises `UserError` for inherited `edges` or `exits` that do not suit `targets`. It names `init_from`."""
    model_task = next(task for task, names in TASK_TARGETS.items() if names == tuple(each.name for each in targets))
    if not isinstance(model := source.model, Fabric) or model_task == model.task:
        return
    if known.get("model.exits") and any(target.is_spatial for target in targets):
        raise UserError(
            f"init_from has early exits, and a {model_task} fabric cannot. Set model.exits=() to drop them."
        )
    if model.edges and known.get("model.edges") == model.edges:
        try:
            model.clone(task=model_task, exits=(), num_mask_classes=1).create_fabric_spec(source.input_shape)
        except UserError as error:
            raise UserError(
                f"init_from was pruned for {model.task}, and its edges do not suit {model_task}. "
                "Start from the fabric that it was pruned from."
            ) from error


def _create_mismatch_error(source: ModelSpec, model_spec: ModelSpec) -> UserError:
    source_options, options = (
        {"name": each.model_name} | get_serializable_defaults(each.model_name) | each.options
        for each in (source, model_spec)
    )
    ignored_keys = (*OUTPUT_COUNT_OPTIONS, "task", *(["scales"] if source_options.get("scales") is None else []))
    differences = [
        f"model.{key} is {value!r} here and {source_options[key]!r} there"
        for key, value in options.items()
        if key in source_options and key not in ignored_keys and value != source_options[key]
    ]
    cause = "; ".join(differences) or f"it has other shapes, for inputs of {source.input_shape}"
    return UserError(f"The weights of init_from do not fit this model: {cause}. Unset a key to inherit its value.")


def _remove_known_keys(values: dict[str, Any], known: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in known and value is not None}
