"""Tests labelme, CVAT and YOLO against geometry that is computed without the rasterizer."""

import base64
import io

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from cnf_jax.errors import UserError
from tests.data.custom.annotations.writers import (
    SIZE,
    create_labelme,
    fill_boxes,
    list_corners,
    parse_directory,
    read_masks,
    write_images,
    write_text,
)
from tests.data.custom.helpers import create_exif, get_column_by_name, load_custom
from tests.data.files import create_random_bytes

CAT_POLYGON = ("cat", "polygon", list_corners(2, 3, 12, 9))
YOLO_POLYGON = "0.1 0.1 0.5 0.1 0.5 0.4 0.1 0.4"  # x from 3 to 15, y from 2 to 8


def encode_png(pixels):
    Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG")
    return base64.b64encode(stream.getvalue()).decode()


def assert_is_ellipse(is_object, x_center, y_center, x_radius, y_radius):
    y, x = np.indices(SIZE) + 0.5
    distances = np.hypot((x - x_center) / x_radius, (y - y_center) / y_radius)
    assert is_object[distances < 0.95].all()
    assert not is_object[distances > 1.05].any()


def write_cvat(root, shapes, prefix=""):
    labels = "".join(f"<label><name>{name}</name></label>" for name in ("dog", "cat"))
    image = f'<image id="0" name="a.png" subset="Test" width="30" height="20">{shapes}</image>'
    content = f"<annotations><version>1.1</version><meta><job><labels>{labels}</labels></job></meta>{image}"
    write_images(root, "images/Test/a.png", "images/Train/a.png")
    write_text(root / "annotations.xml", f"{prefix}{content}</annotations>")


def test_labelme_shapes_cover_earlier_ones(tmp_path):
    shapes = [
        ("dog", "polygon", list_corners(3, 4, 6, 6)),
        CAT_POLYGON,
        ("_background_", "rectangle", [10, 8, 8, 5]),
        ("__ignore__", "rectangle", [0, 0, 30, 1]),
        ("dog", "mask", [27, 17, 30, 18], encode_png(np.array([[1, 0, 1, 1], [1, 1, 0, 0]], np.uint8))),
    ]
    write_images(tmp_path, "img/a.png")
    write_text(tmp_path / "ann/other.json", create_labelme("..\\img\\a.png", *shapes), "utf-8-sig")
    write_text(tmp_path / "ann/settings.json", [1, 2])
    masks, manifest = read_masks(tmp_path)
    expected = fill_boxes((1, 2, 3, 12, 9), (0, 8, 5, 10, 8), (-1, 0, 0, 30, 1))
    expected[17:19, 27:] = [[2, 0, 2], [2, 2, 0]]
    assert_array_equal(masks["img/a.png"], expected)
    assert manifest.mask_legend == {0: "background", 1: "cat", 2: "dog"}


def test_labelme_circles_lines_and_points(tmp_path):
    shapes = {"circle": [12, 10, 15, 14], "line": [4, 8, 24, 8], "point": [20, 9]}
    for name, points in shapes.items():
        write_images(tmp_path, f"{name}.png")
        write_text(tmp_path / f"{name}.json", create_labelme("outdated.png", ("cat", name, points)))
    masks, _ = read_masks(tmp_path)
    assert_is_ellipse(masks["circle.png"] == 1, 12, 10, 5, 5)
    assert_is_ellipse(masks["point.png"] == 1, 20, 9, 5, 5)
    assert_array_equal(masks["line.png"], fill_boxes((1, 4, 3, 24, 13)))


def test_labelme_embedded_images_load_without_files(tmp_path):
    images = create_random_bytes(4, *SIZE, 3)
    shapes = CAT_POLYGON, ("__ignore__", "rectangle", [0, 0, 30, 1])
    for index, pixels in enumerate(images):
        write_text(tmp_path / f"{index}.json", create_labelme(f"{index}.png", *shapes, imageData=encode_png(pixels)))
    dataset = load_custom(tmp_path)
    assert dataset.mask_class_names == ("background", "cat")
    assert_array_equal(get_column_by_name(dataset, "input")["2.json"], images[2])
    assert_array_equal(get_column_by_name(dataset, "mask")["2.json"], fill_boxes((1, 2, 3, 12, 9), (-1, 0, 0, 30, 1)))
    write_text(tmp_path / "4.json", create_labelme("4.png", CAT_POLYGON, imageData=None))
    with pytest.raises(UserError, match=r"4\.json annotates the image 4\.png, which is missing"):
        load_custom(tmp_path)


def test_labelme_renamed_files_and_mirrored_directories_are_paired_by_stem(tmp_path):
    write_images(tmp_path, "1.png", "2.png", "img/first/0.png", "img/second/0.png")
    write_text(tmp_path / "1.json", create_labelme("2.png", CAT_POLYGON))
    write_text(tmp_path / "ann/second/0.json", create_labelme("0.png", CAT_POLYGON))
    assert [image.name for image in parse_directory(tmp_path).images] == ["1.png", "img/second/0.png"]


def test_labelme_coordinates_are_upright(tmp_path):
    write_images(tmp_path, "a.jpg", exif=create_exif(3))
    write_text(tmp_path / "a.json", create_labelme("a.jpg", CAT_POLYGON))
    assert_array_equal(read_masks(tmp_path)[0]["a.jpg"], fill_boxes((1, 2, 3, 12, 9)))


