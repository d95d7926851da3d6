import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from cnf_jax.data.columns import IGNORE
from cnf_jax.data.custom.config import CustomDataConfig
from cnf_jax.data.custom.loading import read_labeled_examples
from cnf_jax.errors import UserError
from tests.data.custom.helpers import (
    COLORS,
    assert_datasets_equal,
    create_masks,
    create_palette_image,
    get_column_by_name,
    load_custom,
    save_image,
    write_files,
    write_pairs,
)
from tests.data.files import create_random_bytes

MASKS = create_masks(6, classes=3)
IMAGES = create_random_bytes(8, 24, 24, 3)
PALETTE = create_random_bytes(256, 3, seed=1)
CLASS_NAMES = ("background", "cat", "dog")


def write_texts(root, text_by_name):
    for name, text in text_by_name.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def assert_masks_match(dataset, names, expected=MASKS):
    masks = get_column_by_name(dataset, "mask")
    assert masks.keys() == set(names)
    assert_array_equal([masks[name] for name in names], expected)


def write_voc(root, values=(0, 8, 12)):
    """Writes 8 images. The first 6 have masks with `values` and a void row."""
    masks = np.uint8(values)[MASKS]
    masks[:, -1] = 255
    names = write_files(root, "VOC2012/JPEGImages/{index}.jpg", IMAGES)
    for directory, arrays in (("SegmentationClass", masks), ("SegmentationObject", MASKS[::-1])):
        write_files(root, f"VOC2012/{directory}/{{index}}.png", [create_palette_image(x, PALETTE) for x in arrays])
    objects = "<object><name>cat</name><part><name>head</name></part></object><object><name>dog</name></object>"
    write_texts(root, {f"VOC2012/Annotations/{index}.xml": f"<annotation>{objects}</annotation>" for index in range(8)})
    lists = {"train": "0\n2\n4\n5\n", "val": "1\n3\n", "trainval": "0\n1\n2\n3\n4\n5\n", "test": "7\n"}
    write_texts(root, {f"VOC2012/ImageSets/Segmentation/{split}.txt": text for split, text in lists.items()})
    write_texts(root, {"VOC2012/ImageSets/Main/train.txt": "1\n6\n"})
    return names


def test_voc_has_its_splits_names_and_void_value(tmp_path):
    names, dataset = write_voc(tmp_path), load_custom(tmp_path)
    expected = MASKS.astype(int)
    expected[:, -1] = IGNORE
    assert_masks_match(dataset, names[:6], expected)
    assert (dataset.mask_class_names, sorted(dataset.test["name"])) == (CLASS_NAMES, [names[1], names[3]])


def test_imitation_of_voc_does_not_get_its_names(tmp_path):
    write_voc(tmp_path, values=(0, 1, 2))
    assert load_custom(tmp_path).mask_class_names == ("0", "1", "2")


def test_missing_files_are_named(tmp_path):
    write_voc(tmp_path)
    (tmp_path / "VOC2012/JPEGImages/2.jpg").unlink()
    (tmp_path / "VOC2012/SegmentationClass/4.png").unlink()
    with pytest.raises(UserError) as error:
        load_custom(tmp_path)
    for text in ("Class/2.png has no image", "train.txt, line 2, lists '2'", "JPEGImages/4.jpg has no mask"):
        assert text in str(error.value)
    assert len(get_column_by_name(load_custom(tmp_path, skip_bad_files=True), "mask")) == 4


def test_labels_folders_disables_the_lists(tmp_path):
    write_files(tmp_path, "JPEGImages/{index}.jpg", IMAGES[:6])
    write_files(tmp_path, "SegmentationClass/{index}.png", MASKS)
    without_lists = load_custom(tmp_path)
    write_texts(tmp_path, {"ImageSets/Segmentation/val.txt": "0\n1\n2\n"})
    assert len(load_custom(tmp_path).test["name"]) == 3
    assert_datasets_equal(without_lists, load_custom(tmp_path, labels="folders"))


