"""Trains a time series classifier of aeon. `benchmark_datasets.py` runs it in the peers' environment.

The variant is "rocket" or "inception_time". Both have aeon's defaults, and train on the training and validation splits.
InceptionTime has one network in place of five, since its batch norm needs hundreds of epochs on so few series. It
stops when its time ends, or after 1,500 epochs.
"""

import json
import os
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np


def read_series(directory: Path, *splits: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the series as [examples, channels, length], and their labels."""
    arrays = [np.load(directory / f"{split}.npz") for split in splits]
    series, labels = (np.concatenate([each[name] for each in arrays]) for name in ("input", "label"))
    return np.ascontiguousarray(series.swapaxes(1, 2), float), labels


def create_inception_time(workdir: Path, seconds: float, seed: int) -> Any:
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"  # with oneDNN, a step with these 40-tap kernels takes 30 times as long
    import keras
    from aeon.classification.deep_learning import InceptionTimeClassifier

    class TimeLimit(keras.callbacks.Callback):
        def on_train_begin(self, logs: Any = None) -> None:
            self.deadline = time.monotonic() + seconds

        def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
            self.model.stop_training = time.monotonic() > self.deadline

    scheduler = keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=50, min_lr=1e-4)  # aeon's default
    callbacks = [scheduler, TimeLimit()]
    return InceptionTimeClassifier(n_classifiers=1, file_path=f"{workdir}/", callbacks=callbacks, random_state=seed)


def main(data_directory: Path, workdir: Path, seconds: float, core_count: int, seed: int, variant: str) -> None:
    from aeon.classification.convolution_based import RocketClassifier

    is_rocket = variant == "rocket"
    model = (
        RocketClassifier(n_jobs=core_count, random_state=seed)
        if is_rocket
        else create_inception_time(workdir, seconds, seed)
    )
    model.fit(*read_series(data_directory, "train", "validation"))
    print("finished", flush=True)

    series, labels = read_series(data_directory, "test")
    result = {
        "parameters": None if is_rocket else sum(member.model_.count_params() for member in model.classifiers_),
        "versions": {name: version(name) for name in ("aeon", "numba" if is_rocket else "keras")},
        "epochs": None if is_rocket else len(model.classifiers_[0].history.epoch),
        "test": {"accuracy": float(np.mean(model.predict(series) == labels)), "count": len(labels)},
    }
    (workdir / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4]), int(sys.argv[5]), sys.argv[6])
