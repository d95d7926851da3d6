"""Loads a config by name or from a file."""

import inspect
import os
import runpy
from pathlib import Path
from typing import TYPE_CHECKING

from cnf_jax.errors import UserError, create_unknown_name_error
from cnf_jax.runtime.filesystem import as_path

if TYPE_CHECKING:
    from ml_collections import ConfigDict

_CONFIG_DIRECTORY = Path(__file__).parent
_HELPER_MODULES = ("__init__", "base", "registry", "overrides", "references")


def list_configs() -> list[str]:
    """Lists the built-in configs.

    Returns:
        The sorted names, each of which `get_config` accepts.

    Examples:
        >>> import cnf_jax
        >>> "quickstart" in cnf_jax.list_configs()
        True
    """
    return sorted(path.stem for path in _CONFIG_DIRECTORY.glob("*.py") if path.stem not in _HELPER_MODULES)


def get_config(name: str | os.PathLike[str]) -> "ConfigDict":
    """Loads a config. A config file is executed on every call, which also registers its custom components.

    Args:
        name: A name from `list_configs`, or the path of a Python file that defines `get_config`. A suffix such as
            ":paper" selects a variant.

    Returns:
        A new config, which the caller may modify.

    Examples:
        >>> import cnf_jax
        >>> cnf_jax.get_config("mnist_dense:paper").optimizer.name
        'sgd'
    """
    source, colon, variant = str(name).rpartition(":")
    if not colon or variant.endswith(".py"):  # no variant, although the path may contain a colon
        source, variant = str(name), ""
    path = _find_config_file(source)
    create_config = runpy.run_path(str(path)).get("get_config")
    if create_config is None:
        raise UserError(f"{path} is not a config file: it must define get_config().")
    parameters = inspect.signature(create_config).parameters.values()
    if variant and not parameters:
        raise UserError(f"The config {source} has no variants. Remove ':{variant}'.")
    needs_argument = any(parameter.default is parameter.empty for parameter in parameters)
    config = create_config(variant) if variant or needs_argument else create_config()
    if not hasattr(config, "items"):
        raise UserError(f"get_config() in {path} must return a ConfigDict, not {config!r}.")
    return config


def _find_config_file(source: str) -> Path:
    if source in list_configs():
        return _CONFIG_DIRECTORY / f"{source}.py"
    path = as_path(source)
    if path.suffix != ".py":
        raise create_unknown_name_error("config", source, list_configs(), "The path of a config file must end in .py.")
    if not path.is_file():
        sibling_files = [str(other) for other in path.parent.glob("*.py")]
        raise create_unknown_name_error("config file", source, sibling_files + list_configs())
    return path
