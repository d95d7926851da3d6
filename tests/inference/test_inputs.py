"""The conversion of arrays, Pillow images and lists that are passed to `predict`."""

import io

import flax.linen as nn
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

import cnf_jax
from cnf_jax.data.preprocessing import Preprocessing
from cnf_jax.data.registry import ARRAYS, create_default_input_spec
from cnf_jax.inference.inputs import convert_inputs
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.reports.model_comparison import measure_latencies
from tests.helpers import create_test_spec

PHOTO = np.random.RandomState(0).randint(256, size=(6, 6, 3)).astype(np.uint8)
GRAYSCALE_SPEC = create_test_spec("fabric", {}, Preprocessing((6, 8, 1), "uint8"), {"label": "ab"})


class FirstPixels(nn.Module):
    """Returns the first four pixels as logits, so that its output depends on the size of its input."""

    def __call__(self, x, train):
        return x[:, 0, :4, 0]


def create_model(channels, data_name="cifar10", target="label"):
    cnf_jax.register_model("first_pixels", FirstPixels)
    preprocessing = Preprocessing((6, 6, channels), "uint8", mean=(0.0,) * channels, deviation=(100.0,) * channels)
    input_spec = create_default_input_spec(preprocessing.raw_shape, "uint8", data_name=data_name)
    model_spec = create_test_spec("first_pixels", {}, preprocessing, {target: "abcd"}, file_intake=input_spec)
    return TrainedModel.from_variables(model_spec, {})


@pytest.mark.parametrize("data_name", ["cifar10", ARRAYS])
def test_classifier_inputs_are_resized_to_the_training_size(data_name):
    trained, upscaled = create_model(3, data_name), PHOTO.repeat(3, 0).repeat(3, 1)
    expected = trained.predict(PHOTO)
    np.testing.assert_allclose(trained.predict(upscaled), expected, 1e-5)
    np.testing.assert_allclose(trained.predict([PHOTO, Image.fromarray(upscaled)]), [expected] * 2, 1e-5)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L", "LA", "1", "CMYK", "HSV"])
def test_pillow_image_of_any_mode_is_converted_by_color(mode, channels):
    image = Image.fromarray(PHOTO).convert(mode)
    batch, is_single = convert_inputs(image, create_model(channels))
    assert is_single
    np.testing.assert_allclose(batch[0], np.atleast_3d(image.convert("RGB" if channels == 3 else "L")), atol=1)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF"])
def test_exif_orientation_is_applied(file_format):
    file, exif = io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(PHOTO[:4]).save(file, file_format, exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(file)))
    assert expected.shape == (6, 4, 3)
    np.testing.assert_array_equal(convert_inputs(Image.open(file), create_model(3))[0], [expected])
    np.testing.assert_array_equal(cnf_jax.overlay(Image.open(file), np.full((6, 4), -1)), expected)


def test_pillow_image_is_scaled_to_the_white_level_of_the_data():
    assert (convert_inputs(Image.new("L", (6, 6), 255), create_model(1, "digits"))[0] == 16).all()


def test_latency_is_measured_on_values_that_the_model_accepts():
    models = {name: create_model(1, name) for name in ("digits", "mnist", ARRAYS)}
    assert measure_latencies(models, 2).keys() == models.keys()


@pytest.mark.parametrize(
    ("shape", "batch_size", "expected_single"),
    [((5, 6, 8, 1), 5, False), ((5, 6, 8), 5, False), ((6, 8, 1), 1, True), ((6, 8), 1, True)],
)
def test_batch_axis_and_single_channel_axis_are_optional(shape, batch_size, expected_single):
    x, is_single = convert_inputs(np.full(shape, 7.0), GRAYSCALE_SPEC)
    assert (x.shape, x.dtype, is_single) == ((batch_size, 6, 8, 1), np.uint8, expected_single)


@pytest.mark.parametrize("raw", [PHOTO[..., :1] / 255, np.eye(6, 8), np.full((6, 8), 256), np.full((6, 8), np.nan)])
def test_non_raw_values_are_rejected(raw):
    with pytest.raises(cnf_jax.UserError, match="raw uint8"):
        convert_inputs(raw, GRAYSCALE_SPEC)


@pytest.mark.parametrize("raw", [np.ones((2, 6, 8, 5)), np.ones((0, 6, 8, 3)), np.ones(5), np.full((6, 8), "a")])
def test_incompatible_arrays_are_rejected(raw):
    with pytest.raises(cnf_jax.UserError, match=r"\[batch, 6, 8, 1\]"):
        convert_inputs(raw, GRAYSCALE_SPEC)


@pytest.mark.parametrize(
    ("model_arguments", "raw", "message"),
    [
        ((3, ARRAYS), PHOTO.transpose(2, 0, 1), "channels last"),
        ((1,), np.zeros((5, 36), np.uint8), "flattened"),
        ((1, "digits"), PHOTO[..., 0], "up to 16"),
        ((3,), PHOTO[:0], "is empty"),
        ((3, ARRAYS), ["cat.jpg"], "file_intake"),
        ((3, ARRAYS, "mask"), [PHOTO, PHOTO[:5]], "differ in size"),
        ((3, ARRAYS), [[[1, 2, 3], [4]]], "differ in length"),
    ],
)
def test_predict_reports_invalid_inputs(model_arguments, raw, message):
    with pytest.raises(cnf_jax.UserError, match=message):
        create_model(*model_arguments).predict(raw)


@pytest.mark.parametrize(("example", "message"), [(PHOTO / 255, "run from"), (PHOTO[None], "one example")])
def test_predict_each_reports_invalid_examples(example, message):
    with pytest.raises(cnf_jax.UserError, match=message):
        next(create_model(3, ARRAYS).predict_each([example]))
