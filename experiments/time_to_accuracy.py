"""Trains configs on one accelerator, and reports their scores and their training time without compilation.

    python experiments/time_to_accuracy.py --data=DATA/cifar10 cifar10_gpu 'cifar10_gpu seed=1 train.epochs=20'

The runs compile in parallel and train one at a time. The time covers every step, with augmentation, logging and any
validation before the last step. It excludes startup, compilation and the final evaluation.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs without installing the package
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the runs share the GPU's memory

from filelock import FileLock

import cnf_jax
from cnf_jax.configs.overrides import apply_overrides
from cnf_jax.training.loop import StepDispatcher
from cnf_jax.training.saving import CheckpointSaver


def measure_run(directory: Path, data_directory: str | None, run_spec: str) -> dict[str, Any]:
    name, *overrides = run_spec.split()
    config = apply_overrides(cnf_jax.get_config(name), dict(text.split("=", 1) for text in overrides))
    config["data"]["dir"], config["log"]["tensorboard"] = data_directory, False
    lock, times, dispatch, save = FileLock(directory / "device.lock"), [], StepDispatcher.__call__, CheckpointSaver.save

    def dispatch_and_time(dispatcher: StepDispatcher, *arguments: Any) -> Any:
        outputs = dispatch(dispatcher, *arguments)
        if not times:  # the first dispatch compiles, and runs one step
            lock.acquire()
        times.append(time.perf_counter())
        return outputs

    def release_and_save(*arguments: Any) -> None:
        lock.release()
        save(*arguments)

    config["train"]["checkpoint_seconds"] = 1e9  # so that the only checkpoint follows the last step
    with (
        mock.patch.object(StepDispatcher, "__call__", dispatch_and_time),
        mock.patch.object(CheckpointSaver, "save", release_and_save),
        contextlib.redirect_stdout(sys.stderr),
    ):
        result = cnf_jax.train(config, tempfile.mkdtemp(dir=directory))
    seconds = (times[-1] - times[0]) * result["steps"] / (result["steps"] - 1)
    result_keys = ("parameters", "steps", "validation", "test", "devices", "dtype", "versions")
    row = {key: result[key] for key in result_keys if key in result}
    return {"run": run_spec, "training_seconds": round(seconds, 2), **row}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", metavar="'CONFIG KEY=VALUE ...'")
    parser.add_argument("--data", help="the data set's directory; without it, the data set is downloaded")
    parser.add_argument("--output", type=Path, default=Path("time_to_accuracy.json"), help="rewritten after each run")
    flags, results = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as directory, multiprocessing.get_context("spawn").Pool(len(flags.runs)) as pool:
        for result in pool.imap_unordered(functools.partial(measure_run, Path(directory), flags.data), flags.runs):
            results.append(result)
            flags.output.write_text(json.dumps(results, indent=2) + "\n")
            scores = [f"{split} {result[split]['accuracy']:.2%}" for split in ("validation", "test") if split in result]
            print(f"{result['run']}: {result['training_seconds']} s, {', '.join(scores)}", flush=True)


if __name__ == "__main__":
    main()
