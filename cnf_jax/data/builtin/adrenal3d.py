"""AdrenalMNIST3D from MedMNIST v2, by Yang et al.: 3-D shape masks of adrenal glands."""

from itertools import islice
from pathlib import Path

import numpy as np

from cnf_jax.data.builtin.directory import DatasetDirectory
from cnf_jax.data.dataset import Dataset, Examples, create_labeled_examples
from cnf_jax.data.file import GIB, File, create_file_error
from cnf_jax.data.formats.numpy_array import read_npz
from cnf_jax.errors import UserError

_SPLITS = ("train", "test", "val")
_EXPECTED_FILE = "MedMNIST's adrenalmnist3d_64.npz, or its version at another resolution"


def load_adrenal3d(directory: Path | None) -> Dataset:
    file = _find_npz_file(directory)
    arrays = read_npz(file, [f"{split}_{part}" for split in _SPLITS for part in ("images", "labels")])
    train, test, validation = (_create_examples(file, arrays, split) for split in _SPLITS)
    return Dataset(train, test, validation, class_names=("normal", "hyperplasia"))


def _find_npz_file(directory: Path | None) -> File:
    if directory is None:
        raise UserError(f"'adrenal3d' cannot be downloaded. Set data.dir to {_EXPECTED_FILE}.")
    dataset_directory = DatasetDirectory(directory, [r".+\.npz"], max_file_bytes=GIB)
    files = list(islice(dataset_directory.read_unique_files(), 2))
    if not files:
        raise dataset_directory.create_missing_error(".npz file", _EXPECTED_FILE)
    if len(files) > 1:
        raise UserError(f"data.dir is ambiguous: it contains {files[0].path} and {files[1].path}. Set it to one file.")
    return files[0]


def _create_examples(file: File, arrays: dict[str, np.ndarray], split: str) -> Examples:
    volumes, labels = arrays[f"{split}_images"], arrays[f"{split}_labels"].ravel()
    if volumes.dtype != np.uint8 or volumes.ndim != 4 or volumes.size == 0:
        cause = f"{split}_images is {volumes.dtype} {volumes.shape}; expected uint8 volumes"
    elif volumes.shape[1:] != arrays["train_images"].shape[1:]:
        cause = f"{split}_images and train_images differ in size"
    elif len(labels) != len(volumes) or not np.isin(labels, (0, 1)).all():
        cause = f"{split}_labels does not have one label, 0 or 1, per volume"
    else:
        return create_labeled_examples(volumes[..., None], labels)
    raise create_file_error(file.path, cause, f"Use {_EXPECTED_FILE}.")
