import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cnf_jax import UserError
from cnf_jax.states.carry import Carry
from cnf_jax.states.combiners import COMBINERS, Combiner
from tests.helpers import assert_trees_close


def sample_normal(*shape, seed=0):
    return np.random.RandomState(seed).normal(size=shape).astype(np.float32)


def create_random_params(carry, inputs, *stack_shape):
    shapes = jax.eval_shape(lambda: carry.init_step(jax.random.key(0), inputs))
    random = np.random.RandomState(1)
    return jax.tree.map(lambda leaf: random.normal(0, 0.5, (*stack_shape, *leaf.shape)).astype(np.float32), shapes)


def apply_affine(params, x):
    return x @ params["kernel"][0] + params["bias"]


def compute_reference_step(combiner, is_map, params, features, state):
    """Computes `Carry.step` in NumPy for `features` of size 7×10, with 2×3 windows that are clipped at the border."""
    block_params = params["block"]
    if is_map:
        update = np.maximum(apply_affine(block_params, features), 0)
    else:
        cells = [features[:, i : i + 2, j : j + 3].mean((1, 2)) for i in (0, 2, 4, 6) for j in (0, 3, 6, 9)]
        y = apply_affine(block_params, np.stack(cells))
        y = (y - y.mean(-1, keepdims=True)) / np.sqrt(y.var(-1, keepdims=True) + 1e-5)
        update = np.maximum(y * block_params["scale"] + block_params["offset"], 0).mean(0)
    update = update - (2 * np.pi) ** -0.5
    concatenated = np.concatenate([update, state], -1)
    if combiner == "gated":
        input_gate, forget_gate = np.split(1 / (1 + np.exp(-3 - apply_affine(params["combiner"], concatenated))), 2, -1)
        return input_gate * update + forget_gate * state
    if combiner == "mlp":
        hidden = np.maximum(apply_affine(params["combiner"]["hidden"], concatenated), 0)
        return update + state + apply_affine(params["combiner"]["output"], hidden)
    return update + state


@pytest.mark.parametrize("is_map", [False, True])
@pytest.mark.parametrize("combiner", ["sum", "gated", "mlp"])
def test_scanned_carry_matches_numpy_loop(combiner, is_map):
    carry = Carry(5, COMBINERS[combiner], "learned", is_map)
    params, features, initial_state = create_random_params(carry, 3, 4), sample_normal(4, 2, 7, 10, 3), sample_normal(5)

    @jax.jit
    def scan_states():
        def step(state, layer):
            return (carry.step(*layer, state),) * 2

        return jax.lax.scan(step, carry.start({"state": initial_state}, features[0]), (params, features))[1]

    state = np.broadcast_to(initial_state, (2, 7, 10, 5) if is_map else (2, 5))
    for layer, actual in enumerate(np.asarray(scan_states())):
        layer_params = jax.tree.map(lambda leaf: leaf[layer], params)  # noqa: B023
        state = compute_reference_step(combiner, is_map, layer_params, features[layer], state)
        assert_trees_close(actual, state)


@pytest.mark.parametrize("size", [(), (9,), (2, 5, 6)])
def test_cpu_layout_matches_batch_first_layout(size):
    params, features = create_random_params(Carry(4), 3), sample_normal(6, *size, 3)

    def compute_first_state(carry, x):
        return jax.jit(lambda x: carry.step(params, x, carry.start({}, x)))(x)

    actual = compute_first_state(Carry(4, lowering="cpu"), np.moveaxis(features, 0, -2))
    assert_trees_close(actual, compute_first_state(Carry(4), features))


@pytest.mark.parametrize(("is_map", "dtype"), [(False, jnp.float32), (True, jnp.bfloat16)])
def test_vector_state_is_float32_and_map_state_has_feature_dtype(is_map, dtype):
    carry, features = Carry(4, COMBINERS["gated"], is_map=is_map), jnp.zeros((2, 6, 3), jnp.bfloat16)
    assert (
        jax.eval_shape(carry.step, create_random_params(carry, 3), features, carry.start({}, features)).dtype == dtype
    )


def test_invalid_arguments_raise_user_error():
    with pytest.raises(UserError, match="Did you mean 'learned'"):
        Carry(4, initial_state="learnt")
    with pytest.raises(UserError, match="state_channels"):
        Carry(1)
    with pytest.raises(UserError, match="Combiner"):
        COMBINERS.register("bare", lambda params, update, state: update)
    carry = Carry(4, Combiner(lambda params, update, state: jnp.concatenate([update, state], -1)))
    with pytest.raises(UserError, match="expected the state's shape"):
        jax.eval_shape(carry.step, create_random_params(carry, 3), sample_normal(2, 4, 3), sample_normal(2, 4))
