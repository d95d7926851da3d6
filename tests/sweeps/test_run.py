"""Planning and reporting of sweeps, with mock training. test_processes.py runs real workers."""

import copy
import csv
import json
import statistics
from pathlib import Path

import numpy as np
import pytest

from cnf_jax.cli.main import main
from cnf_jax.configs.registry import get_config
from cnf_jax.errors import UserError
from cnf_jax.sweeps import report
from cnf_jax.sweeps import run as sweeps
from cnf_jax.sweeps.local import ExitStatus
from cnf_jax.sweeps.run import lock_sweep, sweep
from cnf_jax.tasks.metrics import METRICS

FAILING_LAYER_COUNT = 7


def compute_score(layers, seed):
    return layers / 10 + seed**2 / 100


def write_json_files(directory, **contents):
    directory.mkdir(exist_ok=True)
    for name, content in contents.items():
        (directory / f"{name}.json").write_text(json.dumps(content))


def write_finished_run(job, metric="accuracy"):
    """The validation score increases with the layer count, and the test score decreases."""
    config, data_directory = job["config"], job["config"]["data"]["dir"]
    layers = config["model"].get("layers", 1)
    score = compute_score(layers, config["seed"])
    result = {"parameters": 100 * layers, "steps": 1, "seconds": 1.0}
    if config["train"]["protocol"] == "holdout":
        result["validation"] = {"count": 10, metric: score, "loss": 1.0}
    if config["evaluate"]["test"]:
        result["test"] = {"count": 20, metric: 1 - score, "loss": 1.0}
    write_json_files(
        Path(job["workdir"]),
        result=result,
        outcome={"multiply_adds": 1000 * layers, "data.dir": data_directory},
        data=data_directory and sorted(path.name for path in Path(data_directory).iterdir()),
    )


def write_regression_config(job):
    """A regression task replaces two defaults of the requested config in the stored one."""
    config = copy.deepcopy(job["config"])
    config["loss"]["name"], config["evaluate"]["best_by"] = "squared_error", "mae"
    write_json_files(Path(job["workdir"]), config=config)


def mock_launcher(monkeypatch, run_job):
    """Replaces the worker processes with calls of `run_job`, which returns an error message or None."""

    def run_mock_jobs(jobs, slots, stop_event):
        for index, job in enumerate(jobs):
            error_message = run_job(job)
            yield index, ExitStatus(not error_message, error_message or "")

    monkeypatch.setattr(sweeps, "run_local_jobs", run_mock_jobs)


@pytest.fixture(autouse=True)
def launched_configs(monkeypatch):
    """Mocks training, and returns the list of the configs that were launched."""
    configs = []

    def run_job(job):
        configs.append(job["config"])
        if job["config"]["model"].get("layers") == FAILING_LAYER_COUNT:
            return "=Injected."
        return write_finished_run(job)

    mock_launcher(monkeypatch, run_job)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    return configs


@pytest.fixture(autouse=True)
def figures(monkeypatch):
    """Collects the figures by file name instead of rendering them, which is slow."""
    figures = {}
    monkeypatch.setattr(report, "save_figure", lambda figure, path: figures.update({path.name: figure}))
    return figures


def read_run_rows(workdir):
    return list(csv.DictReader((workdir / "sweep.csv").read_text().splitlines()))


def test_tables_and_best_setting(tmp_path, launched_configs):
    grid = {"model.channels": np.array([16, 4]), "model.layers": "2,4", "seed": range(3)}
    results = sweep("quickstart", tmp_path, grid)
    assert [config["seed"] for config in launched_configs] == [0] * 4 + [1] * 4 + [2] * 4
    assert len(results.runs) == len({row["run"] for row in read_run_rows(tmp_path)}) == 12
    for row in read_run_rows(tmp_path):
        assert float(row["validation.accuracy"]) == compute_score(int(row["model.layers"]), int(row["seed"]))
    scores = [100 * compute_score(4, seed) for seed in range(3)]
    cell = f"{statistics.mean(scores):.2f} ± {statistics.stdev(scores):.2f} (3; 400)"
    header, _, _, last_row = (tmp_path / "table.md").read_text().split("\n\n")[1].splitlines()
    assert [text.strip() for text in header.split("|")[1:-1]] == ["model.layers / model.channels", "4", "16"]
    assert [text.strip() for text in last_row.split("|")[1:-1]] == ["4", cell, cell]
    assert results.best["model.layers"].tolist() == [4]  # the test score would select 2
    assert "metric" not in results.summary


