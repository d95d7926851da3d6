"""Processes many files in parallel, with a progress bar."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import TypeVar

from cnf_jax.errors import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_WORKERS = 16
_MAX_THREADED_ITEMS = 10_000  # with more, and usually smaller, files, threads contend for the GIL


def show_progress(items: Iterable[Item], title: str, total: int | None = None) -> Iterable[Item]:
    """Wraps `items` in a progress bar that appears after a second, and updates less often in a log file."""
    from tqdm import tqdm

    interval = 0.2 if sys.stderr.isatty() else 3.0
    return tqdm(items, title, total, unit=" files", delay=1.0, mininterval=interval, maxinterval=10.0)


def map_in_parallel(
    function: Callable[[Item], Result], items: Sequence[Item], title: str, *, use_workers: bool
) -> Iterator[Result | UserError]:
    """Yields the result of `function`, or the `UserError` that it raised, for each of `items` in order."""
    import joblib

    worker_count = min(joblib.cpu_count(), _MAX_WORKERS) if use_workers else 1
    chunk_size = min(1 + len(items) // (50 * worker_count), 256)
    backend = "loky" if len(items) > _MAX_THREADED_ITEMS else "threading"
    tasks = (
        joblib.delayed(_process_chunk)(function, items[start : start + chunk_size])
        for start in range(0, len(items), chunk_size)
    )
    results = joblib.Parallel(worker_count, backend, return_as="generator", batch_size=1)(tasks)
    return iter(show_progress(chain.from_iterable(results), title, len(items)))


def _process_chunk(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result | UserError]:
    results: list[Result | UserError] = []
    for item in items:
        try:
            results.append(function(item))
        except UserError as error:
            results.append(UserError(str(error)))  # drops the traceback, which references the file's bytes
    return results
