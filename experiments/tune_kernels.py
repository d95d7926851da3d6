"""Times the Triton kernels with alternative block sizes, and with those that `tiling.py` chooses.

    python experiments/tune_kernels.py --output=tuning.json
    python experiments/tune_kernels.py --cases 'dense-c128/*' --processes=8

It needs a GPU and PyTorch. The candidates compile in parallel, and are timed one at a time.
"""

import argparse
import functools
import itertools
import json
import multiprocessing
import os
import sys
import tempfile
from collections import defaultdict
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs without installing the package
os.environ["JAX_PLATFORMS"] = "cpu"  # JAX only traces here; PyTorch uses the GPU

import jax
import jax.numpy as jnp
import numpy as np
from filelock import FileLock

import cnf_jax
from cnf_jax.fabric.lowerings.triton import block_sizes, operations
from cnf_jax.fabric.lowerings.triton.block_sizes import Tiling
from cnf_jax.fabric.lowerings.triton.stages import Stage, split_into_stages
from experiments.kernel_launches import Launch, record_launches

REPEAT_COUNT = 10


class Workload(NamedTuple):
    options: dict[str, Any]
    column_counts: tuple[int, ...]  # the candidates for `block_n`
    shape: tuple[int, ...] = (64, 32, 32, 3)
    layer_group_index: int = 1
    stage_index: int = 0


WORKLOADS = {
    "dense-c32": Workload({"channels": 32}, (32,)),
    "dense-c64": Workload({"channels": 64}, (64,)),
    "dense-c128": Workload({"channels": 128}, (128,)),
    "dense-c256": Workload({"channels": 256, "scales": 3}, (128, 256), (512, 16, 16, 3)),
    "sparse-c256": Workload({"channels": 256, "connectivity": "sparse"}, (32, 64)),
    "segmentation": Workload({"channels": 16}, (16,), (8, 250, 250, 3)),
    "batch-1": Workload({"channels": 64}, (16, 32), (1, 32, 32, 3)),
    "inner-edge": Workload({"channels": 128}, (16, 64), layer_group_index=0, stage_index=3),
}
# (block_m, block_k, num_warps, num_stages)
SCHEDULES = [
    (64, 64, 4, 3), (64, 128, 4, 3), (64, 256, 4, 3), (128, 32, 4, 4), (128, 64, 4, 1), (128, 64, 4, 2),
    (128, 64, 4, 3), (128, 64, 8, 3), (128, 64, 8, 4), (256, 32, 4, 3), (256, 32, 8, 4),
    (256, 64, 8, 3), (256, 64, 8, 4),
]  # fmt: skip
PROGRAM_COUNTS = (264, 528, 1056)  # of the weight gradient


def list_candidates(case: str) -> list[tuple[str, Tiling | None]]:
    """Returns the tilings of `case` that fit in registers and shared memory. None is the default of `tiling.py`."""
    tilings = (
        Tiling(block_m, block_n, block_k, warps, stages)
        for block_n, (block_m, block_k, warps, stages) in itertools.product(
            WORKLOADS[case.split("/")[0]].column_counts, SCHEDULES
        )
        if block_m * block_n <= 4096 * warps and 2 * stages * block_k * (block_m + block_n) <= 227 * 1024
    )
    return [(case, candidate) for candidate in (None, *tilings)]


def record_case(case: str, candidate: Tiling | None, program_count: int) -> list[Launch]:
    name, operation = case.split("/")
    workload = WORKLOADS[name]
    fabric_spec = cnf_jax.create_model("fabric", **workload.options).create_fabric_spec(workload.shape[1:])
    layer_group = fabric_spec.topology.layer_groups[workload.layer_group_index]
    stage = split_into_stages(fabric_spec, layer_group)[workload.stage_index]
    function = functools.partial(apply_operation, operation, stage, workload.shape[0])
    if candidate is None:
        return record_launches(function)
    with mock.patch.multiple(
        block_sizes,
        choose_convolution_tiling=lambda *_: candidate,
        choose_weight_gradient_tiling=lambda edges, batch, _: block_sizes.split_rows(
            candidate, edges, batch, program_count
        ),
    ):
        return record_launches(function)


