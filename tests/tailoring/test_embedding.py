"""Compares each embedding with the ReLU of a NumPy implementation of its operation."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest

from cnf_jax.errors import UserError
from cnf_jax.models.fabric import Fabric
from cnf_jax.tailoring import embedding
from cnf_jax.tailoring.embedding import Conv

SIZES = [(7,), (5, 6), (3, 4, 2)]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def create_batch(rng, size, channels):
    return rng.uniform(size=(3, *size, channels))


def create_weights(rng, *shape):
    """Returns a He-scaled kernel and a bias, so that a deep network's activations neither vanish nor explode."""
    return rng.normal(size=shape) * np.sqrt(2 / np.prod(shape[:-1])), rng.normal(0.2, 0.2, shape[-1])


def assert_matches(actual, expected, tolerance=1e-5):
    assert actual.shape == expected.shape and (expected > 0).any()
    np.testing.assert_allclose(actual, np.maximum(expected, 0), atol=tolerance)


def select_even_pixels(x):
    return x[:, *[slice(None, None, 2)] * (x.ndim - 2)]


def compute_correlation(x, kernel, bias):
    sides = kernel.shape[:-2]
    padded = np.pad(x, [(0, 0), *((side // 2, side // 2) for side in sides), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, sides, axis=tuple(range(1, x.ndim - 1)))
    return np.tensordot(windows, np.moveaxis(kernel, -2, 0), axes=len(sides) + 1) + bias


def apply_conv_relu(x, kernel, bias):
    return np.maximum(compute_correlation(x, kernel, bias), 0)


def apply_pool(x, reduce):
    x = np.pad(x, [(0, 0), *((0, length % 2) for length in x.shape[1:-1]), (0, 0)])
    for axis in range(1, x.ndim - 1):
        x = reduce(x.reshape(*x.shape[:axis], -1, 2, *x.shape[axis + 1 :]), axis=axis + 1)
    return x


def upsample_nearest(x):
    for axis in range(1, x.ndim - 1):
        x = x.repeat(2, axis)
    return x


def upsample_bilinear(x):
    def interpolate_line(line):
        return np.interp(np.arange(2 * len(line)) / 2, np.arange(len(line) + 1), [*line, 0])

    for axis in range(1, x.ndim - 1):
        x = np.apply_along_axis(interpolate_line, axis, x)
    return x


def insert_zeros(x, size):
    dilated = np.zeros((len(x), *size, x.shape[-1]))
    select_even_pixels(dilated)[...] = x
    return dilated


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize(
    ("create_embedding", "reference"),
    [
        (embedding.average_pool, lambda x: apply_pool(x, np.mean)),
        (embedding.max_pool, lambda x: apply_pool(x, np.max)),
        (embedding.bilinear_upsample, upsample_bilinear),
        (embedding.nearest_upsample, upsample_nearest),
    ],
    ids=list(embedding.RESAMPLERS),
)
def test_resamplers_match_numpy(rng, create_embedding, reference, size):
    x = create_batch(rng, size, 2)
    assert_matches(create_embedding(channels=2, rank=len(size))(x), reference(x))


@pytest.mark.parametrize(
    ("size", "sides"),
    [((6, 7), (5, 5)), ((8, 5), (7, 7)), ((2, 6), (1, 5)), ((4,), (11,)), ((3, 4, 5), (5, 3, 5)), ((1, 1), (5, 5))],
    ids=str,
)
def test_convolution_of_any_odd_size_matches_numpy(rng, size, sides):
    x, weights = create_batch(rng, size, 2), create_weights(rng, *sides, 2, 3)
    assert_matches(embedding.convolution(*weights)(x), compute_correlation(x, *weights))


@pytest.mark.parametrize(("size", "pieces"), [((5, 4), 2), ((5, 4), 3), ((6,), 1), ((6,), 5), ((2, 3, 2), 4)], ids=str)
def test_maxout_matches_numpy(rng, size, pieces):
    x, weights = create_batch(rng, size, 2), create_weights(rng, *[3] * len(size), 2, 3 * pieces)
    fabric = embedding.maxout(*weights, pieces=pieces)
    assert fabric.model.node == "relu"
    assert_matches(fabric(x), compute_correlation(x, *weights).reshape(3, *size, 3, pieces).max(-1))


@pytest.mark.parametrize(
    ("size", "shape"),
    [
        ((4, 5), (3, 3, 5, 3)),
        ((4, 5), (1, 3, 2, 6)),
        ((6,), (3, 1, 4)),
        ((6,), (3, 4, 1)),
        ((6,), (3, 1, 1)),
        ((2, 3, 2), (3, 3, 3, 2, 2)),
    ],
    ids=str,
)
def test_dense_on_sparse_matches_numpy(rng, size, shape):
    x, weights = 4 * create_batch(rng, size, shape[-2]), create_weights(rng, *shape)
    x[0] = 4 * (x[0] > 2)  # inputs at both bounds expose a bias shift that is too small
    fabric = embedding.dense_on_sparse(*weights, bound=4)
    assert (fabric.model.connectivity, fabric.model.band) == ("sparse", 3)
    assert np.count_nonzero(fabric.variables["params"]["stem"]["kernel"]) == shape[-2]  # the dense stem only copies
    assert_matches(fabric(x), compute_correlation(x, *weights), tolerance=1e-4)


def test_chain_matches_numpy(rng):
    x = create_batch(rng, (9, 7), 2)
    a, b, c, d = (
        create_weights(rng, 5, 5, 2, 3),
        create_weights(rng, 3, 3, 3, 4),
        create_weights(rng, 5, 3, 4, 2),
        create_weights(rng, 1, 1, 2, 3),
    )
    fabric = embedding.chain([Conv(*a, "down"), "max_pool", Conv(*b), Conv(*c, "up"), Conv(*d)])
    coarse = apply_conv_relu(apply_pool(select_even_pixels(apply_conv_relu(x, *a)), np.max), *b)
    assert_matches(fabric(x), compute_correlation(apply_conv_relu(insert_zeros(coarse, (5, 4)), *c), *d))


def test_unet_matches_numpy(rng):
    x = create_batch(rng, (7, 6), 1)
    a, b, c, d, e, f = (
        create_weights(rng, 3, 3, *widths) for widths in [(1, 2), (2, 3), (3, 4), (4, 2), (5, 3), (5, 2)]
    )
    down = [Conv(*a), "max_pool", Conv(*b), Conv(*c, "down")]
    fabric = embedding.unet([*down, Conv(*d, "up"), Conv(*e), "nearest_upsample", Conv(*f)])

    fine = apply_conv_relu(x, *a)
    middle = apply_conv_relu(apply_pool(fine, np.max), *b)
    coarse = select_even_pixels(apply_conv_relu(middle, *c))
    middle = apply_conv_relu(np.concatenate([middle, apply_conv_relu(insert_zeros(coarse, (4, 3)), *d)], -1), *e)
    assert_matches(fabric(x), compute_correlation(np.concatenate([fine, upsample_nearest(middle)[:, :7]], -1), *f))


def test_batch_norm_is_the_exact_identity_under_jit(rng):
    x = create_batch(rng, (5,), 1).astype(np.float32)
    copies = embedding.chain([Conv(np.ones((1, 1, 1)))] * 50)
    np.testing.assert_array_equal(jax.jit(copies)(x), x)


def test_model_is_an_ordinary_fabric(rng):
    x, fabric = create_batch(rng, (7,), 2), embedding.max_pool(channels=2, rank=1)
    assert fabric.model == Fabric(layers=3, channels=(6, 2), num_classes=1)
    np.testing.assert_array_equal(fabric.model.apply(fabric.variables, x, method="features")[1], fabric(x))


ONES = np.ones((3, 2, 2))


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: embedding.max_pool(0), "channels must be"),
        (lambda: embedding.max_pool(1, rank=4), "rank must be"),
        (lambda: embedding.max_pool(1)(-np.ones((1, 2, 2, 1))), "from 0 to inf, not -1"),
        (lambda: embedding.max_pool(1)(np.full((1, 2, 2, 1), np.nan)), "finite"),
        (lambda: embedding.nearest_upsample(1)(np.ones((2, 2, 1))), "takes inputs of shape"),
        (lambda: embedding.convolution(np.ones((4, 4, 1, 1))), "odd sides"),
        (lambda: embedding.convolution(np.ones((5, 5))), "then inputs and outputs"),
        (lambda: embedding.convolution(ONES, np.ones(3)), "one per output"),
        (lambda: embedding.convolution(ONES * np.inf), "finite"),
        (lambda: embedding.maxout(np.ones((3, 1, 3))), "groups of 2"),
        (lambda: embedding.dense_on_sparse(np.ones((5, 1, 1))), "1 or 3"),
        (lambda: embedding.dense_on_sparse(np.ones((3, 32, 32))), "inputs × outputs"),
        (lambda: embedding.dense_on_sparse(ONES, bound=0), "bound must be"),
        (lambda: embedding.dense_on_sparse(ONES)(np.full((1, 2, 2), 2)), "from 0 to 1"),
        (lambda: embedding.chain(["max_pool"]), "at least one Conv"),
        (lambda: embedding.chain([Conv(ONES), "maxpool"]), "Did you mean 'max_pool'"),
        (lambda: embedding.chain([Conv(ONES), ONES]), "must be a Conv"),
        (lambda: embedding.chain([Conv(ONES, kind="sideways")]), "Unknown kind"),
        (lambda: embedding.chain([Conv(ONES, kind="up")]), "Downsample before"),
        (lambda: embedding.unet([Conv(ONES, kind="down"), "nearest_upsample", Conv(ONES)]), "cannot read 4 channels"),
    ],
)
def test_invalid_arguments_raise_user_error(invalid_call, message):
    with pytest.raises(UserError, match=message):
        invalid_call()


def test_manual_examples_run():
    page = (Path(__file__).parents[2] / "docs" / "embedding.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
