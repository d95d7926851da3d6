import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cnf_jax.fabric.bands import Band
from cnf_jax.fabric.geometry import EdgeGeometry
from cnf_jax.fabric.lowerings import apply_pointwise_convolution
from cnf_jax.fabric.lowerings import convolve_batch_first as convolve
from cnf_jax.fabric.lowerings.cpu import dense
from cnf_jax.runtime import hardware
from tests.helpers import assert_trees_close

KINDS = ("same", "down", "up")
SIZES = [(1,), (2,), (7,), (2, 2), (1, 5), (3, 4), (6, 6), (2, 3, 4)]
BANDS = [
    Band(5, 5, 3),
    Band(32, 32, 3),
    Band(70, 70, 3),
    Band(40, 80, 3),
    Band(96, 48, 3),
    Band(90, 100, 18),
    Band(48, 48, 3, 2),
]


def create_operands(geometry, batch_size=3):
    random = np.random.RandomState(0)
    shapes = (
        (batch_size, *geometry.source_size, geometry.band.inputs),
        geometry.kernel_shape,
        (batch_size, *geometry.target_size, geometry.band.outputs),
    )
    return [random.normal(size=shape).astype(np.float32) for shape in shapes]


def compute_with_gradients(geometry, lowering, x, kernel, cotangent):
    y, vjp = jax.vjp(functools.partial(convolve, geometry=geometry, lowering=lowering), x, kernel)
    return y, *vjp(cotangent)


def convolve_with_loops(x, kernel, geometry):
    if geometry.kind == "up":
        dilated = np.zeros((len(x), *geometry.fine_size, x.shape[-1]))
        dilated[:, *[slice(None, None, 2)] * len(geometry.fine_size)] = x
        x = dilated
    y = np.zeros((len(x), *geometry.target_size, kernel.shape[-1]))
    for pixel, tap in itertools.product(np.ndindex(geometry.target_size), np.ndindex(geometry.taps)):
        source = np.array(pixel) * (2 if geometry.kind == "down" else 1) + tap - 1
        if (source >= 0).all() and (source < geometry.fine_size).all():
            y[:, *pixel] += x[:, *source] @ kernel[tap]
    return y


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_lowerings_match_loops_and_only_valid_taps_have_gradients(kind, size):
    geometry = EdgeGeometry(kind, size, Band(3, 4))
    x, kernel, cotangent = create_operands(geometry)
    compute = jax.jit(
        lambda *arrays: [
            compute_with_gradients(geometry, name, *arrays) for name in ("reference", "cpu", "accelerator")
        ]
    )
    expected, *results = compute(x, kernel, cotangent)
    np.testing.assert_allclose(expected[0], convolve_with_loops(x, kernel, geometry), atol=1e-4)
    np.testing.assert_array_equal(expected[2] != 0, np.broadcast_to(geometry.valid_mask, kernel.shape))
    for actual in results:
        assert_trees_close(actual, expected, 1e-5)


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_cpu_paths_for_large_inputs_match_reference(size, monkeypatch):
    batch_size = (1, 3, 8)[SIZES.index(size) % 3]  # each size selects another down edge implementation
    monkeypatch.setattr(dense, "_MAX_PATCH_POSITIONS", 0)
    monkeypatch.setattr(dense, "_MIN_PER_PHASE_WORK", 0)
    monkeypatch.setattr(dense, "_ONEDNN_DTYPE", jnp.float32)
    links = [EdgeGeometry(kind, size, band) for kind in KINDS for band in (Band(3, 4), Band(64, 65))]

    @functools.partial(jax.jit, static_argnums=0)
    def compute(lowering, arrays):
        return [compute_with_gradients(geometry, lowering, *args) for geometry, args in zip(links, arrays, strict=True)]

    arrays = [create_operands(geometry, batch_size) for geometry in links]
    assert_trees_close(compute("cpu", arrays), compute("reference", arrays), 1e-5)


@pytest.mark.parametrize("band", BANDS, ids=str)
def test_banded_convolutions_match_reference(band):
    for geometry in (
        EdgeGeometry("same", (3, 4), band),
        EdgeGeometry("down", (5,), band),
        EdgeGeometry("up", (4, 2), band),
    ):

        def compute_all_lowerings(*arrays, geometry=geometry):
            return [compute_with_gradients(geometry, name, *arrays) for name in ("reference", "cpu", "accelerator")]

        expected, *results = jax.jit(compute_all_lowerings)(*create_operands(geometry))
        for actual in results:
            assert_trees_close(actual, expected, 1e-5)


