"""Excludes the parameters of `frozen=True` modules from updates: weight decay changes them even without gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import optax
from flax.traverse_util import flatten_dict

from cnf_jax.models.backbone import Backbone
from cnf_jax.models.fabric import Fabric
from cnf_jax.models.layer_states import WithStates
from cnf_jax.models.summary import get_variable_shapes

TRAINABLE_MODULES = ("states", "label_head")


def spare_backbone(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """Restricts an optimizer to the states and the head, for a custom training loop on a frozen backbone.

    Args:
        optimizer: The Optax optimizer to wrap.

    Returns:
        An optimizer whose updates are zero outside the top-level parameters `states` and `label_head`.

    Examples:
        >>> import optax
        >>> from cnf_jax.models.freezing import spare_backbone
        >>> optimizer, params = spare_backbone(optax.add_decayed_weights(0.5)), {"backbone": 1.0, "label_head": 1.0}
        >>> updates, _ = optimizer.update({"backbone": 0.0, "label_head": 0.0}, optimizer.init(params), params)
        >>> float(updates["backbone"]), float(updates["label_head"])
        (0.0, 0.5)
    """

    def label_parameters(params: Any) -> Any:
        return type(params)({name: "trained" if name in TRAINABLE_MODULES else "frozen" for name in params})

    return optax.partition({"trained": optimizer, "frozen": optax.set_to_zero()}, label_parameters)


def find_frozen_paths(model: nn.Module, input_shape: Sequence[int]) -> set[tuple[str, ...]]:
    """Returns the paths in `params` of the arrays that a module with `frozen=True` freezes, at any depth of `model`."""
    if isinstance(model, Fabric):  # it has no frozen submodules, and is slow to trace
        return set()
    trainable_children: dict[tuple[str, ...], tuple[str, ...]] = {}  # by the path of each frozen module

    def record_module(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        output, module = method(*args, **kwargs), context.module
        # `WithStates` also applies its backbone unbound. Skip those calls, whose paths have a different root.
        if isinstance(module, WithStates | Backbone) and module.frozen and module.scope and module.is_initializing():
            if isinstance(module, Backbone):
                trainable_children.setdefault(module.path, TRAINABLE_MODULES)
            elif module.backbone.scope:
                trainable_children[module.backbone.path] = ()
        return output

    with nn.intercept_methods(record_module):
        params = get_variable_shapes(model, input_shape).get("params", {})
    return {
        path
        for path in flatten_dict(params)
        for module_path, trainable in trainable_children.items()
        if path[: len(module_path)] == module_path and path[len(module_path)] not in trainable
    }
