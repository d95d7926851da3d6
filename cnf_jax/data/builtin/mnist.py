"""MNIST, and any other data set in its IDX format: a magic number, big-endian axis lengths, then the values."""

import gzip
import io
import math
import re
import struct
from collections.abc import Sequence
from pathlib import PurePath

import numpy as np

from cnf_jax.data.builtin.directory import DatasetDirectory, create_ambiguity_error
from cnf_jax.data.builtin.download import Download
from cnf_jax.data.builtin.source import DatasetSource
from cnf_jax.data.dataset import Dataset, Examples, create_labeled_examples, create_numbered_names, hold_out_validation
from cnf_jax.data.file import GIB, File, create_file_error, require_size, wrap_decode_errors
from cnf_jax.errors import UserError

_BASE_URL = "https://storage.googleapis.com/cvdf-datasets/mnist/"
_SHA256 = {
    "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}
# The name pattern of each file, by its official name. Group 1 is a prefix such as "emnist-digits-".
_NAME_PATTERNS = {
    f"{split}-{content}-idx{rank}-ubyte": rf"(.*)(?:{split_pattern})[-_.]{content}[-_.]idx{rank}[-_.]ubyte(?:\.gz)?"
    for split, split_pattern in [("train", "train"), ("t10k", "t10k|test")]
    for content, rank in [("images", 3), ("labels", 1)]
}
_ADVICE = "Use the four files of one data set."
_MAX_IDX_BYTES = GIB
_GZIP_MAGIC = b"\x1f\x8b"
_IDX_UINT8_CODE = 0x08


class Mnist(DatasetSource):
    """Handwritten digits, by LeCun, Cortes and Burges. The last sixth of the training file is for validation."""

    name = "cnf_jax_mnist"
    downloads = tuple(Download(name, _BASE_URL + name, f"sha256:{digest}") for name, digest in _SHA256.items())
    patterns = tuple(_NAME_PATTERNS.values())
    max_file_bytes = _MAX_IDX_BYTES

    def is_transposed(self) -> bool:
        """Returns whether the files are those of EMNIST, which stores each image in column-major order."""
        files = self._directory.read_files() if self._directory else ()
        return any(file.name.startswith("emnist") for file in files)

    def parse_files(self, directory: DatasetDirectory) -> Dataset:
        train_images, train_labels, test_images, test_labels = _group_copies(directory)
        full_train, test = _parse_examples(train_images, train_labels), _parse_examples(test_images, test_labels)
        train_size, test_size = full_train["input"].shape[1:3], test["input"].shape[1:3]
        if train_size != test_size:
            raise UserError(
                f"The images are {train_size} pixels in {train_images[0].path} "
                f"but {test_size} in {test_images[0].path}. {_ADVICE}"
            )
        train, validation = hold_out_validation(full_train, size_divisor=6)
        class_count = 1 + max(full_train["label"].max(), test["label"].max())
        return Dataset(train, test, validation, create_numbered_names(class_count))


def _group_copies(directory: DatasetDirectory) -> list[list[File]]:
    """Returns the copies, gzipped or not, of each of the four files in `_NAME_PATTERNS`."""
    copies: dict[str, list[File]] = {name: [] for name in _NAME_PATTERNS}
    path_by_prefix: dict[str, PurePath] = {}
    for file in directory.read_files():
        for name, pattern in _NAME_PATTERNS.items():
            if match := re.fullmatch(pattern, file.name):
                copies[name].append(file)
                path_by_prefix.setdefault(match[1], file.path)
        if len(path_by_prefix) > 1:
            raise create_ambiguity_error(*path_by_prefix.values())
    found_names = [name for name, files in copies.items() if files]
    directory.require_files(copies, found_names, f"the four IDX files ({', '.join(copies)})")
    return list(copies.values())


def _parse_examples(image_files: Sequence[File], label_files: Sequence[File]) -> Examples:
    images, labels = _parse_copies(image_files, rank=3), _parse_copies(label_files, rank=1)
    if len(images) != len(labels):
        raise UserError(
            f"{image_files[0].path} has {len(images):,} images, "
            f"but {label_files[0].path} has {len(labels):,} labels. {_ADVICE}"
        )
    return create_labeled_examples(images[..., None], labels)


def _parse_copies(copies: Sequence[File], rank: int) -> np.ndarray:
    """Returns the array in `copies`, and raises a `UserError` if they differ."""
    array = _parse_idx(copies[0], rank)
    for other in copies[1:]:
        if not np.array_equal(array, _parse_idx(other, rank)):
            raise create_ambiguity_error(copies[0].path, other.path)
    return array


def _parse_idx(file: File, rank: int) -> np.ndarray:
    """Returns the uint8 array in an IDX file, gzipped or not. Decompresses no more than the header declares."""
    buffer = io.BytesIO(file.content)
    stream = gzip.GzipFile(fileobj=buffer) if file.content.startswith(_GZIP_MAGIC) else buffer
    with wrap_decode_errors(file.path, "an IDX file"):
        if stream.read(4) != bytes([0, 0, _IDX_UINT8_CODE, rank]):
            raise create_file_error(file.path, f"it lacks the IDX magic number of a uint8 array of rank {rank}")
        shape = struct.unpack(f">{rank}I", stream.read(4 * rank))
        byte_count = math.prod(shape)
        require_size(file.path, byte_count, _MAX_IDX_BYTES)
        values = stream.read(byte_count + 1)
    if byte_count == 0:
        raise create_file_error(file.path, f"it is empty, with the shape {shape}")
    if len(values) != byte_count:
        problem = "truncated" if len(values) < byte_count else "too long"
        raise create_file_error(file.path, f"it is {problem} for the shape {shape} in its header")
    return np.frombuffer(values, np.uint8).reshape(shape)
