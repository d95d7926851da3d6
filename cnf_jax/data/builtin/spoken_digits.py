"""The Free Spoken Digit Dataset, by Jackson and contributors: 1-D audio."""

from pathlib import Path

import numpy as np

from cnf_jax.data.builtin.directory import DatasetDirectory
from cnf_jax.data.conversion import crop_or_pad_center
from cnf_jax.data.dataset import Dataset, create_labeled_examples, create_numbered_names, select_examples
from cnf_jax.data.file import MIB, File, create_file_error
from cnf_jax.data.formats.audio import read_audio
from cnf_jax.errors import UserError

_SAMPLE_RATE = 8000
_CLIP_LENGTH = 8192
_FIRST_VALIDATION_INDEX, _FIRST_TRAIN_INDEX = 5, 7
_EXPECTED = "the Free Spoken Digit Dataset's recordings, named <digit>_<speaker>_<index>.wav"


def load_spoken_digits(directory: Path | None) -> Dataset:
    """Returns recordings 0 to 4 of each speaker and digit as the official test split, and 5 and 6 for validation."""
    if directory is None:
        raise UserError(f"'spoken_digits' cannot be downloaded. Set data.dir to a directory with {_EXPECTED}.")
    recordings = DatasetDirectory(directory, [r"\d_.+_\d{1,6}\.wav"], max_file_bytes=16 * MIB)
    clips = {file.name: _read_clip(file) for file in recordings.read_unique_files()}
    names = sorted(clips)
    indices = np.array([int(name.removesuffix(".wav").rpartition("_")[2]) for name in names])
    is_test, is_train = indices < _FIRST_VALIDATION_INDEX, indices >= _FIRST_TRAIN_INDEX
    is_validation = ~is_test & ~is_train
    if not is_test.any():
        raise recordings.create_missing_error(f"test recordings (index below {_FIRST_VALIDATION_INDEX})", _EXPECTED)
    if not is_train.any():
        raise recordings.create_missing_error(f"training recordings (index {_FIRST_TRAIN_INDEX} or more)", _EXPECTED)
    digits = np.array([int(name[0]) for name in names])
    examples = create_labeled_examples(np.stack([clips[name] for name in names]), digits)
    return Dataset(
        train=select_examples(examples, is_train),
        validation=select_examples(examples, is_validation) if is_validation.any() else None,
        test=select_examples(examples, is_test),
        class_names=create_numbered_names(10),
    )


def _read_clip(file: File) -> np.ndarray:
    samples, sample_rate = read_audio(file)
    if (samples.shape[1], samples.dtype, sample_rate) != (1, np.int16, _SAMPLE_RATE):
        found = f"{samples.shape[1]} channel(s) of {samples.dtype} at {sample_rate} Hz"
        raise create_file_error(file.path, f"it has {found}", f"Convert it to 16-bit mono at {_SAMPLE_RATE} Hz.")
    return crop_or_pad_center(samples, (_CLIP_LENGTH,))
