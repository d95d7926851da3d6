"""The PyTorch jobs. On a GPU, `mode` is "eager", "graphed" (a CUDA graph) or "compiled" (torch.compile in a graph)."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from experiments import torch_backbones
from experiments.benchmarks import cases, jobs
from experiments.benchmarks.cases import Workload
from experiments.benchmarks.jobs import Job, create_random_examples, create_sampler
from experiments.torch_fabric import Fabric

ON_GPU = torch.cuda.is_available()
DEVICE, PLATFORM = ("cuda", "gpu") if ON_GPU else ("cpu", "cpu")
CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}  # by rank; there is no 1-D format

torch.manual_seed(0)
torch.backends.cudnn.benchmark = True
torch.set_float32_matmul_precision("high" if ON_GPU else "highest")  # TensorFloat-32, as in JAX
if ON_GPU:
    torch.set_num_threads(1)  # the host only initializes weights, while other processes compile


def create_training_job(workload: Workload, dtype: str, grouped: bool = False, mode: str = "eager") -> Job:
    model = _move_to_device(_create_model(workload, grouped), workload)
    examples = create_random_examples(workload, workload.batch_size)
    raw_inputs, labels = (torch.from_numpy(column).to(DEVICE) for column in examples.values())
    x, labels = _normalize_inputs(raw_inputs), labels.long()
    kernels = {"params": [weight for weight in model.parameters() if weight.ndim > 1]}
    vectors = {"params": [weight for weight in model.parameters() if weight.ndim == 1], "weight_decay": 0}
    optimizer = torch.optim.SGD(
        [kernels, vectors], cases.LEARNING_RATE, cases.MOMENTUM, weight_decay=cases.WEIGHT_DECAY, fused=True
    )

    def compute_loss() -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == "bfloat16", cache_enabled=False):
            return torch.nn.functional.cross_entropy(model(x), labels, label_smoothing=cases.LABEL_SMOOTHING)

    forward = _compile_ahead(compute_loss) if mode == "compiled" else compute_loss

    def train_step() -> None:
        optimizer.zero_grad()
        forward().backward()
        optimizer.step()

    run_step, autotune = _create_launcher(train_step, mode)
    return Job(_create_call_sampler(run_step), _create_metadata(dtype), autotune=autotune)


def create_inference_job(
    workload: Workload, dtype: str, grouped: bool = False, mode: str = "eager", chunk_size: int | None = None
) -> Job:
    model = _move_to_device(_create_model(workload, grouped).fold_norms(), workload).to(getattr(torch, dtype))
    raw_inputs = create_random_examples(workload, workload.batch_size)["input"]
    input_buffer = torch.from_numpy(raw_inputs).to(DEVICE)  # a CUDA graph reads from a fixed address

    def compute_probabilities() -> Tensor:
        chunks = input_buffer.split(chunk_size or workload.batch_size)
        logits = [model(_normalize_inputs(inputs).to(getattr(torch, dtype))) for inputs in chunks]
        return torch.cat(logits).movedim(1, -1).float().softmax(-1)

    with torch.inference_mode():  # compiled code is specialized to this mode, so every call must use it
        forward = _compile_ahead(compute_probabilities) if mode == "compiled" else compute_probabilities
    forward, autotune = _create_launcher(torch.inference_mode()(forward), mode)

    @torch.inference_mode()
    def predict() -> np.ndarray:
        if ON_GPU:
            input_buffer.copy_(torch.from_numpy(raw_inputs))
        return forward().cpu().numpy()

    return Job(_create_call_sampler(predict), _create_metadata(dtype), autotune=autotune)


def create_memory_job(workload: Workload, dtype: str) -> Job:
    get_peak_bytes = torch.cuda.max_memory_allocated if ON_GPU else jobs.get_peak_resident_bytes
    torch.backends.cudnn.benchmark = False  # cuDNN's autotuning allocates workspaces that training does not need
    torch.optim.SGD([torch.zeros(1)], fused=True)  # triggers the optimizer's lazy imports, to exclude their memory
    return jobs.wrap_in_memory_job(lambda: create_training_job(workload, dtype), get_peak_bytes)


def create_matmul_job(workload: Workload) -> Job:
    size = jobs.ACCELERATOR_MATMUL_SIZE if ON_GPU else jobs.CPU_MATMUL_SIZE
    matrices = [torch.randn(size, size, device=DEVICE).to(dtype) for dtype in (torch.bfloat16, torch.float32)]
    samplers = [_create_call_sampler(lambda matrix=matrix: matrix @ matrix) for matrix in matrices]
    metadata = {"platform": PLATFORM, "flops": 2 * size**3, "versions": jobs.get_versions("torch")}
    return Job(lambda: min(sample() for sample in samplers), metadata)


def _create_model(workload: Workload, grouped: bool) -> nn.Module:
    if not workload.model.startswith("fabric"):
        return torch_backbones.create_model(
            workload.model, workload.input_shape, cases.CLASS_COUNT, **workload.model_options
        )
    model_class = Fabric if workload.model == "fabric" else torch_backbones.FabricStates
    model = model_class(workload.input_shape, num_classes=cases.CLASS_COUNT, **workload.model_options)
    return model.group_edges() if grouped else model


def _move_to_device(model: nn.Module, workload: Workload) -> nn.Module:
    memory_format = CHANNELS_LAST.get(len(workload.size))
    return model.to(DEVICE, memory_format=memory_format) if memory_format else model.to(DEVICE)


def _normalize_inputs(raw_inputs: Tensor) -> Tensor:
    """Returns [batch, channels, *size] as a view, so the memory layout stays channels-last."""
    return raw_inputs.float().sub_(cases.PIXEL_MEAN).div_(cases.PIXEL_STD).movedim(-1, 1)


def _create_call_sampler(function: Callable[[], object]) -> Callable[[], float]:
    def run_calls(repeat_count: int) -> None:
        for _ in range(repeat_count):
            function()
        if ON_GPU:
            torch.cuda.synchronize()

    return create_sampler(run_calls)


class _ExecutionSkipped(Exception):
    """Raised to exit a compiled function before its first kernel is launched."""


def _compile_ahead(function: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Returns `torch.compile(function)`, with the forward and backward passes already compiled, but not executed.

    cuDNN and Inductor time their candidate kernels in the first execution and keep the fastest, so that execution has
    to wait until no other process uses the GPU.
    """
    from torch._dynamo import lookup_backend
    from torch._functorch import config

    skip_execution = True

    def compile_graph(graph: torch.fx.GraphModule, example_inputs: list[Tensor]) -> Callable[..., Any]:
        compiled_graph = lookup_backend("inductor")(graph, example_inputs)

        def run_graph(*inputs: Tensor) -> Any:
            if skip_execution:
                raise _ExecutionSkipped
            return compiled_graph(*inputs)

        return run_graph

    compiled_function = torch.compile(function, backend=compile_graph)
    with config.patch(force_non_lazy_backward_lowering=True), contextlib.suppress(_ExecutionSkipped):
        compiled_function()
    skip_execution = False
    return compiled_function


def _create_launcher(function: Callable[[], Any], mode: str) -> tuple[Callable[[], Any], Callable[[], dict] | None]:
    """Returns a callable that runs `function` in `mode`, and the `Job.autotune` that must precede it.

    A CUDA graph contains all of `function`, including the optimizer. It is captured at the first launch, not in
    `autotune`, so that a waiting process holds no activations. On a CPU, `function` is returned unchanged.
    """
    if mode == "eager" or not ON_GPU:
        return function, None
    graph, stream, outputs = torch.cuda.CUDAGraph(), torch.cuda.Stream(), []

    def autotune() -> dict[str, Any]:
        free_bytes, _ = torch.cuda.mem_get_info()  # cuDNN skips the algorithms whose workspace does not fit
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(3):  # autotuning and the optimizer's allocations must finish before the capture
                function()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return {"autotune_free_bytes": free_bytes}

    def replay_graph() -> Any:
        if not outputs:
            with torch.cuda.graph(graph, stream=stream):
                outputs.append(function())
        graph.replay()
        return outputs[0]

    return replay_graph, autotune


def _create_metadata(dtype: str) -> dict[str, Any]:
    return {"framework": "torch", "platform": PLATFORM, "dtype": dtype}
