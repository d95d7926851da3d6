import flax.linen as nn
import numpy as np
import pytest

import cnf_jax
from cnf_jax.data.columns import IGNORE
from cnf_jax.data.preprocessing import Preprocessing
from cnf_jax.inference.trained_model import TrainedModel
from tests.helpers import create_bar_dataset, create_test_spec


@pytest.mark.parametrize("batch_size", [None, 1, 8, 37, 64])
def test_every_example_is_scored_once_at_any_batch_size(finished_run, batch_size):
    trained, examples = cnf_jax.load(finished_run), dict(create_bar_dataset().test)
    examples["label"] = np.random.RandomState(0).randint(
        2, size=37
    )  # some predictions are wrong, also in the last batch
    logits = np.asarray(trained.model.apply(trained.variables, trained.preprocessing(examples["input"])))
    losses = np.log(np.exp(logits).sum(-1)) - logits[np.arange(37), examples["label"]]
    scores = cnf_jax.evaluate(trained, examples, batch_size=batch_size, precision="float32")
    accuracy = (logits.argmax(-1) == examples["label"]).mean()
    assert scores == {"count": 37, "accuracy": accuracy, "loss": pytest.approx(losses.mean(), rel=1e-5)}


def test_mask_scores_match_hand_computed_values():
    class Identity(nn.Module):
        def __call__(self, x, train):
            return x

    cnf_jax.register_model("identity", Identity)
    preprocessing = Preprocessing((6, 2), "float32", mean=(0.0, 0.0), deviation=(1.0, 1.0))
    trained = TrainedModel.from_variables(create_test_spec("identity", {}, preprocessing, {"mask": ("no", "yes")}), {})
    positive = np.array([[0.9, 0.4, 0.4, 0.2, 0.3, 0.9]] * 2, np.float32)
    examples = {
        "input": np.log(np.stack([1 - positive, positive], -1)),
        "mask": np.array([[1, 1, 0, 1, 1, 9], [IGNORE] * 6]),
        "superpixels": np.array([[0, 0, 0, 2, 2, 5]] * 2),
    }
    scores = cnf_jax.evaluate(trained, examples, ignore_label=9)
    assert (scores["count"], scores["accuracy"], scores["mean_iou"]) == (2, 2 / 5, 1 / 4)
    assert scores["per_class"]["yes"] == {"count": 4, "recall": 1 / 4, "precision": 1, "iou": 1 / 4, "dice": 2 / 5}
    # Superpixel 0 is correct by mean probability, although most of its pixels predict "no". Superpixel 5 is ignored.
    assert scores["superpixel_accuracy"] == 1 / 2
