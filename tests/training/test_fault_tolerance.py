"""A run that is killed, runs out of disk space or has corrupt checkpoints resumes to the reference run's result."""

import contextlib
import io
import resource
import shlex
import shutil
import signal
import time
from signal import SIGKILL

import numpy as np
import psutil
import pytest

import cnf_jax
from cnf_jax import UserError
from cnf_jax.cli.main import main
from cnf_jax.runtime import filesystem
from cnf_jax.training.checkpoints import CheckpointStore, list_checkpoint_steps
from tests import mock_bucket, subprocess_jobs
from tests.helpers import assert_trees_close, call_at_step
from tests.subprocess_jobs import (
    NO_PERIODIC_SAVES,
    STEP_COUNT,
    get_config_without_periodic_saves,
    read_result,
    read_rows,
    read_until,
    run_job,
    start_command,
    start_job,
    wait_for_job,
)

BEFORE_COMMIT = r"os\.rename .*/\d+\.orbax-checkpoint-tmp[^/]*$"  # fully written, but not committed
KILL_POINTS = [
    (r"os\.rename .*config\.json",),
    (r"open .*metrics\.jsonl",),
    (BEFORE_COMMIT,),
    ("row", 1),
    (r"open .*orbax-checkpoint-tmp.*/progress.*/metadata", 2),
    (r"open .*unfinished\.safetensors",),
    (r"os\.rename .*unfinished\.safetensors",),
    (r"os\.(remove|rmdir) (d|manifest\.ocdbt)$", 2),  # while an old checkpoint is removed
    (r"os\.mkdir .*orbax-checkpoint-tmp", 1, 0.005),
    (r"os\.mkdir .*orbax-checkpoint-tmp", 1, 0.02),
    (r"open .*orbax-checkpoint-tmp.*_METADATA", 2),
    (r"open .*saved_steps/\d+/state/_METADATA",),  # while it resumes
    ("row", 1, 0.01),
    (BEFORE_COMMIT, 2),
    ("row", 2),
    (f"row {STEP_COUNT}$",),
    (r"os\.rename .*/30\.orbax-checkpoint-tmp[^/]*$",),
    (r"os\.rename .*model\.safetensors",),
    (r"os\.remove .*/unfinished\.safetensors$",),
    (r"os\.rename .*result\.json",),
]


def assert_runs_equal(reference_run, workdir):
    assert read_rows(workdir) == read_rows(reference_run)
    assert read_result(workdir)["test"] == read_result(reference_run)["test"]
    assert_trees_close(cnf_jax.load(workdir).variables, cnf_jax.load(reference_run).variables, 0)


def train_in_process(workdir, *flags):
    """Runs the command in this process, which is faster than `run_job`, and returns its exit status."""
    return main(["train", f"--config={subprocess_jobs.__file__}", f"--workdir={workdir}", *flags])


def interrupt_at_step(step, workdir, monkeypatch, *flags):
    call_at_step(monkeypatch, step, lambda: signal.raise_signal(signal.SIGINT))
    assert train_in_process(workdir, *flags) == 130


@pytest.fixture(scope="module")
def interrupted_run_template(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("interrupted")
    with pytest.MonkeyPatch.context() as patch:
        interrupt_at_step(4, workdir, patch)
    assert list_checkpoint_steps(workdir / "saved_steps") == [4, 3]
    return workdir


@pytest.fixture
def interrupted_run(interrupted_run_template, tmp_path):
    return shutil.copytree(interrupted_run_template, tmp_path / "my run")


@pytest.mark.parametrize(
    "kill_points",
    [pytest.param([(BEFORE_COMMIT, 3)], id="one"), pytest.param(KILL_POINTS, marks=pytest.mark.slow, id="twenty")],
)
def test_killed_run_resumes_to_reference_result(kill_points, reference_run, tmp_path):
    for trigger in kill_points:
        run_job(tmp_path, trigger=(SIGKILL, *trigger), status=-SIGKILL)
        assert trigger[0] != BEFORE_COMMIT or any(tmp_path.glob("saved_steps/*tmp*/state/manifest.ocdbt"))
    assert train_in_process(tmp_path, NO_PERIODIC_SAVES) == 0 and read_result(tmp_path)["resumed_from"]
    assert_runs_equal(reference_run, tmp_path)
    assert len(list(tmp_path.glob("saved_steps/*"))) in (1, 2) and not list(tmp_path.glob(".in_use*"))


@pytest.mark.slow
def test_killed_run_in_bucket_resumes_to_reference_result(reference_run, bucket):
    workdir = f"{bucket}/run"
    for trigger in [(r"store\.put .*/state/d/", 1), (r"store\.put .*/\d+/commit", 3), (r"store\.remove .*/state/", 20)]:
        run_job(workdir, trigger=(SIGKILL, *trigger), status=-SIGKILL)
        checkpoints = filesystem.as_location(workdir) / "saved_steps"
        assert len(list(checkpoints.iterdir())) > len(list_checkpoint_steps(checkpoints))
    assert "corrupt" not in run_job(workdir)
    assert_runs_equal(reference_run, workdir)


@pytest.mark.slow
def test_signal_saves_checkpoint_and_prints_how_to_resume(reference_run, tmp_path):
    early_output = run_job(tmp_path, trigger=(signal.SIGTERM, r"open .*config\.json\.partial"), status=-signal.SIGTERM)
    assert "Stopped. Run the same command to resume." in early_output
    for signal_number, step in [(signal.SIGTERM, 8), (signal.SIGINT, 15)]:
        output = run_job(tmp_path, NO_PERIODIC_SAVES, trigger=(signal_number, f"row {step}$"), status=130)
        assert f"Stopped and saved at step {step}. Run the same command to resume." in output
    assert "Resuming from step 15" in run_job(tmp_path, NO_PERIODIC_SAVES)
    assert_runs_equal(reference_run, tmp_path)

    modification_times = {
        path: path.stat().st_mtime_ns for path in [*tmp_path.glob("saved_steps/*"), *tmp_path.glob("m*")]
    }
    output = run_job(tmp_path)
    assert "already finished" in output and "test accuracy" in output and "step " not in output
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}
    assert read_result(tmp_path)["resumed_from"] == 15


