import contextlib
import dataclasses
import json
import os
import signal

import flax.linen as nn
import numpy as np
import optax
import pytest

import cnf_jax
from cnf_jax import UserError
from cnf_jax.configs.overrides import apply_overrides
from cnf_jax.fabric.naming import to_named
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.runtime.signals import RunInterrupted
from cnf_jax.training.config import DataConfig
from cnf_jax.training.fine_tuning import ReaderKeys
from cnf_jax.zoo.serialization import serialize_model
from tests.helpers import (
    call_at_step,
    create_bar_dataset,
    create_random_variables,
    create_tiny_config,
    prepare_test_experiment,
)

OTHER_CLASSES_DATASET = dataclasses.replace(create_bar_dataset(size=6), class_names=("across", "down"))


def create_fine_tuning_config(source, **changes):
    return create_tiny_config(**changes) | {"model": changes.get("model", {}), "init_from": str(source)}


def write_random_model(path, **model):
    """Writes a model with random weights and statistics to `path`, and returns its arrays by stored name."""
    model_spec = prepare_test_experiment(create_tiny_config() | {"model": model}, create_bar_dataset()).model_spec
    variables = create_random_variables(model_spec.model, model_spec.input_shape)
    path.write_bytes(serialize_model(TrainedModel.from_variables(model_spec, variables)))
    return to_named(variables)


def find_changed_arrays(source_arrays, workdir):
    return {
        name
        for name, array in to_named(cnf_jax.load(workdir).variables).items()
        if (array != source_arrays[name]).any()
    }


def test_model_is_inherited_and_head_is_kept_only_for_same_classes(finished_run):
    source = cnf_jax.load(finished_run)
    same, other = (
        prepare_test_experiment(create_fine_tuning_config(finished_run), dataset)
        for dataset in (create_bar_dataset(train=9), OTHER_CLASSES_DATASET)
    )
    assert same.model_spec.options == source.options and same.model_spec.preprocessing == source.preprocessing
    assert same.inherited_weights.keys() == to_named(source.variables).keys()
    assert same.inherited_weights.keys() - other.inherited_weights.keys() == {
        "params/label_head/kernel",
        "params/label_head/bias",
    }
    assert other.model_spec.config["init_from"] == finished_run.name
    masks = prepare_test_experiment(create_fine_tuning_config(finished_run), create_bar_dataset(("mask",)))
    assert "params/stem/kernel" in masks.inherited_weights and not any(
        "head" in name for name in masks.inherited_weights
    )


def test_init_from_flag_replaces_model_of_config_but_not_other_flags(finished_run):
    config = apply_overrides(
        cnf_jax.get_config("mnist_sparse"), {"init_from": str(finished_run), "model.dropout": "0.5"}
    )
    options = prepare_test_experiment(config, create_bar_dataset()).model_spec.options
    assert options == cnf_jax.load(finished_run).options | {"dropout": 0.5}


def test_init_from_none_flag_leaves_config_unchanged():
    config = cnf_jax.get_config("mnist_sparse")
    expected_config = apply_overrides(config, {})
    config.init_from = "runs/earlier"
    assert apply_overrides(config, {"init_from": "none"}) == expected_config


def test_freeze_without_init_from_is_rejected():
    with pytest.raises(UserError, match="would freeze randomly initialized weights"):
        prepare_test_experiment(create_tiny_config(train={"freeze": "body"}), create_bar_dataset())


def test_classifier_without_pixel_outputs_is_rejected_for_masks(tmp_path):
    write_random_model(tmp_path / "source", name="resnet18", width=0.05)
    with pytest.raises(UserError, match="'resnet18' has one output per example"):
        prepare_test_experiment(create_fine_tuning_config(tmp_path / "source"), create_bar_dataset(("mask",)))


def test_normalization_is_refitted_for_other_bit_depth(finished_run):
    uint16_splits = {
        name: split | {"input": split["input"].astype(np.uint16) * 257}
        for name, split in create_bar_dataset().splits.items()
    }
    dataset = dataclasses.replace(create_bar_dataset(), **uint16_splits)
    (mean,) = prepare_test_experiment(create_fine_tuning_config(finished_run), dataset).model_spec.preprocessing.mean
    assert mean == pytest.approx(uint16_splits["train"]["input"].mean())


