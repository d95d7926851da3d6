"""The entry points that load user data as a `Dataset` for training, or as `Examples` for evaluation.

A layout lists the examples in a `Manifest`, and the task's `TargetReader` parses their targets. A first pass then scans
the headers, from which the `InputSpec` is inferred, and a second pass decodes the inputs.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cnf_jax.data.builtin.source import get_tfds_data_directory
from cnf_jax.data.custom.config import CustomDataConfig
from cnf_jax.data.custom.decoding import ExampleDecoder
from cnf_jax.data.custom.file_index import FileIndex
from cnf_jax.data.custom.header_scan import ScannedExample, compute_digest, scan_headers
from cnf_jax.data.custom.label_validation import are_continuous, find_ignored_labels
from cnf_jax.data.custom.layouts.base import DataSource
from cnf_jax.data.custom.layouts.registry import open_data_source
from cnf_jax.data.custom.manifest import Manifest
from cnf_jax.data.custom.names import get_class_key
from cnf_jax.data.custom.series_inputs import add_channel_names, describe_series
from cnf_jax.data.custom.spec_inference import infer_input_spec
from cnf_jax.data.custom.splitting import apply_group_pattern
from cnf_jax.data.custom.target_readers.base import TargetReader
from cnf_jax.data.custom.target_readers.classification import ClassificationReader
from cnf_jax.data.custom.target_readers.detection import DetectionReader
from cnf_jax.data.custom.target_readers.multilabel import MultilabelReader
from cnf_jax.data.custom.target_readers.regression import RegressionReader
from cnf_jax.data.custom.target_readers.segmentation import SegmentationReader
from cnf_jax.data.custom.volume_decoding import VolumeDecoder
from cnf_jax.data.custom.volume_inference import fit_volume_spec, group_by_subject
from cnf_jax.data.custom.volume_manifest import build_volume_manifest
from cnf_jax.data.dataset import Dataset, Examples
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.data.mask_encoding import MaskEncoding
from cnf_jax.errors import UserError, require_choice
from cnf_jax.runtime.filesystem import as_path

TARGET_READERS: dict[str, type[TargetReader]] = {
    "classification": ClassificationReader,
    "multilabel": MultilabelReader,
    "segmentation": SegmentationReader,
    "regression": RegressionReader,
    "detection": DetectionReader,
}
_DEFAULT_CONFIG = CustomDataConfig()


@dataclass(frozen=True)
class DatasetPreview:
    """The information about a data set that is available before its inputs are decoded.

    Attributes:
        task_name: The task of the targets.
        output_names: The class names, or the names of the regression values.
        read_samples: Decodes up to the given number of evenly spaced readable inputs, with the `InputSpec` of the
            unadapted config.
    """

    task_name: str
    output_names: tuple[str, ...]
    read_samples: Callable[[int], list[np.ndarray]]


ConfigAdapter = Callable[[DatasetPreview], CustomDataConfig]


def load_custom_dataset(path: Path, config: CustomDataConfig, adapt_config: ConfigAdapter | None = None) -> Dataset:
    """Loads and splits the data at `path`.

    Args:
        path: A directory, archive, table or .npz file.
        config: The options for reading and splitting the data.
        adapt_config: Called once, after the header scan and before any input is decoded. Its result replaces `config`,
            and may differ from it only in `size` and `normalize_digits`.
    """
    return _load_dataset(open_data_source(as_path(path), config), adapt_config)


def load_tfds_dataset(
    name: str, directory: Path | None, config: CustomDataConfig, adapt_config: ConfigAdapter | None = None
) -> Dataset:
    """Loads and splits a TFDS data set.

    Args:
        name: The name of the data set, optionally with a config and a version, as in `beans:0.1.0`.
        directory: The `data_dir` of TFDS, or None for the default.
        config: The options for reading and splitting the data.
        adapt_config: As for `load_custom_dataset`.
    """
    file_index = FileIndex(directory or get_tfds_data_directory(), [], [])
    return _load_dataset(DataSource(file_index, config, tfds_name=name), adapt_config)


def read_labeled_examples(
    path: str | Path,
    input_spec: InputSpec,
    task_name: str,
    output_names: Sequence[str],
    config: CustomDataConfig = _DEFAULT_CONFIG,
    split: str | None = None,
    excluded_digests: Set[int] = frozenset(),
) -> Examples:
    """Reads the examples at `path` for the evaluation of a model, and prints the notes to standard error.

    Args:
        path: A directory, archive, table or .npz file.
        input_spec: The model's input specification.
        task_name: The model's task.
        output_names: The model's class names or value names. Labels and columns are matched to them by name.
        config: The options for reading the data.
        split: The split to read if the data has splits. The default is the first of test, validation and train.
        excluded_digests: The digests of the examples to skip, because the model was trained or validated on them.

    Returns:
        The inputs and the targets, in the model's output order and with `config.ignore_label` applied.
    """
    require_choice("data.task", task_name, TARGET_READERS)
    config = replace(config, task=task_name)
    source = replace(open_data_source(as_path(path), config), model_channel_names=input_spec.channel_names)
    manifest, config = build_volume_manifest(replace(source, model_output_names=tuple(output_names)), input_spec.rank)
    if manifest.task_name not in (None, task_name):
        raise UserError(f"{path} has targets for {manifest.task_name}, but the model's task is {task_name}.")
    reader = TARGET_READERS[task_name](manifest, config, output_names)
    reader.read_targets()
    _select_split(manifest, split, path)
    reader.resolve_names()
    input_spec = reader.adapt_input_spec(input_spec)
    scanned_examples = scan_headers(manifest, input_spec.rank, config.mask_orientation, config.memory_mib)
    _require_examples(manifest, scanned_examples)
    decoder, examples, excluded_names = _create_decoder(input_spec, len(output_names), config), [], []
    for example in decoder.decode_examples(manifest, scanned_examples, config):
        if excluded_digests and not excluded_digests.isdisjoint(_list_digests(example, input_spec)):
            excluded_names.append(example.entry.name)
        else:
            examples.append(example)
    if not examples:
        raise UserError(
            f"The model was trained or validated on every example in {path}. Use other examples, "
            "or pass --split=train to evaluate on the training examples."
        )
    manifest.note_skipped(excluded_names, "example(s) that the model was trained or validated on")
    for note in manifest.notes + describe_series(input_spec, examples):
        print(note, file=sys.stderr)
    return {**decoder.take_columns(examples), **reader.build_columns(examples)}


def _load_dataset(source: DataSource, adapt_config: ConfigAdapter | None) -> Dataset:
    config = source.config
    if config.task is not None:
        require_choice("data.task", config.task, TARGET_READERS)
    manifest, config = build_volume_manifest(source, config.rank)
    task_name = _resolve_task_name(manifest, config)
    reader = TARGET_READERS[task_name](manifest, config, None)
    reader.read_targets()
    apply_group_pattern(manifest, config.groups)
    reader.resolve_names()
    examples = reader.inspect_examples(scan_headers(manifest, config.rank, config.mask_orientation, config.memory_mib))
    _require_examples(manifest, examples)
    if adapt_config:
        read_samples = functools.partial(_read_samples, examples, config, reader.mask_encoding)
        config = adapt_config(DatasetPreview(task_name, reader.output_names, read_samples))
    input_spec = infer_input_spec(examples, config, reader.mask_encoding)
    if reader.keeps_input_size:
        if input_spec.normalize_digits:
            raise UserError("data.normalize_digits would move the pixels away from their boxes. Unset it.")
        input_spec = replace(input_spec, size=None)
    input_spec = add_channel_names(input_spec, examples)
    decoder = _create_decoder(input_spec, len(reader.output_names), config)
    examples = decoder.decode_examples(manifest, examples, config)
    manifest.notes += describe_series(input_spec, examples)
    if not manifest.is_array_backed:  # ordering by content makes the splits independent of file names and formats
        examples.sort(key=lambda example: (example.digest, get_class_key(example.entry.label), example.entry.values))
    fields: dict[str, Any] = reader.dataset_fields
    group_by_subject(examples, manifest.notes)
    splits = reader.split_examples(examples)
    if input_spec.volume:
        input_spec = fit_volume_spec(input_spec, splits["train"], manifest.notes)
        decoder = _create_decoder(input_spec, len(reader.output_names), config)
    for split, members in splits.items():
        digests = np.array([example.digest for example in members], np.uint64)
        fields[split] = {**decoder.take_columns(members), **reader.build_columns(members), "digest": digests}
    return Dataset(**fields, intake=input_spec, notes=tuple(manifest.notes))


def _create_decoder(input_spec: InputSpec, class_count: int, config: CustomDataConfig) -> ExampleDecoder:
    if input_spec.volume:
        return VolumeDecoder(input_spec, class_count, config.memory_mib)
    return ExampleDecoder(input_spec, class_count)


def _resolve_task_name(manifest: Manifest, config: CustomDataConfig) -> str:
    """Returns the task that the layout determined, or else `config.task`, or else the one that the labels suggest."""
    task_name = manifest.task_name or config.task
    if task_name is None and manifest.label_column is not None:
        ignored_labels = find_ignored_labels({entry.label for entry in manifest.entries}, config.ignore_label)
        labels = [entry.label for entry in manifest.entries if entry.label not in ignored_labels]
        task_name = "regression" if are_continuous(labels, manifest.label_column) else None
    if task_name == "regression" and config.task is None:
        manifest.notes.append(
            "The targets are continuous numbers, so the task is regression. "
            "If each number in one column is a class, set data.task=classification."
        )
    return task_name or "classification"


def _read_samples(
    examples: list[ScannedExample], config: CustomDataConfig, mask_encoding: MaskEncoding | None, count: int
) -> list[np.ndarray]:
    """Divides `examples` into `count` intervals, and decodes the first readable input of each."""
    input_spec, samples = infer_input_spec(examples, config, mask_encoding), []
    sources = [example.entry.input for example in examples if len(example.header.size) == input_spec.rank]
    count = min(count, len(sources))
    for index in range(count):
        for source in sources[index * len(sources) // count : (index + 1) * len(sources) // count]:
            with contextlib.suppress(UserError):  # the second pass reports the error
                samples.append(input_spec.read(source))
                break
    return samples


def _select_split(manifest: Manifest, split: str | None, path: str | Path) -> None:
    entry_splits = {entry.split for entry in manifest.entries}
    available_splits = [name for name in ("test", "validation", "train") if name in entry_splits]
    if not available_splits:
        return
    split = split or available_splits[0]
    if split not in available_splits:
        raise UserError(f"{path} has no {split} split. It has: {', '.join(available_splits)}.")
    manifest.notes.append(f"Reading the {split} split of {path}.")
    manifest.entries = [entry for entry in manifest.entries if entry.split == split]


def _require_examples(manifest: Manifest, examples: Sequence[ScannedExample]) -> None:
    if not examples:
        manifest.raise_collected_errors(skip_bad_files=False, has_examples=False)
        raise UserError(" ".join(["The data has no example with a target.", *manifest.notes]))


def _list_digests(example: ScannedExample, input_spec: InputSpec) -> tuple[int, int]:
    """Returns the digests of the file's bytes and of its pixels. A run stores the former only for very large data."""
    is_decoded = input_spec.volume is not None or example.digest != example.file_digest
    return example.file_digest, example.digest if is_decoded else compute_digest(input_spec.read(example.entry.input))
