"""The batch of each training step. It is a pure function of the seed and the step, so that resuming is exact."""

import contextlib
import functools
import math
from collections.abc import Generator
from dataclasses import dataclass

import numpy as np

from cnf_jax.data.box_patches import BoxPatchSampler
from cnf_jax.data.columns import LazyColumn, get_example_shapes
from cnf_jax.data.dataset import Examples
from cnf_jax.data.patches import PatchSampler
from cnf_jax.errors import UserError

HostBatch = dict[str, np.ndarray]

_MAX_STEPS_PER_ROUND = 32  # limits the number of consecutive batches from the same images
_READER_THREAD_COUNT = 4


@dataclass(frozen=True)
class BatchOrder:
    """Shuffles all examples in each epoch. The epoch's first examples are repeated to fill its last batch."""

    example_count: int
    batch_size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.example_count // self.batch_size)

    def get_indices(self, step: int) -> np.ndarray:
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        return _shuffle_epoch(self, epoch)[batch_index]


@functools.lru_cache(maxsize=1)
def _shuffle_epoch(order: BatchOrder, epoch: int) -> np.ndarray:
    # NumPy guarantees the sequence of `RandomState`, so a run resumes in the same order after an upgrade.
    indices = np.random.RandomState([order.seed, epoch]).permutation(order.example_count)
    return np.resize(indices.astype(np.int32), (order.steps_per_epoch, order.batch_size))


@dataclass(frozen=True, eq=False)
class BatchSampler:
    """Reads the batches of `order` from `examples`.

    A round is the steps that use one batch of `order`: one step, or several with `patches`. Each image is then decoded
    once per round and gives one patch per step, since decoding it takes much longer than training on a patch.
    """

    examples: Examples
    order: BatchOrder
    patches: PatchSampler | BoxPatchSampler | None = None

    @functools.cached_property
    def steps_per_round(self) -> int:
        image_sizes = get_example_shapes(self.examples["input"])[:, :-1]
        return count_steps_per_round(image_sizes, self.patches.size) if self.patches else 1

    @property
    def steps_per_epoch(self) -> int:
        return self.order.steps_per_epoch * self.steps_per_round

    @property
    def is_streamed(self) -> bool:
        """Whether batches are assembled on the host. Otherwise all examples are stored on the device."""
        return self.patches is not None or isinstance(self.examples["input"], LazyColumn)

    def read_batch(self, step: int) -> HostBatch:
        """Returns the full batch of `step`, without prefetching."""
        round_index, step_in_round = divmod(step, self.steps_per_round)
        rows = [self._read_row(round_index, row_index) for row_index in range(self.order.batch_size)]
        return {name: np.stack([row[name][step_in_round] for row in rows]) for name in self.examples}

    def stream_batches(
        self, start: int, stop: int, prefetch_steps: int = 1, host_index: int = 0, host_count: int = 1
    ) -> Generator[HostBatch, None, None]:
        """Yields the rows of host `host_index` in the batch of each step in `range(start, stop)`."""
        import grain

        row_count, remainder = divmod(self.order.batch_size, host_count)
        if remainder:
            raise UserError(f"train.batch_size={self.order.batch_size} must be a multiple of the {host_count} hosts.")
        round_length = self.steps_per_round
        rounds = range(start // round_length, math.ceil(stop / round_length))
        buffer_size = max(_READER_THREAD_COUNT, row_count * math.ceil(prefetch_steps / round_length))
        dataset = (
            grain.MapDataset.range(rounds.start * row_count, rounds.stop * row_count)
            .map(lambda index: self._read_row(index // row_count, host_index * row_count + index % row_count))
            .to_iter_dataset(grain.ReadOptions(_READER_THREAD_COUNT, prefetch_buffer_size=buffer_size))
            .batch(row_count)
        )
        with contextlib.closing(iter(dataset)) as iterator:
            for round_index, columns in zip(rounds, iterator, strict=True):
                for step in range(max(round_index * round_length, start), min((round_index + 1) * round_length, stop)):
                    yield {name: column[:, step % round_length] for name, column in columns.items()}

    def _read_row(self, round_index: int, row_index: int) -> HostBatch:
        """Returns row `row_index` of the batch at each step of a round, as [steps, ...] per column."""
        example_index = self.order.get_indices(round_index)[row_index]
        example = {name: np.asarray(column[example_index]) for name, column in self.examples.items()}
        if self.patches is None:
            return {name: value[None] for name, value in example.items()}
        random = np.random.RandomState([self.order.seed, round_index, row_index])
        image, (target,) = example.pop("input"), example.values()
        return self.patches.sample_patches(random, image, target, self.steps_per_round)


def count_steps_per_round(image_sizes: np.ndarray, patch_size: tuple[int, ...]) -> int:
    """Returns the number of patches that cover an image of the median area, up to `_MAX_STEPS_PER_ROUND`."""
    return int(np.clip(np.median(np.prod(image_sizes, axis=-1)) // math.prod(patch_size), 1, _MAX_STEPS_PER_ROUND))
