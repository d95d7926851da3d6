import io

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps, PngImagePlugin

from cnf_jax.data import strips
from cnf_jax.data.formats import pillow_buffer, pillow_image
from cnf_jax.data.formats.registry import decode_mask, read_header
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.errors import UserError
from tests.data.custom.helpers import create_exif, load_custom, save_image, write_classes
from tests.data.files import create_random_bytes

INPUT_SPECS = [
    InputSpec("image", 2, 3, "uint8"),
    InputSpec("image", 2, 3, "float32", (9, 11), white=1),
    InputSpec("image", 2, 1, "uint8", (28, 28), normalize_digits=True),
]


@pytest.fixture
def enable_large_image_paths(monkeypatch):
    def lower_thresholds():
        monkeypatch.setattr(strips, "MAX_STRIP_VALUES", 500)
        monkeypatch.setattr(pillow_buffer, "_MIN_PIXELS", 0)
        monkeypatch.setattr(pillow_image, "_MIN_STREAMED_BYTES", 0)

    return lower_thresholds


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("name", ["RGB.png", "RGBA.png", "L.png", "LA.png", "P.png", "RGB.jpg", "L.jpg"])
@pytest.mark.parametrize("is_drawing", [False, True])
def test_strips_and_streaming_match_whole_image(tmp_path, enable_large_image_paths, name, orientation, is_drawing):
    mode, pixels = name.split(".")[0], create_random_bytes(41, 53, 4)
    if is_drawing:
        pixels[..., :3] //= 32
    image = Image.fromarray(pixels if is_drawing or mode != "P" else pixels[..., :3]).convert(mode)
    path = save_image(tmp_path / name, image, exif=create_exif(orientation))

    def read_arrays():
        return [decode_mask(path, 2).colors, *(input_spec.read(path) for input_spec in INPUT_SPECS)]

    expected_arrays = read_arrays()
    assert read_header(path, 2).size == expected_arrays[0].shape[:2] == ((41, 53) if orientation == 1 else (53, 41))
    enable_large_image_paths()
    for actual, expected in zip(read_arrays(), expected_arrays, strict=True):
        assert_array_equal(actual, expected, strict=True)


def test_streamed_png_matches_pillow_and_reports_truncation(tmp_path, enable_large_image_paths):
    enable_large_image_paths()
    path = save_image(tmp_path / "a.png", create_random_bytes(41, 53, 3), exif=create_exif(8))
    assert_array_equal(INPUT_SPECS[0].read(path), ImageOps.exif_transpose(Image.open(path)))
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(UserError, match="damaged"):
        INPUT_SPECS[0].read(path)


def test_pillow_pixel_limit_is_not_applied_or_changed(tmp_path, monkeypatch):
    path = save_image(tmp_path / "a.jpg", create_random_bytes(40, 50, 3))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert INPUT_SPECS[0].read(path).shape == (40, 50, 3)
    assert Image.MAX_IMAGE_PIXELS == 100


def test_jpeg_with_trailer_is_accepted_and_truncated_jpeg_is_rejected(tmp_path):
    path = save_image(tmp_path / "a.jpg", create_random_bytes(80, 96, 3), exif=create_exif(6))
    content = path.read_bytes()
    assert read_header(path, 2, content + b"SEFT").size == (96, 80)
    with pytest.raises(UserError, match="truncated"):
        read_header(path, 2, content[: len(content) // 2])


@pytest.mark.slow
@pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("file_format", ["JPEG", "MPO"])
def test_200_megapixel_photograph_is_accepted(tmp_path, file_format):
    write_classes(tmp_path, {"a": 4, "b": 4})
    image = Image.new("RGB", (16_320, 12_240))
    image.paste("white", (0, 0, 8160, 12_240))
    options = {"save_all": True, "append_images": [Image.new("RGB", (64, 48))]} if file_format == "MPO" else {}
    path = save_image(tmp_path / "a/phone.jpg", image, format=file_format, exif=create_exif(6), **options)
    input_spec = InputSpec("image", 2, 3, "uint8", (32, 32))
    assert input_spec.read_original_size(path) == (16_320, 12_240)
    pixels = input_spec.read(path)
    assert pixels[:15].min() > 250 and pixels[17:].max() < 5
    assert "a/phone.jpg" in np.concatenate([split["name"] for split in load_custom(tmp_path).splits.values()])


@pytest.mark.slow
@pytest.mark.parametrize(
    "model, image_name",
    [("cifar10_dense", "rgba_noise"), ("mnist_sparse", "gray_smooth"), ("part_labels_sparse", "rgb_smooth")],
)
def test_predict_on_48_megapixels_stays_under_memory_limit(tmp_path, model, image_name):
    from experiments.predict_memory import measure_peak_gib, write_image

    assert measure_peak_gib(model, write_image(tmp_path, image_name)) < 0.6


@pytest.mark.parametrize(("mode", "color_key"), [("L", 0), ("RGB", (0, 0, 0))])
def test_color_key_is_applied_in_place(tmp_path, enable_large_image_paths, mode, color_key):
    pixels = np.zeros((41, 53, 3), np.uint8)
    pixels[5:30, 10:20] = 40
    path = save_image(tmp_path / "a.png", Image.fromarray(pixels).convert(mode), transparency=color_key)
    enable_large_image_paths()
    assert pillow_buffer.can_decode_in_place(Image.open(path))
    assert_array_equal(INPUT_SPECS[0].read(path), np.where(pixels, 40, 255))
    assert_array_equal(decode_mask(path, 2).pixels[..., 0], pixels[..., 0])


@pytest.mark.parametrize("channel_count", [1, 3])
def test_large_16_bit_png_keeps_its_values_and_orientation(tmp_path, enable_large_image_paths, channel_count):
    pixels = np.random.RandomState(0).randint(2**16, size=(41, 53, channel_count), dtype=np.uint16)
    content, chunk = imagecodecs.png_encode(pixels.squeeze()), io.BytesIO()
    PngImagePlugin.putchunk(chunk, b"eXIf", create_exif(3).tobytes().removeprefix(b"Exif\0\0"))
    (path := tmp_path / "a.png").write_bytes(content[:33] + chunk.getvalue() + content[33:])
    enable_large_image_paths()
    assert_array_equal(decode_mask(path, 2).pixels, pixels[::-1, ::-1], strict=True)
