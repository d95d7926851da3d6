import csv
import dataclasses
import json
import signal

import jax
import numpy as np
import pytest
from PIL import Image
from sklearn import metrics

import cnf_jax
from cnf_jax.cli.main import main
from cnf_jax.exporters import predict_onnx
from cnf_jax.runtime.signals import RunInterrupted
from cnf_jax.tasks.losses import LossConfig
from cnf_jax.tasks.multilabel import Multilabel
from cnf_jax.tasks.targets import prepare_targets
from cnf_jax.tasks.thresholds import choose_thresholds
from tests.helpers import call_at_step, create_bar_dataset, create_tiny_config, prepare_test_experiment

NAMES = ("blue", "green", "red")
THRESHOLDS = [0.2, 0.5, 0.7]
TASK = Multilabel(cnf_jax.TargetSpec("label", "multilabel", NAMES, {"thresholds": THRESHOLDS}))


def create_examples(count, seed, size=8):
    """Returns noise images with a square in the color of each present class. Red is rare."""
    random = np.random.RandomState(seed)
    labels = random.rand(count, 3) < [0.5, 0.4, 0.15]
    images = random.randint(80, size=(count, size, size, 3)).astype(np.uint8)
    for index, class_index in zip(*np.nonzero(labels), strict=True):
        top, left = random.randint(1, size - 3, 2)
        images[index, top : top + 3, left : left + 3, 2 - class_index] = 255
    return {"input": images, "label": labels}


def create_dataset(**changes):
    splits = {"train": create_examples(64, 0), "test": create_examples(37, 1), "validation": create_examples(41, 2)}
    return cnf_jax.Dataset(**splits | {"class_names": NAMES} | changes)


def sample_predictions(count, seed, class_count=3, prior=0.3):
    """Returns calibrated probabilities and their targets."""
    random = np.random.RandomState(seed)
    targets = (random.rand(count, class_count) < prior).astype(np.int8)
    logits = np.log(prior / (1 - prior)) + 2 * (random.randn(count, class_count) + 2 * targets - 1)
    return (1 / (1 + np.exp(-logits))).astype(np.float32), targets


def compute_scores(probabilities, targets):
    names = ("micro_f1", "auc", "per_class")
    batches = (slice(7), slice(7, None))
    states = [TASK.collect_metric_states(names, probabilities[rows], {"label": targets[rows]}) for rows in batches]
    return {name: TASK.get_metric(name).compute_score([state[name] for state in states]) for name in states[0]}


def get_thresholds(workdir):
    return cnf_jax.load(workdir).targets[0].parameters["thresholds"]


def test_metrics_agree_with_scikit_learn():
    probabilities, targets = sample_predictions(60, 0)
    scores, predicted = compute_scores(probabilities, targets), probabilities >= np.array([THRESHOLDS])
    class_scores = [
        [row[key] for row in scores["per_class"].values()] for key in ("precision", "recall", "f1", "count")
    ]
    np.testing.assert_allclose(class_scores, metrics.precision_recall_fscore_support(targets, predicted))
    del scores["per_class"]
    assert scores == pytest.approx(
        {
            "mean_average_precision": metrics.average_precision_score(targets, probabilities),
            "f1": metrics.f1_score(targets, predicted, average="macro"),
            "micro_f1": metrics.f1_score(targets, predicted, average="micro"),
            "auc": metrics.roc_auc_score(targets, probabilities),
            "loss": metrics.log_loss(targets.ravel(), probabilities.ravel()),
        }
    )


def test_unknown_targets_and_absent_classes_are_not_scored():
    probabilities, targets = sample_predictions(60, 0)
    targets[:20, 0], targets[:, 1:], probabilities[:, 1] = -1, [0, -1], 0
    scores, known_targets = compute_scores(probabilities, targets), targets[20:, 0]
    expected = metrics.average_precision_score(known_targets, probabilities[20:, 0])
    assert scores["mean_average_precision"] == pytest.approx(expected)
    assert scores["f1"] == pytest.approx(metrics.f1_score(known_targets, probabilities[20:, 0] >= THRESHOLDS[0]))


