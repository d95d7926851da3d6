"""Tests that apply to every built-in model."""

import numpy as np
import pytest

import cnf_jax
from cnf_jax.configs.overrides import apply_overrides
from cnf_jax.fabric.naming import to_named
from cnf_jax.training.config import parse_config
from cnf_jax.training.experiment import create_spec_from_metadata
from tests.helpers import create_bar_dataset, create_tiny_config

# It is read at collection time, before any test registers a model. The encoders are large, and have their own tests.
MODEL_NAMES = [name for name in cnf_jax.list_models() if not name.startswith("encoder")]


@pytest.mark.parametrize("config_name", ["layer_states", "layer_states:paper"])
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_name_override_selects_a_small_model(name, config_name):
    config = parse_config(apply_overrides(cnf_jax.get_config(config_name), {"model.name": name}))
    model_spec = create_spec_from_metadata(config)
    assert model_spec.model_name == name
    if config_name.endswith("paper"):
        assert (config.optimizer.name, config.augment.shift, config.augment.flip) == ("nesterov", 0, False)
        assert name.startswith("fabric") or model_spec.model.spatial_dropout > 0
    else:
        assert 10**5 < cnf_jax.summarize(model_spec.model, model_spec.input_shape).parameters < 10**6


def test_model_options_can_be_overridden_in_any_config():
    overrides = {
        "model.name": "resnet18_states",
        "model.width": "0.5",
        "model.state_channels": "24",
        "model.frozen": "1",
    }
    model = create_spec_from_metadata(parse_config(apply_overrides(cnf_jax.get_config("quickstart"), overrides))).model
    assert (model.width, model.state_channels, model.frozen) == (0.5, 24, True)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_trains_loads_and_predicts_at_another_size(name, tmp_path):
    config = create_tiny_config(model={"name": name, "width": 1 / 8, "spatial_dropout": 0.05}, train={"epochs": 30})
    data = create_bar_dataset()
    result = cnf_jax.train(config, tmp_path, data)
    trained = cnf_jax.load(tmp_path)
    correct = trained.predict(data.test["input"], precision="float32").argmax(-1) == data.test["label"]
    assert correct.mean() == pytest.approx(result["test"]["accuracy"]) and correct.mean() > 0.8
    probabilities = trained.predict(np.zeros((2, 7, 9, 1), np.uint8), precision="bfloat16")
    np.testing.assert_allclose(probabilities.sum(-1), 1, rtol=1e-5)


@pytest.mark.slow
def test_training_does_not_change_a_frozen_backbone(tmp_path):
    def train_for_steps(steps):
        model = {"name": "vgg_states", "width": 1 / 16, "frozen": True}
        cnf_jax.train(
            create_tiny_config(model=model, train={"steps": steps}), tmp_path / str(steps), create_bar_dataset()
        )
        return to_named(cnf_jax.load(tmp_path / str(steps)).variables)

    early, late = train_for_steps(1), train_for_steps(4)
    changed_modules = {name.split("/")[1] for name in early if not np.array_equal(early[name], late[name])}
    assert changed_modules == {"states", "label_head"}
