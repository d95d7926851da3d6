"""Jobs that run `cnf_jax.train` in a subprocess with a new workdir, and time it by polling its `metrics.jsonl`."""

import json
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import cnf_jax
from experiments.benchmarks import cases
from experiments.benchmarks.cases import Workload
from experiments.benchmarks.jobs import Job, create_random_examples

POLL_SECONDS = 0.01


def create_startup_job(workload: Workload) -> Job:
    """Measures the time from the start of the process to the end of its first training step."""
    config = create_training_config(workload)
    config["log"]["every_steps"] = 1
    return Job(lambda: _measure_step_times([1], workload, config)[0], {}, needs_warm_up=False)


def create_epoch_job(workload: Workload) -> Job:
    """Measures the time per step in the second epoch, including augmentation and logging."""
    config = create_training_config(workload) | {"augment": {"shift": min(4, max(workload.size) - 1), "flip": True}}
    steps_per_epoch = workload.example_count // workload.batch_size

    def sample() -> float:
        start_time, end_time = _measure_step_times([steps_per_epoch, 2 * steps_per_epoch], workload, config)
        return (end_time - start_time) / steps_per_epoch

    return Job(sample, {}, needs_warm_up=False)


def create_training_config(workload: Workload, **model_options: Any) -> dict[str, Any]:
    sgd_options = {"learning_rate": cases.LEARNING_RATE, "momentum": cases.MOMENTUM, "weight_decay": cases.WEIGHT_DECAY}
    return {
        "model": {"name": workload.model} | workload.model_options | model_options,
        "train": {"batch_size": workload.batch_size},
        "optimizer": {"name": "sgd", "schedule": "constant", "warmup": 0.0, **sgd_options},
        "loss": {"label_smoothing": cases.LABEL_SMOOTHING},
        "log": {"tensorboard": find_spec("tensorboardX") is not None},  # optional for the benchmark
    }


def create_random_dataset(workload: Workload, example_count: int) -> "cnf_jax.Dataset":
    class_names = tuple(map(str, range(cases.CLASS_COUNT)))
    splits = create_random_examples(workload, example_count), create_random_examples(workload, 1), None
    return cnf_jax.Dataset(*splits, class_names, class_names)


def _measure_step_times(steps: list[int], workload: Workload, config: dict[str, Any]) -> list[float]:
    """Returns the seconds from the launch of a run until each of `steps` is logged, and then kills the run."""
    with tempfile.TemporaryDirectory() as workdir:
        metrics_path, step_times, start_time = Path(workdir, "metrics.jsonl"), [], time.perf_counter()
        command = [sys.executable, "-m", __name__, json.dumps([workload.to_json(), config, workdir])]
        with subprocess.Popen(command) as process:
            for step in steps:
                while _read_last_step(metrics_path) < step:
                    if process.poll() is not None and _read_last_step(metrics_path) < step:
                        sys.exit(f"Training exited with status {process.returncode} before step {step}.")
                    time.sleep(POLL_SECONDS)
                step_times.append(time.perf_counter() - start_time)
            process.kill()
    return step_times


def _read_last_step(metrics_path: Path) -> int:
    complete_lines = metrics_path.read_text().split("\n")[:-1] if metrics_path.exists() else []
    return json.loads(complete_lines[-1])["step"] if complete_lines else 0


if __name__ == "__main__":
    workload_json, config, workdir = json.loads(sys.argv[1])
    workload = Workload.from_json(workload_json)
    cnf_jax.train(config, workdir, create_random_dataset(workload, workload.example_count))
