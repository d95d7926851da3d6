"""Test cases that cover the options of the fused kernels, for comparison with `lowering="reference"`."""

import jax
import jax.numpy as jnp
import numpy as np

from cnf_jax import create_model
from tests.helpers import create_random_variables

PRUNED_EDGES = (
    "layer_0/inner_down_to_1",
    "layer_1/same_to_0",
    "layer_1/down_to_2",
    "layer_2/down_to_1",
    "layer_2/up_to_1",
    "layer_2/inner_down_to_2",
)
# Name: (model name, options, input shape with the batch).
CASES = {
    "dense": ("fabric", {"layers": 4, "channels": 8, "scales": 2}, (3, 4, 3, 2)),
    "odd-widths-1d": ("fabric", {"channels": (5, 12, 72), "task": "segmentation"}, (5, 7, 3)),
    "residual-3d": ("fabric", {"layers": 2, "channels": 8, "scales": 2, "residual": True}, (2, 3, 2, 4, 1)),
    "band": ("fabric", {"layers": 2, "channels": (150, 70), "connectivity": "sparse", "band": 4}, (4, 2, 2)),
    "pruned": ("fabric", {"channels": 6, "scales": 3, "edges": PRUNED_EDGES}, (4, 5, 1, 2)),
    "states": ("fabric_states", {"channels": 8, "scales": 2, "task": "joint", "num_mask_classes": 2}, (3, 5, 2)),
    "no-norm": ("fabric", {"channels": 4, "scales": 2, "norm": "none", "residual": True}, (1, 3, 3, 2)),
    "dropout-remat": (
        "fabric",
        {"layers": 4, "channels": 5, "scales": 2, "dropout": 0.3, "remat": True, "share_scales": True},
        (6, 3, 2),
    ),
}


def create_case(name, options, shape):
    model = create_model(name, **{"layers": 3, "num_classes": 3} | options)
    return (
        model,
        create_random_variables(model, shape[1:]),
        np.random.RandomState(0).normal(size=shape).astype(np.float32),
    )


def compute_results(model, variables, x, compiler_options=None, train=True):
    """Returns the gradients of the parameters and of `x`, then the logits and the updated running statistics."""

    def compute_loss(params, x):
        rngs = {"dropout": jax.random.key(0)}
        logits, updated = model.apply(variables | {"params": params}, x, train, mutable=["batch_stats"], rngs=rngs)
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(logits)), (logits, updated)

    differentiate = jax.jit(jax.grad(compute_loss, (0, 1), has_aux=True), compiler_options=compiler_options)
    return jax.device_get(differentiate(variables["params"], x))