def test_cvat_segmentation_mask_export(tmp_path):
    write_files(tmp_path, "SegmentationClass/day 1/a.{index}.png", COLORS[MASKS])
    write_files(tmp_path, "SegmentationObject/day 1/a.{index}.png", COLORS[MASKS[::-1]])
    labelmap = "# label:color_rgb:parts:actions\nbackground:0,0,0::\ndog:200,0,0::\ncow:9,8,7::\ncat:0,200,0::\n"
    ids = "".join(f"day 1/a.{index}\n" for index in range(6))
    write_texts(tmp_path, {"labelmap.txt": labelmap, "ImageSets/Segmentation/default.txt": ids})
    with pytest.raises(UserError, match="Save images"):
        load_custom(tmp_path)
    names = write_files(tmp_path, "JPEGImages/day 1/a.{index}.jpg", IMAGES[:6])
    dataset = load_custom(tmp_path)
    assert_masks_match(dataset, names)
    assert dataset.mask_class_names == CLASS_NAMES
    assert any("omits them: cow" in note for note in dataset.notes)


@pytest.mark.parametrize(
    ("image_pattern", "mask_patterns", "masks", "texts"),
    [
        pytest.param(
            "default/{index}.jpg",
            ["defaultannot/{index}.png"],
            COLORS[MASKS],
            {
                "label_colors.txt": "0 0 0 background\n0 200 0 cat\n200 0 0 dog\n",
                "default.txt": "".join(f"/default/{index}.jpg defaultannot/{index}.png\n" for index in range(6)),
            },
            id="CVAT CamVid",
        ),
        pytest.param(
            "{split}/f{index}.png",
            ["{split}_labels/f{index}_L.png"],
            COLORS[MASKS],
            {"class_dict.csv": "name,r,g,b\ndog, 200, 0, 0\ncat, 0, 200, 0\nbackground, 0, 0, 0\n"},
            id="Kaggle CamVid",
        ),
        pytest.param(
            "{split}/a_jpg.rf.{index}f.jpg",
            ["{split}/a_jpg.rf.{index}f_mask.png"],
            MASKS,
            dict.fromkeys(
                ["train/_classes.csv", "val/_classes.csv"], "Pixel Value, Class\n0, background\n1, cat\n2, dog"
            ),
            id="Roboflow",
        ),
        pytest.param(
            "JPEGImages/{index}.jpg",
            ["SegmentationClassPNG/{index}.png", "SegmentationClassVisualization/{index}.jpg"],
            MASKS,
            {"class_names.txt": "background\ncat\ndog"},
            id="labelme2voc",
        ),
        pytest.param("img_dir/{split}/{index}.jpg", ["ann_dir/{split}/{index}.png"], MASKS, {}, id="mmseg"),
        pytest.param("images/{split}/{index}.jpg", ["annotations/{split}/{index}.png"], MASKS, {}, id="ADE20K"),
        pytest.param(
            "leftImg8bit/{split}/ulm/ulm_{index}_leftImg8bit.png",
            [
                f"gtFine/{{split}}/ulm/ulm_{{index}}_gtFine_{kind}.png"
                for kind in ("labelTrainIds", "labelIds", "color")
            ],
            MASKS,
            {},
            id="Cityscapes",
        ),
    ],
)
def test_exports_load_as_distributed(tmp_path, image_pattern, mask_patterns, masks, texts):
    names = write_files(tmp_path, image_pattern, IMAGES[:6])
    for index, pattern in enumerate(mask_patterns):
        write_files(tmp_path, pattern, masks[::-1] if index else masks)
    write_texts(tmp_path, texts)
    dataset = load_custom(tmp_path)
    assert_masks_match(dataset, names)
    assert dataset.mask_class_names == (CLASS_NAMES if texts else ("0", "1", "2"))
    assert "{split}" not in image_pattern or sorted(dataset.test["name"]) == names[4:]


