"""Hardware-dependent settings: the compute dtype, compiler options, device shardings and memory limits."""

import contextlib
import ctypes
import functools
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from cnf_jax.errors import UserError, require_choice

PRECISIONS = ("auto", "float32", "bfloat16")
BATCH_AXIS = "batch"
_MAX_CACHE_BYTES = 2**30
_ONEDNN_OPTION = "xla_cpu_experimental_onednn_custom_call"
_YNNPACK_OPTION = "xla_cpu_experimental_ynn_fusion_type"
_GPU_OPTIONS = {
    # A step is hundreds of short kernels. These launch them as one CUDA graph, in which independent ones overlap.
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONVOLUTION",
    "xla_gpu_graph_min_graph_size": 1,
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
    # Bit-exact resumption needs kernels without atomics, and the same kernels in every process, so autotuning is off.
    "xla_gpu_deterministic_ops": True,
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,  # without autotuning, cuBLAS has the better heuristics
}


class Execution(NamedTuple):
    """The result of `choose_execution`.

    Attributes:
        dtype: The compute dtype, for `create_model`.
        compiler_options: The XLA options for that dtype, for the outermost `jax.jit`.
    """

    dtype: Any
    compiler_options: dict[str, Any]


def choose_execution(precision: str = "auto") -> Execution:
    """Selects the dtype and compiler options that `train` and `predict` use on the default backend.

    Args:
        precision: "float32", "bfloat16", or "auto" for bfloat16 on hardware where it is faster.

    Returns:
        The named tuple `(dtype, compiler_options)`.

    Examples:
        >>> import cnf_jax, jax
        >>> dtype, compiler_options = cnf_jax.choose_execution("float32")
        >>> jax.jit(lambda x: 2 * x, compiler_options=compiler_options)(jax.numpy.ones((), dtype))
        Array(2., dtype=float32)
    """
    require_choice("precision", precision, PRECISIONS)
    if precision == "auto":
        precision = "bfloat16" if _has_fast_bfloat16() else "float32"
    options: dict[str, Any] = _GPU_OPTIONS if jax.default_backend() == "gpu" else {}
    if jax.default_backend() == "cpu":
        # oneDNN has the only bfloat16 convolutions; in float32, Eigen's are faster than YNNPACK's.
        use_onednn = precision == "bfloat16" and _has_fast_bfloat16()
        options = {_ONEDNN_OPTION: True} if use_onednn else {_YNNPACK_OPTION: "LIBRARY_FUSION_TYPE_REDUCE"}
        if use_onednn:
            # oneDNN sizes its scratch space for the thread count at compile time, and a cached program aborts with more
            # threads. To put that count in JAX's cache key, add it to an option that only splits code generation.
            options["xla_cpu_parallel_codegen_split_count"] = 31 + len(os.sched_getaffinity(0))
        options["xla_cpu_prefer_vector_width"] = 512  # no effect on a processor without such vectors
        if jax.__version_info__ < (0, 11):  # this pass removes the edges' optimization barriers before fusion runs
            options["xla_disable_hlo_passes"] = "cse_barrier_expander"
    if not _supports_options(**options):
        options = {name: value for name, value in options.items() if _supports_options(**{name: value})}
    return Execution(jnp.dtype(precision), dict(options))


@contextlib.contextmanager
def configure_tracing(dtype: Any, mesh: Mesh | AbstractMesh | None = None) -> Iterator[None]:
    """Configures JAX to trace a computation in `dtype` whose batch is sharded over `mesh`, from `get_shardings`.

    By default a GPU rounds the operands of a float32 product to TF32, and a TPU to bfloat16. Within this context they
    stay float32, unless the user has set `jax_default_matmul_precision`.
    """
    with contextlib.ExitStack() as stack:
        if jnp.dtype(dtype) == jnp.float32 and jax.config.jax_default_matmul_precision is None:  # type: ignore[attr-defined]
            stack.enter_context(jax.default_matmul_precision("highest"))
        if mesh is not None and mesh.size > 1:
            stack.enter_context(jax.sharding.use_abstract_mesh(mesh.abstract_mesh))
        yield


def materialize_on_cpu(tree: Any) -> Any:
    """Prevents XLA from fusing the arrays of `tree` into their consumers on a CPU. An accelerator gains by fusion."""
    return jax.lax.optimization_barrier(tree) if jax.default_backend() == "cpu" else tree