@pytest.mark.parametrize(
    ("metric", "best_layers", "title", "cell"),
    [
        ("mae", 2, "Validation mae:", "0.205 ± 0.007071 (2; 200)"),
        ("dice", 4, "Validation dice:", "0.205 ± 0.007071 (2; 200)"),
        ("subset_accuracy", 4, "Validation subset_accuracy in %:", "20.50 ± 0.71 (2; 200)"),
    ],
)
def test_primary_metric_sets_columns_unit_and_direction(
    metric, best_layers, title, cell, tmp_path, monkeypatch, figures
):
    monkeypatch.setitem(METRICS._components, "subset_accuracy", METRICS["accuracy"])  # as a custom task registers it
    mock_launcher(monkeypatch, lambda job: write_finished_run(job, metric))
    results = sweep("quickstart", tmp_path, {"model.layers": [2, 4], "seed": [0, 1]})
    assert results.best[["model.layers", "metric"]].to_numpy().tolist() == [[best_layers, metric]]
    assert f"test.{metric}" in results.runs and "test.accuracy" not in results.runs
    table = (tmp_path / "table.md").read_text()
    assert table.startswith(title) and cell in table
    is_percentage = "%" in title
    assert figures["cost.png"].axes[0].get_ylabel() == f"validation {metric}" + " (%)" * is_percentage
    assert figures["heatmap.png"].axes[0].images[0].get_array()[0, 0] == pytest.approx(20.5 if is_percentage else 0.205)


def test_sweep_over_two_tasks_has_tables_and_best_setting_per_metric(tmp_path, monkeypatch):
    metrics = {"digits": "accuracy", "mnist": "mae"}
    mock_launcher(monkeypatch, lambda job: write_finished_run(job, metrics[job["config"]["data"]["name"]]))
    best = sweep("quickstart", tmp_path, {"data.name": list(metrics), "model.layers": [2, 4]}).best
    assert best[["metric", "model.layers"]].to_numpy().tolist() == [["accuracy", 4], ["mae", 2]]
    table = (tmp_path / "table.md").read_text()
    assert "Validation accuracy in %:" in table and "Validation mae:" in table


