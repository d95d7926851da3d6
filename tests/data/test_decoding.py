"""Valid files decode to the values that their format defines."""

import gzip
import io

import numpy as np
import pillow_heif
import pytest
import soundfile
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageCms, PngImagePlugin
from scipy.io import wavfile

from cnf_jax.data.custom.header_scan import scan_headers
from cnf_jax.data.custom.manifest import Entry, Manifest
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.errors import UserError
from tests.data.custom.helpers import get_column_by_name, load_custom, save_image
from tests.data.files import create_random_bytes

GRAY, RGB = InputSpec("image", 2, 1, "uint8"), InputSpec("image", 2, 3, "uint8")
AUDIO = InputSpec("audio", 1, 1, "int16", sample_rate=8000)
FOREGROUND = np.tri(20, 24, dtype=bool)
RAMP = np.linspace(0, 1, 480).reshape(20, 24)
TONE = np.rint(16000 * np.sin(np.arange(800) / 5)).astype(np.int16)


def create_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def write_classes(directory, suffix, write_file):
    for index in range(6):
        (directory / "ab"[index % 2]).mkdir(exist_ok=True)
        write_file(directory / "ab"[index % 2] / f"{index}{suffix}", index)
    return directory


@pytest.mark.parametrize("suffix", [".gif", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("second_color", [(0, 0, 0), (200, 0, 0)])
def test_transparent_drawing_is_composited_on_white(tmp_path, suffix, second_color):
    pixels = np.zeros((20, 24, 4), np.uint8)
    pixels[FOREGROUND, 3], pixels[-1, :5, :3] = 255, second_color
    image = Image.fromarray(pixels)
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    stored = image.quantize() if suffix == ".png" else image
    assert_array_equal(RGB.read(save_image(tmp_path / f"a{suffix}", stored, lossless=True)), expected)


def test_color_key_is_transparent_and_light_foreground_is_composited_on_black(tmp_path):
    path = save_image(tmp_path / "a.png", np.where(FOREGROUND, 250, 255).astype(np.uint8), transparency=255)
    assert_array_equal(GRAY.read(path)[..., 0], 250 * FOREGROUND)


def test_photograph_with_alpha_keeps_its_stored_colors(tmp_path):
    pixels = np.dstack([create_random_bytes(20, 24, 3) * FOREGROUND[..., None], np.uint8(255) * FOREGROUND])
    assert_array_equal(RGB.read(save_image(tmp_path / "a.png", pixels)), pixels[..., :3])


@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
@pytest.mark.parametrize("bit_count", [1, 2, 4, 8, 12, 16])
def test_every_tiff_bit_depth_spans_black_to_white(tmp_path, bit_count, photometric):
    levels = np.rint(RAMP * (2**bit_count - 1))
    dtype = bool if bit_count == 1 else np.uint8 if bit_count <= 8 else np.uint16
    tifffile.imwrite(tmp_path / "a.tif", levels.astype(dtype), bitspersample=bit_count, photometric=photometric)
    expected = 255 * levels / levels.max()
    expected = 255 - expected if photometric == "miniswhite" else expected
    assert_allclose(GRAY.read(tmp_path / "a.tif")[..., 0], expected, atol=0.51)


@pytest.mark.parametrize("pixels", [np.float32(FOREGROUND), np.float32(RAMP), np.rint(4095 * RAMP).astype(np.uint16)])
def test_unit_floats_and_undeclared_12_bits_span_black_to_white(tmp_path, pixels):
    tifffile.imwrite(tmp_path / "a.tif", pixels)
    assert_allclose(GRAY.read(tmp_path / "a.tif")[..., 0], pixels / pixels.max() * 255, atol=0.51)


def test_dark_16_bit_file_of_unknown_depth_is_rejected(tmp_path):
    with pytest.raises(UserError, match="reach only 1500"):
        GRAY.read(save_image(tmp_path / "a.png", np.rint(1500 * RAMP).astype(np.uint16)))


def test_declared_12_bit_files_are_scaled_only_when_mixed_with_16_bit(tmp_path):
    def write_file(path, index):
        tifffile.imwrite(path, np.roll(np.uint16(4095 * RAMP), index), bitspersample=12)

    assert load_custom(write_classes(tmp_path, ".tif", write_file)).train["input"].max() == 4095
    save_image(tmp_path / "a/16_bit.png", np.uint16(65535 * RAMP))
    assert {x.max() for x in get_column_by_name(load_custom(tmp_path), "input").values()} == {65535}


def test_lab_tiff_is_converted_to_rgb(tmp_path):
    pixels = create_random_bytes(6, 8, 3) // 2 + 64
    transform = ImageCms.buildTransform(ImageCms.createProfile("sRGB"), ImageCms.createProfile("LAB"), "RGB", "LAB")
    path = save_image(tmp_path / "a.tif", ImageCms.applyTransform(Image.fromarray(pixels), transform))
    assert_allclose(RGB.read(path), pixels, atol=6)


@pytest.mark.parametrize(
    "options",
    [
        {"photometric": "minisblack"},
        {"photometric": "minisblack", "metadata": None},
        {"imagej": True, "metadata": {"axes": "TYX"}},
    ],
    ids=["saved_array", "plain_pages", "imagej_time"],
)
def test_pages_become_channels_only_on_request(tmp_path, options):
    stacks = create_random_bytes(6, 3, 20, 24)
    write_classes(tmp_path, ".tif", lambda path, index: tifffile.imwrite(path, stacks[index], **options))
    assert_array_equal(get_column_by_name(load_custom(tmp_path), "input")["a/0.tif"], stacks[0][..., None], strict=True)
    assert_array_equal(
        get_column_by_name(load_custom(tmp_path, rank=2), "input")["a/0.tif"], stacks[0].transpose(1, 2, 0)
    )
    with pytest.raises(UserError, match="stack of 3 pages"):
        RGB.read(tmp_path / "a/0.tif")


def test_2d_mask_makes_unnamed_pages_channels(tmp_path):
    for index, stack in enumerate(stacks := create_random_bytes(4, 2, 20, 24)):
        tifffile.imwrite(tmp_path / f"{index}.tif", stack)
        save_image(tmp_path / f"{index}_mask.png", np.uint8(255) * FOREGROUND)
    assert_array_equal(get_column_by_name(load_custom(tmp_path), "input")["0.tif"], stacks[0].transpose(1, 2, 0))


@pytest.mark.parametrize(
    ("dtype", "nodata"), [("float32", "-9999"), ("float32", "nan"), ("float32", "-3.4028235e+38"), ("int16", "-32768")]
)
def test_declared_nodata_value_becomes_the_mean_of_the_valid_pixels(tmp_path, dtype, nodata):
    values = (1000 * RAMP).astype(dtype)
    stored = np.where(FOREGROUND, values, float(nodata)).astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", stored, extratags=[(42113, "s", 0, nodata, True)])
    expected = np.where(FOREGROUND, values, values[FOREGROUND].mean())
    assert_allclose(InputSpec("image", 2, 1, dtype).read(tmp_path / "a.tif")[..., 0], expected, atol=0.5)


@pytest.mark.parametrize("key", ["Raw profile type exif", "Raw profile type APP1"])
def test_orientation_is_read_from_a_png_raw_profile(tmp_path, key):
    exif, info, pixels = create_exif(6).tobytes(), PngImagePlugin.PngInfo(), create_random_bytes(6, 8, 3)
    info.add_text(key, f"\nexif\n{len(exif):8}\n{exif.hex()}\n", zip=True)
    path = save_image(tmp_path / "a.png", pixels, pnginfo=info)
    assert_array_equal(RGB.read(path), np.rot90(pixels, -1))
    assert RGB.read_original_size(path) == (8, 6)


@pytest.mark.parametrize("convention", ["stored", "upright"])
@pytest.mark.parametrize(("orientation", "width"), [(3, 32), (6, 32), (6, 40)])
def test_mask_aligns_with_its_rotated_image(tmp_path, convention, orientation, width):
    for index in range(4):
        mask = np.zeros((32, width), np.uint8)
        mask[2:12, 2 + index : 12] = 255
        save_image(
            tmp_path / f"images/{index}.png",
            mask // 2 + create_random_bytes(32, width) // 8,
            exif=create_exif(orientation),
        )
        upright_mask = np.rot90(mask, {3: 2, 6: -1}[orientation])
        save_image(tmp_path / f"masks/{index}.png", mask if convention == "stored" else upright_mask)
    dataset = load_custom(tmp_path, memory_mib=0)
    masks = get_column_by_name(dataset, "mask")
    assert_array_equal([x[..., 0] > 100 for x in get_column_by_name(dataset, "input").values()], list(masks.values()))


def test_mask_that_fits_both_orientations_requires_mask_orientation(tmp_path):
    image = save_image(tmp_path / "a.png", np.full((20, 24), 9, np.uint8), exif=create_exif(3))
    manifest = Manifest([Entry("a.png", image, mask=save_image(tmp_path / "a_mask.png", np.uint8(FOREGROUND)))])
    with pytest.raises(UserError, match=r"data\.mask_orientation=upright"):
        scan_headers(manifest, None)
    for convention, expected in (("upright", FOREGROUND), ("stored", np.rot90(FOREGROUND, 2))):
        (file,) = scan_headers(manifest, None, convention)
        assert_array_equal(GRAY.read_mask(file.entry.mask), expected)


@pytest.mark.parametrize("shape", [(512, 6), (6, 512), (512, 16), (3, 512)])
def test_long_array_with_few_channels_is_a_signal(tmp_path, shape):
    signals = np.random.default_rng(0).normal(size=(6, *shape)).astype(np.float32)
    np.savez(tmp_path / "a.npz", x=signals, y=[0, 1] * 3)
    assert_array_equal(
        get_column_by_name(load_custom(tmp_path), "input")["x[0]"], signals[0] if shape[0] == 512 else signals[0].T
    )


@pytest.mark.parametrize("shape", [(256, 32), (16, 12)])
def test_ambiguous_2d_array_requires_rank(tmp_path, shape):
    np.savez(tmp_path / "a.npz", x=np.random.default_rng(0).normal(size=(6, *shape)), y=[0, 1] * 3)
    with pytest.raises(UserError, match=r"data\.rank=1 for a signal"):
        load_custom(tmp_path)
    assert load_custom(tmp_path, rank=1).train["input"].shape[1:] == shape


@pytest.mark.parametrize(("gain", "expected_gain"), [(-1, 1), (-0.8, 0.9), (0.5, 0.75), (0, 0.5)])
def test_downmix_negates_a_channel_of_inverted_polarity(tmp_path, gain, expected_gain):
    wavfile.write(tmp_path / "a.wav", 8000, np.stack([TONE, np.int16(gain * TONE)], 1))
    assert_allclose(AUDIO.read(tmp_path / "a.wav")[:, 0], expected_gain * TONE, atol=1)


@pytest.mark.parametrize(
    ("name", "subtype", "tolerance"),
    [("a.wav", "ULAW", 300), ("a.wav", "ALAW", 300), ("a.wav", "PCM_U8", 256), ("a.flac", "PCM_24", 0)],
)
def test_every_sample_encoding_has_the_same_scale(tmp_path, name, subtype, tolerance):
    soundfile.write(tmp_path / name, TONE, 8000, subtype)
    assert_allclose(AUDIO.read(tmp_path / name)[:, 0], TONE, atol=tolerance)


@pytest.mark.parametrize(("riff_size", "data_size"), [(0, 1600), (0, 0), (36, 0), (2**32 - 1, 2**32 - 1)])
def test_streamed_wav_without_chunk_sizes_is_read_completely(tmp_path, riff_size, data_size):
    wavfile.write(buffer := io.BytesIO(), 8000, TONE)
    content = bytearray(buffer.getvalue())
    content[4:8], content[40:44] = riff_size.to_bytes(4, "little"), data_size.to_bytes(4, "little")
    (tmp_path / "a.wav").write_bytes(content)
    assert_array_equal(AUDIO.read(tmp_path / "a.wav")[:, 0], TONE)


def test_heic_photographs_are_read(tmp_path):
    def write_file(path, index):
        pillow_heif.from_pillow(Image.new("RGB", (24, 20), (40 * index, 90, 200))).save(path, quality=95)

    pixels = get_column_by_name(load_custom(write_classes(tmp_path, ".HEIC", write_file)), "input")["b/3.HEIC"]
    assert_allclose(pixels, np.broadcast_to([120, 90, 200], (20, 24, 3)), atol=4)


@pytest.mark.parametrize(("name", "message"), [("a.nrrd", "scientific format is not"), ("a.xyz", "its format is not")])
def test_unsupported_format_error_suggests_conversion(tmp_path, name, message):
    (tmp_path / name).write_bytes(gzip.compress(bytes(400)))
    with pytest.raises(UserError, match=f"{message} supported. Convert"):
        GRAY.read(tmp_path / name)