@pytest.mark.parametrize("stop_step", [0, pytest.param(4, marks=pytest.mark.slow)])
def test_frozen_layers_stay_fixed_and_source_file_may_be_removed(stop_step, tmp_path, monkeypatch):
    """Layers 1 and 2 are stacked in the same arrays."""
    source_arrays = write_random_model(tmp_path / "source", layers=4, channels=4, scales=1)
    train = {"steps": 8, "freeze": ("stem", "layer_[01]"), "accumulate": 2 if stop_step else 1}
    config = create_fine_tuning_config(tmp_path / "source", train=train)
    call_at_step(monkeypatch, stop_step, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(RunInterrupted) if stop_step else contextlib.nullcontext():
        cnf_jax.train(config, tmp_path / "run", create_bar_dataset())
    (tmp_path / "source").unlink()
    result = cnf_jax.train(config, tmp_path / "run", create_bar_dataset())
    assert (
        result["resumed_from"] == stop_step and cnf_jax.train(config, tmp_path / "run", create_bar_dataset()) == result
    )
    expected_names = {name for name in source_arrays if name.split("/")[1] in ("layer_2", "layer_3", "label_head")}
    assert find_changed_arrays(source_arrays, tmp_path / "run") == expected_names


def test_custom_model_gets_new_head_and_frozen_norm_uses_running_statistics(tmp_path):
    @cnf_jax.register_model("batch_norm_model")
    class BatchNormModel(nn.Module):
        num_classes: int

        @nn.compact
        def __call__(self, x, train):
            x = nn.BatchNorm(use_running_average=not train)(nn.Dense(5)(x.reshape(len(x), -1)))
            return nn.Dense(self.num_classes)(x)

    write_random_model(tmp_path / "source", name="batch_norm_model")
    source = cnf_jax.load(tmp_path / "source")
    source.variables["batch_stats"]["BatchNorm_0"]["var"] = np.full(5, 9, np.float32)
    (tmp_path / "source").write_bytes(serialize_model(source))
    source_arrays = to_named(source.variables)
    three_class_dataset = dataclasses.replace(create_bar_dataset(), class_names=("a", "b", "c"))
    inherited_weights = prepare_test_experiment(
        create_fine_tuning_config(tmp_path / "source"), three_class_dataset
    ).inherited_weights
    head_names = {"params/Dense_1/kernel", "params/Dense_1/bias"}
    assert source_arrays.keys() - inherited_weights.keys() == head_names
    assert compute_first_loss(tmp_path, "body") == pytest.approx(
        cnf_jax.evaluate(source, create_bar_dataset().train, precision="float32")["loss"]
    )
    assert find_changed_arrays(source_arrays, tmp_path / "run") == head_names


@pytest.mark.parametrize(
    "model",
    [
        {"layers": 2, "channels": 4, "scales": 1},
        pytest.param({"layers": 4, "channels": 4, "scales": 2}, marks=pytest.mark.slow),
        pytest.param({"name": "resnet18", "width": 0.05}, marks=pytest.mark.slow),
    ],
    ids=["fabric", "stacked", "resnet18"],
)
def test_frozen_builtin_norms_use_running_statistics(model, tmp_path):
    write_random_model(tmp_path / "source", **model)
    source = cnf_jax.load(tmp_path / "source")
    logits = source.model.apply(source.variables, source.preprocessing(create_bar_dataset().train["input"]))
    expected = optax.softmax_cross_entropy_with_integer_labels(logits, create_bar_dataset().train["label"]).mean()
    assert compute_first_loss(tmp_path, "body") == pytest.approx(float(expected), rel=1e-4)


def compute_first_loss(directory, *frozen_patterns):
    """Returns the loss of one step on the whole training split, starting from the model `directory / "source"`."""
    train = {"steps": 1, "batch_size": 48, "freeze": frozen_patterns}
    cnf_jax.train(
        create_fine_tuning_config(directory / "source", train=train, loss={"label_smoothing": 0}),
        directory / "run",
        create_bar_dataset(),
    )
    return json.loads((directory / "run/metrics.jsonl").read_text())["loss"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"channels": 5}}, r"model\.channels is 5 here and 4 there"),
        ({"model": {"layers": 3}}, r"model\.layers is 3 here and 2 there"),
        ({"train": {"freeze": "stme"}}, "Did you mean 'stem'"),
        ({"train": {"freeze": "*"}}, "nothing to train"),
        ({"train": {"freeze": "label_head"}}, "is new"),
    ],
)
def test_incompatible_config_is_rejected(changes, message, finished_run):
    with pytest.raises(UserError, match=message):
        prepare_test_experiment(create_fine_tuning_config(finished_run, **changes), OTHER_CLASSES_DATASET)


def test_input_size_is_inherited_from_classifier_but_not_from_pretrained_segmenter():
    assert ReaderKeys(cnf_jax.load("part_labels_sparse"), {}, DataConfig()).data.size is None
    assert ReaderKeys(cnf_jax.load("cifar10_pruned"), {}, DataConfig()).data.size == (32, 32)
