import numpy as np
import pytest
from PIL import Image

from cnf_jax.errors import UserError
from tests.data.custom.helpers import (
    assert_masks_equal,
    create_instance_mask,
    create_masks,
    load_custom,
    save_image,
    write_pairs,
)
from tests.data.files import create_random_bytes

MASKS = np.array([np.roll(mask, 3 * index, 0) for index, mask in enumerate(create_masks(6))])


IMAGES = create_random_bytes(6, 24, 24) // 4 + 150 * MASKS


def test_all_mask_errors_are_reported_together(tmp_path):
    masks = list(255 * create_masks(12))
    masks[0] = np.asarray(Image.fromarray(masks[0][:10, :10]).resize((24, 24), Image.Resampling.BILINEAR))
    masks[1] = create_instance_mask(4)
    write_pairs(tmp_path, masks)
    save_image((tmp_path / "masks/2.png").rename(tmp_path / "masks/2.jpg"), masks[2])
    save_image(tmp_path / "masks/3.png", masks[3][:20])
    (tmp_path / "masks/4.png").rename(tmp_path / "masks/four.png")
    with pytest.raises(UserError, match="6 problems") as exception_info:
        load_custom(tmp_path)
    for phrase in (
        "0.png is blurred",
        "1.png contains instance ids",
        "2.jpg is blurred",
        "3.png is 20×24",
        "4.png has no mask",
        "four.png has no image",
    ):
        assert phrase in str(exception_info.value)


def test_instance_ids_are_accepted_with_threshold_or_trust(tmp_path):
    masks = np.array([create_instance_mask(count) for count in (9, 12, 20)])
    with pytest.raises(UserError, match="3 problems"):
        load_custom(write_pairs(tmp_path, masks))
    assert_masks_equal(load_custom(tmp_path, mask_threshold=1), masks > 0)
    assert_masks_equal(load_custom(tmp_path, trust_masks=True), masks)


def test_single_object_classes_are_not_instance_ids(tmp_path):
    assert_masks_equal(load_custom(write_pairs(tmp_path, create_masks(4, classes=5))), create_masks(4, classes=5))


def test_mask_with_one_intermediate_level_is_blurred(tmp_path):
    masks = list(255 * create_masks(4))
    masks[0] = Image.fromarray(np.roll(masks[0].repeat(2, 0), 1, 0)).resize((24, 24), Image.Resampling.BOX)
    with pytest.raises(UserError, match=r"0\.png is blurred"):
        load_custom(write_pairs(tmp_path, masks))


@pytest.mark.parametrize(
    "masks",
    [
        [create_instance_mask(count) for count in (1, 2, 3, 2)],
        [create_instance_mask(3) + np.uint8(3 * n) * (create_instance_mask(3) > 0) for n in range(4)],
    ],
)
def test_few_instance_ids_are_detected(tmp_path, masks):
    with pytest.raises(UserError, match=r"1\.png contains instance ids"):
        load_custom(write_pairs(tmp_path, masks))


def test_nested_rare_classes_are_not_instance_ids(tmp_path):
    masks = np.zeros((9, 24, 24), np.uint8)
    masks[:, 2:20, 2:20], masks[:2, 4:9, 4:9], masks[0, 12:16, 12:16] = 1, 2, 3
    assert_masks_equal(load_custom(write_pairs(tmp_path, masks)), masks)


def test_single_instance_mask_is_detected_among_class_masks(tmp_path):
    with pytest.raises(UserError, match=r"(?s)1 problem.*4\.png contains instance ids"):
        load_custom(write_pairs(tmp_path, [*create_masks(4, classes=3), create_instance_mask(6)]))


def test_faint_blur_is_detected_in_every_mask(tmp_path):
    dark = [Image.fromarray(38 * mask).resize((55, 55), Image.Resampling.BILINEAR) for mask in create_masks(3)]
    speckled = 255 * create_masks(3)
    speckled[:, 2, 4], speckled[:, 9, 9] = 254, 1
    for name, masks in {"dark": dark, "speckled": speckled}.items():
        with pytest.raises(UserError, match=r"(?s)3 problems.*is blurred"):
            load_custom(write_pairs(tmp_path / name, masks))


@pytest.mark.parametrize(
    ("name", "template"),
    [("labelmap.txt", "# label:color_rgb\nbackground:0,0,0::\n{}:0,200,0::"), ("_classes.csv", "Value, Class\n1, {}")],
)
def test_conflicting_legends_are_rejected(tmp_path, name, template):
    for directory, class_name in (("first", "cat"), ("second", "dog")):
        (write_pairs(tmp_path / directory, MASKS) / name).write_text(template.format(class_name))
    with pytest.raises(UserError, match="number their classes differently"):
        load_custom(tmp_path)