def test_loss_is_binary_cross_entropy_of_the_known_targets():
    logits, targets = np.float32([[2, -1, 3]]), np.int8([[1, 0, -1]])
    loss, gradients = jax.value_and_grad(TASK.compute_loss)(logits, targets, LossConfig(TASK.loss_name), targets)
    assert loss == pytest.approx((np.log1p(np.exp(-2)) + np.log1p(np.exp(-1))) / 3)
    assert (np.sign(gradients) == [[-1, 1, 0]]).all()


def test_thresholds_generalize_better_than_the_default_and_the_exact_optimum():
    probabilities, targets = sample_predictions(80, 0, class_count=30, prior=0.04)
    test_probabilities, test_targets = sample_predictions(3000, 1, class_count=30, prior=0.04)
    exact_thresholds = []
    for column, class_targets in zip(probabilities.T, targets.T, strict=True):
        predicted = column[None] >= column[:, None]
        exact_thresholds.append(column[np.argmax(predicted @ class_targets / (predicted.sum(1) + class_targets.sum()))])
    chosen_f1, *other_f1s = (
        metrics.f1_score(test_targets, test_probabilities >= np.array(thresholds), average="macro")
        for thresholds in (choose_thresholds(probabilities, targets), exact_thresholds, 0.5)
    )
    assert chosen_f1 > max(other_f1s) + 0.02


def test_thresholds_separate_each_class_if_there_are_many_examples():
    targets = np.int8([[0, 0, 0], [1, 1, 0], [-1, -1, -1]] * 100)
    probabilities = np.float32([[0.01, 0.8, 0], [0.1, 0.99, 0], [1, 0, 1]] * 100)
    low, high, without_examples = choose_thresholds(probabilities, targets)
    assert 0.01 < low < 0.1 and 0.8 < high < 0.99 and 0 < without_examples < 1
    assert choose_thresholds(probabilities, 0 * targets) == [0.5] * 3


def test_example_table_has_the_most_errors_first():
    analysis = TASK.create_error_analysis(["correct", "worst", "unknown"])
    probabilities = np.float32([[0.3, 0.6, 0.6], [0.1, 0.9, 0.9], [0.9, 0.1, 0.1]])
    analysis.add_batch(slice(3), probabilities, np.int8([[1, 1, 0], [1, 0, 0], [-1, 0, 0]]))
    assert [row[:5] for row in analysis.create_example_table()[1:]] == [
        ["worst", "blue", "green;red", "blue", "green;red"],
        ["correct", "blue;green", "blue;green", "", ""],
        ["unknown", "", "blue", "", ""],
    ]


@pytest.mark.parametrize(
    ("dtype", "names", "expected"),
    [(bool, NAMES, "multilabel"), (float, NAMES, "multilabel"), (int, (), "multilabel"), (float, (), "regression")],
)
def test_task_is_inferred_from_arrays(dtype, names, expected):
    examples = create_examples(16, 0)
    examples["label"] = examples["label"].astype(dtype)
    assert prepare_targets(cnf_jax.Dataset(examples, examples, class_names=names))[1][0].task_name == expected


@pytest.mark.parametrize(
    ("labels", "task", "message"),
    [
        (np.eye(3, dtype=int), None, "data.task=multilabel"),
        (np.arange(3), "multilabel", "must have shape"),
        (np.ones((3, 2), int), None, "2 different names"),
        (np.ones((3, 3)) - 0.5 * np.eye(3), None, "label is 0.5"),
        (np.ones((3, 3), int) - 2 * np.eye(3, dtype=int), None, "No training label is 0"),
    ],
)
def test_invalid_arrays_are_rejected(labels, task, message):
    with pytest.raises(cnf_jax.UserError, match=message):
        prepare_targets(create_dataset(train=create_examples(3, 0) | {"label": labels}), task)


