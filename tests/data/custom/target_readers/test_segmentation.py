import json

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

from cnf_jax.data.columns import IGNORE
from cnf_jax.data.custom.config import CustomDataConfig
from cnf_jax.data.custom.loading import read_labeled_examples
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.errors import UserError
from cnf_jax.tasks.targets import prepare_targets
from tests.data.custom.helpers import (
    COLORS,
    assert_masks_equal,
    create_masks,
    create_palette_image,
    get_column_by_name,
    load_custom,
    write_pairs,
)
from tests.data.files import create_random_bytes


def encode_with_varying_palette(mask, index):
    return create_palette_image(2 - mask, COLORS[::-1]) if index % 2 else create_palette_image(mask)


@pytest.mark.parametrize(
    ("classes", "encode"),
    [
        (3, lambda mask: mask),
        (3, lambda mask: mask + 1),
        (3, lambda mask: mask * np.uint16(1000)),
        (3, lambda mask: COLORS[mask]),
        (3, create_palette_image),
        (2, lambda mask: mask * 255),
    ],
)
def test_mask_encodings_round_trip(tmp_path, classes, encode):
    masks = create_masks(5, classes)
    dataset = load_custom(write_pairs(tmp_path / "data", list(map(encode, masks)), suffix="_mask.png"))
    assert_masks_equal(dataset, masks)
    input_spec = InputSpec.from_json(json.loads(json.dumps(dataset.intake.to_json())))
    assert input_spec == dataset.intake
    input_spec.write_mask(tmp_path / f"out{input_spec.mask_suffix}", masks[0])
    written, original = Image.open(tmp_path / "out.png"), Image.open(tmp_path / "data/masks/0_mask.png")
    assert_array_equal(written, original, strict=True)
    assert_array_equal(written.convert("RGB"), original.convert("RGB"))


def test_mixed_mask_encodings_give_the_same_classes(tmp_path):
    masks = create_masks(6)
    white = np.array([[255] * 3, [0] * 3], np.uint8)
    saved = [
        masks[0],
        255 * masks[1],
        masks[2] > 0,
        np.dstack([255 * masks[3]] * 3),
        create_palette_image(1 - masks[4], white),
    ]
    assert_masks_equal(load_custom(write_pairs(tmp_path / "binary", [*saved, 255 * masks[5]])), masks)
    masks = create_masks(3, classes=3)
    saved = [COLORS[masks[0]], create_palette_image(masks[1]), create_palette_image(2 - masks[2], COLORS[::-1])]
    assert_masks_equal(load_custom(write_pairs(tmp_path / "colors", saved)), masks)


def test_ignore_label_refers_to_stored_values(tmp_path):
    masks = create_masks(4, classes=3)
    void = np.where(masks == 2, 255, masks).astype(np.uint8)
    write_pairs(tmp_path, void)
    assert_masks_equal(load_custom(tmp_path), np.where(masks == 2, IGNORE, masks.astype(int)))
    assert_masks_equal(load_custom(tmp_path, ignore_label=-1), masks)
    dataset, _ = prepare_targets(load_custom(tmp_path, ignore_label=0), ignore_label=0)
    assert_masks_equal(dataset, masks.astype(int) - 1)


def test_evaluation_rejects_unknown_mask_values(tmp_path):
    dataset = load_custom(write_pairs(tmp_path / "train", 100 * create_masks(4, classes=3)))
    arguments = dataset.intake, "segmentation", dataset.mask_class_names
    assert_array_equal(
        read_labeled_examples(write_pairs(tmp_path / "new", 200 * create_masks(2)), *arguments)["mask"],
        2 * create_masks(2),
    )
    with pytest.raises(UserError, match="the value 7, which is not a class"):
        read_labeled_examples(write_pairs(tmp_path / "new", 7 * create_masks(2)), *arguments)


def test_photometric_interpretation_does_not_invert_masks(tmp_path):
    masks = create_masks(4)
    write_pairs(tmp_path / "imagej", 255 * masks, suffix=".tif")
    tifffile.imwrite(tmp_path / "imagej/masks/0.tif", 255 * masks[0], photometric="miniswhite")
    assert_masks_equal(load_custom(tmp_path / "imagej"), masks)
    masks[3] = 0
    optimized = [create_palette_image(1 - mask, np.uint8([[255] * 3, [0] * 3])) for mask in masks[:3]]
    assert_masks_equal(load_custom(write_pairs(tmp_path / "optimized", [*optimized, masks[3]])), masks)


def test_minus_one_among_indices_is_ignored(tmp_path):
    masks = create_masks(4).astype(np.int8)
    masks[:, -1] = IGNORE
    np.savez(tmp_path / "a.npz", images=create_random_bytes(4, 24, 24), masks=masks)
    assert_array_equal(get_column_by_name(load_custom(tmp_path), "mask")["images[1]"], masks[1])


@pytest.mark.parametrize("color", ["#c80000", "C80000", (200, 0, 0)])
@pytest.mark.parametrize(
    "encode", [lambda mask, _: COLORS[mask], lambda mask, _: create_palette_image(mask), encode_with_varying_palette]
)
def test_ignore_label_accepts_colors(tmp_path, color, encode):
    masks = create_masks(4, classes=3)
    write_pairs(tmp_path, [encode(mask, index) for index, mask in enumerate(masks)])
    dataset = load_custom(tmp_path, ignore_label=color)
    assert len(dataset.mask_class_names) == 2
    assert_masks_equal(dataset, np.where(masks == 2, IGNORE, masks.astype(int)))


def test_ignored_value_must_occur_and_applies_to_evaluation(tmp_path):
    masks = create_masks(4, classes=3)
    dataset = load_custom(write_pairs(tmp_path, COLORS[masks]))
    for value, message in (("#c80001", "No mask has"), (2, "No mask has"), ("red", "a number or a color")):
        with pytest.raises(UserError, match=message):
            load_custom(tmp_path, ignore_label=value)
    options = CustomDataConfig(ignore_label="#00c800")
    examples = read_labeled_examples(tmp_path, dataset.intake, "segmentation", dataset.mask_class_names, options)
    assert_array_equal(examples["mask"], np.where(masks == 1, IGNORE, masks.astype(int)))
