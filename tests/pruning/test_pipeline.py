"""`cnf-jax prune` and `cnf_jax.prune`."""

import json
from pathlib import Path

import numpy as np
import pytest
from ml_collections import ConfigDict

import cnf_jax
from cnf_jax.cli.main import main
from cnf_jax.fabric.naming import to_named
from cnf_jax.pruning import pipeline
from cnf_jax.training.workdir import SOURCE_FILE, lock_workdir
from cnf_jax.zoo.serialization import serialize_model
from tests.data.custom.helpers import write_classes
from tests.helpers import create_bar_dataset, create_random_variables, create_tiny_config, prepare_test_experiment


@pytest.fixture(scope="module")
def unpruned_run(tmp_path_factory):
    """The workdir of a fabric with an early exit, trained on `digits`."""
    workdir = tmp_path_factory.mktemp("unpruned")
    config = create_tiny_config(model={"layers": 3, "exits": 2}, data={"name": "digits"}, train={"epochs": 2})
    cnf_jax.train(config | {"log": {"tensorboard": False}}, workdir)
    return workdir


def test_early_exit_is_trained_with_its_fabric(unpruned_run, capsys):
    assert main(["evaluate", str(unpruned_run), "--exit=2"]) == 0
    assert json.loads(capsys.readouterr().out)["accuracy"] > 0.3  # an untrained head is zero, and scores about 0.1


def test_prune_writes_a_standard_workdir_and_recognizes_a_finished_run(unpruned_run, tmp_path, capsys):
    command = ["prune", str(unpruned_run), "--multiply-adds=50%", f"--workdir={tmp_path}"]
    assert main(command) == 0
    assert "edges to scale 0" in capsys.readouterr().out
    record, result = (json.loads((tmp_path / name).read_text()) for name in ("pruning.json", "result.json"))
    assert record["counts"]["multiply_adds"]["after"] <= record["counts"]["multiply_adds"]["before"] / 2
    assert result["parameters"] == record["counts"]["parameters"]["after"] and result["test"]["accuracy"] > 0.3
    assert result["steps"] == json.loads((unpruned_run / "result.json").read_text())["steps"]

    unpruned, pruned, tuned = (
        to_named(cnf_jax.load(each).variables) for each in (unpruned_run, tmp_path / SOURCE_FILE, tmp_path)
    )
    assert pruned.keys() == tuned.keys() < unpruned.keys()
    assert all(np.array_equal(pruned[name], unpruned[name]) for name in pruned)
    assert not np.array_equal(pruned["params/stem/kernel"], tuned["params/stem/kernel"])

    assert main(["plot", str(unpruned_run), str(tmp_path), "--format=svg"]) == 0
    assert "milliseconds per batch of 256" in (tmp_path / "plots/latency.svg").read_text()
    assert f"{result['validation']['accuracy']:.4g}" in capsys.readouterr().out

    assert main(command) == 0 and "already finished" in capsys.readouterr().out
    assert main([*command, "--by=strength"]) == 1 and "Use a new workdir" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--keep=0.3", "--path=1"], "one budget"),
        (["--keep=0.01"], "cheapest path"),
        (["--keep=nan"], "a fraction up to 1"),
        (["--keep=0.5", "--by=strenght"], "Did you mean 'strength'"),
        (["--keep=0.5", "--config.train.epochs=0"], "train.epochs"),
        (["--keep=0.5", "--config.model.layers=9"], "model.layers"),
        (["--keep=0.5", "--config.init_from=other"], "init_from is determined"),
        (["--keep=900%"], "a fraction up to 1"),
    ],
)
def test_invalid_arguments_are_reported_and_write_no_file(unpruned_run, tmp_path, capsys, arguments, message):
    assert main(["prune", str(unpruned_run), *arguments, f"--workdir={tmp_path / 'out'}"]) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_source_workdir_is_never_overwritten(unpruned_run):
    files = sorted(unpruned_run.iterdir())
    with pytest.raises(cnf_jax.UserError, match="contains another run"):
        cnf_jax.prune(unpruned_run, unpruned_run, keep="mean", by="penalty")
    assert sorted(unpruned_run.iterdir()) == files


