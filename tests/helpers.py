"""Shared test utilities: synthetic data sets, tiny configs and models, and subprocess execution."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

from cnf_jax.data.columns import LazyColumn
from cnf_jax.data.dataset import Dataset, TargetSpec

ROOT = Path(__file__).parents[1]


def create_bar_examples(count, seed, size=4):
    """Returns noise images with one bright row (label 0) or column (label 1), and masks of those bars."""
    random = np.random.RandomState(seed)
    labels = random.randint(2, size=count)
    masks = np.zeros((count, size, size), np.uint8)
    for mask, label in zip(masks, labels, strict=True):
        (mask.T if label else mask)[random.randint(size)] = 1
    images = (random.randint(60, size=masks.shape) + 180 * masks).astype(np.uint8)[..., None]
    return {"input": images, "label": labels, "mask": masks}


def create_bar_dataset(targets=("label",), train=48, size=4):
    splits = [create_bar_examples(count, seed, size) for seed, count in enumerate((train, 37, 21))]
    splits = [{name: split[name] for name in ("input", *targets)} for split in splits]
    return Dataset(*splits, class_names=("row", "column"), mask_class_names=("background", "bar"))


def create_lazy_column(array, reads=None):
    """Wraps `array` in a `LazyColumn`, which appends the index of each row that it reads to `reads`."""

    def read_row(row):
        (reads if reads is not None else []).append(row)
        return array[row]

    rows = np.arange(len(array))
    return LazyColumn(read_row, rows, np.tile(array.shape[1:], (len(array), 1)), array.dtype, rows.astype(np.uint64))


def create_tiny_config(**changes):
    config = {
        "model": {"layers": 2, "channels": 4, "scales": 2},
        "train": {"epochs": 10, "batch_size": 16, "precision": "float32"},
        "log": {"tensorboard": False, "every_steps": 4},
    }
    return config | {key: config[key] | value if key in config else value for key, value in changes.items()}


def call_at_step(monkeypatch, step, action):
    """Calls `action` once, after the training loop has logged the row of `step`."""
    from cnf_jax.training.progress import ProgressReporter

    record_row, pending = ProgressReporter.record_row, [action]

    def record_and_call(self, row):
        record_row(self, row)
        if row["step"] == step and pending:
            pending.pop()()

    monkeypatch.setattr(ProgressReporter, "record_row", record_and_call)


def run_python(*arguments, cwd=ROOT, **environment):
    env = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, cwd=cwd, env=env)


def assert_trees_close(actual, expected, tolerance=1e-4):
    """Compares each leaf with `tolerance` relative to its largest expected magnitude, or to 1 if that is smaller."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, actual_leaf), expected_leaf in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        limit = tolerance * max(1, float(np.abs(expected_leaf).max()))
        name = jax.tree_util.keystr(path)
        np.testing.assert_allclose(actual_leaf, expected_leaf, rtol=0, atol=limit, equal_nan=False, err_msg=name)


def create_random_variables(model, input_shape, seed=0):
    """Returns variables without compiling `model.init`. Every entry is random, including masked kernel taps."""
    from cnf_jax.models.summary import get_variable_shapes

    random = np.random.RandomState(seed)

    def sample_leaf(path, leaf):
        if path[-1].key in ("variance", "scale", "batches"):
            return random.uniform(0.5, 1.5, leaf.shape).astype(np.float32)
        return random.normal(0, 0.3, leaf.shape).astype(np.float32)

    return jax.tree.map_with_path(sample_leaf, get_variable_shapes(model, input_shape))


def create_test_spec(name, options, preprocessing, classes, **fields):
    """Returns a `ModelSpec` with the class names `classes`, by target, and the input specification of its shapes."""
    from cnf_jax.inference.model_spec import ModelSpec
    from cnf_jax.zoo.input_specs import create_base_input_spec

    task_names = {"label": "classification", "mask": "segmentation"}
    targets = tuple(TargetSpec(target, task_names[target], tuple(names)) for target, names in classes.items())
    fields.setdefault("file_intake", create_base_input_spec(preprocessing, targets))
    return ModelSpec(name, options, preprocessing, targets, **fields)


def prepare_test_experiment(config, dataset=None, source=None):
    from cnf_jax.training.config import get_explicit_values, parse_config
    from cnf_jax.training.experiment import prepare_experiment

    parsed_config = parse_config(config)
    return prepare_experiment(parsed_config, get_explicit_values(config, parsed_config), dataset, source)
