import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cnf_jax import create_model
from cnf_jax.fabric import forward, parameters
from cnf_jax.fabric.forward import scan_layers
from cnf_jax.fabric.topology import Edge, Node, Topology
from tests.fabric.reference_model import compute_reference_logits, compute_reference_maps
from tests.helpers import assert_trees_close, create_random_variables


def assert_matches_reference(model, shape, seed=0):
    x = np.random.RandomState(seed).normal(size=(12, *shape)).astype(np.float32)
    variables = create_random_variables(model, shape, seed)

    def compute_results(apply):
        def compute_loss(params, x):
            logits = apply(variables | {"params": params}, x, True)
            return sum(jnp.sin(leaf).mean() for leaf in jax.tree.leaves(logits)), logits

        def differentiate(variables, x):
            return jax.grad(compute_loss, argnums=(0, 1), has_aux=True)(variables["params"], x), apply(
                variables, x, False
            )

        return jax.jit(differentiate)(variables, x)

    with jax.numpy_dtype_promotion("strict"):
        actual = compute_results(
            lambda variables, x, train: model.apply(variables, x, train, mutable=["batch_stats"])[0]
        )
    assert_trees_close(
        actual, compute_results(lambda variables, x, train: compute_reference_logits(model, variables, x, train))
    )


def create_random_case(seed):
    """Returns a model and an input shape. Rank, connectivity and task cycle with `seed`; other options are random."""
    random = np.random.RandomState(seed)
    rank = 1 + seed % 3
    size = random.randint(1, (20, 10, 6)[rank - 1], rank).tolist()
    scales = int(random.randint(1, 5))
    widths = [{"channels": 5}, {"channels": 2, "doubling": True}, {"channels": 3, "doubling": True, "max_channels": 8}]
    widths.append({"channels": tuple(random.randint(2, 9, scales).tolist())})
    options = widths[random.randint(4)] | (
        {"connectivity": "sparse", "band": int(random.randint(3, 6))} if seed % 2 else {}
    )
    task = ("classification", "segmentation", "joint")[(seed + seed // 3) % 3]
    model = create_model(
        "fabric",
        layers=int(random.randint(2, 6)),
        scales=scales,
        task=task,
        num_classes=3,
        num_mask_classes=2,
        **options,
    )
    return model, (*size, int(random.randint(1, 4)))


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (0, *range(2, 36)))])
def test_random_fabric_matches_reference(seed):
    assert_matches_reference(*create_random_case(seed), seed)


@pytest.mark.parametrize(
    "options",
    [
        {"node": "maxout", "connectivity": "sparse", "residual": True},
        {"node": "hard_swish", "residual": True, "layers": 3},
        pytest.param({"residual": True, "share_scales": True}, marks=pytest.mark.slow),
        pytest.param({"norm": "group"}, marks=pytest.mark.slow),
        pytest.param({"lowering": "accelerator", "connectivity": "sparse", "channels": 40}, marks=pytest.mark.slow),
        pytest.param({"lowering": "accelerator", "doubling": True, "task": "segmentation"}, marks=pytest.mark.slow),
        pytest.param({"remat": True, "layers": 9, "scales": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_fabric_options_match_reference(options):
    assert_matches_reference(create_model("fabric", **{"layers": 4, "channels": 5} | options), (4, 2))


@pytest.mark.parametrize("length", [2, 6, 11, 30, 1022])
def test_unrolling_is_bounded(length):
    def accumulate(xs):
        return scan_layers(lambda total, x: (total + x, None), 0.0, xs, max_copies=8)

    jaxpr = jax.make_jaxpr(accumulate)(np.ones(length))
    (unroll,) = (equation.params["unroll"] for equation in jaxpr.eqns if "unroll" in equation.params)
    assert unroll > 1 and unroll + length % unroll <= 8


def test_custom_topology_matches_reference():
    """The topology is a U-Net whose scanned layer group writes a scale that the preceding layer does not have."""
    finest_nodes = [Node(layer, 0) for layer in range(5)]
    edges = [
        *itertools.pairwise(finest_nodes),
        *((Node(layer, 0), Node(layer + 1, 1)) for layer in (1, 2)),
        (Node(3, 1), finest_nodes[4]),
    ]
    topology = Topology((5, 6, 1), (3, 4), frozenset(Edge(*pair) for pair in edges))
    assert range(2, 4) in [group.layers for group in topology.layer_groups]
    fabric_spec = dataclasses.replace(create_model("fabric").create_fabric_spec((5, 6, 1)), topology=topology)
    x = jax.random.normal(jax.random.key(1), (4, 5, 6, 1))
    params = parameters.init_params(fabric_spec, jax.random.key(0))
    maps = forward.apply_fabric(fabric_spec, params, parameters.init_batch_stats(fabric_spec), x, True).maps
    assert_trees_close(maps, {0: compute_reference_maps(topology, {"params": params}, x, True)[finest_nodes[4]]})


@pytest.mark.parametrize("option", ["dropout", "drop_connect"])
def test_scanned_layers_do_not_share_a_random_key(option):
    """After 5 identity layers, 1/2 of the values are nonzero if the layers share a mask, and 1/32 otherwise."""
    channels = 512
    model = create_model("fabric", layers=6, channels=channels, scales=1, connectivity="sparse", **{option: 0.5})
    variables = jax.tree.map(np.zeros_like, create_random_variables(model, (1, 1)))
    variables["params"]["stem"]["kernel"][1] = 1
    for name in ("layers_0_to_0", "layers_1_to_5"):
        variables["params"][name]["norms"]["scale_0"]["scale"][:] = 1
    variables["params"]["layers_1_to_5"]["edges"]["same_to_0"]["kernel"][:, 1, 1] = 1
    x = jnp.array([1.0, -1]).reshape(2, 1, 1)

    def compute_nonzero_mask(train, seed=0):
        (y,) = model.apply(variables, x, train, method="features", rngs={"dropout": jax.random.key(seed)})
        return np.asarray(y[0, 0] > 0)

    assert 0 < compute_nonzero_mask(True).mean() < 0.08
    assert (compute_nonzero_mask(True) == compute_nonzero_mask(True)).all()
    assert (compute_nonzero_mask(True) != compute_nonzero_mask(True, seed=1)).any()
    assert compute_nonzero_mask(False).all()
