import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cnf_jax import UserError, choose_execution, create_model
from cnf_jax.fabric.naming import to_named
from tests.helpers import assert_trees_close, create_random_variables

KEY = jax.random.key(0)
MODEL = create_model("fabric", layers=4, channels=4, num_classes=3)
VARIABLES = create_random_variables(MODEL, (4, 4, 2))
X = np.random.RandomState(0).normal(size=(6, 4, 4, 2)).astype(np.float32)


def compute_loss(params, x, model=MODEL):
    return jnp.sin(model.apply(VARIABLES | {"params": params}, x, train=False)).sum()


@pytest.mark.slow
def test_per_example_gradients_sum_to_the_batch_gradient():
    per_example = jax.jit(jax.vmap(jax.grad(compute_loss), in_axes=(None, 0)))(VARIABLES["params"], X[:, None])
    assert_trees_close(
        jax.tree.map(lambda leaf: leaf.sum(0), per_example), jax.jit(jax.grad(compute_loss))(VARIABLES["params"], X)
    )


def test_ensemble_runs_under_vmap():
    members = [create_random_variables(MODEL, (4, 4, 2), seed) for seed in range(2)]
    ensemble_logits = jax.vmap(lambda variables: MODEL.apply(variables, X))(
        jax.tree.map(lambda *a: np.stack(a), *members)
    )
    assert_trees_close(list(ensemble_logits), [MODEL.apply(member, X) for member in members])


@pytest.mark.slow
def test_reference_lowering_supports_forward_mode():
    reference = MODEL.clone(lowering="reference")
    _, tangent = jax.jit(lambda x: jax.jvp(lambda x: compute_loss(VARIABLES["params"], x, reference), (x,), (x,)))(X)
    gradient = jax.jit(jax.grad(compute_loss, argnums=1))(VARIABLES["params"], X)
    assert_trees_close(tangent, (gradient * X).sum())


def test_fabric_works_as_a_submodule():
    class SharedFabricModel(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            fabric = create_model("fabric", layers=2, channels=2, scales=1)
            return fabric(x, train) + fabric(-x, train)

    variables = SharedFabricModel().init(KEY, X, True)
    _, updated = SharedFabricModel().apply(variables, X, True, mutable=["batch_stats"])
    assert updated["batch_stats"]["Fabric_0"]["layers_0_to_0"]["scale_0"]["batches"] == 2


def test_scale_count_is_fixed_at_init():
    maps = MODEL.apply(VARIABLES, np.ones((1, 13, 9, 2)), method="features")
    assert [y.shape[1:] for y in maps] == [(13, 9, 4), (7, 5, 4), (4, 3, 4)]
    assert MODEL.apply(VARIABLES, np.ones((1, 2, 1, 2))).shape == (1, 3)


def test_bfloat16_applies_only_to_feature_maps():
    model = MODEL.clone(dtype=jnp.bfloat16)
    logits, updated = model.apply(VARIABLES, X, train=True, mutable=["batch_stats"])
    assert {leaf.dtype.name for leaf in jax.tree.leaves((logits, updated, jax.eval_shape(model.init, KEY, X)))} == {
        "float32"
    }
    assert jax.eval_shape(lambda: model.apply(VARIABLES, X, method="features"))[0].dtype == jnp.bfloat16
    assert_trees_close(logits, MODEL.apply(VARIABLES, X, train=True), 0.1)


def test_operation_count_is_independent_of_depth():
    def count_operations(layers):
        model = MODEL.clone(layers=layers)
        gradient = jax.grad(lambda variables: model.apply(variables, X, train=True).sum())
        return jax.jit(gradient).lower(create_random_variables(model, (4, 4, 2))).as_text().count("stablehlo.")

    assert count_operations(32) == count_operations(8)


def test_he_initializer_scales_valid_taps_and_zeros_padding_taps():
    arrays = to_named(create_model("fabric", layers=12, channels=32).init(KEY, X))
    for layer in (1, 10, 11):  # layers 1 to 10 form one layer group, and layer 11 another
        assert arrays[f"params/layer_{layer}/edges/same_to_0/kernel"].std() == pytest.approx(
            (2 / (27 * 32)) ** 0.5, rel=0.05
        )
    assert (arrays["params/layer_1/edges/same_to_0/kernel"] != arrays["params/layer_2/edges/same_to_0/kernel"]).all()

    def list_nonzero_taps(edge):
        return arrays[f"params/layer_1/edges/{edge}/kernel"].any((1, 2, 3)).tolist()

    assert list_nonzero_taps("same_to_2") == [False, True, False]
    assert list_nonzero_taps("down_to_2") == [False, True, True]
    assert list_nonzero_taps("up_to_1") == [True, True, False]


@pytest.mark.parametrize(("channels", "expected"), [(8, (2, 8, 16, 16)), (2, (1, 2, 4, 4))])
def test_widths_multiply_channels(channels, expected):
    model = create_model("fabric", channels=channels, widths=[0.25, 1, 2])
    assert model.create_fabric_spec((8, 8, 3)).topology.widths == expected


@pytest.mark.parametrize("connectivity", ["dense", "sparse"])
def test_identity_initializer_is_close_to_the_identity_kernel(connectivity):
    model = create_model("fabric", layers=2, channels=32, scales=1, connectivity=connectivity, initializer="identity")
    kernel = model.init(KEY, X)["params"]["layers_1_to_1"]["edges"]["same_to_0"]["kernel"][0]
    identity_kernel = np.zeros((3, 3, 32, 32))
    identity_kernel[1, 1] = np.eye(32)
    fabric_spec = model.create_fabric_spec(X.shape[1:])
    noise = fabric_spec.get_edge_geometry(*fabric_spec.topology.edges).band.expand(kernel) - identity_kernel
    assert 0 < np.square(noise).sum() < 0.25 * np.square(identity_kernel).sum()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": 1}, "layers must be an integer from 2"),
        ({"layers": 10**9}, "to 1,024"),
        ({"channels": 0}, "channels must be"),
        ({"channels": 2.5}, "channels must be"),
        ({"chanels": 2}, "Did you mean 'channels'"),
        ({"connectivity": "spars"}, "Did you mean 'sparse'"),
        ({"node": "maxuot"}, "Did you mean 'maxout'"),
        ({"dropout": 1.0}, "below 1"),
        ({"task": "joint"}, "num_mask_classes"),
        ({"channels": (2, 4), "scales": 3}, "width per scale"),
        ({"max_channels": 8}, "doubling"),
        ({"widths": (1, 0)}, "multipliers of channels"),
        ({"exits": 2, "task": "segmentation"}, "exits are pooled heads"),
        ({"share_scales": True, "doubling": True}, "same width"),
    ],
)
def test_invalid_options_raise_user_error(options, message):
    with pytest.raises(UserError, match=message):
        create_model("fabric", **options)


