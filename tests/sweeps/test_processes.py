"""Sweeps that train in worker processes, locally and on a mock Slurm."""

import contextlib
import csv
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import psutil
import pytest
from PIL import Image

from cnf_jax.sweeps.local import ExitStatus, run_local_jobs
from cnf_jax.sweeps.slots import Slot, list_usable_cores
from cnf_jax.sweeps.slurm import run_slurm_jobs
from tests.helpers import ROOT, run_python

CONFIG_SOURCE = """
import flax.linen as nn
import cnf_jax
from tests.helpers import create_bar_dataset

cnf_jax.register_dataset("bars", lambda directory: create_bar_dataset())

@cnf_jax.register_model("perceptron")
class Perceptron(nn.Module):
    num_classes: int
    hidden: int = 2

    @nn.compact
    def __call__(self, x, train):
        if self.hidden == 13:
            raise ArithmeticError("Injected.")
        return nn.Dense(self.num_classes)(nn.relu(nn.Dense(self.hidden)(x.reshape(len(x), -1))))

def get_config():
    train, log = {"epochs": 2, "batch_size": 16, "precision": "float32"}, {"tensorboard": False}
    return dict(model={"name": "perceptron"}, data={"name": "bars"}, optimizer={"name": "sgd"}, train=train, log=log)
"""
SWEEP_ARGUMENTS = ["sweep", "--config=custom_config.py", "--workdir=s"]
LONG_RUN_FLAGS = [
    "--config.train.steps=100000000",
    "--config.evaluate.every_epochs=1000",
    "--config.log.every_steps=3000",
]

