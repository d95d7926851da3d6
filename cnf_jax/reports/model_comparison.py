"""Compares the stored scores of several models with their latency on this machine."""

import math
import os
import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cnf_jax.errors import UserError
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.plots.comparisons import draw_score_against_cost
from cnf_jax.plots.output import make_displayable
from cnf_jax.runtime import hardware
from cnf_jax.training.workdir import RESULT_FILE, find_workdir, read_json
from cnf_jax.zoo.serialization import load

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_MODELS = 64
_MAX_BATCH_SIZE, _MAX_BATCH_PIXELS = 256, 2**18
_ROUND_COUNT = 9
_MIN_MEASUREMENT_SECONDS = 0.05


def compare(models: Sequence[str | os.PathLike[str]]) -> tuple[list[dict[str, Any]], "Figure"]:
    """Measures the latency of `predict` for each model, and plots the model's stored score against it.

    The score is the first metric of the task: `accuracy`, or `mae` for regression. It is the validation score if every
    model has one, because the figure is used for model selection, and otherwise the test score.

    Args:
        models: 1 to 64 finished workdirs or names of shipped models, with the same data set and task.

    Returns:
        A row per model and a matplotlib figure. A row has the model's name, its score, and the milliseconds per batch
        of one example and of up to 256 examples.

    Examples:
        >>> import cnf_jax
        >>> (row,), figure = cnf_jax.compare(["runs/quickstart"])
        >>> list(row)
        ['model', 'validation accuracy', 'milliseconds per batch of 1', 'milliseconds per batch of 256']
    """
    if isinstance(models, str | os.PathLike) or not 1 <= len(models) <= _MAX_MODELS:
        raise UserError(f"models must be a list of 1 to {_MAX_MODELS} workdirs or names of shipped models.")
    loaded = {str(source): load(source) for source in models}
    results = {name: _read_result(name, trained) for name, trained in loaded.items()}
    split = next((split for split in ("validation", "test") if all(split in each for each in results.values())), None)
    if split is None:
        raise UserError("The models have no scores on a common split. Pass finished workdirs, or shipped models.")
    if len(set(map(_get_comparison_key, loaded.values()))) > 1:
        raise UserError("The models differ in their data set, task or classes. Compare models that agree in these.")

    hardware.enable_compilation_cache()
    pixel_count = max(math.prod(trained.preprocessing.raw_shape[:-1]) for trained in loaded.values())
    batch_sizes = sorted({1, int(np.clip(_MAX_BATCH_PIXELS // pixel_count, 1, _MAX_BATCH_SIZE))})
    latencies = {f"milliseconds per batch of {size}": measure_latencies(loaded, size) for size in batch_sizes}
    task = next(iter(loaded.values())).main_task
    metric_name = task.metric_names[0]
    score_column, is_percentage = f"{split} {metric_name}", metric_name.endswith("accuracy")
    rows = [
        {"model": name, score_column: results[name][split][metric_name]}
        | {column: 1000 * seconds[name] for column, seconds in latencies.items()}
        for name in loaded
    ]
    base_names = [Path(name).name or name for name in loaded]
    figure = draw_score_against_cost(
        base_names if len(set(base_names)) == len(base_names) else list(loaded),
        (100 if is_percentage else 1) * np.array([row[score_column] for row in rows], float),
        np.zeros(len(rows)),
        {column: np.array([row[column] for row in rows]) for column in latencies},
        f"{score_column} in %" if is_percentage else score_column,
        higher_is_better=task.get_metric(metric_name).higher_is_better,
    )
    return rows, make_displayable(figure)


def measure_latencies(models: Mapping[str, TrainedModel], batch_size: int) -> dict[str, float]:
    """Returns each model's median seconds per batch.

    The models are measured in alternation, because a machine's speed drifts. The first round compiles, and is dropped.
    """
    batches = {name: _create_random_batch(trained, batch_size) for name, trained in models.items()}
    rounds = [{name: _time_predict(models[name], batches[name]) for name in models} for _ in range(1 + _ROUND_COUNT)]
    return {name: statistics.median(seconds[name] for seconds in rounds[1:]) for name in models}


def _read_result(source: str, trained: TrainedModel) -> dict[str, Any]:
    """Returns the scores by split, from the workdir's result file or else from the model card."""
    workdir = find_workdir(source)
    return read_json(workdir / RESULT_FILE) if workdir and (workdir / RESULT_FILE).exists() else trained.card


def _get_comparison_key(trained: TrainedModel) -> tuple[Any, ...]:
    return trained.config["data"]["name"], *((target.task_name, target.output_names) for target in trained.targets)


def _create_random_batch(trained: TrainedModel, batch_size: int) -> np.ndarray:
    preprocessing, input_spec = trained.preprocessing, trained.file_intake
    maximum = input_spec.value_range.maximum if input_spec.value_range else input_spec.white or 128
    values = maximum * np.random.RandomState(0).rand(batch_size, *preprocessing.raw_shape)
    return values.astype(preprocessing.raw_dtype)


def _time_predict(trained: TrainedModel, batch: np.ndarray) -> float:
    """Returns the mean seconds per call of `predict`, over at least `_MIN_MEASUREMENT_SECONDS`."""
    start_time, call_count = time.perf_counter(), 0
    while not call_count or time.perf_counter() - start_time < _MIN_MEASUREMENT_SECONDS:
        trained.predict(batch)
        call_count += 1
    return (time.perf_counter() - start_time) / call_count
