"""The connections between hosts. Every socket is on 127.0.0.1."""

import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from cnf_jax import UserError
from cnf_jax.runtime import rendezvous
from tests import subprocess_jobs
from tests.helpers import run_python


def get_free_address():
    return subprocess_jobs.create_host_environments()[0]["JAX_COORDINATOR_ADDRESS"]


def run_rendezvous(hosts):
    """Returns the exception, or None, of each `(host_count, host_index)` in `hosts`."""
    address = get_free_address()
    with ThreadPoolExecutor(len(hosts)) as pool:
        futures = [pool.submit(rendezvous.wait_for_hosts, address, address, *host) for host in hosts]
    return [future.exception() for future in futures]


def test_hosts_connect_in_any_order():
    assert run_rendezvous([(3, 2), (3, 1), (3, 0)]) == [None] * 3


@pytest.mark.parametrize(
    ("hosts", "message"),
    [
        ([(2, 1)], "Host 0 did not respond at 127.0.0.1"),
        ([(3, 0), (3, 1)], "1 of 3 hosts did not join within 1 s (missing: 2)"),
        ([(3, 0), (3, 1), (3, 1)], "Two hosts have JAX_PROCESS_ID=1"),
        ([(2, 0), (3, 1)], "JAX_NUM_PROCESSES is 2 on host 0, 3 on host 1"),
    ],
)
def test_join_error_is_reported_on_every_started_host(hosts, message, monkeypatch):
    monkeypatch.setattr(rendezvous, "JOIN_TIMEOUT_SECONDS", 1)
    for error in run_rendezvous(hosts):
        assert isinstance(error, UserError) and message in str(error)


def test_used_or_out_of_range_port_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(UserError, match=f"cannot listen at {address}"):
            rendezvous.wait_for_hosts(address, address, 2, 0)
    with pytest.raises(UserError, match="port from 1 to 65535"):
        rendezvous.wait_for_hosts("127.0.0.1:70000", "127.0.0.1:70000", 2, 1)


@pytest.mark.slow
@pytest.mark.parametrize("host_index", [0, 1])
def test_command_reports_missing_host_in_one_line(host_index, tmp_path):
    script = f"""
from cnf_jax.cli.main import main
from cnf_jax.runtime import rendezvous
rendezvous.JOIN_TIMEOUT_SECONDS = 1
raise SystemExit(main(["train", "--config=quickstart", "--workdir={tmp_path}"]))
"""
    process = run_python("-c", script, JAX_PLATFORMS="cpu", **subprocess_jobs.create_host_environments()[host_index])
    (line,) = process.stderr.splitlines()
    assert process.returncode == 1 and line.startswith("error: ") and "JAX_NUM_PROCESSES=1" in line


def test_two_hosts_train_and_listen_only_at_the_given_address(tmp_path):
    flags = ("--config.train.steps=10000000", "--config.train.checkpoint_seconds=1000")
    processes = [
        subprocess_jobs.start_job(tmp_path, *flags, **variables)
        for variables in subprocess_jobs.create_host_environments()
    ]
    try:
        subprocess_jobs.read_until(processes[0], "step 4/")
        connections = psutil.Process(processes[0].pid).net_connections()
    finally:
        for process in processes:
            process.kill()
            process.communicate()
    addresses = {connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN}
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
