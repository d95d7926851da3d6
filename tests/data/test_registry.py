import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from cnf_jax.data.registry import DATASET_METADATA, DATASETS, load_dataset
from cnf_jax.errors import UserError


def test_missing_files_are_reported_before_any_slow_import(tmp_path):
    script = f"""
import sys
from cnf_jax.data.registry import load_dataset
for name in ("mnist", "cifar10", "part_labels"):
    for directory in ({str(tmp_path)!r}, {str(tmp_path / "missing")!r}):
        try:
            load_dataset(name, directory)
        except ValueError as error:
            assert directory in str(error) and "data.dir" in str(error)
        else:
            sys.exit(name)
assert not {{"jax", "tensorflow_datasets", "sklearn", "scipy", "PIL", "requests"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_unknown_name_error_suggests_the_closest_name():
    with pytest.raises(UserError, match="Did you mean 'cifar10'"):
        load_dataset("cifar-10")


def test_registered_loader_receives_a_path_or_none(monkeypatch):
    monkeypatch.setattr(DATASETS, "_components", {})
    DATASETS.register("registered", lambda directory: directory)
    assert [load_dataset("registered", directory) for directory in ("~/a", "", None)] == [Path.home() / "a", None, None]


def test_digits_split_is_fixed_and_stratified():
    data = load_dataset("digits")
    assert (data.train["input"].shape, data.train["input"].dtype) == ((1260, 8, 8, 1), np.uint8)
    counts = np.array([np.bincount(split["label"]) for split in (data.train, data.validation, data.test)])
    assert counts.sum() == 1797
    assert np.abs(counts / counts.sum(0) - [[0.7], [0.1], [0.2]]).max() < 0.015
    assert np.array_equal(data.test["input"], load_dataset("digits").test["input"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape", "counts", "first_test_labels"),
    [
        ("mnist", (28, 28, 1), [50_000, 10_000, 10_000], [7, 2, 1, 0, 4]),
        ("cifar10", (32, 32, 3), [45_000, 5_000, 10_000], [3, 8, 8, 0, 6]),
        ("part_labels", (250, 250, 3), [1500, 500, 927], None),
        ("spoken_digits", (8192, 1), None, [0] * 5),
        ("adrenal3d", (64, 64, 64, 1), [1188, 98, 298], None),
    ],
)
def test_real_data(name, shape, counts, first_test_labels, real_data):
    cold, warm = (load_dataset(name, real_data / name) for _ in range(2))
    assert warm.train["input"].shape[1:] == shape == DATASET_METADATA[name][0]
    assert counts in (None, [len(split["input"]) for split in (warm.train, warm.validation, warm.test)])
    assert first_test_labels is None or warm.test["label"][:5].tolist() == first_test_labels
    assert all(np.array_equal(cold.train[key], column) for key, column in warm.train.items())


@pytest.mark.parametrize("name", ["spoken_digits", "adrenal3d"])
def test_dataset_without_a_download_requires_its_files(tmp_path, name):
    for directory in (None, tmp_path):
        with pytest.raises(UserError, match=r"data\.dir"):
            load_dataset(name, directory)
