"""A run's workdir: its file names, its lock, and the checks that it belongs to the run.

`CONFIG_FILE`, `MODEL_FILE` and `LATEST_MODEL_FILE` are defined in `zoo.model_sources`, a lower layer that reads them.
"""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cnf_jax import hosts
from cnf_jax.data.dataset import Dataset
from cnf_jax.errors import UserError
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.runtime import filesystem, workdir_lock
from cnf_jax.runtime.filesystem import Location
from cnf_jax.training.checkpoints import list_checkpoint_steps
from cnf_jax.training.config import DataConfig, ExperimentConfig, parse_config
from cnf_jax.training.resume_validation import (
    RunMismatchError,
    describe_data,
    describe_run_changes,
    flatten_resolved_config,
    list_changed_keys,
)
from cnf_jax.training.stored_inference import StoredRun
from cnf_jax.zoo.model_sources import CONFIG_FILE, HUB_PREFIX, LATEST_MODEL_FILE, MODEL_FILE
from cnf_jax.zoo.serialization import load, serialize_model

DATA_FILE, METRICS_FILE, RESULT_FILE = "data.json", "metrics.jsonl", "result.json"
SPLITS_FILE, DIGESTS_FILE, INFERRED_FILE = "splits.json", "example_digests.json", "inferred.json"
PREVIEW_FILE, SOURCE_FILE = "augmented_batch.png", "init_from.safetensors"
SELECTION_DIRECTORY = "selection"  # the first phase of `train.protocol=refit`
CHECKPOINTS_DIRECTORY = "saved_steps"  # Colab cannot open a directory named "checkpoints"

_RESERVED_NAMES = (
    *(CONFIG_FILE, DATA_FILE, METRICS_FILE, RESULT_FILE, MODEL_FILE, CHECKPOINTS_DIRECTORY),
    *(SPLITS_FILE, DIGESTS_FILE, INFERRED_FILE, PREVIEW_FILE, SOURCE_FILE, LATEST_MODEL_FILE),
)

_HOST_PATH_KEYS = ("data.dir", "data.unlabeled_dir", "train.teacher")  # their contents are compared instead

MetricsRow = dict[str, Any]
"""One line of `METRICS_FILE`."""


def resolve_workdir(workdir: str | os.PathLike[str], data: DataConfig) -> Location:
    """Returns `workdir` as a `Location`, after checking that it is outside the directory of custom data."""
    location = filesystem.as_location(workdir)
    if isinstance(location, Path) and data.contains_path(location):
        raise UserError(f"The files of a run in {location} would be read as data. Choose a workdir outside data.dir.")
    return location


def find_workdir(model: str | os.PathLike[str]) -> Location | None:
    """Returns the workdir that `model` names or that contains the file `model`, or None if there is none."""
    if os.fspath(model).startswith(HUB_PREFIX):
        return None
    path = filesystem.as_location(model)
    path = path.parent if path.name == MODEL_FILE else path
    return path if _has_files(path, CONFIG_FILE, DATA_FILE) else None


@contextlib.contextmanager
def lock_workdir(
    workdir: Location, config: ExperimentConfig, dataset: Dataset, source: TrainedModel | None = None
) -> Iterator[Location]:
    """Locks `workdir`, checks that it is unused or contains this run, and writes the files that describe the run.

    Every host must call it. It yields the lock file, for `check_lock_held`.
    """
    data_description = describe_data(dataset)
    _check_hosts_match(config, data_description)
    with workdir_lock.acquire_lock(workdir) if hosts.is_primary_host() else contextlib.nullcontext(workdir) as path:
        lock_file = workdir / hosts.broadcast_value(path.name)
        _wait_for_lock_file(lock_file)
        hosts.synchronize_hosts()
        if hosts.is_primary_host():
            _check_same_run(workdir, config, data_description)
            write_json(workdir / CONFIG_FILE, config.to_json())
            write_json(workdir / DATA_FILE, data_description)
            if "name" in dataset.train:
                names = {split: list(map(str, examples.get("name", ()))) for split, examples in dataset.splits.items()}
                write_json(workdir / SPLITS_FILE, names)
            if digests := collect_digests(dataset):
                write_json(workdir / DIGESTS_FILE, digests)
            if source and not has_saved_state(workdir):
                filesystem.write_atomically(workdir / SOURCE_FILE, serialize_model(source))
        hosts.synchronize_hosts()
        yield lock_file


