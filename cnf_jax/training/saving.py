"""Asynchronous saving of a run's training state, and restoring it from the newest valid checkpoint."""

import contextlib
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cnf_jax import hosts
from cnf_jax.errors import UserError
from cnf_jax.fabric.naming import format_path
from cnf_jax.inference.model_spec import ModelSpec
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.runtime import filesystem
from cnf_jax.runtime.filesystem import Location
from cnf_jax.runtime.workdir_lock import check_lock_held
from cnf_jax.training import checkpoints
from cnf_jax.training.progress import log_message
from cnf_jax.training.sharding import copy_to_host
from cnf_jax.training.step import TrainState, create_divergence_error
from cnf_jax.training.workdir import CHECKPOINTS_DIRECTORY
from cnf_jax.zoo.model_sources import LATEST_MODEL_FILE
from cnf_jax.zoo.serialization import serialize_model


class CheckpointSaver:
    """Saves and restores a run's training state. Every host calls it, and the primary host writes in a thread.

    It is a context manager, whose exit waits for the pending save.

    Attributes:
        log_directory: A local directory for files that are appended to. It is `workdir`, unless that is in a bucket,
            to which the files are then uploaded with each checkpoint.
    """

    def __init__(self, workdir: Location, model_spec: ModelSpec, lock_file: Location) -> None:
        self._workdir, self._model_spec, self._lock_file = workdir, model_spec, lock_file
        self._store = checkpoints.CheckpointStore(workdir / CHECKPOINTS_DIRECTORY)
        self._executor = ThreadPoolExecutor(1)
        self._pending_save: Future[None] | None = None
        self._last_valid_step = 0
        self._staging = tempfile.TemporaryDirectory(prefix="cnf_jax_") if filesystem.is_in_bucket(workdir) else None
        self._uploaded_sizes: dict[Path, int] = {}
        self.log_directory = Path(self._staging.name if self._staging else workdir)

    def __enter__(self) -> "CheckpointSaver":
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *exception_info: object) -> None:
        # A storage error must not replace an exception that is already propagating.
        with self._staging or contextlib.nullcontext(), contextlib.suppress(*[UserError] if exception_type else []):
            self._executor.shutdown()
            self.wait()
            self._upload_logs()

    def restore(self, shapes: TrainState) -> tuple[TrainState, dict[str, Any]] | None:
        """Returns the newest valid checkpoint's state, as NumPy arrays, and its progress, or None if there is none."""
        checkpoint = self._read_newest_valid() if hosts.is_primary_host() else None
        if (step := hosts.broadcast_value(checkpoint and checkpoint.step)) is None:
            return None
        _, arrays, progress = checkpoint or self._store.read(step)
        expected_shapes = _flatten_state(shapes)
        arrays = checkpoints.migrate_arrays(arrays, expected_shapes)
        if mismatched_keys := expected_shapes.keys() ^ arrays.keys():
            raise UserError(
                f"The checkpoint of step {step} and this run differ in {min(mismatched_keys)}. "
                "Resume with the code that saved it, or use a new workdir."
            )
        self._last_valid_step = step
        tree = jax.tree.map_with_path(lambda path, _: arrays[_format_key(path)], shapes.to_checkpoint_tree())
        return TrainState.from_checkpoint_tree(tree), progress

    def save(self, state: TrainState, progress: dict[str, Any]) -> None:
        """Copies `state` to the host, and starts writing it. The caller must not modify `progress` afterwards."""
        self.wait()
        state = copy_to_host(state)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state.variables)):
            raise create_divergence_error("A weight", int(state.step))
        if hosts.is_primary_host():
            self._pending_save = self._executor.submit(self._write_checkpoint, state, progress)

    def raise_if_failed(self) -> None:
        """Raises the exception of the last save if it has failed, without blocking."""
        if self._pending_save and self._pending_save.done():
            self.wait()

    def wait(self) -> None:
        """Blocks until the pending save has finished, and raises its exception if it has failed."""
        pending_save, self._pending_save = self._pending_save, None
        if pending_save:
            pending_save.result()

    def _read_newest_valid(self) -> checkpoints.Checkpoint | None:
        steps = checkpoints.list_checkpoint_steps(self._store.directory)
        for step in steps:
            try:
                return self._store.read(step)
            except checkpoints.CorruptCheckpointError as error:
                if step == steps[-1]:
                    advice = (
                        f"There is no earlier checkpoint. Move or remove {self._store.directory} to start at step 0."
                    )
                    raise UserError(f"{error} {advice}") from error
                log_message(f"{error} Falling back to the previous checkpoint.")
        return None

    def _write_checkpoint(self, state: TrainState, progress: dict[str, Any]) -> None:
        step, previous_step = int(state.step), self._last_valid_step
        advice = f"The checkpoint of step {previous_step} is kept. " if previous_step else ""
        with filesystem.wrap_storage_errors(f"Cannot save the checkpoint of step {step} in {self._workdir}", advice):
            check_lock_held(self._lock_file)
            self._store.save(checkpoints.Checkpoint(step, _flatten_state(state), progress), previous_step)
        self._last_valid_step = step
        trained = TrainedModel.from_variables(self._model_spec, state.variables)
        # During the selection phase of `refit`, `_workdir` is a subdirectory of the locked workdir.
        filesystem.write_atomically(self._lock_file.parent / LATEST_MODEL_FILE, serialize_model(trained))
        self._upload_logs()

    def _upload_logs(self) -> None:
        for path in self.log_directory.rglob("*") if self._staging else ():
            if path.is_file() and (size := path.stat().st_size) != self._uploaded_sizes.get(path):
                target = self._workdir / path.relative_to(self.log_directory).as_posix()
                with filesystem.wrap_storage_errors(f"Cannot write the logs to {self._workdir}"):
                    check_lock_held(self._lock_file)
                    filesystem.write_atomically(target, path.read_bytes())
                self._uploaded_sizes[path] = size


def _flatten_state(state: TrainState) -> dict[str, Any]:
    return {_format_key(path): leaf for path, leaf in jax.tree.leaves_with_path(state.to_checkpoint_tree())}


def _format_key(path: jax.tree_util.KeyPath) -> str:
    """Returns the checkpoint key of a leaf, such as `variables.params.stem.kernel`."""
    return format_path(path).replace("/", ".")
