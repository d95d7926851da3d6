import functools

import jax
import numpy as np
import pytest

from cnf_jax.fabric import lowerings, rules
from cnf_jax.fabric.activation import ActivationSpec, apply_norm_activation
from cnf_jax.fabric.norms import init_batch_stats
from tests.helpers import assert_trees_close


def compute_output_and_gradients(function, lowering, x, params):
    """Returns `function(lowering, x, params)` on a batch-first `x`, and the gradients of a nonuniform loss."""

    def apply_function(x, params):
        y = function(lowering, lowerings.convert_to_backend_layout(x, lowering), params)
        return lowerings.convert_to_batch_first(y, lowering)

    y, vjp = jax.vjp(apply_function, x, params)
    return y, vjp(np.cos(np.arange(y.size, dtype=np.float32)).reshape(y.shape))


def assert_cpu_matches_reference(function, x, params):
    actual, expected = (
        jax.jit(functools.partial(compute_output_and_gradients, function, lowering))(x, params)
        for lowering in ("cpu", "reference")
    )
    assert_trees_close(actual, expected)


@pytest.mark.parametrize(("size", "side", "stride"), [((4, 11), 3, 1), ((6, 21), 5, 2), ((1, 2), 3, 2)])
def test_depthwise_convolution_matches_reference(size, side, stride):
    random = np.random.RandomState(0)
    x, kernel = (random.randn(*shape).astype(np.float32) for shape in [(2, *size, 3), (side, side, 1, 3)])

    def convolve(lowering, x, kernel):
        return lowerings.get_lowering(lowering).convolve_depthwise(x, kernel, stride)

    assert_cpu_matches_reference(convolve, x, kernel)


@pytest.mark.parametrize("activation", [rules.silu, rules.hard_swish])
def test_fused_activation_matches_reference(activation):
    x = np.random.RandomState(0).randn(4, 3, 3, 2).astype(np.float32)

    def normalize(lowering, x, params):
        spec = ActivationSpec(lowering, "batch", True, activation)
        return apply_norm_activation(spec, {}, params, init_batch_stats(2), x, None)[0]

    assert_cpu_matches_reference(normalize, x, {"scale": np.float32([3, 1]), "offset": np.float32([0.5, -1])})
