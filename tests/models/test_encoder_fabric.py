import functools

import jax
import numpy as np
import pytest

import cnf_jax
from cnf_jax import UserError
from cnf_jax.models.summary import get_variable_shapes
from tests.helpers import create_random_variables

create_model = functools.partial(
    cnf_jax.create_model, "encoder_fabric", encoder="resnet18", task="segmentation", layers=2, channels=4
)


def test_summary_adds_the_encoder_to_the_fabric():
    shape, sides, widths = (64, 64, 3), np.array([32, 16, 8, 4, 2]), np.array([64, 64, 128, 256, 512])
    fabric = cnf_jax.summarize(
        cnf_jax.create_model("fabric", task="segmentation", layers=2, channels=4, scales=6), shape
    )
    resnet = cnf_jax.summarize(cnf_jax.create_model("resnet18", stem="imagenet", num_classes=1), shape)
    summary = cnf_jax.summarize(create_model(), shape)
    assert summary.parameters == fabric.parameters + (resnet.parameters - 513) + (4 * widths + 8).sum()
    assert summary.multiply_adds == fabric.multiply_adds + (resnet.multiply_adds - 512) + (4 * widths * sides**2).sum()


def test_pruned_fabric_omits_the_unused_levels():
    edges = ("layer_0/inner_down_to_1", "layer_1/up_to_0")
    params = get_variable_shapes(create_model(edges=edges, scales=6), (9, 9, 1))["params"]
    assert list(params["encoder"]) == ["stem"]
    assert [name for name in params if name.startswith("lateral")] == ["lateral_1"]


def test_mask_has_the_input_size_and_depends_on_the_encoder():
    model = create_model(scales=2, num_classes=3, lowering="reference")
    variables, x = create_random_variables(model, (11, 7, 5)), np.random.RandomState(0).randn(2, 11, 7, 5)
    apply = jax.jit(model.apply)
    logits = np.asarray(apply(variables, x))  # waits for the call, which reads the kernel that is modified next
    variables["params"]["encoder"]["stem"]["kernel"] *= -1
    assert logits.shape == (2, 11, 7, 3) and np.abs(apply(variables, x) - logits).max() > 0.1


@pytest.mark.parametrize("name", ["encoder", "encoder_fabric"])
@pytest.mark.parametrize("shape", [(16, 1), (8, 8, 8, 1)])
def test_other_ranks_are_rejected(name, shape):
    with pytest.raises(UserError, match=f"takes 2-D images, and these inputs are {len(shape) - 1}-D"):
        cnf_jax.summarize(cnf_jax.create_model(name), shape)


def test_stride_must_be_a_power_of_two():
    with pytest.raises(UserError, match="stride must be a power of two"):
        create_model(stride=3)


@pytest.mark.parametrize(("stride", "sizes"), [(4, [(12, 9), (6, 5), (3, 3), (2, 2)]), (8, [(6, 5), (3, 3), (2, 2)])])
def test_finest_scale_may_have_a_stride(stride, sizes):
    model = create_model(task="classification", stride=stride, lowering="reference")
    initialize = functools.partial(model.init_with_output, method="features")
    feature_maps, variables = jax.eval_shape(initialize, jax.random.key(0), np.zeros((1, 45, 35, 1)))
    assert [x.shape[1:3] for x in feature_maps] == sizes
    assert variables["params"]["lateral_0"]["kernel"].shape == (1, 1, 16 * stride, 4)
