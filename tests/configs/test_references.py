"""Overrides propagate to the values that a config derives with `get_ref`."""

import pytest
from ml_collections import ConfigDict, FieldReference, FrozenConfigDict

import cnf_jax
from cnf_jax import UserError
from cnf_jax.configs.base import default_config
from cnf_jax.configs.overrides import apply_overrides
from cnf_jax.training.config import flatten_config


def create_config():
    config = cnf_jax.get_config("quickstart")
    config.train.batch_size, config.model.channels = 100, 8
    config.optimizer.learning_rate = config.train.get_ref("batch_size").to_float() / 1000
    config.optimizer.muon_rate = config.optimizer.get_ref("learning_rate") * 4
    config.log.every_steps = config.model.get_ref("channels") * 2
    config.evaluate.every_epochs = config.train.get_ref("epochs")
    config.train.steps = config.train.get_ref("batch_size")  # a placeholder, whose override does not propagate back
    return config


@pytest.mark.parametrize(
    "changes",
    [
        {"train.batch_size": 500},
        {"train.batch_size": 500, "optimizer.learning_rate": 0.25},
        {"model.channels": 3, "train.epochs": 7},
        {"evaluate.every_epochs": 7},
        {"train.steps": 7},
    ],
)
@pytest.mark.parametrize("convert", [str, lambda value: value])
def test_overrides_match_ml_collections_assignment(changes, convert):
    config, expected = create_config(), create_config()
    expected.update_from_flattened_dict(changes)
    assert apply_overrides(config, {key: convert(value) for key, value in changes.items()}) == expected.to_dict()
    assert config.to_dict() == create_config().to_dict()


@pytest.mark.parametrize("container", [dict, ConfigDict, FrozenConfigDict, lambda sections: default_config(**sections)])
def test_references_are_resolved_in_every_config_type(container):
    layers = FieldReference(2)
    config = container({"model": {"layers": layers}, "train": {"steps": layers * 10}})
    assert apply_overrides(config, {"model.layers": "5"})["train"]["steps"] == 50


def test_keys_that_share_a_reference_each_keep_their_own_override():
    values = flatten_config(apply_overrides(create_config(), {"train.epochs": "6", "evaluate.every_epochs": "2"}))
    assert (values["train.epochs"], values["evaluate.every_epochs"]) == (6, 2)


def test_init_from_clears_model_keys_and_other_keys_are_derived():
    values = flatten_config(apply_overrides(create_config(), {"init_from": "runs/a", "train.batch_size": "500"}))
    assert (values["model.channels"], values["optimizer.muon_rate"]) == (None, 2)


@pytest.mark.parametrize(
    ("changes", "key"), [({"model.channels": "8,16"}, "log.every_steps"), ({"train.batch_size": "many"}, "optimizer")]
)
def test_derivation_error_names_the_key(changes, key):
    with pytest.raises(UserError, match=f"cannot derive {key}"):
        apply_overrides(create_config(), changes)
