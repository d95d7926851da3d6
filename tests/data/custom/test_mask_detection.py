import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cnf_jax.errors import UserError
from tests.data.custom.helpers import COLORS, create_masks, get_column_by_name, load_custom, write_files
from tests.data.files import create_random_bytes

MASKS = np.array([np.roll(mask, 3 * index, 0) for index, mask in enumerate(create_masks(6))])


IMAGES = create_random_bytes(6, 24, 24) // 4 + 150 * MASKS


@pytest.mark.parametrize(
    ("image_pattern", "mask_pattern", "foreground"),
    [
        ("img_dir/{split}/{index}.jpg", "ann_dir/{split}/{index}.png", 1),
        ("{split}/{index}.jpg", "{split}annot/{index}.png", 1),
        ("{split}/A/{index}.png", "{split}/B/{index}.png", 255),
        ("Bilder/{index}_training.tif", "1st_manual/{index:02}_manual1.gif", 255),
        ("imagesTr/case_{index:03}_0000.png", "labelsTr/case_{index:03}.png", 1),
        ("patient{index}/t1.png", "patient{index}/lesion.png", 255),
        ("{index}/0.png", "{index}/1.png", 255),
        ("{kind}/{index}.jpg", "{kind}/{index}.png", 255),
        ("{kind}/{index}.png", "{kind}/{index}_roi.png", 255),
        ("x/scan_{index}.png", "y/outline_{index}.png", 255),
    ],
)
def test_masks_are_detected_by_pixels(tmp_path, image_pattern, mask_pattern, foreground):
    names = write_files(tmp_path, image_pattern, IMAGES)
    write_files(tmp_path, mask_pattern, foreground * MASKS)
    dataset = load_custom(tmp_path)
    masks = get_column_by_name(dataset, "mask")
    assert_array_equal([masks[name] for name in names], MASKS)
    assert "{split}" not in image_pattern or sorted(dataset.test["name"]) == names[4:]


@pytest.mark.parametrize(
    ("image_patterns", "mask_pattern", "message"),
    [
        (["a/{index}.png"], "b/9{index}9.png", "b seems to contain masks"),
        (["p{index}/t1.png", "p{index}/t2.png"], "p{index}/lesion.png", "seems to contain masks"),
        (["a/{index}.png"], "b/{index}.jpg", "is blurred"),
    ],
)
def test_invalid_masks_are_not_a_class(tmp_path, image_patterns, mask_pattern, message):
    for pattern in image_patterns:
        write_files(tmp_path, pattern, IMAGES.repeat(3, 1).repeat(3, 2))
    write_files(tmp_path, mask_pattern, 255 * MASKS.repeat(3, 1).repeat(3, 2))
    with pytest.raises(UserError, match=message):
        load_custom(tmp_path)


def test_drawings_that_resemble_masks_require_the_task(tmp_path):
    names = write_files(tmp_path, "photo/{index}.png", create_random_bytes(6, 24, 24))
    write_files(tmp_path, "drawing/{index}.png", 255 * MASKS)
    with pytest.raises(UserError, match="could be the masks of"):
        load_custom(tmp_path)
    assert load_custom(tmp_path, task="classification").class_names == ("drawing", "photo")
    assert_array_equal(get_column_by_name(load_custom(tmp_path, task="segmentation"), "mask")[names[2]], MASKS[2])


def test_drawing_directories_remain_classes(tmp_path):
    write_files(tmp_path, "square/{index}.png", 255 * MASKS)
    write_files(tmp_path, "hole/{index}.png", 255 - 255 * MASKS)
    write_files(tmp_path, "dark/{index}.png", 40 * MASKS[::-1])
    assert load_custom(tmp_path).class_names == ("dark", "hole", "square")


def test_masks_of_noise_free_images_are_detected(tmp_path):
    names = write_files(tmp_path, "a/{index}.png", 40 + 150 * MASKS)
    write_files(tmp_path, "b/{index}.png", 255 * MASKS)
    assert_array_equal(get_column_by_name(load_custom(tmp_path), "mask")[names[3]], MASKS[3])


@pytest.mark.parametrize("mask_pattern", ["{kind}/{index}_roi.png", "outlines/{kind}/{index}.png"])
def test_classification_skips_masks(tmp_path, mask_pattern):
    names = write_files(tmp_path, "{kind}/{index}.png", IMAGES)
    write_files(tmp_path, mask_pattern, 255 * MASKS)
    dataset = load_custom(tmp_path, task="classification")
    assert (dataset.class_names, set(get_column_by_name(dataset, "label"))) == (("cat", "dog"), set(names))


def test_table_labels_apply_to_images_not_masks(tmp_path):
    names, mask_names = write_files(tmp_path, "a/{index}.png", IMAGES), write_files(tmp_path, "b/{index}.png", MASKS)
    rows = [f"{mask_names[index]},{names[index]},{index % 2}" for index in range(6)]
    (tmp_path / "labels.csv").write_text("\n".join(["outline,image,label", *rows]))
    with pytest.raises(UserError, match=r"(?s)2 layouts.*data.task=segmentation.*data.labels=labels.csv"):
        load_custom(tmp_path)
    assert set(get_column_by_name(load_custom(tmp_path, task="classification"), "label")) == set(names)


def test_mask_series_is_selected_by_path(tmp_path):
    names = write_files(tmp_path, "Photos/{index}.jpg", IMAGES)
    write_files(tmp_path, "SegmentationClass/{index}.png", COLORS[MASKS])
    write_files(tmp_path, "SegmentationObject/{index}.png", COLORS[2 * MASKS])
    assert load_custom(tmp_path).mask_class_names == ("#000000", "#00c800")
    (tmp_path / "SegmentationObject").rename(tmp_path / "SegmentationParts")
    with pytest.raises(UserError, match=r"several masks: SegmentationClass/0\.png, SegmentationParts/0\.png"):
        load_custom(tmp_path)
    dataset = load_custom(tmp_path, label_column="Parts")
    assert (dataset.mask_class_names, set(get_column_by_name(dataset, "mask"))) == (("#000000", "#c80000"), set(names))