def write_untrained_run(workdir, config, dataset=None):
    """Writes the files of a run to `workdir`, with random weights instead of trained ones."""
    experiment = prepare_test_experiment(config, dataset)
    variables = create_random_variables(experiment.model_spec.model, experiment.model_spec.input_shape)
    trained = cnf_jax.TrainedModel.from_variables(experiment.model_spec, variables)
    with lock_workdir(workdir, experiment.config, experiment.dataset):
        (workdir / "model.safetensors").write_bytes(serialize_model(trained))
    return workdir


@pytest.fixture
def train_configs(monkeypatch):
    """The configs that `prune` passes to `train`, which is replaced by a mock that stores its source unchanged."""
    configs = []

    def mock_train(config, workdir, dataset, source):
        configs.append(config.to_json())
        Path(workdir).mkdir(parents=True, exist_ok=True)
        Path(workdir, "model.safetensors").write_bytes(serialize_model(source))
        return {}

    monkeypatch.setattr(pipeline, "train", mock_train)
    return configs


def test_prune_command_parses_override_types_and_warns_once_of_an_unfinished_run(tmp_path, train_configs, capsys):
    model = write_untrained_run(
        tmp_path / "unpruned", create_tiny_config(data={"name": "digits"}, loss={"options": {"a": 1}})
    )
    (model / "model.safetensors").rename(model / "unfinished.safetensors")
    arguments = ["--keep=0.6", "--by=random", "--config.loss.options.a=2", "--config.model.dropout=0.1"]
    assert main(["prune", str(model), *arguments, f"--workdir={tmp_path / 'out'}"]) == 0
    assert (train_configs[0]["loss"]["options"], train_configs[0]["model"]["dropout"]) == ({"a": 2}, 0.1)
    assert capsys.readouterr().err.count("is unfinished") == 1


def test_changed_splits_or_classes_are_rejected(tmp_path, train_configs):
    photos = tmp_path / "photos"
    write_classes(photos, {"cat": 20, "dog": 20}, (4, 4, 3))
    model = write_untrained_run(tmp_path / "unpruned", create_tiny_config(data={"name": "custom", "dir": str(photos)}))
    cnf_jax.prune(model, tmp_path / "unchanged", keep=np.float32(0.5), by="random")
    with pytest.raises(cnf_jax.UserError, match="splits differ"):
        cnf_jax.prune(model, tmp_path / "out", keep=0.5, by="random", config={"data": {"split_seed": 1}})
    for name in json.loads((model / "splits.json").read_text())["test"]:
        (photos / name).unlink()
    with pytest.raises(cnf_jax.UserError, match="splits differ"):
        cnf_jax.prune(model, tmp_path / "out", keep=0.5, by="penalty")
    (photos / "dog").rename(photos / "fox")
    with pytest.raises(cnf_jax.UserError, match="other classes"):
        cnf_jax.prune(model, tmp_path / "out", keep=0.5, by="random")
    model_file = (model / "model.safetensors").rename(tmp_path / "copy.safetensors")
    with pytest.raises(cnf_jax.UserError, match=r"not at photos\. Pass its directory"):
        cnf_jax.prune(model_file, tmp_path / "out", keep=0.5)
    assert len(train_configs) == 1 and not (tmp_path / "out").exists()


