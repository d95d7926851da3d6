import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cnf_jax.data.custom.annotations import files
from cnf_jax.errors import UserError
from tests.data.custom.annotations.writers import (
    create_coco,
    create_labelme,
    fill_boxes,
    list_corners,
    list_examples,
    write_images,
    write_text,
)
from tests.data.custom.helpers import (
    assert_masks_equal,
    create_masks,
    get_column_by_name,
    load_custom,
    write_pairs,
    write_table,
)
from tests.data.volume_files import create_affine, create_scan, write_nifti, write_series

TRIANGLE = [0, 0, 9, 0, 9, 9]


@pytest.mark.parametrize("memory_mib", [0, 100])
def test_many_small_objects_are_classes_and_not_instance_ids(tmp_path, memory_mib):
    boxes = [(index + 1, 3 * index, 2, 3 * index + 2, 5) for index in range(10)]
    records = [{"category_id": value, "segmentation": [list_corners(*box)]} for value, *box in boxes]
    write_images(tmp_path, *(names := [f"{index}.png" for index in range(5)]))
    categories = dict(enumerate("abcdefghij", start=1))
    write_text(tmp_path / "coco.json", create_coco(dict.fromkeys([*names, "absent.png"], records), categories))
    dataset = load_custom(tmp_path, memory_mib=memory_mib, skip_bad_files=True)
    assert dataset.mask_class_names == ("background", *"abcdefghij")
    masks = get_column_by_name(dataset, "mask")
    assert sorted(masks) == names
    assert_array_equal(masks["3.png"], fill_boxes(*boxes))
    assert_array_equal(pickle.loads(pickle.dumps(list_examples(tmp_path).entries[0].mask))(), fill_boxes(*boxes))


def test_mask_files_take_precedence_unless_the_annotations_are_selected(tmp_path):
    write_pairs(tmp_path, masks := create_masks(4))
    write_text(tmp_path / "coco.json", create_coco({f"images/{index}.png": [{}] for index in range(4)}, size=(24, 24)))
    assert_masks_equal(load_custom(tmp_path), masks)
    assert_masks_equal(load_custom(tmp_path, labels="coco.json"), [fill_boxes((1, 2, 3, 12, 9), size=(24, 24))] * 4)


def test_directories_named_after_annotation_classes_take_precedence_unless_the_task_is_set(tmp_path):
    for directory in ("cat", "dog"):
        write_images(tmp_path, f"{directory}/a.png")
        write_text(tmp_path / f"{directory}/a.json", create_labelme("a.png", (directory, "polygon", TRIANGLE)))
    manifest = list_examples(tmp_path)
    assert [entry.label for entry in manifest.entries] == ["cat", "dog"]
    assert "data.task=segmentation" in manifest.notes[0]
    assert list_examples(tmp_path, task="segmentation").mask_legend == {0: "background", 1: "cat", 2: "dog"}


def test_other_directories_conflict_with_polygons_and_with_boxes(tmp_path):
    write_images(tmp_path, *(names := ["batch1/a.png", "batch2/b.png"]))
    write_text(tmp_path / "coco.json", create_coco({name: [{}] for name in names}))
    with pytest.raises(UserError, match=r"data.task=segmentation\n.*batch1, batch2.*data.labels=folders"):
        list_examples(tmp_path)
    assert [entry.label for entry in list_examples(tmp_path, labels="folders").entries] == ["batch1", "batch2"]
    box_record = {"segmentation": [], "bbox": [1, 1, 5, 5]}
    write_text(tmp_path / "coco.json", create_coco({name: [box_record] for name in names}))
    with pytest.raises(UserError, match=r"(?s)data.task=detection.*data.labels=folders"):
        list_examples(tmp_path)


@pytest.mark.parametrize("tool", ["coco", "yolo"])
def test_polygons_are_aligned_with_dicom_slices(tmp_path, tool):
    mask = fill_boxes((1, 3, 2, 12, 10))
    voxels = (100 * mask.T[..., None] + np.arange(5)).astype(np.int16)
    paths = write_series(tmp_path / "images", voxels, create_affine(degrees=(0, 0, 90)), Modality="MR")
    for path in paths:
        if tool == "yolo":
            write_text(
                tmp_path / f"labels/{path.stem}.txt", "0 " + " ".join(map(str, list_corners(0.1, 0.1, 0.4, 0.5)))
            )
    if tool == "coco":
        record = {"segmentation": [list_corners(3, 2, 12, 10)]}
        write_text(tmp_path / "coco.json", create_coco({path.name: [record] for path in paths}))
    examples = load_custom(tmp_path).train
    assert examples["mask"][0].shape == (30, 20) and examples["mask"][0].sum() == mask.sum()
    assert_array_equal(examples["mask"][0], examples["input"][0][..., 0] > 0)


def test_polygons_on_a_volume_are_rejected(tmp_path):
    write_nifti(tmp_path / "a.nii.gz", create_scan(0)[0])
    write_text(tmp_path / "coco.json", create_coco({"a.nii.gz": [{}]}))
    with pytest.raises(UserError, match="annotates a volume"):
        load_custom(tmp_path)


@pytest.mark.parametrize(("column", "labels"), [("label", ["cat", "dog"] * 2), ("mass", ["1.5", "2.5", "3.1", "7"])])
def test_label_table_takes_precedence(tmp_path, column, labels):
    expected = write_table(tmp_path, labels, f"file,{column}")
    write_text(tmp_path / "coco.json", create_coco({"0.png": [{}]}))
    assert {entry.name: entry.label for entry in list_examples(tmp_path).entries} == expected


def test_other_files_are_only_sampled_and_do_not_hide_an_export(tmp_path, monkeypatch):
    for index in range(200):
        write_text(tmp_path / f"images/{index}.json", '{"camera": ')
        (tmp_path / f"images/{index}.png").touch()
    paths, read_excerpt = set(), files.read_excerpt
    monkeypatch.setattr(files, "read_excerpt", lambda path: paths.add(path) or read_excerpt(path))
    assert list_examples(tmp_path, labels=None).task_name is None
    assert 0 < len(paths) <= files.SAMPLE_FILE_COUNT
    write_text(tmp_path / "images/100_export.json", create_coco({"0.png": [{}]}))
    assert list_examples(tmp_path).task_name == "segmentation"


def test_file_over_the_limit_is_not_parsed(tmp_path, monkeypatch):
    write_images(tmp_path, "a.png")
    write_text(tmp_path / "coco.json", create_coco({"a.png": [{}]}))
    monkeypatch.setattr(files, "MAX_JSON_BYTES", 100)
    with pytest.raises(UserError, match="the limit is"):
        list_examples(tmp_path)
