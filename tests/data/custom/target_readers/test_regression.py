import numpy as np
import pytest

from cnf_jax.configs.overrides import apply_overrides
from cnf_jax.configs.registry import get_config
from cnf_jax.data.custom.config import CustomDataConfig
from cnf_jax.data.custom.loading import read_labeled_examples
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.errors import UserError
from cnf_jax.tasks.targets import prepare_targets
from cnf_jax.training.config import parse_config
from tests.data.custom.helpers import get_column_by_name, load_custom, write_classes, write_table
from tests.data.files import create_random_bytes

AGES = [20.5 + 3 * index for index in range(8)]
ROWS = [f"{age},{2 * age}" for age in AGES]


def get_values(dataset):
    """Returns the targets in the order of the file or row names."""
    return [value.tolist() for _, value in sorted(get_column_by_name(dataset, "label").items())]


def test_continuous_column_is_inferred_unless_the_task_is_classification(tmp_path):
    write_table(tmp_path, AGES, "file,Age (y)")
    dataset = load_custom(tmp_path)
    assert (get_values(dataset), dataset.value_names, dataset.class_names) == (AGES, ("Age (y)",), ())
    assert dataset.train["label"].dtype == np.float32
    assert "data.task=classification" in " ".join(dataset.notes)
    write_table(tmp_path, AGES[:4] * 2)
    assert load_custom(tmp_path, task="classification").class_names == tuple(map(str, AGES[:4]))


@pytest.mark.parametrize("label_column", ["weight, age", ("Weight", "AGE"), ["weight", "age"]])
def test_several_columns_are_selected_in_order(tmp_path, label_column):
    write_table(tmp_path, ROWS, "file,Age,Weight")
    dataset = load_custom(tmp_path, label_column=label_column)
    assert (dataset.value_names, get_values(dataset)) == (("Weight", "Age"), [[2 * age, age] for age in AGES])


def test_title_with_a_comma_is_one_column(tmp_path):
    write_table(tmp_path, ROWS, 'file,age,"weight, kg"')
    assert load_custom(tmp_path, label_column="weight, kg", task="regression").value_names == ("weight, kg",)


def test_explicit_task_selects_the_numeric_column_over_directories_and_classes(tmp_path):
    write_table(tmp_path, [f"oak,{age}" for age in AGES], "file,species,age", image_directories=("a", "b"))
    assert get_values(load_custom(tmp_path, task="regression")) == AGES


def test_missing_and_ignored_cells_are_skipped(tmp_path):
    write_table(tmp_path, [*(f"{age} kg" for age in AGES[:6]), "", "NA", "-999.000", "#N/A"])
    dataset = load_custom(tmp_path, task="regression", ignore_label=-999)
    assert get_values(dataset) == AGES[:6]
    assert all(f"images/{index}.png" in " ".join(dataset.notes) for index in range(6, 10))


@pytest.mark.parametrize(
    ("override", "cell", "first_value"), [("-999", "-999.0", 0), ("-1", "-1", 0), ("'-0.5'", "-0.50", -1)]
)
def test_ignore_label_in_a_config_skips_a_value(tmp_path, override, cell, first_value):
    write_table(tmp_path, [first_value, *AGES, cell], "file,age")
    config = apply_overrides(get_config("custom"), {"data.dir": tmp_path, "data.ignore_label": override})
    data = parse_config(config).data
    dataset, _ = prepare_targets(load_custom(data.path, **data.get_reader_options()), data.task, data.ignore_label)
    assert get_values(dataset) == [first_value, *AGES]


def test_semicolon_table_has_decimal_commas(tmp_path):
    names = write_classes(tmp_path, {"images": 8})
    (tmp_path / "labels.csv").write_text("\n".join(f"{name};{index + 1},125 €" for index, name in enumerate(names)))
    dataset = load_custom(tmp_path)
    assert (dataset.value_names, get_values(dataset)) == (("value",), [index + 1.125 for index in range(8)])


@pytest.mark.parametrize(
    ("cells", "header", "options", "message"),
    [
        (ROWS, "file,age,weight", {}, "columns age, weight. Set data.label_column"),
        (ROWS, "file,age,weight", {"task": "regression"}, "columns age, weight. Set data.label_column"),
        (ROWS, "file,age,weight", {"label_column": "age,wieght"}, "Did you mean 'weight'"),
        (ROWS, "file,age,weight", {"label_column": "age,weight", "task": "classification"}, "names 2 columns"),
        ([*AGES, "old", "inf"], "file,age", {}, "(?s)Line 10 .*'old'.*Line 11 .*'inf'"),
        ([*AGES, "1e39"], "file,age", {}, "Line 10 .*finite float32"),
        (["950", '"1,234"'], "file,age", {"task": "regression"}, "Line 3 .*'1,234', which could be 1.234 or 1234"),
        (["1.5 kg", "2.5 kg", "900 g"], "file,mass", {}, "units of mass differ. Line 2 .*Line 4 .*'900 g'"),
        (["45%", "0.5"], "file,rate", {}, "units of rate differ"),
        (["20", "35", "50"], "file,age", {}, "3 classes among 3 examples.*data.task=regression"),
        (["2.5"] * 4, "file,age", {"task": "regression"}, "Every example has age=2.5"),
    ],
)
def test_invalid_targets_are_rejected(tmp_path, cells, header, options, message):
    write_table(tmp_path, cells, header)
    with pytest.raises(UserError, match=message):
        load_custom(tmp_path, **options)


