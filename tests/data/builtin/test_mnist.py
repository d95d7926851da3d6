import gzip

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cnf_jax.data.registry import load_dataset
from cnf_jax.errors import UserError
from tests.data.files import MNIST_NAMES, create_idx_header, create_mnist_arrays, pack_directory, write_mnist

ARRAYS = create_mnist_arrays(train=12, test=4, size=(5, 7), classes=3)


def assert_loads_arrays(directory):
    train_images, train_labels, test_images, test_labels = ARRAYS
    data = load_dataset("mnist", directory)
    assert_array_equal(data.train["input"], train_images[:10, ..., None], strict=True)
    assert_array_equal(data.validation["input"], train_images[10:, ..., None])
    assert_array_equal(data.test["input"], test_images[..., None])
    assert_array_equal(data.train["label"], train_labels[:10].astype(np.int32), strict=True)
    assert_array_equal(data.validation["label"], train_labels[10:])
    assert_array_equal(data.test["label"], test_labels)
    assert data.class_names == ("0", "1", "2")


@pytest.mark.parametrize(
    "format_name",
    [
        lambda name: name,
        lambda name: f"{name}.gz".upper(),
        lambda name: name.replace("-idx", ".idx"),
        lambda name: f"emnist-digits-{name}.gz".replace("t10k", "test"),
        lambda name: f"FashionMNIST/raw/{name}",
        lambda name: f"{name}/{name}",
    ],
    ids=["plain", "upper", "dotted", "emnist", "torchvision", "kaggle"],
)
def test_every_layout_loads_without_the_cache(tmp_path, cache_directory, format_name):
    write_mnist(tmp_path, *ARRAYS, names=map(format_name, MNIST_NAMES))
    for unrelated_name in (".DS_Store", "Thumbs.db", "._train-images-idx3-ubyte", "other.zip"):
        (tmp_path / unrelated_name).write_bytes(b"unrelated")
    assert_loads_arrays(tmp_path)
    assert not list(cache_directory.iterdir())


def test_packed_and_unpacked_copies_must_agree(tmp_path):
    write_mnist(tmp_path, *ARRAYS)
    assert_loads_arrays(write_mnist(tmp_path, *ARRAYS, names=MNIST_NAMES))
    write_mnist(tmp_path, *create_mnist_arrays(seed=1), names=MNIST_NAMES)
    with pytest.raises(UserError, match="ambiguous"):
        load_dataset("mnist", tmp_path)


def test_unpacked_files_do_not_complete_an_archive_of_another_dataset(tmp_path):
    pack_directory(write_mnist(tmp_path / "first", *ARRAYS), tmp_path / "mixed" / "first.zip")
    for path in write_mnist(tmp_path / "second", *create_mnist_arrays(size=(5, 7), seed=1)).glob("t10k*"):
        path.rename(tmp_path / "mixed" / path.name)
    with pytest.raises(UserError, match="ambiguous"):
        load_dataset("mnist", tmp_path / "mixed")


def test_directory_may_contain_or_be_an_archive(tmp_path):
    archive = tmp_path / "packed" / "archive.zip"
    assert_loads_arrays(pack_directory(write_mnist(tmp_path / "files", *ARRAYS), archive))
    assert_loads_arrays(archive)


@pytest.mark.parametrize("prefixes", [("a/", "b/"), ("digits-", "letters-")])
def test_two_datasets_are_ambiguous(tmp_path, prefixes):
    for seed, prefix in enumerate(prefixes):
        write_mnist(tmp_path, *create_mnist_arrays(seed=seed), names=[prefix + name for name in MNIST_NAMES])
    with pytest.raises(UserError, match=f"ambiguous.*{prefixes[0]}.*{prefixes[1]}"):
        load_dataset("mnist", tmp_path)


def test_subdirectories_of_a_complete_directory_are_ignored(tmp_path):
    write_mnist(tmp_path / "fashion", *create_mnist_arrays(seed=1))
    assert_loads_arrays(write_mnist(tmp_path, *ARRAYS))


def test_too_few_examples_for_validation(tmp_path):
    write_mnist(tmp_path, *create_mnist_arrays(train=5))
    data = load_dataset("mnist", tmp_path)
    assert data.validation is None
    assert len(data.train["input"]) == 5


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "magic number"),
        (b"<html>", "magic number"),
        (create_idx_header(4, 5, 7)[:9], "damaged"),
        (create_idx_header(4, 5, 7) + bytes(139), "truncated"),
        (create_idx_header(0, 5, 7), "empty"),
        (create_idx_header(2**31, 2**31, 7), "limit is 1,024 MiB"),
        (gzip.compress(create_idx_header(4, 5, 7) + bytes(140))[:-6], "damaged"),
        (gzip.compress(create_idx_header(4, 5, 7) + bytes(1 << 20)) * 1000, "too long"),
        (create_idx_header(3, 5, 7) + bytes(105), "3 images.*4 labels"),
        (create_idx_header(4, 7, 5) + bytes(140), r"\(5, 7\).*\(7, 5\)"),
    ],
    ids=["empty", "html", "short header", "truncated", "no images", "oversized", "short gzip", "long", "count", "size"],
)
def test_invalid_file_error_has_its_path(tmp_path, content, message):
    (write_mnist(tmp_path, *ARRAYS) / "t10k-images-idx3-ubyte.gz").write_bytes(content)
    with pytest.raises(UserError, match=message) as error:
        load_dataset("mnist", tmp_path)
    assert "t10k-images-idx3-ubyte.gz" in str(error.value)


def test_missing_file_error_has_its_name(tmp_path):
    (write_mnist(tmp_path, *ARRAYS) / "t10k-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(UserError, match="no t10k-labels-idx1-ubyte"):
        load_dataset("mnist", tmp_path)
