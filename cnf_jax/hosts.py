"""Multi-host runs, as on a TPU pod: cluster detection, initialization, and the exchange of values and errors.

Every host must make the same calls of `gather_values`, `broadcast_value` and `synchronize_hosts`, in the same order.
"""

import contextlib
import os
import re
import threading
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax._src import clusters, xla_bridge
from jax.experimental import multihost_utils

from cnf_jax.errors import UserError
from cnf_jax.runtime import rendezvous
from cnf_jax.runtime.host_messages import decode_message, encode_message

T = TypeVar("T")

_MAX_SHORT_MESSAGE_BYTES = 248  # most messages fit, and are sent with their length in a single all-gather
_failure_propagated = threading.Event()


class Cluster(NamedTuple):
    options: dict[str, Any]  # for `jax.distributed.initialize`
    host_index: int | None  # None if only the TPU runtime can provide it


def find_cluster() -> Cluster | None:
    """Detects a cluster without a backend or the network. JAX's detection would query cloud metadata servers."""
    if host_count := os.environ.get("JAX_NUM_PROCESSES"):
        return None if host_count == "1" else _parse_cluster_variables()
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:  # only srun sets it
        return Cluster({"cluster_detection_method": "slurm"}, int(os.environ["SLURM_PROCID"]))
    if _may_be_tpu_pod():
        return Cluster({}, None)
    has_address = os.environ.get("JAX_COORDINATOR_ADDRESS")
    return _parse_cluster_variables() if has_address and not jax.distributed.is_initialized() else None


def join() -> None:
    """Connects this process to the other hosts that its environment describes. On a single host it does nothing.

    `train` calls it. A program that uses JAX before `train` must first call it on every host.

    Raises:
        UserError: If JAX is already initialized, or if a host does not connect within 300 seconds.

    Examples:
        >>> import cnf_jax.hosts, jax
        >>> cnf_jax.hosts.join()
        >>> jax.process_count()
        1
    """
    if jax.distributed.is_initialized() or (cluster := find_cluster()) is None:
        return
    if xla_bridge.backends_are_initialized():
        if cluster.host_index is None:  # the TPU runtime has already connected the hosts
            return synchronize_hosts()
        raise UserError(
            "JAX is already initialized without the other hosts. Call cnf_jax.hosts.join() before any computation, "
            "or set JAX_NUM_PROCESSES=1 to train on a single host."
        )
    jax.config.update("jax_enable_preemption_service", False)  # it would replace the SIGTERM handler
    try:
        options = cluster.options if "coordinator_address" in cluster.options else _detect_options(cluster)
        address = options["coordinator_address"]
        bind_address = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or address  # JAX's default is every interface
        rendezvous.wait_for_hosts(address, bind_address, options["num_processes"], options["process_id"])
        jax.distributed.initialize(**options, coordinator_bind_address=bind_address)
    except UserError:
        raise
    except (RuntimeError, ValueError) as error:
        raise UserError(f"Cannot join the other hosts: {error} For a single host, set JAX_NUM_PROCESSES=1.") from error
    synchronize_hosts()  # the first collective has a short timeout, so run it while the hosts are synchronized


def _detect_options(cluster: Cluster) -> dict[str, Any]:
    """Runs the detection of `jax.distributed.initialize`, which does not expose the address before it listens."""
    address, host_count, host_index, device_ids = clusters.ClusterEnv.auto_detect_unset_distributed_params(
        os.environ.get("JAX_COORDINATOR_ADDRESS") or None,
        None,
        None,
        None,
        cluster.options.get("cluster_detection_method"),
        int(rendezvous.JOIN_TIMEOUT_SECONDS),
    )
    if None in (address, host_count, host_index):
        raise ValueError("JAX found no coordinator in the Slurm or TPU environment.")
    return {
        "coordinator_address": address,
        "num_processes": host_count,
        "process_id": host_index,
        "local_device_ids": None if os.environ.get("JAX_LOCAL_DEVICE_IDS") else device_ids,
        "cluster_detection_method": "deactivate",
    }


