import dataclasses
import os
import shutil
import signal

import jax
import numpy as np
import pytest

import cnf_jax
from cnf_jax import UserError
from cnf_jax.fabric.naming import to_named
from cnf_jax.runtime.signals import RunInterrupted
from cnf_jax.training.config import parse_config
from cnf_jax.training.workdir import CHECKPOINTS_DIRECTORY, lock_workdir, read_json
from tests.helpers import ROOT, assert_trees_close, call_at_step, create_bar_dataset, create_tiny_config, run_python
from tests.subprocess_jobs import read_result, read_rows


def test_run_learns_and_writes_its_files(finished_run):
    result = read_result(finished_run)
    assert (result["steps"], result["resumed_from"], result["test"]["count"]) == (30, 0, 37)
    assert result["test"]["accuracy"] > 0.9 and result["validation"]["count"] == 21
    assert result["versions"]["jax"] == jax.__version__ and result["devices"] and result["command"]
    assert read_json(finished_run / "config.json")["train"]["epochs"] == 10
    assert [row["step"] for row in read_rows(finished_run) if "validation" in row] == list(range(3, 31, 3))
    assert read_rows(finished_run)[0]["accuracy"] < 0.9 < read_rows(finished_run)[-1]["accuracy"] <= 1
    (events,) = finished_run.glob("events.out.tfevents.*")
    assert b"validation/accuracy" in events.read_bytes() and b"strengths" not in events.read_bytes()
    assert [row["step"] for row in read_rows(finished_run) if "strengths" in row] == list(range(3, 31, 3))
    kernel = to_named(cnf_jax.load(finished_run).variables)["params/layer_1/edges/same_to_0/kernel"]
    assert read_rows(finished_run)[-1]["strengths"]["layer_1/same_to_0"] == pytest.approx(np.mean(kernel**2), rel=1e-3)
    assert not (finished_run / "checkpoints").exists()