def flip_bits(checkpoint):
    for path in checkpoint.glob("state/**/d/*"):
        contents = bytearray(path.read_bytes())
        contents[len(contents) // 2] ^= 1
        path.write_bytes(contents)


def replace_arrays(checkpoint):
    """Orbax does not detect this, or most bit flips in a large array. Only the checksum does."""
    shutil.rmtree(checkpoint / "state")
    shutil.copytree(checkpoint.with_name("3") / "state", checkpoint / "state")


def modify_loss(checkpoint):
    path = checkpoint / "progress/metadata"
    path.write_text(path.read_text().replace('"loss": ', '"loss": 1', 1))


CORRUPTIONS = {
    "empty files": lambda checkpoint: [path.write_bytes(b"") for path in checkpoint.rglob("*") if path.is_file()],
    "missing arrays": lambda checkpoint: shutil.rmtree(checkpoint / "state"),
    "missing progress": lambda checkpoint: (checkpoint / "progress/metadata").unlink(),
    "bit flips": flip_bits,
    "arrays of another step": replace_arrays,
    "modified loss": modify_loss,
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corruption_is_detected(corruption, interrupted_run):
    CORRUPTIONS[corruption](interrupted_run / "saved_steps/4")
    with pytest.raises(UserError, match="saved_steps/4 is corrupt"):
        CheckpointStore(interrupted_run / "saved_steps").read(4)


@pytest.mark.slow
def test_corrupt_checkpoint_falls_back_to_previous(reference_run, interrupted_run, tmp_path):
    flip_bits(interrupted_run / "saved_steps/4")
    all_corrupt = shutil.copytree(interrupted_run, tmp_path / "all_corrupt")
    output = run_job(interrupted_run)
    assert "saved_steps/4 is corrupt" in output and "Resuming from step 3" in output
    assert_runs_equal(reference_run, interrupted_run)

    modify_loss(all_corrupt / "saved_steps/3")
    assert "There is no earlier checkpoint" in run_job(all_corrupt, status=1)
    assert list_checkpoint_steps(all_corrupt / "saved_steps") == [4, 3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size_limit", "failed_operation"),
    [(4096, "save the checkpoint"), (1, "save the checkpoint"), (1, "write the logs")],
)
def test_full_disk_raises_error_and_keeps_last_checkpoint(size_limit, failed_operation, reference_run, interrupted_run):
    """`RLIMIT_FSIZE` simulates the full disk."""
    flags = (NO_PERIODIC_SAVES, f"--config.log.tensorboard={size_limit == 1}")
    process = start_job(interrupted_run, *flags, trigger=(signal.SIGSTOP, "row 6$"))
    read_until(process, "step 6/")
    wait_until_suspended(process)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (size_limit, size_limit))
    if failed_operation == "save the checkpoint":
        process.terminate()
    process.send_signal(signal.SIGCONT)
    (error,) = [line for line in wait_for_job(process, 1).splitlines() if not line.startswith(("step", "epoch"))]
    assert error.startswith(f"error: Cannot {failed_operation}") and "kept. Free some space" in error
    assert sorted(path.name for path in (interrupted_run / "saved_steps").iterdir()) == ["3", "4"]
    assert train_in_process(interrupted_run, flags[0]) == 0 and read_result(interrupted_run)["resumed_from"] == 4
    assert_runs_equal(reference_run, interrupted_run)


def wait_until_suspended(process):
    while psutil.Process(process.pid).status() != psutil.STATUS_STOPPED:
        assert process.poll() is None
        time.sleep(0.05)


def test_run_in_bucket_loads_when_interrupted_and_resumes_after_quota_error(
    reference_run, interrupted_run, bucket, monkeypatch, capsys
):
    workdir, flags = f"{bucket}/run", (NO_PERIODIC_SAVES, "--config.log.tensorboard=true")
    interrupt_at_step(4, workdir, monkeypatch, *flags)
    assert_trees_close(cnf_jax.load(workdir).variables, cnf_jax.load(interrupted_run).variables, 0)
    assert f"The run in {workdir} is unfinished" in capsys.readouterr().err and len(read_rows(workdir)) == 2

    with monkeypatch.context() as patch:
        patch.setattr(mock_bucket.MockBucket, "max_object_bytes", 4096)
        assert train_in_process(workdir, *flags) == 1
    assert "quota exceeded. The checkpoint of step 4 is kept. Free some space" in capsys.readouterr().err
    assert [path.name for path in (filesystem.as_location(workdir) / "saved_steps").iterdir()] == ["4"]

    assert train_in_process(workdir, *flags) == 0 and read_result(workdir)["resumed_from"] == 4
    assert_runs_equal(reference_run, workdir)
    names = [path.name for path in filesystem.as_location(workdir).iterdir()]
    assert any(name.startswith("events.out") for name in names) and "unfinished.safetensors" not in names


def test_unfinished_run_loads_checkpoint_weights(interrupted_run):
    saved = CheckpointStore(interrupted_run / "saved_steps").read(4).arrays["variables.params.stem.kernel"]
    np.testing.assert_array_equal(cnf_jax.load(interrupted_run).variables["params"]["stem"]["kernel"], saved)


@pytest.mark.slow
def test_changed_run_is_rejected_with_working_fine_tuning_command(interrupted_run):
    original_config = (interrupted_run / "config.json").read_text()
    changes = ("--config.model.channels=6", "--config.data.name=more_bars", "--config.train.steps=2")
    error, command = run_job(interrupted_run, *changes, status=1).splitlines()
    assert "model.channels was 4 and is now 6" in error and "train split had 48 examples" in error
    assert (interrupted_run / "config.json").read_text() == original_config

    program, *arguments = shlex.split(command)
    assert program == "cnf-jax" and "Starting from a trained fabric" in wait_for_job(start_command(arguments))
    assert read_result(f"{interrupted_run}_2")["steps"] == 2
    allowed_changes = (
        "--config.log.every_steps=5",
        f"--config.data.dir={interrupted_run}_2",
        "--config.train.accumulate=2",
    )
    assert "Resuming from step 4" in run_job(interrupted_run, *allowed_changes)


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["disk", "bucket"])
def test_workdir_lock_rejects_second_run_until_owner_exits(storage, tmp_path, bucket):
    """With a bucket, each process simulates a different machine."""
    workdir = tmp_path / "run" if storage == "disk" else f"{bucket}/run"
    long_run_flags = ("--config.train.steps=10000000", NO_PERIODIC_SAVES)
    long_run_flags += ("--config.evaluate.every_epochs=1000", "--config.log.every_steps=1000")
    machines = [{"MACHINE_ID": name} if storage == "bucket" else {} for name in "abc"]
    first = start_job(workdir, *long_run_flags, **machines[0])
    try:
        read_until(first, "step 1000/")
        assert f"Another run, process {first.pid}" in run_job(workdir, *long_run_flags, status=1, **machines[1])
        assert first.poll() is None
    finally:
        first.kill()
    output = run_job(workdir, *long_run_flags, trigger=(signal.SIGTERM, "row"), status=130, **machines[2])
    assert ("heartbeat" in output) == (storage == "bucket")


