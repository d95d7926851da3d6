import json
import unicodedata

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from cnf_jax.data.input_spec import InputSpec
from cnf_jax.errors import UserError
from cnf_jax.tasks.targets import prepare_targets
from tests.data.custom.helpers import (
    assert_datasets_equal,
    create_exif,
    get_column_by_name,
    get_labels_by_name,
    load_custom,
    save_image,
    write_classes,
)
from tests.data.files import create_random_bytes


def test_class_directories_preserve_pixels_and_labels(tmp_path):
    images = write_classes(tmp_path, {"10": 7, "2": 7, "train": 7})
    dataset, _ = prepare_targets(load_custom(tmp_path))
    assert dataset.class_names == ("2", "10", "train")
    assert get_labels_by_name(dataset) == {name: name.split("/")[0] for name in images}
    assert all(np.array_equal(pixels, images[name]) for name, pixels in get_column_by_name(dataset, "input").items())
    assert InputSpec.from_json(json.loads(json.dumps(dataset.intake.to_json()))) == dataset.intake


def test_file_names_formats_and_hidden_files_do_not_change_the_dataset(tmp_path):
    images = write_classes(tmp_path / "clean", {"café": 10, "tea": 10})
    mixed_directory = tmp_path / "mixed" / "My photos"
    for name, pixels in images.items():
        directory, index = mixed_directory / unicodedata.normalize("NFD", name[:-6]), int(name[-5])
        path = directory / f"Été n° {9 - index}.PNG"
        save_image(path, pixels)
        if index == 0:
            save_image(path, pixels.repeat(3, 0).repeat(2, 1))
        elif index == 1:
            save_image(tmp_path / "clean" / name, pixels[..., :1].repeat(3, -1))
            save_image(path, pixels[..., 0])
        elif index == 2:
            save_image(path, np.dstack([pixels, pixels[..., 0]]))
        elif index == 3:
            path.write_bytes(imagecodecs.png_encode(pixels * np.uint16(257)))
        elif index == 4:
            save_image(path, np.rot90(pixels), exif=create_exif(6))
        elif index == 5:
            save_image(path, Image.fromarray(pixels).quantize(256))
        elif index == 6:
            save_image(path.rename(path.with_suffix(".Tif")), pixels, compression="tiff_lzw")
        elif index == 7:
            path.rename(path.with_suffix(".JPG"))
        (directory / f"._{path.name}").write_bytes(b"no image")
        (directory / "Thumbs.db").write_bytes(b"no image")
    for hidden_name in (".ipynb_checkpoints/a.png", "__MACOSX/tea/a.png", "cover.png", "runs/mine/preview.png"):
        save_image(mixed_directory / hidden_name, create_random_bytes(5, 5))
    for file in ("runs/mine/config.json", "runs/mine/data.json", "notes.csv"):
        (mixed_directory / file).write_text("a,b")
    (mixed_directory / "tea" / "loop").symlink_to(mixed_directory)
    clean, dataset = load_custom(tmp_path / "clean"), load_custom(tmp_path / "mixed")
    assert_datasets_equal(clean, dataset)
    assert (dataset.class_names, dataset.intake) == (clean.class_names, clean.intake)
    assert "cover.png" in " ".join(dataset.notes)


def test_classes_match_across_split_directories_by_name(tmp_path):
    counts = {"Training/ant": 7, "Training/bee": 7, "Training/cow": 7, "val/Cow": 2, "test/COW": 3, "test/bee": 1}
    write_classes(tmp_path, counts)
    dataset = load_custom(tmp_path)
    assert [len(split["label"]) for split in dataset.splits.values()] == [21, 2, 4]
    assert sorted(dataset.test["label"]) == [1, 2, 2, 2]
    write_classes(tmp_path, {"test/dog": 1}, seed=1)
    with pytest.raises(UserError, match="dog is empty in the training split"):
        load_custom(tmp_path)


@pytest.mark.parametrize(("train", "test"), [("TrainSet", "TestSet"), ("train", "eval"), ("seg_train", "seg_test")])
def test_sibling_of_split_directories_is_not_a_class(tmp_path, train, test):
    write_classes(tmp_path, {f"{train}/a": 3, f"{train}/b": 3, f"{test}/a": 1, f"{test}/b": 1, "to_predict": 3})
    dataset = load_custom(tmp_path)
    assert dataset.class_names == ("a", "b")
    assert sorted(dataset.test["name"]) == [f"{test}/a/0.png", f"{test}/b/0.png"]
    assert "to_predict/0.png" in " ".join(dataset.notes)


@pytest.mark.parametrize("parent", ["train", "PetImages"])
def test_ambiguous_class_root_is_rejected(tmp_path, parent):
    write_classes(tmp_path, {f"{parent}/cat": 3, f"{parent}/dog": 3, "samples": 3})
    with pytest.raises(UserError, match=f"or the directories in {parent}: cat, dog"):
        load_custom(tmp_path)
    assert set(load_custom(tmp_path, labels="folders").class_names) == {parent, "samples"}


def test_metadata_table_does_not_conflict_with_class_directories(tmp_path):
    rows = [f"{name},author {index},CC0" for index, name in enumerate(write_classes(tmp_path, {"a": 3, "b": 3}))]
    (tmp_path / "credits.csv").write_text("\n".join(["file,author,licence", *rows]))
    assert load_custom(tmp_path).class_names == ("a", "b")


def test_directory_named_mask_can_be_a_class(tmp_path):
    write_classes(tmp_path, {"mask": 3, "no_mask": 3})
    assert load_custom(tmp_path).class_names == ("mask", "no_mask")
