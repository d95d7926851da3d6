import json

import numpy as np
import pytest
from PIL import Image

import cnf_jax
from cnf_jax.data.boxes import remove_unused_slots
from cnf_jax.data.custom.loading import read_labeled_examples

HEIGHT, WIDTH = 40, 60
NAMES = ("cat", "dog")
BOXES = [[(index + 2, 4, 30, 20, index % 2), (32, 22, 50, 38, 1)] for index in range(7)] + [[]]


def write_images(directory, **options):
    directory.mkdir(parents=True, exist_ok=True)
    for index, boxes in enumerate(BOXES):
        pixels = np.full((HEIGHT, WIDTH, 3), index, np.uint8)
        for x_min, y_min, x_max, y_max, _ in boxes[:1]:
            pixels[y_min:y_max, x_min:x_max] = 255
        Image.fromarray(pixels).save(directory / f"{index}.png", **options)


def write_voc(directory, **options):
    write_images(directory / "JPEGImages", **options)
    (directory / "Annotations").mkdir()
    for index, boxes in enumerate(BOXES):
        objects = "".join(
            f"<object><name>{NAMES[label]}</name><bndbox><xmin>{x + 1}</xmin><ymin>{y + 1}</ymin><xmax>{right}</xmax>"
            f"<ymax>{bottom}</ymax></bndbox></object>"
            for x, y, right, bottom, label in boxes
        )
        size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
        text = f"<annotation><filename>{index}.png</filename>{size}{objects}</annotation>"
        (directory / f"Annotations/{index}.xml").write_text(text)


def write_coco(directory, extra_annotations=()):
    write_images(directory / "images")
    annotations = [
        {"image_id": index, "category_id": 3 + 4 * label, "bbox": [x, y, right - x, bottom - y]}
        for index, boxes in enumerate(BOXES)
        for x, y, right, bottom, label in boxes
    ]
    content = {
        "images": [{"id": index, "file_name": f"{index}.png", "width": WIDTH, "height": HEIGHT} for index in range(8)],
        "annotations": [each | {"id": index} for index, each in enumerate([*annotations, *extra_annotations])],
        "categories": [{"id": 0, "name": "animals"}, {"id": 3, "name": "cat"}, {"id": 7, "name": "dog"}],
    }
    (directory / "instances.json").write_text(json.dumps(content))


def write_yolo(directory):
    write_images(directory / "images")
    (directory / "labels").mkdir()
    (directory / "data.yaml").write_text("names: [cat, dog]\n")
    for index, boxes in enumerate(BOXES[:-1]):
        rows = (
            (label, (x + right) / 2 / WIDTH, (y + bottom) / 2 / HEIGHT, (right - x) / WIDTH, (bottom - y) / HEIGHT)
            for x, y, right, bottom, label in boxes
        )
        (directory / f"labels/{index}.txt").write_text("\n".join(" ".join(map(str, row)) for row in rows))


def write_csv(directory):
    write_images(directory)
    rows = [f"{index}.png,{NAMES[box[4]]},{str(box[:4])[1:-1]}" for index, boxes in enumerate(BOXES) for box in boxes]
    (directory / "boxes.csv").write_text("\n".join(["file,label,x_min,y_min,x_max,y_max", *rows, "7.png,,,,,"]))


def collect_examples(dataset):
    return {
        int(name.rpartition("/")[2][0]): (split["input"][row], remove_unused_slots(split["boxes"][row]))
        for split in dataset.splits.values()
        for row, name in enumerate(split["name"])
    }


@pytest.mark.parametrize("write_files", [write_voc, write_coco, write_yolo, write_csv])
def test_every_format_gives_the_same_boxes(write_files, tmp_path):
    write_files(tmp_path)
    dataset = cnf_jax.load_dataset("custom", tmp_path)
    examples = collect_examples(dataset)
    assert dataset.class_names == NAMES and dataset.intake.size is None
    for index, expected in enumerate(BOXES):
        np.testing.assert_allclose(examples[index][1][:, :5], np.reshape(expected, (-1, 5)), atol=1e-4)


def test_crowd_is_kept_and_boxes_are_clipped_or_dropped_without_an_area(tmp_path):
    boxes = [[-5, 30, 20, 30], [3, 3, 0, 9], [70, 0, 5, 5]]
    extra = [{"image_id": 7, "category_id": 3, "bbox": box} for box in boxes]
    write_coco(tmp_path, [*extra, {"image_id": 7, "category_id": 7, "bbox": [1, 2, 3, 4], "iscrowd": 1}])
    dataset = cnf_jax.load_dataset("custom", tmp_path)
    assert collect_examples(dataset)[7][1].tolist() == [[0, 30, 15, 40, 0, 0], [1, 2, 4, 6, 1, 1]]
    assert dataset.category_ids == (3, 7)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_boxes_on_stored_pixels_follow_the_exif_orientation(orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    write_voc(tmp_path, exif=exif)
    image, boxes = collect_examples(cnf_jax.load_dataset("custom", tmp_path, mask_orientation="stored"))[0]
    rows, columns = np.nonzero(image[..., 0] == 255)
    assert boxes[0, :4].tolist() == [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def test_split_lists_apply_and_classes_are_matched_by_name(tmp_path):
    write_voc(tmp_path)
    (tmp_path / "ImageSets/Main").mkdir(parents=True)
    for name, text in {"train": "0\n1\n2\n3", "val": "4", "trainval": "0\n1\n2\n3\n4", "test": "6"}.items():
        (tmp_path / f"ImageSets/Main/{name}.txt").write_text(text)
    dataset = cnf_jax.load_dataset("custom", tmp_path)
    assert [len(split["name"]) for split in dataset.splits.values()] == [4, 1, 1]
    examples = read_labeled_examples(tmp_path, dataset.intake, "detection", ("Dog", "bird", "Cat"))
    assert examples["boxes"][0, :, 4].tolist() == [2, 0]
    with pytest.raises(cnf_jax.UserError, match="no class cat"):
        read_labeled_examples(tmp_path, dataset.intake, "detection", ("dog",))
    assert cnf_jax.load_dataset("custom", tmp_path, ignore_label="cat").class_names == ("dog",)
