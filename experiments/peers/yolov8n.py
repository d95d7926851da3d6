"""Trains YOLOv8n from scratch with Ultralytics. `benchmark_datasets.py` runs it in the peers' environment."""

import json
import os
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

IMAGE_SIDE = 320  # the default of 640 allows a quarter of the epochs
BATCH_SIZE = 16  # also the nominal size: the default accumulates to 64, which is 3 updates per epoch on 205 images
SPLIT_KEYS = {"validation": "val", "test": "test"}


def predict_split(model: Any, data_directory: Path, split: str, options: dict[str, Any]) -> list[list[list[float]]]:
    """Returns each image's detections from the validator, which scores higher than `predict`."""
    outputs = {"save_txt": True, "save_conf": True, "plots": False}
    metrics = model.val(data=data_directory / "data.yaml", split=SPLIT_KEYS[split], **outputs, **options)
    detections = []
    for image_path in sorted((data_directory / "images" / split).glob("*.png")):
        path, size = metrics.save_dir / "labels" / f"{image_path.stem}.txt", Image.open(image_path).size
        rows = np.loadtxt(path, ndmin=2) if path.exists() else np.zeros((0, 6))
        labels, centers, extents, scores = np.split(rows, [1, 3, 5], axis=1)
        corners = np.hstack([centers - extents / 2, centers + extents / 2]) * np.tile(size, 2)
        detections.append(np.hstack([corners, scores, labels]).tolist())
    return detections


def main(data_directory: Path, workdir: Path, seconds: float, core_count: int) -> None:
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0", YOLO_CONFIG_DIR=str(workdir))
    import torch
    from ultralytics import YOLO

    model = YOLO("yolov8n.yaml")
    # Ultralytics would use only the physical cores.
    model.add_callback("on_train_epoch_start", lambda _: torch.set_num_threads(core_count))
    model.add_callback("on_model_save", lambda trainer: print("score", trainer.metrics["metrics/mAP50(B)"], flush=True))
    options = {"imgsz": IMAGE_SIDE, "device": "cpu", "project": workdir}
    schedule = {"time": seconds / 3600, "batch": BATCH_SIZE, "nbs": BATCH_SIZE}
    model.train(data=data_directory / "data.yaml", pretrained=False, cache=True, plots=False, **options, **schedule)
    print("finished", flush=True)

    model = YOLO(model.trainer.best)
    parameter_count = sum(parameter.numel() for parameter in model.model.parameters())
    predictions = {split: predict_split(model, data_directory, split, options) for split in SPLIT_KEYS}
    image_size = Image.open(min((data_directory / "images/test").glob("*.png"))).size[::-1]
    input_size = [32 * -(-IMAGE_SIDE * length // max(image_size) // 32) for length in image_size]
    Path(model.export(format="onnx", imgsz=input_size)).replace(workdir / "model.onnx")
    versions = {name: version(name) for name in ("torch", "ultralytics")}
    result = {"parameters": parameter_count, "versions": versions, "predictions": predictions}
    (workdir / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4]))
