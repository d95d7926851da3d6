"""Command dispatch, help, error reporting, and the commands on the built-in data sets."""

import json

import numpy as np
import pytest
from PIL import Image

import cnf_jax
from cnf_jax.cli.main import COMMANDS, main
from tests.data.files import write_mnist, write_part_labels
from tests.helpers import create_bar_examples, run_python

TINY_MODEL_FLAGS = ["--config.model.layers=2", "--config.model.channels", "4", "--config.model.scales=2"]


def test_help_imports_neither_jax_nor_numpy():
    script = (
        "import sys, cnf_jax.cli.main as m; m.main(['train', '--help']); print({'jax', 'numpy'} & set(sys.modules))"
    )
    assert run_python("-c", script).stdout.endswith("set()\n")


def test_importing_every_module_initializes_no_backend_and_defines_no_flags():
    script = """
import importlib, pkgutil, cnf_jax, jax._src.xla_bridge as bridge
from absl import flags
for module in pkgutil.walk_packages(cnf_jax.__path__, "cnf_jax."):
    importlib.import_module(module.name)
[getattr(cnf_jax, name) for name in cnf_jax.__all__]
print(bridge.backends_are_initialized(), [m for m in flags.FLAGS.flags_by_module_dict() if "cnf_jax" in m])
"""
    process = run_python("-c", script)
    assert process.stdout == "False []\n", process.stderr


@pytest.mark.slow
def test_train_imports_no_unused_library():
    script = "import sys, cnf_jax; cnf_jax.train; print(*sys.modules)"
    imported = {name.partition(".")[0] for name in run_python("-c", script).stdout.split()}
    assert "jax" in imported
    assert not imported & {"ml_collections", "tensorflow_datasets", "tensorboardX", "orbax", "sklearn"}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples(command, capsys):
    assert main([command, "--help"]) == 0
    assert f"examples:\n  cnf-jax {command}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train --config=quickstart", "--workdir"),
        ("train --config", "Missing value"),
        ("train --config=quickstart --wrkdir=run", "Did you mean '--workdir'"),
        ("train quickstart --workdir=run", "Unexpected argument 'quickstart'"),
        ("train --config=quickstart --workdir=run --config.model.layer=3", "Did you mean 'model.layers'"),
        ("train --config=quickstart --workdir=run --config.epochs=3", "train.epochs"),
        ("train --config=quickstart --workdir=run --config.model.layers=many", "must be an integer"),
        ("train --config=quickstart --workdir=run --config.model.dropout=some", "dropout"),
        ("train --config=quickstart --workdir=run --config.model.residual=maybe", "true or false"),
        ("train --config=quickstart --workdir=run --config.data.name=mnst", "Did you mean 'mnist'"),
        ("train --config=quickstart --workdir=nowhere://run", "nor a bucket URL"),
        ("train --config=mnist_dense --workdir=run --config.data.dir=absent", "absent"),
        ("train --config=mnist_dense --workdir=run --config.model.channels=99999", "needs at least"),
        ("evaluate absent", "no model at absent"),
        ("evaluate ~no_such_user/run", "no model at ~no_such_user/run"),
        ("train --config=~no_such_user/mine.py --workdir=run", "~no_such_user/mine.py"),
        ("train --config=mnist_dense --workdir=run --config.data.dir=~no_such_user", "~no_such_user"),
        ("summary --config=mnist_dense --input_shape=big", "as in 32,32,3"),
        ("summary run --config.seed=1", "cannot be changed. Remove --config.seed"),
        ("predict run a.png --config.seed=1", "cannot be changed. Remove --config.seed"),
        ("list modles", "Did you mean 'models'"),
    ],
)
def test_invalid_arguments_print_one_line_and_write_no_file(command_line, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(command_line.split()) == 1
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error and not list(tmp_path.iterdir())


def test_evaluate_rejects_a_model_trained_on_arrays(finished_run, capsys):
    assert main(["evaluate", str(finished_run)]) == 1
    assert "given its data as arrays" in capsys.readouterr().err


def test_summary_and_list_print_counts_and_names(capsys):
    assert main(["summary", "--config=cifar10_dense:paper"]) == main(["list"]) == 0
    output = capsys.readouterr().out
    assert all(part in output for part in ("18,006,666", "21,233,664", "paths", "part_labels_sparse", "maxout"))


@pytest.mark.slow
def test_quickstart_reaches_the_documented_accuracy(tmp_path, capsys):
    assert main(["train", "--config=quickstart", f"--workdir={tmp_path}"]) == 0
    accuracy = json.loads((tmp_path / "result.json").read_text())["test"]["accuracy"]
    output = capsys.readouterr().out
    assert accuracy >= 0.97 and f"test accuracy {accuracy:.2%}" in output and "What to try next" in output


@pytest.mark.slow
def test_main_py_trains_on_a_directory_in_mnist_format(tmp_path, capsys):
    train, test = create_bar_examples(60, 0), create_bar_examples(11, 1)
    write_mnist(tmp_path / "data", train["input"][..., 0], train["label"], test["input"][..., 0], test["label"])
    flags = [
        "--config=cnf_jax/configs/mnist_dense.py:paper",
        f"--config.data.dir={tmp_path / 'data'}",
        *TINY_MODEL_FLAGS,
    ]
    process = run_python("experiments/main.py", *flags, f"--workdir={tmp_path / 'run'}", "--config.train.steps=3")
    assert process.returncode == 0, process.stderr
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert (result["steps"], result["test"]["count"]) == (3, 11)
    assert bytes(tmp_path) not in (tmp_path / "run/model.safetensors").read_bytes()
    assert main(["evaluate", str(tmp_path / "run")]) == 0
    assert json.loads(capsys.readouterr().out) == result["test"]
    assert main(["evaluate", str(tmp_path / "run"), "--config.data.name=digits", "--config.data.dir="]) == 1
    assert "other classes" in capsys.readouterr().err


@pytest.mark.slow
def test_evaluate_scores_superpixels_and_writes_overlays(tmp_path, capsys):
    masks = np.zeros((2, 250, 250), np.uint8)
    masks[:, 100:] = 2
    write_part_labels(tmp_path / "data", masks, masks, masks, superpixels=masks[0])
    flags = [
        f"--config.data.dir={tmp_path / 'data'}",
        "--config.train.steps=1",
        "--config.train.batch_size=2",
        *TINY_MODEL_FLAGS,
    ]
    assert main(["train", "--config=part_labels_sparse", f"--workdir={tmp_path / 'run'}", *flags]) == 0
    capsys.readouterr()
    assert main(["evaluate", str(tmp_path / "run"), f"--overlays={tmp_path / 'sheet.png'}"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["superpixel_accuracy"] in (0, 0.25, 0.5, 0.75, 1) and scores["per_class"]["hair"]["count"] == 50_000
    assert Image.open(tmp_path / "sheet.png").size == (500, 750)
    assert cnf_jax.load(tmp_path / "run").class_names == ("hair", "skin", "background")