def has_saved_state(workdir: Location) -> bool:
    """Returns whether `workdir` contains a model, a result or a committed checkpoint."""
    if any((workdir / name).exists() for name in (MODEL_FILE, RESULT_FILE, LATEST_MODEL_FILE)):
        return True
    return any(list_checkpoint_steps(path / CHECKPOINTS_DIRECTORY) for path in (workdir, workdir / SELECTION_DIRECTORY))


def read_finished_result(workdir: Location, config: ExperimentConfig, dataset: Dataset) -> dict[str, Any] | None:
    """Returns the result of this run if it has finished, and raises `UserError` for another run's. It needs no lock."""
    with _wrap_workdir_errors(workdir):
        if not _has_files(workdir, RESULT_FILE, MODEL_FILE):
            return None
    _check_same_run(workdir, config, describe_data(dataset))
    if read_json(workdir / CONFIG_FILE)["data"].get("dir") != config.data.dir:
        with contextlib.suppress(UserError):  # optional: it only records the new `data.dir` for `cnf-jax evaluate`
            write_json(workdir / CONFIG_FILE, config.to_json())
    return read_json(workdir / RESULT_FILE)


def load_source_copy(workdir: Location, init_from: str | None) -> TrainedModel | None:
    """Loads a started run's copy of the `init_from` model, whose original may since have changed or been removed."""
    with _wrap_workdir_errors(workdir):
        has_copy = init_from and has_saved_state(workdir) and _has_files(workdir, SOURCE_FILE)
    return load(workdir / SOURCE_FILE) if has_copy else None


def has_other_mask_data(workdir: Location, dataset: Dataset) -> bool:
    """Returns whether `dataset` has mask files and differs from the data of the run that has started in `workdir`.

    Earlier versions ignored the split lists of masks, so `data.labels=folders` may then restore the run's splits.
    """
    with _wrap_workdir_errors(workdir):
        is_stored = bool(dataset.intake and dataset.intake.masks) and _has_files(workdir, DATA_FILE)
        return is_stored and has_saved_state(workdir) and read_json(workdir / DATA_FILE) != describe_data(dataset)


def read_stored_run(workdir: Location) -> StoredRun | None:
    """Returns the description of the run in `workdir`, or None if no run has saved state there."""
    with _wrap_workdir_errors(workdir):
        if not (has_saved_state(workdir) and _has_files(workdir, DATA_FILE, CONFIG_FILE)):
            return None
        inferred_keys = read_json(workdir / INFERRED_FILE) if _has_files(workdir, INFERRED_FILE) else None
    if not _is_run_config(config := read_json(workdir / CONFIG_FILE)):
        return None
    return StoredRun(parse_config(config), read_json(workdir / DATA_FILE), inferred_keys)


def write_config_files(workdir: Location, config: ExperimentConfig, inferred_keys: list[str]) -> None:
    """Records the resolved `config` of a run that starts from step 0, and the keys of it that were inferred."""
    write_json(workdir / INFERRED_FILE, inferred_keys)
    write_json(workdir / CONFIG_FILE, config.to_json())


def read_stored_config(trained: TrainedModel | None, workdir: Location | None) -> dict[str, Any]:
    """Returns the config in `workdir`, or else that of `trained`, which has only the last component of each path."""
    return read_json(workdir / CONFIG_FILE) if workdir else trained.config if trained else {}


