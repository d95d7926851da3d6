"""Checks that the fabric and an independent PyTorch implementation give equal logits and gradients."""

import math

import jax
import numpy as np
import pytest

import cnf_jax
from cnf_jax.fabric.naming import from_named, to_named

torch = pytest.importorskip("torch")

from experiments import torch_fabric  # noqa: E402

TOLERANCE = 1e-4
BATCH_SIZE = 16  # batch norm at a one-pixel node sees only this many values, and is ill-conditioned with fewer
SLOW = pytest.mark.slow


def create_case(name, shape, init_shape=None, marks=(), **options):
    options = {"layers": 2, "channels": 5, "num_classes": 3} | options
    return pytest.param(shape, init_shape or shape, options, id=name, marks=marks)


CASES = [
    create_case("dense", (8, 8, 3), layers=4),  # from four layers on, the middle ones are scanned
    create_case("odd segmentation", (7, 10, 2), scales=3, task="segmentation"),
    create_case("sparse", (6, 6, 1), scales=3, channels=6, connectivity="sparse"),
    create_case("sparse doubling", (4, 4, 2), channels=2, connectivity="sparse", doubling=True),
    create_case("1-D", (11, 2), scales=3),
    create_case("3-D", (3, 4, 5, 1), scales=2),
    create_case("dense doubling", (7, 7, 1), layers=4, channels=2, doubling=True, marks=SLOW),
    create_case("one scale", (5, 4, 2), layers=3, scales=1, marks=SLOW),
    create_case("larger than at init", (9, 14, 2), init_shape=(4, 4, 2), layers=4, marks=SLOW),
    create_case("wide sparse", (8, 8, 3), layers=4, channels=40, connectivity="sparse", marks=SLOW),
    create_case("1-D sparse doubling", (13, 1), layers=5, channels=3, connectivity="sparse", doubling=True, marks=SLOW),
    create_case(
        "3-D sparse segmentation", (2, 5, 4, 2), layers=4, connectivity="sparse", task="segmentation", marks=SLOW
    ),
]


@pytest.mark.parametrize(("shape", "init_shape", "options"), CASES)
def test_logits_and_gradients_match_pytorch(shape, init_shape, options):
    rng = np.random.default_rng(0)
    model, torch_model = cnf_jax.create_model("fabric", **options), torch_fabric.Fabric(init_shape, **options)
    variables = create_random_variables(model, init_shape, rng)
    torch_model.load_state_dict(torch_model.state_dict() | convert_to_state_dict(to_named(variables), torch_model))

    x = rng.standard_normal((BATCH_SIZE, *shape), np.float32)
    spatial_shape = shape[:-1] if torch_model.task == "segmentation" else ()
    cotangent = rng.standard_normal((BATCH_SIZE, *spatial_shape, options["num_classes"]), np.float32)
    cotangent /= np.linalg.norm(cotangent)  # gradients of order one, to suit an absolute tolerance

    actual_arrays = run_jax_model(model, variables, x, cotangent, torch_model)
    expected_arrays = run_torch_model(torch_model, x, cotangent)

    assert actual_arrays.keys() == expected_arrays.keys()
    for name, expected in expected_arrays.items():
        assert np.abs(expected).max() > 10 * TOLERANCE, f"{name} is too close to 0 for TOLERANCE"
        np.testing.assert_allclose(actual_arrays[name], expected, rtol=0, atol=TOLERANCE, err_msg=name, strict=True)


def run_jax_model(model, variables, x, cotangent, torch_model):
    def compute_train_logits(params, x):
        return model.apply({**variables, "params": params}, x, train=True, mutable=["batch_stats"])[0]

    @jax.jit
    def compute_outputs(params, x):
        train_logits, vjp_function = jax.vjp(compute_train_logits, params, x)
        return model.apply({**variables, "params": params}, x, train=False), train_logits, *vjp_function(cotangent)

    eval_logits, train_logits, gradients, input_gradient = jax.device_get(compute_outputs(variables["params"], x))
    gradients = convert_to_state_dict(to_named({"params": gradients}), torch_model)
    results = {"evaluation logits": eval_logits, "training logits": train_logits, "input": input_gradient}
    return results | {name: gradient.numpy() for name, gradient in gradients.items()}