@pytest.mark.parametrize(
    ("changes", "create", "message"),
    [
        ({"evaluate": {"metrics": ("f1",)}}, create_bar_dataset, "is for multilabel"),
        ({"loss": {"name": "binary_cross_entropy"}}, create_bar_dataset, "is for data.task=multilabel"),
        ({"evaluate": {"metrics": ("mae",)}}, create_dataset, "does not apply to multilabel"),
    ],
)
def test_keys_of_other_tasks_are_rejected(changes, create, message):
    with pytest.raises(cnf_jax.UserError, match=message):
        prepare_test_experiment(create_tiny_config(**changes), create())


@pytest.mark.slow
def test_thresholds_follow_the_protocol_and_survive_resuming(tmp_path, monkeypatch):
    def train(name, protocol="holdout", dataset=None, **changes):
        config = create_tiny_config(train={"epochs": 4, "protocol": protocol, "keep": "last"}, **changes)
        return cnf_jax.train(config, tmp_path / name, dataset or dataset_with_validation)

    dataset_with_validation = create_dataset()
    result, validation = train("holdout"), dataset_with_validation.validation
    trained, thresholds = cnf_jax.load(tmp_path / "holdout"), get_thresholds(tmp_path / "holdout")
    probabilities = trained.predict(validation["input"], precision="float32")
    assert thresholds == choose_thresholds(probabilities, validation["label"]) != [0.5] * 3
    assert result["validation"] == cnf_jax.evaluate(trained, validation, precision="float32")

    other_test_data = dataclasses.replace(dataset_with_validation, test=create_examples(37, 9))
    call_at_step(monkeypatch, 8, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(RunInterrupted):
        train("refit", "refit", other_test_data)
    train("refit", "refit", other_test_data)
    assert get_thresholds(tmp_path / "refit") == thresholds

    train("merged", "merged", init_from=str(tmp_path / "holdout"))
    assert get_thresholds(tmp_path / "merged") == [0.5] * 3


@pytest.mark.slow
def test_commands_on_a_table_of_label_lists(tmp_path, capsys):
    def write_directory(name, count, seed):
        examples, directory = create_examples(count, seed), tmp_path / name
        directory.mkdir()
        for index, image in enumerate(examples["input"]):
            Image.fromarray(image).save(directory / f"{index}.png")
        rows = [f"{index},{' '.join(np.array(NAMES)[row])}" for index, row in enumerate(examples["label"])]
        (directory / "labels.csv").write_text("\n".join(["image_name,tags", *rows]))
        return directory

    def run_command(*arguments):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    data, new_data = write_directory("data", 240, 0), write_directory("new_data", 40, 1)
    run, pruned, report = (tmp_path / name for name in ("run", "pruned", "report"))
    overrides = ["--config.model.layers=2", "--config.model.channels=8", "--config.train.steps=150"]
    run_command("train", "--config=custom", f"--workdir={run}", f"--config.data.dir={data}", *overrides)
    scores = json.loads((run / "result.json").read_text())["test"]
    assert scores["mean_average_precision"] > 0.95 and scores["f1"] > 0.9

    run_command("prune", run, "--keep=0.7", "--by=strength", f"--workdir={pruned}", "--config.train.steps=5")
    assert get_thresholds(pruned) != get_thresholds(run)
    run_command("plot", pruned, "--format=png", "--only=confusion")
    assert (pruned / "plots/precision_recall.png").exists()
    scores = json.loads(run_command("evaluate", pruned, new_data, f"--output={report}"))
    assert scores["count"] == 40
    assert [row["threshold"] for row in scores["per_class"].values()] == get_thresholds(pruned)

    files = sorted(map(str, new_data.glob("*.png")))
    rows = list(csv.DictReader(run_command("predict", pruned, *files).splitlines()))
    for row in rows:
        pairs = zip(NAMES, get_thresholds(pruned), strict=True)
        assert row["labels"] == ";".join(name for name, threshold in pairs if float(row[f"p({name})"]) >= threshold)
    run_command("export", pruned, f"--output={tmp_path / 'model.onnx'}")
    predict_onnx.main(str(tmp_path / "model.onnx"), *files)
    printed_rows = [line.split("\t")[:2] for line in capsys.readouterr().out.splitlines()]
    assert printed_rows == [[row["file"], row["labels"]] for row in rows]