def read_logged_rows(workdir: Location) -> list[MetricsRow]:
    """Returns the complete lines of `METRICS_FILE`, sorted by epoch."""
    path = workdir / METRICS_FILE
    if not path.exists():
        raise UserError(f"{workdir} has no {METRICS_FILE}.")
    *lines, _ = filesystem.read_bytes(path).split(b"\n")  # a running or killed process may leave a partial last line
    try:
        rows = [json.loads(line) for line in lines if line.strip()]
        return sorted(rows, key=lambda row: float(row["epoch"]))
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"{path} is damaged ({error!r}).") from error


def collect_digests(dataset: Dataset) -> dict[str, list[int]]:
    """Returns the `digest` column of each split except the test split, or {} if `dataset` has no such column."""
    splits = {split: examples for split, examples in dataset.splits.items() if split != "test"}
    return {split: examples["digest"].tolist() for split, examples in splits.items() if "digest" in examples}


def write_json(path: Location, contents: Any) -> None:
    filesystem.write_atomically(path, (json.dumps(contents, indent=2) + "\n").encode())


def read_json(path: Location) -> Any:
    try:
        return json.loads(filesystem.read_bytes(path))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} ({error}). Choose another workdir.") from error


def _has_files(workdir: Location, *names: str) -> bool:
    return all((workdir / name).exists() for name in names)


def _wrap_workdir_errors(workdir: Location) -> contextlib.AbstractContextManager[None]:
    return filesystem.wrap_storage_errors(f"Cannot use {workdir} as the workdir")


def _check_hosts_match(config: ExperimentConfig, data_description: dict[str, Any]) -> None:
    (primary_keys, primary_data), *others = hosts.gather_values((flatten_resolved_config(config), data_description))
    for host_index, (host_keys, host_data) in enumerate(others, 1):
        differences = list_changed_keys(primary_keys, host_keys, ignored_prefixes=_HOST_PATH_KEYS)
        if differences := differences + ["the data"] * (host_data != primary_data):
            advice = "Give every host the same command and data."
            raise UserError(f"Hosts 0 and {host_index} differ in {', '.join(differences)}. {advice}")


def _wait_for_lock_file(lock_file: Location) -> None:
    """Waits until this host sees the primary host's `lock_file`, which a network file system may delay."""
    deadline = time.monotonic() + workdir_lock.HEARTBEAT_TIMEOUT_SECONDS
    while not lock_file.exists():
        if time.monotonic() > deadline:
            advice = "Give every host the same workdir, in a bucket or on a shared file system."
            raise UserError(f"This host's {lock_file.parent} is not the workdir of host 0. {advice}")
        time.sleep(0.5)


def _is_run_config(contents: Any) -> bool:
    return isinstance(contents, dict) and {"model", "data", "train", "optimizer", "augment"} <= contents.keys()


def _check_same_run(workdir: Location, config: ExperimentConfig, data_description: dict[str, Any]) -> None:
    """Raises `UserError` if this run would overwrite unrelated files, or the saved state of another run."""
    stored = read_json(workdir / CONFIG_FILE) if _has_files(workdir, CONFIG_FILE) else None
    if not _is_run_config(stored):
        for name in _RESERVED_NAMES:
            if _has_files(workdir, name):
                raise UserError(f"{workdir} has a {name} that belongs to no run of cnf_jax. Use a new workdir.")
    elif has_saved_state(workdir):
        changes = describe_run_changes(parse_config(stored), config, read_json(workdir / DATA_FILE), data_description)
        if changes:
            difference = f"{workdir} contains another run: {'; '.join(changes)}."
            message = f"{difference} Undo that to resume, or use a new workdir"
            if not (_has_files(workdir, MODEL_FILE) or _has_files(workdir, LATEST_MODEL_FILE)):
                raise UserError(f"{message}.")
            raise RunMismatchError(f"{message}; there, init_from={str(workdir)!r} starts from its weights.", difference)
