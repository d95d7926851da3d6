"""A directory of checkpoints. Each has the training state's arrays by path, and the run's progress as JSON.

The arrays are stored unsharded, so a run resumes on any number of devices. A bucket cannot rename a directory, so its
checkpoints pass through a local temporary directory, and are committed by a file that is uploaded last.
"""

import contextlib
import json
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from cnf_jax.errors import UserError
from cnf_jax.runtime import filesystem
from cnf_jax.runtime.filesystem import Location

FORMAT_VERSION = 1
_COMMIT_FILE = "commit_success.txt"  # Orbax's name for it
_OPTIMIZER_PREFIX = "optimizer."
_PARTITIONED_PREFIX = "optimizer.inner_states.trained.inner_state."


class Checkpoint(NamedTuple):
    step: int
    arrays: dict[str, np.ndarray]
    progress: dict[str, Any]


class CorruptCheckpointError(UserError):
    """A committed checkpoint is unreadable, or does not match its checksum."""


def list_checkpoint_steps(directory: Location) -> list[int]:
    """Returns the steps of the committed checkpoints in `directory`, newest first."""
    children = (child for child in filesystem.list_children(directory) if child.name.isdecimal())
    committed = (child for child in children if not filesystem.is_in_bucket(child) or (child / _COMMIT_FILE).exists())
    return sorted((int(child.name) for child in committed), reverse=True)


class CheckpointStore:
    """Saves and reads the checkpoints in `directory`, independently of other hosts."""

    def __init__(self, directory: Location) -> None:
        from cnf_jax.training.orbax_checkpointer import OrbaxCheckpointer

        self.directory, self._checkpointer = directory, OrbaxCheckpointer()

    def save(self, checkpoint: Checkpoint, previous_step: int = 0) -> None:
        """Commits `checkpoint`, and then removes all others except that of `previous_step`, the last valid one."""
        step, arrays, progress = checkpoint
        header = {"format_version": FORMAT_VERSION, "checksum": _compute_checksum(arrays, progress)}
        target = self.directory / str(step)
        _remove_checkpoint(target)  # it may exist, corrupt or uncommitted
        try:
            with _open_local_directory(target) as local_directory:
                self._checkpointer.save(local_directory, arrays, header | progress)
                if filesystem.is_in_bucket(target):
                    (local_directory / _COMMIT_FILE).unlink(missing_ok=True)
                    filesystem.copy_path(local_directory, target)
                    filesystem.write_atomically(target / _COMMIT_FILE, b"")
        except Exception:
            with contextlib.suppress(Exception):  # frees the space of the partial checkpoint
                self._remove_all_except(list_checkpoint_steps(self.directory))
            raise
        self._remove_all_except([step, previous_step])

    def read(self, step: int) -> Checkpoint:
        source = self.directory / str(step)
        with filesystem.wrap_storage_errors(f"Cannot fetch {source}"), _open_local_directory(source) as local_directory:
            if filesystem.is_in_bucket(source):
                filesystem.copy_path(source, local_directory)
            try:
                progress = self._checkpointer.read_progress(local_directory)
                if (version := progress.pop("format_version")) != FORMAT_VERSION:
                    raise UserError(
                        f"{source} has format {version!r}, not {FORMAT_VERSION}. Upgrade cnf_jax to resume."
                    )
                arrays = self._checkpointer.read_arrays(local_directory)
                if progress.pop("checksum", None) not in (None, _compute_checksum(arrays, progress)):  # 0.1.0 has none
                    raise ValueError("checksum mismatch")
            except (UserError, PermissionError, MemoryError):
                raise
            except Exception as error:  # Orbax and TensorStore raise many types for corrupt files
                cause = filesystem.format_first_line(error)
                raise CorruptCheckpointError(f"The checkpoint {source} is corrupt ({cause}).") from error
        return Checkpoint(step, arrays, progress)

    def _remove_all_except(self, steps: list[int]) -> None:
        for child in filesystem.list_children(self.directory):
            if child.name.partition(".")[0].isdecimal() and child.name not in map(str, steps):
                _remove_checkpoint(child)


def _remove_checkpoint(directory: Location) -> None:
    if filesystem.is_in_bucket(directory):
        (directory / _COMMIT_FILE).unlink(missing_ok=True)  # first, so that a partial removal leaves it uncommitted
    filesystem.remove_directory(directory)


@contextlib.contextmanager
def _open_local_directory(directory: Location) -> Iterator[Path]:
    """Yields the absolute path of `directory`, or a temporary path if it is in a bucket."""
    if not filesystem.is_in_bucket(directory):
        yield Path(directory).resolve()
        return
    with tempfile.TemporaryDirectory(prefix="cnf_jax_") as temporary_directory:
        yield Path(temporary_directory, directory.name)


def _compute_checksum(arrays: dict[str, np.ndarray], progress: dict[str, Any]) -> int:
    """Returns a CRC-32 of the contents. TensorStore verifies only its index, and not the values."""
    checksum = zlib.crc32(json.dumps(progress).encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(np.ravel(arrays[name]).view(np.uint8).data, zlib.crc32(name.encode(), checksum))
    return checksum


def migrate_arrays(
    arrays: dict[str, np.ndarray], expected_shapes: Mapping[str, jax.ShapeDtypeStruct]
) -> dict[str, np.ndarray]:
    """Converts the `arrays` of a 0.1.0 run with `model.frozen` to the current keys, and returns others unchanged.

    That release nested the optimizer state in a partition, and stored no moments for the backbone. Those moments become
    zeros. They affect no weight, since the training step discards updates of frozen parameters.
    """
    old_keys = [key for key in arrays if key.startswith(_OPTIMIZER_PREFIX)]
    if not old_keys or any(key in expected_shapes or not key.startswith(_PARTITIONED_PREFIX) for key in old_keys):
        return arrays
    migrated = {key.replace(_PARTITIONED_PREFIX, _OPTIMIZER_PREFIX, 1): array for key, array in arrays.items()}
    missing_keys = [key for key in expected_shapes if key.startswith(_OPTIMIZER_PREFIX) and key not in migrated]
    return migrated | {key: np.zeros(expected_shapes[key].shape, expected_shapes[key].dtype) for key in missing_keys}
