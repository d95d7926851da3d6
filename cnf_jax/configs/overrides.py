"""Parses and applies config overrides, as in `--config.KEY=VALUE`."""

import ast
import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from ml_collections import ConfigDict

from cnf_jax.configs.base import default_config
from cnf_jax.configs.references import resolve_references
from cnf_jax.errors import UserError, create_unknown_name_error
from cnf_jax.models.registry import get_default_options, list_models
from cnf_jax.training.config import DataConfig, flatten_config
from cnf_jax.training.fine_tuning import INHERITED_KEYS

_KEYWORD_VALUES = {"true": True, "false": False, "none": None}
_OPTIONAL_STRING_KEYS = (
    "init_from",
    "data.label_column",
    *(f"data.{field.name}" for field in fields(DataConfig) if field.type == str | None),
)


def apply_overrides(config: Any, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `config` as nested dicts, with the values in `changes`. Keys that `config` omits can be set too.

    Strings and paths in `changes` are parsed as on the command line. Values derived with `get_ref` are recomputed.
    """
    texts = {key: str(value) for key, value in changes.items()}
    defaults = default_config()
    merged = defaults.to_dict()
    for key, value in ConfigDict(config).to_dict().items():
        both_sections = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merged[key] | value if both_sections else value
    if "init_from" in texts:
        merged["init_from"] = _parse_value("init_from", texts["init_from"], None)
    inherited_values: dict[str, None] = {}
    if "init_from" in texts and merged["init_from"]:  # the source model's values replace those of the config
        inherited_values = dict.fromkeys([*(f"model.{name}" for name in merged["model"]), *INHERITED_KEYS])
        _assign_values(merged, inherited_values)

    # The type of a key's current value, or else of its default, determines how a string is parsed.
    current_values = flatten_config(merged)
    model_name = texts.get("model.name", current_values.get("model.name"))
    inherits_model = merged["init_from"] and model_name is None
    models = list_models() if inherits_model else [name for name in list_models() if name == (model_name or "fabric")]
    options = {f"model.{option}": value for name in models for option, value in get_default_options(name).items()}
    for key, default in (options | flatten_config(defaults.to_dict())).items():
        if current_values.get(key) is None:
            current_values[key] = options.get(key, default)
    new_values = {}
    for key, value in changes.items():
        if key not in current_values:
            raise _create_unknown_key_error(key, list(current_values))
        parsed = _parse_value(key, texts[key], current_values[key])
        new_values[key] = parsed if isinstance(value, str | os.PathLike) else value
    _assign_values(merged, resolve_references(config, new_values) | inherited_values | new_values)
    return merged


def _assign_values(config: dict[str, Any], values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        *sections, name = key.split(".")
        section = config
        for part in sections:
            section = section[part]
        section[name] = value


def _parse_value(key: str, text: str, current_value: Any) -> Any:
    if key in _OPTIONAL_STRING_KEYS and key != "data.dir":
        return None if text.lower() in ("none", "") else text
    if isinstance(current_value, str) or key == "data.dir":
        return text
    if isinstance(current_value, tuple) and text.lower() in ("none", "") and not key.startswith("model."):
        return ()
    if isinstance(current_value, bool):
        if text.lower() not in ("true", "false", "1", "0"):
            raise UserError(f"{key} must be true or false, not {text!r}.")
        return text.lower() in ("true", "1")
    if text.lower() in _KEYWORD_VALUES:
        return _KEYWORD_VALUES[text.lower()]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):  # unquoted strings
        return tuple(item.strip() for item in text.split(",") if item) if isinstance(current_value, tuple) else text


def _create_unknown_key_error(key: str, valid_keys: list[str]) -> UserError:
    """Suggests the keys under `key` if it is a section, or else keys with the same name in other sections."""
    same_name_keys = [other for other in valid_keys if other.rpartition(".")[2] == key.rpartition(".")[2]]
    section_keys = [other for other in valid_keys if other.startswith(key + ".")]
    return create_unknown_name_error("config key", key, section_keys or same_name_keys or valid_keys)
