"""Write the predictions of files: as rows of a CSV table, or as mask files."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TextIO

import numpy as np

from cnf_jax.data.custom.names import remove_suffix
from cnf_jax.data.formats.registry import (
    NIFTI_SUFFIXES,
    SUFFIXES,
    TIFF_SUFFIXES,
    ExampleSource,
    is_volume_source,
    read_grid,
)
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.errors import UserError
from cnf_jax.runtime.output_files import OutputDirectory, open_csv_file, write_rows

InputFiles = Sequence[tuple[ExampleSource, str]]
"""The path of each input file, and its name relative to the directory that the user gave."""

_TABLE_FILE = "predictions.csv"
_MASK_DIRECTORY = Path("predictions")
_MASK_RECORD_FILE = ".predicted_masks"


class PredictionWriter(Protocol):
    input_paths: list[ExampleSource]  # the inputs to predict
    output: Path | None  # None for standard output

    def write(self, input_path: ExampleSource, prediction: np.ndarray) -> None: ...


@dataclass
class _TableWriter:
    input_paths: list[ExampleSource]
    output: Path | None
    file: TextIO
    create_rows: Callable[[np.ndarray], Iterable[Iterable[Any]]]

    def write(self, input_path: ExampleSource, prediction: np.ndarray) -> None:
        write_rows(self.file, ([str(input_path), *cells] for cells in self.create_rows(prediction)))


def open_table_writer(
    inputs: InputFiles, output: Path | None, header: Sequence[str], create_cells: Callable[[np.ndarray], Iterable[Any]]
) -> contextlib.AbstractContextManager[PredictionWriter]:
    """Writes one row per file."""
    return open_row_writer(inputs, output, header, lambda prediction: [create_cells(prediction)])


@contextlib.contextmanager
def open_row_writer(
    inputs: InputFiles,
    output: Path | None,
    header: Sequence[str],
    create_rows: Callable[[np.ndarray], Iterable[Iterable[Any]]],
) -> Iterator[PredictionWriter]:
    """Writes a table. `output` is created when the block succeeds, and replaces only an unedited prediction."""
    with contextlib.ExitStack() as stack:
        file = sys.stdout
        if output:
            path = output / _TABLE_FILE if output.is_dir() or not output.suffix else output
            if path.suffix.lower() != ".csv":
                raise UserError(
                    f"These predictions are a table. Give a directory or a .csv file as --output, not {output}."
                )
            (temporary_path,) = stack.enter_context(OutputDirectory(path.parent).replace_files(path))
            file = stack.enter_context(open_csv_file(temporary_path))
        write_rows(file, [["file", *header]])
        yield _TableWriter([path for path, _ in inputs], output, file, create_rows)


class MaskWriter:
    """Writes a mask file per input. A mask never replaces an input, or a file that the user has created or edited."""

    def __init__(self, inputs: InputFiles, output: Path | None, input_spec: InputSpec) -> None:
        output = output or _MASK_DIRECTORY
        self.output: Path | None = output
        self._input_spec = input_spec
        is_directory = output.is_dir() or not (output.is_file() or output.name.lower().endswith((*SUFFIXES, ".csv")))
        self._directory = OutputDirectory(output if is_directory else output.parent, _MASK_RECORD_FILE)
        self._mask_paths = (self._map_to_directory if is_directory else self._map_to_file)(inputs, output)
        self._directory.require_replaceable(*self._mask_paths.values())
        self.input_paths = list(self._mask_paths)

    def write(self, input_path: ExampleSource, prediction: np.ndarray) -> None:
        input_spec = self._input_spec
        with self._directory.replace_files(self._mask_paths[input_path]) as (temporary_path,):
            if is_volume_source(input_path):
                input_spec.write_volume_mask(temporary_path, prediction, read_grid(input_path))
            else:
                size = input_spec.size and input_spec.read_original_size(input_path)
                input_spec.write_mask(temporary_path, prediction, size)

    def _list_suffixes(self, source: ExampleSource) -> tuple[str, ...]:
        """Returns the suffixes that the mask of `source` can have, with the default first."""
        return NIFTI_SUFFIXES[::-1] if is_volume_source(source) else (self._input_spec.mask_suffix, *TIFF_SUFFIXES)

    def _map_to_file(self, inputs: InputFiles, output: Path) -> dict[ExampleSource, Path]:
        input_path, _ = inputs[0]
        if len(inputs) > 1:
            raise UserError(f"There are {len(inputs):,} masks to write. Give a directory as --output, not {output}.")
        if output.exists() and output.samefile(str(input_path)):
            raise UserError(f"The mask would replace its input, {output}. Choose another --output.")
        if not output.name.lower().endswith(suffixes := self._list_suffixes(input_path)):
            raise UserError(f"{output} cannot hold these masks. End --output in {suffixes[0]}.")
        return {input_path: output}

    def _map_to_directory(self, inputs: InputFiles, output: Path) -> dict[ExampleSource, Path]:
        """Skips inputs that are earlier predictions, since `output` may be inside an input directory."""
        mask_paths = {
            path: output / f"{remove_suffix(name)}_mask{self._list_suffixes(path)[0]}"
            for path, name in inputs
            if not self._directory.is_recorded(Path(str(path)))
        }
        if not mask_paths:
            raise UserError(f"These files are the predictions in {output}. Name the images instead.")
        input_by_mask: dict[str, ExampleSource] = {}
        for path, mask_path in mask_paths.items():
            if (other_path := input_by_mask.setdefault(str(mask_path).casefold(), path)) != path:
                raise UserError(f"{other_path} and {path} would both give {mask_path}. Predict them separately.")
        return mask_paths