@pytest.mark.parametrize("channels", [40, 100])  # unrolled and looped tiles; the last two tiles overlap
def test_tiled_kernel_gradient_on_large_input_matches_reference(channels):
    geometry = EdgeGeometry("same", (32, 16), Band(channels, channels, 3))
    actual, expected = (
        jax.jit(functools.partial(compute_with_gradients, geometry, name))(*create_operands(geometry, 8))
        for name in ("cpu", "reference")
    )
    assert_trees_close(actual, expected, 1e-5)


@pytest.mark.parametrize("size", [(301,), (16, 16), (13, 18), (2, 2), (6, 7, 8)], ids=str)
@pytest.mark.parametrize("band", [Band(16, 24), Band(64, 64, 3)], ids=["dense", "sparse"])
def test_bfloat16_with_compiler_options_matches_reference(size, band):
    dtype, options = hardware.choose_execution("bfloat16")
    links = [EdgeGeometry(kind, size, band) for kind in KINDS]
    arrays = [[array.astype(dtype) for array in create_operands(geometry, batch_size=8)] for geometry in links]

    def compute(lowering, arrays):
        return [compute_with_gradients(geometry, lowering, *args) for geometry, args in zip(links, arrays, strict=True)]

    cast_to_float32 = functools.partial(jax.tree.map, lambda array: np.asarray(array, np.float32))
    actual = jax.jit(functools.partial(compute, "auto"), compiler_options=options)(arrays)
    assert_trees_close(
        cast_to_float32(actual), jax.jit(functools.partial(compute, "reference"))(cast_to_float32(arrays)), 1e-2
    )


@pytest.mark.parametrize("positions", [(2, 3), (3, 40, 30)], ids=str)
@pytest.mark.parametrize("lowering", ["cpu", "accelerator"])
def test_bfloat16_pointwise_convolution_matches_matmul(positions, lowering):
    dtype, options = hardware.choose_execution("bfloat16")
    random = np.random.RandomState(0)
    x, kernel, cotangent = (random.normal(size=shape) for shape in [(*positions, 6), (6, 3), (*positions, 3)])

    def compute(x, kernel, cotangent):
        y, vjp = jax.vjp(functools.partial(apply_pointwise_convolution, lowering=lowering), x, kernel)
        return [array.astype(jnp.float32) for array in (y, *vjp(cotangent))]

    actual = jax.jit(compute, compiler_options=options)(*(array.astype(dtype) for array in (x, kernel, cotangent)))
    assert_trees_close(actual, [x @ kernel, cotangent @ kernel.T, x.reshape(-1, 6).T @ cotangent.reshape(-1, 3)], 2e-2)


@pytest.mark.parametrize("lowering", ["reference", "cpu"])
def test_up_edge_computes_nearest_neighbor_upsampling(lowering):
    x, kernel = jnp.array([1.0, 2, 3, 4]).reshape(1, 4, 1), jnp.array([1.0, 1, 0]).reshape(3, 1, 1)
    y = convolve(x, kernel, EdgeGeometry("up", (8,), Band(1, 1)), lowering)
    assert y.ravel().tolist() == [1, 1, 2, 2, 3, 3, 4, 4]


def test_tpu_band_matches_reference_with_flops_linear_in_channels(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")

    def count_flops(channels):
        geometry = EdgeGeometry("same", (8, 8), Band(channels, channels, 3))
        lowered = jax.jit(functools.partial(convolve, geometry=geometry, lowering="auto")).lower(
            *create_operands(geometry)[:2]
        )
        return lowered.cost_analysis()["flops"]

    assert 3.5 < count_flops(256) / count_flops(64) < 4.5
    geometry = EdgeGeometry("up", (4, 2), Band(96, 48, 3))
    actual, expected = (
        compute_with_gradients(geometry, name, *create_operands(geometry)) for name in ("auto", "reference")
    )
    assert_trees_close(actual, expected, 1e-5)
