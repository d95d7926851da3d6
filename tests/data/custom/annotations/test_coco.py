import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from cnf_jax.errors import UserError
from tests.data.custom.annotations.writers import (
    SIZE,
    create_coco,
    fill_boxes,
    list_corners,
    parse_directory,
    read_masks,
    write_images,
    write_text,
)
from tests.data.custom.helpers import create_exif

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")  # in pycocotools


def compose_reference_masks(path):
    """Returns the masks from `COCO.annToMask` by file name, with small objects covering large ones."""
    reference, masks = COCO(str(path)), {}
    for image_id, image in reference.imgs.items():
        masks[image["file_name"]] = mask = np.zeros((image["height"], image["width"]), int)
        layers = [(reference.annToMask(record) > 0, record["category_id"]) for record in reference.imgToAnns[image_id]]
        for is_object, category_id in sorted(layers, key=lambda layer: (-layer[0].sum(), layer[1])):
            mask[is_object] = category_id
    return masks


def test_polygons_and_run_lengths_match_pycocotools(tmp_path):
    rng, size, records_by_file = np.random.default_rng(0), (70, 90), {"empty.png": []}
    for index in range(6):
        pixels = np.asfortranarray(rng.random(size) < 0.1, np.uint8)
        pixels[:, 10 * index : 60], pixels[0, 0], pixels[-1, -1] = index % 2, index % 2, index % 3 == 0
        compressed = {"size": size, "counts": coco_mask.encode(pixels)["counts"].decode()}
        records_by_file[f"{index}.png"] = [
            {"segmentation": rng.uniform(-15, 105, (2, 10)).tolist()},
            {"segmentation": rng.uniform(0, 70, (1, 6)).tolist(), "category_id": 7},
            {"segmentation": compressed, "category_id": 90},
            {"segmentation": {"size": size, "counts": [100 * index, 333, 5967 - 100 * index]}, "iscrowd": 1},
        ]
    write_images(tmp_path, *records_by_file, size=size)
    write_text(tmp_path / "coco.json", create_coco(records_by_file, {90: "bird", 1: "cat", 7: "dog"}, size))
    masks, manifest = read_masks(tmp_path)
    np.testing.assert_equal(masks, compose_reference_masks(tmp_path / "coco.json"))
    assert manifest.mask_legend == {0: "background", 1: "cat", 7: "dog", 90: "bird"}
    crowd = parse_directory(tmp_path).images[1].objects[3]
    assert (crowd.is_crowd, crowd.category_id, crowd.box) == (True, 1, (0, 0, 5, 70))


@pytest.mark.slow
def test_coco_sample_matches_pycocotools(real_data):
    masks, _ = read_masks(root := real_data / "coco_sample")
    expected = {
        f"{split}/{name}": mask
        for split in ("train2017", "val2017")
        for name, mask in compose_reference_masks(root / f"annotations/instances_{split}.json").items()
    }
    np.testing.assert_equal(masks, expected)


def test_official_layout_skips_other_tasks_and_unlabeled_images(tmp_path):
    write_images(tmp_path, "train2017/1.jpg", "val2017/1.jpg", "test2017/2.jpg")
    for split, category_id in (("train", 1), ("val", 7)):
        document = create_coco({"1.jpg": [{"category_id": category_id}]})
        write_text(tmp_path / f"annotations/instances_{split}2017.json", document)
        write_text(tmp_path / f"annotations/person_keypoints_{split}2017.json", create_coco({"1.jpg": [{}, {}]}))
        write_text(tmp_path / f"annotations/captions_{split}2017.json", document | {"annotations": [{"caption": "A"}]})
    masks, manifest = read_masks(tmp_path)
    expected = {"train2017/1.jpg": fill_boxes((1, 2, 3, 12, 9)), "val2017/1.jpg": fill_boxes((7, 2, 3, 12, 9))}
    np.testing.assert_equal(masks, expected)
    assert [entry.split for entry in manifest.entries] == ["train", "validation"]
    assert "test2017/2.jpg" in manifest.notes[0]


def test_roboflow_parent_category_is_dropped_and_copies_share_a_group(tmp_path):
    categories = [{"id": 0, "name": "pets", "supercategory": "none"}, {"id": 1, "name": "cat", "supercategory": "pets"}]
    for split, stems in (("train", "aab"), ("valid", "c")):
        names = [f"{stem}_jpg.rf.{index:032x}.jpg" for index, stem in enumerate(stems)]
        write_images(tmp_path / split, *names)
        document = create_coco({name: [{}] for name in names}) | {"categories": categories}
        write_text(tmp_path / split / "_annotations.coco.json", document)
    _, manifest = read_masks(tmp_path)
    assert manifest.mask_legend == {0: "background", 1: "cat"}
    assert [entry.group for entry in manifest.entries] == ["a_jpg", "a_jpg", "b_jpg", "c_jpg"]
    assert manifest.notes == ["The polygons are read as masks. For their boxes, set data.task=detection."]


def test_classes_of_several_files_are_matched_by_name(tmp_path):
    write_images(tmp_path, "images/Train/a.png", "images/Test/a.png")
    write_text(tmp_path / "annotations/instances_Test.json", create_coco({"a.png": [{}]}, {1: "cat"}), "utf-16")
    write_text(tmp_path / "annotations/instances_Train.json", create_coco({"a.png": [{}]}, {1: "dog", 2: "Cat"}))
    masks, manifest = read_masks(tmp_path)
    names = {name: manifest.mask_legend[mask.max()] for name, mask in masks.items()}
    assert names == {"images/Test/a.png": "cat", "images/Train/a.png": "dog"}


