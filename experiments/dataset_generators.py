"""Writes data set directories for the experiments: photographs, noise images, micrographs and scenes with boxes."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageDraw, ImageFilter

from cnf_jax.data.dataset import Examples

_GRAYSCALE_INTERVAL = 25  # one photograph in this many is gray, so that it can be saved losslessly with one channel
_FOREGROUND_FRACTION = 0.01
_NOISE_STD, _CELL_INTENSITY = 400, 700
_INTENSITY_COUNT = 2**16


def select_balanced_examples(examples: Examples, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the images and labels of the first examples of each class, `count` in total, with some made gray."""
    labels, classes = examples["label"], np.unique(examples["label"])
    indices = np.concatenate([np.flatnonzero(labels == label)[: count // len(classes)] for label in classes])
    images = examples["input"][indices]
    images[::_GRAYSCALE_INTERVAL] = images[::_GRAYSCALE_INTERVAL].mean(-1, keepdims=True).round()
    return images, labels[indices]


def write_png_images(directory: Path, images: np.ndarray, labels: np.ndarray, class_names: Sequence[str]) -> None:
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (directory / class_names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / class_names[label] / f"{index:05}.png")


def write_mixed_images(directory: Path, images: np.ndarray, labels: np.ndarray, class_names: Sequence[str]) -> None:
    """Writes `images` in a mix of lossless formats and sizes, with non-ASCII names, hidden files and system files."""
    for index, (pixels, label) in enumerate(zip(images, labels, strict=True)):
        stem = directory / class_names[label] / f"été {len(images) - index} (copy)"
        stem.parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(pixels)
        if index % _GRAYSCALE_INTERVAL == 0:
            image.convert("L").save(f"{stem}.png")
        elif index % 6 == 0:
            image.convert("RGBA").save(f"{stem}.PNG")
        elif index % 6 == 1:
            image.resize((3 * image.width, 3 * image.height), Image.Resampling.NEAREST).save(f"{stem}.png")
        elif index % 6 == 2:
            tifffile.imwrite(f"{stem}.TIF", pixels.astype(np.uint16) * 257, photometric="rgb")
        elif index % 6 == 3:
            exif = Image.Exif()
            exif[ExifTags.Base.Orientation] = 6
            image.transpose(Image.Transpose.ROTATE_90).save(f"{stem}.png", exif=exif)
        else:
            image.save(f"{stem}.bmp")
    for class_name in class_names:
        for file_name in ("Thumbs.db", ".DS_Store", "._été 1 (copy).png", ".ipynb_checkpoints/old.png"):
            (directory / class_name / file_name).parent.mkdir(exist_ok=True)
            (directory / class_name / file_name).write_bytes(b"\0\5\26\7")


def write_noise_images(directory: Path, count: int, size: int = 64) -> None:
    """Writes `count` uncompressed noise images in 10 classes, which differ in brightness."""
    rng = np.random.default_rng(0)
    for index in range(count):
        path = directory / str(index % 10) / f"{index:06}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(160 + 10 * (index % 10), size=(size, size, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(path, compress_level=0)


def create_micrograph(size: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns a uint16 image of faint cells among equally bright fibers and specks, and the cells' boolean mask."""
    rng = np.random.default_rng(seed)
    objects, mask = Image.new("L", (size, size)), Image.new("1", (size, size))
    draw, cell_area = ImageDraw.Draw(objects), 0.0
    for start in rng.uniform(0, size, (size**2 // 40_000, 2)):
        end = start + rng.normal(0, 60, 2)
        draw.line([*start, *end], int(rng.integers(80, 200)), int(rng.integers(2, 6)))
    for center in rng.uniform(0, size, (size**2 // 6000, 2)):
        draw.circle(tuple(center), rng.uniform(1, 3), int(rng.integers(80, 250)))
    while cell_area < _FOREGROUND_FRACTION * size**2:
        center, radii = rng.uniform(0, size, 2), rng.uniform(7, 15, 2)
        bounding_box = np.round([*center - radii, *center + radii]).tolist()
        draw.ellipse(bounding_box, int(rng.integers(70, 130)))
        ImageDraw.Draw(mask).ellipse(bounding_box, 1)
        cell_area += np.pi * np.prod(radii + 0.5)

    background = Image.fromarray(rng.normal(6000, 900, (size // 256 + 2,) * 2).astype(np.float32))
    image = np.asarray(background.resize((size, size), Image.Resampling.BICUBIC))
    image = image + np.asarray(objects.filter(ImageFilter.GaussianBlur(1))) * np.float32(_CELL_INTENSITY / 100)
    image = (image + _NOISE_STD * rng.standard_normal(image.shape, np.float32)) * rng.uniform(0.8, 1.25)
    return image.clip(0, _INTENSITY_COUNT - 1).astype(np.uint16), np.asarray(mask)


def write_micrographs(directory: Path, count: int, size: int) -> dict[str, float]:
    """Writes `count` images and masks. Returns the foreground fraction, and the Dice scores of plain thresholding."""
    for name in ("images", "masks"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    histograms = np.zeros((count, 2, _INTENSITY_COUNT), np.int32)  # of the foreground pixels, and of all pixels
    for index in range(count):
        image, mask = create_micrograph(size, index)
        tifffile.imwrite(directory / "images" / f"{index:03}.tif", image)
        Image.fromarray(mask).convert("L").save(directory / "masks" / f"{index:03}_mask.png")
        histograms[index] = [np.bincount(pixels, minlength=_INTENSITY_COUNT) for pixels in (image[mask], image.ravel())]
    total_histograms = histograms.sum(0)
    return {
        "foreground": float(total_histograms[0].sum() / total_histograms[1].sum()),
        "best_threshold_dice": _compute_best_threshold_dice(total_histograms),
        "best_threshold_dice_of_any_image": max(map(_compute_best_threshold_dice, histograms)),
    }


def _compute_best_threshold_dice(histograms: np.ndarray) -> float:
    true_positives, predicted_positives = histograms[:, ::-1].cumsum(1)
    return float((2 * true_positives / (predicted_positives + true_positives[-1])).max())


def write_scenes(directory: Path, count: int, side: int = 384, seed: int = 0) -> None:
    """Writes cluttered images of discs, squares and triangles from 8 to 200 pixels wide, with a COCO file."""
    rng, images, annotations = np.random.default_rng(seed), [], []
    directory.mkdir(parents=True, exist_ok=True)
    for image_id in range(count):
        image = Image.fromarray(rng.integers(20, 110, (6, 6, 3), np.uint8)).resize((side, side))
        draw, is_occupied = ImageDraw.Draw(image), np.zeros((side, side), bool)
        for line in rng.uniform(0, side, (6, 4)).tolist():
            draw.line(line, tuple(rng.integers(0, 200, 3).tolist()))
        for width in sorted(np.geomspace(8, 200, 100)[rng.integers(100, size=8)].round().astype(int).tolist())[::-1]:
            x, y = rng.integers(side - width, size=2).tolist()
            if is_occupied[y : y + width, x : x + width].any():
                continue
            is_occupied[y : y + width, x : x + width] = True
            category_id, color = int(rng.integers(3)), tuple(rng.integers(130, 256, 3).tolist())
            right, bottom = x + width - 1, y + width - 1
            if category_id == 2:
                draw.polygon([(x, bottom), (right, bottom), ((x + right) / 2, y)], color)
            else:
                (draw.ellipse, draw.rectangle)[category_id]((x, y, right, bottom), color)
            box = {"image_id": image_id, "category_id": category_id, "bbox": [x, y, width, width], "area": width**2}
            annotations.append(box | {"id": len(annotations) + 1, "iscrowd": 0})
        images.append({"id": image_id, "file_name": f"{image_id:05}.png", "width": side, "height": side})
        image.save(directory / images[-1]["file_name"])
    categories = [{"id": index, "name": name} for index, name in enumerate(("disc", "square", "triangle"))]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "annotations.json").write_text(json.dumps(content))
