import csv
import json

import numpy as np
import onnxruntime
import pytest
import safetensors
from PIL import Image
from sklearn import metrics

import cnf_jax
from cnf_jax.cli.main import main
from tests.helpers import create_tiny_config, prepare_test_experiment

VALUE_NAMES = ("mass", "offset")


def create_examples(count, seed):
    """Returns 4×4 images whose two halves have random brightness, and two values of very different scales."""
    levels = np.random.RandomState(seed).randint(20, 236, (count, 2))
    images = np.repeat(levels, 8, axis=1).reshape(count, 4, 4, 1).astype(np.uint8)
    return {"input": images, "label": np.stack([5000 + 10.0 * levels[:, 0], -levels[:, 1] / 1000], axis=1)}


def create_dataset(**changes):
    splits = {"train": create_examples(96, 0), "test": create_examples(37, 1), "validation": create_examples(21, 2)}
    return cnf_jax.Dataset(**splits | {"value_names": VALUE_NAMES} | changes)


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("regression")
    cnf_jax.train(
        create_tiny_config(model={"channels": 8}, train={"epochs": 30, "keep": "best"}), directory, create_dataset()
    )
    return directory


def test_predictions_are_in_data_units_and_scores_match_scikit_learn(workdir):
    examples, scores = create_dataset().test, json.loads((workdir / "result.json").read_text())["test"]
    targets, predictions = examples["label"], cnf_jax.load(workdir).predict(examples["input"], precision="float32")
    assert list(scores)[:4] == ["count", "mae", "rmse", "r2"]
    assert scores["mae"] == pytest.approx(metrics.mean_absolute_error(targets, predictions), rel=1e-4)
    assert scores["rmse"] == pytest.approx(metrics.root_mean_squared_error(targets, predictions), rel=1e-4)
    assert scores["r2"] == pytest.approx(metrics.r2_score(targets, predictions), rel=1e-4)
    value_scores = [scores["per_value"][name]["r2"] for name in VALUE_NAMES]
    assert value_scores == pytest.approx(metrics.r2_score(targets, predictions, multioutput="raw_values"), rel=1e-4)
    assert min(value_scores) > 0.8


def test_best_weights_have_the_lowest_validation_error(workdir):
    rows = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    errors = [row["validation"]["mae"] for row in rows if "validation" in row]
    assert json.loads((workdir / "result.json").read_text())["validation"]["mae"] == min(errors) < errors[0]
    assert rows[-1]["mae"] < rows[0]["mae"] / 2


def test_only_models_with_other_tasks_need_format_4(workdir, finished_run):
    def read_version(directory):
        with safetensors.safe_open(directory / "model.safetensors", "numpy") as file:
            return json.loads(file.metadata()["cnf_jax"])["format_version"]

    assert (read_version(workdir), read_version(finished_run)) == (4, 3)


def test_export_matches_predict(workdir, tmp_path):
    inputs = create_dataset().test["input"]
    session = onnxruntime.InferenceSession(cnf_jax.export(workdir, tmp_path / "model.onnx"))
    (exported,) = session.run(["label_values"], {"input": inputs})
    np.testing.assert_allclose(exported, cnf_jax.load(workdir).predict(inputs, precision="float32"), rtol=1e-3)


def test_predict_command_writes_negative_values_as_numbers(workdir, tmp_path):
    image = create_dataset().test["input"][0]
    Image.fromarray(image[..., 0]).save(tmp_path / "a.png")
    output = tmp_path / "values.csv"
    assert main(["predict", str(workdir), str(tmp_path / "a.png"), f"--output={output}", "--precision=float32"]) == 0
    header, (_, *values) = csv.reader(output.read_text().splitlines())
    assert header == ["file", *VALUE_NAMES]
    np.testing.assert_allclose(
        list(map(float, values)), cnf_jax.load(workdir).predict(image, precision="float32"), 1e-4
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"evaluate": {"metrics": ("auc",)}}, "'auc' does not apply to regression"),
        ({"evaluate": {"best_by": "per_value"}}, "one number"),
        ({"loss": {"class_weights": "balanced"}}, "loss.class_weights does not apply to regression"),
        ({"data": {"task": "segmentation"}}, "needs a mask"),
        ({"data": {"task": "regresion"}}, "Did you mean 'regression'"),
        ({"model": {"task": "regression"}}, "data.task"),
    ],
)
def test_keys_of_other_tasks_are_refused(tmp_path, changes, message):
    with pytest.raises(cnf_jax.UserError, match=message):
        cnf_jax.train(create_tiny_config(**changes), tmp_path / "run", create_dataset())
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("labels", "message"), [(np.full((21, 2), np.nan), "NaN"), (np.zeros(21), r"shape \(21, 2\)")])
def test_invalid_targets_are_refused(tmp_path, labels, message):
    dataset = create_dataset(validation=create_examples(21, 2) | {"label": labels})
    with pytest.raises(cnf_jax.UserError, match=f"validation labels.*{message}"):
        cnf_jax.train(create_tiny_config(), tmp_path, dataset)


