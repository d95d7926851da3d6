"""Part Labels: faces from Labeled Faces in the Wild, with each pixel labeled as hair, skin or background."""

import re
from pathlib import PurePath

import numpy as np

from cnf_jax.data.builtin.directory import DatasetDirectory
from cnf_jax.data.builtin.download import Download
from cnf_jax.data.builtin.source import DatasetSource
from cnf_jax.data.dataset import Dataset
from cnf_jax.data.file import MIB, File, create_file_error, wrap_decode_errors
from cnf_jax.data.formats.pillow_image import read_rgb_image
from cnf_jax.data.formats.text import read_lines

_IMAGE_SIZE = (250, 250)
_BASE_URL = "http://vis-www.cs.umass.edu/lfw/part_labels/"
_IMAGE_ARCHIVE = "lfw-funneled.tgz"
_MASK_ARCHIVE = "parts_lfw_funneled_gt_images.tgz"
_SPLIT_LISTS = {split: f"parts_{split}.txt" for split in ("train", "validation", "test")}
_EXPECTED = f"{_IMAGE_ARCHIVE}, {_MASK_ARCHIVE} and the lists ({', '.join(_SPLIT_LISTS.values())})"
_EXPECTED_SUPERPIXELS = "the superpixels of all validation and test images or of none"
_CLASS_NAMES = ("hair", "skin", "background")
# Indexed by a bit mask of the bright channels: 1 for red, 2 for green and 4 for blue.
_CLASS_BY_CHANNEL_BITS = np.array([-1, 0, 1, -1, 2, -1, -1, -1], np.int8)


def _read_mask(file: File, size: tuple[int, int]) -> np.ndarray:
    """Returns int8 [height, width]: 0 for red, 1 for green and 2 for blue pixels."""
    bits = read_rgb_image(file, size) >> 7
    mask = _CLASS_BY_CHANNEL_BITS.take(bits[..., 0] + 2 * bits[..., 1] + 4 * bits[..., 2])
    if mask.min() < 0:
        raise create_file_error(file.path, "the mask has colors other than red, green and blue")
    return mask


def _read_superpixels(file: File, size: tuple[int, int]) -> np.ndarray:
    with wrap_decode_errors(file.path, "a matrix of integers"):
        ids = np.loadtxt(read_lines(file).values(), np.int16, ndmin=2)
    if ids.shape != size or ids.min() < 0:
        raise create_file_error(file.path, f"it is not a {size[0]}×{size[1]} matrix of non-negative ids")
    return ids


_READERS = {".jpg": read_rgb_image, ".ppm": _read_mask, ".dat": _read_superpixels}


class PartLabels(DatasetSource):
    """Masks by Kae, Sohn, Lee and Learned-Miller, on photographs gathered by Huang et al. For research only."""

    name = "cnf_jax_part_labels"
    downloads = (  # The unreliable host is first, so that a failure precedes the large download.
        Download(_MASK_ARCHIVE, _BASE_URL + _MASK_ARCHIVE, "md5:3e7e26e801c3081d651c8c2ef3c45cfc"),
        *(Download(name, _BASE_URL + name, None) for name in _SPLIT_LISTS.values()),
        Download(
            _IMAGE_ARCHIVE,
            "https://ndownloader.figshare.com/files/5976015",
            "sha256:b47c8422c8cded889dc5a13418c4bc2abbda121092b3533a83306f90d900100a",
        ),
    )
    patterns = (*map(re.escape, _SPLIT_LISTS.values()), *(rf".+_\d{{4}}\{suffix}" for suffix in _READERS))
    max_file_bytes = 16 * MIB

    def parse_files(self, directory: DatasetDirectory) -> Dataset:
        faces = _read_split_lists(directory)
        evaluation_faces = faces["validation"] + faces["test"]
        all_faces = faces["train"] + evaluation_faces
        image_files = {f"{face}{suffix}".lower() for face in all_faces for suffix in (".jpg", ".ppm")}
        superpixel_files = {f"{face}.dat".lower() for face in evaluation_faces}
        arrays = {
            file.name: _READERS[PurePath(file.name).suffix](file, _IMAGE_SIZE)
            for file in directory.read_unique_files((image_files | superpixel_files).__contains__)
        }

        def stack_arrays(stems: list[str], suffix: str) -> np.ndarray:
            names = [stem + suffix for stem in stems]
            directory.require_files(names, arrays, _EXPECTED_SUPERPIXELS if suffix == ".dat" else _EXPECTED)
            return np.stack([arrays[name.lower()] for name in names])

        splits = {
            split: {"input": stack_arrays(names, ".jpg"), "mask": stack_arrays(names, ".ppm")}
            for split, names in faces.items()
        }
        if not superpixel_files.isdisjoint(arrays):
            for split in ("validation", "test"):
                splits[split]["superpixels"] = stack_arrays(faces[split], ".dat")
        return Dataset(splits["train"], splits["test"], splits["validation"], mask_class_names=_CLASS_NAMES)


def _read_split_lists(directory: DatasetDirectory) -> dict[str, list[str]]:
    lists = {file.name: file for file in directory.read_unique_files(lambda name: name in _SPLIT_LISTS.values())}
    directory.require_files(_SPLIT_LISTS.values(), lists, _EXPECTED)
    return {split: _parse_split_list(lists[name]) for split, name in _SPLIT_LISTS.items()}


def _parse_split_list(file: File) -> list[str]:
    """Returns the file stems in a split list: the line `Ada_Lovelace 2` gives `Ada_Lovelace_0002`."""
    faces = []
    for number, line in read_lines(file).items():
        if not (match := re.fullmatch(r"(\S+)\s+(\d{1,4})", line)):
            advice = "Each line must have the form 'Ada_Lovelace 2'."
            raise create_file_error(file.path, f"line {number} is {line[:60]!r}", advice)
        faces.append(f"{match[1]}_{int(match[2]):04d}")
    return faces
