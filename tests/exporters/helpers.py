"""Helpers that the exporter tests share."""

import jax
import numpy as np
import pytest

from cnf_jax.data.preprocessing import Preprocessing
from cnf_jax.inference.trained_model import TrainedModel
from tests.helpers import create_random_variables, create_test_spec

CLASS_NAMES = ("cat", "=dog", 'vögel "é"')


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def create_random_model(name="fabric", shape=(5, 6, 3), dtype="uint8", preprocessing=None, **options):
    """Returns a model with random variables, scaled so that its probabilities are neither uniform nor saturated."""
    options = ({"layers": 2, "channels": 4, "scales": 2} if "fabric" in name else {}) | {"num_classes": 3} | options
    statistics = {"mean": (120.0, 90.0, 140.0)[: shape[-1]], "deviation": (70.0, 60.0, 80.0)[: shape[-1]]}
    classes_by_task = {"segmentation": {"mask": CLASS_NAMES}, "joint": {"label": CLASS_NAMES, "mask": ("no", "yes")}}
    classes = classes_by_task.get(options.get("task"), {"label": CLASS_NAMES})
    preprocessing = Preprocessing(shape, dtype, **statistics | (preprocessing or {}))
    model_spec = create_test_spec(name, options, preprocessing, classes)
    variables = create_random_variables(model_spec.model, model_spec.input_shape)

    def scale_kernel(path, x):
        return x * np.float32(min(1, (3 / x.shape[-2]) ** 0.5)) if path[-1].key == "kernel" else x

    return TrainedModel.from_variables(model_spec, jax.tree.map_with_path(scale_kernel, variables))
