"""Measures the cost of a checkpoint: `python experiments/saving.py DIRECTORY [CONFIG ...]`.

DIRECTORY may be in a bucket. The state has random values, which do not compress. Training blocks only while the state
is copied to the host, but on a CPU it also loses the CPU time of the write, so "share" is based on the larger time.
"""

import json
import sys
import time
import uuid
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs without installing the package

import jax
import numpy as np

import cnf_jax
from cnf_jax.runtime import filesystem
from cnf_jax.runtime.workdir_lock import acquire_lock
from cnf_jax.sweeps.slots import get_processor_name, list_usable_cores
from cnf_jax.training.config import parse_config
from cnf_jax.training.experiment import create_spec_from_metadata
from cnf_jax.training.optimizers import create_model_optimizer
from cnf_jax.training.saving import CheckpointSaver
from cnf_jax.training.step import init_state

DEFAULT_CONFIGS = ("mnist_dense", "cifar10_dense", "cifar10_dense:paper")
SAVE_COUNT = 3  # the third save also deletes the first checkpoint


def measure_checkpoint_cost(name: str, directory: filesystem.Location) -> dict[str, Any]:
    config, rng = parse_config(cnf_jax.get_config(name)), np.random.default_rng(0)
    model_spec = create_spec_from_metadata(config)
    optimizer = create_model_optimizer(model_spec, config.optimizer, 100)
    shapes = jax.eval_shape(lambda: init_state(model_spec, optimizer, 0))
    state = jax.device_put(jax.tree.map(lambda x: rng.standard_normal(x.shape, "f").astype(x.dtype), shapes))
    times = []
    with acquire_lock(directory) as lock_file, CheckpointSaver(directory, model_spec, lock_file) as saver:
        for step in range(1, SAVE_COUNT + 1):
            start_time, start_cpu_time = time.perf_counter(), time.process_time()
            saver.save(state._replace(step=np.int32(step)), {})
            blocked_seconds = time.perf_counter() - start_time
            saver.wait()
            times.append((blocked_seconds, time.perf_counter() - start_time, time.process_time() - start_cpu_time))
    blocked_seconds, total_seconds, cpu_seconds = np.mean(times, axis=0).round(3).tolist()
    return {
        "config": name,
        "mebibytes": round(sum(leaf.nbytes for leaf in jax.tree.leaves(state)) / 2**20),
        "seconds": {"blocked": blocked_seconds, "until_written": total_seconds, "processor": cpu_seconds},
        "share": round(max(blocked_seconds, cpu_seconds) / config.train.checkpoint_seconds, 4),
    }


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    core_count, device_kind = len(list_usable_cores()), jax.devices()[0].device_kind
    print(f"{get_processor_name()}, {core_count} core(s), {device_kind}, jax {jax.__version__}")
    for name in sys.argv[2:] or DEFAULT_CONFIGS:
        scratch_directory = filesystem.as_location(sys.argv[1]) / f"saving_{uuid.uuid4().hex}"
        try:
            print(json.dumps(measure_checkpoint_cost(name, scratch_directory)), flush=True)
        finally:
            filesystem.remove_directory(scratch_directory)
