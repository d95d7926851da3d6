import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cnf_jax.data.custom.loading import read_labeled_examples
from cnf_jax.data.custom.target_readers import multilabel
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.errors import UserError
from cnf_jax.tasks.targets import prepare_targets
from tests.data.custom.helpers import get_column_by_name, load_custom, write_classes, write_table
from tests.data.files import create_random_bytes

TARGETS = [[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0], [0, 1, 1], [0, 0, 1], [1, 1, 1]]
NAMES = ("cat", "dog", "fox")
INPUT_SPEC = InputSpec("image", 2, 3, "uint8", (6, 8))


def get_targets(dataset):
    """Returns the targets in the order of the file or row names."""
    return [row.tolist() for _, row in sorted(get_column_by_name(dataset, "label").items())]


def format_flags(absent="0", present="1"):
    return [",".join((absent, present)[flag] for flag in row) for row in TARGETS]


def format_lists(format_list, names=NAMES):
    texts = (format_list([name for name, flag in zip(names, row, strict=True) if flag]) for row in TARGETS)
    return ['"' + text.replace('"', '""') + '"' for text in texts]


@pytest.mark.parametrize(
    ("absent", "present"), [("0", "1"), ("0.0", "1.0"), ("FALSE", "True"), ("no", "Yes"), ("", "X"), ("-1", "1")]
)
def test_multi_hot_columns_select_the_task(tmp_path, absent, present):
    write_table(tmp_path, format_flags(absent, present), "file,Cat,dog,fox")
    dataset, (target,) = prepare_targets(load_custom(tmp_path))
    assert (target.task_name, target.output_names) == ("multilabel", ("Cat", "dog", "fox"))
    assert get_targets(dataset) == TARGETS
    assert "the task is multilabel" in " ".join(dataset.notes)


@pytest.mark.parametrize(
    ("format_list", "names"),
    [
        ("; ".join, ("a, b", "hot dog", "x")),
        ("|".join, NAMES),
        (", ".join, ("cat", "hot dog", "x")),
        (" ".join, NAMES),
        (" ".join, ("2", "7", "10")),
        (repr, ("a;b", "hot dog", "it's")),
        (lambda labels: str(np.array(labels)), NAMES),
        (lambda labels: str(labels).replace("'", '"').replace("é", "\\u00e9"), ("café", "dog", "fox")),
        (lambda labels: str(list(map(int, labels))), ("2", "7", "10")),
    ],
)
def test_label_lists_select_the_task(tmp_path, format_list, names):
    write_table(tmp_path, format_lists(format_list, names), "image_name,tags")
    dataset = load_custom(tmp_path)
    assert (dataset.class_names, get_targets(dataset)) == (names, TARGETS)


@pytest.mark.parametrize(
    ("cells", "header", "options"),
    [
        ([f"{20 + index},{flags}" for index, flags in enumerate(format_flags())], "file,age,cat,dog,fox", {}),
        ([f"1,{flags}" for flags in format_flags()], "file,seen,cat,dog,fox", {"label_column": "cat,dog,fox"}),
        ([f"{cell},True,0" for cell in format_lists(" ".join)], "file,labels,is_valid,seen", {}),
        ([f'"{row}"' for row in TARGETS], "file,label", {}),
        (["No Finding", *format_lists(" ".join)[1:]], "file,label", {"ignore_label": "no finding"}),
        ([",", "cat,", "Cat,dog", ",dog", "fox,dog", "fox,", "cat;dog,fox"], "file,a,b", {"label_column": "a,b"}),
    ],
)
def test_explicit_task_selects_the_columns(tmp_path, cells, header, options):
    write_table(tmp_path, cells, header)
    assert get_targets(load_custom(tmp_path, task="multilabel", **options)) == TARGETS


def test_classes_are_in_header_order(tmp_path):
    write_table(tmp_path, [",x", "x,x", "x,"], "file,b,a")
    assert load_custom(tmp_path).class_names == ("b", "a")


def test_row_per_label_requires_the_task(tmp_path):
    names = list(write_classes(tmp_path, {"images": 4}))
    pairs = [(0, "dog"), (0, "hot dog"), (1, "dog"), (2, "hot dog"), (3, "")]
    (tmp_path / "a.csv").write_text("\n".join(["file,label", *(f"{names[index]},{label}" for index, label in pairs)]))
    with pytest.raises(UserError, match=r"data\.task=multilabel"):
        load_custom(tmp_path)
    assert get_targets(load_custom(tmp_path, task="multilabel")) == [[1, 1], [1, 0], [0, 1], [0, 0]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [[1, 1], [0, -1], [-1, 1], [1, 0]]), ({"ignore_label": 0}, [[1, 1], [-1, 0], [-1, 1], [1, -1]])],
)
def test_unknown_flags_are_ignored(tmp_path, options, expected):
    write_table(tmp_path, ["1,1", "0,-1", "NaN,1", "1,0", "?,NA"], "file,a,b")
    assert get_targets(load_custom(tmp_path, **options)) == expected


