"""Tests of `train.teacher`: the loss, the conversion of inputs, unlabeled files, leaks and resuming."""

import dataclasses
import gzip
import json
import os
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image
from scipy.special import log_softmax, softmax

import cnf_jax
from cnf_jax.data.dataset import TargetSpec
from cnf_jax.data.preprocessing import Preprocessing
from cnf_jax.errors import UserError
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.runtime.signals import RunInterrupted
from cnf_jax.tasks.registry import create_task
from cnf_jax.training.config import parse_config
from cnf_jax.training.distillation import create_distiller
from cnf_jax.training.optimizers import create_optimizer
from cnf_jax.training.step import create_train_steps, init_state, prepare_batch, prepare_distillation_batch
from cnf_jax.training.workdir import lock_workdir
from cnf_jax.zoo.serialization import serialize_model
from tests.helpers import (
    call_at_step,
    create_bar_dataset,
    create_bar_examples,
    create_random_variables,
    create_test_spec,
    create_tiny_config,
    prepare_test_experiment,
    run_python,
)

OPTIONS = {"layers": 2, "channels": 4, "scales": 2, "num_classes": 2}


def create_teacher(path=None, names=("row", "column"), shape=(4, 4, 1), seed=0):
    """Returns a classifier with random weights, and stores it at `path`."""
    preprocessing = Preprocessing(shape, "uint8", mean=(90.0,) * shape[-1], deviation=(70.0,) * shape[-1])
    spec = create_test_spec("fabric", OPTIONS, preprocessing, {"label": names})
    teacher = TrainedModel.from_variables(spec, create_random_variables(spec.model, shape, seed))
    if path:
        path.write_bytes(serialize_model(teacher))
    return teacher


def write_images(directory, images, names=None):
    directory.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        Image.fromarray(image.squeeze()).save(directory / f"{names[index] if names else index}.png")
    return directory


def write_class_directories(directory, count=40):
    examples = create_bar_examples(count, seed=0)
    for label, name in enumerate(("row", "column")):
        write_images(directory / name, examples["input"][examples["label"] == label])
    return directory


def create_config(teacher, data=None, **train):
    data = {"data": {"name": "custom", **data}} if data else {}
    return create_tiny_config(train={"teacher": teacher and str(teacher), **train}, **data)


def compute_kl_divergence(logits, probabilities, temperature):
    targets = probabilities ** (1 / temperature)
    targets /= targets.sum(-1, keepdims=True)
    return temperature**2 * (targets * (np.log(targets) - log_softmax(logits / temperature, -1))).sum(-1)


@pytest.mark.parametrize(
    "target, shape", [(("label", "classification"), (5, 3)), (("mask", "segmentation"), (2, 4, 3))]
)
def test_class_losses_match_numpy(target, shape):
    logits, teacher_logits = np.random.RandomState(0).normal(0, 3, (2, *shape)).astype(np.float32)
    task, probabilities = create_task(TargetSpec(*target, ("a", "b", "c"))), softmax(teacher_logits, -1)
    actual = jax.jit(task.compute_distillation_losses, static_argnums=2)(logits, probabilities, 3.0)
    np.testing.assert_allclose(actual, compute_kl_divergence(logits, probabilities, 3.0), atol=1e-4)


def test_regression_loss_is_standardized():
    spec = TargetSpec("label", "regression", ("a", "b"), {"mean": [10, 0], "std": [2, 100]})
    task = create_task(spec, {"loss": {"name": "squared_error"}})
    losses = task.compute_distillation_losses(np.float32([[1, 1]]), np.float32([[16, 200]]), 2.0)
    np.testing.assert_allclose(losses, [(2**2 + 1**2) / 2])


