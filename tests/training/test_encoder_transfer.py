import dataclasses

import jax
import numpy as np
import onnxruntime
import pytest

import cnf_jax
from cnf_jax import UserError
from cnf_jax.configs.overrides import apply_overrides
from cnf_jax.data.dataset import Dataset
from cnf_jax.data.preprocessing import Preprocessing
from cnf_jax.fabric.naming import to_named
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.models.registry import get_serializable_defaults
from cnf_jax.pruning.budgets import PruningBudget
from cnf_jax.training.encoder_transfer import RECOMMENDED_SOURCE, get_encoder_name, recommend_encoder
from cnf_jax.training.optimizers import create_model_optimizer
from tests.data.custom.helpers import save_image
from tests.data.files import create_random_bytes, write_wav
from tests.helpers import create_bar_dataset, create_random_variables, create_test_spec, prepare_test_experiment

ENCODER = "mobilenetv3_small_050"


@pytest.fixture(scope="module")
def source():
    """An encoder as `load("timm/...")` returns it, with random weights and only two levels."""
    options = get_serializable_defaults("encoder") | {"encoder": ENCODER, "levels": 2, "num_classes": 3}
    preprocessing = Preprocessing((40, 40, 3), "uint8", mean=(120.0,) * 3, deviation=(60.0,) * 3)
    model_spec = create_test_spec("encoder", options, preprocessing, {"label": "abc"}, card={"encoder": ENCODER})
    return TrainedModel.from_variables(model_spec, create_random_variables(model_spec.model, (40, 40, 3)))


def create_config(**overrides):
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    return apply_overrides(cnf_jax.get_config("custom"), {"init_from": "timm/encoder"} | overrides)


def write_classes(directory, write_example):
    for index in range(12):
        (directory / "ab"[index % 2]).mkdir(exist_ok=True)
        write_example(directory / "ab"[index % 2] / str(index), index)
    return str(directory)


def write_photograph(path, seed):
    save_image(path.with_suffix(".png"), create_random_bytes(50, 60, 3, seed=seed))


def test_few_photographs_inherit_the_preprocessing_and_freeze_the_early_layers(source, tmp_path):
    config = create_config(data__dir=write_classes(tmp_path, write_photograph))
    experiment = prepare_test_experiment(config, source=source)
    assert experiment.model_spec.preprocessing == source.preprocessing
    assert experiment.config.train.freeze == ("stem", "stage_[1-4]_*", "*/norm")
    assert experiment.config.optimizer.encoder_rate < experiment.config.optimizer.learning_rate


def test_masks_select_a_fabric_on_the_encoder_with_an_adapted_stem(source):
    experiment = prepare_test_experiment(create_config(model__scales="3"), create_bar_dataset(["mask"], size=9), source)
    model_spec, weights, config = experiment.model_spec, experiment.inherited_weights, experiment.config
    assert (model_spec.model_name, model_spec.input_shape, config.train.freeze) == ("encoder_fabric", (9, 9, 1), ())
    assert weights.keys() == {name for name in model_spec.weight_shapes if name.split("/")[1] == "encoder"}
    expected_stem = source.variables["params"]["stem"]["kernel"].sum(2, keepdims=True)
    np.testing.assert_allclose(weights["params/encoder/stem/kernel"], expected_stem, atol=1e-6)
    assert model_spec.preprocessing.mean != source.preprocessing.mean[:1]

    # The first step of Adam moves each weight by its rate.
    optimizer = create_model_optimizer(model_spec, dataclasses.replace(config.optimizer, weight_decay=0.0), 1)
    params = {name: {"offset": np.float32(1)} for name in ("encoder", "lateral_1")}
    updates, _ = optimizer.update(params, optimizer.init(params), params)
    expected_rates = [config.optimizer.encoder_rate, config.optimizer.learning_rate]
    np.testing.assert_allclose(np.negative(jax.tree.leaves(updates)), expected_rates, rtol=1e-4)

    trained = TrainedModel.from_variables(model_spec, None)
    scores = {edge.label: float(edge.target.layer > 0) for edge in model_spec.fabric_spec.topology.edges}
    kept_edges = PruningBudget("keep", "mean").select_edges(trained, scores).kept
    assert "layer_0/inner_down_to_2" in {edge.label for edge in kept_edges}


