"""Transfer of training batches to the devices, several steps at a time."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec

from cnf_jax.data.augmentation import Batch
from cnf_jax.data.sampling import BatchSampler
from cnf_jax.runtime import hardware

_MAX_STEPS = 128
_MAX_TRANSFER_BYTES = 2**24


class DeviceLoader(NamedTuple):
    """Loads the batches of consecutive steps.

    Attributes:
        max_steps: The maximum `step_count`. Results are padded to it, so that the training step is compiled once.
        load_batches: Maps `(first_step, step_count)` to `(data, indices)`, where batch n is `data[indices[n]]`.
    """

    max_steps: int
    load_batches: Callable[[int, int], tuple[Batch, np.ndarray]]


@contextlib.contextmanager
def open_device_loader(sampler: BatchSampler, batch_bytes: int, start: int, stop: int) -> Iterator[DeviceLoader]:
    """Yields a loader for the steps in `range(start, stop)`, which must be loaded in order."""
    if not sampler.is_streamed:
        yield _create_resident_loader(sampler)
        return
    max_steps = int(np.clip(_MAX_TRANSFER_BYTES // batch_bytes, 1, _MAX_STEPS))
    replicated, batch_sharding = hardware.get_shardings()
    if sampler.order.batch_size % batch_sharding.num_devices:  # it cannot be sharded evenly, so each host reads it all
        sharding, host_index, host_count = replicated, 0, 1
    else:
        sharding = batch_sharding.update(spec=PartitionSpec(None, *batch_sharding.spec))
        host_index, host_count = jax.process_index(), jax.process_count()

    def transfer_column(*batches: np.ndarray) -> jax.Array:
        """Sends this host's rows of `batches` to its devices, as [max_steps, batch, ...]."""
        buffer = np.zeros((max_steps, *batches[0].shape), batches[0].dtype)
        np.stack(batches, out=buffer[: len(batches)])
        return jax.make_array_from_process_local_data(sharding, buffer)

    def load_batches(first_step: int, step_count: int) -> tuple[Batch, np.ndarray]:
        data = jax.tree.map(transfer_column, *itertools.islice(stream, step_count))
        return data, np.arange(max_steps, dtype=np.int32)

    with contextlib.closing(sampler.stream_batches(start, stop, max_steps, host_index, host_count)) as stream:
        yield DeviceLoader(max_steps, load_batches)


def _create_resident_loader(sampler: BatchSampler) -> DeviceLoader:
    """Replicates all examples on the devices, so that each step transfers only indices."""
    replicated, _ = hardware.get_shardings()
    data = {name: hardware.put_on_devices(column, replicated) for name, column in sampler.examples.items()}

    def load_batches(first_step: int, step_count: int) -> tuple[Batch, np.ndarray]:
        indices = np.zeros((_MAX_STEPS, sampler.order.batch_size), np.int32)
        indices[:step_count] = [sampler.order.get_indices(first_step + offset) for offset in range(step_count)]
        return data, indices

    return DeviceLoader(_MAX_STEPS, load_batches)
