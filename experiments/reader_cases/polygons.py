"""Annotation files, read into masks. The images are decoded only for a data set, by both sides."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from defusedxml import ElementTree
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from cnf_jax.data.custom.config import CustomDataConfig
from cnf_jax.data.custom.layouts.registry import build_manifest, open_data_source
from cnf_jax.data.formats.base import Header
from reader_cases import ReaderCase, create_photograph

_HEIGHT, _WIDTH = 480, 640
_IMAGE_COUNT, _OBJECT_COUNT, _POINT_COUNT = 40, 7, 30  # the last two are close to the means of COCO 2017


def write_images(directory: Path, size_factor: int) -> dict[str, np.ndarray]:
    """Writes the images, and returns the polygons of each, [objects, points, 2], by stem."""
    rng, angles = np.random.default_rng(0), np.linspace(0, 2 * np.pi, _POINT_COUNT, endpoint=False)
    image, polygons = create_photograph((_WIDTH + _IMAGE_COUNT * size_factor, _HEIGHT), 0), {}
    for index in range(_IMAGE_COUNT * size_factor):
        image.crop((index, 0, index + _WIDTH, _HEIGHT)).save(directory / f"{index}.jpg")
        radii = rng.uniform(10, 120, (_OBJECT_COUNT, 1, 1)) * rng.uniform(0.8, 1, (_OBJECT_COUNT, _POINT_COUNT, 1))
        centers = rng.uniform(120, 360, (_OBJECT_COUNT, 1, 2))
        polygons[str(index)] = (centers + radii * np.stack([np.cos(angles), np.sin(angles)], 1)).round(2)
    return polygons


def write_coco(directory: Path, size_factor: int) -> None:
    images, records = [], []
    for stem, polygons in write_images(directory, size_factor).items():
        images.append({"id": int(stem), "file_name": f"{stem}.jpg", "height": _HEIGHT, "width": _WIDTH})
        for polygon in polygons:
            box = [*polygon.min(0), *np.ptp(polygon, 0)]
            record = {"id": len(records), "image_id": int(stem), "category_id": 1, "bbox": box}
            records.append(record | {"segmentation": [polygon.ravel().tolist()]})
    document = {"images": images, "annotations": records, "categories": [{"id": 1, "name": "cell"}]}
    (directory / "coco.json").write_text(json.dumps(document))


def write_labelme(directory: Path, size_factor: int) -> None:
    for stem, polygons in write_images(directory, size_factor).items():
        shapes = [{"label": "cell", "points": polygon.tolist(), "shape_type": "polygon"} for polygon in polygons]
        document = {"shapes": shapes, "imagePath": f"{stem}.jpg", "imageHeight": _HEIGHT, "imageWidth": _WIDTH}
        (directory / f"{stem}.json").write_text(json.dumps(document, indent=2))


def write_yolo(directory: Path, size_factor: int) -> None:
    for stem, polygons in write_images(directory, size_factor).items():
        rows = (polygons / (_WIDTH, _HEIGHT)).reshape(_OBJECT_COUNT, -1)
        np.savetxt(directory / f"{stem}.txt", np.pad(rows, [(0, 0), (1, 0)]), "%.6g")


def write_cvat(directory: Path, size_factor: int) -> None:
    lines = []
    for stem, polygons in write_images(directory, size_factor).items():
        lines.append(f'<image name="{stem}.jpg" height="{_HEIGHT}" width="{_WIDTH}">')
        lines += [f'<polygon label="cell" points="{";".join(f"{x},{y}" for x, y in item)}"/>' for item in polygons]
        lines.append("</image>")
    (directory / "annotations.xml").write_text("\n".join(["<annotations>", *lines, "</annotations>"]))


def read_with_cnf_jax(directory: Path) -> list[np.ndarray]:
    header, manifest = (
        Header((_HEIGHT, _WIDTH), 3, "uint8"),
        build_manifest(open_data_source(directory, CustomDataConfig())),
    )
    return [entry.mask.fit_to_header(header, None)() for entry in manifest.entries]


def combine_masks(object_masks: Iterable[np.ndarray]) -> np.ndarray:
    mask = np.zeros((_HEIGHT, _WIDTH), np.uint8, order="F")
    for object_mask in object_masks:
        np.copyto(mask, 1, where=object_mask.view(bool))
    return mask


def draw_polygons(polygons: Iterable[np.ndarray]) -> np.ndarray:
    rles = coco_mask.frPyObjects([polygon.ravel() for polygon in polygons], _HEIGHT, _WIDTH)
    return combine_masks(map(coco_mask.decode, rles))


def read_coco(directory: Path) -> list[np.ndarray]:
    with contextlib.redirect_stdout(None):
        coco = COCO(str(directory / "coco.json"))
    return [combine_masks(map(coco.annToMask, records)) for records in coco.imgToAnns.values()]


def read_coco_with_images(directory: Path) -> list[np.ndarray]:
    return [np.stack([Image.open(path) for path in directory.glob("*.jpg")]), np.stack(read_coco(directory))]


def read_labelme(directory: Path) -> list[np.ndarray]:
    documents = (json.loads(path.read_bytes()) for path in directory.glob("*.json"))
    return [draw_polygons(np.array(shape["points"]) for shape in document["shapes"]) for document in documents]


def read_yolo(directory: Path) -> list[np.ndarray]:
    masks = []
    for path in directory.glob("*.txt"):
        rows = (np.array(line.split()[1:], float) for line in path.read_text().splitlines())
        masks.append(draw_polygons(row.reshape(-1, 2) * (_WIDTH, _HEIGHT) for row in rows))
    return masks


def read_cvat(directory: Path) -> list[np.ndarray]:
    return [
        draw_polygons(np.array(shape.get("points").replace(";", ",").split(","), float) for shape in image)
        for image in ElementTree.parse(directory / "annotations.xml").iterfind("image")
    ]


CASES = [
    _COCO_CASE := ReaderCase("COCO polygons", "pycocotools", write_coco, read_with_cnf_jax, read_coco),
    _COCO_CASE.create_data_set_case(read_coco_with_images),  # after parsing, the formats share all loading steps
    ReaderCase("labelme polygons", "json, pycocotools", write_labelme, read_with_cnf_jax, read_labelme),
    ReaderCase("YOLO polygons", "NumPy, pycocotools", write_yolo, read_with_cnf_jax, read_yolo),
    ReaderCase("CVAT polygons", "defusedxml, pycocotools", write_cvat, read_with_cnf_jax, read_cvat),
]
