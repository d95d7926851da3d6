import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cnf_jax.data.registry import load_dataset
from cnf_jax.errors import UserError
from tests.data.files import create_random_bytes, pack_directory, write_cifar10

IMAGES, LABELS = create_random_bytes(23, 32, 32, 3), create_random_bytes(23, below=10)


@pytest.fixture
def batches(tmp_path):
    return (
        write_cifar10(tmp_path / "files", IMAGES[:20], LABELS[:20], IMAGES[20:], LABELS[20:]) / "cifar-10-batches-bin"
    )


@pytest.mark.parametrize("layout", ["batches", "parent", "packed"])
def test_splits_keep_the_official_order(tmp_path, batches, cache_directory, layout):
    packed = pack_directory(batches, tmp_path / "packed" / "cifar-10-binary.tar.gz")
    data = load_dataset("cifar10", {"batches": batches, "parent": batches.parent, "packed": packed}[layout])
    for split, rows in [(data.train, slice(18)), (data.validation, slice(18, 20)), (data.test, slice(20, 23))]:
        assert_array_equal(split["input"], IMAGES[rows], strict=True)
        assert_array_equal(split["label"], LABELS[rows])
    assert data.class_names == tuple("abcdefghij")
    assert not list(cache_directory.iterdir())


def test_class_names_allow_bom_and_crlf(batches):
    (batches / "batches.meta.txt").write_bytes(("\r\n" + "\t\r\n".join("abcdefghij")).encode("utf-8-sig"))
    assert load_dataset("cifar10", batches).class_names == tuple("abcdefghij")


def test_class_names_are_optional(batches):
    (batches / "batches.meta.txt").unlink()
    assert load_dataset("cifar10", batches).class_names[:2] == ("airplane", "automobile")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data_batch_3.bin", bytes(4000), "truncated"),
        ("test_batch.bin", b"", "truncated"),
        ("test_batch.bin", b"\x0a" * 3073, "label 10"),
        ("batches.meta.txt", b"cat\ndog", "2 lines"),
        ("batches.meta.txt", b"PK\3\4\0\0\x81", "UTF-8"),
    ],
    ids=["truncated", "empty", "label", "names", "encoding"],
)
def test_invalid_file_error_has_its_path(batches, name, content, message):
    (batches / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load_dataset("cifar10", batches)


def test_missing_batch_error_has_its_name(batches):
    (batches / "data_batch_4.bin").unlink()
    with pytest.raises(UserError, match="no data_batch_4"):
        load_dataset("cifar10", batches)


def test_python_version_is_rejected(tmp_path):
    pickles = tmp_path / "cifar-10-batches-py"
    pickles.mkdir()
    (pickles / "data_batch_1").write_bytes(b"a pickle")
    for directory in (pickles, pack_directory(pickles, tmp_path / "packed" / "cifar-10-python.tar.gz")):
        with pytest.raises(UserError, match=r"Python version.*cifar-10-binary"):
            load_dataset("cifar10", directory)


def test_cifar100_uses_the_fine_label(tmp_path, cache_directory):
    images, fine_labels = IMAGES[:13], np.arange(13) * 8
    planes = images.transpose(0, 3, 1, 2).reshape(13, -1)
    records = np.column_stack([fine_labels // 5, fine_labels, planes]).astype(np.uint8)
    records[:10].tofile(tmp_path / "train.bin")
    records[10:].tofile(tmp_path / "test.bin")
    (tmp_path / "fine_label_names.txt").write_text("".join(f"class_{number}\n" for number in range(100)))
    dataset = load_dataset("cifar100", tmp_path)
    assert_array_equal(np.concatenate([split["input"] for split in dataset.splits.values()]), images)
    assert [dataset.class_names[label] for label in dataset.test["label"]] == ["class_80", "class_88", "class_96"]
    assert not list(cache_directory.iterdir())
    records[10:, 1:].tofile(tmp_path / "test.bin")
    with pytest.raises(UserError, match="not CIFAR-100"):
        load_dataset("cifar100", tmp_path)
