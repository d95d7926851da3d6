import jax
import numpy as np
import pytest

from cnf_jax.data import augmentation
from cnf_jax.data.box_patches import BoxPatchSampler, resize_examples
from cnf_jax.data.boxes import clip_to_image, is_object, stack_boxes, validate_boxes
from cnf_jax.errors import UserError


def create_batch(count=16):
    images = np.zeros((count, 40, 56, 1), np.float32)
    images[:, 16:24, 14:34] = 1
    return {"input": images, "boxes": stack_boxes([np.float32([[14, 16, 34, 24, 1, 0]])] * count, 2)}


def assert_boxes_enclose_pixels(batch, tolerance):
    compared_count = 0
    for image, boxes in zip(np.asarray(batch["input"]), np.asarray(batch["boxes"]), strict=True):
        rows, columns = np.nonzero(image[..., 0] > 0.4)
        if is_object(boxes).any():
            expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1, 1, 0]
            np.testing.assert_allclose(boxes[is_object(boxes)], [expected], atol=tolerance)
            compared_count += 1
    assert compared_count >= len(batch["input"]) / 3


def test_shift_and_flip_move_boxes_with_pixels():
    batch = jax.jit(lambda batch: augmentation.shift_and_flip(jax.random.key(0), batch, 15, True))(create_batch())
    assert len(np.unique(batch["boxes"][:, 0, 0])) > 5
    assert_boxes_enclose_pixels(batch, 0)


def test_preset_moves_boxes_with_pixels():
    preset = augmentation.AugmentationPreset(max_shift=0.08, max_log_zoom=0.2, max_rotation_degrees=60)
    batch = jax.jit(lambda batch: augmentation.apply_preset(jax.random.key(0), batch, preset))(create_batch())
    assert np.ptp(batch["boxes"][:, 0, 3] - batch["boxes"][:, 0, 1]) > 6
    assert_boxes_enclose_pixels(batch, 1.2)


def test_patches_of_resized_images_keep_boxes_on_their_pixels():
    examples = resize_examples(create_batch(1), lambda size: (20, 28), max_cache_bytes=0)
    sampler = BoxPatchSampler((24, 16), foreground_fraction=1)
    patches = sampler.sample_patches(np.random.RandomState(0), examples["input"][0], examples["boxes"][0], 12)
    assert patches["input"].shape == (12, 24, 16, 1)
    assert_boxes_enclose_pixels(patches, 0)


def test_box_mostly_outside_becomes_a_crowd_region_and_one_outside_is_removed():
    boxes = np.float32([[-2, 0, 8, 4, 0, 0], [-8, 0, 2, 4, 0, 0], [20, 0, 30, 4, 0, 0]])
    assert clip_to_image(boxes, (10, 10))[:, [0, 4, 5]].tolist() == [[0, 0, 0], [0, 0, 1], [10, -1, 1]]


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([[[0, 0, 5, 5]]], "5 columns"),
        ([[[0, 0, 5, 5, 2]]], "class index"),
        ([[[4, 4, 2, 2, 0]]], "maximum below"),
        ([[[0.1, 0.1, 0.5, 0.5, 0]]], "in pixels"),
        ([[[0, 0, 5, 5, 0]], []], "each of 1 images"),
        ([[["a", 0, 5, 5, 0]]], "not arrays of numbers"),
    ],
)
def test_invalid_boxes_are_refused(boxes, message):
    with pytest.raises(UserError, match=message):
        validate_boxes(boxes, np.array([[10, 10]]), 2, "train")
