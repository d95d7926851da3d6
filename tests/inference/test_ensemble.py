"""`predict` with `mirror` and `ensemble`, in Python and on the command line."""

import csv
import dataclasses
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

import cnf_jax
from cnf_jax import UserError
from cnf_jax.cli.main import main
from cnf_jax.zoo.serialization import serialize_model
from tests.exporters.helpers import create_random_model
from tests.helpers import create_random_variables

OPTIONS = {"precision": "float32"}


def create_other_member(trained):
    variables = create_random_variables(trained.model, trained.input_shape, seed=1)
    return dataclasses.replace(trained, variables=jax.device_put(variables))


@pytest.mark.parametrize(("task", "size"), [("classification", (5, 6)), ("segmentation", (7, 11))])
def test_prediction_is_the_mean_over_members_and_mirror_images(task, size):
    members = [first := create_random_model(task=task), create_other_member(first)]
    images = np.random.RandomState(0).randint(256, size=(3, *size, 3)).astype(np.uint8)
    unmirrored = [member.predict(images, **OPTIONS) for member in members]
    mirrored = [member.predict(images[:, :, ::-1], **OPTIONS) for member in members]
    mirrored = [each[:, :, ::-1] for each in mirrored] if task == "segmentation" else mirrored
    assert np.abs(unmirrored[0] - unmirrored[1]).max() > 0.01 and np.abs(unmirrored[0] - mirrored[0]).max() > 1e-3

    actual = first.predict(images, mirror=True, ensemble=members[1:], **OPTIONS)
    np.testing.assert_allclose(actual, np.mean(unmirrored + mirrored, 0), atol=1e-5, strict=True)
    single = first.predict(images[1], ensemble=members[1:], **OPTIONS)
    np.testing.assert_allclose(single, np.mean(unmirrored, 0)[1], atol=1e-5, strict=True)
    streamed = list(first.predict_each(iter(images), mirror=True, **OPTIONS))
    np.testing.assert_allclose(streamed, (unmirrored[0] + mirrored[0]) / 2, atol=1e-5)


def test_members_must_have_the_same_outputs(finished_run):
    image, trained = np.zeros((5, 6, 3), np.uint8), create_random_model()
    with pytest.raises(UserError, match=r"An ensemble needs.*'cat'.*'row'"):
        trained.predict(image, ensemble=[cnf_jax.load(finished_run)])
    with pytest.raises(UserError, match="list of the models"):
        trained.predict(image, ensemble="runs/a")
    with pytest.raises(UserError, match="Boxes cannot be averaged"):
        cnf_jax.load("bccd_detector").predict(image, mirror=True)


def test_command_averages_the_runs_in_a_directory(finished_run, tmp_path, capsys):
    first = cnf_jax.load(finished_run)
    other, runs, files = create_other_member(first), tmp_path / "folds", [tmp_path / "bad.png", tmp_path / "a.png"]
    image = np.random.RandomState(0).randint(256, size=(4, 4)).astype(np.uint8)
    files[0].write_text("not an image")
    Image.fromarray(image).save(files[1])
    command = ["predict", str(runs), "--ensemble", "--mirror", *map(str, files), "--precision=float32"]

    shutil.copytree(finished_run, runs / "fold_0")
    assert main(command) == 1 and "contains 1 run(s)" in capsys.readouterr().err
    (shutil.copytree(finished_run, runs / "fold_1") / "model.safetensors").write_bytes(serialize_model(other))
    assert main(command) == 1  # for the unreadable file
    output = capsys.readouterr()
    assert all(str(runs / name) in output.err for name in ("fold_0", "fold_1"))
    (row,) = csv.DictReader(output.out.splitlines())
    expected = np.mean([member.predict(x, **OPTIONS) for member in (first, other) for x in (image, image[:, ::-1])], 0)
    assert row["file"].endswith("a.png") and float(row["p(row)"]) == pytest.approx(expected[0], abs=1e-5)
