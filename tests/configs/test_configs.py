from pathlib import Path

import numpy as np
import pytest

import cnf_jax
from cnf_jax import UserError
from cnf_jax.configs.overrides import apply_overrides
from cnf_jax.training.config import parse_config
from cnf_jax.training.experiment import _resolve_model_options, create_spec_from_metadata

PAPER_PARAMETER_COUNTS = {
    "mnist_dense": 4_504_778,
    "mnist_sparse": 218_262,
    "cifar10_dense": 18_006_666,
    "cifar10_sparse": 1_782_134,
    "part_labels_dense": 7_052_163,
    "part_labels_sparse": 81_861,
}


def create_fabric_spec(name, **overrides):
    model_spec = create_spec_from_metadata(parse_config(apply_overrides(cnf_jax.get_config(name), overrides)))
    return model_spec.model.create_fabric_spec(model_spec.input_shape)


@pytest.mark.parametrize("variant", ["", ":paper"])
@pytest.mark.parametrize("name", [name for name in cnf_jax.list_configs() if name not in ("custom", "layer_states")])
def test_every_config_accepts_model_overrides(name, variant):
    all_overrides = [{"model.layers": "3", "model.channels": channels} for channels in ("4", "12")]
    narrow, wide = (create_fabric_spec(name + variant, **overrides).topology for overrides in all_overrides)
    assert narrow.layers == 3 and wide.widths == tuple(3 * width for width in narrow.widths)
    assert (narrow.band is not None) == name.endswith("sparse")


def test_override_replaces_the_widths_of_a_config():
    assert create_fabric_spec("mnist_dense", **{"model.channels": "8,16"}).topology.widths == (8, 16)
    assert create_fabric_spec("mnist_sparse", **{"model.connectivity": "dense"}) == create_fabric_spec(
        "mnist_sparse", **{"model.connectivity": "dense", "model.band": "3"}
    )
    shared_spec = create_fabric_spec("mnist_dense", **{"model.channels": "8", "model.share_scales": "true"})
    assert shared_spec.topology.widths == (8, 8, 8, 8)


@pytest.mark.parametrize(("name", "parameter_count"), PAPER_PARAMETER_COUNTS.items())
def test_paper_variant_matches_published_model_and_optimizer(name, parameter_count):
    parsed = parse_config(cnf_jax.get_config(f"{name}:paper"))
    model_spec = create_spec_from_metadata(parsed)
    assert cnf_jax.summarize(model_spec.model, model_spec.input_shape).parameters == parameter_count
    assert (parsed.optimizer.name, parsed.optimizer.momentum, parsed.loss.label_smoothing) == ("sgd", 0.9, 0)
    assert model_spec.input_shape[0] == (250 if name.startswith("part") else 32)


def test_overrides_are_parsed_by_key_type():
    overrides = {
        "data.dir": "2024",
        "model.channels": "4,8",
        "model.doubling": "True",
        "model.task": "joint",
        "train.steps": "7",
        "optimizer.weight_decay": "1e-4",
        "optimizer.warmup": "0",
        "evaluate.metrics": "auc,per_class",
    }
    parsed = parse_config(apply_overrides(cnf_jax.get_config("quickstart"), overrides))
    assert (parsed.data.dir, parsed.train.steps, parsed.evaluate.metrics) == ("2024", 7, ("auc", "per_class"))
    assert (parsed.optimizer.weight_decay, parsed.optimizer.warmup) == (1e-4, 0)
    assert [parsed.model[key] for key in ("channels", "doubling", "task")] == [(4, 8), True, "joint"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mnist_dens", "Did you mean 'mnist_dense'"),
        ("mnist_dense:papr", "Did you mean 'paper'"),
        ("cnf_jax/configs/mnist_dens.py", "mnist_dense.py"),
        ("cnf_jax/errors.py", "must define get_config"),
    ],
)
def test_misspelled_config_suggests_closest_match(name, message):
    with pytest.raises(UserError, match=message):
        cnf_jax.get_config(name)


def test_custom_model_keeps_its_defaults_and_non_json_values_are_converted():
    cnf_jax.register_model("regularized", lambda num_classes, dropout=0.5, layers=1: None)
    config = cnf_jax.get_config("quickstart")
    config.model.name, config.data.dir, config.seed = "regularized", Path("data"), np.int64(3)
    parsed = parse_config(config)
    assert _resolve_model_options(parsed, {"label": 4})[1] == {"num_classes": 4, "dropout": 0.5, "layers": 3}
    assert (parsed.data.dir, parsed.seed) == ("data", 3)
