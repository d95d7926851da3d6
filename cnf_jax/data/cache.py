"""The TFDS cache, which stores a decoded data set once per distinct content of its files."""

import logging
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from cnf_jax.data.builtin.source import (
    CACHE_VERSION,
    MAX_SPLIT_BYTES,
    DatasetSource,
    create_write_error,
    get_tfds_data_directory,
)
from cnf_jax.data.dataset import Dataset
from cnf_jax.runtime.filesystem import lock_file

_RECORD_OVERHEAD_BYTES = 100


def load_cached(source: DatasetSource) -> Dataset:
    # TFDS renames the directory after writing it, so it is complete if it exists.
    cache_directory = get_tfds_data_directory() / source.name / source.cache_key / CACHE_VERSION
    try:
        if cache_directory.exists() and (dataset := _read_or_discard_cache(source, cache_directory)):
            return dataset
        if _can_cache(source.dataset):
            _write_cache(source, cache_directory)
        return source.dataset
    except OSError as error:
        raise create_write_error(error) from error


def _can_cache(dataset: Dataset) -> bool:
    max_split_bytes = max(
        sum(column.nbytes for column in split.values()) + _RECORD_OVERHEAD_BYTES * len(split["input"])
        for split in dataset.splits.values()
    )
    return max_split_bytes < MAX_SPLIT_BYTES and find_spec("array_record") is not None  # installed on Linux only


def _read_or_discard_cache(source: DatasetSource, cache_directory: Path) -> Dataset | None:
    from cnf_jax.data.builders import create_builder, suppress_tfds_logs

    try:
        with suppress_tfds_logs():
            return create_builder(source).read_dataset()
    except MemoryError:
        raise
    except Exception:  # TFDS, protobuf and ArrayRecord raise different exception types for a corrupt file
        logging.getLogger(__name__).warning("Discarding the unreadable cache in %s", cache_directory)
        shutil.rmtree(cache_directory, ignore_errors=True)
        return None


def _write_cache(source: DatasetSource, cache_directory: Path) -> None:
    from cnf_jax.data.builders import create_builder, suppress_tfds_logs

    cache_directory.parent.mkdir(parents=True, exist_ok=True)
    with lock_file(cache_directory.parent / ".lock"), suppress_tfds_logs():
        if cache_directory.exists():  # another process wrote it while this one waited for the lock
            return
        for incomplete_directory in cache_directory.parent.glob("*incomplete*"):
            shutil.rmtree(incomplete_directory)
        print(f"Preparing the cache of the data set in {cache_directory}", file=sys.stderr)
        create_builder(source).download_and_prepare()
