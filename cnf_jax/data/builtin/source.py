"""The base class of the downloadable data sets, which reads them from a local directory or from their publisher."""

import os
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from cnf_jax.data.builtin.directory import DatasetDirectory
from cnf_jax.data.builtin.download import Download, download_files
from cnf_jax.data.dataset import Dataset
from cnf_jax.data.file import GIB
from cnf_jax.errors import UserError
from cnf_jax.runtime.filesystem import as_path

CACHE_VERSION = "1.0.0"  # Increment it when a reader, a split or the record layout changes.
MAX_SPLIT_BYTES = 2 * GIB  # A larger split is not cached, since TFDS would keep a second copy of it in memory.


def get_tfds_data_directory() -> Path:
    """Returns the data directory of TFDS without importing TFDS, which is slow."""
    directory = os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    if "://" in directory:
        raise UserError(f"TFDS_DATA_DIR is {directory}, but the cache must be on a disk. Set it to a local directory.")
    return as_path(directory)


def create_write_error(error: OSError) -> UserError:
    advice = "Set TFDS_DATA_DIR to a writable directory with free space."
    return UserError(f"Cannot write to {get_tfds_data_directory()}: {error.strerror or error}. {advice}")


class DatasetSource(ABC):
    """The files of a data set. It does not import TFDS, so invalid files are reported before that slow import."""

    name: ClassVar[str]  # of the TFDS builder and its cache directory; it must differ from every stock builder's
    downloads: ClassVar[tuple[Download, ...]]
    patterns: ClassVar[tuple[str, ...]]  # this and `max_file_bytes` are arguments of `DatasetDirectory`
    max_file_bytes: ClassVar[int]

    def __init__(self, directory: str | os.PathLike[str] | None = None) -> None:
        self._directory = None if directory is None else self._open_directory(Path(directory))

    @abstractmethod
    def parse_files(self, directory: DatasetDirectory) -> Dataset: ...

    def read_dataset(self) -> Dataset:
        """Parses the local files, or the official ones, which are downloaded if they are missing."""
        return self.parse_files(self._directory or self._download_files())

    @cached_property
    def cache_key(self) -> str:
        return "official" if self._directory is None else self._directory.compute_fingerprint()

    @cached_property
    def dataset(self) -> Dataset:
        """The result of `read_dataset`, checked against `cache_key` so that no other content is cached under it."""
        cache_key, dataset = self.cache_key, self.read_dataset()
        if self._directory and self._directory.compute_fingerprint() != cache_key:
            raise UserError(f"The files in {self._directory.root} changed while they were read. Try again.")
        return dataset

    @classmethod
    def get_download_directory(cls) -> Path:
        return get_tfds_data_directory() / "downloads" / cls.name

    def _download_files(self) -> DatasetDirectory:
        names = ", ".join(download.name for download in self.downloads)
        advice = f"To use your own copy, set data.dir to a directory with {names}."
        try:
            download_files(self.downloads, self.get_download_directory(), advice)
        except OSError as error:
            raise create_write_error(error) from error
        return self._open_directory(self.get_download_directory())

    def _open_directory(self, root: Path) -> DatasetDirectory:
        return DatasetDirectory(root, self.patterns, self.max_file_bytes)
