"""Runs the commands that an experiment measures, in directories that it owns."""

import argparse
import shlex
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple

import psutil

CLI_COMMAND = (sys.executable, "-m", "cnf_jax.cli")

TimedLines = list[tuple[float, str]]  # each line of a stream, with the seconds since the start of the process


class ProcessResult(NamedTuple):
    seconds: float
    peak_bytes: int
    stdout: TimedLines
    stderr: TimedLines


def run_process(*command: object, stop_prefix: str = "", measures_memory: bool = True) -> ProcessResult:
    """Runs `command` until it exits or prints a line with `stop_prefix`. If it fails, this process exits too."""
    argv, start_time = list(map(str, command)), time.monotonic()
    process = psutil.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    stdout: TimedLines = []
    stderr: TimedLines = []

    def read_stream(stream: IO[str], lines: TimedLines) -> None:
        for line in stream:
            lines.append((time.monotonic() - start_time, line))
            print(line, end="", file=sys.stderr)

    streams = (process.stdout, stdout), (process.stderr, stderr)
    readers = [threading.Thread(target=read_stream, args=stream_and_lines) for stream_and_lines in streams]
    for reader in readers:
        reader.start()
    peak_bytes, is_stopped = 0, False
    while process.poll() is None:
        peak_bytes = max(peak_bytes, _get_resident_bytes(process) if measures_memory else 0)
        if stop_prefix and not is_stopped and any(line.startswith(stop_prefix) for _, line in stdout):
            process.terminate()
            is_stopped = True
        time.sleep(0.1)
    seconds = round(time.monotonic() - start_time, 1)
    for reader in readers:
        reader.join()
    if process.returncode and not is_stopped:
        sys.exit(f"`{shlex.join(argv)}` exited with status {process.returncode}.")
    return ProcessResult(seconds, peak_bytes, stdout, stderr)


def _get_resident_bytes(process: psutil.Process) -> int:
    """Returns the resident memory of `process` and its descendants, or 0 if one of them has exited."""
    try:
        return sum(member.memory_info().rss for member in (process, *process.children(recursive=True)))
    except psutil.NoSuchProcess:
        return 0


def parse_flags_with_overrides(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Parses the command line. `overrides` has the flags like --config.train.steps=20, for `cnf-jax train`."""
    flags, overrides = parser.parse_known_args()
    if unknown_arguments := [argument for argument in overrides if not argument.startswith("--config.")]:
        parser.error(f"unrecognized argument {unknown_arguments[0]}")
    flags.overrides = overrides
    return flags


def create_train_arguments(data_directory: Path, workdir: Path, *overrides: str) -> Sequence[str]:
    return ["train", "--config=custom", f"--config.data.dir={data_directory}", f"--workdir={workdir}", *overrides]


def reset_directory(directory: Path) -> Path:
    """Creates an empty `directory`. An existing one is deleted first, but only if this function created it."""
    marker_file = directory / ".own_data"
    if marker_file.exists():
        shutil.rmtree(directory)
    elif directory.exists():
        sys.exit(f"{directory} exists, and was not created by this script. Pass another --scratch.")
    directory.mkdir(parents=True)
    marker_file.touch()
    return directory
