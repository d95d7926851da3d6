"""The cases of `benchmark_readers.py`. Each module of this package has a list `CASES`."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

import cnf_jax

Reader = Callable[[Path], list[np.ndarray]]


class ReaderCase(NamedTuple):
    """Generated files of one format, and two ways to read all of them into arrays that have the same values."""

    name: str
    library_name: str
    write_files: Callable[[Path, int], None]  # takes an empty directory and a size factor, which is 1 or 10
    read_with_cnf_jax: Reader
    read_with_library: Reader

    def create_data_set_case(self, read_with_library: Reader | None = None) -> "ReaderCase":
        """Returns the case in which cnf_jax also detects the layout, and checks, hashes and splits the examples."""
        readers = (load_data_set, read_with_library or self.read_with_library)
        return ReaderCase(f"{self.name}, as a data set", self.library_name, self.write_files, *readers)


def load_data_set(directory: Path) -> list[np.ndarray]:
    """Returns the input and any mask of each example. Iterating over a lazy column decodes it."""
    dataset = cnf_jax.load_dataset("custom", directory)
    splits = filter(None, (dataset.train, dataset.validation, dataset.test))
    return [array for split in splits for key in ("input", "mask") for array in split.get(key, ())]


def create_photograph(size: tuple[int, int], seed: int, channels: int = 3) -> Image.Image:
    """Returns a smooth random image of `size`, (width, height), which compresses about as well as a photograph."""
    coarse = np.random.default_rng(seed).integers(256, size=(size[1] // 16, size[0] // 16, channels), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR)
