"""Waits until every host has started, before `jax.distributed.initialize`, which aborts the process on a timeout.

Host 0 listens at the coordinator's address. Each other host sends its index and the host count as one line of JSON.
Host 0 closes the port, for JAX to reuse, and replies with an error message, which is empty if all hosts have connected.
"""

import contextlib
import json
import socket
import sys
import time
from typing import Any

from cnf_jax.errors import UserError

JOIN_TIMEOUT_SECONDS = 300.0
_POLL_INTERVAL_SECONDS = 0.2
_REQUEST_TIMEOUT_SECONDS = 5.0
_LOG_DELAY_SECONDS = 10.0
_MAX_LINE_BYTES = 4096
_ADVICE = "Start the same command on every host, or set JAX_NUM_PROCESSES=1 to train on a single host."


def wait_for_hosts(address: str, bind_address: str, host_count: int, host_index: int) -> None:
    """Blocks until `host_count` hosts have connected. After `JOIN_TIMEOUT_SECONDS`, raises `UserError` on each one."""
    timer = _JoinTimer(address)
    if host_index == 0:
        error_message = _accept_hosts(bind_address, host_count, timer)
    else:
        error_message = _register_host(address, host_count, host_index, timer)
    if error_message:
        raise UserError(f"{error_message} {_ADVICE}")


class _JoinTimer:
    def __init__(self, address: str) -> None:
        self._address, self._start_time, self._has_logged = address, time.monotonic(), False

    def has_expired(self) -> bool:
        """Returns whether the join has timed out. Logs one message once `_LOG_DELAY_SECONDS` have passed."""
        elapsed_seconds = time.monotonic() - self._start_time
        if elapsed_seconds > _LOG_DELAY_SECONDS and not self._has_logged:
            self._has_logged = True
            print(f"Waiting up to {JOIN_TIMEOUT_SECONDS:g} s for the other hosts at {self._address}.", file=sys.stderr)
        return elapsed_seconds > JOIN_TIMEOUT_SECONDS


def _accept_hosts(bind_address: str, host_count: int, timer: _JoinTimer) -> str:
    connections: list[socket.socket] = []
    missing_indices, error_message = set(range(1, host_count)), ""
    with contextlib.ExitStack() as stack:
        with _create_server(bind_address, host_count, timer) as server:
            server.settimeout(_POLL_INTERVAL_SECONDS)
            while missing_indices and not error_message and not timer.has_expired():
                try:
                    connection = stack.enter_context(server.accept()[0])
                    index, peer_host_count = map(int, _receive_json(connection, _REQUEST_TIMEOUT_SECONDS))
                except (OSError, ValueError, TypeError):  # no connection yet, or one from another program
                    continue
                connections.append(connection)
                if peer_host_count != host_count:
                    error_message = f"JAX_NUM_PROCESSES is {host_count} on host 0, {peer_host_count} on host {index}."
                elif index not in missing_indices:
                    error_message = f"Two hosts have JAX_PROCESS_ID={index}."
                missing_indices.discard(index)
        if missing_indices and not error_message:
            indices = ", ".join(map(str, sorted(missing_indices)[:10]))
            error_message = (
                f"{len(missing_indices)} of {host_count} hosts did not join within {JOIN_TIMEOUT_SECONDS:g} s "
                f"(missing: {indices}). Host 0 listened at {bind_address}; JAX_COORDINATOR_BIND_ADDRESS changes that."
            )
        for connection in connections:
            with contextlib.suppress(OSError):
                _send_json(connection, error_message)
    return error_message


def _create_server(bind_address: str, host_count: int, timer: _JoinTimer) -> socket.socket:
    host, port = _split_address(bind_address)
    while True:
        try:
            family, *_, socket_address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            is_ipv6 = family == socket.AF_INET6
            return socket.create_server(socket_address, family=family, backlog=host_count, dualstack_ipv6=is_ipv6)
        except OSError as error:
            # Kubernetes publishes the name of a pod only after the pod has started.
            if not isinstance(error, socket.gaierror) or timer.has_expired():
                raise UserError(
                    f"Host 0 cannot listen at {bind_address}: {error}. Set JAX_COORDINATOR_ADDRESS to a free port "
                    "at an address of that host, or behind NAT set JAX_COORDINATOR_BIND_ADDRESS to one."
                ) from error
            time.sleep(_POLL_INTERVAL_SECONDS)


def _register_host(address: str, host_count: int, host_index: int, timer: _JoinTimer) -> str:
    socket_address = _split_address(address)
    while True:
        try:
            with socket.create_connection(socket_address, _REQUEST_TIMEOUT_SECONDS) as connection:
                _send_json(connection, [host_index, host_count])
                reply = _receive_json(connection, JOIN_TIMEOUT_SECONDS + _REQUEST_TIMEOUT_SECONDS)
            if not isinstance(reply, str):
                raise ValueError("unexpected reply")
            return reply
        except (OSError, ValueError) as error:  # host 0 has not started, or its previous run still holds the port
            if timer.has_expired():
                return f"Host 0 did not respond at {address} within {JOIN_TIMEOUT_SECONDS:g} s ({error})."
            time.sleep(_POLL_INTERVAL_SECONDS)


def _split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise UserError(f"The coordinator's address must be HOST:PORT, with a port from 1 to 65535, not {address!r}.")
    return host.strip("[]"), int(port)


def _send_json(connection: socket.socket, value: Any) -> None:
    connection.sendall(json.dumps(value).encode() + b"\n")


def _receive_json(connection: socket.socket, timeout_seconds: float) -> Any:
    connection.settimeout(timeout_seconds)
    with connection.makefile("rb") as stream:
        return json.loads(stream.readline(_MAX_LINE_BYTES))
