import dataclasses
import json

import jax
import numpy as np
import pytest

import cnf_jax
from cnf_jax.data.preprocessing import Preprocessing
from cnf_jax.inference.trained_model import TrainedModel
from tests.helpers import assert_trees_close, create_bar_dataset, create_random_variables, create_test_spec

TEST_SPLIT = create_bar_dataset().test


def test_predict_reproduces_the_test_scores_of_the_run(finished_run):
    probabilities = cnf_jax.load(finished_run).predict(TEST_SPLIT["input"][..., 0], precision="float32")
    np.testing.assert_allclose(probabilities.sum(-1), 1, atol=1e-6)
    scores = json.loads((finished_run / "result.json").read_text())["test"]
    assert (probabilities.argmax(-1) == TEST_SPLIT["label"]).mean() == scores["accuracy"]
    np.testing.assert_allclose(
        -np.log(probabilities[np.arange(37), TEST_SPLIT["label"]]).mean(), scores["loss"], rtol=1e-5
    )


def test_single_example_empty_batch_other_size_and_replaced_preprocessing(finished_run):
    trained = cnf_jax.load(finished_run)
    np.testing.assert_allclose(
        trained.predict(TEST_SPLIT["input"][3]), trained.predict(TEST_SPLIT["input"])[3], atol=0.02
    )
    shifted = dataclasses.replace(trained, preprocessing=dataclasses.replace(trained.preprocessing, mean=(250.0,)))
    assert np.abs(shifted.predict(TEST_SPLIT["input"]) - trained.predict(TEST_SPLIT["input"])).max() > 0.01
    assert trained.predict(TEST_SPLIT["input"][:0]).shape == (0, 2)
    assert [y.shape for y in trained.features(np.zeros((3, 7, 5), np.uint8))] == [(3, 7, 5, 4), (3, 4, 3, 4)]


@pytest.mark.parametrize(
    "options",
    [{"node": "maxout", "residual": True, "connectivity": "sparse"}, {"share_scales": True}, {"scales": 1}],
    ids=str,
)
def test_batch_norm_folding_preserves_outputs_and_follows_modified_variables(options):
    preprocessing = Preprocessing((4, 4, 1), "uint8", mean=(100.0,), deviation=(50.0,))
    options = {"layers": 4, "channels": 4, "num_classes": 2} | options
    model_spec = create_test_spec("fabric", options, preprocessing, {"label": ("a", "b")})
    variables = jax.device_put(create_random_variables(model_spec.model, model_spec.input_shape))
    trained = TrainedModel.from_variables(model_spec, variables)
    for _ in range(2):
        expected = trained.model.apply(trained.variables, preprocessing(TEST_SPLIT["input"]), method="features")
        assert_trees_close(trained.features(TEST_SPLIT["input"], precision="float32"), expected, 1e-5)
        trained.variables["batch_stats"]["layers_0_to_0"]["scale_0"]["mean"] -= 1
