"""The base configs that the experiments modify: the defaults of every key, and the recipe of the paper."""

import dataclasses
import typing
from collections.abc import Iterable
from typing import Any

from ml_collections import ConfigDict, config_dict

from cnf_jax.errors import require_choice
from cnf_jax.models.fabric import Fabric
from cnf_jax.models.registry import get_default_options
from cnf_jax.training.config import ExperimentConfig
from cnf_jax.training.experiment import DERIVED_MODEL_OPTIONS


def default_config(**sections: dict[str, Any]) -> ConfigDict:
    """Creates a config with every key at its default, as the starting point of a custom config.

    Args:
        **sections: The values to change, by section.

    Returns:
        A new `ConfigDict`.

    Examples:
        >>> from cnf_jax.configs.base import default_config
        >>> config = default_config(model={"layers": 4})
        >>> config.model.layers, config.train.epochs
        (4, 10)
    """
    config = _create_default_section(ExperimentConfig)
    # An option that is left at None keeps the default of whichever model `model.name` selects.
    options = {name: hint for name, hint in Fabric.__annotations__.items() if name in get_default_options("fabric")}
    config.model.update(
        {name: _create_placeholder(hint) for name, hint in options.items() if name not in DERIVED_MODEL_OPTIONS}
    )
    config.model.update(name="fabric", connectivity="dense")
    _update_sections(config, sections)
    return config


def unset_keys(config: ConfigDict, keys: Iterable[str]) -> None:
    """Sets `keys` to None, so that their values come from `infer`, from `init_from`, or else from the defaults."""
    for key in keys:
        section, name = key.split(".")
        if name in config.get(section, ()):
            value_type = config[section].get_type(name)
            del config[section][name]
            config[section][name] = config_dict.placeholder(value_type)


def is_paper(variant: str) -> bool:
    if variant:
        require_choice("config variant", variant, ["paper"])
    return bool(variant)


def paper_config(**sections: dict[str, Any]) -> ConfigDict:
    """Creates a config with the paper's SGD (momentum 0.9, decay 1e-4), and the schedule and batch size of its demo."""
    config = default_config(
        data={"normalize": "range"},
        train={"batch_size": 64},
        optimizer={"name": "sgd", "learning_rate": 0.01, "schedule": "steps", "warmup": 0.0},
        loss={"label_smoothing": 0.0},
    )
    _update_sections(config, sections)
    return config


def _update_sections(config: ConfigDict, changes: Any) -> None:
    """Applies `changes` recursively. `ConfigDict.update` cannot assign a reference from `get_ref` to a placeholder."""
    items = changes.items(preserve_field_references=True) if isinstance(changes, ConfigDict) else changes.items()
    for key, value in items:
        if isinstance(config.get(key), ConfigDict):
            _update_sections(config[key], value)
        else:
            config[key] = value


def _create_default_section(section: Any) -> ConfigDict:
    config = ConfigDict(type_safe=False)  # `train` validates the values, and accepts paths, tuples and NumPy scalars
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(field.default):
            config[field.name] = _create_default_section(field.default)
        elif field.default is dataclasses.MISSING:
            config[field.name] = ConfigDict(type_safe=False)
        else:
            config[field.name] = _create_placeholder(field.type) if field.default is None else field.default
    return config


def _create_placeholder(hint: Any) -> Any:
    """Returns a None with the type of `hint`, which the flags of ml-collections need in order to override it."""
    return config_dict.placeholder(tuple if typing.get_origin(hint) is tuple else (typing.get_args(hint) or [hint])[0])
