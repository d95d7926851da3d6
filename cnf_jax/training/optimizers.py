"""The registry of optimizers, the learning-rate schedules, and the penalty on the cost of edges."""

import dataclasses
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from cnf_jax.errors import UserError
from cnf_jax.fabric.naming import format_path, is_stacked
from cnf_jax.fabric.rules import Params
from cnf_jax.fabric.spec import FabricSpec
from cnf_jax.inference.model_spec import ModelSpec
from cnf_jax.models.backbone import Backbone
from cnf_jax.models.encoder_fabric import ENCODER_MODULE, EncoderFabric
from cnf_jax.models.freezing import TRAINABLE_MODULES
from cnf_jax.runtime.registry import Registry
from cnf_jax.training.config import OptimizerConfig

OPTIMIZERS: Registry[Callable[[optax.Schedule, OptimizerConfig], optax.GradientTransformation]] = Registry("optimizer")

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # from Jordan et al., "Muon" (2024)
_MAX_SHRINK_FRACTION = 0.5  # of a kernel's norm per step, so that the cost penalty cannot flip its sign


def create_optimizer(config: OptimizerConfig, step_count: int) -> optax.GradientTransformation:
    """Creates the optimizer `config.name`, with a schedule of `step_count` steps."""
    return OPTIMIZERS[config.name](create_schedule(config, step_count), config)


def create_model_optimizer(
    model_spec: ModelSpec, config: OptimizerConfig, step_count: int
) -> optax.GradientTransformation:
    """Creates the optimizer of a run: that of `create_optimizer`, with `encoder_rate` and `cost_penalty` if set."""
    optimizer = create_optimizer(config, step_count)
    if config.encoder_rate is not None:
        schedule = create_schedule(dataclasses.replace(config, learning_rate=config.encoder_rate), step_count)
        optimizers = {"encoder": create_adamw(schedule, config), "other": optimizer}  # checkpoints store these keys
        modules = list_encoder_modules(model_spec)
        optimizer = optax.partition(
            optimizers, lambda params: {name: "encoder" if name in modules else "other" for name in params}
        )
    if config.cost_penalty:
        schedule = create_schedule(dataclasses.replace(config, learning_rate=config.cost_penalty), step_count)
        optimizer = optax.chain(optimizer, create_edge_cost_penalty(model_spec.fabric_spec, schedule))
    return optimizer


def list_encoder_modules(model_spec: ModelSpec) -> set[str]:
    """Returns the top-level modules that `optimizer.encoder_rate` applies to."""
    if isinstance(model := model_spec.model, EncoderFabric):
        return {ENCODER_MODULE}
    if isinstance(model, Backbone):
        return set(model_spec.variable_shapes["params"]).difference(TRAINABLE_MODULES)
    raise UserError(f"The model {model_spec.model_name!r} has no encoder. Remove optimizer.encoder_rate.")


