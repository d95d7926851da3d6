import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cnf_jax.data.registry import load_dataset
from cnf_jax.errors import UserError
from tests.data.files import pack_directory, write_wav


@pytest.fixture
def recordings(tmp_path):
    for name, samples in {"3_ann_4": np.arange(8200), "1_ann_5": [7], "9_bo_b_10": [-5, 5]}.items():
        write_wav(tmp_path / "recordings" / f"{name}.wav", samples)
    return tmp_path / "recordings"


def test_clips_are_centered_and_split_by_index(tmp_path, recordings):
    for directory in (recordings, pack_directory(recordings, tmp_path / "packed" / "recordings.tgz")):
        data = load_dataset("spoken_digits", directory)
        assert [split["label"].tolist() for split in (data.test, data.validation, data.train)] == [[3], [1], [9]]
        assert_array_equal(data.test["input"], np.arange(4, 8196, dtype=np.int16)[None, :, None], strict=True)
        assert_array_equal(data.train["input"].ravel(), np.pad([-5, 5], 4095))


def test_invalid_clip_error_has_its_path(recordings):
    clip = recordings / "3_ann_4.wav"
    clip.write_bytes(clip.read_bytes()[:100])
    with pytest.raises(UserError, match=r"3_ann_4.*truncated"):
        load_dataset("spoken_digits", recordings)
    write_wav(clip, [0], rate=44100)
    with pytest.raises(UserError, match=r"3_ann_4.*44100 Hz.*8000 Hz"):
        load_dataset("spoken_digits", recordings)
    clip.unlink()
    with pytest.raises(UserError, match="no test recordings"):
        load_dataset("spoken_digits", recordings)
