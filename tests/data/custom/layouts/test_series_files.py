"""Series in .ts files, tables and arrays: loading, evaluation, and the examples that `predict` lists."""

import csv
import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cnf_jax.data.custom import recordings
from cnf_jax.data.custom.loading import read_labeled_examples
from cnf_jax.data.custom.prediction_inputs import list_examples, list_inputs
from cnf_jax.data.formats import numeric_table
from cnf_jax.data.formats.ts_file import read_ts_file
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.errors import UserError
from tests.data.custom.helpers import get_column_by_name, get_labels_by_name, load_custom, write_classes

VALUES = np.random.default_rng(0).normal(size=(12, 20, 3)).round(3).astype(np.float32)  # [series, length, channels]
ROWS = VALUES[..., 0]
LABELS = ["run", "Walk"] * 6
INDICES = [1, 2] * 6
TS_HEADER = "# comment\n@problemName A\n@classLabel true run Walk\n@data\n"


def write_text(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding)
    return path


def format_rows(rows, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


def write_ts(path, values, labels=LABELS, header=TS_HEADER):
    rows = ([*format_rows(series.T).split(), label] for series, label in zip(values, labels, strict=False))
    return write_text(path, header + format_rows(rows, ":"))


def write_ucr(path, rows, delimiter="\t"):
    return write_text(path, format_rows(([label, *row] for label, row in zip(INDICES, rows, strict=False)), delimiter))


def write_recordings(directory, format_recording, pattern="{label}/{index}.csv"):
    names = [pattern.format(label=label, index=index) for index, label in enumerate(LABELS)]
    for name, values in zip(names, VALUES, strict=True):
        write_text(directory / name, format_recording(pd.DataFrame(values, columns=list("xyz"))))
    return names


def assert_examples(dataset, names, expected_values, expected_labels):
    inputs = get_column_by_name(dataset, "input")
    assert_array_equal([inputs[name] for name in names], expected_values)
    assert get_labels_by_name(dataset) == dict(zip(names, map(str, expected_labels), strict=False))


def list_row_names(name, count=12):
    return [f"{name}[{index}]" for index in range(count)]


def read_prediction_inputs(path, input_spec):
    examples = list_examples(list_inputs([path], pytest.fail, input_spec), input_spec, pytest.fail)
    return {name: input_spec.read(source) for source, name in examples}


def test_ts_splits_are_kept_and_other_formats_of_a_split_are_skipped(tmp_path):
    write_ts(tmp_path / "A_TRAIN.ts", VALUES[:8])
    write_ts(tmp_path / "A_TEST.TS", VALUES[8:], header=TS_HEADER.upper())
    write_ucr(tmp_path / "A_TRAIN.tsv", ROWS[:8])
    dataset = load_custom(tmp_path)
    assert_examples(dataset, list_row_names("A_TRAIN.ts", 8) + list_row_names("A_TEST.TS", 4), VALUES, LABELS)
    assert_array_equal(dataset.test["input"], VALUES[8:])
    assert len(read_prediction_inputs(tmp_path, dataset.intake)) == 12


@pytest.mark.parametrize(
    ("header", "line", "expected"),
    [
        ("@classLabel true a", "?,1,NaN,3,?:5,6,7,8,?:a", [[1, 5], [1, 6], [2, 7], [3, 8]]),
        ("@classLabel false", "1, 2:3,4e0", [[1, 3], [2, 4]]),
        ("@timeStamps true\n@targetLabel true", "(2007-01-01 00:00:00,-1),(2007-01-01 00:01:00,2):0.5", [[-1], [2]]),
        ("@timeStamps true\n@classLabel false", "(0,1),(1,?),(2,3):(0,4),(1,5),(2,6)", [[1, 4], [2, 5], [3, 6]]),
    ],
)
def test_ts_line_formats(tmp_path, header, line, expected):
    (series,) = read_ts_file(write_text(tmp_path / "a.ts", f"% comment\n{header}\n@data\n\n{line}\n")).series
    assert_array_equal(series(), expected)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("1,2:run\n1,2", "line 6 is invalid: it does not end with a colon and a label"),
        ("1,2:run\n1,2:3,4:run", "has 2 channel"),
        ("1,2:3:run", "channels have 1 to 2 values"),
        ("1,x:run", "line 5 is invalid.*'x'"),
        ("?,?:run", r"a.ts\[0\]: it has a channel without any value"),
        ("", "no series after @data"),
    ],
)
def test_invalid_ts_is_rejected(tmp_path, lines, message):
    with pytest.raises(UserError, match=message):
        load_custom(write_text(tmp_path / "a.ts", TS_HEADER + lines))