@pytest.mark.parametrize("config_name", ["quickstart", "custom"])
def test_finished_and_stopped_regression_runs_are_recognized(config_name, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    overrides = {"data.dir": tmp_path / "data", "train.protocol": "holdout", "evaluate.test": True}
    workdirs = []

    def run_job(job):
        workdirs.append(job["workdir"])
        write_regression_config(job)
        if len(workdirs) == 2:
            Path(job["workdir"], "unfinished.safetensors").touch()
            return "Stopped."
        return write_finished_run(job, "mae")

    mock_launcher(monkeypatch, run_job)
    with pytest.raises(UserError, match="1 of 2 runs failed"):
        sweep(config_name, tmp_path / "runs", {"seed": [0, 1]}, overrides=overrides)
    results = sweep(config_name, tmp_path / "runs", {"seed": [0, 1]}, overrides=overrides)
    assert workdirs[2:] == [workdirs[1]]
    assert results.runs["validation.mae"].notna().tolist() == [True, True]


def test_best_setting_needs_validation_and_is_per_dataset(tmp_path):
    grid = {"model.layers": [2, 3]}
    assert sweep("quickstart", tmp_path / "a", grid, overrides={"train.protocol": "merged"}).best.empty
    best = sweep("quickstart", tmp_path / "b", grid | {"data.name": "digits,mnist"}).best
    assert best[["model.layers", "data.name"]].to_numpy().tolist() == [[3, "digits"], [3, "mnist"]]


def test_extended_sweep_reuses_finished_runs(tmp_path, launched_configs):
    sweep("quickstart", tmp_path, {"model.layers": [2, 3]})
    names = [row["run"] for row in read_run_rows(tmp_path)]
    sweep("quickstart", tmp_path, {"model.layers": "3,2,2"})
    assert len(launched_configs) == 2
    # The config leaves the dropout at the model's default, which is 0.
    sweep("quickstart", tmp_path, {"model.dropout": "0,0.5", "model.layers": [3]})
    assert [config["model"].get("dropout") for config in launched_configs[2:]] == [0.5]
    run_names = {(row["model.layers"], float(row["model.dropout"])): row["run"] for row in read_run_rows(tmp_path)}
    assert len(run_names) == 3 and [run_names["2", 0], run_names["3", 0]] == names


def test_truncated_run_files_are_rewritten(tmp_path, launched_configs):
    sweep("quickstart", tmp_path, {"seed": [0, 1, 2]})
    first, second, _ = (tmp_path / row["run"] for row in read_run_rows(tmp_path))
    (first / "outcome.json").write_text("")
    (second / "point.json").write_text('{"swe')
    sweep("quickstart", tmp_path, {"seed": [0, 1, 2]})
    assert [config["seed"] for config in launched_configs[3:]] == [0]
    assert [row["status"] for row in read_run_rows(tmp_path)] == ["finished"] * 3
    assert list(json.loads((second / "point.json").read_text())) == ["swept", "config"]


def test_changed_config_key_is_rejected_unless_swept(tmp_path, launched_configs):
    sweep("quickstart", tmp_path, {"seed": [0]}, overrides={"evaluate.test": False})
    with pytest.raises(UserError, match=r"train\.epochs was 20 and is now 5"):
        sweep("quickstart", tmp_path, {"seed": [1]}, overrides={"train.epochs": 5})
    sweep("quickstart", tmp_path, {"seed": [0]}, overrides={"evaluate.test": False, "log.every_steps": 3})
    assert len(launched_configs) == 1 and read_run_rows(tmp_path)[0]["test.accuracy"] == ""
    sweep("quickstart", tmp_path, {"train.epochs": [5, 20]})
    assert [(row["train.epochs"], row["test.accuracy"]) for row in read_run_rows(tmp_path)] == [
        ("5", "0.7"),
        ("20", "0.7"),
    ]


def test_changed_data_is_rejected(tmp_path):
    (data := tmp_path / "data").mkdir()
    sweep("quickstart", tmp_path / "s", {"seed": [0]}, overrides={"data.dir": data})
    (data / "more").touch()
    with pytest.raises(UserError, match="The data changed"):
        sweep("quickstart", tmp_path / "s", {"seed": [0, 1]}, overrides={"data.dir": data})
    assert len(read_run_rows(tmp_path / "s")) == 1


def test_failed_run_blocks_neither_other_runs_nor_a_config_change(tmp_path):
    with pytest.raises(UserError, match=r"(?s)1 of 2 runs failed.*layers-7_\w+: =Injected"):
        sweep("quickstart", tmp_path / "a", {"model.layers": [FAILING_LAYER_COUNT, 2]})
    assert [(row["status"], row["error"]) for row in read_run_rows(tmp_path / "a")] == [
        ("finished", ""),
        ("failed", "'=Injected."),
    ]
    with pytest.raises(UserError, match="2 of 2 runs failed"):
        sweep("quickstart", tmp_path / "b", {"seed": [0, 1]}, overrides={"model.layers": FAILING_LAYER_COUNT})
    assert sweep("quickstart", tmp_path / "b", {"seed": [0, 1]}).runs["status"].tolist() == ["finished"] * 2


def test_tuples_and_paths_get_safe_and_distinct_run_names(tmp_path, launched_configs):
    directories = [tmp_path / "a b/$x", tmp_path / "a/b-x"]
    for directory in directories:
        directory.mkdir(parents=True)
    flags = ["--sweep", "model.channels=(8,16), (16,32)", f"--sweep=data.dir={directories[0]},{directories[1]}"]
    flags += ["--sweep=evaluate.metrics=(auc,per_class)", "--config.model.scales=2"]
    assert main(["sweep", "--config=quickstart", f"--workdir={tmp_path / 's'}", *flags]) == 0
    assert {config["model"]["channels"] for config in launched_configs} == {(8, 16), (16, 32)}
    assert launched_configs[0]["evaluate"]["metrics"] == ("auc", "per_class")
    names = {row["run"] for row in read_run_rows(tmp_path / "s")}
    assert len(names) == 4 and all(name.translate(dict.fromkeys(b"-_.")).isalnum() for name in names)


def test_each_model_gets_only_the_options_that_it_accepts(tmp_path, launched_configs):
    points = [{"model.name": "vgg", "model.layers": 2}, {"model.name": "vgg", "model.layers": 3}, {"model.layers": 2}]
    reported_runs = {}
    sweep("quickstart", tmp_path, points=points, overrides={"model.width": 0.5}, on_result=reported_runs.__setitem__)
    assert [config["model"].get("width") for config in launched_configs] == [0.5, None] and list(reported_runs) == [
        0,
        1,
        2,
    ]
    with pytest.raises(UserError, match=r"model\.width was 0\.5"):
        sweep("quickstart", tmp_path, {"model.name": ["resnet18"]})


def test_only_primary_host_writes_the_report(tmp_path, monkeypatch, launched_configs):
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.setenv("TPU_WORKER_ID", "1")
    with lock_sweep(tmp_path, host_index=0):
        sweep("quickstart", tmp_path, {"seed": [0, 1]})
    assert len(launched_configs) == 2 and all(path.is_dir() for path in tmp_path.iterdir())
    monkeypatch.setenv("TPU_WORKER_ID", "0")
    sweep("quickstart", tmp_path, {"seed": [0, 1]})
    assert len(launched_configs) == len(read_run_rows(tmp_path)) == 2


def test_locked_workdir_and_existing_report_file_are_rejected(tmp_path, launched_configs):
    with lock_sweep(tmp_path, host_index=0), pytest.raises(UserError, match="Another sweep"):
        sweep("quickstart", tmp_path, {"seed": [0]})
    (tmp_path / "table.md").write_text("user content")
    with pytest.raises(UserError, match="contains no sweep"):
        sweep("quickstart", tmp_path, {"seed": [0]})
    assert not launched_configs and [path.name for path in tmp_path.iterdir()] == ["table.md"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--config, --workdir and --sweep are required"),
        ("--sweep model.layers", "as in --sweep model.layers=2,4,8"),
        ("--sweep model.layers=", "no values"),
        ("--sweep model.layer=2,3", "Did you mean 'model.layers'"),
        ("--sweep model.layers=2,many", "must be an integer"),
        ("--sweep model.name=fabric,fabrik", "Did you mean 'fabric'"),
        ("--sweep data.name=digits,mnst", "Did you mean 'mnist'"),
        ("--sweep data.dir=absent", "does not exist"),
        ("--sweep model.channels=(4,8", "brackets"),
        ("--sweep model.layers=2,3 --config.model.name=vgg", "cannot be swept"),
        ("--sweep seed=0 --sweep seed=1", "twice"),
        ("--sweep seed=0,1 --config.seed=2", "both swept and overridden"),
        ("--sweep seed=0 --jobs=all", "must be an integer"),
        ("--sweep seed=0 --jobs=9999", "each run uses at least one core"),
        ("--sweep seed=0 --slurm partition=a", "Cannot find sbatch"),
        (" ".join(f"--sweep {key}={'1,' * 30}" for key in ("seed", "data.pad", "train.epochs")), "10,000 runs"),
    ],
    ids=lambda text: text[:40],
)
def test_invalid_flags_are_rejected_before_training(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["sweep", "--config=quickstart", "--workdir=s", *flags.split()]) == 1
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error and not list(tmp_path.iterdir())


