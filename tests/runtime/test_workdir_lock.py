import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from cnf_jax import UserError
from cnf_jax.runtime import workdir_lock
from cnf_jax.runtime.filesystem import as_location
from cnf_jax.runtime.workdir_lock import acquire_lock, check_lock_held


@pytest.fixture(autouse=True)
def short_heartbeat_interval(monkeypatch):
    monkeypatch.setattr(workdir_lock, "HEARTBEAT_INTERVAL_SECONDS", 0.02)


@pytest.fixture(params=["disk", "bucket"])
def directory(request, tmp_path, bucket):
    return as_location(tmp_path / "run" if request.param == "disk" else f"{bucket}/run")


@pytest.mark.parametrize("machine_id", [workdir_lock._compute_machine_id(), "remote00"], ids=["local", "remote"])
def test_locked_directory_is_rejected(machine_id, directory, monkeypatch):
    with acquire_lock(directory) as lock_path:
        monkeypatch.setattr(workdir_lock, "_compute_machine_id", lambda: machine_id)
        with pytest.raises(UserError, match="Another run, process"), acquire_lock(directory):
            pass
        assert [path.name for path in directory.iterdir()] == [lock_path.name]
    assert not lock_path.exists()


def test_stale_lock_is_replaced_and_its_owner_detects_the_loss(directory, monkeypatch):
    monkeypatch.setattr(workdir_lock, "HEARTBEAT_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(workdir_lock, "_write_heartbeats", lambda lock_path, release_event: None)
    with acquire_lock(directory) as stale_lock_path:
        check_lock_held(stale_lock_path)
        monkeypatch.setattr(workdir_lock, "_compute_machine_id", lambda: "remote00")
        with acquire_lock(directory), pytest.raises(UserError, match="Lost the lock"):
            check_lock_held(stale_lock_path)


def test_copy_of_locked_directory_is_not_locked(tmp_path, monkeypatch):
    monkeypatch.setattr(workdir_lock, "HEARTBEAT_TIMEOUT_SECONDS", 0.1)
    original = tmp_path / "original"
    with acquire_lock(original), acquire_lock(shutil.copytree(original, tmp_path / "copy")) as lock_path:
        assert list(lock_path.parent.iterdir()) == [lock_path]


def test_exactly_one_of_two_concurrent_attempts_acquires_the_lock(directory, monkeypatch):
    barrier, list_children = threading.Barrier(2), workdir_lock.filesystem.list_children

    def list_children_concurrently(path):
        barrier.wait()
        children = list_children(path)
        barrier.wait()
        return children

    monkeypatch.setattr(workdir_lock.filesystem, "list_children", list_children_concurrently)

    def acquire_and_release():
        with acquire_lock(directory):
            pass

    with ThreadPoolExecutor(2) as executor:
        futures = [executor.submit(acquire_and_release) for _ in range(2)]
    assert {type(future.exception()) for future in futures} == {type(None), UserError}
