"""Lists the series in the files that `cnf-jax predict` is given, and adapts an `InputSpec` to series."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cnf_jax.data.custom.file_index import FileIndex
from cnf_jax.data.custom.header_scan import ScannedExample
from cnf_jax.data.custom.layouts.npz import create_row_source, get_array_role
from cnf_jax.data.custom.layouts.series_files import SERIES_SUFFIXES, remove_format_copies
from cnf_jax.data.custom.recordings import extract_recording, find_label_tables, select_channels
from cnf_jax.data.custom.series_columns import list_sample_columns
from cnf_jax.data.custom.tables import TABLE_SUFFIXES
from cnf_jax.data.custom.wide_tables import MIN_SERIES_LENGTH, extract_series, find_label_column, has_ucr_name
from cnf_jax.data.file import File, create_file_error, read_bytes
from cnf_jax.data.formats.numeric_table import read_numeric_table
from cnf_jax.data.formats.numpy_array import list_npz_keys, map_npy, read_npz
from cnf_jax.data.formats.registry import ExampleSource
from cnf_jax.data.formats.series import Series
from cnf_jax.data.formats.ts_file import is_ts_file, read_ts_file
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.errors import UserError

_MAX_AMBIGUOUS_LENGTH = 16  # a shorter last axis may be channels


def is_series_spec(input_spec: InputSpec) -> bool:
    """Returns whether `input_spec` is that of a model that takes whole series, rather than sound or masks."""
    return input_spec.kind == "array" and input_spec.rank == 1 and bool(input_spec.size) and not input_spec.masks


def find_series_files(file_index: FileIndex) -> list[str]:
    """Returns the files that may contain series, except .npy files. Tables next to arrays are their metadata."""
    names = [name for name in file_index.find_by_suffix(".ts") if is_ts_file(file_index.root / name)]
    names += [*file_index.find_by_suffix(".npz"), *filter(has_ucr_name, file_index.files)]
    tables = [] if names or file_index.find_by_suffix(".npy") else file_index.find_by_suffix(*TABLE_SUFFIXES)
    return names + [name for name in tables if not re.search("prediction|submission", Path(name).name.lower())]


def add_channel_names(input_spec: InputSpec, examples: Sequence[ScannedExample]) -> InputSpec:
    source = examples[0].entry.input
    return replace(input_spec, channel_names=source.channel_names) if isinstance(source, Series) else input_spec


def describe_series(input_spec: InputSpec, examples: Sequence[ScannedExample]) -> list[str]:
    """Returns notes on the resampling of `examples`, and on their missing values."""
    if not is_series_spec(input_spec) or not input_spec.size:
        return []
    notes, lengths = [], [example.header.size[0] for example in examples]
    if set(lengths) != set(input_spec.size):
        notes.append(
            f"The series have {min(lengths):,} to {max(lengths):,} samples. Each is resampled as a whole to "
            f"{input_spec.size[0]:,}, which data.size sets: a longer one is averaged, and a shorter one interpolated."
        )
    sources = [(example.entry.input, length) for example, length in zip(examples, lengths, strict=True)]
    if count := sum(isinstance(x, Series) and np.isnan(x.values[:length]).any() for x, length in sources):
        notes.append(f"The missing values of {count:,} series are interpolated linearly.")
    return notes


def expand_series_files(
    files: list[tuple[Path, str]], input_spec: InputSpec, on_error: Callable[[UserError], None]
) -> list[tuple[ExampleSource, str]]:
    """Returns the source and the name of each series in `files`, without files of labels and copies of a split."""
    paths = [str(path.absolute()) for path, _ in files]
    text_paths = [path for path in paths if path.lower().endswith(SERIES_SUFFIXES)]
    split_paths = [path for path in text_paths if path.lower().endswith(".ts") or has_ucr_name(path)]
    skipped_paths = set(split_paths).difference(remove_format_copies(split_paths))
    skipped_paths.update(find_label_tables(Path(), sorted(set(text_paths).difference(split_paths))))
    if any(get_array_role(path.stem) == "input" for path, _ in files):
        skipped_paths.update(path for path in paths if get_array_role(Path(path).stem) == "target")
    examples: list[tuple[ExampleSource, str]] = []
    for (path, name), absolute_path in zip(files, paths, strict=True):
        try:
            sources = [] if absolute_path in skipped_paths else _list_series(path, input_spec)
        except UserError as error:
            on_error(error)
        else:
            examples += [(source, name + str(source).removeprefix(str(path))) for source in sources]
    return examples


def _list_series(path: Path, input_spec: InputSpec) -> Sequence[ExampleSource]:
    suffix = path.suffix.lower()
    if suffix == ".ts":
        return read_ts_file(path).series
    if suffix in SERIES_SUFFIXES:
        return _list_table_series(path, input_spec)
    if suffix == ".npz":
        file = File(path, read_bytes(path))
        keys = list_npz_keys(file)
        keys = keys if len(keys) == 1 else [key for key in keys if get_array_role(key) == "input"]
        arrays = read_npz(file, keys)
        if not arrays or min(array.ndim for array in arrays.values()) < 2:
            raise create_file_error(path, "it has no stack of series", "Expected an array such as x or x_test.")
        stacks = {f"{path}:{key}" if len(keys) > 1 else str(path): array for key, array in arrays.items()}
    elif suffix == ".npy" and _is_stack(array := map_npy(path), input_spec):
        stacks = {str(path): array}
    else:
        return [path]
    return [
        create_row_source(stack, index, f"{name}[{index}]", 1, input_spec.channels)
        for name, stack in stacks.items()
        for index in range(len(stack))
    ]


def _is_stack(array: np.ndarray, input_spec: InputSpec) -> bool:
    if array.ndim != 2 or input_spec.channels > 1 or min(array.shape) == 1:
        return array.ndim == 3
    return array.shape[1] > _MAX_AMBIGUOUS_LENGTH or array.shape[1:] == input_spec.size


def _list_table_series(path: Path, input_spec: InputSpec) -> list[Series]:
    table = read_numeric_table(path)
    column_count = len(list_sample_columns(table))
    has_named_channel = not set(input_spec.channel_names).isdisjoint(title.casefold() for title in table.titles)
    if input_spec.channels > 1 or has_named_channel or column_count < MIN_SERIES_LENGTH:
        return [select_channels(extract_recording(table), input_spec.channel_names, input_spec.channels)]
    has_samples_only = (column_count,) == input_spec.size and not np.isnan(table.numbers).any()
    label_column = None if table.titles or has_samples_only else find_label_column(table)
    series = extract_series(table, label_column).series  # it omits a column with a title such as `label`
    if label_column is None and (len(series[0].values) - 1,) == input_spec.size and not np.isnan(table.numbers).any():
        cause = "its rows have one more number than the training series, which may be a label"
        raise create_file_error(path, cause, "Remove that column, or give it the title label.")
    return series
