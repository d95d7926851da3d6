import pytest

from cnf_jax.data.custom.label_validation import are_continuous, require_single_labels
from cnf_jax.errors import UserError
from tests.data.custom.helpers import get_labels_by_name, load_custom, write_table


@pytest.mark.parametrize(
    "labels",
    [
        ("a b", "b a", "c"),
        ("rust", "scab", "rust scab"),
        ("cat|dog", "dog|bird", "fish"),
        ("cat", "cat, dog", "bird"),
        ("['a']", "['a', 'b']", "['c']"),
        ("0", "1", "2", "0 2", "1 2"),
        ("a b", "a c", "b c"),
    ],
)
def test_label_lists_are_not_single_labels(labels):
    with pytest.raises(UserError, match=r"data\.task=multilabel"):
        require_single_labels(labels)


@pytest.mark.parametrize(
    ("header", "classes"),
    [
        ("file,label", ("dog", "hot dog", "golden retriever", "labrador retriever")),
        ("file,label", ("red car", "red bus", "blue car", "blue bus")),
        ("file,label", ("T-shirt/top", "Shirt", "Ankle boot")),
        ("file,label", ("0", "0.5", "1")),
        ("file,label", tuple(map(str, range(12)))),
        ("file,class_id", tuple(map(str, range(100, 220, 10)))),
    ],
)
def test_compound_names_and_class_ids_are_classes(tmp_path, header, classes):
    expected = write_table(tmp_path, classes * (5 if len(classes) < 5 else 2), header)
    assert get_labels_by_name(load_custom(tmp_path)) == expected


@pytest.mark.parametrize(
    ("labels", "column", "task"),
    [
        (("mask", "no mask"), "label", None),
        (("truck", "fire truck", "car", "police car", "bus"), "label", None),
        (tuple(map(str, range(12))), "fine_label", None),
        (("3+4", "4+3"), "label", "classification"),
    ],
)
def test_qualified_names_and_declared_classes_are_accepted(tmp_path, labels, column, task):
    expected = write_table(tmp_path, labels * 5, f"file,{column}")
    assert get_labels_by_name(load_custom(tmp_path, task=task, label_column=column)) == expected


@pytest.mark.parametrize(
    ("labels", "column"),
    [
        ([str(age) for age in range(20, 55)], "label"),
        ([str(count) for count in range(35)], "cell_count"),
        ([f"{index / 10:.1f}" for index in range(35)], "target"),
        ([f"{index},5 kg" for index in range(8)], ""),
        ([f"{index}%" for index in range(0, 100, 5)], "label"),
    ],
)
def test_continuous_labels_are_detected(labels, column):
    assert are_continuous(labels * 10, column)
