"""Fine-tuning from a pretrained encoder: the model for the task, the weights that it takes, and the recipe."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cnf_jax.data.dataset import Dataset, TargetSpec
from cnf_jax.errors import UserError
from cnf_jax.fabric.naming import to_named
from cnf_jax.inference.model_spec import ModelSpec
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.models.encoder_architectures import ARCHITECTURES
from cnf_jax.models.encoder_fabric import ENCODER_MODULE, EncoderFabric
from cnf_jax.models.fabric import Fabric
from cnf_jax.tasks.base import DatasetStatistics, InferredOverride
from cnf_jax.training import auto_model
from cnf_jax.training.freezing import BODY
from cnf_jax.training.statistics import has_color_photographs
from cnf_jax.zoo.timm_weights import adapt_stem_kernel

RECOMMENDED_SOURCE = "timm/efficientnet_b0.ra_in1k"

_FABRIC_MODEL = "encoder_fabric"
_RESNET18_OPTIONS = {"stem": "imagenet", "width": 1, "norm": "batch"}
_STEM_KERNEL = "params/stem/kernel"
_MAX_SMALL_EXAMPLE_COUNT = 5000
_MAX_FROZEN_EXAMPLE_COUNT = 1000


def get_encoder_name(model_spec: ModelSpec) -> str | None:
    """Returns the architecture of the encoder in `model_spec`, or None if it has none."""
    if model_spec.model_name in ("encoder", _FABRIC_MODEL):
        return model_spec.options["encoder"]
    has_timm_layers = _RESNET18_OPTIONS.items() <= model_spec.options.items() and len(model_spec.input_shape) == 3
    return "resnet18" if model_spec.model_name == "resnet18" and has_timm_layers else None


def is_timm_model(source: ModelSpec) -> bool:
    """Returns whether `source` has timm's weights, whose stem is adapted to the channels of the data."""
    return "encoder" in source.card


def needs_fabric(target_names: Sequence[str]) -> bool:
    """Returns whether a target is read from feature maps, which an encoder's pooled head cannot do."""
    return any(name != "label" for name in target_names)


def select_model(
    source: ModelSpec, targets: Sequence[TargetSpec], statistics: DatasetStatistics, explicit_values: Mapping[str, Any]
) -> InferredOverride:
    """Returns the keys that add a fabric to the encoder `source`, if `targets` or `model.name` call for one."""
    encoder, options = get_encoder_name(source), {}
    default_name = _FABRIC_MODEL if needs_fabric([target.name for target in targets]) else None
    name = explicit_values.get("model.name", default_name)
    if encoder and name == _FABRIC_MODEL and not isinstance(source.model, Fabric):
        options = {"layers": 3, "channels": 16, "stride": 4, "widths": (2, 3)}
        if any(target.is_per_pixel for target in targets):
            mask_statistics = statistics._replace(is_per_pixel=True)
            options = auto_model.infer_options(mask_statistics, statistics.median_size, explicit_values) | {"layers": 4}
            options.pop("scales", None)  # the coarsest scale is the encoder's
        options = {"name": name, "encoder": encoder} | options
    values = {f"model.{key}": value for key, value in options.items() if f"model.{key}" not in explicit_values}
    return InferredOverride(values, "a fabric decodes the encoder's feature maps")


def infer_frozen_layers(source: ModelSpec, dataset: Dataset, known: Mapping[str, Any]) -> InferredOverride:
    """Returns the keys that freeze the norms and all but the coarsest level of timm's encoder, for few photographs."""
    values: dict[str, Any] = {}
    is_classifier = is_timm_model(source) and known["model.name"] == source.model_name
    is_small = len(inputs := dataset.train["input"]) <= _MAX_FROZEN_EXAMPLE_COUNT
    if is_classifier and is_small and "train.freeze" not in known and has_color_photographs(inputs):
        stage_count = ARCHITECTURES[source.card["encoder"]].count_fine_stages()
        values = {"train.freeze": ("stem", f"stage_[1-{stage_count}]_*", "*/norm"), "train.keep": "last"}
    values = {key: value for key, value in values.items() if key not in known}
    return InferredOverride(
        values, "too few photographs to improve the early layers and the norms, or to select an epoch"
    )


def infer_optimizer(source: ModelSpec, statistics: DatasetStatistics, known: Mapping[str, Any]) -> InferredOverride:
    """Returns the optimizer keys for a `source` with an encoder, except those that are `known`."""
    values: dict[str, Any] = {}
    has_adaptive_optimizer = known.get("optimizer.name", "adam") in ("adam", "muon")
    # A ResNet-18 without timm's card may have been trained from scratch, so as a classifier it has the general recipe.
    is_pretrained = get_encoder_name(source) and (is_timm_model(source) or known["model.name"] != "resnet18")
    if is_pretrained and has_adaptive_optimizer and BODY not in known.get("train.freeze", ()):
        values = {"optimizer.name": "adam", "optimizer.learning_rate": 0.002, "optimizer.encoder_rate": 1e-4}
        if known["model.name"] == _FABRIC_MODEL:
            values |= {"optimizer.name": "muon", "optimizer.learning_rate": 0.005, "optimizer.muon_rate": 0.02}
            if statistics.is_per_pixel:
                values |= {"optimizer.encoder_rate": 5e-4, "optimizer.muon_stem": True}
    values = {key: value for key, value in values.items() if key not in known}
    return InferredOverride(values, "the pretrained encoder has a lower rate than the other weights")


def convert_source_arrays(source: TrainedModel, model_spec: ModelSpec) -> dict[str, np.ndarray]:
    """Returns the arrays of `source` under the names, and for the input channels, that `model_spec` has."""
    arrays, (source_encoder, encoder) = to_named(source.variables), map(get_encoder_name, (source, model_spec))
    if source_encoder and encoder and source_encoder != encoder:
        raise UserError(f"model.encoder is {encoder!r}, and the encoder of init_from is {source_encoder!r}. Unset it.")
    if is_timm_model(source):
        arrays[_STEM_KERNEL] = adapt_stem_kernel(arrays[_STEM_KERNEL], model_spec.input_shape[-1])
    if isinstance(model_spec.model, EncoderFabric) and not isinstance(source.model, Fabric):
        return {name.replace("/", f"/{ENCODER_MODULE}/", 1): array for name, array in arrays.items()}
    return arrays


def recommend_encoder(dataset: Dataset) -> str | None:
    """Returns the advice to use a pretrained encoder if `dataset` is a small set of color photographs, else None."""
    inputs = dataset.train["input"]
    if len(inputs) > _MAX_SMALL_EXAMPLE_COUNT or not has_color_photographs(inputs):
        return None
    return (
        f"On {len(inputs):,} color photographs, a pretrained encoder is usually far more accurate. To use one, add\n"
        f"  --config.init_from={RECOMMENDED_SOURCE}  (downloads 21 MB from Hugging Face)"
    )
