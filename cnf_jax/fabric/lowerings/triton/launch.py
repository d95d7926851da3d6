"""Launches a Triton kernel from JAX: through jax-triton on a GPU, or under Triton's interpreter on a CPU."""

import functools
import importlib.util
import os
import threading
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

_INTERPRETER_LOCK = threading.Lock()  # the interpreter patches global state, and each CPU device has its own thread
_DEFAULT_COMPUTE_CAPABILITY = 90  # for lowering on a machine without a GPU


def is_interpreted() -> bool:
    """Returns whether TRITON_INTERPRET has a value that Triton reads as true."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def is_installed() -> bool:
    """Returns whether the packages of the `cuda` extra are installed."""
    return all(map(importlib.util.find_spec, ("triton", "jax_triton")))


def get_compute_capability() -> int:
    """Returns the first local device's compute capability in Triton's encoding: 90 for an H100."""
    device = jax.local_devices()[0]
    if device.platform != "gpu":
        return _DEFAULT_COMPUTE_CAPABILITY
    digits = str(getattr(device, "compute_capability", "")).replace(".", "")
    return int(digits) if digits.isdigit() else 0  # an AMD GPU reports an architecture name


def launch_kernel(kernel: Any, program_count: int, inputs: tuple, output_types: tuple, **options: Any) -> tuple:
    """Calls `kernel(*inputs, *outputs, **options)`, and returns the outputs.

    An entry of `inputs` is an array or a tuple of arrays, and an entry of `output_types` is a
    `jax.ShapeDtypeStruct` or a tuple of them. `options` holds the constexpr parameters, `num_warps` and `num_stages`.
    """
    run = _run_on_cpu if is_interpreted() else _run_on_gpu
    call = functools.partial(run, kernel, program_count, output_types, options)
    return jax.custom_batching.sequential_vmap(call)(*jax.tree.map(jnp.asarray, inputs))


def _run_on_gpu(kernel: Any, program_count: int, output_types: tuple, options: dict[str, Any], *inputs: Any) -> tuple:
    import jax_triton

    # jax-triton passes each output as a separate parameter, so a tuple of outputs must be a tuple of references.
    outputs = jax.tree.map(lambda struct: jax.new_ref(jax.lax.empty(struct.shape, struct.dtype)), output_types)
    jax_triton.triton_call(
        *inputs, *outputs, kernel=kernel, out_type=(), grid=program_count, name=kernel.__name__,
        compute_capability=get_compute_capability(), **options,
    )  # fmt: skip
    return jax.tree.map(jax.freeze, outputs)


def _run_on_cpu(kernel: Any, program_count: int, output_types: tuple, options: dict[str, Any], *inputs: Any) -> tuple:
    def run_kernel(*arrays: Any) -> tuple:
        # The interpreter has no bfloat16 arithmetic. NaN exposes any output value that the kernel does not write.
        arrays = jax.tree.map(lambda x: np.array(x, np.int32 if x.dtype == np.int32 else np.float32), arrays)
        outputs = jax.tree.map(lambda struct: np.full(struct.shape, np.nan, np.float32), output_types)
        with _INTERPRETER_LOCK:
            kernel[(program_count,)](*jax.tree.map(_HostBuffer, (*arrays, *outputs)), **options)
        return jax.tree.map(lambda output, struct: output.astype(struct.dtype), outputs, output_types)

    return jax.pure_callback(run_kernel, output_types, *inputs)


class _HostBuffer:
    """A NumPy array with the part of `torch.Tensor` that the interpreter calls. Its copies to the host are no-ops."""

    def __init__(self, array: np.ndarray) -> None:
        self._array, self.dtype = array, array.dtype.name

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def _return_self(self, *arguments: Any, **keywords: Any) -> Self:
        return self

    untyped_storage = cpu = new_empty = set_ = storage_offset = size = stride = copy_ = _return_self