def test_test_split_stays_whole_if_it_has_copies_of_training_series(tmp_path):
    header = "@targetlabel true\n@data\n"
    write_ts(tmp_path / "A_TRAIN.ts", VALUES, range(12), header)
    write_ts(tmp_path / "A_TEST.ts", VALUES[[0, 0, 1, 2, 3, 4, 5, 6]], range(8), header)
    dataset = load_custom(tmp_path)
    assert dataset.test["label"].tolist() == list(range(8))
    assert sorted([*dataset.train["label"], *dataset.splits["validation"]["label"]]) == [7, 8, 9, 10, 11]
    assert dataset.value_names == ("value",)


def test_unequal_lengths_are_resampled_alike_for_training_and_prediction(tmp_path):
    lengths = [2, 3, 4, 4, 4, 4, 4, 4, 4, 4, 5, 20]
    path = write_ts(tmp_path / "a.ts", [values[:length] for values, length in zip(VALUES, lengths, strict=True)])
    dataset = load_custom(path)
    inputs = get_column_by_name(dataset, "input")
    assert_allclose(inputs["a.ts[11]"], VALUES[11].reshape(4, 5, 3).mean(1), atol=1e-6)
    assert_array_equal(inputs["a.ts[0]"][[0, -1]], VALUES[0, :2])
    assert_array_equal(
        list(read_prediction_inputs(path, dataset.intake).values()), [inputs[x] for x in list_row_names("a.ts")]
    )
    assert any("2 to 20 samples" in note for note in dataset.notes)


def test_directory_of_data_sets_lists_them(tmp_path):
    write_ts(tmp_path / "A/A_TRAIN.ts", VALUES)
    for split in ("TRAIN", "TEST"):
        write_ucr(tmp_path / f"B/B_{split}.tsv", ROWS)
    with pytest.raises(UserError, match=r"2 data sets of series: A, B\. Set data\.dir"):
        load_custom(tmp_path)


def test_typescript_and_video_files_are_not_series(tmp_path):
    write_classes(tmp_path, {"a": 3, "b": 3})
    write_text(tmp_path / "app.ts", "@Component({})\nclass App {}\n")
    (tmp_path / "video.ts").write_bytes(b"G@\x00\x10" + b"\xff" * 184)
    assert load_custom(tmp_path).class_names == ("a", "b")


@pytest.mark.parametrize(("name", "delimiter"), [("A_TRAIN.tsv", "\t"), ("A_TRAIN.txt", "  "), ("A_TRAIN.txt", ",")])
def test_ucr_tables_with_nan_padding(tmp_path, name, delimiter):
    path = write_ucr(tmp_path / name, np.pad(ROWS, [(0, 0), (0, 4)], constant_values=np.nan), delimiter)
    for dataset in map(load_custom, (tmp_path, path)):
        assert_examples(dataset, list_row_names(name), ROWS[..., None], INDICES)
    assert_array_equal(list(read_prediction_inputs(path, dataset.intake).values()), ROWS[..., None])


