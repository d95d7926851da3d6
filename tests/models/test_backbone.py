"""VGG and ResNet-18, with and without states."""

import functools

import jax
import numpy as np
import optax
import pytest

from cnf_jax import UserError, create_model, summarize
from cnf_jax.fabric.naming import to_named
from cnf_jax.models.freezing import spare_backbone
from cnf_jax.models.summary import get_variable_shapes
from tests.helpers import assert_trees_close, create_random_variables

slow_param = functools.partial(pytest.param, marks=pytest.mark.slow)
SHAPE = (6, 2)
X = np.random.RandomState(0).normal(size=(4, *SHAPE)).astype(np.float32)


def create_tiny_model(name, **options):
    return create_model(name, width=1 / 32, num_classes=3, **options)


def list_torch_tensors(torch_model):
    """Yields (variable name, tensor) for `torch_model`, matching the layers of both models in execution order."""
    import torch

    conv_types = torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.Conv3d
    modules = list(torch_model.modules())
    pairs = [(conv, norm) for conv, norm in zip(modules, modules[1:], strict=False) if isinstance(conv, conv_types)]  # noqa: RUF007
    if len(pairs) == 13:
        names = [f"stage_{s}_conv_{n}" for s, depth in enumerate((2, 2, 3, 3, 3), 1) for n in range(depth)][1:]
    else:
        parts = [(s, b, p) for s in range(1, 5) for b in (0, 1) for p in ("conv_0", "conv_1", "shortcut")]
        names = [f"stage_{s}_block_{b}/{p}" for s, b, p in parts if p != "shortcut" or (s > 1 and b == 0)]
    for name, (conv, norm) in zip(["stem", *names], pairs, strict=True):
        yield from {f"params/{name}/kernel": conv.weight, f"params/{name}/norm/scale": norm.weight}.items()
        yield from {f"params/{name}/norm/offset": norm.bias, f"batch_stats/{name}/norm/mean": norm.running_mean}.items()
        yield f"batch_stats/{name}/norm/variance", norm.running_var
    for stage, block in enumerate(getattr(torch_model, "blocks", []), 1):
        tensors = {"kernel": block.project.weight, "bias": block.project.bias}
        tensors |= {"scale": block.norm.weight, "offset": block.norm.bias}
        yield from ((f"params/states/stage_{stage}/block/{key}", tensor) for key, tensor in tensors.items())
    yield from {
        "params/label_head/kernel": torch_model.fc.weight,
        "params/label_head/bias": torch_model.fc.bias,
    }.items()


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("vgg_states", (37, 2), {"lowering": "reference"}),
        slow_param("vgg", (32, 32, 3), {}),
        slow_param("vgg_states", (18, 21, 3), {}),
        slow_param("resnet18", (9, 10, 3), {}),
        slow_param("resnet18_states", (40, 37, 3), {"stem": "imagenet"}),
        slow_param("resnet18_states", (9, 4, 10, 1), {"lowering": "accelerator"}),
    ],
)
def test_logits_and_gradients_match_pytorch(name, shape, options):
    torch = pytest.importorskip("torch")
    from experiments import torch_backbones

    model = create_model(name, width=1 / 16, num_classes=3, **options)
    variables, x = create_random_variables(model, shape), np.random.RandomState(2).normal(size=(8, *shape))
    torch_options = {key: value for key, value in options.items() if key != "lowering"}
    torch_model, arrays = (
        torch_backbones.create_model(name, shape, 3, width=1 / 16, **torch_options).double(),
        to_named(variables),
    )

    def convert_to_torch(array, template):
        return torch.tensor(np.moveaxis(array, (-1, -2), (0, 1)) if array.ndim > 1 else array).reshape(template.shape)

    tensors = dict(list_torch_tensors(torch_model))
    assert set(tensors) == {key for key in arrays if not key.endswith("batches")}
    for key, tensor in tensors.items():
        tensor.data.copy_(convert_to_torch(arrays[key], tensor))
    inputs = torch.tensor(x).movedim(-1, 1)
    expected_logits = torch_model.eval()(inputs).detach().numpy()
    torch_model.train()(inputs).square().mean().backward()

    @jax.jit
    def compute_logits_and_gradients(variables, x):
        def compute_loss(params):
            return (model.apply(variables | {"params": params}, x, True, mutable=["batch_stats"])[0] ** 2).mean()

        return model.apply(variables, x), {"params": jax.grad(compute_loss)(variables["params"])}

    logits, gradients = compute_logits_and_gradients(variables, x.astype(np.float32))
    assert_trees_close(logits, expected_logits)
    for key, gradient in to_named(gradients).items():
        assert_trees_close(
            {key: convert_to_torch(gradient, tensors[key]).numpy()}, {key: tensors[key].grad.numpy()}, 1e-3
        )
    torch.testing.assert_close(torch_model.eval()(inputs), torch_model.fold_norms()(inputs))


