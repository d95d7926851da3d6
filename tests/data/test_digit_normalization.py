import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from cnf_jax.data.digit_normalization import normalize_digits
from cnf_jax.data.input_spec import InputSpec

INPUT_SPEC = InputSpec("image", 2, 1, "uint8", (28, 28), normalize_digits=True)


def draw_seven(background=0, foreground=255):
    image = Image.new("L", (120, 160), background)
    ImageDraw.Draw(image).line([(30, 30), (90, 30), (55, 130)], foreground, 3)
    return image


def test_digit_is_white_20_pixels_high_and_centered_by_mass():
    digit = INPUT_SPEC.convert_array(np.asarray(draw_seven()))[..., 0]
    assert digit.shape == (28, 28) and digit.max() == 255 and digit.any(1).sum() == 20
    np.testing.assert_allclose([np.average(range(28), weights=digit.sum(axis)) for axis in (0, 1)], 14, atol=0.5)


@pytest.mark.parametrize(
    "image",
    [draw_seven(255, 0), draw_seven(200, 90), draw_seven(80, 230), ImageOps.expand(draw_seven(), (200, 0, 10, 90))],
)
def test_result_is_invariant_to_foreground_background_and_margin(image, tmp_path):
    image.convert("RGB").save(tmp_path / "digit.png")
    expected = INPUT_SPEC.convert_array(np.asarray(draw_seven()))
    np.testing.assert_allclose(INPUT_SPEC.read(tmp_path / "digit.png"), expected, atol=1)


def test_normalized_image_is_unchanged_and_blank_image_becomes_black():
    images = np.zeros((2, 28, 28, 1), np.uint8)
    images[0, :9, :5], images[1] = 100, 255
    np.testing.assert_array_equal(normalize_digits(images), [images[0], 0 * images[1]])
