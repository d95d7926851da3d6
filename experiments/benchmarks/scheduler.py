"""Starts one worker process per variant, compiles them in parallel, and then times them one at a time.

A worker acts only on a request, so this module alone decides what runs concurrently, and no lock is needed.
"""

import contextlib
import json
import math
import os
import re
import select
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from experiments.benchmarks.cases import OUT_OF_TIME, Workload
from experiments.benchmarks.variants import Variant, Variants

ROOT = Path(__file__).resolve().parents[2]
JOB_PREFIX = f"{__package__}."  # of the module name in `Variant.job_factory`
# A peer is stopped when its median exceeds the best peer's by MAX_SLOWDOWN, or by MAX_EARLY_SLOWDOWN while it has
# fewer than MIN_SAMPLE_COUNT samples.
MAX_SLOWDOWN, MAX_EARLY_SLOWDOWN, MIN_SAMPLE_COUNT = 1.5, 4.0, 3
COOLDOWN_SECONDS = 0.05  # between time slices, because a thread pool spins briefly before it sleeps
EXIT_TIMEOUT = 5.0  # in seconds, for a worker that has closed its pipe to write its traceback
PREPARATION_FRACTION = 0.5  # of the time until the deadline; the remainder is reserved for autotuning and timing
CACHE_VARIABLES = ("XDG_CACHE_HOME", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR")
START_TIME = time.monotonic()

Results = dict[str, dict[str, Any]]  # by variant name: its statistics, or the reason for its failure


class SchedulerConfig(NamedTuple):
    round_count: int  # each variant gets one time slice per round
    slice_seconds: float
    peer_python: str
    deadline: float
    process_count: int  # the number of workers that may prepare concurrently
    request_timeout: float = math.inf  # in seconds, for autotuning, a warm-up or a time slice


def log_progress(message: str) -> None:
    print(f"[{time.monotonic() - START_TIME:4.0f} s] {message}", file=sys.stderr, flush=True)


def measure_cases(
    cases: dict[str, tuple[Variants, Workload]], config: SchedulerConfig
) -> Iterator[tuple[str, Results]]:
    """Prepares the variants of all `cases` with shared, empty caches, then yields each case's name and results."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache_directory, contextlib.ExitStack() as stack:
        environment = create_environment(Path(cache_directory), config.process_count)
        workers_by_case: dict[str, dict[str, WorkerClient]] = {case_name: {} for case_name in cases}
        for case_name, (variants, workload) in cases.items():
            for name, variant in variants.items():
                worker = WorkerClient(f"{case_name}: {name}", variant, workload, config)
                workers_by_case[case_name][name] = stack.enter_context(contextlib.closing(worker))
        all_workers = [worker for workers in workers_by_case.values() for worker in workers.values()]
        _prepare_workers(all_workers, config, environment)
        for case_name, workers in workers_by_case.items():
            log_progress(f"{case_name}: timing")
            _time_workers(list(workers.values()), config.round_count)
            yield case_name, {name: worker.summarize_samples() for name, worker in workers.items()}


def create_environment(cache_directory: Path, process_count: int) -> dict[str, str]:
    """Returns the workers' environment, with the caches of JAX, Triton, CUDA and Inductor in `cache_directory`."""
    environment = {key: value for key, value in os.environ.items() if key != "JAX_COMPILATION_CACHE_DIR"}
    for variable in CACHE_VARIABLES:
        environment[variable] = str(cache_directory / variable.lower())
        Path(environment[variable]).mkdir()
    inherited_paths = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return environment | {
        "PYTHONPATH": os.pathsep.join(str(Path(path).absolute()) for path in [ROOT, *inherited_paths]),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # otherwise the first JAX process allocates most of the GPU memory
        "TORCHINDUCTOR_COMPILE_THREADS": str(max(1, process_count // 4)),  # the default is one per core in each worker
    }


def _prepare_workers(workers: list["WorkerClient"], config: SchedulerConfig, environment: dict[str, str]) -> None:
    """Returns when every worker is idle or has failed. A worker that exceeds the preparation deadline fails."""
    deadline = time.monotonic() + PREPARATION_FRACTION * (config.deadline - time.monotonic())
    pending = sorted(workers, key=lambda worker: worker.variant.preparation_priority)
    running: list[WorkerClient] = []
    while pending or running:
        while pending and len(running) < config.process_count and time.monotonic() < deadline:
            running.append(pending.pop(0))
            running[-1].start_preparation(environment)
        # XLA runs kernels while it compiles. torch.compile does not, so other workers can autotune concurrently.
        is_device_idle = not pending and all(worker.variant.uses_torch_compile for worker in running)
        untuned = [worker for worker in workers if worker.needs_autotuning and is_device_idle]
        finished = _wait_for_responses(running, 0 if untuned else deadline)
        for worker in finished:
            running.remove(worker)
            worker.finish_preparation()
        if time.monotonic() >= deadline:
            break
        if untuned and not finished:
            untuned[0].autotune()
    for worker in running + pending:
        worker.record_failure(OUT_OF_TIME)


def _time_workers(workers: list["WorkerClient"], round_count: int) -> None:
    """Samples the `workers` of one case in round-robin order, and then closes them."""
    peers = [worker for worker in workers if worker.variant.role == "peer"]
    for _ in range(round_count):
        for worker in workers:
            worker.run_time_slice()
        best_median = min((statistics.median(peer.samples) for peer in peers if peer.samples), default=math.inf)
        for peer in peers:
            if peer.samples and is_clearly_slower(peer.samples, best_median):
                peer.close()
    for worker in workers:
        worker.close()


def _wait_for_responses(workers: list["WorkerClient"], deadline: float) -> list["WorkerClient"]:
    """Returns the `workers` that have responded or exited, or an empty list at `deadline`."""
    timeout = max(0, deadline - time.monotonic())
    return select.select(workers, [], [], timeout if math.isfinite(timeout) else None)[0]


def is_clearly_slower(samples: list[float], best_median: float) -> bool:
    max_slowdown = MAX_SLOWDOWN if len(samples) >= MIN_SAMPLE_COUNT else MAX_EARLY_SLOWDOWN
    return statistics.median(samples) > best_median * max_slowdown


class WorkerClient:
    """Sends requests to one worker process. After the worker has failed or been closed, requests are skipped."""

    def __init__(self, name: str, variant: Variant, workload: Workload, config: SchedulerConfig) -> None:
        self.name, self.variant, self.workload, self.config = name, variant, workload, config
        self.samples: list[float] = []
        self.metadata: dict[str, Any] = {}
        self.needs_autotuning = False
        self._process: subprocess.Popen[str] | None = None

    def fileno(self) -> int:
        """Returns the file descriptor of the response pipe, so that `select.select` accepts this object."""
        return self._process.stdout.fileno()

    def start_preparation(self, environment: dict[str, str]) -> None:
        """Starts the worker, which imports its framework and creates its job. Does not wait for it."""
        factory = self.variant.job_factory
        python = self.config.peer_python if factory.startswith("torch") else sys.executable
        self._log_file = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(
            [Path(shutil.which(python) or python).absolute(), "-m", f"{__package__}.worker", JOB_PREFIX + factory],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log_file,
            text=True,
            cwd=ROOT,
            env=environment,
            start_new_session=True,  # so that `close` also kills its child processes
        )
        self._send_request({"workload": self.workload.to_json(), "options": self.variant.options})

    def finish_preparation(self) -> None:
        if response := self._read_response():
            self.metadata, self.needs_autotuning = response["metadata"], response["needs_autotuning"]
            log_progress(f"{self.name}: prepared in {self.metadata['prepare_s']:.0f} s")

    def autotune(self) -> None:
        self.needs_autotuning = False
        if metadata := self._run_request("autotune"):
            self.metadata |= metadata
            log_progress(f"{self.name}: autotuned in {metadata['autotune_s']:.0f} s")

    def run_time_slice(self) -> None:
        if self.needs_autotuning:
            self.autotune()
        if not self.samples:
            self.metadata.update(self._run_request("warm_up") or {})
        self.samples += self._run_request(0 if self.variant.single_sample else self.config.slice_seconds) or []
        if self.variant.single_sample:
            self.close()
        time.sleep(COOLDOWN_SECONDS)

    def record_failure(self, reason: str) -> None:
        log_progress(f"{self.name}: {reason}")
        self.metadata["failed"] = reason
        self.close()

    def close(self) -> None:
        process, self._process, self.needs_autotuning = self._process, None, False
        if process is not None:
            with process, self._log_file, contextlib.suppress(ProcessLookupError):  # waits, and closes the pipes
                os.killpg(process.pid, signal.SIGKILL)

    def summarize_samples(self) -> dict[str, Any]:
        record, samples = {"role": self.variant.role, **self.metadata}, self.samples
        if not samples:
            return record
        lower, median, upper = statistics.quantiles(samples * 2 if len(samples) == 1 else samples, method="inclusive")
        return record | {"median": median, "spread": upper - lower, "best": min(samples), "samples": len(samples)}

    def _run_request(self, request: str | float) -> Any:
        """Returns the worker's response to `request`, or None if it has failed or been closed."""
        if self._process is None:
            return None
        self._send_request(request)
        timeout = math.inf if self.variant.single_sample else self.config.request_timeout  # it may be a training run
        if _wait_for_responses([self], min(self.config.deadline, time.monotonic() + timeout)):
            return self._read_response()
        is_late = time.monotonic() >= self.config.deadline
        return self.record_failure(OUT_OF_TIME if is_late else f"request {request!r} timed out after {timeout:g} s")

    def _send_request(self, request: Any) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), f"{json.dumps(request)}\n".encode())

    def _read_response(self) -> Any:
        """Returns the next response. If the worker has exited, records its error and returns None."""
        if line := self._process.stdout.readline():
            return json.loads(line)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_TIMEOUT)
        self._log_file.seek(0)
        log = self._log_file.read()
        print(log[-2000:], file=sys.stderr)
        errors = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", log, re.MULTILINE)
        reason = re.sub(r"\S*/\S*", "…", errors[-1])[:160] if errors else f"exit status {self._process.returncode}"
        return self.record_failure(reason)
