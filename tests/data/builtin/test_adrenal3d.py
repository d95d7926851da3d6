import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cnf_jax.data.registry import load_dataset
from cnf_jax.errors import UserError
from tests.data.files import create_random_bytes, write_medmnist

VOLUMES, LABELS = create_random_bytes(3, 4, 5, 6), [0, 1, 0]


def test_volumes_load_from_the_file_or_its_directory(tmp_path):
    for path in (write_medmnist(tmp_path / "adrenal.npz", VOLUMES, LABELS, test_labels=[[1], [1], [0]]), tmp_path):
        data = load_dataset("adrenal3d", path)
        assert_array_equal(data.validation["input"], VOLUMES[..., None], strict=True)
        assert (data.validation["label"].tolist(), data.test["label"].tolist()) == (LABELS, [1, 1, 0])
        assert data.class_names == ("normal", "hyperplasia")
    write_medmnist(tmp_path / "other.npz", VOLUMES, LABELS)
    with pytest.raises(UserError, match="ambiguous"):
        load_dataset("adrenal3d", tmp_path)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"val_images": np.array([{}])}, "plain arrays"),
        ({"val_images": VOLUMES[0]}, "expected uint8 volumes"),
        ({"val_images": VOLUMES[:, :2]}, "differ in size"),
        ({"val_labels": [0, 1]}, "val_labels"),
        ({"val_labels": [0, 1, 2]}, "val_labels"),
    ],
)
def test_invalid_array_error_has_the_path(tmp_path, overrides, message):
    with pytest.raises(UserError, match=f"bad.npz.*{message}"):
        load_dataset("adrenal3d", write_medmnist(tmp_path / "bad.npz", VOLUMES, LABELS, **overrides))
