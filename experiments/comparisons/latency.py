"""Times ONNX graphs at batch 1 in onnxruntime."""

import statistics
import timeit
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import onnxruntime

_ROUND_COUNT, _CALLS_PER_ROUND = 9, 50


def measure_latencies(paths: Mapping[str, Path]) -> dict[str, float]:
    """Returns the median seconds per call. The graphs alternate, and only one session's threads exist at a time."""
    samples: dict[str, list[float]] = {name: [] for name in paths}
    for _ in range(_ROUND_COUNT):
        for name, path in paths.items():
            samples[name] += timeit.repeat(_create_call(path), number=1, repeat=_CALLS_PER_ROUND)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def _create_call(path: Path) -> Callable[[], object]:
    session = onnxruntime.InferenceSession(path)
    (graph_input,) = session.get_inputs()
    pixels = np.random.default_rng(0).integers(256, size=(1, *graph_input.shape[1:]), dtype=np.uint8)
    inputs = {graph_input.name: pixels if "uint8" in graph_input.type else pixels / np.float32(255)}
    return lambda: session.run(None, inputs)
