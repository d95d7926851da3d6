"""The audio formats that libsndfile decodes."""

import io
from pathlib import Path, PurePath

import numpy as np

from cnf_jax.data.file import GIB, File, create_file_error, require_size, wrap_decode_errors
from cnf_jax.data.formats.base import DecodedFile, DecodedImage, DecodeOptions, FileFormat
from cnf_jax.data.formats.unsupported import reject_unsupported_content

_DTYPES = {"PCM_24": "int32", "PCM_32": "int32", "FLOAT": "float32", "DOUBLE": "float64"}
_DTYPES |= dict.fromkeys(("VORBIS", "OPUS", "MPEG_LAYER_III"), "float32")  # lossy samples may exceed full scale
_MAX_SAMPLE_BYTES = 4 * GIB
_EMPTY_RIFF_SIZE = 36
_UNCLOSED_RIFF_SIZE = (8).to_bytes(4, "little")  # makes libsndfile read the samples up to the end of the file


class AudioFormat(FileFormat):
    suffixes = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff")

    def decode_file(self, path: str | Path, content: bytes, options: DecodeOptions) -> DecodedFile:
        samples, sample_rate = read_audio(File(PurePath(path), content))
        return DecodedFile(DecodedImage(samples, None), sample_rate)


def read_audio(file: File) -> tuple[np.ndarray, int]:
    """Returns [samples, channels], at full scale in the smallest sufficient dtype, and the sample rate."""
    import soundfile

    content, is_truncated = file.content, False
    if content.startswith(b"RIFF"):  # a streaming writer leaves the RIFF size of an empty file, or a very large one
        riff_size = int.from_bytes(content[4:8], "little")
        is_truncated = len(content) < riff_size < 2**31 - 2**16
        if riff_size <= _EMPTY_RIFF_SIZE:
            content = content[:4] + _UNCLOSED_RIFF_SIZE + content[8:]
    with wrap_decode_errors(file.path, "an audio file"):
        try:
            sound_file = soundfile.SoundFile(io.BytesIO(content))
        except soundfile.LibsndfileError as error:  # `str(error)` identifies the file by a memory address
            reject_unsupported_content(file.path, content)
            raise ValueError(error.error_string) from error
        with sound_file:
            dtype, sample_rate = _DTYPES.get(sound_file.subtype, "int16"), sound_file.samplerate
            byte_count = sound_file.frames * sound_file.channels * np.dtype(dtype).itemsize
            require_size(file.path, byte_count, _MAX_SAMPLE_BYTES)
            samples = sound_file.read(sound_file.frames, dtype, always_2d=True)
    if not len(samples) or is_truncated:
        raise create_file_error(file.path, "it is empty or truncated")
    if not 1 <= sample_rate <= 10**6:
        raise create_file_error(file.path, f"its sample rate is {sample_rate} Hz; expected 1 to 1,000,000 Hz")
    return samples, sample_rate