@pytest.mark.slow
def test_diverged_run_reports_step_and_keeps_last_finite_checkpoint(tmp_path):
    flags = ("--config.optimizer.learning_rate=1e7", "--config.log.every_steps=1")
    output = run_job(tmp_path, *flags, status=1)
    newest = list_checkpoint_steps(tmp_path / "saved_steps")[0]
    assert f"no longer finite at step {newest + 1};" in output and not (tmp_path / "model.safetensors").exists()
    arrays = CheckpointStore(tmp_path / "saved_steps").read(newest).arrays
    assert all(np.isfinite(array).all() for name, array in arrays.items() if name.startswith("variables"))


def test_broken_stdout_pipe_saves_checkpoint(interrupted_run, monkeypatch):
    def raise_broken_pipe():
        raise BrokenPipeError

    call_at_step(monkeypatch, 8, raise_broken_pipe)
    config = get_config_without_periodic_saves()
    with pytest.raises(BrokenPipeError):
        cnf_jax.train(config, interrupted_run)
    assert list_checkpoint_steps(interrupted_run / "saved_steps") == [8, 4]


def test_finished_run_returns_result_on_full_disk(reference_run):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # pytest captures in a file
            result = cnf_jax.train(subprocess_jobs.get_config(), reference_run)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result == read_result(reference_run)


def test_mismatch_error_suggests_only_usable_commands(interrupted_run, bucket, capsys):
    filesystem.copy_path(interrupted_run, filesystem.as_location(bucket))
    assert train_in_process(bucket, "--config.seed=1") == 1 and f"--workdir={bucket}/run_2 " in capsys.readouterr().err
    (interrupted_run / "unfinished.safetensors").unlink()  # the first release wrote none
    assert train_in_process(interrupted_run, "--config.seed=1") == 1
    assert capsys.readouterr().err.endswith("is now 1. Undo that to resume, or use a new workdir.\n")
