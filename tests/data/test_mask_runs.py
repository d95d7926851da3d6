from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cnf_jax.data.custom.header_scan import scan_headers
from cnf_jax.data.custom.manifest import ArrayRow, Entry, Manifest
from cnf_jax.data.formats.base import DecodedImage
from cnf_jax.data.formats.pillow_image import PillowFormat
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.data.mask_encoding import encode_runs, pack_colors
from tests.data.custom.helpers import assert_datasets_equal, create_masks, load_custom, write_pairs
from tests.data.files import create_random_bytes


@pytest.mark.parametrize("shape", [(1, 1), (40, 1), (9, 7, 1), (9, 7, 3), (4, 5, 6, 1)])
def test_runs_restore_the_key_of_every_pixel(shape):
    pixels = create_random_bytes(*shape, below=3)[::-1]
    expected = pack_colors(pixels) if shape[-1] == 3 else pixels[..., 0]
    runs = encode_runs(DecodedImage(pixels, None))
    assert_array_equal(runs.expand_values(runs.keys), expected)
    assert_array_equal([runs.keys, runs.count_pixels()], np.unique(expected, return_counts=True))


def test_loading_decodes_each_image_and_mask_once(tmp_path, monkeypatch):
    write_pairs(tmp_path, create_masks(6, classes=3))
    decoded_paths, decode_file = [], PillowFormat.decode_file

    def record_path(self, path, *arguments):
        decoded_paths.append(str(path))
        return decode_file(self, path, *arguments)

    monkeypatch.setattr(PillowFormat, "decode_file", record_path)
    load_custom(tmp_path)
    assert Counter(decoded_paths) == {str(path): 1 for path in tmp_path.rglob("*.png")}


@pytest.mark.parametrize("size", [None, 10])
def test_masks_whose_runs_exceed_the_memory_limit_are_decoded_again(tmp_path, monkeypatch, size):
    expected = load_custom(write_pairs(tmp_path, create_masks(6, classes=3)), size=size)
    read_paths, read_mask = [], InputSpec.read_mask
    monkeypatch.setattr(InputSpec, "read_mask", lambda self, path: read_paths.append(path) or read_mask(self, path))
    monkeypatch.setattr("cnf_jax.data.mask_runs.MaskRuns.nbytes", 2**40)
    assert_datasets_equal(load_custom(tmp_path, size=size), expected)
    assert len(read_paths) == 6


@pytest.mark.parametrize("memory_mib", [0, 1])
def test_declared_masks_have_shape_statistics_if_another_mask_is_undeclared(memory_mib):
    masks = create_masks(4, classes=3)
    masks[0, -3:] = 7
    entries = [Entry(str(i), ArrayRow(masks, i, "x"), mask=ArrayRow(masks, i, "y")) for i in range(len(masks))]
    statistics, expected = (
        [example.mask for example in scan_headers(Manifest(entries, mask_legend=legend), 2, memory_mib=memory_mib)]
        for legend in ({1: "a", 2: "b"}, {})
    )
    assert statistics == expected
    assert [mask.object_count for mask in statistics] == [3, 2, 2, 2]
