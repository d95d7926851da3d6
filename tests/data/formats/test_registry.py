import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

from cnf_jax.data.formats import registry
from cnf_jax.data.formats.base import DecodedFile, DecodedImage, FileFormat
from cnf_jax.errors import UserError
from tests.data.files import create_random_bytes


class ConstantFormat(FileFormat):
    """Decodes every file to a 2×2 image of `value`."""

    def __init__(self, suffix, value):
        self.suffixes, self.value = (suffix,), value

    def decode_file(self, path, content, options):
        return DecodedFile(DecodedImage(np.full((2, 2, 1), self.value), None))


@pytest.mark.parametrize("step", [1, -1], ids=["short_first", "long_first"])
def test_longest_suffix_selects_the_format(tmp_path, monkeypatch, step):
    new_formats = (ConstantFormat(".gz", 1), ConstantFormat(".nii.gz", 2))[::step]
    monkeypatch.setattr(registry, "FORMATS", (*new_formats, *registry.FORMATS))
    for name, expected in {"a.gz": 1, "anii.gz": 1, "a.nii.gz": 2, "a.png.NII.GZ": 2}.items():
        (tmp_path / name).write_bytes(b"content")
        assert registry.decode_file(tmp_path / name, 2).image_data.pixels.max() == expected
        assert registry.read_header(tmp_path / name, 2).peak == expected


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.xyz", "a"])
def test_images_are_detected_by_content(tmp_path, name):
    path, image, volume = tmp_path / name, create_random_bytes(6, 8, 3), create_random_bytes(5, 6, 8)
    Image.fromarray(image).save(path, "PNG")
    assert_array_equal(registry.decode_file(path, 2).image_data.pixels, image)
    tifffile.imwrite(path, volume)
    assert_array_equal(registry.decode_file(path, 3).image_data.pixels, volume[..., None])


def test_format_without_a_mask_writer_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"Cannot write a mask.*\.png or \.tif"):
        registry.write_mask(tmp_path / "a.wav", DecodedImage(create_random_bytes(6, 8, 1), None))
