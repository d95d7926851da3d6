import shutil
from collections import Counter

import numpy as np
import pytest

from cnf_jax.data.custom.config import CustomDataConfig
from cnf_jax.data.custom.splitting import assign_splits
from cnf_jax.errors import UserError
from tests.data.custom.helpers import load_custom, save_image, write_classes
from tests.data.files import create_random_bytes

LABELS = [0] * 100 + [1] * 20 + [2] * 3 + [3] * 2 + [4]


def get_splits(labels=LABELS, groups=None, source_splits=None, **options):
    count = len(labels)
    return np.array(
        assign_splits(source_splits or [None] * count, groups or range(count), labels, CustomDataConfig(**options))
    )


def test_each_class_is_split_proportionally():
    counts = Counter(zip(LABELS, get_splits(), strict=True))
    table = [[counts[label, split] for split in ("train", "validation", "test")] for label in range(5)]
    assert table == [[70, 15, 15], [14, 3, 3], [1, 1, 1], [1, 0, 1], [1, 0, 0]]


def test_splits_depend_on_the_seed_and_are_stable_under_additions():
    assert (get_splits() == get_splits()).all() and (get_splits() != get_splits(split_seed=1)).sum() > 20
    assert (get_splits([*LABELS, 0])[:-1] != get_splits()).sum() <= 2


@pytest.mark.parametrize("options", [{}, {"fold": 2}])
def test_groups_are_not_divided(options):
    groups = np.random.default_rng(0).integers(25, size=len(LABELS)).tolist()
    splits = get_splits(groups=groups, **options)
    assert len(set(zip(groups, splits, strict=True))) == len(set(groups)) and len(set(splits)) == 3


def test_each_example_is_held_out_once_per_split_across_folds():
    folds = np.array([get_splits(LABELS[:120], fold=fold) for fold in range(5)])
    for split in ("test", "validation"):
        assert ((folds == split).sum(0) == 1).all() and ((folds == split)[:, 100:].sum(1) == 4).all()
    assert all(
        {LABELS[row] for row in np.flatnonzero(get_splits(fold=fold) == "train")} == set(LABELS) for fold in range(5)
    )


def test_folds_preserve_the_source_test_split():
    source_splits = ["train"] * 15 + ["validation"] * 5 + ["test"] * 4
    folds = np.array([get_splits([0, 1] * 12, source_splits=source_splits, fold=fold) for fold in range(5)])
    assert (folds == "test").sum(0).tolist() == [0] * 20 + [5] * 4
    assert ((folds == "validation").sum(0)[:20] == 1).all()


def test_copies_share_a_split(tmp_path):
    for name in write_classes(tmp_path, {"a": 10, "b": 10}):
        shutil.copy(tmp_path / name, tmp_path / name.replace(".", " (copy)."))
    dataset = load_custom(tmp_path)
    assert [len({image.tobytes() for image in split["input"]}) for split in dataset.splits.values()] == [16, 2, 2]


def test_group_pattern_spans_classes(tmp_path):
    for index in range(24):
        save_image(
            tmp_path / f"train/{'ab'[index % 2]}/p{index // 4}_{index}.png", create_random_bytes(4, 4, seed=index)
        )
    dataset = load_custom(tmp_path, groups="^[^_]+")
    assert [len({name[8:10] for name in split["name"]}) for split in dataset.splits.values()] == [4, 1, 1]
    save_image(tmp_path / "test" / dataset.train["name"][0][6:], create_random_bytes(4, 4, seed=99))
    with pytest.raises(UserError, match="divide a group"):
        load_custom(tmp_path, groups="^[^_]+", validation_share=0)


@pytest.mark.parametrize("held_out", ["test", "val"])
def test_validation_comes_from_train_with_two_split_directories(tmp_path, held_out):
    write_classes(tmp_path, {"train/a": 7, "train/b": 7, f"{held_out}/a": 2, f"{held_out}/b": 2})
    directories = [{name.split("/")[0] for name in split["name"]} for split in load_custom(tmp_path).splits.values()]
    assert directories == [{"train"}, {"train"}, {held_out}]


def test_training_copy_of_a_test_image_is_skipped(tmp_path):
    write_classes(tmp_path, {"train/a": 4, "train/b": 4, "test/a": 1, "test/b": 1})
    shutil.copy(tmp_path / "test/a/0.png", tmp_path / "train/a/copy.png")
    dataset = load_custom(tmp_path, validation_share=0)
    assert (len(dataset.train["name"]), len(dataset.test["name"])) == (8, 2)
    assert "train/a/copy.png" in " ".join(dataset.notes)


def test_held_out_copy_of_the_only_training_image_is_skipped(tmp_path):
    write_classes(tmp_path, {"train/a": 1, "train/b": 4, "test/a": 1, "test/b": 1})
    shutil.copy(tmp_path / "train/a/0.png", tmp_path / "test/a/copy.png")
    dataset = load_custom(tmp_path, validation_share=0)
    assert (len(dataset.train["name"]), sorted(dataset.test["name"])) == (5, ["test/a/0.png", "test/b/0.png"])


def test_folds_without_validation(tmp_path):
    write_classes(tmp_path, {"a": 5, "b": 5})
    assert len(load_custom(tmp_path, fold=0, validation_share=0).train["name"]) == 8
