import jax
import numpy as np
import optax
import pytest

from cnf_jax import create_model
from cnf_jax.fabric.naming import to_named
from cnf_jax.training.config import SCHEDULES, OptimizerConfig
from cnf_jax.training.optimizers import create_optimizer, create_schedule
from tests.helpers import create_random_variables

MODEL = create_model("fabric", layers=4, channels=(4, 6))
PARAMS, GRADIENTS = (create_random_variables(MODEL, (4, 4, 1), seed)["params"] for seed in range(2))


def compute_first_update(gradients, **options):
    optimizer = create_optimizer(OptimizerConfig(warmup=0.0, **options), step_count=10)
    return to_named(jax.jit(optimizer.update)(gradients, optimizer.init(PARAMS), PARAMS)[0])


@pytest.mark.parametrize("name", ["sgd", "nesterov", "adam", "muon"])
def test_weight_decay_applies_only_to_kernels(name):
    for key, update in compute_first_update(jax.tree.map(np.zeros_like, PARAMS), name=name).items():
        assert update.any() == key.endswith("kernel"), key


def test_nesterov_scales_first_update_by_one_plus_momentum():
    sgd_update, nesterov_update = (
        compute_first_update(GRADIENTS, name=name)["stem/kernel"] for name in ("sgd", "nesterov")
    )
    np.testing.assert_allclose(nesterov_update, (1 + 0.9) * sgd_update, rtol=1e-5)


def test_muon_matches_optax_on_each_layer_kernel():
    updates, gradients = compute_first_update(GRADIENTS, weight_decay=0.0), to_named(GRADIENTS)
    reference_optimizer = optax.contrib.scale_by_muon()
    for key in ["layer_1/edges/down_to_1/kernel", "layer_2/edges/down_to_1/kernel", "layer_3/edges/up_to_0/kernel"]:
        matrix = gradients[key].reshape(-1, gradients[key].shape[-1])
        expected, _ = reference_optimizer.update(matrix, reference_optimizer.init(matrix))
        np.testing.assert_allclose(updates[key].reshape(matrix.shape), -0.04 * expected, atol=1e-5)
    for key in ["stem/kernel", "label_head/kernel", "layer_1/norms/scale_0/scale"]:
        np.testing.assert_allclose(updates[key], -0.01 * np.sign(gradients[key]), rtol=1e-3)


def test_muon_stem_orthogonalizes_the_update_of_the_stem():
    matrix, reference_optimizer = GRADIENTS["stem"]["kernel"].reshape(9, 4), optax.contrib.scale_by_muon()
    expected, _ = reference_optimizer.update(matrix, reference_optimizer.init(matrix))
    update = compute_first_update(GRADIENTS, weight_decay=0.0, muon_stem=True)["stem/kernel"]
    np.testing.assert_allclose(update.reshape(matrix.shape), -0.04 * expected, atol=1e-5)


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("step_count", [1, 2, 7, 200])
def test_learning_rate_is_positive_at_every_step(name, step_count):
    rates = np.broadcast_to(
        create_schedule(OptimizerConfig(schedule=name), step_count)(np.arange(step_count)), step_count
    )
    assert rates.min() > 0 and rates.max() == pytest.approx(0.01) and rates.argmax() == step_count // 20


def test_steps_schedule_drops_tenfold_each_quarter():
    rates = create_schedule(OptimizerConfig(schedule="steps", warmup=0.0), 20_000)(
        np.array([4999, 5000, 10_000, 19_999])
    )
    np.testing.assert_allclose(rates, [1e-2, 1e-3, 1e-4, 1e-5], rtol=1e-5)
