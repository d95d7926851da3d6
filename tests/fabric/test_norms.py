import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cnf_jax.errors import UserError
from cnf_jax.fabric import norms
from tests.helpers import assert_trees_close

RANDOM = np.random.RandomState(0)
X = RANDOM.normal(3, 2, (6, 5, 4, 16)).astype(np.float32)
PARAMS = {name: RANDOM.normal(size=16).astype(np.float32) for name in ("scale", "offset")}


def apply_in_training(x, batch_stats=None, params=PARAMS):
    return norms.apply_batch_norm(params, batch_stats or norms.init_batch_stats(16), jnp.asarray(x), train=True)


@jax.numpy_rank_promotion("allow")
def test_batch_norm_and_two_derivatives_match_formula():
    def apply_formula(x, params):
        return (x - x.mean((0, 1, 2))) / jnp.sqrt(x.var((0, 1, 2)) + 1e-5) * params["scale"] + params["offset"]

    def compute_derivatives(norm):
        first_derivative = jax.grad(lambda *arguments: jnp.sin(norm(*arguments)).sum(), argnums=(0, 1))
        second_derivative = jax.grad(lambda x: jnp.sin(first_derivative(x, PARAMS)[0]).sum())
        return jax.jit(lambda: (norm(X, PARAMS), first_derivative(X, PARAMS), second_derivative(X)))()

    actual = compute_derivatives(lambda x, params: apply_in_training(x, params=params)[0])
    assert_trees_close(actual, compute_derivatives(jax.jit(apply_formula)))


def test_running_statistics_equal_first_batch_then_track_later_batches():
    _, batch_stats = apply_in_training(X)
    np.testing.assert_allclose(batch_stats["mean"], X.mean((0, 1, 2)), rtol=1e-5)
    np.testing.assert_allclose(batch_stats["variance"], X.var((0, 1, 2), ddof=1), rtol=1e-5)
    for batch in [X] * 20 + [X + 1] * 50:
        _, batch_stats = apply_in_training(batch, batch_stats)
    np.testing.assert_allclose(batch_stats["mean"], X.mean((0, 1, 2)) + 1, atol=0.01)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("std", [0, 0.01, 8])
def test_variance_is_accurate_with_large_mean(dtype, std):
    x = jnp.asarray(1000.1 + std * X, dtype)
    y, batch_stats = apply_in_training(x)
    assert np.isfinite(y).all() and batch_stats["variance"].dtype == jnp.float32
    expected = np.asarray(x, np.float64).var((0, 1, 2), ddof=1)
    np.testing.assert_allclose(batch_stats["variance"], expected, rtol=1e-2, atol=norms.EPSILON)


def test_single_value_per_channel_raises_error_suggesting_group_norm():
    with pytest.raises(UserError, match="group norm"):
        apply_in_training(X[:1, :1, :1])


def test_group_norm_matches_numpy():
    groups = X.reshape(6, 20, 2, 8)
    expected = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)
    expected = expected.reshape(X.shape) * PARAMS["scale"] + PARAMS["offset"]
    np.testing.assert_allclose(norms.apply_group_norm(PARAMS, jnp.asarray(X)), expected, atol=1e-5)
