"""`cnf-jax plot`, `cnf_jax.plot` and `cnf_jax.compare`."""

import dataclasses
import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import cnf_jax
from cnf_jax.cli.main import main
from cnf_jax.data.registry import DATASETS, needs_download
from cnf_jax.zoo.serialization import serialize_model
from tests.helpers import create_bar_dataset, create_random_variables


@pytest.fixture
def workdir(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def replace_data_config(trained, **data):
    return dataclasses.replace(trained, config=trained.config | {"data": trained.config["data"] | data})


def test_plot_writes_figures_to_the_workdir(workdir, capsys):
    assert main(["plot", str(workdir)]) == 0
    names = {f"{name}.{suffix}" for name in ("fabric", "curves", "strengths") for suffix in ("png", "svg")}
    assert {path.name for path in (workdir / "plots").iterdir()} == names
    assert np.asarray(Image.open(workdir / "plots/fabric.png")).std() > 10
    assert "4×4" in ElementTree.parse(workdir / "plots/fabric.svg").getroot().itertext()
    assert "Skipped 'confusion'. The run was given its data as arrays" in capsys.readouterr().err


def test_unfinished_run_is_plotted_from_its_saved_state(workdir):
    rows = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    (workdir / "model.safetensors").rename(workdir / "unfinished.safetensors")
    with (workdir / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9')
    plots = cnf_jax.plot(workdir, formats=())
    assert list(plots.figures) == ["fabric", "curves", "strengths"]
    line = plots.figures["strengths"].axes[0].collections[0].get_segments()[0]
    expected_points = [[row["epoch"], row["strengths"]["layer_1/same_to_0"]] for row in rows if "strengths" in row]
    assert line.tolist() == expected_points and not plots.files
    (workdir / "unfinished.safetensors").unlink()
    assert "no weights yet" in cnf_jax.plot(workdir, formats=(), only="fabric").left_out["fabric"]


def test_plot_of_a_model_file_downloads_no_data(finished_run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    (tmp_path / "mine.safetensors").write_bytes(
        serialize_model(replace_data_config(cnf_jax.load(finished_run), name="mnist"))
    )
    assert main(["plot", "mine.safetensors", "--format=SVG"]) == 0
    captured = capsys.readouterr()
    assert captured.out == "mine_plots/fabric.svg\n" and not (tmp_path / "tfds").exists()
    assert "mnist is not on this machine" in captured.err and "workdir has its metrics.jsonl" in captured.err


@pytest.mark.parametrize("name", ["mnist", "cifar10", "cifar100", "tiny_imagenet", "part_labels", "tfds:beans"])
def test_needs_download(name, tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    assert needs_download(name, None) and not needs_download("digits", None)
    (tmp_path / "beans/0.1.0").mkdir(parents=True)
    (tmp_path / "beans/0.1.0/dataset_info.json").touch()
    assert not needs_download(name, str(tmp_path))


def test_joint_model_has_a_confusion_matrix_per_target(finished_run, tmp_path, monkeypatch):
    monkeypatch.setattr(DATASETS, "_components", {})
    dataset = create_bar_dataset(("label", "mask"))
    DATASETS.register("plotted_bars", lambda directory: dataset if directory == tmp_path else None)
    trained = replace_data_config(cnf_jax.load(finished_run), name="plotted_bars", dir="gone")
    options = trained.options | {"task": "joint", "num_mask_classes": 2}
    targets = (*trained.targets, cnf_jax.TargetSpec("mask", "segmentation", ("background", "bar")))
    trained = dataclasses.replace(trained, options=options, targets=targets)
    trained = dataclasses.replace(trained, variables=create_random_variables(trained.model, trained.input_shape))
    assert "not at gone" in cnf_jax.plot(trained, formats=(), only="confusion").left_out["confusion"]

    figures = cnf_jax.plot(trained, formats=(), only="confusion", data_dir=tmp_path, split="validation").figures
    predictions = trained.predict(dataset.validation["input"], precision="float32")
    for name, target in (("confusion", "label"), ("mask_confusion", "mask")):
        counts = np.zeros((2, 2))
        np.add.at(counts, (dataset.validation[target], predictions[target].argmax(-1)), 1)
        np.testing.assert_allclose(figures[name].axes[0].images[0].get_array(), counts / counts.sum(1, keepdims=True))


def test_compare_rejects_models_of_different_tasks(finished_run, workdir):
    trained = cnf_jax.load(workdir)
    target = cnf_jax.TargetSpec("label", "regression", trained.class_names, parameters={"mean": [0, 0], "std": [1, 1]})
    (workdir / "model.safetensors").write_bytes(serialize_model(dataclasses.replace(trained, targets=(target,))))
    with pytest.raises(cnf_jax.UserError, match="differ in their data set, task or classes"):
        cnf_jax.compare([finished_run, workdir])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "MODEL is required"),
        (["nowhere"], "no model at"),
        (["run", "--format=gif"], "Unknown format"),
        (["run", "--only=curve"], "Did you mean 'curves'"),
        (["run", "--output=run/config.json"], "must be a local directory"),
        (["run", "--config.data.dir=nowhere"], "no data at"),
        (["run", "--config.seed=1"], "Unknown key"),
        (["run", "run", "--only=curves"], "takes no --only"),
        (["run", "--only=confusion"], "Every figure was skipped"),
    ],
)
def test_invalid_arguments_are_reported(arguments, message, workdir, monkeypatch, capsys):
    monkeypatch.chdir(workdir.parent)
    assert main(["plot", *arguments]) == 1
    assert message in capsys.readouterr().err and not (workdir / "plots").exists()
