import numpy as np
import pytest

from cnf_jax.data.registry import load_dataset
from cnf_jax.errors import UserError
from tests.data.custom.helpers import save_image
from tests.data.files import pack_directory

GRAY_LEVELS = {"n00000009": 200, "n00000001": 40}


def test_official_layout(tmp_path):
    root = tmp_path / "tiny-imagenet-200"
    for index, (wnid, gray_level) in enumerate(GRAY_LEVELS.items()):
        for number in range(10):
            shape = (64, 64) if number == 3 else (64, 64, 3)
            save_image(root / f"train/{wnid}/images/{wnid}_{number}.JPEG", np.full(shape, gray_level, np.uint8))
        save_image(root / f"val/images/val_{index}.JPEG", np.full((64, 64, 3), gray_level, np.uint8))
    save_image(root / "test/images/test_0.JPEG", np.zeros((64, 64, 3), np.uint8))
    (root / "wnids.txt").write_text("\n".join(GRAY_LEVELS))
    (root / "words.txt").write_text("n00000001\tnight sky, dark\nn00000005\tother\nn00000009\tsnow\n")
    (root / "val/val_annotations.txt").write_text(
        "val_0.JPEG\tn00000009\t0\t0\t9\t9\nval_1.JPEG\tn00000001\t0\t0\t9\t9\n"
    )
    packed = pack_directory(root, tmp_path / "packed/tiny-imagenet-200.zip")
    for dataset in (load_dataset("tiny_imagenet", directory) for directory in (root, packed, packed)):
        assert dataset.class_names == ("night sky", "snow")
        assert [np.bincount(split["label"]).tolist() for split in dataset.splits.values()] == [[9, 9], [1, 1], [1, 1]]
        assert all(((split["input"][:, 0, 0, 2] > 100) == split["label"]).all() for split in dataset.splits.values())
    (root / "val/images/val_1.JPEG").unlink()
    with pytest.raises(UserError, match=r"Found no val_1\.jpeg"):
        load_dataset("tiny_imagenet", root)
