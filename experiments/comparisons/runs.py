"""Runs `custom` or a peer once. A record has its seconds, parameters, scores, and its validation score over time."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import cnf_jax
from cnf_jax.data.boxes import BOXES, CLASS_FIELD, is_object
from cnf_jax.sweeps.slots import list_usable_cores
from cnf_jax.tasks.detection import Detection
from cnf_jax.tasks.detection_metrics import collect_batch
from cnf_jax.tasks.metrics import get_metric
from cnf_jax.training.workdir import read_logged_rows
from experiments.benchmarks.report import Record
from experiments.comparisons.cases import Case, Peer
from experiments.processes import CLI_COMMAND, TimedLines, create_train_arguments, run_process

ONNX_FILE = "model.onnx"
_PEER_DIRECTORY = Path(__file__).parents[1] / "peers"
_PROGRESS_PREFIXES = ("step ", "epoch ")  # of the lines that `cnf-jax train` prints while it trains


def run_custom(case: Case, data_directory: Path, workdir: Path, seed: int, extra_flags: Sequence[str]) -> Record:
    flags = [*(f"--config.{key}={value}" for key, value in {**case.overrides, "seed": seed}.items()), *extra_flags]
    process = run_process(*CLI_COMMAND, *create_train_arguments(data_directory, workdir, *flags), measures_memory=False)
    run_process(*CLI_COMMAND, "export", workdir, f"--output={workdir / ONNX_FILE}")
    result = json.loads((workdir / "result.json").read_text())
    validations = [row["validation"] for row in read_logged_rows(workdir) if "validation" in row]
    times = [seconds for seconds, _ in _select_lines(process.stdout, "epoch ")]
    return {
        "command": shlex.join(["cnf-jax", *create_train_arguments(Path("DATA"), Path("WORKDIR"), *flags)]),
        "seconds": round(max(seconds for seconds, line in process.stdout if line.startswith(_PROGRESS_PREFIXES)), 1),
        "process_seconds": process.seconds,
        **{key: result.get(key) for key in ("parameters", "steps", "validation", "test", "versions", "dtype")},
        "curve": [(seconds, each[case.metric_name]) for seconds, each in zip(times, validations, strict=True)],
        "is_curve_on_patches": any(each["count"] != result["validation"]["count"] for each in validations),
    }


def run_peer(case: Case, peer: Peer, python: str, data_directory: Path, workdir: Path, seed: int) -> Record:
    """The script prints `score VALUE` at each validation and then `finished`, and writes result.json and model.onnx."""
    workdir.mkdir()
    if peer.data_format != "files":
        options = {key.removeprefix("data."): value for key, value in case.overrides.items() if key.startswith("data.")}
        dataset = cnf_jax.load_dataset(options.pop("name", "custom"), data_directory, **options)
        data_directory = workdir / "data"
        (write_yolo_files if peer.data_format == "yolo" else write_array_files)(dataset, data_directory)
    arguments = data_directory, workdir, peer.seconds, len(list_usable_cores()), seed, peer.variant
    process = run_process(python, _PEER_DIRECTORY / f"{peer.script_name}.py", *arguments, measures_memory=False)
    result = json.loads((workdir / "result.json").read_text())
    for split, detections in result.pop("predictions", {}).items():
        result[split] = score_detections(detections, dataset.splits[split][BOXES], len(dataset.class_names))
    curve = [(seconds, round(float(text), 4)) for seconds, text in _select_lines(process.stdout, "score ")]
    ((seconds, _),) = _select_lines(process.stdout, "finished")
    return {"seconds": seconds, **result, "curve": curve}


def write_array_files(dataset: cnf_jax.Dataset, directory: Path) -> None:
    """Writes the decoded inputs and their targets: an .npz file per split for labels, and per example for masks."""
    directory.mkdir()
    for split, examples in dataset.splits.items():
        if "label" in examples:
            np.savez(directory / f"{split}.npz", input=examples["input"], label=examples["label"])
            continue
        (directory / split).mkdir()
        for index, (image, mask) in enumerate(zip(examples["input"], examples["mask"], strict=True)):
            np.savez(directory / split / f"{index:06}.npz", input=image, mask=mask)


def write_yolo_files(dataset: cnf_jax.Dataset, directory: Path) -> None:
    """Writes the decoded images losslessly, and their boxes, under names that sort in the order of each split."""
    for split, examples in dataset.splits.items():
        for kind in ("images", "labels"):
            (directory / kind / split).mkdir(parents=True)
        for index, (image, boxes) in enumerate(zip(examples["input"], examples[BOXES], strict=True)):
            boxes = boxes[is_object(boxes)]
            starts, stops = boxes[:, :2] / image.shape[1::-1], boxes[:, 2:4] / image.shape[1::-1]
            rows = np.column_stack([boxes[:, CLASS_FIELD], (starts + stops) / 2, stops - starts])
            np.savetxt(directory / "labels" / split / f"{index:06}.txt", rows, "%.6g")
            Image.fromarray(image).save(directory / "images" / split / f"{index:06}.png", compress_level=1)
    paths = {"path": str(directory), "train": "images/train", "val": "images/validation", "test": "images/test"}
    (directory / "data.yaml").write_text(json.dumps(paths | {"names": list(dataset.class_names)}))


def score_detections(detections: Sequence[Any], boxes: np.ndarray, class_count: int) -> Record:
    batch = collect_batch((np.reshape(rows, (-1, 6)) for rows in detections), boxes, class_count)
    return {name: get_metric(name).compute_score([batch]) for name in Detection.metric_names} | {"count": len(boxes)}


def _select_lines(lines: TimedLines, prefix: str) -> TimedLines:
    return [(round(seconds, 1), line.removeprefix(prefix)) for seconds, line in lines if line.startswith(prefix)]