def test_invalid_inputs_and_variables_raise_user_error():
    with pytest.raises(UserError, match=r"\[batch, size, size, 2\], not \[batch, 4, 4, 1\]"):
        MODEL.apply(VARIABLES, X[..., :1])
    with pytest.raises(UserError, match="Pass this fabric's variables"):
        MODEL.clone(connectivity="sparse").apply(VARIABLES, X)
    with pytest.raises(UserError, match="lack batch_stats"):
        MODEL.apply({"params": VARIABLES["params"]}, X)
    with pytest.raises(UserError, match="batch of 2 or more, or group norm"):
        MODEL.apply(VARIABLES, X[:1], train=True)


def test_fabric_that_exceeds_memory_raises_user_error():
    with pytest.raises(UserError, match=r"weights needs at least [\d,.]+ GiB"):
        create_model("fabric", layers=64, channels=100_000).init(KEY, X)


@pytest.mark.parametrize("connectivity", ["dense", pytest.param("sparse", marks=pytest.mark.slow)])
def test_bfloat16_gradient_matches_float32_gradient(connectivity):
    """The model is large enough for XLA to run the convolutions in its libraries and fuse the adjacent operations."""
    model = create_model("fabric", layers=4, channels=32, scales=3, connectivity=connectivity, task="segmentation")
    variables, x = create_random_variables(model, (16, 12, 2)), np.random.RandomState(0).normal(size=(8, 16, 12, 2))

    def compute_gradient(dtype, compiler_options):
        def compute_loss(params):
            return jnp.square(model.clone(dtype=dtype).apply(variables | {"params": params}, x, train=True)).mean()

        return to_named(jax.jit(jax.grad(compute_loss), compiler_options=compiler_options)(variables["params"]))

    actual, expected = compute_gradient(*choose_execution("bfloat16")), compute_gradient(jnp.float32, {})
    for name in expected:
        assert np.linalg.norm(actual[name] - expected[name]) < 0.25 * np.linalg.norm(expected[name]), name