@pytest.mark.parametrize(
    ("title", "labels", "options"),
    [
        ("label", LABELS, {}),
        ("gesture", LABELS, {"sep": ";", "decimal": ","}),
        ("y", INDICES, {"index": False, "encoding": "utf-16"}),
        ("", INDICES, {"header": False}),
        (20, INDICES, {"index": False}),
    ],
)
def test_wide_tables(tmp_path, title, labels, options):
    frame, path = pd.DataFrame(ROWS), tmp_path / "beats.csv"
    frame[title] = labels
    frame.to_csv(path, **options)
    for dataset in map(load_custom, (tmp_path, path)):
        assert_examples(dataset, list_row_names("beats.csv"), ROWS[..., None], labels)
    assert_array_equal(list(read_prediction_inputs(path, dataset.intake).values()), ROWS[..., None])


def test_wide_table_with_targets_splits_and_groups(tmp_path):
    frame = pd.DataFrame(ROWS).add_prefix("t").assign(age=np.arange(12) + 0.5, site=np.arange(12) // 2)
    frame.assign(split=["train"] * 8 + ["test"] * 4).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(UserError, match="could be in the column age or site"):
        load_custom(tmp_path)
    dataset = load_custom(tmp_path, label_column="age", groups="site")
    assert_array_equal(dataset.test["input"][..., 0], ROWS[8:])
    assert len(dataset.splits["validation"]["label"]) == 2
    examples = read_labeled_examples(tmp_path, dataset.intake, "regression", dataset.value_names)
    assert examples["label"].tolist() == [8.5, 9.5, 10.5, 11.5]


def test_wide_table_whose_titles_are_wavelengths(tmp_path):
    frame = pd.DataFrame(ROWS, columns=np.arange(20) * 2.5 + 400).assign(moisture=np.arange(12) + 0.5)
    frame.to_csv(tmp_path / "a.csv", index=False)
    dataset = load_custom(tmp_path)
    assert dataset.value_names == ("moisture",)
    assert_array_equal(get_column_by_name(dataset, "input")["a.csv[0]"], VALUES[0, :, :1])


def test_column_that_may_be_a_label_is_never_predicted_as_a_sample(tmp_path):
    path = write_text(tmp_path / "a.csv", format_rows(ROWS))
    with pytest.raises(UserError, match="has no labels"):
        load_custom(path)
    errors = []
    assert not list_examples([(path, "a.csv")], InputSpec("array", 1, 1, "float32", (19,)), errors.append)
    assert "may be a label" in str(errors[0])


@pytest.mark.parametrize(
    "format_recording",
    [
        lambda frame: frame.to_csv(),
        lambda frame: frame.to_csv(header=False),
        lambda frame: frame.to_csv(header=False, index=False, sep="\t"),
        lambda frame: "Sensor 7\n\n" + frame.to_csv(index_label="Zeit", sep=";", decimal=","),
        lambda frame: frame.to_csv(index=False, decimal=",", quoting=csv.QUOTE_ALL),
        lambda frame: frame.assign(t=frame.index / 50, label=3).to_csv(index=False),
        lambda frame: frame.set_index(pd.date_range("2024-01-01", periods=20, freq="s")).to_csv(header=False),
        lambda frame: "# " + frame.to_csv(index=False),
        lambda frame: frame.T.to_csv(header=False, index=False),
    ],
)
def test_recordings_in_class_directories(tmp_path, format_recording):
    names = write_recordings(tmp_path, format_recording)
    dataset = load_custom(tmp_path)
    assert_examples(dataset, names, VALUES, LABELS)
    assert_array_equal(read_prediction_inputs(tmp_path / names[0], dataset.intake)["0.csv"], VALUES[0])


@pytest.mark.parametrize("header", ["", "volts\n"])
def test_recording_of_one_column_with_decimal_commas(tmp_path, header):
    def format_recording(frame):
        return header + frame["x"].to_csv(header=False, index=False, sep=";", decimal=",")

    names = write_recordings(tmp_path, format_recording)
    assert_examples(load_custom(tmp_path), names, VALUES[..., :1], LABELS)


@pytest.mark.parametrize(
    ("table_name", "pattern", "cell"),
    [
        ("labels.csv", "{index}.csv", "{}.csv"),
        ("overview.csv", "r{index}.csv", "r{}"),
        ("a.csv", "raw/{index}.csv", "{}"),
    ],
)
def test_recordings_named_by_a_label_table(tmp_path, table_name, pattern, cell):
    names = write_recordings(tmp_path, lambda frame: frame.to_csv(index_label="time"), pattern)
    rows = [(cell.format(index), label) for index, label in enumerate(LABELS)]
    path = write_text(tmp_path / table_name, format_rows([("recording", "label"), *rows]))
    for dataset in map(load_custom, (tmp_path, path)):
        assert_examples(dataset, names, VALUES, LABELS)
    assert read_prediction_inputs(tmp_path, dataset.intake).keys() == set(names)


def test_channels_are_matched_by_name_in_training_evaluation_and_prediction(tmp_path):
    names = write_recordings(tmp_path / "a", lambda frame: frame.to_csv())
    write_recordings(tmp_path / "b", lambda frame: frame[list("zxy")].rename(columns=str.upper).to_csv())
    (tmp_path / "a" / names[0]).write_text((tmp_path / "b" / names[0]).read_text())
    dataset = load_custom(tmp_path / "a")
    assert_examples(dataset, names, VALUES, LABELS)
    input_spec = InputSpec.from_json(dataset.intake.to_json())
    assert_array_equal(read_prediction_inputs(tmp_path / "b", input_spec)[names[3]], VALUES[3])
    examples = read_labeled_examples(tmp_path / "b", input_spec, "classification", ("walk", "run"))
    order = list(map(names.index, examples["name"]))
    assert_array_equal(examples["input"], VALUES[order])
    assert examples["label"].tolist() == [1 - index % 2 for index in order]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y\n1,2.5\n3,4\n", "0.csv: it has no numeric column z"),
        ("x,y,z\n1,2,3\n4,error,6\n7,8,9\n", "line 3 has 'error' in column 2"),
        ("x,y,z\n1,#DIV/0!,3\n4,5,6\n7,8,9\n", "line 2 has '#DIV/0!' in column 2"),
        ("x,y,z\n1,2,3,4\n", "header has 3 cell"),
        ("x,y,z\n", "0.csv: it has no rows of numbers"),
    ],
)
def test_invalid_recording_is_named(tmp_path, text, message):
    write_recordings(tmp_path, lambda frame: frame.to_csv(index=False))
    write_text(tmp_path / "run/0.csv", text)
    with pytest.raises(UserError, match=message):
        load_custom(tmp_path)


