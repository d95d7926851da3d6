"""Writes small images and annotation files, and reads them back as records or masks."""

import json
import zlib

import numpy as np

from cnf_jax.data.custom.annotations.registry import read_annotations
from cnf_jax.data.custom.config import CustomDataConfig
from cnf_jax.data.custom.header_scan import scan_headers
from cnf_jax.data.custom.layouts.registry import build_manifest, open_data_source
from cnf_jax.data.formats.registry import decode_mask
from tests.data.custom.helpers import save_image
from tests.data.files import create_random_bytes

SIZE = HEIGHT, WIDTH = 20, 30


def write_images(root, *names, size=SIZE, **options):
    for name in names:
        save_image(root / name, create_random_bytes(*size, 3, seed=zlib.crc32(name.encode())), **options)


def write_text(path, content, encoding="utf-8"):
    """Writes a string as it is, and anything else as JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding)


def list_corners(x_min, y_min, x_max, y_max):
    return [x_min, y_min, x_max, y_min, x_max, y_max, x_min, y_max]


def fill_boxes(*boxes, size=SIZE):
    """Returns the mask in which each (value, x_min, y_min, x_max, y_max) covers the previous ones."""
    mask = np.zeros(size, int)
    for value, x_min, y_min, x_max, y_max in boxes:
        mask[y_min:y_max, x_min:x_max] = value
    return mask


def create_coco(records_by_file, categories=None, size=SIZE):
    """Returns a COCO document. A record overrides the fields of a default annotation."""
    defaults = {"category_id": 1, "segmentation": [list_corners(2, 3, 12, 9)], "iscrowd": 0}
    records = [
        {**defaults, "image_id": image_id, **record}
        for image_id, image_records in enumerate(records_by_file.values())
        for record in image_records
    ]
    return {
        "images": [
            {"id": image_id, "file_name": name, "height": size[0], "width": size[1]}
            for image_id, name in enumerate(records_by_file)
        ],
        "annotations": [{"id": index, **record} for index, record in enumerate(records)],
        "categories": [{"id": key, "name": name} for key, name in (categories or {1: "cat", 7: "dog"}).items()],
    }


def create_labelme(image_path, *shapes, **fields):
    """Returns a labelme document. Each shape is a label, a type, flat coordinates, and optionally a mask."""
    entries = [
        {"label": label, "shape_type": shape_type, "points": np.reshape(points, (-1, 2)).tolist(), "mask": mask}
        for label, shape_type, points, mask in ((*shape, None)[:4] for shape in shapes)
    ]
    return {"shapes": entries, "imagePath": image_path, "imageHeight": HEIGHT, "imageWidth": WIDTH, **fields}


def parse_directory(root, **options):
    return read_annotations(open_data_source(root, CustomDataConfig(**options)))


def list_examples(root, **options):
    return build_manifest(open_data_source(root, CustomDataConfig(**options)))


def read_masks(root, **options):
    """Returns the upright masks by image name, and the manifest. Raises the errors that loading would."""
    manifest = list_examples(root, **options)
    examples = scan_headers(manifest, None, options.get("mask_orientation"))
    manifest.raise_collected_errors(skip_bad_files=False, has_examples=bool(examples))
    return {example.entry.name: decode_mask(example.entry.mask, 2).pixels[..., 0] for example in examples}, manifest