def test_cvat_shapes_follow_z_order(tmp_path):
    write_cvat(
        tmp_path,
        '<polygon label="cat" points="2.00,3.00;12.00,3.00;12.00,9.00;2.00,9.00" z_order="1"/>'
        '<box label="dog" xtl="10" ytl="5" xbr="14" ybr="7" z_order="0"/>'
        '<box label="dog" xtl="20" ytl="4" xbr="26" ybr="6" rotation="90"/>'
        '<mask label="dog" rle="1, 3, 2" left="5" top="15" width="3" height="2"/>'
        '<polyline label="cat" points="0,0;9,9"/>',
    )
    masks, manifest = read_masks(tmp_path)
    expected = fill_boxes((1, 10, 5, 14, 7), (2, 2, 3, 12, 9), (1, 22, 2, 24, 8), (1, 6, 15, 8, 16), (1, 5, 16, 6, 17))
    np.testing.assert_equal(masks, {"images/Test/a.png": expected})
    assert manifest.mask_legend == {0: "background", 1: "dog", 2: "cat"}
    assert "1 <polyline>" in manifest.notes[0]


def test_cvat_ellipse_rotates_clockwise(tmp_path):
    write_cvat(tmp_path, '<ellipse label="dog" cx="15" cy="10" rx="9" ry="4" rotation="90"/>')
    assert_is_ellipse(read_masks(tmp_path)[0]["images/Test/a.png"] == 1, 15, 10, 4, 9)
    write_cvat(tmp_path, '<ellipse label="dog" cx="15" cy="10" rx="9" ry="2" rotation="45"/>')
    assert read_masks(tmp_path)[0]["images/Test/a.png"][[14, 5], 19].tolist() == [1, 0]


def test_xml_entities_are_rejected(tmp_path):
    write_cvat(tmp_path, "&a;", prefix='<!DOCTYPE annotations [<!ENTITY a "text">]>')
    with pytest.raises(UserError, match="declares XML entities"):
        read_masks(tmp_path)


@pytest.mark.parametrize(
    ("config_name", "config"),
    [
        ("data.yaml", "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: ['cat', 'dog']"),
        ("set.yml", "path: C:\\sets\\a\ntrain: [train/images]\nval: val.txt\nnames: {1: dog, 0: cat}\ndownload: exit"),
        ("train/labels/classes.txt", "cat\r\ndog\r\n\r\n"),
    ],
)
def test_yolo_polygons_names_and_splits(tmp_path, config_name, config):
    write_images(tmp_path, "train/images/a.png", "train/images/empty.png", "train/images/none.png", "test/images/a.png")
    write_images(tmp_path, "valid/images/a.jpg", exif=create_exif(6))
    write_text(tmp_path / config_name, config)
    write_text(tmp_path / "val.txt", "./valid/images/a.jpg\n")
    write_text(tmp_path / "train/labels/a.txt", f"0 {YOLO_POLYGON}\r\n\r\n1 0 0 1 0 1 .5 0 .5 \r\n", "utf-8-sig")
    write_text(tmp_path / "train/labels/empty.txt", "")
    write_text(tmp_path / "valid/labels/a.txt", f"1 {YOLO_POLYGON}")
    masks, manifest = read_masks(tmp_path)
    expected = {
        "train/images/a.png": fill_boxes((2, 0, 0, 30, 10), (1, 3, 2, 15, 8)),
        "train/images/empty.png": fill_boxes(),
        "train/images/none.png": fill_boxes(),
        "valid/images/a.jpg": fill_boxes((2, 2, 3, 10, 12), size=(30, 20)),
    }
    np.testing.assert_equal(masks, expected)
    assert manifest.mask_legend == {0: "background", 1: "cat", 2: "dog"}
    assert [entry.split for entry in manifest.entries] == ["train"] * 3 + ["validation"]


def test_yolo_validation_split_that_repeats_train_is_not_used(tmp_path):
    write_images(tmp_path, "images/a.png")
    write_text(tmp_path / "labels/a.txt", f"0 {YOLO_POLYGON}")
    write_text(tmp_path / "data.yaml", "train: images\nval: images\nnames: [cat]")
    assert [image.split for image in parse_directory(tmp_path).images] == ["train"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("labels/b.txt", f"\n2 {YOLO_POLYGON}", "line 2, the class index 2"),
        ("labels/b.txt", "0 3 2 15 2 15 8", "coordinate is 15; expected fractions"),
        ("labels/b.txt", f"0 {YOLO_POLYGON} 0.9", "10 values"),
        ("labels/c.txt", f"0 {YOLO_POLYGON}", r"c\.txt annotates the image c, which is missing"),
        ("other.yaml", "names: [dog, cat]", "define different classes"),
        ("data.yaml", "names: !!python/object/apply:os.getcwd []", "not a YOLO data set's YAML"),
        pytest.param("data.yaml", "names: [cat]\n" + "#" * 2**20, "limit is 1 MiB", id="size"),
    ],
)
def test_invalid_yolo_file_is_named(tmp_path, name, content, message):
    write_images(tmp_path, "images/a.png", "images/b.png")
    write_text(tmp_path / "labels/a.txt", f"0 {YOLO_POLYGON}")
    write_text(tmp_path / "data.yaml", "names: [cat, dog]")
    write_text(tmp_path / name, content)
    with pytest.raises(UserError, match=message):
        read_masks(tmp_path)
