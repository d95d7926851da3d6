"""Saves and restores one Orbax checkpoint on a local disk, without file locks. Importing this module imports Orbax.

TensorStore locks the files that it writes, which fails on Lustre without `flock`, NFS without a lock daemon and many
FUSE mounts. A checkpoint has one writer and is committed by a rename of its directory, so it needs no lock. Orbax has
no option for the TensorStore context, so both methods that write are overridden. The stored layout is Orbax's own.
"""

import asyncio
import functools
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from etils import epath


class OrbaxCheckpointer:
    """Stores two items: `state`, a dict of NumPy arrays, and `progress`, as JSON. It never waits for other hosts."""

    def __init__(self) -> None:
        _suppress_closed_loop_errors()
        single_host = ocp.options.MultiprocessingOptions(jax.process_index(), {jax.process_index()})
        type_handlers = ocp.type_handlers.create_type_handler_registry(
            (np.ndarray, _LocklessNumpyHandler()),
            (jax.Array, ocp.type_handlers.ArrayHandler()),  # the type that checkpoints of 0.1.0 record
        )
        state_handler = _LocklessPyTreeHandler(multiprocessing_options=single_host, type_handler_registry=type_handlers)
        progress_handler = ocp.JsonCheckpointHandler(multiprocessing_options=single_host)
        item_handlers = ocp.handlers.create_default_handler_registry(progress=progress_handler)
        for args_type in (ocp.args.PyTreeSave, ocp.args.PyTreeRestore):
            item_handlers.add("state", args_type, state_handler)
        options = ocp.CompositeOptions(multiprocessing_options=single_host)
        handler = ocp.CompositeCheckpointHandler(composite_options=options, handler_registry=item_handlers)
        self._checkpointer = ocp.Checkpointer(handler, multiprocessing_options=single_host)

    def save(self, directory: Path, arrays: dict[str, np.ndarray], progress: dict[str, Any]) -> None:
        args = ocp.args.Composite(state=ocp.args.PyTreeSave(arrays), progress=ocp.args.JsonSave(progress))
        logging.getLogger("absl").addFilter(_should_log)
        try:
            self._checkpointer.save(directory, args=args)
        finally:
            logging.getLogger("absl").removeFilter(_should_log)

    def read_progress(self, directory: Path) -> dict[str, Any]:
        args = ocp.args.Composite(progress=ocp.args.JsonRestore())
        return self._checkpointer.restore(directory, args=args)["progress"]

    def read_arrays(self, directory: Path) -> dict[str, np.ndarray]:
        names = self._checkpointer.metadata(directory).item_metadata["state"].keys()
        restore_args = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
        args = ocp.args.Composite(state=ocp.args.PyTreeRestore(restore_args=restore_args))
        return dict(self._checkpointer.restore(directory, args=args)["state"])


class _LocklessNumpyHandler(ocp.type_handlers.NumpyHandler):
    async def serialize(self, values: Sequence[np.ndarray], infos: Sequence[Any], args: Any = None) -> Any:
        context = _create_context()
        for info in infos:
            info.ts_context = context
        return await super().serialize(values, infos, args)


class _LocklessPyTreeHandler(ocp.PyTreeCheckpointHandler):
    @classmethod
    def typestr(cls) -> str:
        """Returns the base class's name for the checkpoint to record, so that Orbax opens it without this class."""
        return ocp.PyTreeCheckpointHandler.typestr()

    def finalize(self, directory: epath.Path) -> None:
        asyncio.run(ocp.type_handlers.merge_ocdbt_per_process_files(directory, _create_context(), use_zarr3=False))


def _create_context() -> tensorstore.Context:
    return tensorstore.Context({"file_io_locking": {"mode": "none"}, "cache_pool#ocdbt": {"total_bytes_limit": 10**8}})


def _should_log(record: logging.LogRecord) -> bool:
    """Filters out the tracebacks that Orbax's threads log, since `save` raises the same exception."""
    return not (record.exc_info and "orbax" in record.pathname)


@functools.cache
def _suppress_closed_loop_errors() -> None:
    """Hides the traceback that each pending write prints after a failed one has made Orbax close its event loop."""
    previous_hook = sys.unraisablehook

    def report_other_errors(unraisable: Any) -> None:
        if not (unraisable.exc_type is RuntimeError and str(unraisable.exc_value) == "Event loop is closed"):
            previous_hook(unraisable)

    sys.unraisablehook = report_other_errors
