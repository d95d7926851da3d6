"""Runs tiny jobs in subprocesses, which can signal themselves at an exact event. It is also their config file."""

import functools
import json
import os
import re
import socket
import subprocess
import sys
import threading

import cnf_jax
from cnf_jax.runtime.filesystem import as_location
from tests import mock_bucket
from tests.helpers import ROOT, create_bar_dataset, create_lazy_column, create_tiny_config

STEP_COUNT = 30
NO_PERIODIC_SAVES = "--config.train.checkpoint_seconds=1000"  # without it, a job saves after every dispatch


def get_config():
    cnf_jax.register_dataset("bars", lambda directory: create_bar_dataset())
    cnf_jax.register_dataset("more_bars", lambda directory: create_bar_dataset(train=49))
    cnf_jax.register_dataset("lazy_bars", lambda directory: create_lazy_bar_dataset())
    if "IS_JOB" in os.environ:
        _install_test_hooks()
    return create_tiny_config(
        data={"name": "bars"},
        model={"dropout": 0.1},
        augment={"shift": 1, "flip": True},
        train={"steps": STEP_COUNT, "checkpoint_seconds": 0},
        optimizer={"name": "sgd"},
    )


def get_config_without_periodic_saves():
    config = get_config()
    config["train"]["checkpoint_seconds"] = 1000
    return config


def create_lazy_bar_dataset():
    splits = create_bar_dataset().splits
    lazy_splits = {name: split | {"input": create_lazy_column(split["input"])} for name, split in splits.items()}
    return cnf_jax.Dataset(**lazy_splits, class_names=("row", "column"))


def _install_test_hooks():
    from jax._src.lib import _jax

    from cnf_jax.runtime import workdir_lock
    from cnf_jax.training.progress import ProgressReporter

    mock_bucket.register_file_system()
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    if "MACHINE_ID" in os.environ:
        workdir_lock.HEARTBEAT_INTERVAL_SECONDS, workdir_lock.HEARTBEAT_TIMEOUT_SECONDS = 0.2, 5
        workdir_lock._compute_machine_id = lambda: os.environ["MACHINE_ID"] * 8
    record_row = ProgressReporter.record_row

    def record_and_audit(self, row):
        record_row(self, row)
        sys.audit("row", row["step"])

    ProgressReporter.record_row = record_and_audit
    if "SIGNAL_TRIGGER" in os.environ:
        sys.addaudithook(_create_signal_hook(*json.loads(os.environ["SIGNAL_TRIGGER"])))


def _create_signal_hook(signal_number, pattern, occurrence=1, delay_seconds=0):
    """Returns an audit hook that signals this process at the given `occurrence` of an event that matches `pattern`.

    Events look like "row 8" or "os.rename PATH". The hook runs before the file operation that an event announces.
    """
    compiled_pattern, matched_events = re.compile(pattern), []
    send_signal = functools.partial(os.kill, os.getpid(), signal_number)

    def handle_event(event, arguments):
        is_monitored = event.startswith(("row", "open", "os.", "shutil.", "store.")) and arguments
        if is_monitored and compiled_pattern.match(f"{event} {arguments[0]}"):
            matched_events.append(event)
            if len(matched_events) == occurrence:
                threading.Timer(delay_seconds, send_signal).start() if delay_seconds else send_signal()

    return handle_event


def start_job(workdir, *flags, command="train", trigger=None, **variables):
    """Starts `command` with this config. `trigger` has the arguments of `_create_signal_hook`."""
    arguments = [command, f"--config={__file__}", f"--workdir={workdir}", *flags]
    return start_command(arguments, **variables, **({"SIGNAL_TRIGGER": json.dumps(trigger)} if trigger else {}))


def start_command(arguments, **variables):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu", "IS_JOB": "1"} | variables
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, "-m", "cnf_jax.cli", *arguments], env=environment, cwd=ROOT, **output)


def wait_for_job(process, status=0):
    """Asserts that `process` exits with `status` and without a traceback, and returns its output."""
    try:
        output = process.communicate(timeout=900)[0]
    finally:
        process.kill()
    assert process.returncode == status and "Traceback" not in output, output
    return output


def run_job(workdir, *flags, status=0, **options):
    return wait_for_job(start_job(workdir, *flags, **options), status)


def create_host_environments():
    """Returns the environment variables of each host of a two-host cluster on a free loopback port."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    shared = {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": "2"}
    return [shared | {"JAX_PROCESS_ID": str(index)} for index in range(2)]


def read_until(process, text):
    lines = []
    for line in process.stdout:
        lines.append(line)
        if text in line:
            return
    raise AssertionError("".join(lines))


def read_rows(workdir):
    return [json.loads(line) for line in (as_location(workdir) / "metrics.jsonl").read_text().splitlines()]


def read_result(workdir):
    return json.loads((as_location(workdir) / "result.json").read_text())
