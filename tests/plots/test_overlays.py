import numpy as np
import pytest

from cnf_jax import UserError, overlay


def test_classes_have_distinct_colors_and_ignored_pixels_are_unchanged():
    image, mask = np.full((1, 21, 3), 100, np.uint8), np.arange(-1, 20)[None]
    pixels = np.asarray(overlay(image, mask))[0]
    assert pixels[0].tolist() == [100] * 3 and pixels[1].tolist() == [156, 97, 50]
    assert len(np.unique(pixels, axis=0)) == 21


def test_overlay_accepts_probabilities_and_16_bit_grayscale():
    image, mask = np.array([[[1000], [60_000]]], np.uint16), np.array([[1, 0]])
    assert overlay(image, np.eye(2)[mask]) == overlay(np.array([[0, 255]], np.uint8), mask)


def test_mask_size_mismatch_raises_user_error():
    with pytest.raises(UserError, match="mask of its size"):
        overlay(np.zeros((4, 4, 3)), np.zeros((4, 5)))