@pytest.mark.parametrize(
    ("cells", "header", "options", "message"),
    [
        (["orange", "juice", "orange juice", "tea", "milk", "water"], "file,label", {}, "data.task=multilabel"),
        (["a", "b", "a+b"], "file,label", {}, "data.task=multilabel"),
        (["a", "b", "a+b"], "file,label", {"task": "multilabel"}, "unknown separator"),
        (["1,0", "0,1", "0,0"], "file,a,b", {}, "data.task=multilabel"),
        (["1,0", "0,1", "1,1"], "file,a,b", {"task": "classification"}, "Line 4 .*data.task=multilabel"),
        (["1,0", "0,1", "1,1", "0,2"], "file,a,b", {"task": "multilabel"}, "Line 5 .*'2' for the class b"),
        (["a", "", "a"], "file,label", {"task": "multilabel"}, "at least two classes"),
    ],
)
def test_ambiguous_or_invalid_tables_are_rejected(tmp_path, cells, header, options, message):
    write_table(tmp_path, cells, header)
    with pytest.raises(UserError, match=message):
        load_custom(tmp_path, **options)


def test_selected_columns_of_signed_numbers_stay_regression(tmp_path):
    write_table(tmp_path, ["1,1", "0,-1", "-1,1", "1,0"] * 2, "file,a,b")
    assert load_custom(tmp_path, label_column="a,b").value_names == ("a", "b")


def test_target_count_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(multilabel, "_MAX_TARGET_COUNT", 20)
    write_table(tmp_path, format_lists(";".join))
    with pytest.raises(UserError, match="7 examples of 3 classes exceed the limit"):
        load_custom(tmp_path)


def test_test_rows_without_any_label_are_skipped(tmp_path):
    write_table(tmp_path, [*(f"{cell},train" for cell in format_lists(";".join)), ",test", ",test"], "file,label,split")
    assert get_targets(load_custom(tmp_path)) == TARGETS


@pytest.mark.parametrize("dtype", [np.uint8, bool, np.float32])
def test_multi_hot_arrays_select_the_task(tmp_path, dtype):
    labels = {"train": TARGETS, "val": TARGETS[:2], "test": np.eye(3)}  # only one split has a row of several labels
    arrays = {f"{split}_labels": np.array(rows, dtype) for split, rows in labels.items()}
    images = {f"{split}_images": create_random_bytes(len(rows), 6, 8, seed=len(rows)) for split, rows in labels.items()}
    np.savez(tmp_path / "chest.npz", **arrays, **images)
    dataset = load_custom(tmp_path / "chest.npz")
    assert dataset.class_names == ("0", "1", "2")
    for examples, expected in zip(dataset.splits.values(), labels.values(), strict=True):
        assert_array_equal(examples["label"], expected)


def test_splits_are_stratified_by_the_rarest_label(tmp_path):
    labels = np.zeros((100, 6), int)
    labels[:, 0], labels[np.arange(15), 1 + np.arange(15) // 3] = 1, 1
    np.savez(tmp_path / "a.npz", x=create_random_bytes(100, 4, 4), y=labels)
    assert [split["label"][:, 1:].sum(0).tolist() for split in load_custom(tmp_path).splits.values()] == [[1] * 5] * 3


@pytest.mark.parametrize(
    ("cells", "header", "expected"),
    [
        (["Hot Dog", "", "cat"], "file,tags", [[0, 1], [0, 0], [1, 0]]),
        (["x,1,", ",0,", "x,1,"], "file,hot dog,seen,cat", [[0, 1], [0, 0], [0, 1]]),
    ],
)
def test_evaluation_matches_the_classes_of_the_model(tmp_path, cells, header, expected):
    write_table(tmp_path, cells, header)
    assert read_labeled_examples(tmp_path, INPUT_SPEC, "multilabel", ("cat", "hot dog"))["label"].tolist() == expected


@pytest.mark.parametrize(
    ("cell", "header", "message"), [("cat;owl", "file,tags", "no class owl"), ("1,1", "file,cat,dog", "class fox")]
)
def test_evaluation_rejects_other_classes(tmp_path, cell, header, message):
    write_table(tmp_path, [cell] * 2, header)
    with pytest.raises(UserError, match=message):
        read_labeled_examples(tmp_path, INPUT_SPEC, "multilabel", NAMES)
