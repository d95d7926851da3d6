"""Write the detections in files: as a CSV table, as COCO results, or as pictures."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from cnf_jax.data.boxes import reject_volume_sources
from cnf_jax.data.formats.registry import ExampleSource
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.errors import UserError
from cnf_jax.plots.boxes import draw_boxes
from cnf_jax.runtime.output_files import OutputDirectory
from cnf_jax.tasks.writers import InputFiles, PredictionWriter, open_row_writer

_HEADER = ("label", "score", "x_min", "y_min", "x_max", "y_max")


def open_detection_writer(
    inputs: InputFiles, output: Path | None, class_names: Sequence[str], category_ids: Sequence[int]
) -> contextlib.AbstractContextManager[PredictionWriter]:
    def create_rows(detections: np.ndarray) -> Iterator[list[Any]]:
        for *corners, score, label in detections.tolist():
            yield [class_names[int(label)], f"{score:.6g}", *(round(value, 2) for value in corners)]

    reject_volume_sources(source for source, _ in inputs)
    if output and output.suffix.lower() == ".json" and not output.is_dir():
        _require_distinct_ids([source for source, _ in inputs])
        return _open_coco_writer(_CocoWriter([path for path, _ in inputs], output, class_names, category_ids), output)
    return open_row_writer(inputs, output, _HEADER, create_rows)


def _get_image_id(source: ExampleSource) -> int | str:
    """Returns the file's stem, which is a number for COCO's own images."""
    stem = PurePath(str(source)).stem
    return int(stem) if stem.isascii() and stem.isdecimal() else stem


def _require_distinct_ids(sources: Sequence[ExampleSource]) -> None:
    source_by_id: dict[int | str, ExampleSource] = {}
    for source in sources:
        if (other := source_by_id.setdefault(_get_image_id(source), source)) != source:
            raise UserError(f"{other} and {source} would have the same image_id. Rename one, or write a .csv file.")


@dataclass
class _CocoWriter:
    """Collects COCO's results format."""

    input_paths: list[ExampleSource]
    output: Path | None
    class_names: Sequence[str]
    category_ids: Sequence[int]
    results: list[dict[str, Any]] = field(default_factory=list)

    def write(self, input_path: ExampleSource, prediction: np.ndarray) -> None:
        self.results += (
            {
                "image_id": _get_image_id(input_path),
                "file_name": str(input_path),
                "category_id": self.category_ids[int(label)],
                "category_name": self.class_names[int(label)],
                "bbox": [round(value, 2) for value in (x, y, right - x, bottom - y)],
                "score": round(score, 6),
            }
            for x, y, right, bottom, score, label in prediction.tolist()
        )


@contextlib.contextmanager
def _open_coco_writer(writer: _CocoWriter, output: Path) -> Iterator[PredictionWriter]:
    with OutputDirectory(output.parent).replace_files(output) as (temporary_path,):
        yield writer
        temporary_path.write_text(json.dumps(writer.results))


class BoxPictureWriter:
    """Writes each input with its boxes, as NAME_boxes.jpg. It never replaces a file that it has not written."""

    def __init__(self, inputs: InputFiles, directory: Path, input_spec: InputSpec, class_names: Sequence[str]) -> None:
        self._directory, self._input_spec, self._class_names = OutputDirectory(directory), input_spec, class_names
        self._paths = {source: directory / f"{Path(name).with_suffix('')}_boxes.jpg" for source, name in inputs}
        if len({str(path).casefold() for path in self._paths.values()}) < len(self._paths):
            raise UserError(
                f"Two inputs share a stem, and would give one picture in {directory}. Predict them separately."
            )
        self._directory.require_replaceable(*self._paths.values())

    def write(self, input_path: ExampleSource, prediction: np.ndarray) -> None:
        with self._directory.replace_files(self._paths[input_path]) as (temporary_path,):
            draw_boxes(self._input_spec.read(input_path), prediction, self._class_names).save(
                temporary_path, quality=90
            )
