"""Converts between stacked variables and the per-layer array names of stored models, which are stable."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from cnf_jax.errors import UserError

_LAYER_GROUP_PATTERN = re.compile(r"(?<![^/])layers_(\d+)_to_(\d+)(?=/)")


def to_named(variables: Any) -> dict[str, np.ndarray]:
    """Flattens variables to the array names of a stored model, with one array per layer of each stacked leaf.

    Args:
        variables: A model's variables, as `model.init` returns them.

    Returns:
        Writable NumPy copies, by names such as `params/layer_1/edges/down_to_1/kernel`.

    Examples:
        >>> import numpy as np
        >>> from cnf_jax.fabric.naming import to_named
        >>> list(to_named({"params": {"layers_1_to_2": {"offset": np.zeros((2, 8))}}}))
        ['params/layer_1/offset', 'params/layer_2/offset']
    """
    named = {}
    for path, leaf in jax.tree.leaves_with_path(variables):
        names = _expand_path(path)
        if isinstance(names, str):
            named[names] = np.array(leaf)
        else:
            named.update({name: np.array(layer) for name, layer in zip(names, np.asarray(leaf), strict=True)})
    return named


def from_named(named: Mapping[str, np.ndarray], template: Any, *, strict: bool = True) -> Any:
    """Stacks named arrays into a model's variables. It is the inverse of `to_named`.

    Args:
        named: The arrays by name. A missing array or a wrong shape raises `UserError`.
        template: Variables with the expected structure. Only their shapes and dtypes are read.
        strict: Whether an array that `template` does not use raises `UserError`.

    Returns:
        NumPy arrays with the structure and dtypes of `template`.

    Examples:
        >>> import numpy as np
        >>> from cnf_jax.fabric.naming import from_named
        >>> named = {"layer_1/offset": np.ones(1), "layer_2/offset": np.zeros(1)}
        >>> from_named(named, template={"layers_1_to_2": {"offset": np.empty((2, 1))}})["layers_1_to_2"]["offset"].T
        array([[1., 0.]])
    """
    unused_names = set(named)

    def get_array(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in named:
            raise UserError(f"The array {name} is missing from the weights. Use weights of this architecture.")
        if named[name].shape != shape:
            raise UserError(f"{name} has shape {named[name].shape}; expected {shape}. Check the model's options.")
        unused_names.discard(name)
        return named[name]

    def build_leaf(path: Any, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        if isinstance(names := _expand_path(path), str):
            return np.asarray(get_array(names, leaf.shape), leaf.dtype)
        return np.asarray([get_array(name, leaf.shape[1:]) for name in names], leaf.dtype)

    variables = jax.tree.map_with_path(build_leaf, template)
    if unused_names and strict:
        raise UserError(f"The model has no variable {min(unused_names)}. Remove that array from the weights.")
    return variables


def format_path(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def is_stacked(name: str) -> bool:
    """Returns whether the leaf whose `format_path` is `name` has a leading layer axis."""
    return _LAYER_GROUP_PATTERN.search(name) is not None


def _expand_path(path: Any) -> str | list[str]:
    """Returns the name of the leaf at `path`, or one name per layer if the leaf is stacked."""
    name = format_path(path)
    if (match := _LAYER_GROUP_PATTERN.search(name)) is None:
        return name
    return [match.re.sub(f"layer_{layer}", name, count=1) for layer in range(int(match[1]), int(match[2]) + 1)]