@pytest.mark.parametrize(("module", "limit"), [(numeric_table, "MAX_CELLS"), (recordings, "MAX_TOTAL_BYTES")])
def test_size_limits(tmp_path, monkeypatch, module, limit):
    write_recordings(tmp_path, lambda frame: frame.to_csv())
    monkeypatch.setattr(module, limit, 50)
    with pytest.raises(UserError, match="limit is"):
        load_custom(tmp_path)


@pytest.mark.parametrize("axes", ["length", "length, channels", "channels, length", "padded"])
def test_npy_stacks(tmp_path, axes):
    padded_values = np.pad(VALUES, [(0, 0), (0, 5), (0, 0)], constant_values=np.nan)
    stack = {"length": ROWS, "channels, length": VALUES.swapaxes(1, 2), "padded": padded_values}.get(axes, VALUES)
    expected = VALUES[..., :1] if axes == "length" else VALUES
    for split, rows in (("train", slice(8)), ("test", slice(8, 12))):
        np.save(tmp_path / f"X_{split}.npy", stack[rows])
        np.save(tmp_path / f"y_{split}.npy", LABELS[rows])
    dataset, names = load_custom(tmp_path), list_row_names("X_train.npy", 8) + list_row_names("X_test.npy", 4)
    assert_examples(dataset, names, expected, LABELS)
    assert_array_equal(dataset.test["input"], expected[8:])
    assert_examples(load_custom(tmp_path / "X_train.npy"), names[:8], expected[:8], LABELS)
    np.savez(tmp_path / "new.npz", x=stack, y=LABELS)
    inputs = read_prediction_inputs(tmp_path, dataset.intake)
    assert_array_equal([inputs.pop(name) for name in names + list_row_names("new.npz")], [*expected, *expected])
    assert not inputs


