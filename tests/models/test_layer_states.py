import flax.linen as nn
import jax
import numpy as np
import pytest

from cnf_jax import UserError, create_model, summarize
from cnf_jax.fabric.naming import to_named
from cnf_jax.models.layer_states import WithStates
from cnf_jax.models.summary import get_variable_shapes
from tests.helpers import assert_trees_close, create_random_variables

SHAPE = (6, 5, 2)
X = np.random.RandomState(0).normal(size=(4, *SHAPE)).astype(np.float32)
TAPS = ("first", "second/conv", "second")


class Stage(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.relu(nn.BatchNorm(not train, momentum=0.5)(nn.Conv(3, (3, 3), name="conv")(x)))


class ThirdPartyModel(nn.Module):
    """Uses standard Flax layers, a lifted transform, dropout, its own head, and `deterministic` instead of `train`."""

    def setup(self):
        self.first, self.second = Stage(), nn.remat(Stage, static_argnums=2)()
        self.drop, self.head = nn.Dropout(0.5), nn.Dense(9)

    def __call__(self, x, deterministic=False):
        x = self.drop(self.first(x, not deterministic), deterministic)
        return self.head(self.second(x, not deterministic).mean((1, 2)))


def create_model_and_variables(**options):
    model = WithStates(ThirdPartyModel(), TAPS, num_classes=2, state_channels=4, **options)
    variables = create_random_variables(model, SHAPE)
    return model, variables | {"batch_stats": jax.tree.map(np.abs, variables["batch_stats"])}


def test_backbone_keeps_its_variables_and_outputs():
    model, variables = create_model_and_variables()
    backbone_variables = {collection: tree["backbone"] for collection, tree in variables.items()}
    standalone_variables = jax.eval_shape(lambda: ThirdPartyModel().init(jax.random.key(0), X, True))
    assert jax.tree.map(np.shape, backbone_variables) == jax.tree.map(np.shape, standalone_variables)

    last_features = jax.jit(lambda: model.apply(variables, X, method="features"))()[-1]
    head = backbone_variables["params"]["head"]
    expected = jax.jit(lambda: ThirdPartyModel().apply(backbone_variables, X, True))()
    assert_trees_close(np.asarray(last_features).mean((1, 2)) @ head["kernel"] + head["bias"], expected)


@pytest.mark.parametrize("frozen", [False, True])
def test_backbone_is_updated_only_if_not_frozen(frozen):
    model, variables = create_model_and_variables(frozen=frozen)

    def compute_loss(params):
        rngs = {"dropout": jax.random.key(0)}
        logits, updated = model.apply(variables | {"params": params}, X, True, rngs=rngs, mutable=["batch_stats"])
        return (logits**2).sum(), updated

    traced = jax.jit(jax.grad(compute_loss, has_aux=True)).trace(variables["params"])
    gradients, updated = traced.lower().compile()(variables["params"])
    for name, gradient in to_named(gradients).items():
        if name.endswith("kernel"):
            assert gradient.any() == (not name.startswith("backbone/head" if not frozen else "backbone")), name
    before = to_named(variables["batch_stats"])
    for name, after in to_named(updated["batch_stats"]).items():
        assert np.array_equal(after, before[name]) == frozen
    assert (str(traced.jaxpr).count("conv_general_dilated") == 2) == frozen  # only the forward pass


def test_submodule_called_twice_produces_two_states():
    class SharedLayerModel(nn.Module):
        @nn.compact
        def __call__(self, x):
            shared = nn.Dense(2, name="shared")
            return shared(shared(x))

    assert set(get_variable_shapes(WithStates(SharedLayerModel(), "shared"), SHAPE)["params"]["states"]) == {
        "stage_1",
        "stage_2",
    }


def test_wrapped_resnet18_equals_resnet18_states():
    options, shape = {"width": 1 / 32, "num_classes": 3}, (9, 2)
    built_in = create_model("resnet18_states", **options)
    wrapped = WithStates(create_model("resnet18", **options), [f"stage_{n}_block_1" for n in range(1, 5)], 3)
    variables, x = create_random_variables(built_in, shape), X.reshape(4, -1, 2)[:, :9]
    params = dict(variables["params"])
    added_params = {"states": params.pop("states"), "label_head": params["label_head"]}
    nested = {"params": {"backbone": params} | added_params, "batch_stats": {"backbone": variables["batch_stats"]}}
    assert_trees_close(jax.jit(wrapped.apply)(nested, x), jax.jit(built_in.apply)(variables, x))
    assert summarize(wrapped, shape).multiply_adds == summarize(built_in, shape).multiply_adds


def test_invalid_backbone_or_taps_raise_user_error():
    class TupleOutput(nn.Module):
        def __call__(self, x):
            return x, x

    with pytest.raises(UserError, match="Did you mean 'second'"):
        get_variable_shapes(WithStates(ThirdPartyModel(), ["secnod"]), SHAPE)
    with pytest.raises(UserError, match="must return one array"):
        get_variable_shapes(WithStates(nn.Sequential([TupleOutput()]), ["layers_0"]), SHAPE)
    with pytest.raises(UserError, match="at least one"):
        WithStates(ThirdPartyModel(), [])
    with pytest.raises(UserError, match="instance of a Linen module"):
        WithStates(ThirdPartyModel, TAPS)
