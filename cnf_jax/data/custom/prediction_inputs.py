"""Lists the examples in the files and directories that `cnf-jax predict` is given."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from cnf_jax.data.custom.file_index import index_directory
from cnf_jax.data.custom.series_inputs import expand_series_files, find_series_files, is_series_spec
from cnf_jax.data.custom.volume_files import group_volume_files
from cnf_jax.data.file import create_file_error
from cnf_jax.data.formats.dicom import is_dicom_file
from cnf_jax.data.formats.registry import SUFFIXES, ExampleSource
from cnf_jax.data.formats.unsupported import reject_unsupported_format
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.errors import UserError
from cnf_jax.runtime.filesystem import as_path

_METADATA_SUFFIXES = (
    *(".txt", ".md", ".rst", ".html", ".log", ".doc", ".docx", ".url", ".lnk", ".bak", ".lock", ".md5", ".sha256"),
    *(".csv", ".tsv", ".xls", ".xlsx", ".ods", ".json", ".jsonl", ".geojson", ".xml", ".yaml", ".yml", ".toml"),
    *(".ini", ".cfg", ".db", ".cache", ".py", ".ipynb", ".sh", ".bat", ".r", ".m", ".safetensors", ".onnx"),
    *(".xmp", ".aae", ".tfw", ".jgw", ".pgw", ".prj", ".ovr", "readme", "license", "licence", "makefile"),
)


def list_examples(
    files: list[tuple[Path, str]], input_spec: InputSpec, on_error: Callable[[UserError], None]
) -> list[tuple[ExampleSource, str]]:
    """Returns the source and the name of each example in `files`, which is the result of `list_inputs`."""
    if is_series_spec(input_spec):
        return expand_series_files(files, input_spec, on_error)
    return group_volume_files(files, input_spec, on_error)


def list_inputs(
    paths: Iterable[str | os.PathLike[str]], on_error: Callable[[UserError], None], input_spec: InputSpec | None = None
) -> list[tuple[Path, str]]:
    """Returns the path and the relative name of each file in `paths`, and of each supported file in its directories.

    `on_error` is called for each unsupported file in a directory, except for text, tables, code and sidecar files.
    Tables and other files of series are listed only if `input_spec` is that of a model of series.
    """
    inputs, advice = [], "Convert it to PNG, TIFF or WAV, or move it."
    for path in map(as_path, paths):
        if not path.exists():
            raise UserError(f"The file or directory {path} does not exist.")
        if not path.is_dir():
            inputs.append((path, path.name))
            continue
        file_index = index_directory(path)
        names = [name for name in file_index.files if name.lower().endswith(SUFFIXES) or is_dicom_file(path / name)]
        if input_spec and is_series_spec(input_spec):
            names = sorted({*names, *find_series_files(file_index)})
        for name in sorted(set(file_index.files).difference(names, file_index.find_by_suffix(*_METADATA_SUFFIXES))):
            try:
                reject_unsupported_format(path / name)
                raise create_file_error(path / name, "its format is not supported", advice)
            except UserError as error:
                on_error(error)
        if not names:
            summary = f"{path} contains no file in a supported format: {', '.join(SUFFIXES)}."
            raise UserError("\n".join([summary, *file_index.describe_unsupported_files()]))
        inputs += [(path / name, name) for name in names]
    return inputs