def apply_operation(operation: str, stage: Stage, batch_size: int) -> Any:
    def create_feature_maps(shapes: dict[int, Any]) -> list[jax.Array]:
        return [jnp.zeros((batch_size, *size, width), jnp.bfloat16) for _, (size, width) in sorted(shapes.items())]

    sources = create_feature_maps({edge.source_index: edge.source for edge in stage.connections})
    targets = create_feature_maps({edge.target_index: edge.target for edge in stage.connections})
    if operation == "weight_gradient":
        return operations.compute_weight_gradient(stage.connections, sources, targets)
    return operations.convolve("moments", stage.connections, sources, jnp.zeros(stage.weight_count, jnp.bfloat16), {})


def time_launches(launches: list[Launch], lock_file: Path) -> float:
    """Returns the median time of `launches` in microseconds, on random data, from replays of a CUDA graph."""
    import torch

    def get_dtype(array: Any) -> torch.dtype:
        return getattr(torch, array.dtype.name)

    def create_tensor(array: Any) -> torch.Tensor:
        if isinstance(array, np.ndarray):  # an index table
            return torch.tensor(array).cuda()
        return torch.randn(array.shape, dtype=get_dtype(array), device="cuda")

    for launch in launches:
        placeholders = jax.tree.map(lambda x: torch.empty(8, dtype=get_dtype(x), device="cuda"), launch.arguments)
        launch.kernel.warmup(*placeholders, grid=(1,), **launch.options).run  # noqa: B018 (`run` builds the launcher)
    with FileLock(lock_file):
        tensors = [jax.tree.map(create_tensor, launch.arguments) for launch in launches]
        graph, times = torch.cuda.CUDAGraph(), []
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            for launch, arguments in [*zip(launches, tensors, strict=True)] * REPEAT_COUNT:
                launch.kernel[(launch.program_count,)](*arguments, **launch.options)
            graph.capture_end()
        for _ in range(5):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(1000 * start.elapsed_time(end) / REPEAT_COUNT)
    return round(float(np.median(times)), 1)


def measure_candidate(lock_file: Path, task: tuple[str, Tiling | None]) -> tuple[str, dict[str, float]]:
    case, candidate = task
    if candidate is None:
        return case, {"default": time_launches(record_case(case, None, 0), lock_file)}
    label = "m{} n{} k{} warps{} stages{}".format(*candidate)
    counts = {f"{label} programs{count}": count for count in PROGRAM_COUNTS} if "gradient" in case else {label: 0}
    try:
        return case, {name: time_launches(record_case(case, candidate, n), lock_file) for name, n in counts.items()}
    except Exception as error:  # a candidate may exceed the GPU's resources
        print(f"{case}, {label}: {error!r:.200}", file=sys.stderr)
        return case, {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    cases = [f"{name}/{operation}" for operation in ("forward", "weight_gradient") for name in WORKLOADS]
    parser.add_argument("--cases", nargs="+", default=["*"], metavar="GLOB", help=f"of {', '.join(cases)}")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--output", type=Path, default=Path("tuning.json"), help="rewritten after each candidate")
    flags = parser.parse_args()
    selected_cases = [case for case in cases if any(fnmatch(case, pattern) for pattern in flags.cases)]
    results: dict[str, dict[str, float]] = defaultdict(dict)
    with tempfile.TemporaryDirectory() as directory, multiprocessing.get_context("spawn").Pool(flags.processes) as pool:
        measure = functools.partial(measure_candidate, Path(directory, "gpu.lock"))
        for case, times in pool.imap_unordered(measure, itertools.chain(*map(list_candidates, selected_cases))):
            results[case] |= times
            flags.output.write_text(json.dumps(results, indent=1) + "\n")
    for case, times in results.items():
        fastest_label = min(times, key=times.get)
        print(f"{case}: {times['default']} µs by default, and {times[fastest_label]} µs with {fastest_label}")


if __name__ == "__main__":
    main()
