"""The registry that maps model names to their constructors."""

import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn

from cnf_jax.errors import create_unknown_name_error
from cnf_jax.models.encoder import Encoder
from cnf_jax.models.encoder_fabric import EncoderFabric
from cnf_jax.models.fabric import Fabric
from cnf_jax.models.fabric_states import FabricStates
from cnf_jax.models.resnet import ResNet18, ResNet18States
from cnf_jax.models.vgg import Vgg, VggStates
from cnf_jax.runtime.registry import Registry

MODELS: Registry[Callable[..., nn.Module]] = Registry("model")
MODELS.register("fabric", Fabric)
MODELS.register("fabric_states", FabricStates)
MODELS.register("vgg", Vgg)
MODELS.register("vgg_states", VggStates)
MODELS.register("resnet18", ResNet18)
MODELS.register("resnet18_states", ResNet18States)
MODELS.register("encoder", Encoder)
MODELS.register("encoder_fabric", EncoderFabric)


def create_model(name: str, **options: Any) -> nn.Module:
    """Creates a registered model as an ordinary Linen module.

    Args:
        name: One of the names that `list_models` returns.
        **options: The model's options, such as `layers` and `channels` for a fabric.

    Returns:
        An uninitialized module. Its inputs are channels last; `init` derives the rank and the scales from them.

    Examples:
        >>> import cnf_jax, jax, numpy as np
        >>> model = cnf_jax.create_model("fabric", layers=2, channels=4, num_classes=10)
        >>> images = np.zeros((5, 4, 4, 3), np.float32)
        >>> variables = model.init(jax.random.key(0), images, train=False)
        >>> model.apply(variables, images, train=False).shape
        (5, 10)
    """
    for option in options:
        if not accepts_option(name, option):
            raise create_unknown_name_error(f"option of {name}", option, get_default_options(name))
    return MODELS[name](**options)


def list_models() -> list[str]:
    """Lists the built-in and the registered models.

    Returns:
        The names that `create_model` accepts.

    Examples:
        >>> import cnf_jax
        >>> "resnet18" in cnf_jax.list_models()
        True
    """
    return MODELS.list_names()


def get_default_options(name: str) -> dict[str, Any]:
    """Returns the default of each option of model `name`, or `inspect.Parameter.empty` for a required option."""
    parameters = inspect.signature(MODELS[name]).parameters.values()
    return {p.name: p.default for p in parameters if p.name not in ("name", "parent") and p.kind != p.VAR_KEYWORD}


def get_serializable_defaults(name: str) -> dict[str, Any]:
    """Returns the default options of model `name` that are JSON scalars."""
    defaults = get_default_options(name)
    return {option: value for option, value in defaults.items() if isinstance(value, int | float | str | None)}


def accepts_option(name: str, option: str) -> bool:
    """Returns whether model `name` declares `option` or accepts arbitrary keywords."""
    parameters = inspect.signature(MODELS[name]).parameters.values()
    return option in get_default_options(name) or any(p.kind == p.VAR_KEYWORD for p in parameters)
