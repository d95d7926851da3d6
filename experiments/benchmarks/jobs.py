"""Defines `Job`, and the utilities that the JAX and PyTorch jobs share."""

import platform
import resource
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np

from experiments.benchmarks.cases import CLASS_COUNT, Workload

MAX_REPEAT_COUNT = 128  # per sample; the training loop has the same limit per dispatch
CPU_MATMUL_SIZE, ACCELERATOR_MATMUL_SIZE = 2048, 8192  # square matrices of these sizes reach the peak FLOP/s


class Job(NamedTuple):
    """One variant's measurement. `autotune` has exclusive use of the device, and `sample` also of the CPU cores."""

    sample: Callable[[], float]  # returns seconds, or bytes for a "memory" case
    metadata: dict[str, Any]  # copied to the results file
    needs_warm_up: bool = True
    autotune: Callable[[], dict[str, Any]] | None = None  # runs once before the first sample; returns more metadata


def create_sampler(run: Callable[[int], object], sample_seconds: float = 0.2) -> Callable[[], float]:
    """Returns a function that calls `run(repeat_count)` and returns the seconds per repeat.

    `repeat_count` adapts so that a call takes about `sample_seconds`. `run` must synchronize only at its end.
    """
    repeat_count = 1

    def sample() -> float:
        nonlocal repeat_count
        start_time = time.perf_counter()
        run(repeat_count)
        seconds_per_repeat = (time.perf_counter() - start_time) / repeat_count
        repeat_count = max(1, min(MAX_REPEAT_COUNT, int(sample_seconds / seconds_per_repeat)))
        return seconds_per_repeat

    return sample


def wrap_in_memory_job(create_job: Callable[[], Job], get_peak_bytes: Callable[[], int]) -> Job:
    """Returns a job that measures how much creating and running the job of `create_job` raises the peak memory."""
    idle_bytes, job = get_peak_bytes(), create_job()

    def sample() -> float:
        job.sample()
        return get_peak_bytes() - idle_bytes

    return Job(sample, job.metadata, needs_warm_up=False)


def create_random_examples(workload: Workload, count: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    inputs = rng.integers(256, size=(count, *workload.input_shape), dtype=np.uint8)
    targets = rng.integers(CLASS_COUNT, size=(count, *workload.label_shape), dtype=np.int8)
    return {"input": inputs, "mask" if workload.label_shape else "label": targets}


def get_peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def get_versions(*packages: str) -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in packages}
