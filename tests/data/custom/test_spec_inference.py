import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from scipy.io import wavfile

from cnf_jax.data.input_spec import InputSpec
from cnf_jax.errors import UserError
from tests.data.custom.helpers import get_column_by_name, load_custom, save_image, write_classes
from tests.data.files import write_wav


def test_uint8_is_scaled_to_uint16(tmp_path):
    uint8_images = write_classes(tmp_path, {"a": 3, "b": 3}, shape=(6, 8))
    wide_pixels = np.arange(48, dtype=np.uint16).reshape(6, 8) * 1001
    tifffile.imwrite(tmp_path / "a/deep.tif", wide_pixels, byteorder=">")
    inputs = get_column_by_name(load_custom(tmp_path), "input")
    assert_array_equal(inputs["a/deep.tif"][..., 0], wide_pixels, strict=True)
    assert_array_equal(inputs["b/0.png"][..., 0], uint8_images["b/0.png"].astype(int) * 257)


@pytest.mark.parametrize(
    ("shape", "options", "axes"),
    [
        ((2, 20, 24), {"imagej": True, "metadata": {"axes": "CYX"}}, (1, 2, 0)),
        ((20, 24, 5), {}, (0, 1, 2)),
        ((20, 24, 4), {"photometric": "rgb"}, (0, 1, 2)),
        ((6, 2, 20, 24), {"imagej": True, "metadata": {"axes": "ZCYX"}}, (0, 2, 3, 1)),
        ((6, 20, 24), {}, (0, 1, 2)),
    ],
)
def test_tiff_channels_are_moved_last(tmp_path, shape, options, axes):
    stacks = np.random.default_rng(0).integers(4096, size=(4, *shape), dtype=np.uint16)
    for index, stack in enumerate(stacks):
        (tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        tifffile.imwrite(tmp_path / "ab"[index % 2] / f"{index}.tif", stack, **options)
    expected = stacks[0][..., None] if shape == (6, 20, 24) else stacks[0].transpose(axes)
    assert_array_equal(get_column_by_name(load_custom(tmp_path), "input")["a/0.tif"], expected, strict=True)


def test_resizing_preserves_aspect_ratio(tmp_path):
    write_classes(tmp_path, {"a": 2, "b": 2}, shape=(96, 128, 3))
    save_image(tmp_path / "a/banner.png", np.full((16, 128, 3), 200, np.uint8))
    banner = get_column_by_name(load_custom(tmp_path), "input")["a/banner.png"]
    assert banner.shape == (48, 64, 3)
    assert banner[:, 0, 0].tolist() == [0] * 16 + [200] * 16 + [0] * 16
    assert [load_custom(tmp_path, size=size).intake.size for size in (128, (5, 7))] == [(96, 128), (5, 7)]


def test_audio_is_converted_to_one_rate_and_length(tmp_path):
    def create_tone(rate, hertz):
        return 0.5 * np.sin(2 * np.pi * hertz * np.arange(rate // 4) / rate)

    for index in range(6):
        write_wav(tmp_path / f"{'ab'[index % 2]}/{index}.wav", np.rint(32768 * create_tone(8000, 200 + index)))
    wavfile.write(tmp_path / "a/studio.WAV", 44100, np.float32(create_tone(44100, 200))[:, None].repeat(2, 1))
    dataset = load_custom(tmp_path)
    assert dataset.intake == InputSpec("audio", 1, 1, "int16", (2048,), 8000)
    clips = get_column_by_name(dataset, "input")
    assert np.abs(clips["a/studio.WAV"].astype(int) - clips["a/0.wav"])[64:-64].max() < 100
    (tmp_path / "a/0.wav").write_bytes((tmp_path / "a/0.wav").read_bytes()[:1000])
    with pytest.raises(UserError, match=r"0\.wav: it is empty or truncated"):
        load_custom(tmp_path)


@pytest.mark.parametrize(("white", "dtype"), [(4095, np.uint16), (1, np.float32)])
def test_uint8_is_scaled_to_the_inferred_white_level(tmp_path, white, dtype):
    write_classes(tmp_path, {"a": 2, "b": 2}, shape=(6, 8))
    wide_pixels = np.linspace(0, white, 48).reshape(6, 8).astype(dtype)
    tifffile.imwrite(tmp_path / "a/deep.tif", wide_pixels)
    save_image(tmp_path / "a/export.png", np.rint(wide_pixels / white * 255).astype(np.uint8))
    inputs = get_column_by_name(load_custom(tmp_path), "input")
    assert_array_equal(inputs["a/deep.tif"][..., 0], wide_pixels, strict=True)
    np.testing.assert_allclose(inputs["a/export.png"][..., 0], wide_pixels, atol=white / 255)
