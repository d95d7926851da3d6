"""An exclusive lock on a workdir that needs no `flock`, and so also works in a bucket.

Each process creates a lock file and then lists the others, so of two that start together at least one sees the other.
The file name identifies the owner, whose liveness a process on the same machine checks directly. For other machines
the owner writes a heartbeat counter to the file, which is stale once that stops changing. No clocks are compared.
"""

import contextlib
import hashlib
import itertools
import re
import socket
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from cnf_jax.errors import UserError
from cnf_jax.runtime import filesystem
from cnf_jax.runtime.filesystem import Location

HEARTBEAT_INTERVAL_SECONDS, HEARTBEAT_TIMEOUT_SECONDS = 5.0, 30.0
_OWNER_PATTERN = r"\d+_(?P<host>[^_]*)_(?P<machine_id>\w{8})_(?P<pid>\d+)_(?P<start_time>\d+)_(?P<directory_id>\w{8})"


@contextlib.contextmanager
def acquire_lock(directory: Location, owner_kind: str = "run", group: str = "run") -> Iterator[Location]:
    """Locks `directory` against other processes of `group`, and yields the lock file for `check_lock_held`."""
    prefix, process = f".in_use_{group}_", psutil.Process()
    identity = f"{get_host_name()}_{_compute_machine_id()}_{process.pid}_{process.create_time():.0f}"
    lock_path = directory / f"{prefix}{time.time_ns()}_{identity}_{_compute_directory_id(directory)}"
    release_event = threading.Event()
    heartbeat_thread = threading.Thread(target=_write_heartbeats, args=(lock_path, release_event), daemon=True)
    heartbeat_thread.start()
    try:
        with filesystem.wrap_storage_errors(f"Cannot use {directory} as the workdir"):
            filesystem.create_directory(directory)
            lock_path.write_bytes(b"0")
            for path in filesystem.list_children(directory):
                owner = path.name != lock_path.name and re.fullmatch(re.escape(prefix) + _OWNER_PATTERN, path.name)
                if owner and not _wait_for_release(path, owner, is_newer=path.name > lock_path.name):
                    raise UserError(
                        f"Another {owner_kind}, process {owner['pid']} on {owner['host']}, is using {directory}. "
                        "Wait for it, stop it, or choose another workdir."
                    )
        yield lock_path
    finally:
        release_event.set()
        heartbeat_thread.join()
        with contextlib.suppress(Exception):  # the next process removes a stale lock file
            lock_path.unlink()


def check_lock_held(lock_path: Location) -> None:
    """Raises `UserError` if `lock_path` was removed as stale, as after a long suspension or network outage."""
    if not lock_path.exists():
        raise UserError(f"Lost the lock on {lock_path.parent}: it was removed, or another run has locked it. Stopping.")


def get_host_name() -> str:
    return re.sub(r"[^A-Za-z0-9.-]", "-", socket.gethostname())


def _write_heartbeats(lock_path: Location, release_event: threading.Event) -> None:
    for count in itertools.count(1):
        if release_event.wait(HEARTBEAT_INTERVAL_SECONDS):
            return
        with contextlib.suppress(Exception):  # the next write may succeed, and the run reports its own storage errors
            if lock_path.exists():
                lock_path.write_bytes(b"%d" % count)


def _wait_for_release(lock_path: Location, owner: re.Match[str], is_newer: bool) -> bool:
    """Returns whether another process's `lock_path` was released, or was stale and has been removed.

    A live owner is waited for only if its lock `is_newer` than that of this process, because it will then back off.
    """
    is_alive = _is_owner_alive(owner, lock_path.parent)
    deadline = time.monotonic() + HEARTBEAT_TIMEOUT_SECONDS
    first_heartbeat = _read_heartbeat(lock_path)
    if is_alive is None:
        print(f"Waiting up to {HEARTBEAT_TIMEOUT_SECONDS:.0f} s for a heartbeat from {owner['host']}.", file=sys.stderr)
    while lock_path.exists():
        has_timed_out = time.monotonic() > deadline
        if is_alive is None and (heartbeat := _read_heartbeat(lock_path)):
            first_heartbeat = first_heartbeat or heartbeat
            is_alive = heartbeat != first_heartbeat or None
        if is_alive and (has_timed_out or not is_newer):
            return False
        if is_alive is False or has_timed_out:
            lock_path.unlink(missing_ok=True)
            break
        time.sleep(HEARTBEAT_INTERVAL_SECONDS / 10)
    return True


def _read_heartbeat(lock_path: Location) -> bytes:
    try:
        return filesystem.read_bytes(lock_path)
    except FileNotFoundError:
        return b""


def _is_owner_alive(owner: re.Match[str], directory: Location) -> bool | None:
    """Returns None if unknown: `owner` is on another machine, its PID was reused, or `directory` is a copy."""
    if owner["machine_id"] != _compute_machine_id():
        return None
    try:
        process = psutil.Process(int(owner["pid"]))
        if process.status() == psutil.STATUS_ZOMBIE:
            return False
        is_same_process = abs(process.create_time() - int(owner["start_time"])) < 2
        return (is_same_process and owner["directory_id"] == _compute_directory_id(directory)) or None
    except psutil.NoSuchProcess:
        return False
    except psutil.Error:
        return None


def _compute_machine_id() -> str:
    """Returns an ID of this PID namespace. The host name is not enough, because containers may share it."""
    boot_id, namespace = Path("/proc/sys/kernel/random/boot_id"), Path("/proc/self/ns/pid")
    return _compute_digest(
        socket.gethostname(), boot_id.exists() and boot_id.read_text(), namespace.exists() and namespace.readlink()
    )


def _compute_directory_id(directory: Location) -> str:
    return _compute_digest(directory if filesystem.is_in_bucket(directory) else Path(directory).resolve())


def _compute_digest(*values: object) -> str:
    return hashlib.sha256(ascii([*map(str, values)]).encode()).hexdigest()[:8]
