"""Prepares a run in one pass: reads the data, resolves the config from its statistics, and creates the `ModelSpec`."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cnf_jax.data.builtin.mnist import Mnist
from cnf_jax.data.columns import get_common_shape, get_example_shapes
from cnf_jax.data.custom.unlabeled import is_unlabeled_directory
from cnf_jax.data.dataset import PIXEL_TARGET_NAMES, Dataset, TargetSpec, create_numbered_names
from cnf_jax.data.preprocessing import fit_preprocessing
from cnf_jax.data.registry import ARRAYS, CUSTOM, DATASET_METADATA, needs_download, open_dataset
from cnf_jax.errors import UserError, create_unknown_name_error
from cnf_jax.inference.model_spec import OUTPUT_COUNT_OPTIONS, ModelSpec
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.models.fabric import TASK_TARGETS
from cnf_jax.models.registry import (
    accepts_option,
    create_model,
    get_default_options,
    get_serializable_defaults,
    list_models,
)
from cnf_jax.models.summary import Summary
from cnf_jax.tasks.base import InferredOverride
from cnf_jax.tasks.detection import Detection
from cnf_jax.tasks.losses import LOSSES
from cnf_jax.tasks.metrics import get_metric
from cnf_jax.tasks.registry import create_task, get_task_type
from cnf_jax.tasks.targets import prepare_targets
from cnf_jax.training import auto_config, encoder_transfer, fine_tuning
from cnf_jax.training.config import DataConfig, ExperimentConfig
from cnf_jax.training.distillation import Distiller, create_distiller, infer_student_size
from cnf_jax.training.feasibility import check_feasibility
from cnf_jax.training.optimizers import OPTIMIZERS
from cnf_jax.training.pseudo_labels import add_pseudo_labeled_examples, read_unlabeled_dataset
from cnf_jax.training.resume_validation import DistilledDataset
from cnf_jax.training.statistics import compute_statistics
from cnf_jax.training.stored_inference import StoredRun, add_final_override, restore_inferred_values
from cnf_jax.training.teacher import load_teacher, match_outputs, require_no_leak
from cnf_jax.zoo.input_specs import create_base_input_spec, fit_input_spec
from cnf_jax.zoo.serialization import compute_model_digest, load

if TYPE_CHECKING:
    from cnf_jax.data.custom.loading import ConfigAdapter

DERIVED_MODEL_OPTIONS = (*OUTPUT_COUNT_OPTIONS, "dtype")
"""The model options that follow from the data and from `train.precision`."""

_FABRIC_NAMES = ("fabric", "fabric_states", "encoder_fabric")
# Without these newer options, a model opens in every version that reads its format.
_OMITTED_FABRIC_DEFAULTS = {"stride": 1, "resampling": "convolution"}

Targets = tuple[TargetSpec, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConfiguredDataset(Dataset):
    """A data set with the `data` section that it was read with. Several runs can share it, and each records that."""

    data_config: DataConfig


class Experiment(NamedTuple):
    """A run that is ready to start. Every key of its config is resolved."""

    config: ExperimentConfig
    dataset: Dataset
    model_spec: ModelSpec
    summary: Summary
    overrides: list[InferredOverride]
    source: TrainedModel | None  # the model of `init_from`
    inherited_weights: dict[str, np.ndarray] | None  # the arrays of `source` that initialize the model
    distiller: Distiller | None = None  # runs `train.teacher` in the step; a detector only provides targets

    @property
    def inferred_keys(self) -> list[str]:
        return sorted({key for override in self.overrides for key in override.values})

    def with_override(self, override: InferredOverride) -> "Experiment":
        """Returns a copy with the values of `override`, which must affect neither the model nor the data."""
        config = self.config.with_keys(override.values)
        model_spec = dataclasses.replace(self.model_spec, config=_remove_private_paths(config.to_json()))
        return self._replace(
            config=config, model_spec=model_spec, overrides=add_final_override(self.overrides, override)
        )


def prepare_experiment(
    config: ExperimentConfig,
    explicit_values: Mapping[str, Any],
    dataset: Dataset | None = None,
    source: TrainedModel | None = None,
    stored_run: StoredRun | None = None,
) -> Experiment:
    """Resolves `config` without accessing a workdir.

    Args:
        config: The parsed config.
        explicit_values: The keys that the user set, which are neither inferred nor inherited.
        dataset: Replaces `config.data.name`.
        source: Replaces `config.init_from`.
        stored_run: The run that is resumed, whose inferred values are kept.
    """
    known = dict(explicit_values)
    if config.init_from:
        source = source or load(config.init_from)
        inherited_keys = fine_tuning.inherit_model_keys(source, known)
        config, known = config.with_keys(inherited_keys), known | inherited_keys
    validate_config_names(config)

    teacher = load_teacher(config)
    dataset = dataset or read_training_data(config, known, source, teacher)
    if isinstance(dataset, ConfiguredDataset):
        config = dataclasses.replace(config, data=dataset.data_config)
    else:
        config = config.with_data(name=ARRAYS, dir=None)
    dataset, targets = _select_targets(config, dataset)
    if source:
        targets = tuple(fine_tuning.inherit_target(source, target) for target in targets)
        keeps_normalization = known.get("data.normalize") == "source"
        dataset = fine_tuning.convert_dataset(source, dataset, targets, keeps_normalization=keeps_normalization)
    labeled_dataset = dataset
    if teacher:
        dataset = _add_teacher(teacher, config, dataset, targets)
    if config.train.protocol == "refit" and dataset.validation is None:
        raise UserError("train.protocol=refit chooses the epochs on a validation set, and this data set has none.")

    config, overrides = _resolve_config(config, known, dataset, targets, source, explicit_values)
    if stored_run and (restored := restore_inferred_values(stored_run, config, overrides, explicit_values, dataset)):
        config, overrides = config.with_keys(restored.values), add_final_override(overrides, restored)
    if teacher and not config.data.is_unlabeled:  # agreement with a teacher does not depend on its training data
        require_no_leak(teacher, config, labeled_dataset)  # it reads the inferred `train.protocol`
    model_spec = create_model_spec(config, dataset, targets, source)
    train_inputs = dataset.train["input"]
    distiller = create_distiller(teacher, model_spec, train_inputs) if teacher and not teacher.is_detector else None
    summary = check_feasibility(config, model_spec)
    inherited_weights = fine_tuning.select_inherited_weights(source, model_spec, config) if source else None
    return Experiment(config, dataset, model_spec, summary, overrides, source, inherited_weights, distiller)


def validate_config_names(config: ExperimentConfig) -> None:
    """Raises `UserError` for an unknown name or an invalid model option, before any data is read."""
    if config.data.task is not None:
        get_task_type(config.data.task)
    if (model_task := config.model.get("task") or "classification") not in TASK_TARGETS:
        raise create_unknown_name_error("model.task", model_task, TASK_TARGETS, "Other tasks are set with data.task.")
    name, options = _resolve_model_options(config, dict.fromkeys(TASK_TARGETS[model_task], 2))
    create_model(name, **options)
    _ = LOSSES[config.loss.name], OPTIMIZERS[config.optimizer.name], list(map(get_metric, config.evaluate.metric_names))


def read_dataset(data: DataConfig, adapt_config: "ConfigAdapter | None" = None) -> Dataset:
    """Reads the data set that `data` names. Its targets are not yet validated."""
    if data.is_unlabeled:
        raise UserError("The run's files have no labels. To score labeled files, use: cnf-jax evaluate MODEL DIRECTORY")
    options = data.get_reader_options()
    if data.task is not None and data.is_custom:
        options["task"] = get_task_type(data.task).reader_name
    return open_dataset(data.name, data.dir, options, adapt_config)


def create_model_spec(
    config: ExperimentConfig, dataset: Dataset, targets: Targets, source: TrainedModel | None = None
) -> ModelSpec:
    """Creates the specification of the model that the resolved `config` trains on `dataset`."""
    data = config.data
    if any(target.is_spatial for target in targets) and (data.pad or data.downsample > 1):
        raise UserError(
            "Masks and boxes are predicted in the pixels of their image. Remove data.pad and data.downsample."
        )
    patch_size = config.train.patch_size
    if isinstance(task := create_task(targets[0], config.to_json()), Detection):
        patch_size = patch_size or task.compute_input_size(data.size)
    patch_size = _resolve_patch_size(patch_size, dataset, targets)
    normalize = "example" if data.normalize == "source" else data.normalize
    preprocessing = fit_preprocessing(dataset.train["input"], normalize, data.pad, data.downsample, patch_size)
    if source and data.normalize == "source":
        mean, deviation = source.preprocessing.mean, source.preprocessing.deviation
        preprocessing = dataclasses.replace(preprocessing, mean=mean, deviation=deviation)
    name, options = _resolve_model_options(config, {each.name: create_task(each).output_count for each in targets})
    model_spec = ModelSpec(
        name,
        options,
        preprocessing,
        targets,
        file_intake=dataset.intake or create_base_input_spec(preprocessing, targets, data.name),
        config=_remove_private_paths(config.to_json()),
        dataset_input_spec=dataset.intake,
        is_tiled=bool(patch_size),
    )
    input_spec = fit_input_spec(model_spec, dataset, source)
    if data.name == "mnist" and Mnist(data.path).is_transposed():
        input_spec = dataclasses.replace(input_spec, transpose_files=True)
    return dataclasses.replace(model_spec, file_intake=input_spec)


def create_spec_from_metadata(config: ExperimentConfig) -> ModelSpec:
    """Creates a specification with the right shapes, without reading a published data set. No key is inferred."""
    validate_config_names(config)
    if config.data.dir or config.data.name not in DATASET_METADATA:
        dataset = read_dataset(config.data)
    else:
        shape, class_counts = DATASET_METADATA[config.data.name]
        example = {"input": np.zeros((1, *shape), np.uint8)} | {
            name: np.zeros((1, *shape[:-1]) if name in PIXEL_TARGET_NAMES else 1, np.uint8) for name in class_counts
        }
        class_names = create_numbered_names(max(class_counts.values()))
        dataset = Dataset(example, example, class_names=class_names, mask_class_names=class_names)
    return create_model_spec(config, *_select_targets(config, dataset))


def read_training_data(
    config: ExperimentConfig, known: Mapping[str, Any], source: TrainedModel | None, teacher: TrainedModel | None = None
) -> ConfiguredDataset:
    """Reads `config.data`, with the reader keys of `source`, or else of the teacher, that are not `known`."""
    data, teacher = config.data, teacher or load_teacher(config)
    may_be_unlabeled = teacher and data.name == CUSTOM and not data.unlabeled_dir
    if may_be_unlabeled and data.path and is_unlabeled_directory(data.path, data):
        data = dataclasses.replace(data, dir=None, unlabeled_dir=data.dir)
    is_published = data.name in DATASET_METADATA and needs_download(data.name, data.dir)
    if is_published and not (config.infer or source or data.task):  # validate before a download
        model_spec = create_spec_from_metadata(config)
        model_spec.main_task.resolve_loss_config(config.loss, np.zeros(1, np.int32))  # validates `loss.class_weights`
        check_feasibility(config, model_spec)
    if teacher and data.is_unlabeled:
        task_name = teacher.targets[0].task_name if len(teacher.targets) == 1 else None
        dataset, data = read_unlabeled_dataset(teacher, data), dataclasses.replace(data, task=data.task or task_name)
    elif (reader_model := source or teacher) and data.is_custom:
        reader_keys = fine_tuning.ReaderKeys(reader_model, known, data)
        dataset = read_dataset(reader_keys.data, reader_keys.adapt)
        data = reader_keys.data
    else:
        dataset = read_dataset(data)
    if not isinstance(dataset, Dataset):
        raise UserError(f"The loader of {data.name!r} must return a cnf_jax.Dataset, not {type(dataset).__name__}.")
    paths: dict[str, Any] = {
        "dir": data.dir and str(data.path),
        "unlabeled_dir": data.unlabeled_dir and str(data.unlabeled_path),
    }
    return ConfiguredDataset(**_get_dataset_fields(dataset), data_config=dataclasses.replace(data, **paths))


def _get_dataset_fields(dataset: Dataset) -> dict[str, Any]:
    return {field.name: getattr(dataset, field.name) for field in dataclasses.fields(Dataset)}


def _add_teacher(teacher: TrainedModel, config: ExperimentConfig, dataset: Dataset, targets: Targets) -> Dataset:
    """Checks that `teacher` suits `dataset`, and adds its checksum and the training examples that it labels."""
    for target in targets:
        match_outputs(teacher, target)
    if not config.data.is_unlabeled:
        dataset = add_pseudo_labeled_examples(teacher, config.data, dataset, targets)
    return DistilledDataset(**_get_dataset_fields(dataset), teacher_digest=compute_model_digest(teacher))


def _select_targets(config: ExperimentConfig, dataset: Dataset) -> tuple[Dataset, Targets]:
    """Validates all targets of `dataset`, and selects those of `model.task`, or else of `data.task`."""
    dataset, targets = prepare_targets(dataset, config.data.task, config.data.ignore_label)
    if (model_task := config.model.get("task")) is not None:
        if missing_names := set(TASK_TARGETS[model_task]).difference(target.name for target in targets):
            raise UserError(f"model.task={model_task} needs a {min(missing_names)} per example, and the data has none.")
        targets = tuple(target for target in targets if target.name in TASK_TARGETS[model_task])
    elif config.data.task is not None:
        targets = tuple(target for target in targets if target.task_name == config.data.task)
    is_supported = tuple(target.name for target in targets) in TASK_TARGETS.values()
    if not is_supported or len({create_task(target).loss_name for target in targets} - {None}) > 1:
        first_name, *_, second_name = (target.task_name for target in targets)
        raise UserError(f"One model cannot learn both {first_name} and {second_name}. Set data.task to one of them.")
    return dataset, targets


def _resolve_config(
    config: ExperimentConfig,
    known: dict[str, Any],
    dataset: Dataset,
    targets: Targets,
    source: TrainedModel | None,
    explicit_values: Mapping[str, Any],
) -> tuple[ExperimentConfig, list[InferredOverride]]:
    task, overrides = create_task(targets[0]), []
    get_statistics = functools.cache(lambda: compute_statistics(task, dataset))
    if source:
        overrides.append(fine_tuning.inherit_preprocessing_keys(source, dataset, targets, known))
        overrides.append(encoder_transfer.select_model(source, targets, get_statistics(), explicit_values))
        known = known | overrides[0].values | overrides[1].values
        if config.infer:
            overrides.append(encoder_transfer.infer_frozen_layers(source, dataset, known))
            overrides.append(encoder_transfer.infer_optimizer(source, get_statistics(), known))
            known |= overrides[-2].values | overrides[-1].values
    if config.infer:
        statistics = get_statistics()
        if config.train.teacher and dataset.intake and not any(target.is_spatial for target in targets):
            overrides.append(infer_student_size(statistics, known))
            known = known | overrides[-1].values
        overrides += auto_config.infer_config(task, statistics, known)
    config = config.with_keys({key: value for override in overrides for key, value in override.values.items()})
    overrides.append(auto_config.select_task_defaults(task, config))
    config = config.with_keys(overrides[-1].values)
    loss = task.resolve_loss_config(config.loss, dataset.train[task.spec.name])
    return dataclasses.replace(config, loss=loss), [override for override in overrides if override.values]


def _resolve_patch_size(size: tuple[int, ...], dataset: Dataset, targets: Sequence[TargetSpec]) -> tuple[int, ...]:
    rank = get_example_shapes(dataset.train["input"]).shape[1] - 1
    if size and not all(target.is_spatial for target in targets):
        raise UserError(
            "train.patch_size is for masks and boxes: a label describes the whole input, not a patch. Remove it."
        )
    if len(size) not in (0, 1, rank):
        raise UserError(f"train.patch_size must be one number, or one for each of the {rank} axes, not {size}.")
    if not size and any(get_common_shape(examples["input"]) is None for examples in dataset.splits.values()):
        raise UserError("The inputs differ in size. Set train.patch_size to train on patches, or data.size to resize.")
    return size * rank if len(size) == 1 else size


def _remove_private_paths(config: dict[str, Any]) -> dict[str, Any]:
    """Keeps only the last component of each path, since a stored model may be shared."""
    data_keys = ((config["data"], key) for key in ("dir", "unlabeled_dir", "labels"))
    for section, key in ((config, "init_from"), (config["train"], "teacher"), *data_keys):
        section[key] = section[key] and Path(section[key]).name
    return config


def _resolve_model_options(config: ExperimentConfig, output_counts: dict[str, int]) -> tuple[str, dict[str, Any]]:
    """Returns the model's name and all its options, so that a stored model is independent of later defaults."""
    given_options = dict(config.model)
    name = given_options.pop("name", "fabric")
    all_options = {option for model in list_models() for option in get_default_options(model)}
    for option in given_options:
        if option in DERIVED_MODEL_OPTIONS:
            raise UserError(f"model.{option} follows from the data and from train.precision. Remove it.")
        if option not in all_options and not accepts_option(name, option):
            keys = [f"model.{key}" for key in all_options.difference(DERIVED_MODEL_OPTIONS)]
            raise create_unknown_name_error("config key", f"model.{option}", keys)

    model_task = next(task for task, names in TASK_TARGETS.items() if names == tuple(output_counts))
    derived_options = {"task": model_task} | dict(zip(OUTPUT_COUNT_OPTIONS, output_counts.values(), strict=False))
    # A config lists the fabric's options, and `model.name` alone may select a model that has others.
    options = {key: value for key, value in (given_options | derived_options).items() if accepts_option(name, key)}
    for option, default in get_default_options(name).items():
        if default is inspect.Parameter.empty and option not in options and option != "dtype":
            raise UserError(f"The model {name!r} needs the option {option}. Set config.model.{option}.")
    options = {key: value for key, value in (get_serializable_defaults(name) | options).items() if key != "dtype"}
    omitted_items = _OMITTED_FABRIC_DEFAULTS.items() if name in _FABRIC_NAMES else ()
    return name, {key: value for key, value in options.items() if (key, value) not in omitted_items}