def test_box_without_polygon_is_ignored_below_other_objects(tmp_path):
    write_images(tmp_path, "a.png")
    write_text(tmp_path / "a.json", create_coco({"a.png": [{}, {"segmentation": [], "bbox": [10, 5, 4, 6]}]}))
    assert_array_equal(read_masks(tmp_path)[0]["a.png"], fill_boxes((-1, 10, 5, 14, 11), (1, 2, 3, 12, 9)))


@pytest.mark.parametrize(
    ("orientation", "declared_size", "options", "expected"),
    [
        (6, (30, 20), {}, fill_boxes((1, 2, 3, 12, 9), size=(30, 20))),
        (6, SIZE, {}, np.rot90(fill_boxes((1, 2, 3, 12, 9)), -1)),
        (3, SIZE, {"mask_orientation": "upright"}, fill_boxes((1, 2, 3, 12, 9))),
        (3, SIZE, {"mask_orientation": "stored"}, np.rot90(fill_boxes((1, 2, 3, 12, 9)), 2)),
    ],
)
def test_declared_size_or_option_selects_the_orientation(tmp_path, orientation, declared_size, options, expected):
    write_images(tmp_path, "a.jpg", exif=create_exif(orientation))
    write_text(tmp_path / "coco.json", create_coco({"a.jpg": [{}]}, size=declared_size))
    assert_array_equal(read_masks(tmp_path, **options)[0]["a.jpg"], expected)


def test_undecidable_orientation_is_an_error(tmp_path):
    write_images(tmp_path, "a.jpg", exif=create_exif(3))
    write_text(tmp_path / "coco.json", create_coco({"a.jpg": [{}]}))
    with pytest.raises(UserError, match=r"data\.mask_orientation=upright"):
        read_masks(tmp_path)


def test_label_studio_polygons_are_fractions_of_the_upright_image(tmp_path):
    write_images(tmp_path, "images/a b.jpg", exif=create_exif(6))
    records = [{"segmentation": [list_corners(0, 0, 15, 2)], "category_id": 0}]
    records.append({"segmentation": [], "bbox": [1, 25, 2, 3], "category_id": 0})
    document = create_coco({"/data/upload/1/a%20b.jpg": records}, {0: "cat"})
    write_text(tmp_path / "result.json", document | {"info": {"contributor": "Label Studio"}})
    expected = fill_boxes((1, 0, 0, 10, 3), (-1, 1, 25, 3, 28), size=(30, 20))
    assert_array_equal(read_masks(tmp_path)[0]["images/a b.jpg"], expected)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"category_id": 5}, "category_id 5 is missing"),
        ({"image_id": 9}, "image_id 9, which is missing"),
        ({"segmentation": [[1, 2, 3, 4, 5]]}, "5 coordinates"),
        ({"segmentation": [[0, 0, 1e12, 0, 5, 5]]}, "far outside"),
        ({"segmentation": [[0, 0, float("nan"), 0, 5, 5]], "bbox": [0, 0, 5, 5]}, "coordinate nan"),
        ({"segmentation": [[0, 0, 300, 300] * 4000]}, "limit of 4,194,304 pixels"),
        ({"segmentation": {"size": SIZE, "counts": [5, 5]}}, "do not add up"),
        ({"segmentation": {"size": SIZE, "counts": "55"}, "bbox": [0, 0, 5, 5]}, "do not add up"),
        ({"segmentation": {"size": SIZE, "counts": "5o"}}, "damaged"),
        ({"segmentation": {"size": [0, 0], "counts": [0, 0]}}, "do not add up"),
        ({"segmentation": {"size": [9**5, 9**5], "counts": [9**10]}, "bbox": [0, 0, 5, 5]}, r"expected \(20, 30\)"),
        ({"segmentation": {"counts": [600]}}, "field 'size' is missing"),
    ],
)
def test_invalid_annotation_is_named(tmp_path, record, message):
    write_images(tmp_path, "a.png", "b.png")
    write_text(tmp_path / "coco.json", create_coco({"a.png": [{}], "b.png": [record]}))
    with pytest.raises(UserError, match=rf"coco\.json.*{message}"):
        read_masks(tmp_path)


def test_missing_image_is_not_replaced_from_another_split(tmp_path):
    write_images(tmp_path, "train/a.png", "val/b.png")
    write_text(tmp_path / "train/coco.json", create_coco({"a.png": [{}], "b.png": [{}]}))
    with pytest.raises(UserError, match=r"annotates the image b\.png, which is missing"):
        read_masks(tmp_path)


def test_other_declared_size_and_truncated_file_are_errors(tmp_path):
    write_images(tmp_path, "a.png")
    document = create_coco({"a.png": [{}]}, size=(10**6, 10**6))
    write_text(tmp_path / "coco.json", document)
    with pytest.raises(UserError, match=r"declares height 1000000 .* has height 20 and width 30"):
        read_masks(tmp_path)
    write_text(tmp_path / "coco.json", json.dumps(document)[:-30])
    with pytest.raises(UserError, match=r"coco\.json: it is damaged or is not JSON"):
        read_masks(tmp_path)


def test_repeated_images_keep_their_split_and_conflicts_need_a_selection(tmp_path):
    write_images(tmp_path, "images/a.png", "images/b.png")
    write_text(tmp_path / "all.json", create_coco({"a.png": [{}], "b.png": [{}]}))
    write_text(tmp_path / "val.json", create_coco({"b.png": [{}]}))
    assert [entry.split for entry in read_masks(tmp_path)[1].entries] == [None, "validation"]
    write_text(tmp_path / "new.json", create_coco({"a.png": [{"category_id": 7}]}))
    with pytest.raises(UserError, match=r"a\.png has different annotations in .*all\.json, .*new\.json"):
        read_masks(tmp_path)
    assert read_masks(tmp_path, labels="new.json")[0]["images/a.png"].max() == 7
