import json

import pytest

import cnf_jax
from cnf_jax.cli.main import main
from tests.data.custom.helpers import create_masks, write_pairs
from tests.helpers import create_tiny_config


@pytest.mark.slow
def test_run_without_names_and_split_lists_resumes_and_evaluates(tmp_path, capsys):
    directory, workdir = write_pairs(tmp_path / "data", create_masks(10, classes=3)), tmp_path / "run"
    config = create_tiny_config(data={"name": "custom", "dir": str(directory)}, train={"steps": 1, "batch_size": 2})
    result = cnf_jax.train(config, workdir)
    (directory / "val.txt").write_text("0\n1\n2\n3\n")
    (directory / "class_names.txt").write_text("background\ncat\ndog\n")
    assert cnf_jax.train(config, workdir)["test"] == result["test"]
    capsys.readouterr()
    main(["evaluate", str(workdir)])
    scores = json.loads(capsys.readouterr().out)
    assert scores["count"] == result["test"]["count"] < 4
    assert scores["accuracy"] == pytest.approx(result["test"]["accuracy"])
