import pickle
import shutil
import struct
import zlib

import joblib
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps

from cnf_jax.data.columns import LazyColumn, count_classes
from cnf_jax.data.custom import decoding, parallel
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.data.registry import create_default_input_spec
from cnf_jax.errors import UserError
from cnf_jax.tasks.targets import prepare_targets
from tests.data.custom.helpers import (
    assert_datasets_equal,
    create_exif,
    create_masks,
    get_column_by_name,
    load_custom,
    save_image,
    write_classes,
    write_pairs,
)
from tests.data.files import create_random_bytes


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".jpg", ".tif"])
def test_exif_rotation_matches_pillow(tmp_path, orientation, suffix):
    path = save_image(tmp_path / f"a{suffix}", create_random_bytes(6, 8, 3), exif=create_exif(orientation))
    upright, input_spec = np.asarray(ImageOps.exif_transpose(Image.open(path))), InputSpec("image", 2, 3, "uint8")
    assert_array_equal(input_spec.read(path), upright)
    assert input_spec.read_original_size(path) == upright.shape[:2]


@pytest.mark.parametrize("side", [16_385, 60_000])
def test_oversized_image_is_rejected_by_its_header(tmp_path, side):
    content = bytearray(save_image(tmp_path / "huge.png", create_random_bytes(2, 2)).read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "huge.png").write_bytes(content)
    with pytest.raises(UserError, match=r"limit.*268,435,456 pixels"):
        InputSpec("image", 2, 1, "uint8").read(tmp_path / "huge.png")


def test_lazy_columns_match_arrays_and_fingerprint_content(tmp_path):
    write_classes(tmp_path / "original", {"a": 7, "b": 7})
    complete = load_custom(tmp_path / "original")
    lazy, _ = prepare_targets(load_custom(tmp_path / "original", memory_mib=0))
    column = lazy.train["input"]
    assert isinstance(column, LazyColumn) and column.nbytes == complete.train["input"].nbytes
    assert_datasets_equal(complete, lazy)
    assert_array_equal(pickle.loads(pickle.dumps(column[np.array([3, 1])]))[0], complete.train["input"][3])
    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    assert load_custom(tmp_path / "copy", memory_mib=0).train["input"].fingerprint == column.fingerprint
    save_image(tmp_path / "copy" / lazy.train["name"][0], create_random_bytes(6, 8, 3, seed=9))
    assert load_custom(tmp_path / "copy", memory_mib=0).train["input"].fingerprint != column.fingerprint


def test_large_dataset_defers_decoding(tmp_path, monkeypatch):
    images = write_classes(tmp_path, {"a": 4, "b": 4})
    monkeypatch.setattr(decoding, "MAX_EAGER_FILES", 0)
    monkeypatch.setattr(decoding, "MAX_EAGER_BYTES", 0)
    monkeypatch.setattr(joblib, "cpu_count", lambda: 2)
    monkeypatch.setattr(parallel, "_MAX_THREADED_ITEMS", 0)
    dataset = load_custom(tmp_path)
    assert isinstance(dataset.train["input"], LazyColumn)
    for _ in range(2):
        assert all(
            np.array_equal(pixels, images[name]) for name, pixels in get_column_by_name(dataset, "input").items()
        )
        shutil.rmtree(tmp_path / "a", ignore_errors=True)  # the second iteration reads from the cache


def test_mixed_mask_sizes_are_lazy_and_counted(tmp_path):
    masks = [*create_masks(3, 3), *create_masks(2, 3, size=30)]
    dataset, _ = prepare_targets(load_custom(write_pairs(tmp_path, masks)))
    column = dataset.train["mask"]
    assert isinstance(column, LazyColumn)
    assert [mask.shape for mask in column] == [image.shape[:2] for image in dataset.train["input"]]
    assert_array_equal(count_classes(column, 3), np.bincount(np.concatenate([mask.ravel() for mask in column])))
    resized = load_custom(tmp_path, size=48)
    assert_array_equal(get_column_by_name(resized, "mask")["images/0.png"], masks[0].repeat(2, 0).repeat(2, 1))


def test_built_in_input_spec_rescales_photographs(tmp_path):
    photograph = save_image(tmp_path / "white.jpg", np.full((100, 80, 3), 255, np.uint8))
    assert_array_equal(
        create_default_input_spec((8, 8, 1), "uint8", data_name="digits").read(photograph), np.full((8, 8, 1), 16)
    )


def test_tiff_pages_and_channels_are_preserved(tmp_path):
    stack = create_random_bytes(6, 20, 24)
    for page in stack:
        tifffile.imwrite(tmp_path / "pages.tif", page, append=True)
    assert InputSpec("image", 3, 1, "uint8").read(tmp_path / "pages.tif")[..., 0].tolist() == stack.tolist()
    tifffile.imwrite(tmp_path / "four.tif", channels := create_random_bytes(20, 24, 4), photometric="rgb")
    assert_array_equal(InputSpec("image", 2, 4, "uint8").read(tmp_path / "four.tif"), channels)


def test_transparent_drawing_is_composited(tmp_path):
    alpha = 255 * create_masks(1)[0]
    path, input_spec = (
        save_image(tmp_path / "a.png", np.dstack([0 * alpha] * 3 + [alpha])),
        InputSpec("image", 2, 1, "uint8"),
    )
    assert_array_equal(input_spec.read(path)[..., 0], 255 - alpha)
    assert_array_equal(input_spec.read_mask(path), alpha)


@pytest.mark.parametrize("mode", ["CMYK", "YCbCr"])
def test_tiff_color_spaces_are_converted_to_rgb(tmp_path, mode):
    image = Image.fromarray(create_random_bytes(6, 8, 3)).convert(mode)
    assert_array_equal(
        InputSpec("image", 2, 3, "uint8").read(save_image(tmp_path / "a.tif", image)), image.convert("RGB")
    )


def test_corrupt_exif_is_ignored(tmp_path):
    path = save_image(tmp_path / "a.png", pixels := create_random_bytes(6, 8, 3), exif=b"Exif\0\0not the header")
    assert_array_equal(InputSpec("image", 2, 3, "uint8").read(path), pixels)