def test_numeric_directories_require_the_task(tmp_path):
    write_classes(tmp_path, {"-1.5": 3, "20": 3})
    assert load_custom(tmp_path).class_names == ("-1.5", "20")
    assert get_values(load_custom(tmp_path, task="regression")) == [-1.5] * 3 + [20] * 3
    write_classes(tmp_path, {"other": 1}, seed=1)
    with pytest.raises(UserError, match="'other'; expected a finite"):
        load_custom(tmp_path, task="regression")


@pytest.mark.parametrize(
    ("arrays", "options", "value_names", "expected"),
    [
        ({"y": AGES}, {}, ("value",), AGES),
        ({"y": np.c_[AGES]}, {}, ("value",), AGES),
        ({"y": np.c_[AGES, AGES]}, {}, ("value_0", "value_1"), np.c_[AGES, AGES].tolist()),
        ({"y": [np.nan, -999, *AGES[2:]]}, {"ignore_label": -999}, ("value",), AGES[2:]),
        ({"y": range(8)}, {"task": "regression"}, ("value",), list(range(8))),
        ({"a": AGES, "b": range(8)}, {"label_column": "b,a"}, ("b", "a"), np.c_[range(8), AGES].tolist()),
    ],
)
def test_npz_targets(tmp_path, arrays, options, value_names, expected):
    np.savez(tmp_path / "data.npz", x=create_random_bytes(8, 8, 8), **arrays)
    dataset = load_custom(tmp_path, **options)
    assert (dataset.value_names, get_values(dataset)) == (value_names, expected)


def test_npz_numbers_are_classes_if_requested(tmp_path):
    np.savez(tmp_path / "data.npz", x=create_random_bytes(8, 8, 8), y=[0.5, 1] * 4)
    assert load_custom(tmp_path, task="classification").class_names == ("0.5", "1")


def test_splits_are_stratified_by_quantile_and_do_not_leak(tmp_path):
    images = create_random_bytes(100, 8, 8)
    np.savez(tmp_path / "data.npz", x=[*images, *images], y=np.arange(200) % 100 + 20, patient=np.arange(200) % 50)
    dataset = load_custom(tmp_path)
    assert np.bincount(dataset.test["label"].astype(int) // 20 - 1).tolist() == [6] * 5
    assert sum(len(set(split["digest"])) for split in dataset.splits.values()) == 100
    grouped_splits = load_custom(tmp_path, groups="patient").splits.values()
    assert sum(len(set(split["label"] % 50)) for split in grouped_splits) == 50


def test_copies_of_a_single_input_are_rejected(tmp_path):
    np.savez(tmp_path / "data.npz", x=create_random_bytes(1, 8, 8).repeat(8, 0), y=AGES)
    with pytest.raises(UserError, match="copy of a training input"):
        load_custom(tmp_path)


def test_evaluation_matches_columns_to_the_model_by_name(tmp_path):
    write_table(tmp_path, ROWS, "file,Age,Weight")
    input_spec = InputSpec("image", 2, 3, "uint8", (6, 8))

    def read_values(value_names, label_column=None):
        config = CustomDataConfig(label_column=label_column)
        return read_labeled_examples(tmp_path, input_spec, "regression", value_names, config)["label"].tolist()

    assert read_values(("weight", "age")) == [[2 * age, age] for age in AGES]
    assert read_values(("weight", "age"), "age,weight") == [[2 * age, age] for age in AGES]
    assert read_values(("age",)) == read_values(("years",), "age") == AGES
    with pytest.raises(UserError, match="model's value 'height'"):
        read_values(("age", "height"))
    with pytest.raises(UserError, match="predicts age, height, but the data has Age, Weight"):
        read_values(("age", "height"), "age,weight")


def test_evaluation_rejects_a_single_column_of_another_name(tmp_path):
    write_table(tmp_path, list(map(str, AGES)), "file,Age")
    with pytest.raises(UserError, match=r"predicts .?weight"):
        read_labeled_examples(tmp_path, InputSpec("image", 2, 3, "uint8", (6, 8)), "regression", ("weight",))