def test_cross_validation_leaves_inferred_keys_unset(tmp_path, launched_configs):
    (tmp_path / "photos").mkdir()
    overrides = {"data.dir": tmp_path / "photos", "train.protocol": "holdout", "evaluate.test": True}
    sweep("custom", tmp_path / "runs", {"data.fold": [0, 1]}, overrides=overrides)
    assert [config["data"]["fold"] for config in launched_configs] == [0, 1]
    assert {
        (config["infer"], config["train"]["batch_size"], config["augment"]["preset"]) for config in launched_configs
    } == {(True, None, None)}
    sweep("custom", tmp_path / "runs", {"data.fold": [0, 1]}, overrides=overrides)
    assert len(launched_configs) == 2
    with pytest.raises(UserError, match="batch_size was None and is now 128"):  # the default, but now explicit
        sweep("custom", tmp_path / "runs", {"data.fold": [0, 1]}, overrides=overrides | {"train.batch_size": 128})


def test_best_setting_uses_the_mean_over_folds(tmp_path):
    (tmp_path / "photos").mkdir()
    overrides = {"data.dir": tmp_path / "photos", "train.protocol": "holdout", "evaluate.test": True}
    points = [{"model.layers": 2, "data.fold": fold, "seed": seed} for fold, seed in enumerate((0, 4))]
    points += [{"model.layers": 3, "data.fold": fold, "seed": 0} for fold in range(2)]
    results = sweep("custom", tmp_path / "runs", points=points, overrides=overrides)
    assert results.summary["validation.mean"].tolist() == pytest.approx([0.28, 0.3])  # one fold of the first has 0.36
    assert results.best["model.layers"].tolist() == [3]


