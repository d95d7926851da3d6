"""Executes the jobs of a sweep as child processes on this machine."""

import collections
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from cnf_jax import hosts
from cnf_jax.errors import UserError
from cnf_jax.runtime import filesystem
from cnf_jax.runtime.signals import WARNING_SIGNALS
from cnf_jax.sweeps import worker
from cnf_jax.sweeps.slots import Slot
from cnf_jax.sweeps.worker import Job

LOGS_DIRECTORY = "logs"


class ExitStatus(NamedTuple):
    succeeded: bool
    error_message: str = ""


class WorkerProcess:
    """The process of one job. Its output is forwarded line by line, and written to a log file when it exits."""

    def __init__(self, job: Job, slot: Slot, output_prefix: str = "") -> None:
        # The worker inherits `sys.path`, so it imports the same code even if that is not installed.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)}
        if slot.gpu is not None:
            environment["CUDA_VISIBLE_DEVICES"] = slot.gpu
        self._process = subprocess.Popen(
            [sys.executable, "-uPm", worker.__name__, json.dumps(job | {"cores": slot.cores})],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,  # a terminal's Ctrl-C reaches only the sweep, which forwards it once
        )
        log_name = f"{time.strftime('%Y%m%d-%H%M%S')}_{socket.gethostname()}_{self._process.pid}.txt"
        self._log_path = filesystem.as_location(job["workdir"]) / LOGS_DIRECTORY / log_name
        self._output_lines: list[str] = []
        self.exit_event = threading.Event()
        threading.Thread(target=self._forward_output, args=(output_prefix,), daemon=True).start()

    @property
    def was_stopped(self) -> bool:
        return self._process.returncode == worker.STOPPED_EXIT_CODE

    @property
    def was_interrupted(self) -> bool:
        """Whether a stop signal ended the process: after a save, or outside the training loop, where none is needed."""
        return self.was_stopped or -self._process.returncode in (signal.SIGTERM, *WARNING_SIGNALS)

    def request_stop(self) -> None:
        """Closes the worker's stdin, which makes it save and exit."""
        assert self._process.stdin
        self._process.stdin.close()

    def kill(self) -> None:
        self._process.kill()

    def wait_for_exit(self) -> ExitStatus:
        """Waits for the process to exit, writes its log file, and returns its status."""
        self.exit_event.wait()
        self.request_stop()
        try:
            filesystem.create_directory(self._log_path.parent)
            filesystem.write_atomically(self._log_path, "".join(self._output_lines).encode())
        except (OSError, UserError) as error:  # not fatal: the output has already been printed
            print(f"Cannot store the log {self._log_path}: {error}", file=sys.stderr)
        if (exit_code := self._process.returncode) == 0:
            return ExitStatus(True)
        if exit_code < 0:
            hint = ", possibly out of memory" if exit_code == -signal.SIGKILL else ""
            return ExitStatus(False, f"Terminated by signal {-exit_code} ({signal.strsignal(-exit_code)}){hint}.")
        return ExitStatus(False, self._find_error_message() or f"Exit status {exit_code}.")

    def _forward_output(self, prefix: str) -> None:
        assert self._process.stdout
        try:
            with self._process.stdout as output:
                for line in output:
                    self._output_lines.append(line)
                    print(prefix + line, end="", flush=True)
        finally:
            self._process.wait()
            self.exit_event.set()

    def _find_error_message(self) -> str:
        """Returns the worker's last error line, or else the exception of its last traceback, or else its last line."""
        lines = [line.rstrip() for line in self._output_lines if line.strip()]
        for line in reversed(lines):
            if line.startswith(worker.ERROR_PREFIX):
                return line.removeprefix(worker.ERROR_PREFIX)
        last_frame = max((index for index, line in enumerate(lines) if line.startswith('  File "')), default=len(lines))
        return next((line for line in lines[last_frame:] if not line.startswith(" ")), "".join(lines[-1:]))


def run_local_jobs(
    jobs: Sequence[Job], slots: Sequence[Slot], stop_event: threading.Event
) -> Iterator[tuple[int, ExitStatus]]:
    """Runs `jobs` in order, one per slot at a time, and yields the index and status of each when it exits."""
    queue = collections.deque(enumerate(jobs))
    running: dict[int, tuple[int, WorkerProcess]] = {}
    try:
        while running or (queue and not stop_event.is_set()):
            for slot_index, slot in enumerate(slots):
                if slot_index not in running and queue and not stop_event.is_set():
                    job_index, job = queue.popleft()
                    prefix = f"[{job_index + 1}/{len(jobs)}] "
                    print(f"{prefix}{job['workdir']}", flush=True)
                    running[slot_index] = job_index, WorkerProcess(job, slot, prefix)
            time.sleep(0.1)
            for slot_index, (job_index, process) in list(running.items()):
                if process.exit_event.is_set():
                    del running[slot_index]
                    if process.was_stopped and hosts.find_cluster():  # the sweep on another host is stopping
                        stop_event.set()
                    yield job_index, process.wait_for_exit()
                elif stop_event.is_set():
                    process.request_stop()
    finally:  # a second Ctrl-C kills the workers; any other exception lets them save
        for _, process in running.values():
            (process.kill if stop_event.is_set() else process.request_stop)()
        for _, process in running.values():
            process.wait_for_exit()