@pytest.mark.slow
@pytest.mark.parametrize("accumulate", [1, 2])
def test_step_loss_matches_numpy(tmp_path, accumulate):
    """The teacher has other channels, another normalization and the reverse class order."""
    teacher = create_teacher(path := tmp_path / "teacher.safetensors", ("Column", "Row"), (4, 4, 3))
    config = create_config(path, distill_weight=0.75, distill_temperature=3, accumulate=accumulate)
    config |= {"loss": {"label_smoothing": 0}, "model": config["model"] | {"norm": "none"}}
    experiment = prepare_test_experiment(config, create_bar_dataset(train=16))
    spec, examples = experiment.model_spec, dict(experiment.dataset.train)
    optimizer = create_optimizer(experiment.config.optimizer, 10)
    state = init_state(spec, optimizer, 0)._replace(variables=create_random_variables(spec.model, spec.input_shape, 1))
    logits = np.asarray(spec.model.apply(state.variables, spec.preprocessing(examples["input"]), train=False))
    train_steps = create_train_steps(spec, optimizer, experiment.config, 10, distiller=experiment.distiller)
    _, metrics = train_steps(state, examples, np.arange(16)[None], 1, teacher.variables)

    teacher_probabilities = teacher.predict(examples["input"], precision="float32")
    teacher_loss = compute_kl_divergence(logits, teacher_probabilities[:, ::-1], 3).mean()
    label_loss = -log_softmax(logits, -1)[np.arange(16), examples["label"]].mean()
    assert teacher_loss > 0.01
    np.testing.assert_allclose(metrics[0, 0], 0.25 * label_loss + 0.75 * teacher_loss, rtol=1e-4)


def test_inputs_are_converted_like_files():
    teacher, student = create_teacher(shape=(8, 8, 1)), create_teacher(shape=(4, 4, 3))
    images = np.random.RandomState(0).randint(256, size=(2, 4, 4, 3)).astype(np.uint8)
    actual = jax.jit(create_distiller(teacher, student, images).convert_inputs)(images.astype(np.float32))
    np.testing.assert_allclose(actual, list(map(teacher.file_intake.convert_array, images)), atol=1.01)


@pytest.mark.slow
def test_teacher_gets_the_augmented_batch_before_downsampling():
    student, key = create_teacher(shape=(8, 8, 1)), jax.random.key(0)
    config = parse_config({"augment": {"flip": True, "preset": "photos"}})
    raw = {name: create_bar_examples(6, 0, size=8)[name] for name in ("input", "label")}
    expected = np.asarray(prepare_batch(student, config, key, raw)["input"])
    student = dataclasses.replace(student, preprocessing=dataclasses.replace(student.preprocessing, downsample=2))
    batch, teacher_inputs = prepare_distillation_batch(student, config, key, raw)
    np.testing.assert_allclose(teacher_inputs, 70 * expected + 90, atol=1e-3)
    np.testing.assert_allclose(batch["input"], expected.reshape(6, 4, 2, 4, 2, 1).mean((2, 4)), atol=1e-5)


@pytest.mark.parametrize(
    "teacher_options, changes, message",
    [
        ({"names": ("row", "dot")}, {}, "Only in the data: column. Only in the teacher: dot"),
        ({"shape": (4, 4, 2)}, {}, "takes 2-D inputs with 2 channel"),
        ({}, {"teacher": "missing"}, "Cannot use train.teacher. There is no model"),
        ({}, {"distill_weight": 2}, "train.distill_weight must be a fraction"),
        ({}, {"distill_temperature": 0}, "train.distill_temperature must be from"),
    ],
)
def test_invalid_teacher_is_refused(tmp_path, teacher_options, changes, message):
    create_teacher(path := tmp_path / "teacher.safetensors", **teacher_options)
    with pytest.raises(UserError, match=message):
        prepare_test_experiment(create_config(**{"teacher": path} | changes), create_bar_dataset())


def test_unlabeled_directory_requires_a_teacher():
    with pytest.raises(UserError, match=r"Set train\.teacher"):
        parse_config({"data": {"unlabeled_dir": "files"}})


