"""Divides this machine's devices among concurrent runs, without starting a JAX backend in this process."""

import os
import platform
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from cnf_jax import hosts
from cnf_jax.errors import UserError


class Slot(NamedTuple):
    """The resources of one run at a time. If `gpu` and `cores` are unset, it is the whole machine or TPU slice."""

    gpu: str | None = None
    cores: tuple[int, ...] = ()


def find_slots(job_count: int | None) -> list[Slot]:
    if (has_tpu := _has_tpu()) or hosts.find_cluster():
        _check_job_count(job_count, 1, "the whole TPU slice" if has_tpu else "all hosts")
        return [Slot()]
    if gpus := _list_gpus():
        _check_job_count(job_count, len(gpus), "one GPU")
        return [Slot(gpu) for gpu in gpus[:job_count]]
    if job_count is None or job_count == 1:
        return [Slot()]
    cores = list_usable_cores()
    _check_job_count(job_count, len(cores), "at least one core")
    core_groups = [cores[len(cores) * i // job_count : len(cores) * (i + 1) // job_count] for i in range(job_count)]
    return [Slot(cores=tuple(group) if hasattr(os, "sched_setaffinity") else ()) for group in core_groups]


def get_host_index() -> int:
    """Returns the index of this host in a multi-host run, or 0 on a single host."""
    if (cluster := hosts.find_cluster()) and cluster.host_index is not None:
        return cluster.host_index
    if not _has_tpu():
        return 0
    if os.environ.get("TPU_WORKER_ID", "").isdigit():
        return int(os.environ["TPU_WORKER_ID"])
    # Only the TPU runtime has the index. A process that initializes it locks the chips, so query it in a subprocess.
    query = subprocess.run([sys.executable, "-Pc", "import jax; print(jax.process_index())"], capture_output=True)
    if query.returncode:
        cause = query.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise UserError(
            f"Cannot initialize the TPU ({cause}). Stop the process that uses it, or set JAX_PLATFORMS=cpu."
        )
    return int(query.stdout.split()[-1])


def list_usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def get_processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())


def _has_tpu() -> bool:
    return hosts.is_platform_allowed("tpu") and ("TPU_WORKER_ID" in os.environ or find_spec("libtpu") is not None)


def _list_gpus() -> list[str]:
    if not hosts.is_platform_allowed("cuda", "gpu"):
        return []
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        device_ids = [name.strip() for name in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
        # As in CUDA, the list ends at the first entry that is not a device ID, such as -1.
        is_valid = [name.isdigit() or name.startswith(("GPU-", "MIG-")) for name in device_ids]
        return list(dict.fromkeys(device_ids[: [*is_valid, False].index(False)]))
    if not shutil.which("nvidia-smi"):
        return []
    # Use UUIDs, because nvidia-smi and CUDA may index the same GPUs differently.
    query = subprocess.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True)
    return [] if query.returncode else query.stdout.split()


def _check_job_count(job_count: int | None, maximum: int, resource: str) -> None:
    if job_count is not None and job_count > maximum:
        raise UserError(f"jobs must be at most {maximum} on this machine, not {job_count}: each run uses {resource}.")