def run_torch_model(torch_model, x, cotangent):
    x = torch.tensor(x, requires_grad=True)
    eval_logits = torch_model.eval()(x.movedim(-1, 1)).movedim(1, -1)  # first, because training updates batch_stats
    train_logits = torch_model.train()(x.movedim(-1, 1)).movedim(1, -1)
    train_logits.backward(torch.tensor(cotangent))
    results = {"evaluation logits": eval_logits, "training logits": train_logits, "input": x.grad}
    gradients = {name: parameter.grad for name, parameter in torch_model.named_parameters()}
    return {name: tensor.detach().numpy() for name, tensor in (results | gradients).items()}


def create_random_variables(model, shape, rng):
    """Randomizes every entry, including unused taps and clipped band entries, so that reading one fails the test."""

    def sample_array(name, shape):
        match name.rpartition("/")[2]:
            case "kernel":
                return rng.normal(0, math.prod(shape[:-1]) ** -0.5, shape)
            case "scale" | "variance":
                return rng.uniform(0.5, 1.5, shape)
            case "batches":
                return np.full(shape, 1000)
            case _:
                return rng.normal(0, 0.2, shape)

    x = np.zeros((BATCH_SIZE, *shape), np.float32)
    template = jax.eval_shape(lambda: model.init(jax.random.key(0), x, train=False))
    zeros = to_named(jax.tree.map(lambda leaf: np.zeros(leaf.shape), template))
    return from_named({name: sample_array(name, array.shape) for name, array in zeros.items()}, template)


def convert_to_state_dict(arrays, torch_model):
    """Converts `arrays`, which are weights or gradients, to the names and layouts of `torch_model.state_dict()`."""
    head = "params/mask_head" if torch_model.task == "segmentation" else "params/label_head"
    state = {
        "head.weight": arrays[f"{head}/kernel"].T.reshape(torch_model.head.weight.shape),
        "head.bias": arrays[f"{head}/bias"],
    }
    for node_index, ((layer, scale), node) in enumerate(zip(torch_model.positions, torch_model.nodes, strict=True)):
        norm, statistics = f"params/layer_{layer}/norms/scale_{scale}", f"batch_stats/layer_{layer}/scale_{scale}"
        state[f"nodes.{node_index}.norm.weight"] = arrays[f"{norm}/scale"]
        state[f"nodes.{node_index}.norm.bias"] = arrays[f"{norm}/offset"]
        if f"{statistics}/mean" in arrays:  # gradients have none
            state[f"nodes.{node_index}.norm.running_mean"] = arrays[f"{statistics}/mean"]
            state[f"nodes.{node_index}.norm.running_var"] = arrays[f"{statistics}/variance"]
        for index, (source, edge) in enumerate(zip(node.sources, node.edges, strict=True)):
            kernel = arrays[f"params/{format_edge_name(source, layer, scale)}/kernel"]
            state[f"nodes.{node_index}.edges.{index}.weight"] = convert_kernel(kernel, edge)
    return {name: torch.tensor(array.copy()) for name, array in state.items()}


def format_edge_name(source, layer, scale):
    if source == torch_fabric.INPUT:
        return "stem"
    inner = "inner_" if source[0] == layer else ""
    direction = {-1: "up", 0: "same", 1: "down"}[scale - source[1]]
    return f"layer_{layer}/edges/{inner}{direction}_to_{scale}"


def convert_kernel(kernel, edge):
    if edge.scale_step < 0:
        mirrored = np.flip(expand_band(kernel, in_channels=edge.weight.shape[0]), axis=range(edge.rank))
        return np.moveaxis(mirrored, (-2, -1), (0, 1))
    return np.moveaxis(expand_band(kernel, in_channels=edge.weight.shape[1]), (-1, -2), (0, 1))


def expand_band(kernel, in_channels):
    """Expands [*taps, fan_in, out_channels] to [*taps, in_channels, out_channels], independently of cnf_jax."""
    *taps, fan_in, out_channels = kernel.shape
    if fan_in == in_channels:
        return kernel
    dense = np.zeros((*taps, in_channels, out_channels), kernel.dtype)
    for out_index, index in np.ndindex(out_channels, fan_in):
        band_start = {1: out_index - 1, 0.5: (out_index - 1) // 2, 2: 2 * out_index - 1}[in_channels / out_channels]
        if 0 <= band_start + index < in_channels:
            dense[..., band_start + index, out_index] = kernel[..., index, out_index]
    return dense
