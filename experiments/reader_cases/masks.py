"""Layouts of images with mask files, against decoding each file once with Pillow."""

from pathlib import Path

import numpy as np
from PIL import Image

from reader_cases import ReaderCase, create_photograph, load_data_set

_IMAGE_COUNT, _SIZE, _CLASS_COUNT = 25, (500, 375), 5


def create_mask(seed: int) -> Image.Image:
    classes = np.random.default_rng(seed).integers(_CLASS_COUNT, size=(9, 12), dtype=np.uint8)
    return Image.fromarray(classes).resize(_SIZE, Image.Resampling.NEAREST)


def write_voc(directory: Path, size_factor: int) -> None:
    for name in ("JPEGImages", "SegmentationClass", "ImageSets/Segmentation"):
        (directory / name).mkdir(parents=True)
    generator, stems = np.random.default_rng(0), [f"{index:06}" for index in range(_IMAGE_COUNT * size_factor)]
    palette = generator.integers(256, size=(_CLASS_COUNT, 3), dtype=np.uint8)
    for index, stem in enumerate(stems):
        create_photograph(_SIZE, index).save(directory / f"JPEGImages/{stem}.jpg", quality=90)
        (mask := create_mask(index)).putpalette(palette.tobytes())
        mask.save(directory / f"SegmentationClass/{stem}.png")
    for split, members in (("train", stems[::2]), ("val", stems[1::2])):
        (directory / f"ImageSets/Segmentation/{split}.txt").write_text("\n".join(members))
    (directory / "class_names.txt").write_text("\n".join(["_background_", *"abcd"]))


def write_camvid(directory: Path, size_factor: int) -> None:
    """Writes no class names, so that every mask is checked for blur and instance ids."""
    for index in range(_IMAGE_COUNT * size_factor):
        split = ("train", "val", "test")[index % 3]
        for name, image in (
            (f"{split}/{index}.jpg", create_photograph(_SIZE, index)),
            (f"{split}annot/{index}.png", create_mask(index)),
        ):
            (directory / name).parent.mkdir(exist_ok=True)
            image.save(directory / name, quality=90)


def read_with_pillow(directory: Path) -> list[np.ndarray]:
    return [np.stack([Image.open(path) for path in directory.glob(pattern)]) for pattern in ("*/*.jpg", "*/*.png")]


CASES = [
    ReaderCase("Pascal VOC masks, as a data set", "Pillow", write_voc, load_data_set, read_with_pillow),
    ReaderCase("CamVid masks, as a data set", "Pillow", write_camvid, load_data_set, read_with_pillow),
]