def count_batch_shards() -> int:
    """Returns the size of the automatic axis `BATCH_AXIS` of the current mesh, or 1 if there is none."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape[BATCH_AXIS] if BATCH_AXIS in mesh.auto_axes else 1


def enable_compilation_cache() -> None:
    """Enables JAX's persistent compilation cache, unless the user has configured or disabled it."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    if jax.__version_info__ < (0, 12) and _ONEDNN_OPTION in choose_execution().compiler_options:
        return  # jax 0.11 fails to serialize a program that calls oneDNN, and warns each time
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "cnf_jax", "compilations")
    try:
        cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:  # with a read-only home directory, run without the cache
        return
    jax.config.update("jax_compilation_cache_dir", str(cache_directory))
    jax.config.update("jax_compilation_cache_max_size", _MAX_CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.03)
    compilation_cache.reset_cache()  # JAX initializes the cache only at its first compilation


def compile_ahead(function: Any, *arguments: Any) -> None:
    """Compiles the jitted `function` for `arguments`, and releases the compiler's memory (up to 600 MiB) to the OS."""
    function.lower(*arguments).compile()
    if platform.libc_ver()[0] == "glibc":  # malloc retains freed memory, which a step's large arrays cannot reuse
        ctypes.CDLL(None).malloc_trim(0)


def get_shardings(local: bool = False) -> tuple[NamedSharding, NamedSharding]:
    """Returns the replicated and the batch sharding over the devices of all hosts, or of this host if `local`.

    Batch shards are ordered by host index, which on a TPU pod differs from the order of the devices.
    """
    devices = jax.local_devices() if local else sorted(jax.devices(), key=lambda device: device.process_index)
    mesh = Mesh(devices, (BATCH_AXIS,), axis_types=(AxisType.Auto,))
    return NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec(BATCH_AXIS))


def put_on_devices(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
    """Shards `array`, which must be equal on all hosts. `jax.device_put` would transfer it to check that."""
    if sharding.is_fully_addressable:
        return jax.device_put(array, sharding)
    return jax.make_array_from_callback(array.shape, sharding, lambda index: np.asarray(array[index]))


def get_host_device() -> jax.Device:
    """Returns this host's CPU, or its first device if JAX_PLATFORMS excludes the CPU."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return jax.local_devices()[0]


def get_device_memory() -> int:
    """Returns the memory limit of one device in bytes. For a CPU, that is the lower of the RAM and the cgroup limit."""
    statistics = jax.local_devices()[0].memory_stats() or {}
    cgroup_file = Path("/sys/fs/cgroup/memory.max")
    limit = cgroup_file.read_text().strip() if cgroup_file.exists() else "max"
    return statistics.get("bytes_limit") or min(psutil.virtual_memory().total, int(limit) if limit.isdigit() else 2**63)


def require_memory(required_bytes: int, operation: str, advice: str) -> None:
    if required_bytes > (device_bytes := get_device_memory()):
        sizes = f"at least {required_bytes / 2**30:,.1f} GiB, and the device has {device_bytes / 2**30:,.1f} GiB"
        raise UserError(f"{operation} needs {sizes}. {advice}")


@functools.cache
def _has_fast_bfloat16() -> bool:
    device = jax.local_devices()[0]
    if device.platform == "gpu":
        return not getattr(device, "compute_capability", "").startswith(("5.", "6.", "7."))  # before Ampere
    if device.platform != "cpu":
        return device.platform == "tpu"
    cpuinfo = Path("/proc/cpuinfo")
    has_instructions = cpuinfo.exists() and not {"avx512_bf16", "amx_bf16"}.isdisjoint(cpuinfo.read_text().split())
    return has_instructions and _can_use_onednn()


def _can_use_onednn() -> bool:
    """Compiles a convolution and checks that it calls oneDNN. Some XLA releases accept the option and ignore it."""
    if not _supports_options(**{_ONEDNN_OPTION: True}):
        return False
    layout = ("NHWC", "HWIO", "NHWC")
    convolve = functools.partial(
        jax.lax.conv_general_dilated, window_strides=(1, 1), padding="SAME", dimension_numbers=layout
    )
    operands = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(8, 32, 32, 16), (3, 3, 16, 16)])
    compiled = jax.jit(convolve).lower(*operands).compile({_ONEDNN_OPTION: True})
    return "__onednn$convolution" in (compiled.as_text() or "")


@functools.cache
def _supports_options(**options: Any) -> bool:
    """Returns whether XLA accepts the compiler `options`. They are experimental, so a later release may remove them."""
    try:
        jax.jit(lambda: None).lower().compile(options)
    except jax.errors.JaxRuntimeError:
        return False
    return True
