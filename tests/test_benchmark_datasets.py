import json

import numpy as np
import pytest

import cnf_jax
from cnf_jax.data.boxes import is_object
from experiments.comparisons.report import format_report
from experiments.comparisons.runs import score_detections, write_yolo_files
from experiments.dataset_generators import write_scenes
from tests.helpers import run_python


def test_peer_gets_the_same_boxes_and_is_scored_on_them(tmp_path):
    write_scenes(tmp_path / "scenes", 12, side=256)
    dataset = cnf_jax.load_dataset("custom", tmp_path / "scenes")
    write_yolo_files(dataset, tmp_path / "yolo")
    detections = []
    for path in sorted((tmp_path / "yolo/labels/train").iterdir()):
        labels, centers, sizes = np.split(np.loadtxt(path, ndmin=2), [1, 3], axis=1)
        detections.append(np.hstack([256 * (centers - sizes / 2), 256 * (centers + sizes / 2), labels * 0 + 1, labels]))
    assert sum(map(len, detections)) == is_object(dataset.train["boxes"]).sum()
    assert score_detections(detections, dataset.train["boxes"], 3)["map50_95"] == pytest.approx(1)
    assert score_detections(detections[::-1], dataset.train["boxes"], 3)["map50"] < 0.5


def test_report_has_the_first_time_at_which_the_score_of_the_peer_is_reached():
    def create_model_result(*curves):
        runs = [{"seconds": 9, "parameters": 1, "validation": {"map50": 0.8}, "curve": curve} for curve in curves]
        return {"name": "model", "runs": runs, "onnx_seconds": 0.001}

    models = [create_model_result([(2, 0.7), (4, 0.8), (6, 0.9)], [(2, 0.79)]), create_model_result([])]
    results = {"hardware": {"cpu": "a", "cores": 2}, "metric": "map50", "models": models}
    rows = format_report("bccd", results).splitlines()[-3:]
    assert [row.split("|")[-3].strip() for row in rows] == ["4 s", "never", ""]


@pytest.mark.slow
def test_script_trains_exports_and_draws(real_data, tmp_path):
    flags = f"--data={real_data}", f"--scratch={tmp_path}/runs", f"--output={tmp_path}", "--seeds=1"
    overrides = "--config.train.steps=2", "--config.model.layers=2", "--config.data.size=64"
    process = run_python("experiments/benchmark_datasets.py", "bccd", *flags, *overrides)
    assert process.returncode == 0, process.stderr
    (run,) = json.loads((tmp_path / "bccd.json").read_text())["models"][0]["runs"]
    assert run["test"]["count"] == 72 and run["curve"] == [[run["seconds"], run["validation"]["map50"]]]
    assert (tmp_path / "bccd.png").exists()
