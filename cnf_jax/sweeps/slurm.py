"""Executes the jobs of a sweep as one Slurm job array, through submitit."""

import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from cnf_jax.errors import UserError
from cnf_jax.runtime import filesystem
from cnf_jax.sweeps.local import ExitStatus, WorkerProcess
from cnf_jax.sweeps.slots import Slot
from cnf_jax.sweeps.worker import Job

_DEFAULT_OPTIONS = {"job_name": "cnf-jax", "time": 240, "gpus_per_node": 1}
_MAX_REQUEUE_COUNT = 20
_REQUEUE_SIGNAL_TIMEOUT_SECONDS = 5.0
_SLURM_REQUEUE_TIMEOUT_SECONDS = 300.0


class SlurmJob:
    """The callable that submitit runs on a node. It starts the same worker process as a local sweep.

    Depending on its process tracking, Slurm signals only this process or also the worker, which saves in both cases.
    """

    _process: WorkerProcess | None = None

    def __call__(self, job: Job) -> ExitStatus:
        process = self._process = WorkerProcess(job, Slot())
        signal.signal(signal.SIGTERM, lambda number, frame: process.request_stop())  # submitit's handler ignores it
        status = process.wait_for_exit()
        if process.was_interrupted:
            time.sleep(_REQUEUE_SIGNAL_TIMEOUT_SECONDS)  # SIGUSR2 may follow, on which submitit calls `checkpoint`
            sys.exit(128 + signal.SIGTERM)  # without a stored result, the sweep keeps waiting for the job
        return status

    def checkpoint(self, job: Job) -> Any:
        """Stops the worker and returns the job to requeue. submitit calls it on SIGUSR2 (time limit or preemption)."""
        from submitit.helpers import DelayedSubmission

        if self._process:
            self._process.request_stop()
            self._process.wait_for_exit()
        return DelayedSubmission(SlurmJob(), job)


def create_executor(workdir: epath.Path, options: Mapping[str, Any], job_count: int | None) -> Any:
    if not (shutil.which("sbatch") and shutil.which("srun")):
        raise UserError("Cannot find sbatch and srun in PATH. Start the sweep on a Slurm login node, or without Slurm.")
    parameters = _DEFAULT_OPTIONS | ({"array_parallelism": job_count} if job_count else {}) | dict(options)
    if not isinstance(parameters["time"], int):  # submitit does arithmetic on it
        raise UserError(f"The Slurm option time must be an integer number of minutes, not {parameters['time']!r}.")
    if not parameters["gpus_per_node"] or options.keys() & {"gres", "gpus_per_task"}:
        del parameters["gpus_per_node"]
    log_directory = "slurm" if filesystem.is_in_bucket(workdir) else workdir / "slurm"  # Slurm cannot write to a bucket
    os.environ.setdefault("SUBMITIT_LOG_LEVEL", "NOCONFIG")  # otherwise the import closes the caller's log handlers
    import submitit

    executor = submitit.SlurmExecutor(str(log_directory), max_num_timeout=_MAX_REQUEUE_COUNT)
    try:
        executor.update_parameters(**parameters)
    except (ValueError, TypeError) as error:
        advice = "The options are those of submitit's SlurmExecutor, such as partition, time, mem and cpus_per_task."
        raise UserError(f"Invalid Slurm option. {str(error).splitlines()[0]}. {advice}") from error
    return executor


def run_slurm_jobs(jobs: Sequence[Job], executor: Any, stop_event: threading.Event) -> Iterator[tuple[int, ExitStatus]]:
    """Submits `jobs` and yields the index and status of each. `stop_event` cancels the rest, which save first."""
    running = dict(enumerate(_submit_jobs(executor, jobs)))
    preemption_times: dict[int, float] = {}
    try:
        while running and not stop_event.is_set():
            time.sleep(1)
            now = time.monotonic()
            for index, submitted in list(running.items()):
                if submitted.done():
                    status = _get_exit_status(running.pop(index))
                    outcome = status.error_message or "finished"
                    print(f"[{index + 1}/{len(jobs)}] {jobs[index]['workdir']}: {outcome}", flush=True)
                    yield index, status
                elif submitted.state != "PREEMPTED":
                    preemption_times.pop(index, None)
                elif now - preemption_times.setdefault(index, now) > _SLURM_REQUEUE_TIMEOUT_SECONDS:
                    # With PreemptMode=CANCEL this state is final, and submitit would wait indefinitely.
                    submitted.cancel(check=False)
                    (running[index],) = _submit_jobs(executor, [jobs[index]])
                    del preemption_times[index]
    finally:
        for submitted in running.values():
            submitted.cancel(check=False)


def _submit_jobs(executor: Any, jobs: Sequence[Job]) -> list[Any]:
    from submitit.core import utils

    try:
        submitted = executor.map_array(SlurmJob(), jobs)
    except (utils.FailedJobError, utils.FailedSubmissionError) as error:
        raise UserError(f"Slurm rejected the job array: {' '.join(str(error).split())}") from error
    job_id = submitted[0].job_id.partition("_")[0]
    print(f"Submitted to Slurm as job {job_id}. Its output is in {executor.folder}", flush=True)
    return submitted


def _get_exit_status(submitted: Any) -> ExitStatus:
    from submitit.core import utils

    try:
        return min(submitted.results())  # one per task, and a failure sorts first
    except (utils.FailedJobError, utils.UncompletedJobError):
        message = f"Slurm job {submitted.job_id} ended in state {submitted.state}; see {submitted.paths.stderr}"
        return ExitStatus(False, message)