@pytest.mark.parametrize("memory_mib", [0, 64])
def test_unlabeled_files_extend_only_the_training_split(tmp_path, memory_mib):
    teacher = create_teacher(path := tmp_path / "teacher.safetensors")
    labeled, images = write_class_directories(tmp_path / "labeled"), create_bar_examples(9, seed=5)["input"]
    shutil.copytree(labeled, write_images(tmp_path / "unlabeled", images) / "copies")
    data = {"dir": labeled, "memory_mib": memory_mib}
    plain = prepare_test_experiment(create_config(None, data)).dataset
    experiment = prepare_test_experiment(create_config(path, data | {"unlabeled_dir": tmp_path / "unlabeled"}))
    dataset, labeled_count = experiment.dataset, len(plain.train["input"])
    assert list(dataset.test["name"]) == list(plain.test["name"])
    added = np.stack(list(dataset.train["input"][labeled_count:]))
    assert sorted(map(bytes, added)) == sorted(map(bytes, images))
    labels = [dataset.class_names[label] for label in dataset.train["label"][labeled_count:]]
    assert labels == [teacher.class_names[index] for index in teacher.predict(added).argmax(-1)]
    assert str(tmp_path) not in json.dumps(experiment.model_spec.config)


@pytest.mark.parametrize("changes", [{"split_seed": 1}, {"size": 8}])
def test_teacher_that_was_trained_on_held_out_files_is_refused(tmp_path, changes):
    data = {"dir": write_class_directories(tmp_path / "labeled")}
    experiment = prepare_test_experiment(create_config(None, data))
    spec, workdir = experiment.model_spec, tmp_path / "teacher"
    with lock_workdir(workdir, experiment.config, experiment.dataset):
        teacher = TrainedModel.from_variables(spec, create_random_variables(spec.model, spec.input_shape))
        (workdir / "model.safetensors").write_bytes(serialize_model(teacher))
    for index, path in enumerate(list(data["dir"].rglob("*.png"))):
        path.rename(path.with_name(f"renamed_{index}.png"))
    prepare_test_experiment(create_config(workdir, data))
    with pytest.raises(UserError, match=r"train\.teacher has used \d+ of the \d+ test examples"):
        prepare_test_experiment(create_config(workdir, data | changes))


