import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cnf_jax.errors import UserError
from tests.data.custom.helpers import create_masks, get_column_by_name, load_custom
from tests.data.files import create_random_bytes, write_medmnist

LABELS = np.arange(12) % 3


@pytest.mark.parametrize("labels", [LABELS + 1, LABELS[:, None], np.eye(3)[LABELS], np.array(list("abc"))[LABELS]])
def test_keras_array_names(tmp_path, labels):
    images = create_random_bytes(12, 8, 8)
    np.savez(tmp_path / "mine.npz", x_train=images[:9], y_train=labels[:9], x_test=images[9:], y_test=labels[9:])
    dataset = load_custom(tmp_path)
    assert_array_equal(dataset.test["input"], images[9:, ..., None], strict=True)
    assert (dataset.test["label"].tolist(), len(dataset.validation["label"])) == ([0, 1, 2], 3)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((8, 8, 3), (8, 8, 3)), ((3, 8, 8), (8, 8, 3)), ((8, 8, 8), (8, 8, 8, 1)), ((100,), (100, 1))],
)
def test_medmnist_arrays_of_any_rank(tmp_path, shape, expected):
    dataset = load_custom(write_medmnist(tmp_path / "med.npz", create_random_bytes(12, *shape), LABELS))
    assert [split["input"].shape for split in dataset.splits.values()] == [(12, *expected)] * 3


def test_mask_arrays(tmp_path):
    np.savez(
        tmp_path / "a.npz", images=create_random_bytes(5, 24, 24).astype(float), masks=create_masks(5)[..., None] > 0
    )
    dataset = load_custom(tmp_path / "a.npz")
    assert dataset.intake.dtype == "float32"
    assert_array_equal(get_column_by_name(dataset, "mask")["images[3]"], create_masks(5)[3])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"y": np.eye(12, 3)}, "several labels, or none.*data.task=multilabel"),
        ({"y": LABELS[:5]}, "one row per example"),
        ({"y": np.array([None] * 12)}, "plain arrays"),
        ({"z": LABELS}, "no counterpart for x"),
        ({"y": LABELS, "x": np.full((12, 8, 8), np.nan)}, r"x\[11\].*NaN"),
    ],
)
def test_invalid_arrays_are_rejected(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **{"x": create_random_bytes(12, 8, 8)} | arrays)
    with pytest.raises(UserError, match=message):
        load_custom(tmp_path / "a.npz")


def test_unused_object_arrays_are_not_loaded(tmp_path):
    np.savez(tmp_path / "a.npz", trainX=create_random_bytes(6, 8, 8), trainY=[0, 1] * 3, notes=np.array([{}]))
    assert load_custom(tmp_path).class_names == ("0", "1")
