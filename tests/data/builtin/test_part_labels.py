import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from cnf_jax.data.registry import load_dataset
from cnf_jax.errors import UserError
from tests.data.files import create_random_bytes, pack_directory, write_part_labels

MASKS = create_random_bytes(5, 5, 5, below=3).repeat(50, axis=1).repeat(50, axis=2).astype(np.int8)
SUPERPIXELS = np.arange(250 * 250).reshape(250, 250) // 200


@pytest.fixture
def directory(tmp_path):
    return write_part_labels(tmp_path / "files", MASKS[:2], MASKS[2:3], MASKS[3:])


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("superpixels", [None, SUPERPIXELS], ids=["plain", "superpixels"])
def test_images_masks_and_superpixels(tmp_path, packed, superpixels):
    write_part_labels(tmp_path, MASKS[:2], MASKS[2:3], MASKS[3:], superpixels=superpixels)
    (tmp_path / "lfw_funneled" / "Unlisted_0001.jpg").write_bytes(b"never decoded")
    for subdirectory in [path for path in tmp_path.iterdir() if packed and path.is_dir()]:
        pack_directory(subdirectory, subdirectory.with_suffix(".tgz"))
        shutil.rmtree(subdirectory)
    for _ in ("cold", "warm"):
        data = load_dataset("part_labels", tmp_path)
        assert (data.class_names, data.mask_class_names) == ((), ("hair", "skin", "background"))
        assert set(data.train) == {"input", "mask"}
        for split, masks in [(data.train, MASKS[:2]), (data.validation, MASKS[2:3]), (data.test, MASKS[3:])]:
            assert_array_equal(split["mask"], masks, strict=True)
            assert split["input"].dtype == np.uint8
            assert np.mean(split["input"].argmax(-1) == masks) > 0.95
        for split in (data.validation, data.test):
            assert ("superpixels" in split) == (superpixels is not None)
            assert (split.get("superpixels", SUPERPIXELS) == SUPERPIXELS).all()


def test_split_list_sets_the_order_and_allows_any_whitespace(directory):
    (directory / "parts_train.txt").write_bytes("Train_Face\t0002 \r\n\r\n Train_Face  1".encode("utf-8-sig"))
    assert_array_equal(load_dataset("part_labels", directory).train["mask"], MASKS[[1, 0]])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("parts_test.txt", b"Test_Face 1\n\nTest_Face", "parts_test.txt: line 3"),
        ("parts_test.txt", b"\n", "parts_test.txt: it is empty"),
        ("parts_test.txt", b"Nobody 7", "no Nobody_0007.jpg"),
        ("lfw_funneled/Test_Face/Test_Face_0001.jpg", b"\xff\xd8\xff", "Test_Face_0001.jpg: it is damaged"),
        ("Test_Face_0001.dat", b"0 1\n1 1", "Test_Face_0001.dat: it is not a 250"),
        ("Validation_Face_0001.dat", (b"0 " * 250 + b"\n") * 250, "no Test_Face_0001.dat.*or of none"),
    ],
    ids=["line", "empty list", "unknown face", "photograph", "superpixel size", "some superpixels"],
)
def test_invalid_file_error_has_its_path(directory, name, content, message):
    (directory / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        load_dataset("part_labels", directory)


@pytest.mark.parametrize(("side", "color", "message"), [(250, "white", "colors other"), (100, "red", "100×100")])
def test_invalid_mask_error_has_its_path(directory, side, color, message):
    Image.new("RGB", (side, side), color).save(directory / "parts_lfw_funneled_gt_images" / "Test_Face_0002.ppm")
    with pytest.raises(UserError, match=f"Test_Face_0002.ppm.*{message}"):
        load_dataset("part_labels", directory)
