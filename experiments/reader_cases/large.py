"""Photographs and sound, against Pillow, pillow-heif and soundfile."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pillow_heif
import soundfile
from PIL import Image

from cnf_jax.data.formats.registry import decode_example
from reader_cases import ReaderCase, create_photograph

_FILE_COUNTS = {".png": 7, ".jpg": 32, ".heic": 8, ".flac": 70, ".ogg": 24, ".mp3": 50}  # read in 0.1 s at 1×
_SAMPLE_RATE = 44_100


def write_images(suffix: str, channels: int, directory: Path, size_factor: int) -> None:
    image = create_photograph((1024, 512 * size_factor), 0, channels)
    if suffix == ".heic":
        pillow_heif.from_pillow(image).save(directory / "0.heic", enc_params={"preset": "ultrafast"})
    else:
        image.save(directory / f"0{suffix}")
    link_copies(directory / f"0{suffix}")


def write_sounds(suffix: str, directory: Path, size_factor: int) -> None:
    samples = np.random.default_rng(0).uniform(-0.3, 0.3, (_SAMPLE_RATE * size_factor, 2))
    soundfile.write(directory / f"0{suffix}", samples, _SAMPLE_RATE)
    link_copies(directory / f"0{suffix}")


def link_copies(path: Path) -> None:
    for index in range(1, _FILE_COUNTS[path.suffix]):
        path.with_stem(str(index)).hardlink_to(path)


def read_files(read_file: Callable[[Path], np.ndarray], directory: Path) -> list[np.ndarray]:
    return [read_file(path) for path in sorted(directory.iterdir())]


_read_examples = partial(read_files, lambda path: decode_example(path, None)[0])
_read_with_pillow = partial(read_files, lambda path: np.asarray(Image.open(path))[..., :3])
_read_with_heif = partial(read_files, lambda path: np.asarray(pillow_heif.open_heif(path)))
_read_with_soundfile = partial(read_files, lambda path: soundfile.read(path, dtype="float32")[0])

CASES = [
    ReaderCase("PNG", "Pillow", partial(write_images, ".png", 3), _read_examples, _read_with_pillow),
    ReaderCase("PNG with alpha", "Pillow", partial(write_images, ".png", 4), _read_examples, _read_with_pillow),
    ReaderCase("JPEG", "Pillow", partial(write_images, ".jpg", 3), _read_examples, _read_with_pillow),
    ReaderCase("HEIC", "pillow-heif", partial(write_images, ".heic", 3), _read_examples, _read_with_heif),
    *(
        ReaderCase(name, "soundfile", partial(write_sounds, f".{name.lower()}"), _read_examples, _read_with_soundfile)
        for name in ("FLAC", "OGG", "MP3")
    ),
]
