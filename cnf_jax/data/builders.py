"""TFDS builders of the built-in data sets, which do not need TensorFlow. This module imports TFDS, which is slow."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.core import shuffle
from tensorflow_datasets.proto import tf_example_pb2

from cnf_jax.data.builtin.cifar import Cifar10, Cifar100
from cnf_jax.data.builtin.mnist import Mnist
from cnf_jax.data.builtin.part_labels import PartLabels
from cnf_jax.data.builtin.source import CACHE_VERSION, MAX_SPLIT_BYTES, DatasetSource, get_tfds_data_directory
from cnf_jax.data.builtin.tiny_imagenet import TinyImagenet
from cnf_jax.data.dataset import Dataset, Examples
from cnf_jax.data.file import MIB

_BYTES_PER_READ = 16 * MIB


class _OfflineInfo(tfds.core.DatasetInfo):
    def initialize_from_bucket(self) -> None:
        """Disables the lookup on Google Cloud Storage that TFDS does for every new builder."""

    def set_features(self, features: tfds.features.FeaturesDict) -> None:
        self._features = features


class SourceBuilder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """The base class of the five builders. It stores the examples of each split in order, as raw bytes.

    Shapes and classes depend on the files, so `info.features` is set only after `download_and_prepare`.

    Args:
        source: The files to read, such as `Mnist(directory)`. The default is the official download.
        data_dir: The TFDS data directory. The default is `$TFDS_DATA_DIR`, or `~/tensorflow_datasets`.

    Examples:
        >>> from cnf_jax.data.builders import MnistBuilder
        >>> builder = MnistBuilder(data_dir="tfds")
        >>> builder.info.full_name, builder.is_prepared()
        ('cnf_jax_mnist/official/1.0.0', False)
    """

    VERSION = tfds.core.Version(CACHE_VERSION)
    source_type: ClassVar[type[DatasetSource]]

    def __init__(self, source: DatasetSource | None = None, *, data_dir: str | None = None) -> None:
        self.source = source or self.source_type()
        config = tfds.core.BuilderConfig(name=self.source.cache_key)
        super().__init__(data_dir=data_dir or get_tfds_data_directory(), config=config, file_format="array_record")

    def read_dataset(self) -> Dataset:
        """Reads all splits of the prepared data set into memory."""
        metadata = self.info.metadata
        splits: dict[str, Any] = {split: self._read_split(split, keys) for split, keys in metadata["keys"].items()}
        class_names, mask_class_names = tuple(metadata["class_names"]), tuple(metadata["mask_class_names"])
        return Dataset(**splits, class_names=class_names, mask_class_names=mask_class_names)

    def _read_split(self, split: str, keys: list[str]) -> Examples:
        """Copies the bytes of the records directly, which is several times as fast as TFDS's per-example decoding."""
        records = self.as_data_source(split, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES)
        row_count, features = len(records), self.info.features
        columns = {key: np.empty((row_count, *features[key].shape), features[key].np_dtype) for key in keys}
        chunk_size = 1 + _BYTES_PER_READ // columns["input"][0].nbytes
        for start in range(0, row_count, chunk_size):
            chunk = records.__getitems__(range(row_count)[start : start + chunk_size])
            rows = [tf_example_pb2.Example.FromString(record).features.feature for record in chunk]
            for key, column in columns.items():
                values = np.frombuffer(b"".join(row[key].bytes_list.value[0] for row in rows), column.dtype)
                column[start : start + chunk_size] = values.reshape(len(rows), *column.shape[1:])
        return columns

    def _info(self) -> tfds.core.DatasetInfo:
        metadata = tfds.core.MetadataDict()
        return _OfflineInfo(builder=self, description=self.source.__doc__, metadata=metadata, disable_shuffling=True)

    def download_and_prepare(self, **options: Any) -> None:
        options.setdefault("download_config", tfds.download.DownloadConfig(try_download_gcs=False))
        super().download_and_prepare(**options)

    def _download_and_prepare(self, *args: Any, **kwargs: Any) -> None:
        dataset, splits = self.source.dataset, self.source.dataset.splits
        features = {
            key: tfds.features.Tensor(shape=column.shape[1:], dtype=column.dtype.type, encoding="bytes")
            for examples in splits.values()
            for key, column in examples.items()
        }
        self.info.set_features(tfds.features.FeaturesDict(features))
        self.info.metadata.update(
            keys={name: list(examples) for name, examples in splits.items()},
            class_names=dataset.class_names,
            mask_class_names=dataset.mask_class_names,
        )
        # TFDS buffers a split in memory while writing it, and needs TensorFlow to spill to disk above this limit.
        original_limit, shuffle.MAX_MEM_BUFFER_SIZE = shuffle.MAX_MEM_BUFFER_SIZE, MAX_SPLIT_BYTES
        try:
            super()._download_and_prepare(*args, **kwargs)
        finally:
            shuffle.MAX_MEM_BUFFER_SIZE = original_limit

    def _split_generators(self, dl_manager: object) -> dict[str, Iterator[tuple[int, dict[str, np.ndarray]]]]:
        return {name: self._generate_examples(examples) for name, examples in self.source.dataset.splits.items()}

    def _generate_examples(self, examples: Examples) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
        # Every split must have every feature, so a missing one is stored as zeros, which `read_dataset` omits.
        zeros = {key: np.zeros(feature.shape, feature.np_dtype) for key, feature in self.info.features.items()}
        for index in range(len(examples["input"])):
            yield index, zeros | {key: column[index] for key, column in examples.items()}

    def _log_download_bytes(self) -> None:
        """Disables the message that TFDS prints to standard output."""

    _log_download_done = _log_download_bytes


class MnistBuilder(SourceBuilder):
    name, source_type = Mnist.name, Mnist


class Cifar10Builder(SourceBuilder):
    name, source_type = Cifar10.name, Cifar10


class Cifar100Builder(SourceBuilder):
    name, source_type = Cifar100.name, Cifar100


class TinyImagenetBuilder(SourceBuilder):
    name, source_type = TinyImagenet.name, TinyImagenet


class PartLabelsBuilder(SourceBuilder):
    name, source_type = PartLabels.name, PartLabels


def create_builder(source: DatasetSource) -> SourceBuilder:
    return {builder.name: builder for builder in SourceBuilder.__subclasses__()}[source.name](source)


@contextmanager
def suppress_tfds_logs() -> Iterator[None]:
    """Suppresses the log messages of TFDS below ERROR, and shows its progress bars only on a terminal."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    tfds.display_progress_bar(sys.stderr.isatty())
    logging.getLogger("absl").addFilter(is_error)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(is_error)
