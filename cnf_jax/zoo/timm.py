"""Loads timm's pretrained models (Wightman, 2019) from their `model.safetensors` and `config.json`."""

import json
import os
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from cnf_jax.data.dataset import TargetSpec, create_numbered_names
from cnf_jax.data.preprocessing import Preprocessing
from cnf_jax.errors import UserError, require_count
from cnf_jax.inference.model_spec import ModelSpec
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.models.registry import get_serializable_defaults
from cnf_jax.models.validation import MAX_CLASSES
from cnf_jax.runtime.filesystem import as_path
from cnf_jax.zoo.input_specs import create_base_input_spec
from cnf_jax.zoo.model_sources import CONFIG_FILE, MODEL_FILE, require_timm_architecture
from cnf_jax.zoo.timm_weights import convert_state_dict

RESNET18_HUB_ID = "timm/resnet18.a1_in1k"
_RESNET18_CONFIG = {
    "architecture": "resnet18",
    "num_classes": 1000,
    "pretrained_cfg": {"input_size": (3, 224, 224), "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},
}
TIMM_ARRAY_NAMES = frozenset(("layer4.1.conv2.weight", "conv_stem.weight"))
"""The state dict of each supported architecture has one of these keys."""

_CLASS_NAMES_FILE = Path(__file__).with_name("imagenet_classes.txt")
_MAX_CONFIG_BYTES = 2**24  # ImageNet-21k's label names and descriptions take under 2 MiB
_MAX_INPUT_SIDE = 2**12


def load_timm_model(path: Path) -> TrainedModel:
    """Loads timm's weights file at `path`, as the `config.json` beside it describes. ResNet-18 needs no such file."""
    if (config_path := path.with_name(CONFIG_FILE)).is_file():
        if config_path.stat().st_size > _MAX_CONFIG_BYTES:
            raise UserError(f"{config_path} exceeds the limit of {_MAX_CONFIG_BYTES // 2**20} MiB. Use timm's file.")
        try:
            config = json.loads(config_path.read_bytes())
            if "architecture" in config:  # another program's file may have that name too
                return _load_weights(path, _create_model_spec(config))
        except (LookupError, TypeError, ValueError, RecursionError) as error:
            if isinstance(error, UserError):
                raise
            raise UserError(f"{config_path} is not a valid timm config ({error!r}). Download it again.") from error
    return load_timm_resnet18(path)


def load_timm_resnet18(source: str | os.PathLike[str] = RESNET18_HUB_ID) -> TrainedModel:
    """Loads timm's ImageNet weights into the `resnet18` model.

    Args:
        source: The Hugging Face repository `timm/resnet18.a1_in1k`, which is downloaded, or the path of a copy of its
            `model.safetensors`, or of the directory that contains that file.

    Returns:
        A model for uint8 RGB images of any size, trained at 224×224. It has the class names of ImageNet-1k.

    Raises:
        UserError: If `source` does not exist, cannot be downloaded or is not a timm ResNet-18.

    Examples:
        >>> from cnf_jax.zoo.timm import load_timm_resnet18
        >>> load_timm_resnet18().input_shape  # downloads 47 MB  # doctest: +SKIP
        (224, 224, 3)
        >>> load_timm_resnet18("missing.safetensors")  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        cnf_jax.errors.UserError: There are no weights at ...missing.safetensors...
    """
    return _load_weights(_resolve_weights_file(source), _create_model_spec(_RESNET18_CONFIG))


def _create_model_spec(config: dict[str, Any]) -> ModelSpec:
    """Returns the specification that timm's `config` describes. Its card names the encoder."""
    encoder, class_count, input_config = config["architecture"], config["num_classes"], config["pretrained_cfg"]
    require_timm_architecture(encoder)
    require_count("num_classes", class_count, 1, MAX_CLASSES)
    name, options = ("resnet18", {"stem": "imagenet"}) if encoder == "resnet18" else ("encoder", {"encoder": encoder})
    options = get_serializable_defaults(name) | options | {"num_classes": class_count}
    channels, height, width = input_config["input_size"]
    for side in (height, width):
        require_count("Each side in input_size", side, 1, _MAX_INPUT_SIDE)
    mean, std = (tuple(255 * float(value) for value in input_config[key]) for key in ("mean", "std"))
    if not channels == len(mean) == len(std) == 3 or not min(std) > 0:
        raise ValueError("input_size, mean and std must describe RGB images")
    preprocessing = Preprocessing((height, width, channels), "uint8", mean=mean, deviation=std)
    targets = (TargetSpec("label", "classification", _get_class_names(config)),)
    input_spec = create_base_input_spec(preprocessing, targets)
    return ModelSpec(name, options, preprocessing, targets, input_spec, card={"encoder": encoder})


def _get_class_names(config: dict[str, Any]) -> tuple[str, ...]:
    """Returns the names in `config`, or else ImageNet-1k's for 1,000 classes, as timm does, or else indices."""
    class_count, names = config["num_classes"], tuple(map(str, config.get("label_names") or ()))
    if len(names) == len(set(names)) == class_count:
        return names
    lines = _CLASS_NAMES_FILE.read_text("utf-8").splitlines()
    names = tuple(line for line in lines if not line.startswith("#"))
    return names if len(names) == class_count else create_numbered_names(class_count)


def _load_weights(path: Path, model_spec: ModelSpec) -> TrainedModel:
    encoder = model_spec.card["encoder"]
    try:
        return TrainedModel.from_named(model_spec, convert_state_dict(encoder, safetensors.numpy.load_file(path)))
    except (safetensors.SafetensorError, OSError, TypeError, UserError) as error:
        raise UserError(
            f"{path} is not a timm {'ResNet-18' if encoder == 'resnet18' else encoder} ({error}). "
            f"Keep the {MODEL_FILE} and the {CONFIG_FILE} of one timm model in one directory."
        ) from error


def _resolve_weights_file(source: str | os.PathLike[str]) -> Path:
    path = as_path(source)
    for candidate in (path, path / MODEL_FILE):
        if candidate.is_file():
            return candidate
    if str(source) != RESNET18_HUB_ID:
        raise UserError(f"There are no weights at {path}. Pass a safetensors file, or {RESNET18_HUB_ID!r} to download.")

    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(RESNET18_HUB_ID, MODEL_FILE))
    except OSError as error:
        raise UserError(
            f"Cannot download {RESNET18_HUB_ID} from Hugging Face ({type(error).__name__}). Check the connection, "
            f"or download its {MODEL_FILE} on another machine and pass the path of that file."
        ) from error
