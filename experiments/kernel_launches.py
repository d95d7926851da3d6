"""Records the Triton launches of a fabric without running them, and compiles a launch for any GPU."""

from typing import Any, NamedTuple
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import triton
from triton.backends.compiler import GPUTarget

from cnf_jax.fabric.lowerings.triton import launch
from cnf_jax.models.summary import get_variable_shapes

_POINTER_TYPES = {"bfloat16": "*bf16", "float32": "*fp32", "int32": "*i32"}


class Launch(NamedTuple):
    kernel: Any
    program_count: int
    arguments: tuple  # inputs, then outputs: NumPy tables, `jax.ShapeDtypeStruct`, tuples of those, or None
    options: dict[str, Any]


def record_launches(function: Any, *arguments: Any) -> list[Launch]:
    """Returns the launches that occur while tracing `function(*arguments)`. A scanned layer is recorded once."""
    launches = []

    def record_launch(kernel: Any, program_count: int, inputs: tuple, output_types: tuple, **options: Any) -> tuple:
        args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, jax.Array) else x, inputs)
        launches.append(Launch(kernel, program_count, (*args, *output_types), options))
        return jax.tree.map(lambda output_type: jnp.zeros(output_type.shape, output_type.dtype), output_types)

    with mock.patch.multiple(launch, launch_kernel=record_launch, is_installed=lambda: True):
        jax.eval_shape(lambda *operands: function(*operands), *arguments)
    return launches


def record_model_launches(
    model: nn.Module, shape: tuple[int, ...], train: bool, compute_capability: int
) -> list[Launch]:
    """Returns the GPU launches of a forward pass on inputs of `shape`, and of the backward pass if `train` is set."""
    variables = get_variable_shapes(model.clone(lowering="reference"), shape[1:])
    x = jax.ShapeDtypeStruct(shape, "float32")

    def compute_loss(variables: Any, x: jax.Array) -> jax.Array:
        logits, _ = model.clone(lowering="triton").apply(variables, x, train, mutable=["batch_stats"])
        return logits.sum()

    jax.clear_caches()  # a cached trace would skip its launches, and traces of the mock must not be reused
    try:
        with (
            mock.patch.object(jax, "default_backend", lambda: "gpu"),
            mock.patch.object(launch, "get_compute_capability", lambda: compute_capability),
        ):
            return record_launches(jax.grad(compute_loss) if train else compute_loss, variables, x)
    finally:
        jax.clear_caches()


def compile_launch(recorded_launch: Launch, compute_capability: int) -> Any:
    """Returns Triton's `CompiledKernel`, for pointers aligned to 16 bytes as XLA's are."""
    names, options = recorded_launch.kernel.arg_names, dict(recorded_launch.options)
    compiler_options = {name: options.pop(name) for name in ("num_warps", "num_stages") if name in options}
    types = jax.tree.map(lambda array: _POINTER_TYPES[array.dtype.name], recorded_launch.arguments)
    constants = options | {name: None for name, pointer in zip(names, types, strict=False) if pointer is None}
    signature = dict(zip(names, types, strict=False)) | dict.fromkeys(constants, "constexpr")
    alignments = {
        tuple(key.idx for key in path): [["tt.divisibility", 16]] for path, _ in jax.tree.leaves_with_path(types)
    }
    source = triton.compiler.ASTSource(recorded_launch.kernel, signature, constants, alignments)
    return triton.compile(source, GPUTarget("cuda", compute_capability, 32), compiler_options)
