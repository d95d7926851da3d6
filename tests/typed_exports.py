"""Static assertions on the types of the package's exports. `make lint` checks this file with mypy."""

from collections.abc import Callable
from typing import assert_type

import cnf_jax
from cnf_jax.fabric.rules import NodeRule
from cnf_jax.inference.trained_model import TrainedModel


def check_export_types(rule: cnf_jax.NodeRule) -> None:
    assert_type(cnf_jax.__version__, str)
    assert_type(cnf_jax.load("runs/a"), TrainedModel)
    assert_type(cnf_jax.list_pretrained(), list[str])
    assert_type(cnf_jax.register_node("name", rule), NodeRule)
    assert_type(cnf_jax.register_node("name"), Callable[[NodeRule], NodeRule])
    assert_type(cnf_jax.zoo.timm.load_timm_resnet18(), TrainedModel)


def check_type_errors() -> None:
    """Each line must be an error, because mypy reports an unused `type: ignore` in this file."""
    cnf_jax.no_such_name()  # type: ignore[attr-defined]
    cnf_jax.hosts.no_such_name()  # type: ignore[attr-defined]
    cnf_jax.configs.base.no_such_name()  # type: ignore[attr-defined]
    cnf_jax.register_loss("name", 1)  # type: ignore[call-overload]
    cnf_jax.register_optimizer("name", 1)  # type: ignore[call-overload]
