import functools
import itertools

import jax
import numpy as np
import pytest

from cnf_jax.fabric.lowerings import convert_to_backend_layout, convert_to_batch_first
from cnf_jax.models import layers
from cnf_jax.models.layers import ConvNorm, LayerOptions
from tests.helpers import assert_trees_close


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("size", [(1,), (5, 4), (2, 3, 4)])
def test_max_pool_and_gradient_match_a_loop_with_ties(size, overlap):
    x = np.random.RandomState(0).randint(-3, 0, (2, *size, 2)).astype(np.float32)
    expected, gradient = np.zeros((2, *((n + 1) // 2 for n in size), 2)), np.zeros(x.shape)
    for example, *cell, channel in np.ndindex(expected.shape):
        windows = [range(max(2 * i - overlap, 0), min(2 * i + 2, n)) for i, n in zip(cell, size, strict=True)]
        first_maximum = max(
            ((example, *position, channel) for position in itertools.product(*windows)), key=x.__getitem__
        )
        expected[example, *cell, channel] = x[first_maximum]
        gradient[first_maximum] += 1

    def apply_pool(lowering, x):
        return convert_to_batch_first(
            layers.apply_max_pool(
                convert_to_backend_layout(x, lowering), LayerOptions(True, lowering=lowering), overlap
            ),
            lowering,
        )

    @functools.partial(jax.jit, static_argnums=0)
    def compute_output_and_gradient(lowering, x):
        return apply_pool(lowering, x), jax.grad(lambda x: apply_pool(lowering, x).sum())(x)

    assert_trees_close(
        [compute_output_and_gradient("cpu", x), compute_output_and_gradient("reference", x)],
        [(expected, gradient)] * 2,
        tolerance=0,
    )


@pytest.mark.parametrize("size", [(1,), (14,), (9, 16), (3, 6, 5)])
def test_7_tap_convolution_and_gradients_match_the_reference(size):
    rng = np.random.RandomState(0)
    x, kernel = (rng.normal(size=shape).astype(np.float32) for shape in [(2, *size, 2), (*[7] * len(size), 2, 3)])

    def compute_gradients(lowering):
        def compute_loss(kernel, x):
            params = {"kernel": kernel, "norm": {"offset": np.ones(3, np.float32)}}
            stem = ConvNorm(3, LayerOptions(True, "none", lowering), kernel_size=7, stride=2)
            y = convert_to_batch_first(stem.apply({"params": params}, convert_to_backend_layout(x, lowering)), lowering)
            return (y**2).sum(), y

        return jax.jit(jax.grad(compute_loss, (0, 1), has_aux=True))(kernel, x)

    assert_trees_close(compute_gradients("cpu"), compute_gradients("reference"))


@pytest.mark.parametrize("lowering", ["cpu", "reference"])
def test_spatial_dropout_drops_whole_channels(lowering):
    x = convert_to_backend_layout(np.ones((50, 3, 3, 40), np.float32), lowering)
    options = LayerOptions(True, lowering=lowering)
    y = np.asarray(convert_to_batch_first(layers.apply_spatial_dropout(x, options, 0.2, jax.random.key(0)), lowering))
    assert (y == y[:, :1, :1]).all() and set(y.ravel()) == {0, 1.25}
    assert y.mean() == pytest.approx(1, abs=0.05) and (y != y[:1]).any()