# Starts all tasks of the array immediately. The mock `srun` writes the process ID to `task.pid`.
SBATCH = r"""#!/bin/bash
cp "$1" submitted.sh
last=$(sed -n 's/^#SBATCH --array=0-\([0-9]*\).*/\1/p' "$1")
for task in $(seq 0 "${last:-0}"); do
  (
    export SLURM_JOB_ID=7
    [ -n "$last" ] && export SLURM_ARRAY_JOB_ID=7 SLURM_ARRAY_TASK_ID=$task
    exec bash submitted.sh
  ) > "task_$task.txt" 2>&1 &
done
echo "Submitted batch job 7"
"""
SLURM_SCRIPTS = {
    "sbatch": SBATCH,
    "srun": '#!/bin/bash\necho $$ > task.pid\nshift 5\nexec "$@"\n',
    "sacct": "#!/bin/bash\n",
    "scancel": '#!/bin/bash\necho "scancel $*" >> calls.txt\n',
    "scontrol": '#!/bin/bash\necho "scontrol $*" >> calls.txt\n',
}


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    (tmp_path / "custom_config.py").write_text(CONFIG_SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")


@pytest.fixture
def mock_slurm(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    for name, script in SLURM_SCRIPTS.items():
        (tmp_path / "bin" / name).write_text(script)
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)


@pytest.fixture
def start_sweep():
    processes = []

    def start_sweep(*flags):
        command, environment = (
            [sys.executable, "-m", "cnf_jax.cli", *SWEEP_ARGUMENTS, *flags],
            {"PYTHONPATH": str(ROOT)},
        )
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes.append(subprocess.Popen(command, env=os.environ | environment, start_new_session=True, **output))
        return processes[-1]

    yield start_sweep
    for process in processes:
        process.kill()


def read_until(process, pattern):
    lines = []
    for line in process.stdout:
        lines.append(line)
        if match := re.search(pattern, line):
            return match
    pytest.fail("".join(lines))


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def read_run_rows(tmp_path):
    return list(csv.DictReader((tmp_path / "s/sweep.csv").read_text().splitlines()))


@pytest.mark.slow
def test_workers_train_custom_components_and_parent_starts_no_backend(tmp_path):
    script = f"""
from cnf_jax.cli.main import main
from jax._src.xla_bridge import backends_are_initialized
print(main({[*SWEEP_ARGUMENTS, "--sweep", "model.hidden=13,5"]}), backends_are_initialized())
"""
    process = run_python("-c", script, cwd=tmp_path)
    assert process.stdout.endswith("\n1 False\n"), process.stdout + process.stderr
    assert re.fullmatch(r"error: 1 of 2 runs failed.*\n  hidden-13_\w+: ArithmeticError: Injected.\n", process.stderr)
    finished, failed = read_run_rows(tmp_path)
    assert (finished["parameters"], finished["multiply_adds"]) == (str(17 * 5 + 6 * 2), str(16 * 5 + 5 * 2))
    result = json.loads((tmp_path / "s" / finished["run"] / "result.json").read_text())
    assert float(finished["test.accuracy"]) == result["test"]["accuracy"]
    assert "Traceback" in next((tmp_path / "s" / failed["run"] / "logs").iterdir()).read_text()
    assert all(Image.open(tmp_path / "s" / name).width > 300 for name in ("heatmap.png", "cost.png"))


def test_workers_run_concurrently_in_their_slots(tmp_path):
    (tmp_path / "probe.py").write_text("""
import os, pathlib, sys, time
gpu = os.environ["CUDA_VISIBLE_DEVICES"]
pathlib.Path(gpu).touch()
for _ in range(3000):
    if os.path.exists("0") and os.path.exists("1"):
        sys.exit(f"{gpu} {sorted(os.sched_getaffinity(0))}")
    time.sleep(0.1)
""")
    first, last = list_usable_cores()[0], list_usable_cores()[-1]
    jobs = [{"source": "probe.py", "workdir": name, "command": ["probe"]} for name in "ab"]
    statuses = dict(run_local_jobs(jobs, [Slot("0", (first,)), Slot("1", (last,))], threading.Event()))
    assert (statuses[0].error_message, statuses[1].error_message) == (f"0 [{first}]", f"1 [{last}]")


@pytest.mark.slow
@pytest.mark.parametrize("event", ["Ctrl-C", "SIGTERM", "shutdown"])
def test_stopped_sweep_saves_and_resumes(event, start_sweep, tmp_path):
    process = start_sweep("--sweep=seed=0,1", *LONG_RUN_FLAGS)
    read_until(process, "step 3000/")
    if event == "Ctrl-C":
        os.killpg(process.pid, signal.SIGINT)
    else:
        children = psutil.Process(process.pid).children() if event == "shutdown" else []
        for target in (process, *children):
            target.terminate()
    step = read_until(process, r"Stopped and saved at step (\d+)")[1]
    read_until(process, "Run the same command to resume the sweep")
    assert process.wait() == 130 and [row["status"] for row in read_run_rows(tmp_path)] == ["unfinished"] * 2
    read_until(start_sweep("--sweep=seed=0,1", *LONG_RUN_FLAGS), f"Resuming from step {step}")


@pytest.mark.slow
def test_running_sweep_holds_the_lock_and_killed_sweep_releases_it(start_sweep):
    process = start_sweep("--sweep=seed=0", *LONG_RUN_FLAGS)
    read_until(process, "step 3000/")
    second_process = start_sweep("--sweep=seed=0,1", *LONG_RUN_FLAGS)
    read_until(second_process, f"Another sweep, process {process.pid}")
    assert second_process.wait() == 1 and process.poll() is None
    (child,) = psutil.Process(process.pid).children()
    process.kill()
    wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    read_until(start_sweep("--sweep=seed=0", *LONG_RUN_FLAGS), r"step \d+/")


@pytest.mark.slow
def test_slurm_job_array(mock_slurm, start_sweep, tmp_path):
    read_until(start_sweep("--sweep=seed=0", "--slurm=partitoin=a"), r"error: Invalid Slurm option.*partitoin")
    process = start_sweep("--sweep=model.hidden=13,5", "--slurm", "partition=a,b", "--slurm", "time=30", "--jobs=1")
    read_until(process, r"^  hidden-13_\w+: ArithmeticError: Injected")
    assert process.wait() == 1 and [row["status"] for row in read_run_rows(tmp_path)] == ["finished", "failed"]
    script = (tmp_path / "submitted.sh").read_text()
    assert all(
        f"#SBATCH --{flag}\n" in script for flag in ("partition=a,b", "time=30", "array=0-1%1", "gpus-per-node=1")
    )


@pytest.mark.slow
def test_slurm_time_limit_requeues_and_stop_cancels(mock_slurm, start_sweep, tmp_path):
    process = start_sweep("--sweep=seed=0", "--slurm=gpus_per_node=0", *LONG_RUN_FLAGS)
    output_path, calls_path = tmp_path / "task_0.txt", tmp_path / "calls.txt"
    wait_until(lambda: output_path.exists() and "step 3000/" in output_path.read_text())
    os.kill(int((tmp_path / "task.pid").read_text()), signal.SIGUSR2)
    wait_until(calls_path.exists)
    assert "Stopped and saved" in output_path.read_text() and "gpus" not in (tmp_path / "submitted.sh").read_text()
    process.terminate()
    assert process.wait() == 130 and calls_path.read_text() == "scontrol requeue 7\nscancel 7\n"


@pytest.mark.slow
@pytest.mark.parametrize("recipients", ["task", "all processes"])
@pytest.mark.parametrize("signals", [["SIGTERM"], ["SIGUSR2"], ["SIGTERM", "SIGUSR2", "SIGTERM"]], ids="+".join)
def test_preempted_run_saves_and_is_not_reported_as_failed(signals, recipients, mock_slurm, start_sweep, tmp_path):
    """After only SIGTERM the job must not request a requeue: Slurm requeues it, unless it was cancelled."""
    process = start_sweep("--sweep=seed=0", "--slurm=gpus_per_node=0", *LONG_RUN_FLAGS)
    output_path, calls_path = tmp_path / "task_0.txt", tmp_path / "calls.txt"
    wait_until(lambda: output_path.exists() and "step 3000/" in output_path.read_text())
    task = psutil.Process(int((tmp_path / "task.pid").read_text()))
    targets = [task] if recipients == "task" else [*task.children(), task]
    for name in signals:
        for target in targets:
            with contextlib.suppress(psutil.NoSuchProcess):
                target.send_signal(signal.Signals[name])
        time.sleep(0.02)
    wait_until(lambda: not task.is_running() or task.status() == psutil.STATUS_ZOMBIE)
    step = re.search(r"Stopped and saved at step (\d+)", output_path.read_text())[1]
    assert list(tmp_path.glob(f"s/*/saved_steps/{step}")) and calls_path.exists() == ("SIGUSR2" in signals)
    assert not list(tmp_path.glob("s/slurm/*result.pkl")) and process.poll() is None
    process.terminate()
    assert process.wait() == 130 and [row["status"] for row in read_run_rows(tmp_path)] == ["unfinished"]


def test_preempted_job_without_requeue_is_resubmitted(monkeypatch):
    preempted = mock.Mock(job_id="7", state="PREEMPTED", done=lambda: False)
    finished = mock.Mock(job_id="8", done=lambda: True, results=lambda: [ExitStatus(True)])
    executor = mock.Mock(map_array=mock.Mock(side_effect=[[preempted], [finished]]))
    clock = mock.Mock(monotonic=itertools.count(step=100).__next__)
    monkeypatch.setattr("cnf_jax.sweeps.slurm.time", clock)
    assert list(run_slurm_jobs([{"workdir": "a"}], executor, threading.Event())) == [(0, ExitStatus(True))]
    preempted.cancel.assert_called_once()
    assert clock.sleep.call_count == 6  # four polls within the timeout, one after it, and one of the new job
