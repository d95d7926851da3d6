"""Every way to freeze parameters keeps them fixed in `train`."""

import itertools
import shutil

import flax.linen as nn
import numpy as np
import pytest

import cnf_jax
from cnf_jax.fabric.naming import to_named
from cnf_jax.models.freezing import find_frozen_paths
from cnf_jax.training.workdir import read_json
from tests.helpers import ROOT, assert_trees_close, create_bar_dataset, create_tiny_config


class Backbone(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.BatchNorm(not train, name="norm")(nn.Conv(3, (2, 2), name="conv")(x))


def create_add_on(num_classes=2, frozen=True, **options):
    return cnf_jax.WithStates(Backbone(), taps="norm", num_classes=num_classes, frozen=frozen, **options)


class Wrapper(nn.Module):
    """The backbone is created here, so its variables are not below those of the add-on."""

    num_classes: int = 2

    @nn.compact
    def __call__(self, x, train):
        add_on = cnf_jax.WithStates(Backbone(name="frozen"), taps="norm", frozen=True, name="add_on")
        return nn.Dense(self.num_classes, name="conv")(add_on(x, train))


def create_frozen_vgg():
    return cnf_jax.create_model("vgg", width=1 / 64, frozen=True)


@pytest.mark.parametrize(
    ("create_model", "expected_modules"),
    [
        (create_add_on, {"backbone/conv", "backbone/norm"}),
        (lambda: create_add_on(frozen=False), set()),
        (Wrapper, {"frozen/conv", "frozen/norm"}),
        (lambda: cnf_jax.WithStates(create_add_on(), taps="label_head"), {"backbone/backbone"}),
    ],
)
def test_frozen_modules_are_found_at_any_depth(create_model, expected_modules):
    assert {"/".join(path[:2]) for path in find_frozen_paths(create_model(), (4, 4, 1))} == expected_modules


FROZEN_MODELS = {  # the constructor and the trainable modules, by name
    "frozen_add_on": (lambda num_classes: create_add_on(num_classes), {"states", "label_head"}),
    "frozen_wrapper": (Wrapper, {"add_on", "conv"}),
    "add_on_with_frozen_vgg": (
        lambda num_classes: cnf_jax.WithStates(create_frozen_vgg(), taps="stage_5_conv_0", num_classes=num_classes),
        {"states", "label_head", "backbone/label_head"},
    ),
}


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        pytest.param(*case, marks=() if case == ("frozen_add_on", "sgd") else pytest.mark.slow)
        for case in itertools.product(FROZEN_MODELS, ("muon", "sgd"))
    ],
)
def test_weight_decay_does_not_change_frozen_parameters(name, optimizer, tmp_path):
    create_model, trained_modules = FROZEN_MODELS[name]
    cnf_jax.register_model(name, create_model)

    def train_weights(steps):
        config = create_tiny_config(model={"name": name}, train={"steps": steps}, optimizer={"name": optimizer})
        cnf_jax.train(config, tmp_path / str(steps), create_bar_dataset())
        return to_named(cnf_jax.load(tmp_path / str(steps)).variables)

    early, late = train_weights(1), train_weights(6)
    changed = [key.partition("/")[2] for key in early if not np.array_equal(early[key], late[key])]
    assert all(key.startswith(tuple(trained_modules)) for key in changed), changed
    assert all(any(key.startswith(module) for key in changed) for module in trained_modules)


@pytest.mark.slow
def test_frozen_run_from_first_release_resumes(tmp_path):
    """`model.safetensors` is that release's result for the same run without an interruption."""
    fixture = ROOT / "tests/fixtures/frozen_backbone"
    workdir = shutil.copytree(fixture / "stopped", tmp_path / "run")
    assert cnf_jax.train(read_json(workdir / "config.json"), workdir, create_bar_dataset())["resumed_from"] == 4
    assert_trees_close(cnf_jax.load(workdir).variables, cnf_jax.load(fixture).variables, 1e-4)
