"""Pooled edges, and the interpolation of a strided fabric's mask."""

import jax
import numpy as np
import pytest

import cnf_jax
from cnf_jax.fabric.bands import Band
from cnf_jax.fabric.geometry import EdgeGeometry
from cnf_jax.fabric.parameters import init_params
from cnf_jax.fabric.strengths import compute_strengths
from cnf_jax.fabric.upsampling import upsample_linear
from tests.fabric.test_lowerings import compute_with_gradients, create_operands
from tests.helpers import assert_trees_close, create_random_variables


def apply_pooled_edge_with_loops(x, kernel, geometry):
    matrix = np.asarray(geometry.band.expand(kernel)).reshape(geometry.band.inputs, -1)
    y = np.zeros((len(x), *geometry.target_size, matrix.shape[1]))
    for fine in np.ndindex(geometry.fine_size):
        coarse = tuple(index // 2 for index in fine)
        if geometry.kind == "down":
            y[:, *coarse] += x[:, *fine] @ matrix / 2 ** len(fine)
        else:
            y[:, *fine] = x[:, *coarse] @ matrix
    return y


@pytest.mark.parametrize(
    ("size", "band"), [((7,), Band(3, 4)), ((1, 6), Band(6, 12, 3)), ((2, 3, 4), Band(3, 2, None, 2))], ids=str
)
@pytest.mark.parametrize("kind", ["down", "up"])
def test_pooled_edge_matches_loops_in_every_lowering(kind, size, band):
    geometry = EdgeGeometry(kind, size, band, is_pooled=True)
    x, kernel, cotangent = create_operands(geometry)
    names = ("reference", "cpu", "accelerator")
    compute = jax.jit(lambda *arrays: [compute_with_gradients(geometry, name, *arrays) for name in names])
    expected, *results = compute(x, kernel, cotangent)
    np.testing.assert_allclose(expected[0], apply_pooled_edge_with_loops(x, kernel, geometry), atol=1e-5)
    for actual in results:
        assert_trees_close(actual, expected, 1e-5)


def test_summary_counts_one_tap_per_pooled_edge():
    model = cnf_jax.create_model("fabric", layers=2, channels=(2, 4), num_classes=3, resampling="pooling")
    summary = cnf_jax.summarize(model, (4, 4, 1))
    fine_weights, coarse_weights = 9 * (1 * 2 + 2 * 2), 9 * 4 * 4 + (2 * 9 + 2) * 2 * 4  # 2 inner and 2 pooled edges
    assert summary.parameters == fine_weights + coarse_weights + 2 * 2 * (2 + 4) + 4 * 3 + 3
    assert summary.multiply_adds == 16 * fine_weights + 4 * coarse_weights + 4 * 3


def test_pooled_and_other_edges_start_with_similar_strengths():
    model = cnf_jax.create_model("fabric", layers=2, channels=(24, 24), resampling="pooling")
    spec = model.create_fabric_spec((8, 8, 1))
    strengths = compute_strengths(spec, jax.jit(init_params, static_argnums=0)(spec, jax.random.key(0))).values()
    assert max(strengths) < 1.5 * min(strengths)


@pytest.mark.parametrize(("size", "factor"), [((5,), 3), ((1, 3), 4), ((2, 3, 2), 2)], ids=str)
def test_linear_upsampling_matches_resize(size, factor):
    x = np.random.RandomState(0).normal(size=(2, *size, 3)).astype(np.float32)
    expected = jax.image.resize(x, (2, *(factor * length for length in size), 3), "linear")
    np.testing.assert_allclose(upsample_linear(x, factor), expected, atol=1e-5)


def test_mask_of_a_strided_fabric_interpolates_its_finest_scale():
    model = cnf_jax.create_model("fabric", layers=2, channels=(3, 4), task="segmentation", num_classes=2, stride=4)
    variables, x = create_random_variables(model, (10, 7, 1)), np.random.RandomState(0).normal(size=(1, 10, 7, 1))
    head, finest_map = variables["params"]["mask_head"], model.apply(variables, x, method="features")[0]
    expected = jax.image.resize(np.asarray(finest_map) @ head["kernel"] + head["bias"], (1, 12, 8, 2), "linear")
    np.testing.assert_allclose(model.apply(variables, x), expected[:, :10, :7], atol=1e-5)
