"""Reads the examples that a stored model is scored on: a split of its data set, or a directory with targets."""

import contextlib
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from cnf_jax.data.custom.config import CustomDataConfig
from cnf_jax.data.custom.loading import read_labeled_examples
from cnf_jax.data.dataset import Examples
from cnf_jax.data.registry import CUSTOM
from cnf_jax.errors import UserError
from cnf_jax.evaluation.evaluator import convert_examples
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.runtime.filesystem import Location
from cnf_jax.tasks.targets import prepare_targets, validate_examples
from cnf_jax.training.config import DataConfig, parse_config
from cnf_jax.training.experiment import read_dataset
from cnf_jax.training.resume_validation import describe_data
from cnf_jax.training.workdir import (
    DATA_FILE,
    DIGESTS_FILE,
    SPLITS_FILE,
    collect_digests,
    has_other_mask_data,
    read_json,
)
from cnf_jax.zoo.model_sources import CONFIG_FILE

DIRECTORY_KEYS = (
    "labels",
    "label_column",
    "file_column",
    "ignore_label",
    "mask_orientation",
    "skip_bad_files",
    "memory_mib",
)
"""The keys under `data` that apply to another directory. The model's input specification replaces the others."""

_DIRECTORY_ADVICE = "To score other examples, use: cnf-jax evaluate MODEL DIRECTORY"


def read_split_examples(trained: TrainedModel, data: DataConfig, split: str, workdir: Location | None) -> Examples:
    """Returns the examples of `split`, after checking that `data` is the data set that `trained` was trained on."""
    if data.name == CUSTOM and not (workdir and (workdir / SPLITS_FILE).exists()):
        raise UserError(f"Pass the workdir: its {SPLITS_FILE} lists the files that were held out. {_DIRECTORY_ADVICE}")
    dataset, targets = prepare_targets(read_dataset(data), data.task, data.ignore_label)
    if workdir and has_other_mask_data(workdir, dataset):
        with contextlib.suppress(UserError):
            without_lists, other_targets = prepare_targets(read_dataset(replace(data, labels="folders")), data.task)
            if not has_other_mask_data(workdir, without_lists):
                dataset, targets = without_lists, other_targets
    dataset_outputs = {(target.task_name, target.output_names) for target in targets}
    if dataset.intake and dataset.intake.masks:  # a model that was trained without a legend has the default names
        dataset_outputs |= {(target.task_name, dataset.intake.masks.class_names) for target in targets}
    if any((target.task_name, target.output_names) not in dataset_outputs for target in trained.targets):
        raise UserError(f"data.name={data.name} has other classes or values than the model. Set its training data set.")
    if dataset.intake not in (None, trained.dataset_input_spec):
        raise UserError(
            f"This data has another input specification than the model's training data. {_DIRECTORY_ADVICE}"
        )
    if (examples := dataset.splits.get(split)) is None:
        raise UserError(f"The data set {data.name} has no {split} split. Choose another --split.")
    if data.name == CUSTOM and workdir:
        examples = _select_recorded_examples(examples, set(read_json(workdir / SPLITS_FILE).get(split, ())), split)
    return convert_examples(trained, examples)


def _select_recorded_examples(examples: Examples, recorded_names: set[str], split: str) -> Examples:
    """Keeps the examples in `recorded_names`, since a changed directory may have training files in other splits."""
    is_recorded = np.array([str(name) in recorded_names for name in examples["name"]])
    if not is_recorded.any():
        raise UserError(f"The data has changed, and none of the run's {split} files remains. {_DIRECTORY_ADVICE}")
    if not is_recorded.all() or is_recorded.sum() < len(recorded_names):
        counts = f"{is_recorded.sum():,} of the run's {len(recorded_names):,} {split} files"
        print(f"The data has changed since the run. Scoring {counts}, and no others.", file=sys.stderr)
    return examples if is_recorded.all() else {name: column[is_recorded] for name, column in examples.items()}


def read_training_digests(workdir: Location, directory: Path) -> dict[str, list[int]]:
    """Returns the content digests of the run's train and validation examples, by split.

    A workdir without `DIGESTS_FILE` gets them from its `data.dir`, or from `directory` if the data has moved there.
    """
    if (workdir / DIGESTS_FILE).exists():
        return read_json(workdir / DIGESTS_FILE)
    data = parse_config(read_json(workdir / CONFIG_FILE)).data
    if data.name != CUSTOM or not (workdir / SPLITS_FILE).exists():
        return {}
    with contextlib.suppress(UserError):  # data that the run's config cannot read is not its training data
        dataset = read_dataset(replace(data, dir=str(directory)) if data.is_missing else data)
        dataset, _ = prepare_targets(dataset, data.task)
        if describe_data(dataset) == read_json(workdir / DATA_FILE):
            return collect_digests(dataset)
        if not data.is_missing:  # the data has changed, so its splits differ from the recorded ones
            digest_by_name = {
                name: digest
                for examples in dataset.splits.values()
                for name, digest in zip(examples["name"], examples["digest"].tolist(), strict=True)
            }
            names_by_split = read_json(workdir / SPLITS_FILE)
            return {
                split: [digest_by_name[name] for name in names_by_split.get(split, ()) if name in digest_by_name]
                for split in ("train", "validation")
            }
    return {}


def read_directory_examples(
    trained: TrainedModel, data: DataConfig, directory: Path, split: str | None, digests: Mapping[str, list[int]]
) -> Examples:
    """Returns the examples in `directory`, except those that `digests` lists under a split other than `split`."""
    if len(trained.targets) > 1:
        raise UserError("A directory has labels or masks, but this model needs both. Use cnf_jax.evaluate on arrays.")
    reader_config = CustomDataConfig(**{key: getattr(data, key) for key in DIRECTORY_KEYS})
    excluded_digests = {digest for name, values in digests.items() if name != split for digest in values}
    task = trained.main_task
    examples = read_labeled_examples(
        directory, trained.file_intake, task.reader_name, task.spec.output_names, reader_config, split, excluded_digests
    )
    return validate_examples(examples, [task], None, "evaluation")
