"""The preparation of a run: reading the data and resolving the config."""

from unittest import mock

import numpy as np
import pytest

import cnf_jax
from cnf_jax import UserError
from cnf_jax.configs.overrides import apply_overrides
from cnf_jax.data.custom import loading
from cnf_jax.training import config as config_module
from cnf_jax.training import experiment, run
from tests.data.custom.helpers import COLORS, create_masks, write_pairs
from tests.helpers import create_bar_dataset, create_tiny_config, prepare_test_experiment


def create_custom_config(directory, overrides):
    return apply_overrides(cnf_jax.get_config("custom"), {"data.dir": str(directory), **overrides})


def assert_single_pass(config, workdir):
    """Runs `train` up to the training loop, asserts that no step is repeated, and returns the `Experiment`."""
    with (
        mock.patch.object(config_module, "_parse_section", wraps=config_module._parse_section) as parse_section,
        mock.patch.object(experiment, "create_model_spec", wraps=experiment.create_model_spec) as create_model_spec,
        mock.patch.object(run, "run_protocol", side_effect=NotImplementedError) as run_protocol,
        pytest.raises(NotImplementedError),
    ):
        cnf_jax.train(config, workdir)
    assert [call.args[0] for call in parse_section.call_args_list].count(config_module.ExperimentConfig) == 1
    assert create_model_spec.call_count == 1
    return run_protocol.call_args.args[0]


def test_run_is_prepared_in_one_pass(tmp_path):
    load_bars = mock.Mock(return_value=create_bar_dataset())
    cnf_jax.register_dataset("counted_bars", load_bars)
    assert_single_pass(create_tiny_config(data={"name": "counted_bars"}, infer=True), tmp_path)
    assert load_bars.call_count == 1


@pytest.mark.slow
def test_pruning_reads_data_once_and_records_its_name(tmp_path):
    load_bars = mock.Mock(return_value=create_bar_dataset())
    cnf_jax.register_dataset("counted_bars", load_bars)
    cnf_jax.train(create_tiny_config(data={"name": "counted_bars"}, train={"epochs": 1}), tmp_path / "run")
    load_bars.reset_mock()
    cnf_jax.prune(tmp_path / "run", tmp_path / "pruned", path=1, by="penalty")
    assert load_bars.call_count == 1
    assert cnf_jax.load(tmp_path / "pruned").config["data"]["name"] == "counted_bars"


def test_fine_tuning_classifier_on_masks_is_prepared_in_one_pass(finished_run, tmp_path):
    config = create_custom_config(write_pairs(tmp_path / "data", create_masks(4)), {"init_from": str(finished_run)})
    with mock.patch.object(loading, "load_custom_dataset", wraps=loading.load_custom_dataset) as load_custom_dataset:
        prepared = assert_single_pass(config, tmp_path / "run")
    assert load_custom_dataset.call_count == 1
    assert prepared.model_spec.input_shape == (24, 24, 1)  # the size of the masks, and not the classifier's 4×4


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"loss": {"class_weights": (1, 2)}}, "there are 10 classes"), ({"augment": {"shift": 28}}, "augment.shift")],
)
def test_invalid_config_is_rejected_before_download(changes, message, monkeypatch):
    monkeypatch.setattr(experiment, "needs_download", lambda name, directory: True)
    monkeypatch.setattr(experiment, "read_dataset", lambda *arguments: pytest.fail("The data set was read."))
    with pytest.raises(UserError, match=message):
        prepare_test_experiment(create_tiny_config(data={"name": "mnist"}, **changes))


def test_balanced_class_weights_follow_training_labels():
    dataset = create_bar_dataset()
    dataset.train["label"][:] = [0] * 40 + [1] * 8
    prepared = prepare_test_experiment(create_tiny_config(loss={"class_weights": "balanced"}), dataset)
    assert prepared.config.loss.class_weights == (0.6, 3)


@pytest.mark.parametrize("color", ["#c80000", "200,0,0"])
def test_ignore_label_flag_accepts_color(tmp_path, color):
    write_pairs(tmp_path, COLORS[create_masks(4, classes=3)])
    prepared = prepare_test_experiment(create_custom_config(tmp_path, {"data.ignore_label": color}))
    assert prepared.model_spec.class_names == ("#000000", "#00c800")


@pytest.mark.slow
def test_stored_background_overrides_inferred_background(tmp_path):
    masks = np.full((6, 24, 24), 255, np.uint8)
    masks[:, :5] = 0
    overrides = {"train.steps": "2", "model.layers": "2", "model.channels": "2", "model.scales": "1"}
    config = create_custom_config(write_pairs(tmp_path / "data", masks), overrides)
    assert prepare_test_experiment(config).model_spec.main_task.background == 1
    result = cnf_jax.train(apply_overrides(config, {"data.background": "0"}), tmp_path / "run")
    (tmp_path / "run/inferred.json").unlink()  # the run is now one of a version that inferred the class 0
    assert cnf_jax.train(config, tmp_path / "run") == result
