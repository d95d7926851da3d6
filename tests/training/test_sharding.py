"""The result of a run is independent of the devices, the hosts, weight sharding and gradient accumulation."""

import signal

import jax
import numpy as np
import pytest

import cnf_jax
from cnf_jax.runtime.filesystem import as_location
from cnf_jax.tasks.targets import prepare_targets
from cnf_jax.training.config import parse_config
from cnf_jax.training.experiment import create_model_spec
from cnf_jax.training.optimizers import create_optimizer
from cnf_jax.training.sharding import copy_to_devices, copy_to_host, create_shardings
from cnf_jax.training.step import create_train_steps, init_state
from tests.helpers import assert_trees_close, create_bar_dataset, create_tiny_config, run_python
from tests.subprocess_jobs import (
    NO_PERIODIC_SAVES,
    create_host_environments,
    get_config_without_periodic_saves,
    read_result,
    read_rows,
    run_job,
    start_job,
    wait_for_job,
)

SHARD_WEIGHTS = "--config.train.shard_weights=true"
SIGTERM_BEFORE_FIRST_STEP = (signal.SIGTERM, r"open .*/orbax/checkpoint/(__pycache__/)?__init__")


def assert_runs_close(expected_workdir, workdir, tolerance=1e-4):
    assert_trees_close(cnf_jax.load(workdir).variables, cnf_jax.load(expected_workdir).variables, tolerance)
    assert read_result(workdir)["test"] == pytest.approx(read_result(expected_workdir)["test"], rel=tolerance)
    assert_trees_close(read_rows(workdir), read_rows(expected_workdir), 10 * tolerance)  # the strengths are rounded


def run_on_two_hosts(workdir, *flags, second_flags=(), status=0, trigger=None, **options):
    """Returns the output of each host. `second_flags` and `trigger` apply only to the second host."""
    first_host, second_host = create_host_environments()
    processes = [
        start_job(workdir, *flags, **first_host, **options),
        start_job(workdir, *flags, *second_flags, trigger=trigger, **second_host, **options),
    ]
    try:
        return [wait_for_job(process, status) for process in processes]
    finally:
        processes[1].kill()


@pytest.mark.slow
def test_two_hosts_stop_together_and_one_device_resumes(reference_run, tmp_path):
    """Only the second host receives the signal."""
    first, second = run_on_two_hosts(
        tmp_path, NO_PERIODIC_SAVES, SHARD_WEIGHTS, trigger=SIGTERM_BEFORE_FIRST_STEP, status=130
    )
    assert "2 × cpu of 2 hosts" in first and "parameters" not in second
    assert all("Stopped and saved at step 1." in output for output in (first, second))
    config = get_config_without_periodic_saves()
    assert cnf_jax.train(config, tmp_path)["resumed_from"] == 1
    assert_runs_close(reference_run, tmp_path)


@pytest.mark.slow
def test_run_in_bucket_resumes_from_four_devices_on_two_hosts(reference_run, bucket):
    workdir = f"{bucket}/run"
    output = run_job(
        workdir,
        NO_PERIODIC_SAVES,
        SHARD_WEIGHTS,
        trigger=(signal.SIGTERM, "row 9$"),
        status=130,
        JAX_NUM_CPU_DEVICES="4",
    )
    assert "4 × cpu" in output
    first, second = run_on_two_hosts(workdir, JAX_NUM_CPU_DEVICES="2")
    assert "Resuming from step 9" in first and "test accuracy" in first and "step" not in second
    assert (read_result(workdir)["hosts"], len(read_result(workdir)["devices"])) == (2, 4)
    assert_runs_close(reference_run, workdir)
    assert "already finished" in run_on_two_hosts(workdir)[0]


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [16, 15])
def test_two_hosts_match_one_with_streaming_accumulation_and_keep_best(batch_size, tmp_path):
    """Muon needs unsharded kernels, 4 layers use a scan, and two hosts cannot divide a batch of 15 evenly."""
    keys = {"data.name": "lazy_bars", "train.batch_size": batch_size, "train.steps": 5, "train.keep": "best"}
    keys |= {"train.accumulate": 2, "optimizer.name": "muon", "model.layers": 4} if batch_size == 16 else {}
    flags = [NO_PERIODIC_SAVES, *(f"--config.{key}={value}" for key, value in keys.items())]
    run_job(tmp_path / "one", *flags)
    run_on_two_hosts(tmp_path / "two", *flags, SHARD_WEIGHTS)
    assert_runs_close(tmp_path / "one", tmp_path / "two", 1e-3)