def test_mmsegmentation_lists_define_disjoint_splits(tmp_path):
    names = write_files(tmp_path, "images/{index}.jpg", IMAGES)
    write_files(tmp_path, "labels/{index}.png", MASKS)
    write_texts(tmp_path / "splits", {"train.txt": "0\n1\n2\n", "val.txt": "2\n", "test.txt": "3\n4\n"})
    splits = {split: sorted(examples["name"]) for split, examples in load_custom(tmp_path).splits.items()}
    assert splits == {"train": names[:2], "validation": names[2:3], "test": names[3:5]}


def write_labelme(root, name_lists):
    """Writes directories in which the values 1 and 2 of `MASKS` have the names in `name_lists`."""
    names = write_files(root, "{index}_json/img.png", IMAGES[:6])
    write_files(root, "{index}_json/label_viz.png", 255 - IMAGES[:6])
    write_files(root, "{index}_json/label.png", list(map(create_palette_image, MASKS)))
    for index in range(6):
        lines = ["_background_", *name_lists[index % len(name_lists)]]
        write_texts(root, {f"{index}_json/label_names.txt": "\n".join(lines)})
    return names


def test_labelme_directories_are_matched_by_name(tmp_path):
    names = write_labelme(tmp_path, [("dog", "cat"), ("cat", "fox")])
    dataset = load_custom(tmp_path)
    assert dataset.mask_class_names == ("_background_", "cat", "dog", "fox")
    assert_masks_match(dataset, names, [np.take([0, 1, 3] if i % 2 else [0, 2, 1], x) for i, x in enumerate(MASKS)])
    assert_masks_match(load_custom(tmp_path, mask_threshold=1), names, MASKS > 0)
    with pytest.raises(UserError, match="number their classes differently"):  # a model without names
        read_labeled_examples(tmp_path, dataset.intake, "segmentation", ("0", "1", "2", "3"), CustomDataConfig())


def test_consistent_labelme_directories_keep_their_palette(tmp_path):
    write_labelme(tmp_path / "data", [("dog", "cat")])
    dataset = load_custom(tmp_path / "data")
    assert dataset.mask_class_names == ("_background_", "dog", "cat")
    dataset.intake.write_mask(tmp_path / "mask.png", MASKS[0])
    assert_array_equal(Image.open(tmp_path / "mask.png").convert("RGB"), COLORS[MASKS[0]])


@pytest.mark.slow
def test_camvid_loads_as_unpacked(real_data):
    dataset = load_custom(real_data / "camvid", ignore_label=11)
    assert [len(split["name"]) for split in (dataset.train, dataset.validation, dataset.test)] == [367, 101, 233]
    assert len(dataset.mask_class_names) == 11
    name = dataset.test["name"][0].replace("test/", "testannot/").replace(".jpg", ".png")
    stored = np.asarray(Image.open(real_data / "camvid" / name), int)
    assert_array_equal(dataset.test["mask"][0], np.where(stored == 11, IGNORE, stored))


def test_augmented_copies_of_a_roboflow_image_share_a_split(tmp_path):
    for index in range(24):
        stem = f"train/{index // 3}_jpg.rf.{index:032x}"
        save_image(tmp_path / f"{stem}.jpg", create_random_bytes(24, 24, 3, seed=index))
        save_image(tmp_path / f"{stem}_mask.png", np.tri(24, dtype=np.uint8))
    splits = load_custom(tmp_path).splits.values()
    assert [len({name.split(".")[0] for name in examples["name"]}) for examples in splits] == [6, 1, 1]


def test_legend_and_split_list_are_not_reported_as_unread(tmp_path):
    write_pairs(tmp_path, MASKS)
    (tmp_path / "class_names.txt").write_text("background\ncat\ndog")
    (tmp_path / "test.txt").write_text("0")
    (tmp_path / "notes.txt").write_text("text")
    assert "Files of other types are not read: 1 .txt." in load_custom(tmp_path).notes
