"""Defines the variants that each kind of case compares. A variant is one implementation with one set of options."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from experiments.benchmarks.cases import COLD_START, Case

BASELINE_LAYER_COUNT = 4  # of the model that a "compile" case is compared with
CPU_CHUNK_SIZE = 64  # the number of examples whose feature maps fit in the CPU cache
GPU_DISPATCH_SECONDS = 0.3  # shorter than in `cnf_jax.train`, so that a sample fits in a time slice of `--gpu`


class Variant(NamedTuple):
    job_factory: str  # "module:function"; the function is called with the workload and `options`
    options: dict[str, Any]
    role: str = "ours"  # "ours" is compared with the best "peer" or the "baseline"; an "extra" is only reported
    single_sample: bool = False  # the measurement cannot be repeated, or is too slow to repeat

    @property
    def uses_torch_compile(self) -> bool:
        return self.options.get("mode") == "compiled"

    @property
    def preparation_priority(self) -> int:
        """The start order, lowest first: slow compilations, then the other peers and baselines, then the extras."""
        return 0 if self.uses_torch_compile or self.role == "ours" else 2 if self.role == "extra" else 1


class VariantConfig(NamedTuple):
    """The hardware properties and flags that select the variants of a case."""

    on_cpu: bool
    dtype: str  # the result of `cnf_jax.choose_execution` on this device
    lowerings: Sequence[str] = ()
    use_torch_compile: bool = True
    is_gpu_suite: bool = False  # the only peers are PyTorch's CUDA graphs, with masked sparse edges


Variants = dict[str, Variant]  # by name; the names are keys in the results file

PEAK_FLOPS_VARIANTS = {
    "JAX": Variant("jax_jobs:create_matmul_job", {}),
    "PyTorch": Variant("torch_jobs:create_matmul_job", {}),
}
_JAX_TRAINING, _JAX_INFERENCE = "jax_jobs:create_training_job", "jax_jobs:create_inference_job"
_TORCH_TRAINING, _TORCH_INFERENCE = "torch_jobs:create_training_job", "torch_jobs:create_inference_job"
_JAX_USER_STEP = "jax_jobs:create_user_step_job"


def create_training_variants(case: Case, config: VariantConfig) -> Variants:
    if config.is_gpu_suite:
        variants = _create_cnf_jax_variants(_JAX_TRAINING, config, dispatch_seconds=GPU_DISPATCH_SECONDS)
        variants["cnf_jax"].options["load_kernels"] = True  # with the extras too, device memory would run out
        return variants | _create_cuda_graph_peers(_TORCH_TRAINING, config)
    variants = _create_cnf_jax_variants(_JAX_TRAINING, config)
    if case.include_user_step:
        variants["own jit, choose_execution"] = Variant(_JAX_USER_STEP, {"choose_execution": True}, "extra")
        variants["own jit, float32"] = Variant(_JAX_USER_STEP, {"choose_execution": False}, "extra")
    variants |= _create_uncompiled_peers(_TORCH_TRAINING, case, config)
    if case.include_plain_jax_on_cpu or not config.on_cpu:
        options = {"choose_execution": not config.on_cpu, "lowering": "reference"}  # bfloat16 on an accelerator
        variants["plain JAX"] = Variant(_JAX_USER_STEP, options, "peer")
    return variants | _create_compiled_peers(_TORCH_TRAINING, case, config)


def create_inference_variants(case: Case, config: VariantConfig) -> Variants:
    variants = _create_cnf_jax_variants(_JAX_INFERENCE, config)
    if config.is_gpu_suite:
        return variants | _create_cuda_graph_peers(_TORCH_INFERENCE, config)
    peers = _create_uncompiled_peers(_TORCH_INFERENCE, case, config)
    if not config.on_cpu:
        peers["plain JAX"] = Variant(_JAX_INFERENCE, {"lowering": "reference"}, "peer")
    elif case.workload.batch_size > CPU_CHUNK_SIZE:
        peers |= {
            f"{name}, in chunks": peer._replace(options=peer.options | {"chunk_size": CPU_CHUNK_SIZE})
            for name, peer in peers.items()
            if peer.options["dtype"] == config.dtype
        }
    return variants | peers | _create_compiled_peers(_TORCH_INFERENCE, case, config)


def create_compilation_variants(case: Case, config: VariantConfig) -> Variants:
    variant = Variant("jax_jobs:create_compilation_job", {})
    baseline = variant._replace(options={"layers": BASELINE_LAYER_COUNT}, role="baseline")
    return {f"cnf_jax, L{case.workload.layers}": variant, f"shallow, L{BASELINE_LAYER_COUNT}": baseline}


def create_startup_variants(case: Case, config: VariantConfig) -> Variants:
    variant = Variant("end_to_end_jobs:create_startup_job", {}, single_sample=True)
    return {COLD_START: variant._replace(role="extra"), "second start": variant}  # they share a compilation cache


def create_epoch_variants(case: Case, config: VariantConfig) -> Variants:
    variant = Variant("end_to_end_jobs:create_epoch_job", {}, single_sample=True)
    return {"bare step": Variant(_JAX_TRAINING, {}, "baseline"), "step of an epoch": variant}


def create_memory_variants(case: Case, config: VariantConfig) -> Variants:
    variant = Variant("jax_jobs:create_memory_job", {"remat": True}, single_sample=True)
    peer = Variant("torch_jobs:create_memory_job", {"dtype": config.dtype}, "peer", single_sample=True)
    return {"cnf_jax, remat": variant, f"PyTorch {config.dtype}": peer}


def create_states_variants(case: Case, config: VariantConfig) -> Variants:
    base_name = case.workload.model.removesuffix("_states")
    roles = {f"{base_name}_states": "ours", base_name: "baseline"}
    return {name: Variant(_JAX_TRAINING, {"name": name}, role) for name, role in roles.items()}


VARIANT_FACTORIES = {  # by `Case.measure`
    "train": create_training_variants,
    "infer": create_inference_variants,
    "compile": create_compilation_variants,
    "start": create_startup_variants,
    "epoch": create_epoch_variants,
    "memory": create_memory_variants,
    "states": create_states_variants,
}


def _create_cnf_jax_variants(factory: str, config: VariantConfig, **options: Any) -> Variants:
    extras = {f"cnf_jax, {name}": Variant(factory, options | {"lowering": name}, "extra") for name in config.lowerings}
    return {"cnf_jax": Variant(factory, options)} | extras


def _create_cuda_graph_peers(factory: str, config: VariantConfig) -> Variants:
    dtype, modes = config.dtype, ["compiled", "graphed"] if config.use_torch_compile else ["graphed"]
    return {f"PyTorch {dtype} {mode}": Variant(factory, {"dtype": dtype, "mode": mode}, "peer") for mode in modes}


def _create_uncompiled_peers(factory: str, case: Case, config: VariantConfig) -> Variants:
    peers = _create_peers(factory, case, dtype="bfloat16") | _create_peers(factory, case, dtype="float32")
    return peers if config.on_cpu else peers | _create_peers(factory, case, dtype=config.dtype, mode="graphed")


def _create_compiled_peers(factory: str, case: Case, config: VariantConfig) -> Variants:
    """Returns no peer on a CPU, where `torch.compile` takes minutes and is no faster than eager mode."""
    is_enabled = config.use_torch_compile and not config.on_cpu
    return _create_peers(factory, case, dtype=config.dtype, mode="compiled") if is_enabled else {}


def _create_peers(factory: str, case: Case, **options: str) -> Variants:
    """Returns one PyTorch peer with `options`, or a masked and a grouped one if the fabric of `case` is sparse."""
    name = " ".join(["PyTorch", *options.values()])
    suffixes = {False: " masked", True: " grouped"} if case.workload.connectivity == "sparse" else {False: ""}
    return {name + text: Variant(factory, options | {"grouped": grouped}, "peer") for grouped, text in suffixes.items()}