@pytest.mark.parametrize(("stem", "expected"), [("imagenet", "resnet18"), ("cifar", None)])
def test_fine_tuned_resnet18_is_an_encoder(stem, expected):
    options = get_serializable_defaults("resnet18") | {"stem": stem, "num_classes": 2}
    model_spec = create_test_spec("resnet18", options, Preprocessing((32, 32, 3), "uint8"), {"label": "ab"})
    assert get_encoder_name(model_spec) == expected


@pytest.mark.parametrize(
    ("write_example", "rank"),
    [
        (lambda path, seed: write_wav(path.with_suffix(".wav"), np.full(800, seed, np.int16)), 1),
        (lambda path, seed: np.save(path, create_random_bytes(20, 20, 20, seed=seed)), 3),
    ],
)
def test_sound_and_volumes_are_rejected(source, tmp_path, write_example, rank):
    with pytest.raises(UserError, match=f"takes 2-D images, and these inputs are {rank}-D"):
        prepare_test_experiment(create_config(data__dir=write_classes(tmp_path, write_example)), source=source)


def test_conflicting_keys_are_rejected(source):
    with pytest.raises(UserError, match="the encoder of init_from is"):
        prepare_test_experiment(create_config(model__encoder="mobilenetv3_small_075"), create_bar_dataset(), source)
    with pytest.raises(UserError, match="has no encoder"):
        prepare_test_experiment({"optimizer": {"encoder_rate": 0.1}}, create_bar_dataset())


def test_encoder_is_recommended_only_for_few_color_photographs():
    def get_advice(inputs):
        examples = {"input": inputs, "label": np.zeros(len(inputs), np.int32)}
        return recommend_encoder(Dataset(examples, examples, class_names=("a",)))

    photographs = create_random_bytes(4, 32, 48, 3)
    assert f"--config.init_from={RECOMMENDED_SOURCE}" in get_advice(photographs)
    assert get_advice(photographs[..., :1].repeat(3, -1)) is None  # gray
    assert get_advice(photographs // 128 * 255) is None  # a drawing with 8 colors
    assert get_advice(np.broadcast_to(photographs[:1], (6000, 32, 48, 3))) is None


def assert_onnx_matches_predict(trained, inputs, directory):
    session = onnxruntime.InferenceSession(cnf_jax.export(trained, directory / "model.onnx"))
    (actual,) = session.run(None, {session.get_inputs()[0].name: inputs})
    np.testing.assert_allclose(actual, trained.predict(inputs, precision="float32"), atol=1e-4)


@pytest.mark.slow
def test_regression_on_five_channels_keeps_frozen_weights_and_exports(source, tmp_path):
    values = np.linspace(0, 1, 32, dtype=np.float32)
    inputs = (values[:, None, None, None] + np.random.RandomState(0).rand(32, 9, 7, 5) / 10).astype(np.float32)
    examples = {"input": inputs, "label": values}
    keys = {"data__task": "regression", "train__freeze": "stem", "augment__preset": "none", "train__steps": "100"}
    result = cnf_jax.train(create_config(**keys), tmp_path, Dataset(examples, examples, examples), source=source)
    assert result["test"]["r2"] > 0.5
    trained = cnf_jax.load(tmp_path)
    before, after = to_named(source.variables), to_named(trained.variables)
    for name in ("params/stem/norm/scale", "batch_stats/stem/norm/mean"):
        np.testing.assert_array_equal(after[name], before[name])
    trained_name = "params/stage_1_block_0/depthwise/kernel"
    assert (after[trained_name] != before[trained_name]).any()
    assert_onnx_matches_predict(trained, inputs[:3], tmp_path)


@pytest.mark.slow
def test_segmentation_trains_prunes_plots_and_exports(source, tmp_path):
    dataset = create_bar_dataset(["mask"], size=9)
    config = create_config(model__scales="3", model__layers="2", train__steps="60", train__precision="float32")
    assert cnf_jax.train(config, tmp_path / "run", dataset, source=source)["test"]["dice"] > 0.9
    overrides = {"train": {"steps": 1}, "evaluate": {"test": False}}
    cnf_jax.prune(tmp_path / "run", tmp_path / "pruned", keep=0.7, config=overrides, dataset=dataset)
    pruned = cnf_jax.load(tmp_path / "pruned")
    assert len(pruned.fabric_spec.topology.edges) <= 7 and "encoder" in pruned.variables["params"]
    assert cnf_jax.draw_fabric(pruned).axes
    assert_onnx_matches_predict(pruned, dataset.test["input"][:3], tmp_path)