def create_schedule(config: OptimizerConfig, step_count: int) -> optax.Schedule:
    """Creates a linear warmup followed by a decay. The rate is positive at every step, so a one-step run trains too."""
    peak_rate, warmup_steps = config.learning_rate, int(config.warmup * step_count)
    decay_steps = step_count - warmup_steps
    decays = {
        "linear": optax.linear_schedule(peak_rate, 0, decay_steps),
        "cosine": optax.cosine_decay_schedule(peak_rate, decay_steps),
        "steps": lambda step: peak_rate * 0.1 ** (step // math.ceil(decay_steps / 4)),
        "constant": optax.constant_schedule(peak_rate),
    }
    warmup = optax.linear_schedule(peak_rate / (warmup_steps + 1), peak_rate, warmup_steps)
    return optax.join_schedules([warmup, decays[config.schedule]], [warmup_steps])


def create_sgd(
    schedule: optax.Schedule, config: OptimizerConfig, nesterov: bool = False
) -> optax.GradientTransformation:
    """Creates the paper's optimizer: SGD with momentum, and weight decay that is added to the gradient."""
    weight_decay = optax.add_decayed_weights(_get_weight_decay(config, 1e-4), _create_kernel_mask)
    return optax.chain(weight_decay, optax.sgd(schedule, config.momentum, nesterov))


OPTIMIZERS.register("sgd", create_sgd)
OPTIMIZERS.register("nesterov", functools.partial(create_sgd, nesterov=True))


@OPTIMIZERS.register("adam")
def create_adamw(schedule: optax.Schedule, config: OptimizerConfig) -> optax.GradientTransformation:
    return optax.adamw(
        schedule, config.momentum, weight_decay=_get_weight_decay(config, 0.03), mask=_create_kernel_mask
    )


@OPTIMIZERS.register("muon")
def create_muon(schedule: optax.Schedule, config: OptimizerConfig) -> optax.GradientTransformation:
    """Creates Muon: orthogonalized Nesterov momentum for hidden convolution kernels, and AdamW for other parameters."""
    muon = optax.chain(
        optax.trace(config.momentum, nesterov=True),
        optax.stateless(lambda updates, params: _orthogonalize_updates(updates)),
        optax.add_decayed_weights(_get_weight_decay(config, 0.03)),
        optax.scale(config.muon_rate / config.learning_rate),
        optax.scale_by_learning_rate(schedule),
    )
    optimizers = {"muon": muon, "adam": create_adamw(schedule, config)}  # the keys are part of the checkpoint's paths
    select_partition = functools.partial(_select_muon_partition, bool(config.muon_stem))
    return optax.partition(optimizers, functools.partial(jax.tree.map_with_path, select_partition))


def _get_weight_decay(config: OptimizerConfig, default: float) -> float:
    return default if config.weight_decay is None else config.weight_decay


def _create_kernel_mask(params: Any) -> Any:
    """Returns the weight decay mask. It selects by name and not by rank, since a stacked norm's scale has two axes."""
    return jax.tree.map_with_path(lambda path, _: format_path(path[-1:]) == "kernel", params)


def _select_muon_partition(includes_stem: bool, path: jax.tree_util.KeyPath, leaf: Array) -> str:
    is_convolution_kernel = format_path(path[-1:]) == "kernel" and leaf.ndim > 2
    is_excluded = not includes_stem and "stem" in format_path(path).split("/")
    return "muon" if is_convolution_kernel and not is_excluded else "adam"


def _orthogonalize_updates(updates: Any) -> Any:
    """Orthogonalizes each layer's kernel as one matrix. Matrices of one shape are batched: a fabric has hundreds."""
    leaves, structure = jax.tree.flatten_with_path(updates)
    groups: dict[tuple[int, ...], dict[int, Array]] = defaultdict(dict)  # by matrix shape, and then by leaf index
    for index, (path, leaf) in enumerate(leaves):
        matrices = leaf.reshape(len(leaf) if is_stacked(format_path(path)) else 1, -1, leaf.shape[-1])
        groups[matrices.shape[1:]][index] = matrices
    results: dict[int, Array] = {}
    for group in groups.values():
        batch = _orthogonalize_matrices(jnp.concatenate(list(group.values())))
        results.update(zip(group, jax.lax.split(batch, list(map(len, group.values()))), strict=True))
    return jax.tree.unflatten(structure, [results[index].reshape(leaf.shape) for index, (_, leaf) in enumerate(leaves)])


def _orthogonalize_matrices(matrices: Float[Array, "count rows columns"]) -> Float[Array, "count rows columns"]:
    """Moves all singular values towards 1 by Newton-Schulz iteration. Zeros, as at masked kernel taps, stay zero."""
    if matrices.shape[1] < matrices.shape[2]:
        return _orthogonalize_matrices(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / (jnp.linalg.norm(matrices, axis=(1, 2), keepdims=True) + 1e-7)
    for _ in range(5):
        gram = x.mT @ x
        x = a * x + x @ (b * gram + c * gram @ gram)
    return jnp.where(matrices == 0, 0, x)


def create_edge_cost_penalty(fabric_spec: FabricSpec, schedule: optax.Schedule) -> optax.GradientTransformation:
    """Creates a group lasso on the edge kernels, weighted by their multiply-adds.

    Each step subtracts the value of `schedule` from the norm of the costliest kernel. The penalty is applied directly
    to the weights, because Muon and Adam would normalize away the gradient of a term in the loss.
    """
    costs: Counter[str] = Counter()
    for layer_group in fabric_spec.topology.layer_groups:
        for edge in layer_group.edges:
            kernel_path = f"{layer_group.name}/edges/{fabric_spec.get_weights_name(edge)}/kernel"
            costs[kernel_path] += fabric_spec.get_edge_geometry(edge).multiply_adds
    max_cost = max(costs.values())

    def add_penalty(
        updates: Params, state: optax.ScaleByScheduleState, params: Params
    ) -> tuple[Params, optax.OptState]:
        def shrink_kernel(path: jax.tree_util.KeyPath, update: Array, kernel: Array) -> Array:
            if not (cost := costs[format_path(path)]):
                return update
            norm = jnp.sqrt(jnp.square(kernel).sum(range(1, kernel.ndim), keepdims=True))
            fraction = schedule(state.count) * (cost / max_cost) / (norm + 1e-12)
            return update - kernel * jnp.minimum(fraction, _MAX_SHRINK_FRACTION)

        return jax.tree.map_with_path(shrink_kernel, updates, params), state._replace(count=state.count + 1)

    return optax.GradientTransformation(lambda _: optax.ScaleByScheduleState(jnp.zeros((), jnp.int32)), add_penalty)
