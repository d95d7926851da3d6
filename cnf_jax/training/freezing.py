"""The mask that freezes parameters and batch-norm statistics, for `train.freeze` and for every `frozen=True`."""

import contextlib
import fnmatch
from collections.abc import Callable, Collection, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from cnf_jax.errors import UserError, create_unknown_name_error
from cnf_jax.fabric.naming import from_named
from cnf_jax.inference.model_spec import ModelSpec
from cnf_jax.models.freezing import find_frozen_paths

BODY = "body"
"""The pattern of `train.freeze` that matches everything except the heads."""

_STATISTICS_KEYS = {"mean", "variance", "batches"}


class FreezeMask:
    """A boolean mask over a model's variables.

    `patterns` match module paths as a stored model names them: `stem`, `layer_[0-3]`, `layer_2/edges`.
    `parameter_paths` adds arrays of `params` whose modules keep their own statistics fixed.

    Attributes:
        names: The stored names of the arrays that `patterns` freeze.
    """

    def __init__(
        self, model_spec: ModelSpec, patterns: Sequence[str], parameter_paths: Collection[tuple[str, ...]] = ()
    ) -> None:
        shapes = model_spec.weight_shapes
        self.names = {name for pattern in patterns for name in _match_pattern(pattern, model_spec)}
        # A fabric stores a norm's statistics at LAYER/NORM, and its parameters at LAYER/norms/NORM.
        modules = {_get_module_path(name).replace("/norms/", "/") for name in self.names if name.startswith("params/")}
        self.names |= {name for name in shapes if not name.startswith("params/") and _get_module_path(name) in modules}
        named_masks = {name: np.broadcast_to(name in self.names, shape) for name, shape in shapes.items()}
        template = jax.tree.map(lambda leaf: leaf.update(dtype=bool), model_spec.variable_shapes)
        self._masks = jax.tree.map(_collapse_trailing_axes, from_named(named_masks, template))
        self._masks["params"] = jax.tree.map_with_path(
            lambda path, mask: mask | (tuple(getattr(entry, "key", None) for entry in path) in parameter_paths),
            self._masks["params"],
        )
        if all(mask.all() for mask in jax.tree.leaves(self._masks["params"])):
            raise UserError("train.freeze matches every parameter, which leaves nothing to train. List fewer modules.")

    def stop_gradients(self, variables: Any) -> Any:
        """Returns `variables` for a forward pass: frozen parameters get no gradient, and frozen norms are tagged."""
        params = jax.tree.map(
            lambda mask, x: _select_by_mask(mask, jax.lax.stop_gradient(x), x),
            self._masks["params"],
            variables["params"],
        )
        return _add_frozen_tags(dict(variables), self._masks) | {"params": params}

    def restore_frozen(self, old_variables: Any, new_variables: Any) -> Any:
        """Returns `new_variables` with the frozen entries of `old_variables`, which also reverts weight decay."""
        return jax.tree.map(_select_by_mask, self._masks, old_variables, _remove_frozen_tags(new_variables))

    def use_running_averages(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context in which a frozen `nn.BatchNorm` uses its running statistics, even in training."""

        def intercept_call(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            module = context.module
            is_norm_call = isinstance(module, nn.BatchNorm) and context.method_name == "__call__"
            if is_norm_call and "/".join(("batch_stats", *module.path, "mean")) in self.names:
                object.__setattr__(
                    module, "use_running_average", None
                )  # Flax rejects both an attribute and an argument
                args, kwargs = args[:1], kwargs | {"use_running_average": True}
            return method(*args, **kwargs)

        return nn.intercept_methods(intercept_call)


def create_freeze_mask(model_spec: ModelSpec, patterns: Sequence[str]) -> FreezeMask | None:
    """Returns the mask of `patterns` and of the model's `frozen=True` modules, or None if nothing is frozen."""
    parameter_paths = find_frozen_paths(model_spec.model, model_spec.input_shape)
    return FreezeMask(model_spec, patterns, parameter_paths) if patterns or parameter_paths else None


def _match_pattern(pattern: str, model_spec: ModelSpec) -> set[str]:
    names = set(model_spec.weight_shapes)
    if pattern == BODY:
        return names.difference(*model_spec.head_weight_names.values())
    matches = {name for name in names if fnmatch.fnmatchcase(name.partition("/")[2] + "/", f"{pattern}/*")}
    if not matches:
        module_names = {name.split("/")[1] for name in names}
        raise create_unknown_name_error("module in train.freeze", pattern, {BODY, *module_names})
    return matches


def _get_module_path(array_name: str) -> str:
    """Returns `array_name` without its collection and its last component."""
    return array_name.partition("/")[2].rpartition("/")[0]


def _collapse_trailing_axes(mask: np.ndarray) -> np.ndarray:
    """Reduces every axis but the first to length 1. A mask varies only along the layer axis of a stacked array."""
    return mask[(slice(None), *[slice(1)] * (mask.ndim - 1))].copy() if mask.ndim else mask


def _select_by_mask(mask: np.ndarray, frozen: Any, trainable: Any) -> Any:
    """Applies `jnp.where`. A uniform `mask` is resolved at trace time, so that XLA eliminates unused gradients."""
    return frozen if mask.all() else jnp.where(mask, frozen, trainable) if mask.any() else trainable


def _add_frozen_tags(tree: Any, masks: Any) -> Any:
    """Adds the entry `frozen` to the statistics of frozen norms, so that `fabric.activation` uses running averages."""
    if not isinstance(tree, dict):
        return tree
    if tree.keys() == _STATISTICS_KEYS and masks["batches"].any():
        return tree | {"frozen": jnp.asarray(masks["batches"])}
    return {name: _add_frozen_tags(subtree, masks[name]) for name, subtree in tree.items()}


def _remove_frozen_tags(tree: Any) -> Any:
    if not isinstance(tree, dict):
        return tree
    is_tagged = tree.keys() == {*_STATISTICS_KEYS, "frozen"}  # a custom submodule may also be named "frozen"
    return {name: _remove_frozen_tags(item) for name, item in tree.items() if not (is_tagged and name == "frozen")}