@pytest.mark.slow
def test_hosts_with_different_workdir_or_data_are_rejected(tmp_path):
    for output in run_on_two_hosts(tmp_path, second_flags=[f"--workdir={tmp_path}/other"], status=1, MACHINE_ID="a"):
        assert "other is not the workdir of host 0" in output
    for output in run_on_two_hosts(tmp_path, second_flags=["--config.data.name=more_bars"], status=1):
        assert "Hosts 0 and 1 differ in data.name, the data" in output
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_sweep_in_bucket_runs_each_point_on_both_hosts(reference_run, bucket):
    flags = (NO_PERIODIC_SAVES, "--sweep=model.dropout=0.1,0.0")
    for output in run_on_two_hosts(
        f"{bucket}/sweep", *flags, command="sweep", trigger=SIGTERM_BEFORE_FIRST_STEP, status=130
    ):
        assert "resume the sweep" in output and "[2/2]" not in output
    first, second = run_on_two_hosts(f"{bucket}/sweep", *flags, command="sweep")
    assert first.count("2 × cpu of 2 hosts") == 2 and "The tables" in first and "The tables" not in second
    directory = as_location(f"{bucket}/sweep")
    assert (directory / "sweep.csv").read_text().count(",finished,") == 2
    assert_runs_close(reference_run, next(path for path in directory.iterdir() if path.name.startswith("dropout-0.1")))
    assert "2 of 2 runs have finished already" in run_job(directory, *flags, command="sweep")


def test_accumulated_gradients_match_full_batch():
    """The model has no batch norm, whose statistics are per microbatch. The microbatches differ in total weight."""
    dataset = create_bar_dataset(("mask",))
    masks = dataset.train["mask"].astype(np.int32)
    masks[::4, :3] = -1

    def train_two_steps(microbatch_count):
        changes = {"model": {"norm": "none", "layers": 2, "scales": 1}, "loss": {"class_weights": (1, 3)}}
        config = parse_config(
            create_tiny_config(train={"accumulate": microbatch_count}, optimizer={"name": "sgd"}, **changes)
        )
        model_spec, optimizer = (
            create_model_spec(config, *prepare_targets(dataset)),
            create_optimizer(config.optimizer, 2),
        )
        data = {"input": dataset.train["input"], "mask": masks}
        train_steps = create_train_steps(model_spec, optimizer, config, 10)
        state, metrics = train_steps(init_state(model_spec, optimizer, 0), data, np.arange(32).reshape(2, 16), 2)
        return jax.device_get((state.variables, state.optimizer_state, metrics))

    assert_trees_close(train_two_steps(4), train_two_steps(1), 1e-5)


def test_prng_key_round_trips_through_host():
    state = {"key": jax.random.key(7)}
    shapes = jax.eval_shape(lambda: state)
    assert isinstance(copy_to_host(state)["key"], np.ndarray)
    restored = copy_to_devices(copy_to_host(state), shapes, create_shardings(shapes, shard_weights=True))
    assert restored["key"] == state["key"]


@pytest.mark.slow
def test_state_of_largest_paper_fabric_is_sharded():
    """Checks the shard shapes and the step that is lowered for a TPU, without allocating the state."""
    script = """
import math, re, jax, numpy as np, cnf_jax
from cnf_jax.configs.overrides import apply_overrides
from cnf_jax.training import experiment, optimizers, sharding, step
from cnf_jax.training.config import parse_config

jax.default_backend = lambda: "tpu"
keys = {"model.layers": "16", "model.channels": "256", "train.shard_weights": "true", "train.accumulate": "2"}
config = parse_config(apply_overrides(cnf_jax.get_config("cifar10_dense:paper"), keys))
model_spec = experiment.create_spec_from_metadata(config)
optimizer = optimizers.create_optimizer(config.optimizer, 10)
shapes = jax.eval_shape(lambda: step.init_state(model_spec, optimizer, 0))
shardings = sharding.create_shardings(shapes, True)
state = jax.tree.map(lambda leaf, each: leaf.update(sharding=each), shapes, shardings)
total_size = sum(leaf.size for leaf in jax.tree.leaves(state))
shard_size = sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) for leaf in jax.tree.leaves(state))
assert total_size > 2 * 140e6 and shard_size < 1.01 * total_size / 8, (total_size, shard_size)

data = {"input": np.zeros((64, 32, 32, 3), np.uint8), "label": np.zeros(64, np.int32)}
train_steps = step.create_train_steps(model_spec, optimizer, config, 10, shardings)
traced = train_steps.trace(state, data, np.zeros((1, 64), np.int32), 1)
signature = re.search(r"func.func public @main.*", traced.lower(lowering_platforms=("tpu",)).as_text())[0]
kernels = re.findall(r"x256x256xf32> [^>]*>", signature)
assert len(kernels) > 100 and all('"batch"' in kernel for kernel in kernels), kernels
"""
    process = run_python("-c", script, JAX_NUM_CPU_DEVICES="8", JAX_PLATFORMS="cpu")
    assert process.returncode == 0, process.stderr