def test_npy_recordings_with_fewer_samples_than_channels(tmp_path):
    for index, (label, values) in enumerate(zip(LABELS, VALUES, strict=True)):
        (tmp_path / label).mkdir(exist_ok=True)
        np.save(tmp_path / f"{label}/{index}.npy", values if index else values[:2])
    dataset = load_custom(tmp_path, rank=1)
    assert_array_equal(get_column_by_name(dataset, "input")["run/0.npy"][[0, -1]], VALUES[0, :2])
    write_text(tmp_path / "labels.csv", "file,label\n0.npy,run\n")
    assert len(read_prediction_inputs(tmp_path, dataset.intake)) == 12


@pytest.mark.slow
def test_train_predict_and_evaluate_on_the_command_line(tmp_path):
    def run_command(*arguments):
        command = [sys.executable, "-m", "cnf_jax.cli", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    names = write_recordings(tmp_path / "a", lambda frame: frame[:7].to_csv())
    write_recordings(tmp_path / "b", lambda frame: frame[list("zxy")][:7].to_csv())
    ts_path, workdir = write_ts(tmp_path / "new.ts", VALUES[:, :7]), tmp_path / "run"
    overrides = {"data.dir": tmp_path / "a", "train.steps": 1, "model.layers": 2, "model.channels": 2}
    flags = [f"--config.{key}={value}" for key, value in overrides.items()]
    run_command("train", "--config=custom", f"--workdir={workdir}", *flags)
    table = pd.read_csv(io.StringIO(run_command("predict", workdir, tmp_path / "b", ts_path)), index_col="file")
    recording_rows = table.loc[[str(tmp_path / "b" / name) for name in names]]
    assert_allclose(recording_rows["p(run)"], table.loc[list_row_names(ts_path)]["p(run)"], atol=1e-5)
    new_path = write_ts(tmp_path / "other.ts", -VALUES)
    assert '"count": 12' in run_command("evaluate", workdir, new_path, f"--output={tmp_path / 'evaluation'}")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["ArrowHead", "BasicMotions", "Covid3Month", "GunPoint", "ItalyPowerDemand", "JapaneseVowels"]
)
def test_archive_files_agree_with_aeon(real_data, name):
    datasets = pytest.importorskip("aeon.datasets")
    path = real_data / "ucr_uea" / name / f"{name}_TEST.ts"
    expected_series, expected_labels = datasets.load_from_ts_file(str(path))
    for series, expected in zip(read_ts_file(path).series, expected_series, strict=True):
        assert_array_equal(series(), expected.T.astype(np.float32))
    dataset = load_custom(path.parent)
    if name == "Covid3Month":
        assert_array_equal(dataset.test["label"], expected_labels.astype(np.float32))
    else:
        assert [dataset.class_names[label].lower() for label in dataset.test["label"]] == list(expected_labels)
    for tsv_path in path.parent.glob("*.tsv"):
        inputs = get_column_by_name(load_custom(tsv_path), "input")
        expected = datasets.load_from_tsv_file(str(tsv_path))[0].swapaxes(1, 2)
        assert_allclose([inputs[row] for row in list_row_names(tsv_path.name, len(expected))], expected, rtol=1e-6)