@pytest.mark.slow
def test_resuming_is_exact_and_pruning_needs_no_teacher(tmp_path, monkeypatch):
    create_teacher(path := tmp_path / "teacher.safetensors")
    data = {"dir": write_images(tmp_path / "files", create_bar_examples(40, 0)["input"])}
    config = create_config(path, data, steps=8) | {"augment": {"shift": 1}}
    cnf_jax.train(config, tmp_path / "uninterrupted")
    call_at_step(monkeypatch, 4, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(RunInterrupted):
        cnf_jax.train(config, tmp_path / "resumed")

    config["train"]["teacher"] = path = shutil.move(path, tmp_path / "moved.safetensors")
    create_teacher(path, seed=1)
    with pytest.raises(UserError, match=r"train\.teacher is not the model that it was"):
        cnf_jax.train(config, tmp_path / "resumed")
    create_teacher(path)
    assert cnf_jax.train(config, tmp_path / "resumed")["resumed_from"] == 4
    path.unlink()
    expected, actual = (cnf_jax.load(tmp_path / name).variables for name in ("uninterrupted", "resumed"))
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
    result = cnf_jax.prune(tmp_path / "resumed", tmp_path / "pruned", path=1, by="strength")
    assert result["scored_against"] == "teacher"


@pytest.mark.slow
def test_several_devices_give_the_same_loss(tmp_path):
    create_teacher(path := tmp_path / "teacher.safetensors")
    config = create_config(path, {"dir": str(write_class_directories(tmp_path / "files"))}, steps=2, shard_weights=True)
    expected = cnf_jax.train(config, tmp_path / "one")
    code = f"import cnf_jax; cnf_jax.train({config!r}, {str(tmp_path / 'two')!r})"
    process = run_python("-c", code, XLA_FLAGS="--xla_force_host_platform_device_count=2", JAX_PLATFORMS="cpu")
    assert process.returncode == 0, process.stderr
    actual = json.loads((tmp_path / "two/result.json").read_text())
    assert len(actual["devices"]) == 2
    assert actual["test"]["loss"] == pytest.approx(expected["test"]["loss"], rel=1e-3)


@pytest.mark.slow
@pytest.mark.skipif("CNF_JAX_DATA" not in os.environ, reason="needs MNIST")
def test_student_learns_digits_from_unlabeled_files(tmp_path, capsys):
    directory = Path(os.environ["CNF_JAX_DATA"], "mnist")
    images, labels = (
        np.frombuffer(gzip.decompress((directory / f"t10k-{name}-ubyte.gz").read_bytes()), np.uint8, offset=offset)
        for name, offset in (("images-idx3", 16), ("labels-idx1", 8))
    )
    images = images.reshape(-1, 28, 28, 1)
    data = {"dir": write_images(tmp_path / "files", images[:400]), "downsample": 2}
    config = create_config("mnist_sparse", data, steps=60) | {"model": {"layers": 2, "channels": 16}}
    result = cnf_jax.train(config | {"evaluate": {"every_epochs": 10}}, tmp_path / "run")
    assert result["scored_against"] == "teacher" and "agreement with the teacher" in capsys.readouterr().out
    scores = cnf_jax.evaluate(cnf_jax.load(tmp_path / "run"), {"input": images[-500:], "label": labels[-500:]})
    assert scores["accuracy"] > 0.5  # by chance, 0.1


@pytest.mark.slow
def test_student_learns_masks_from_patches_of_unlabeled_files(tmp_path):
    cnf_jax.train(create_config(None), tmp_path / "teacher", create_bar_dataset(("mask",), size=8))
    write_images(tmp_path / "files", create_bar_examples(12, 7, size=16)["input"])
    write_images(tmp_path / "files", create_bar_examples(12, 8, size=12)["input"], "abcdefghijkl")
    config = create_config(tmp_path / "teacher", {"dir": tmp_path / "files"}, patch_size=12, steps=40, distill_weight=1)
    cnf_jax.train(config | {"evaluate": {"every_epochs": 40}}, tmp_path / "run")
    assert cnf_jax.evaluate(cnf_jax.load(tmp_path / "run"), create_bar_examples(20, 9, size=12))["dice"] > 0.9


def create_square_examples(count, seed):
    random = np.random.RandomState(seed)
    images, corners = random.randint(60, size=(count, 32, 32, 1)).astype(np.uint8), random.randint(20, size=(count, 2))
    for image, (x, y) in zip(images, corners, strict=True):
        image[y : y + 12, x : x + 12] += 180
    return {"input": images, "boxes": np.column_stack([corners, corners + 12, np.zeros(count)])[:, None]}


@pytest.mark.slow
def test_student_learns_boxes_from_unlabeled_files(tmp_path):
    changes = {"model": {"layers": 2, "channels": 8, "scales": 2, "stride": 4}, "evaluate": {"every_epochs": 100}}
    dataset = cnf_jax.Dataset(create_square_examples(64, 0), create_square_examples(20, 1), class_names=("square",))
    cnf_jax.train(create_config(None, steps=150) | changes, tmp_path / "teacher", dataset)
    data = {"dir": write_images(tmp_path / "files", create_square_examples(80, 2)["input"])}
    cnf_jax.train(create_config(tmp_path / "teacher", data, steps=150) | changes, tmp_path / "run")
    assert cnf_jax.evaluate(cnf_jax.load(tmp_path / "run"), dataset.test)["map50"] > 0.8
    labeled = prepare_test_experiment(create_config(tmp_path / "teacher") | changes, dataset)
    assert len(labeled.dataset.train["boxes"]) == 2 * 64