@pytest.mark.parametrize(
    ("name", "combiner", "stages"),
    [("resnet18_states", "gated", 4), slow_param("vgg_states", "sum", 5), slow_param("vgg_states", "mlp", 5)],
)
def test_frozen_model_trains_only_states_and_head(name, combiner, stages):
    model = create_tiny_model(name, combiner=combiner, initial_state="learned", state_channels=7, frozen=True)
    variables = create_random_variables(model, SHAPE)

    @jax.jit
    def compute_gradients_and_states(params):
        def compute_loss(params):
            logits, updated = model.apply(variables | {"params": params}, X, True, mutable=["batch_stats"])
            return (logits**2).sum(), (logits, updated)

        return jax.grad(compute_loss, has_aux=True)(params), model.apply(variables, X, method="states")

    (gradients, (logits, updated)), states = compute_gradients_and_states(variables["params"])
    assert [state.shape for state in states] == [(4, 7)] * stages
    head = variables["params"]["label_head"]
    assert_trees_close(logits, np.asarray(states[-1]) @ head["kernel"] + head["bias"])
    assert set(gradients["states"]) == {"start", *(f"stage_{n + 1}" for n in range(stages))}
    for key, gradient in to_named(gradients).items():
        assert gradient.any() == key.startswith(("states", "label_head")), key
    assert_trees_close(updated["batch_stats"], variables["batch_stats"], tolerance=0)

    optimizer = spare_backbone(optax.adamw(0.1, weight_decay=0.5))
    step = jax.jit(lambda gradients, params: optimizer.update(gradients, optimizer.init(params), params)[0])
    for key, update in to_named(step(gradients, variables["params"])).items():
        assert update.any() == key.startswith(("states", "label_head")), key


@pytest.mark.parametrize("name", ["vgg", "resnet18"])
def test_states_do_not_change_base_variable_shapes(name):
    base, augmented = (get_variable_shapes(create_tiny_model(name + suffix), SHAPE) for suffix in ("", "_states"))
    del augmented["params"]["states"]
    assert augmented == base


@pytest.mark.parametrize("option", ["spatial_dropout", "dropout"])
def test_dropout_applies_only_in_training(option):
    model = create_model("vgg", width=0.25, norm="none", **{option: 0.5})
    variables = create_random_variables(model, SHAPE)

    @jax.jit
    def compute_first_stage(key):
        return [model.apply(variables, X, train, method="features", rngs={"dropout": key})[0] for train in (0, 1)]

    original, dropped = map(np.asarray, compute_first_stage(jax.random.key(0)))
    is_kept, is_dropped = (dropped > 0), (dropped == 0) & (original > 0)
    np.testing.assert_allclose(dropped[is_kept], 2 * original[is_kept], rtol=1e-5)
    assert is_kept.any() and is_dropped.any() and (is_kept.any(1) & is_dropped.any(1)).any() == (option == "dropout")


def test_costs_match_published_and_analytic_counts():
    """For ResNet-18, He et al. report 1.8 G multiply-adds, and timm reports 11,689,512 parameters."""
    summary = summarize(create_model("resnet18", stem="imagenet", num_classes=1000), (224, 224, 3))
    assert (summary.parameters, round(summary.multiply_adds, -8)) == (11_689_512, 1_800_000_000)

    widths = [3, 16, 16, 32, 32, 64, 64, 64, *[128] * 6]
    sides = [32, 32, 16, 16, 8, 8, 8, 4, 4, 4, 2, 2, 2]
    convolutions = sum(9 * a * b * side**2 for a, b, side in zip(widths, widths[1:], sides, strict=False))
    blocks = 128 * (16 * (16 + 32 + 64 + 128) + 4 * 128)
    summary = summarize(create_model("vgg_states", width=0.25), (32, 32, 3))
    assert summary.multiply_adds == convolutions + blocks + 128 * 10


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("vgg", {"width": 0}, "width must be"),
        ("vgg", {"width": "half"}, "width must be"),
        ("vgg", {"spatial_dropout": 1}, "spatial_dropout"),
        ("vgg", {"combiner": "sum"}, "option of vgg"),
        ("resnet18_states", {"stem": "imagenett"}, "Did you mean 'imagenet'"),
        ("resnet18_states", {"combiner": "gate"}, "Did you mean 'gated'"),
        ("vgg_states", {"state_channels": 0}, "state_channels"),
    ],
)
def test_invalid_options_raise_user_error(name, options, message):
    with pytest.raises(UserError, match=message):
        create_model(name, **options)


def test_input_with_wrong_channels_raises_user_error():
    model = create_tiny_model("vgg")
    with pytest.raises(UserError, match="rank and the channels"):
        model.apply(create_random_variables(model, SHAPE), X[..., :1])