def test_interrupted_run_resumes_bit_exactly(tmp_path, monkeypatch):
    """Dropout and augmentation are enabled, so the batch order and the PRNG keys must resume too."""
    config = create_tiny_config(model={"dropout": 0.1}, augment={"shift": 1, "flip": True}, train={"steps": 20})
    cnf_jax.train(config, tmp_path / "reference", create_bar_dataset())

    call_at_step(monkeypatch, 8, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(RunInterrupted, match=r"step 8\. Run the same command"):
        cnf_jax.train(config, tmp_path / "resumed", create_bar_dataset())
    call_at_step(monkeypatch, 15, lambda: 1 / 0)  # a crash, after rows that no checkpoint covers
    with pytest.raises(ZeroDivisionError):
        cnf_jax.train(config, tmp_path / "resumed", create_bar_dataset())
    result = cnf_jax.train(config, tmp_path / "resumed", create_bar_dataset())

    assert (result["steps"], result["resumed_from"]) == (20, 8)
    assert read_rows(tmp_path / "resumed") == read_rows(tmp_path / "reference")
    assert_trees_close(cnf_jax.load(tmp_path / "resumed").variables, cnf_jax.load(tmp_path / "reference").variables, 0)


def test_finished_run_returns_result_without_training(finished_run, tmp_path):
    workdir = shutil.copytree(finished_run, tmp_path / "moved")
    shutil.rmtree(workdir / CHECKPOINTS_DIRECTORY)
    result = cnf_jax.train(create_tiny_config(log={"every_steps": 7}), workdir, create_bar_dataset())
    assert result == read_result(finished_run)
    assert not (workdir / CHECKPOINTS_DIRECTORY).exists()


def test_workdir_rejects_different_run(finished_run, tmp_path):
    workdir = shutil.copytree(finished_run, tmp_path / "used")
    with pytest.raises(UserError, match=r"model\.channels was 4 and is now 5"):
        cnf_jax.train(create_tiny_config(model={"channels": 5}), workdir, create_bar_dataset())
    with pytest.raises(UserError, match=r"model\.norm was 'batch' and is now 'group'"):
        cnf_jax.train(create_tiny_config(model={"norm": "group"}), workdir, create_bar_dataset())
    with pytest.raises(UserError, match=r"data differs \(the train split had 48 examples .* has 49 .*init_from='/"):
        cnf_jax.train(create_tiny_config(), workdir, create_bar_dataset(train=49))
    assert (workdir / "config.json").read_text() == (finished_run / "config.json").read_text()


@pytest.mark.parametrize("name", ["config.json", "data.json", "model.safetensors"])
def test_unrelated_files_are_not_overwritten(name, tmp_path):
    (tmp_path / name).write_text('{"seed": 1}')
    with pytest.raises(UserError, match=f"{name} that belongs to no run"):
        cnf_jax.train(create_tiny_config(), tmp_path, create_bar_dataset())
    assert (tmp_path / name).read_text() == '{"seed": 1}'


def test_scoring_test_split_can_be_deferred_and_profile_is_written(tmp_path):
    config = create_tiny_config(data={"ignore_label": 0}, log={"profile": True})
    assert "test" not in cnf_jax.train(config | {"evaluate": {"test": False}}, tmp_path, create_bar_dataset())
    assert len(list(tmp_path.glob("plugins/profile/*/*.xplane.pb"))) == 1
    scores = cnf_jax.evaluate(cnf_jax.load(tmp_path), create_bar_dataset().test, precision="float32")
    assert cnf_jax.train(config, tmp_path, create_bar_dataset())["test"] == scores and scores["accuracy"] == 1


def test_locked_workdir_rejects_second_run(tmp_path):
    with (
        lock_workdir(tmp_path, parse_config(create_tiny_config()), create_bar_dataset()),
        pytest.raises(UserError, match="using"),
    ):
        cnf_jax.train(create_tiny_config(), tmp_path, create_bar_dataset())


@pytest.mark.slow
def test_result_is_independent_of_device_count(finished_run, tmp_path):
    """Three devices do not divide the batch evenly. The compared variables include the batch-norm statistics."""
    config = create_tiny_config(model={"layers": 4}, train={"steps": 4}, optimizer={"name": "sgd"})
    script = f"""
import cnf_jax, tests.helpers
cnf_jax.train({config}, {str(tmp_path / "three")!r}, tests.helpers.create_bar_dataset())
"""
    process = run_python("-c", script, JAX_NUM_CPU_DEVICES="3", JAX_PLATFORMS="cpu")
    assert process.returncode == 0, process.stderr
    expected, result = cnf_jax.train(config, tmp_path / "one", create_bar_dataset()), read_result(tmp_path / "three")
    assert len(result["devices"]) == 3 and result["test"] == pytest.approx(expected["test"], rel=1e-4)
    assert_trees_close(cnf_jax.load(tmp_path / "three").variables, cnf_jax.load(tmp_path / "one").variables, 1e-5)


def test_dataset_smaller_than_batch_trains(tmp_path):
    dataset = dataclasses.replace(create_bar_dataset(train=6), validation=None)
    result = cnf_jax.train(
        create_tiny_config(train={"epochs": 20}), tmp_path, dataclasses.replace(dataset, test=dataset.train)
    )
    assert result["steps"] == 20 and result["test"]["accuracy"] == 1


@pytest.mark.slow
def test_masked_kernel_taps_stay_zero_with_muon(tmp_path):
    cnf_jax.train(
        create_tiny_config(model={"connectivity": "sparse", "scales": None}, train={"steps": 5}),
        tmp_path,
        create_bar_dataset(),
    )
    trained = cnf_jax.load(tmp_path)
    fabric_spec, arrays = trained.model.create_fabric_spec(trained.input_shape), to_named(trained.variables)
    for edge in fabric_spec.topology.edges:
        kernel = arrays[f"params/layer_{edge.target.layer}/edges/{edge.name}/kernel"]
        np.testing.assert_array_equal(kernel != 0, fabric_spec.get_edge_geometry(edge).valid_mask)


def test_joint_model_learns_label_and_mask(tmp_path):
    dataset = create_bar_dataset(("label", "mask"))
    dataset.train["mask"][:, 0, 0] = 255
    result = cnf_jax.train(create_tiny_config(data={"ignore_label": 255}, train={"epochs": 20}), tmp_path, dataset)
    assert result["test"]["accuracy"] > 0.9 and result["test"]["mask"]["mean_iou"] > 0.9
    predicted = cnf_jax.load(tmp_path).predict(np.zeros((3, 9, 7), np.uint8))
    assert (predicted["label"].shape, predicted["mask"].shape) == ((3, 2), (3, 9, 7, 2))


@pytest.mark.slow
def test_segmentation_trains_with_batch_size_one_and_group_norm(tmp_path):
    config = create_tiny_config(model={"scales": None}, train={"batch_size": 1, "epochs": 3, "precision": "auto"})
    with pytest.raises(UserError, match=r"model\.norm=group"):
        cnf_jax.train(config, tmp_path / "run", create_bar_dataset(("mask",)))
    assert not (tmp_path / "run").exists()
    config["model"]["norm"] = "group"
    scores = cnf_jax.train(config, tmp_path / "run", create_bar_dataset(("mask",)))["test"]
    assert scores["accuracy"] > 0.95 and scores["per_class"]["bar"]["count"] == 4 * scores["count"] == 4 * 37


def test_refit_retrains_on_merged_splits_for_best_epoch_count(tmp_path):
    result = cnf_jax.train(create_tiny_config(train={"protocol": "refit"}), tmp_path, create_bar_dataset())
    accuracies = [row["validation"]["accuracy"] for row in read_rows(tmp_path / "selection") if "validation" in row]
    assert len(accuracies) == 10 and result["chosen_epochs"] == 1 + np.argmax(accuracies) < 10
    assert result["steps"] == result["chosen_epochs"] * 5  # 48 + 21 examples make 5 batches


def test_diverged_run_stores_no_model(tmp_path):
    with pytest.raises(UserError, match=r"no longer finite at step \d"):
        cnf_jax.train(
            create_tiny_config(optimizer={"name": "sgd", "learning_rate": 1e30}), tmp_path, create_bar_dataset()
        )
    assert not (tmp_path / "model.safetensors").exists()
    # No checkpoint was saved, so another run may use the workdir.
    assert cnf_jax.train(create_tiny_config(), tmp_path, create_bar_dataset())["steps"] == 30


def test_format_1_checkpoint_resumes(tmp_path):
    workdir = shutil.copytree(ROOT / "tests/fixtures/format_1/stopped", tmp_path / "run")
    result = cnf_jax.train(read_json(workdir / "config.json"), workdir, create_bar_dataset())
    assert (result["resumed_from"], result["steps"]) == (8, 12)
    assert sorted(path.name for path in (workdir / CHECKPOINTS_DIRECTORY).iterdir()) == ["12", "8"]
    assert_trees_close(cnf_jax.load(workdir).variables, cnf_jax.load(ROOT / "tests/fixtures/format_1").variables, 1e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train": {"epoch": 3}}, "Did you mean 'train.epochs'"),
        ({"train": {"epochs": "3"}}, "train.epochs must be of type int"),
        ({"train": {"steps": 0}}, "train.steps must be"),
        ({"train": {"steps": 5, "protocol": "refit"}}, "not train.steps"),
        ({"train": {"accumulate": 3}}, "must divide train.batch_size=16"),
        ({"train": {"accumulate": 16}, "model": {"scales": None}}, "batch of 1"),
        ({"model": {"layer": 3}}, "Did you mean 'model.layers'"),
        ({"model": {"name": "fabrik"}}, "Did you mean 'fabric'"),
        ({"model": {"num_classes": 3}}, "follows from the data"),
        ({"model": {"task": "segmentation"}}, "needs a mask"),
        ({"model": {"channels": 200_000}}, r"parameters .* needs at least [\d,.]+ GiB"),
        ({"model": {"channels": 200_000, "initializer": "identity"}}, "needs at least"),
        ({"loss": {"gamma": 2}}, "under loss.options"),
        ({"optimizer": {"name": "adamw"}}, "Did you mean 'adam'"),
        ({"optimizer": {"learning_rate": -1}}, "0 or more"),
        ({"evaluate": {"metrics": "aux"}}, "Did you mean 'auc'"),
        ({"augment": {"shift": 4}}, "must be smaller than the input size"),
        ({"augment": {"preset": "photo"}}, "Did you mean 'photos'"),
        ({"train": {"patch_size": 2}}, "is for masks"),
        ({"loss": {"dice": 1}}, "does not apply to classification"),
        ({"loss": {"class_weights": (1, 2, 3)}}, "there are 2 classes"),
        ({"loss": {"class_weights": "equal"}}, "must be 'balanced'"),
        ({"evaluate": {"best_by": "per_class"}}, "one number"),
        ({"init_from": "absent"}, "no model at absent"),
    ],
)
def test_invalid_config_is_rejected_before_workdir_is_created(changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        cnf_jax.train(create_tiny_config(**changes), tmp_path / "run", create_bar_dataset())
    assert not (tmp_path / "run").exists()
