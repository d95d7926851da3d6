"""Writers of small data sets in the formats of their publishers."""

import gzip
import struct
import tarfile
import wave
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

MNIST_NAMES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")


def create_random_bytes(*shape, below=256, seed=0):
    return np.random.default_rng(seed).integers(below, size=shape, dtype=np.uint8)


def create_idx_header(*shape):
    return bytes([0, 0, 8, len(shape)]) + struct.pack(f">{len(shape)}I", *shape)


def write_mnist(directory, train_images, train_labels, test_images, test_labels, *, names=None):
    """Writes images of shape [N, height, width], with or without a channel axis. A .gz name is gzipped."""
    directory = Path(directory)
    arrays = (train_images, train_labels, test_images, test_labels)
    for name, array in zip(names or [f"{name}.gz" for name in MNIST_NAMES], arrays, strict=True):
        array = np.asarray(array, np.uint8)
        content = create_idx_header(*array.shape[:3]) + array.tobytes()
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(gzip.compress(content, mtime=0) if name.lower().endswith(".gz") else content)
    return directory


def create_mnist_arrays(train=12, test=4, size=(28, 28), classes=10, seed=0):
    """Returns the array arguments of `write_mnist`."""
    images, labels = create_random_bytes(train + test, *size, seed=seed), np.arange(train + test) % classes
    return images[:train], labels[:train], images[train:], labels[train:]


def write_cifar10(directory, train_images, train_labels, test_images, test_labels):
    """Writes images of shape [N, 32, 32, 3]. The classes are named a to j."""
    batches = Path(directory) / "cifar-10-batches-bin"
    batches.mkdir(parents=True)

    def encode_records(images, labels):
        return np.column_stack([labels, images.transpose(0, 3, 1, 2).reshape(len(images), -1)]).astype(np.uint8)

    for number, batch in enumerate(np.array_split(encode_records(train_images, train_labels), 5), start=1):
        batch.tofile(batches / f"data_batch_{number}.bin")
    encode_records(test_images, test_labels).tofile(batches / "test_batch.bin")
    (batches / "batches.meta.txt").write_text("\n".join("abcdefghij") + "\n\n")
    return Path(directory)


def write_part_labels(directory, train_masks, validation_masks, test_masks, *, superpixels=None):
    """Writes [N, 250, 250] masks of 0, 1 and 2, and images equal to them. Stems start at `<Split>_Face_0001`."""
    directory = Path(directory)
    for split, masks in {"train": train_masks, "validation": validation_masks, "test": test_masks}.items():
        person = f"{split.title()}_Face"
        image_directory = directory / "lfw_funneled" / person
        mask_directory = directory / "parts_lfw_funneled_gt_images"
        superpixel_directory = directory / "parts_lfw_funneled_superpixels_mat" / person
        for subdirectory in (image_directory, mask_directory):
            subdirectory.mkdir(parents=True, exist_ok=True)
        for number, mask in enumerate(masks, start=1):
            stem, image = f"{person}_{number:04d}", Image.fromarray(255 * np.eye(3, dtype=np.uint8)[mask])
            image.save(image_directory / f"{stem}.jpg")
            image.save(mask_directory / f"{stem}.ppm")
            (mask_directory / f"._{stem}.ppm").write_bytes(b"no image")
            if superpixels is not None:
                superpixel_directory.mkdir(parents=True, exist_ok=True)
                np.savetxt(superpixel_directory / f"{stem}.dat", superpixels, fmt="%d")
        (directory / f"parts_{split}.txt").write_text("".join(f"{person} {n + 1}\n" for n in range(len(masks))))
    return directory


def write_wav(path, samples, rate=8000):
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as clip:
        clip.setparams((1, 2, rate, 0, "NONE", ""))
        clip.writeframes(np.asarray(samples, np.int16).tobytes())


def write_medmnist(path, volumes, labels, **overrides):
    """Writes the same `volumes` to each split. `overrides` overrides arrays by name."""
    parts = {"images": volumes, "labels": np.reshape(labels, (-1, 1))}
    arrays = {f"{split}_{part}": array for split in ("train", "val", "test") for part, array in parts.items()}
    np.savez_compressed(path, **(arrays | overrides))
    return path


def pack_directory(directory, archive):
    """Packs `directory` into a .zip or a gzipped tar, and returns the parent directory of `archive`."""
    archive.parent.mkdir(parents=True, exist_ok=True)
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as packed:
            for path in directory.rglob("*"):
                packed.write(path, path.relative_to(directory.parent))
    else:
        with tarfile.open(archive, "w:gz", compresslevel=1) as packed:
            packed.add(directory, directory.name)
    return archive.parent