@pytest.mark.parametrize("names", ["ab", ("a", "a"), ("a",)])
def test_invalid_value_names_are_refused(tmp_path, names):
    with pytest.raises(cnf_jax.UserError, match="2 different name"):
        cnf_jax.train(create_tiny_config(), tmp_path, create_dataset(value_names=names))


def test_values_and_masks_need_a_task(tmp_path):
    examples = create_examples(16, 0) | {"mask": np.zeros((16, 4, 4), int)}
    with pytest.raises(cnf_jax.UserError, match="both regression and segmentation"):
        cnf_jax.train(create_tiny_config(), tmp_path, cnf_jax.Dataset(examples, examples, mask_class_names=("a", "b")))


@pytest.mark.parametrize(("factor", "is_inherited"), [(1.1, True), (100, False), (1e-3, False)])
def test_fine_tuning_keeps_head_and_standardization_only_on_a_similar_scale(workdir, factor, is_inherited):
    examples = create_examples(32, 3)
    dataset = create_dataset(train=examples | {"label": factor * examples["label"]})
    experiment = prepare_test_experiment({"init_from": str(workdir)}, dataset)
    assert ("params/label_head/kernel" in experiment.inherited_weights) == is_inherited
    assert (experiment.model_spec.targets == cnf_jax.load(workdir).targets) == is_inherited


def test_float_labels_with_class_names_are_not_regression(tmp_path):
    with pytest.raises(cnf_jax.UserError, match="must be integers"):
        cnf_jax.train(create_tiny_config(), tmp_path, create_dataset(value_names=(), class_names=("a", "b")))


@pytest.mark.slow
def test_commands_on_a_table_of_one_value(tmp_path, capsys):
    def write_directory(name, count, seed):
        examples, directory = create_examples(count, seed), tmp_path / name
        directory.mkdir()
        for index, image in enumerate(examples["input"]):
            Image.fromarray(image[..., 0]).save(directory / f"{index}.png")
        rows = [f"{index}.png,{mass + 0.5}" for index, (mass, _) in enumerate(examples["label"])]
        (directory / "labels.csv").write_text("\n".join(["file,mass", *rows]))
        return directory

    data, new_data = write_directory("data", 120, 0), write_directory("new_data", 20, 1)
    run, pruned, report = (tmp_path / name for name in ("run", "pruned", "report"))
    overrides = [f"--config.data.dir={data}", "--config.model.channels=8", "--config.train.steps=200"]
    assert main(["train", "--config=custom", f"--workdir={run}", *overrides]) == 0
    assert cnf_jax.load(run).predict(np.zeros((3, 4, 4), np.uint8)).shape == (3,)
    assert main(["prune", str(run), "--keep=0.5", f"--workdir={pruned}"]) == 0
    assert main(["plot", str(pruned), "--format=png"]) == 0
    assert {"curves.png", "predicted_against_true.png"} <= {path.name for path in (pruned / "plots").iterdir()}
    capsys.readouterr()
    assert main(["evaluate", str(pruned), str(new_data), f"--output={report}"]) == 0
    assert json.loads(capsys.readouterr().out)["r2"] > 0.8
    rows = list(csv.DictReader((report / "mistakes.csv").read_text().splitlines()))
    errors = [abs(float(row["true(mass)"]) - float(row["predicted(mass)"])) for row in rows]
    assert errors == sorted(errors, reverse=True)
    assert main(["export", str(pruned), f"--output={tmp_path / 'model.onnx'}"]) == 0
