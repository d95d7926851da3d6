import jax
import numpy as np
import pytest

import cnf_jax
from cnf_jax.fabric import layer
from cnf_jax.fabric.naming import to_named
from cnf_jax.models.layer_states import create_carry
from tests.helpers import assert_trees_close

X = np.random.RandomState(0).normal(size=(3, 4, 3, 2)).astype(np.float32)
OPTIONS = {"layers": 5, "channels": 3, "scales": 2, "num_classes": 4}
JOINT_OPTIONS = OPTIONS | {"task": "joint", "num_mask_classes": 2, "combiner": "gated", "initial_state": "learned"}


@pytest.fixture(scope="module")
def joint_model():
    model = cnf_jax.create_model("fabric_states", **JOINT_OPTIONS)
    variables = jax.jit(model.init)(jax.random.key(0), X)
    start = {target: {"state": np.arange(width, dtype=np.float32)} for target, width in (("label", 6), ("mask", 3))}
    variables["params"]["states"]["start"] = start
    return model, variables


def compute_states_in_python_loop(model, variables):
    """Computes the states one layer at a time, without a scan and in batch-first layout."""
    fabric_spec, params = model.clone(lowering="reference").create_fabric_spec(X.shape[1:]), variables["params"]
    carries = {"label": create_carry(model, 6), "mask": create_carry(model, 3, is_map=True)}
    state = {target: carry.start(params["states"]["start"][target], X) for target, carry in carries.items()}
    maps, states = {0: X}, []
    for layer_group in fabric_spec.topology.layer_groups:
        stacked = (
            params[layer_group.name],
            variables["batch_stats"][layer_group.name],
            params["states"][layer_group.name],
        )
        for index in range(len(layer_group.layers)):
            layer_params, batch_stats, state_params = jax.tree.map(lambda leaf: leaf[index], stacked)  # noqa: B023
            maps, _ = layer.apply_layer(
                fabric_spec, layer_group, False, (layer_params | {"stem": params["stem"]}, batch_stats), maps, {}
            )
            means = jax.numpy.concatenate([maps[scale].mean((1, 2), keepdims=True) for scale in (0, 1)], -1)
            features = {"label": means, "mask": maps[0]}
            state = {
                name: carry.step(state_params[name], features[name], state[name]) for name, carry in carries.items()
            }
            states.append(state)
    return tuple(states)


@pytest.mark.parametrize("remat", [False, True])
def test_scanned_states_match_a_python_loop_and_heads_read_the_last(joint_model, remat):
    model, variables = joint_model[0].clone(remat=remat), joint_model[1]
    states, logits = jax.jit(lambda: (model.apply(variables, X, method="states"), model.apply(variables, X)))()
    assert_trees_close(states, jax.jit(compute_states_in_python_loop, static_argnums=0)(model, variables))
    assert [states[0][target].shape for target in ("label", "mask")] == [(3, 6), (3, 4, 3, 3)]
    for target, last_state in jax.device_get(states[-1]).items():
        head = jax.device_get(variables["params"][f"{target}_head"])
        assert_trees_close(logits[target], last_state @ head["kernel"] + head["bias"])


@pytest.mark.slow
def test_all_state_parameters_receive_gradients(joint_model):
    model, variables = joint_model

    def compute_loss(params):
        logits, _ = model.apply(variables | {"params": params}, X, train=True, mutable=["batch_stats"])
        return sum(jax.numpy.sin(head_logits).sum() for head_logits in logits.values())

    gradients = to_named(jax.jit(jax.grad(compute_loss))(variables["params"])["states"])
    assert {f"layer_{n}/{target}/block/kernel" for n in range(5) for target in ("label", "mask")} < gradients.keys()
    assert [name for name, gradient in gradients.items() if not np.abs(gradient).max() > 0] == []


def test_states_keep_fabric_variable_names_and_are_counted_in_the_summary():
    base_model, with_states = (cnf_jax.create_model(name, **OPTIONS) for name in ("fabric", "fabric_states"))
    names = [set(jax.eval_shape(model.init, jax.random.key(0), X)["params"]) for model in (base_model, with_states)]
    assert names[1] == names[0] | {"states"}
    before, after = (cnf_jax.summarize(model, X.shape[1:]) for model in (base_model, with_states))
    block_weights, extra_head_weights = 5 * 6 * 6, (6 - 3) * 4
    assert after.multiply_adds - before.multiply_adds == block_weights + extra_head_weights
    assert after.parameters - before.parameters == block_weights + 5 * 3 * 6 + extra_head_weights
