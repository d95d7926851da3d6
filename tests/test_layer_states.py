"""Tests the comparison in experiments/layer_states.py."""

import json

import pytest
from etils import epath

import cnf_jax
from experiments import layer_states
from tests.helpers import run_python


def create_run_record(model, seed, accuracy):
    scores = {"accuracy": accuracy, "loss": 1.0}
    run = {"model": model, "seed": seed, "parameters": 1000, "multiply_adds": 2000, "validation": scores}
    hardware = {"devices": ["cpu"], "processor": "Mock CPU", "cores": 1, "dtype": "float32", "versions": {"jax": "0"}}
    return run | hardware | {"curves": [{"epoch": 1.0, **scores, "validation": scores}]}


def test_report_pairs_runs_by_seed_and_uses_paper_figure_numbers(tmp_path):
    runs = [("vgg", 0, 0.5), ("vgg_states", 1, 0.73), ("vgg", 1, 0.7), ("vgg_states", 0, 0.51), ("vgg", 2, 0.9)]
    results = {"cifar100": {"command": "python script.py", "runs": [create_run_record(*run) for run in runs]}}
    assert json.loads(layer_states.format_results(results)) == results
    layer_states.write_report(results, epath.Path(tmp_path))
    text = " ".join((tmp_path / "layer_states.md").read_text().split())
    assert "| vgg | 1,000 | 2,000 | 70.00 ± 20.00 | 0: 50.00, 1: 70.00, 2: 90.00 |" in text
    assert "| vgg_states − vgg | +2.00 ± 1.41 | 0: +1.00, 1: +3.00 |" in text and "Mock CPU" in text
    figures = sorted(path.name for path in tmp_path.glob("*.png"))
    assert figures == ["figure_7_cifar100_loss.png", "figure_8_cifar100_accuracy.png"]


@pytest.mark.slow
def test_control_model_matches_parameter_count_of_vgg_states():
    def count_parameters(name, width):
        return cnf_jax.summarize(cnf_jax.create_model(name, width=width, num_classes=10), (32, 32, 3)).parameters

    width = layer_states.create_control_overrides(cnf_jax.get_config("layer_states"), {})["model.width"]
    assert width > 0.25
    assert count_parameters("vgg", width) == pytest.approx(count_parameters("vgg_states", 0.25), rel=0.01)


@pytest.mark.slow
def test_script_trains_and_report_flag_reproduces_its_report(tmp_path):
    flags = ["--data=digits", "--models=vgg_states,vgg_wide", "--seeds=1", "--config.model.width=0.03"]
    process = run_python("experiments/layer_states.py", f"--workdir={tmp_path}", *flags, "--config.train.steps=2")
    assert process.returncode == 0, process.stdout + process.stderr
    augmented, control = json.loads((tmp_path / "layer_states.json").read_text())["digits"]["runs"]
    assert control["parameters"] == pytest.approx(augmented["parameters"], rel=0.06)
    assert (control["seed"], control["curves"][-1]["validation"]) == (1, control["validation"])
    report_directory = tmp_path / "regenerated"
    run_python(
        "experiments/layer_states.py", f"--report={tmp_path / 'layer_states.json'}", f"--workdir={report_directory}"
    )
    for name in ("layer_states.md", "digits_loss.png", "digits_accuracy.png"):
        assert (report_directory / name).read_bytes() == (tmp_path / name).read_bytes()
