import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cnf_jax.data.columns import IGNORE
from cnf_jax.data.custom.config import CustomDataConfig
from cnf_jax.data.custom.loading import read_labeled_examples
from cnf_jax.errors import UserError
from tests.data.custom.helpers import (
    COLORS,
    assert_masks_equal,
    create_instance_mask,
    create_masks,
    create_palette_image,
    load_custom,
    write_pairs,
)

MASKS = create_masks(3, classes=3)
ENCODINGS = {
    "values": (lambda mask: mask, ["0", "1", "2"]),
    "palette": (create_palette_image, ["0", "1", "2"]),
    "colors": (COLORS.__getitem__, ["0,0,0", "0,200,0", "200,0,0"]),
    "palette colors": (create_palette_image, ["0,0,0", "0,200,0", "200,0,0"]),
}


def write_named_pairs(root, names, encoding_name="values"):
    encode, keys = ENCODINGS[encoding_name]
    rows = [f"{name},{key}" for name, key in zip(names, keys, strict=False)]
    (write_pairs(root, list(map(encode, MASKS))) / "classes.csv").write_text("\n".join(rows))
    return root


def read_masks(path, dataset, **options):
    arguments = dataset.intake, "segmentation", dataset.mask_class_names, CustomDataConfig(**options)
    return read_labeled_examples(path, *arguments)["mask"]


@pytest.mark.parametrize("encoding_name", ENCODINGS)
def test_ignore_label_accepts_a_name(tmp_path, encoding_name):
    write_named_pairs(tmp_path, ["sky", "facade", "road"], encoding_name)  # "facade" is also a hexadecimal color
    dataset, expected = load_custom(tmp_path, ignore_label="Facade"), np.take([0, IGNORE, 1], MASKS)
    assert dataset.mask_class_names == ("sky", "road")
    assert_masks_equal(dataset, expected)
    assert_array_equal(read_masks(tmp_path, dataset, ignore_label="Facade"), expected)
    with pytest.raises(UserError, match="one of the classes sky, facade, road"):
        load_custom(tmp_path, ignore_label="tree")


@pytest.mark.parametrize("encoding_name", ENCODINGS)
def test_evaluation_matches_classes_by_name(tmp_path, encoding_name):
    dataset = load_custom(write_named_pairs(tmp_path / "a", ["background", "cat", "dog"]))
    path = write_named_pairs(tmp_path / "b", ["_background_", "Dog", "cat"], encoding_name)
    assert_array_equal(read_masks(path, dataset), np.take([0, 2, 1], MASKS))
    write_named_pairs(path, ["background", "fox", "cat"], encoding_name)
    with pytest.raises(UserError, match="the class 'fox', and the model has background, cat, dog"):
        read_masks(path, dataset)
    assert_array_equal(read_masks(path, dataset, ignore_label="fox"), np.take([0, IGNORE, 1], MASKS))


def test_value_ignored_in_training_may_be_a_class_of_other_data(tmp_path):
    dataset = load_custom(write_named_pairs(tmp_path / "a", ["sky", "road", "void"]), ignore_label=2)
    path = write_named_pairs(tmp_path / "b", ["sky", "sky", "road"])
    assert_array_equal(read_masks(path, dataset, ignore_label=2), np.take([0, 0, 1], MASKS))


@pytest.mark.parametrize("encoding_name", ["values", "colors"])
def test_names_do_not_affect_a_model_without_names(tmp_path, encoding_name):
    unnamed = load_custom(write_named_pairs(tmp_path, [], encoding_name))
    named = load_custom(write_named_pairs(tmp_path, ["sky", "road", "car"], encoding_name))
    assert named.intake == unnamed.intake
    assert_array_equal(read_masks(tmp_path, unnamed), MASKS)


def test_repeated_names_are_distinguished_by_value(tmp_path):
    dataset = load_custom(write_named_pairs(tmp_path, ["sky", "car", "car"]))
    assert dataset.mask_class_names == ("sky", "car (1)", "car (2)")
    assert_array_equal(read_masks(tmp_path, dataset), MASKS)


def test_only_an_undeclared_255_is_void(tmp_path):
    write_pairs(tmp_path, np.uint8([0, 90, 255])[MASKS])
    (tmp_path / "classes.csv").write_text("0,sky\n90,car")
    assert_masks_equal(load_custom(tmp_path), np.take([0, 1, IGNORE], MASKS))
    write_pairs(tmp_path, np.uint8([0, 1, 255])[MASKS])
    (tmp_path / "classes.csv").write_text("0,sky\n1,car\n255,road")
    assert load_custom(tmp_path).mask_class_names == ("sky", "car", "road")


def test_incomplete_legend_is_not_used(tmp_path):
    dataset = load_custom(write_named_pairs(tmp_path, ["cat", "dog"]))
    assert dataset.mask_class_names == ("0", "1", "2")
    assert any("lacks the value(s) 2" in note for note in dataset.notes)


def test_declared_values_are_not_instance_ids(tmp_path):
    write_pairs(tmp_path, [create_instance_mask(count) for count in (3, 6, 9)])
    with pytest.raises(UserError, match="instance ids"):
        load_custom(tmp_path)
    (tmp_path / "class_names.txt").write_text("\n".join(["background", *"abcdefghi"]))
    assert load_custom(tmp_path).mask_class_names == ("background", *"abcdefghi")
