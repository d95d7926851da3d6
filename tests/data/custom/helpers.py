"""Writes custom data sets for tests, and inspects the loaded result."""

import numpy as np
from numpy.testing import assert_array_equal
from PIL import Image

from cnf_jax.data.registry import load_dataset
from tests.data.files import create_random_bytes


def load_custom(path, **options):
    return load_dataset("custom", path, **options)


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def write_classes(root, counts, shape=(6, 8, 3), seed=0):
    """Writes `counts[directory]` random images to each directory, and returns their pixels by file name."""
    names = [f"{directory}/{index}.png" for directory, count in counts.items() for index in range(count)]
    images = dict(zip(names, create_random_bytes(len(names), *shape, seed=seed), strict=True))
    for name, pixels in images.items():
        save_image(root / name, pixels)
    return images


def create_masks(count, classes=2, size=24):
    """Returns `count` masks with one rectangle per foreground class."""
    masks = np.zeros((count, size, size), np.uint8)
    for index, mask in enumerate(masks):
        for label in range(1, classes):
            mask[5 * label - 4 : 5 * label, 1 + index : 6 + index + label] = label
    return masks


def write_pairs(root, masks, suffix=".png"):
    """Writes `masks`, which are arrays or Pillow images, with one random image each."""
    for index, mask in enumerate(masks):
        save_image(root / f"images/{index}.png", create_random_bytes(*np.shape(mask)[:2], seed=index))
        save_image(root / f"masks/{index}{suffix}", mask)
    return root


def get_column_by_name(dataset, key):
    return {
        name: value for split in dataset.splits.values() for name, value in zip(split["name"], split[key], strict=True)
    }


def get_labels_by_name(dataset):
    return {name: dataset.class_names[label] for name, label in get_column_by_name(dataset, "label").items()}


def assert_datasets_equal(first, second):
    """Asserts that both data sets have the same arrays in the same order and splits, ignoring file names."""
    assert first.splits.keys() == second.splits.keys()
    for split, examples in first.splits.items():
        for key in examples.keys() - {"name"}:
            assert_array_equal(np.stack(list(second.splits[split][key])), examples[key], strict=True)


COLORS = np.array([[0, 0, 0], [0, 200, 0], [200, 0, 0]], np.uint8)


def create_palette_image(mask, colors=COLORS):
    image = Image.fromarray(mask)
    image.putpalette(colors.tobytes())
    return image


def assert_masks_equal(dataset, expected):
    masks = get_column_by_name(dataset, "mask")
    assert_array_equal([masks[f"images/{index}.png"] for index in range(len(expected))], expected)


def create_instance_mask(count):
    """Returns an instance mask with `count` separate objects."""
    mask = np.zeros((24, 24), np.uint8)
    for cell in range(count):
        row, column = divmod(cell, 5)
        mask[4 * row : 4 * row + 3, 4 * column : 4 * column + 3] = cell + 1
    return mask


def create_exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def write_table(directory, labels, header="file,label", encoding="utf-8", image_directories=("images",)):
    """Writes an image per label, and returns the labels by file name."""
    names = write_classes(directory, dict.fromkeys(image_directories, len(labels) // len(image_directories)))
    expected = dict(zip(names, labels, strict=True))
    lines = [header, *(f"{name},{label}" for name, label in expected.items())]
    (directory / "labels.csv").write_text("\r\n".join(lines), encoding)
    return expected


def write_files(directory, pattern, arrays):
    """Writes `arrays` and returns their names. `pattern` may have the fields `index`, `split` and `kind`."""
    names = [
        pattern.format(index=index, split="train" if index < 4 else "val", kind=("cat", "dog")[index % 2])
        for index in range(len(arrays))
    ]
    for name, pixels in zip(names, arrays, strict=True):
        save_image(directory / name, pixels)
    return names
