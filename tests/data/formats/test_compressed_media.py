import numpy as np
import pillow_heif
import pytest
import soundfile
from numpy.testing import assert_allclose

from cnf_jax.data.input_spec import InputSpec
from tests.data.custom.helpers import create_exif, get_column_by_name, load_custom

SAMPLE_RATES = {".flac": 8000, ".ogg": 22_050, ".MP3": 44_100, ".wav": 8000}


def create_chirp(sample_rate, frequency):
    seconds = np.arange(sample_rate // 2) / sample_rate
    return 0.5 * np.sin(2 * np.pi * frequency * seconds * (1 + seconds))


def test_mixed_audio_formats_and_rates_match_source_signal(tmp_path):
    frequencies = {"low": 200, "high": 500}
    for class_name, frequency in frequencies.items():
        (tmp_path / class_name).mkdir()
        for suffix, rate in SAMPLE_RATES.items():
            soundfile.write(tmp_path / class_name / f"a{suffix}", create_chirp(rate, frequency), rate)
    dataset = load_custom(tmp_path)
    input_spec, examples = dataset.intake, get_column_by_name(dataset, "input")
    assert len(examples) == 8
    full_scale = 1 if input_spec.dtype == "float32" else 2**15
    for name, samples in examples.items():
        expected = create_chirp(input_spec.sample_rate, frequencies[name.split("/")[0]])
        expected = input_spec.resize(expected[:, None])
        assert np.sqrt(np.mean((samples / full_scale - expected) ** 2)) < 0.02, name


@pytest.mark.parametrize("orientation, quarter_turns", [(1, 0), (3, 2), (6, -1), (8, 1)])
@pytest.mark.parametrize("bit_depth", [8, 10])
def test_heic_is_upright_and_matches_source_pixels(tmp_path, orientation, quarter_turns, bit_depth):
    rows, columns = np.mgrid[:64, :96]
    pixels = np.stack([rows * 3, columns * 2, rows + columns], -1).astype(np.uint8)
    mode, stored = ("RGB", pixels) if bit_depth == 8 else ("RGB;16", pixels * np.uint16(257))
    path = tmp_path / "a.heic"
    heif_file = pillow_heif.from_bytes(mode, (96, 64), stored.tobytes())
    heif_file.save(path, quality=95, exif=create_exif(orientation).tobytes())
    assert pillow_heif.open_heif(path, convert_hdr_to_8bit=False).info["bit_depth"] == bit_depth
    input_spec, expected = InputSpec("image", 2, 3, "uint8"), np.rot90(pixels, quarter_turns)
    assert_allclose(input_spec.read(path).astype(int), expected, atol=8)
    assert input_spec.read_original_size(path) == expected.shape[:2]
