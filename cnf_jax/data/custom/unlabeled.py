"""Reads files that have no targets, for a teacher to label. The files are those that `cnf-jax predict` would read."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from cnf_jax.data.custom.config import CustomDataConfig
from cnf_jax.data.custom.decoding import ExampleDecoder
from cnf_jax.data.custom.header_scan import ScannedExample, scan_headers
from cnf_jax.data.custom.layouts import class_directories
from cnf_jax.data.custom.layouts.registry import LAYOUTS, open_data_source
from cnf_jax.data.custom.manifest import Entry, Manifest
from cnf_jax.data.custom.prediction_inputs import list_examples, list_inputs
from cnf_jax.data.custom.relative_path import parse_paths
from cnf_jax.data.custom.spec_inference import infer_input_spec
from cnf_jax.data.custom.splitting import apply_group_pattern, compute_splits
from cnf_jax.data.custom.volume_decoding import VolumeDecoder
from cnf_jax.data.custom.volume_inference import group_by_subject
from cnf_jax.data.dataset import Examples
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.errors import UserError

SOURCES = "source"
"""The column with the `ExampleSource` of each example."""


def is_unlabeled_directory(path: Path, config: CustomDataConfig) -> bool:
    """Returns whether `path` has input files, at most one class directory, and no table, mask or annotation."""
    if not path.is_dir() or config.labels or config.label_column:
        return False
    source = open_data_source(path, config)
    if source.file_index.root != path or not source.media_files or len(set(source.directory_labels.values())) > 1:
        return False
    return not any(layout.match_source(source) for layout in LAYOUTS if layout is not class_directories.LAYOUT)


def read_unlabeled_examples(path: Path, input_spec: InputSpec, config: CustomDataConfig, notes: list[str]) -> Examples:
    """Returns all examples at `path`, converted with `input_spec`."""
    manifest, examples = _scan_files(path, input_spec, config, notes)
    decoder, examples = _decode_examples(manifest, examples, input_spec, config)
    return _take_columns(decoder, examples)


def read_unlabeled_splits(
    path: Path, input_spec: InputSpec, config: CustomDataConfig, notes: list[str]
) -> tuple[dict[str, Examples], InputSpec]:
    """Returns the splits of the examples at `path`, and `input_spec` with the size and channels that `config` sets."""
    manifest, examples = _scan_files(path, input_spec, config, notes)
    changes = {key: value for key in ("channels", "sample_rate") if (value := getattr(config, key))}
    input_spec = replace(input_spec, **changes)
    if (config.size or config.max_size) and not input_spec.normalize_digits:
        input_spec = replace(input_spec, size=infer_input_spec(examples, config, input_spec.masks).size)
    decoder, examples = _decode_examples(manifest, examples, input_spec, config)
    group_by_subject(examples, notes)
    splits = compute_splits(examples, [0] * len(examples), config, notes, merge_strata=True)
    return {split: _take_columns(decoder, members) for split, members in splits.items()}, input_spec


def list_groups(names: list[str], pattern: str) -> list[str | None]:
    """Returns the match of `data.groups=pattern` in each of `names`."""
    manifest = Manifest([Entry(name, name) for name in names])
    apply_group_pattern(manifest, pattern)
    return [entry.group for entry in manifest.entries]


def _scan_files(
    path: Path, input_spec: InputSpec, config: CustomDataConfig, notes: list[str]
) -> tuple[Manifest, list[ScannedExample]]:
    errors: list[UserError] = []
    sources = list_examples(list_inputs([path], errors.append, input_spec), input_spec, errors.append)
    paths = parse_paths([name for _, name in sources])
    entries = [Entry(name, source, split=each.split) for (source, name), each in zip(sources, paths, strict=True)]
    manifest = Manifest(entries, notes=notes, errors=list(map(str, errors)))
    apply_group_pattern(manifest, config.groups)
    if not (examples := scan_headers(manifest, input_spec.rank, memory_mib=config.memory_mib)):
        manifest.raise_collected_errors(skip_bad_files=False, has_examples=False)
        raise UserError(f"{path} has no example that the teacher can read.")
    return manifest, examples


def _decode_examples(
    manifest: Manifest, examples: list[ScannedExample], input_spec: InputSpec, config: CustomDataConfig
) -> tuple[ExampleDecoder, list[ScannedExample]]:
    """Returns the decoder and the valid `examples`, in an order that is independent of their file names."""
    decoder = VolumeDecoder(input_spec, 0, config.memory_mib) if input_spec.volume else ExampleDecoder(input_spec, 0)
    return decoder, sorted(decoder.decode_examples(manifest, examples, config), key=lambda example: example.digest)


def _take_columns(decoder: ExampleDecoder, examples: list[ScannedExample]) -> Examples:
    return decoder.take_columns(examples) | {
        "digest": np.array([example.digest for example in examples], np.uint64),
        SOURCES: np.fromiter((example.entry.input for example in examples), object),
    }
