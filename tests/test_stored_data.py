"""Compatibility with stored data: the config keys, the checkpoint keys, and the files in `tests/fixtures`."""

import json
import shutil

import jax
import numpy as np
import pytest

import cnf_jax
from cnf_jax.cli.main import main
from cnf_jax.sweeps import run as sweeps
from cnf_jax.sweeps.planning import Run
from cnf_jax.sweeps.points import create_point_configs
from cnf_jax.training.checkpoints import CheckpointStore
from cnf_jax.training.config import ExperimentConfig
from cnf_jax.training.step import TrainState
from tests.helpers import ROOT, assert_trees_close

FIXTURES = ROOT / "tests/fixtures"
MASK_STRIDE = 97  # the fixture has every 97th logit of a mask
CONFIG_KEYS = {
    "data": "name dir normalize pad downsample background task size max_size rank channels sample_rate "
    "normalize_digits labels label_column file_column ignore_label mask_threshold mask_orientation trust_masks "
    "skip_bad_files validation_share test_share fold folds groups split_seed memory_mib unlabeled_dir",
    "augment": "shift flip preset cutout flip_until",
    "train": "epochs steps min_steps batch_size accumulate shard_weights patch_size foreground freeze keep protocol "
    "minutes precision checkpoint_seconds teacher distill_weight distill_temperature",
    "optimizer": "name learning_rate muon_rate muon_stem encoder_rate momentum weight_decay schedule warmup "
    "cost_penalty options",
    "loss": "name label_smoothing class_weights dice options",
    "evaluate": "metrics best_by every_epochs test",
    "log": "every_steps tensorboard profile preview",
}


def test_config_keys_are_stable():
    config = ExperimentConfig().to_json()
    assert config.keys() == {"seed", "infer", "init_from", "model", *CONFIG_KEYS}
    for section, keys in CONFIG_KEYS.items():
        assert config[section].keys() == set(keys.split())


def test_checkpoint_keys_are_stable(finished_run):
    state = TrainState(step=0, variables=1, optimizer_state=2, best_variables=3)
    assert state.to_checkpoint_tree() == {"step": 0, "variables": 1, "optimizer": 2, "best": 3}
    _, arrays, progress = CheckpointStore(finished_run / "saved_steps").read(30)
    assert progress.keys() == {"rows", "losses", "accuracies", "seconds"}
    assert {key.partition(".")[0] for key in arrays} == {"step", "variables", "optimizer"}
    assert {key.split(".")[2] for key in arrays if key.startswith("optimizer.inner_states.")} == {"adam", "muon"}


@pytest.mark.parametrize("name", cnf_jax.list_pretrained())
def test_pretrained_model_has_expected_logits(name):
    trained, expected = cnf_jax.load(name), json.loads((FIXTURES / "shipped_logits.json").read_text())[name]
    *size, channels = trained.preprocessing.raw_shape
    raw = np.random.RandomState(0).randint(256, size=(1, *np.minimum(size, 32), channels)).astype(np.uint8)
    model = trained.model.clone(lowering="reference")  # it compiles fastest
    logits = np.asarray(jax.jit(model.apply)(trained.variables, trained.preprocessing(raw)))
    np.testing.assert_allclose(logits.ravel()[:: MASK_STRIDE if logits.ndim > 2 else 1], expected, atol=1e-3)


@pytest.mark.slow
def test_interrupted_pruning_run_resumes_to_expected_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "pruning_run", tmp_path / "fixture"))
    result = cnf_jax.prune("full.safetensors", "stopped", keep=0.7)
    assert (result["resumed_from"], result["steps"]) == (4, 8)
    assert_trees_close(cnf_jax.load("stopped").variables, cnf_jax.load("model.safetensors").variables, 1e-3)


def test_sweep_record_without_newer_keys_matches_the_custom_config(tmp_path):
    config = cnf_jax.get_config("custom").to_dict()
    augment = {"shift": 0, "flip": False, "preset": None, "cutout": 0}
    optimizer = {key: value for key, value in config["optimizer"].items() if key != "muon_stem"}
    stored_run = Run.from_json(tmp_path, {"config": config | {"augment": augment, "optimizer": optimizer}, "swept": []})
    assert stored_run.flat_config == Run(tmp_path, config, []).flat_config
    swept_run = Run.from_json(tmp_path, {"config": config | {"augment": augment}, "swept": ["augment.flip"]})
    assert swept_run.flat_config["augment.flip"] is False


def test_sweep_of_custom_keeps_the_holdout_protocol_of_records_without_minutes(tmp_path):
    (config,) = create_point_configs(cnf_jax.get_config("custom"), {}, [{"seed": 0}])
    assert config["train"]["protocol"] == "holdout" and config["train"]["keep"] is None
    train = {key: value for key, value in config["train"].items() if key != "minutes"}
    for protocol in ("holdout", None):
        stored_run = Run.from_json(
            tmp_path, {"config": config | {"train": train | {"protocol": protocol}}, "swept": []}
        )
        assert stored_run.flat_config == Run(tmp_path, config, []).flat_config


def test_finished_sweep_opens_without_training(tmp_path, monkeypatch):
    def assert_no_jobs(jobs, *arguments):
        assert not jobs
        return iter(())

    monkeypatch.setattr(sweeps, "run_local_jobs", assert_no_jobs)
    workdir = shutil.copytree(FIXTURES / "sweep", tmp_path / "sweep")
    (workdir / "sweep.csv").unlink()
    keys = {"model.layers": 2, "model.scales": 2, "train.steps": 2, "log.tensorboard": False, "optimizer.name": "sgd"}
    flags = [f"--config.{key}={value}" for key, value in keys.items()]
    assert main(["sweep", "--config=quickstart", f"--workdir={workdir}", "--sweep", "model.channels=2,4", *flags]) == 0
    assert (workdir / "sweep.csv").read_text() == (FIXTURES / "sweep/sweep.csv").read_text()