def test_sweep_stored_without_newer_keys_is_extended(tmp_path, launched_configs):
    (tmp_path / "photos").mkdir()
    overrides = {"data.dir": tmp_path / "photos", "train.protocol": "holdout", "evaluate.test": True}
    sweep("custom", tmp_path / "runs", {"seed": [0]}, overrides=overrides)
    (path,) = tmp_path.glob("runs/*/point.json")
    record = json.loads(path.read_text())
    del record["config"]["augment"]["cutout"], record["config"]["optimizer"]["cost_penalty"]
    path.write_text(json.dumps(record))
    sweep("custom", tmp_path / "runs", {"seed": [0, 1]}, overrides=overrides)
    assert [config["seed"] for config in launched_configs] == [0, 1]


def test_runs_that_differ_in_a_previously_swept_key_get_distinct_directories(tmp_path, launched_configs):
    sweep("quickstart", tmp_path, {"train.accumulate": [1]})
    for microbatch_count in (2, 4):
        sweep("quickstart", tmp_path, {"seed": [1]}, overrides={"train.accumulate": microbatch_count})
    assert len(launched_configs) == len({row["run"] for row in read_run_rows(tmp_path)}) == 3


def test_workdir_inside_data_directory_is_rejected(tmp_path):
    with pytest.raises(UserError, match="would be read as data"):
        sweep("custom", tmp_path / "runs", {"seed": [0]}, overrides={"data.dir": tmp_path})
    assert not list(tmp_path.iterdir())


def test_derived_values_are_recomputed_and_sweep_is_extended(tmp_path, launched_configs):
    def create_config(steps_per_layer):
        config = get_config("quickstart")
        config.train.steps = config.model.get_ref("layers") * steps_per_layer + config.train.get_ref("epochs")
        return config

    overrides = {"train.epochs": 1}
    sweep(create_config(10), tmp_path, {"model.layers": [2, 4]}, overrides=overrides)
    results = sweep(create_config(10), tmp_path, {"model.layers": "4,5"}, overrides=overrides)
    assert [config["train"]["steps"] for config in launched_configs] == [21, 41, 51] and len(results.runs) == 3
    with pytest.raises(UserError, match=r"train\.steps was 21 and is now 41"):
        sweep(create_config(20), tmp_path, {"model.layers": [6]}, overrides=overrides)