def is_primary_host() -> bool:
    """Returns whether this is host 0, which logs and writes the files."""
    return jax.process_index() == 0


def gather_values(value: T) -> list[T]:
    """Returns the `value` of each host. If a host has failed since the last exchange, raises its error instead."""
    if jax.process_count() == 1:
        return [value]
    messages = _all_gather((None, value))
    for host_index, (failure, _) in enumerate(messages):
        if failure:
            _failure_propagated.set()
            is_interrupt, error_message = failure
            raise (KeyboardInterrupt if is_interrupt else UserError)(f"Host {host_index}: {error_message}")
    return [value for _, value in messages]


def broadcast_value(value: T) -> T:
    """Returns the `value` of host 0 on every host."""
    return gather_values(value)[0]


def synchronize_hosts() -> None:
    """Waits for all hosts. Call it before a collective computation, which would hang if a host has failed."""
    gather_values(None)


@contextlib.contextmanager
def propagate_failures() -> Iterator[None]:
    """Raises an error from one host on all the others at their next exchange. The block ends with a barrier."""
    _failure_propagated.clear()
    try:
        yield
        synchronize_hosts()
    except (Exception, KeyboardInterrupt) as error:
        if jax.process_count() > 1 and not _failure_propagated.is_set():
            _failure_propagated.set()
            is_interrupt = isinstance(error, KeyboardInterrupt)
            failure = (is_interrupt, "Stopped." if is_interrupt else str(error) or repr(error))
            try:
                _all_gather((failure, None))
            except (RuntimeError, ValueError):  # a host has disconnected, which probably also caused `error`
                if not (is_interrupt or isinstance(error, UserError)):
                    raise UserError(
                        f"Lost the connection to another host ({error!s:.200}). The checkpoints are kept. "
                        "Run the same command on every host to resume."
                    ) from error
        raise


def is_platform_allowed(*platforms: str) -> bool:
    """Returns whether `JAX_PLATFORMS` is unset or starts with one of `platforms`."""
    requested = os.environ.get("JAX_PLATFORMS")
    return not requested or requested.split(",")[0] in platforms


def _all_gather(message: Any) -> list[Any]:
    data = encode_message(message)

    def gather_packets(payload_bytes: int) -> np.ndarray:
        packet = len(data).to_bytes(8) + data[:payload_bytes].ljust(payload_bytes)
        return multihost_utils.process_allgather(np.frombuffer(packet, np.uint8))

    packets = gather_packets(_MAX_SHORT_MESSAGE_BYTES)
    if (max_length := max(int.from_bytes(packet[:8].tobytes()) for packet in packets)) > _MAX_SHORT_MESSAGE_BYTES:
        packets = gather_packets(1 << max_length.bit_length())  # powers of two limit the number of compilations
    return [decode_message(packet[8:].tobytes()) for packet in packets]


def _parse_cluster_variables() -> Cluster:
    names = ("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")
    address, count, index = (os.environ.get(name, "") for name in names)
    if not (re.fullmatch(r".+:\d+", address) and count.isdecimal() and index.isdecimal() and int(index) < int(count)):
        raise UserError(
            "A multi-host run needs JAX_COORDINATOR_ADDRESS=HOST:PORT, JAX_NUM_PROCESSES=N, and a JAX_PROCESS_ID "
            f"from 0 to N-1. Their values are {address!r}, {count!r} and {index!r}."
        )
    options = {"coordinator_address": address, "num_processes": int(count), "process_id": int(index)}
    return Cluster(options | {"cluster_detection_method": "deactivate"}, int(index))


def _may_be_tpu_pod() -> bool:
    if not (is_platform_allowed("tpu") and find_spec("libtpu") and _has_tpu_chips()):
        return False
    if workers := os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES"):
        return "," in workers
    return "TPU_SKIP_MDS_QUERY" not in os.environ  # a TPU VM's metadata lists its workers


def _has_tpu_chips() -> bool:
    return any(Path("/dev").glob("accel[0-9]*")) or any(Path("/dev/vfio").glob("[0-9]*"))
