"""A started run of `custom` keeps its inferred values when the rules change."""

import shutil

import pytest

import cnf_jax
from cnf_jax import UserError
from cnf_jax.configs.overrides import apply_overrides
from cnf_jax.tasks.base import InferredOverride
from cnf_jax.training import auto_config
from cnf_jax.training.workdir import INFERRED_FILE, read_json
from tests.helpers import create_bar_dataset

FLAGS = {
    "model.layers": "2",
    "model.channels": "2",
    "train.steps": "2",
    "train.batch_size": "4",
    "log.preview": "false",
}


def train_custom(workdir, flags=FLAGS, example_count=48):
    config = apply_overrides(cnf_jax.get_config("custom"), flags)
    return cnf_jax.train(config, workdir, create_bar_dataset(train=example_count))


@pytest.fixture(scope="module")
def original_workdir(tmp_path_factory):
    train_custom(workdir := tmp_path_factory.mktemp("custom"))
    return workdir


@pytest.fixture
def workdir(original_workdir, tmp_path, monkeypatch):
    """A finished run, from before a change of the rules."""
    values = {"augment.preset": "sound", "model.dropout": 0.5, "optimizer.weight_decay": 0.5}
    monkeypatch.setattr(auto_config, "_infer_inputs", lambda *_: InferredOverride(values, "a new rule"))
    return shutil.copytree(original_workdir, tmp_path / "run")


@pytest.mark.parametrize("has_record", [True, False])
def test_run_resumes_with_its_own_inferred_values(workdir, has_record, capsys):
    expected_config, expected_result = (read_json(workdir / name) for name in ("config.json", "result.json"))
    (workdir / "result.json").unlink()
    if not has_record:
        (workdir / INFERRED_FILE).unlink()
    result = train_custom(workdir)
    assert (result["resumed_from"], result["test"]) == (2, expected_result["test"])
    assert read_json(workdir / "config.json") == expected_config
    assert "augment.preset=photos" in (output := capsys.readouterr().out) and "a new rule" not in output


def test_changed_flags_and_data_are_still_reported(workdir):
    with pytest.raises(UserError, match=r"run: train\.batch_size was 4 and is now 32\."):
        train_custom(workdir, {key: text for key, text in FLAGS.items() if key != "train.batch_size"})
    with pytest.raises(UserError, match=r"run: augment\.preset was 'photos' and is now 'none'\."):
        train_custom(workdir, FLAGS | {"augment.preset": "none"})
    with pytest.raises(UserError, match="the data differs"):
        train_custom(workdir, example_count=40)