def test_refitted_model_is_fine_tuned_with_the_merged_protocol(tmp_path, train_configs, monkeypatch):
    config = create_tiny_config(train={"protocol": "refit", "keep": "best"}, loss={"options": {"a": 1, "b": 2}})
    model, batch_sizes = write_untrained_run(tmp_path / "unpruned", config, create_bar_dataset()), set()

    def mock_importances(trained, batches, precision):
        batch_sizes.update(map(len, batches))
        return {edge.label: 1.0 for edge in trained.fabric_spec.topology.edges}

    monkeypatch.setattr(pipeline, "importances", mock_importances)
    overrides = ConfigDict({"model": {"remat": True}, "train": {"accumulate": 2}, "loss": {"options": {"a": 3}}})
    cnf_jax.prune(model, tmp_path / "out", keep=0.5, by="penalty", config=overrides, dataset=create_bar_dataset())
    penalty_config, fine_tuning_config = train_configs
    assert penalty_config["train"]["protocol"] == fine_tuning_config["train"]["protocol"] == "merged"
    assert (penalty_config["train"]["keep"], fine_tuning_config["train"]["keep"]) == ("last", "best")
    assert fine_tuning_config["loss"]["options"] == {"a": 3, "b": 2} and batch_sizes == {8}
    for invalid_config in ("quickstart", {"train": 2}, {"seed": {"value": 1}}):
        with pytest.raises(cnf_jax.UserError, match="config"):
            cnf_jax.prune(model, tmp_path / "other", keep=0.5, config=invalid_config, dataset=create_bar_dataset())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"exits": 2}, r"model.exits=\(\)"), ({"edges": ("layer_1/down_to_1",)}, "pruned for classification")],
)
def test_topology_that_does_not_suit_another_task_is_reported(tmp_path, options, message):
    model = write_untrained_run(tmp_path, create_tiny_config(model=options), create_bar_dataset())
    config = create_tiny_config() | {"init_from": str(model)}
    with pytest.raises(cnf_jax.UserError, match=message):
        prepare_test_experiment(config, create_bar_dataset(("mask",)))
    experiment = prepare_test_experiment(config | {"model": dict.fromkeys(options, ())}, create_bar_dataset(("mask",)))
    assert "params/stem/kernel" in experiment.inherited_weights


@pytest.mark.slow
@pytest.mark.parametrize(
    "budget", [{"keep": "mean"}, {"parameters": 0.6, "by": "penalty"}, {"keep": 5, "by": "random"}]
)
def test_segmentation_model_is_pruned_on_arrays(budget, tmp_path):
    dataset = create_bar_dataset(("mask",))
    cnf_jax.train(create_tiny_config(model={"layers": 3}), tmp_path / "unpruned", dataset)
    result = cnf_jax.prune(
        tmp_path / "unpruned", tmp_path / "pruned", config={"train": {"epochs": 20}}, dataset=dataset, **budget
    )
    assert result["steps"] == 60 and result["test"]["accuracy"] > 0.85
    assert len(cnf_jax.load(tmp_path / "pruned").model.edges) == result["pruning"]["counts"]["edges"]["after"] < 10


@pytest.mark.slow
def test_path_trains_from_scratch(unpruned_run, tmp_path):
    second_path = cnf_jax.strongest_paths(cnf_jax.load(unpruned_run), 2)[1]
    config = create_tiny_config(model={"layers": 3, "channels": 8, "edges": second_path.edges}, train={"epochs": 40})
    assert cnf_jax.train(config, tmp_path, create_bar_dataset())["test"]["accuracy"] > 0.8
    trained = cnf_jax.load(tmp_path)
    assert cnf_jax.summarize(trained.model, trained.input_shape).paths == 1


@pytest.mark.slow
def test_model_is_pruned_evaluated_and_plotted_in_a_bucket(unpruned_run, bucket, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["prune", str(unpruned_run), "--keep=mean", f"--workdir={bucket}/pruned"]) == 0
    capsys.readouterr()
    assert main(["evaluate", f"{bucket}/pruned"]) == 0
    assert json.loads(capsys.readouterr().out)["count"] == 358
    assert main(["plot", f"{bucket}/pruned", "--format=svg"]) == 0
    assert len(list((tmp_path / "pruned_plots").iterdir())) == 4
