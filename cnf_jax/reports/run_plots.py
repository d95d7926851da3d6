"""Draws and writes the figures of a model and its run. A figure whose inputs are unavailable is skipped."""

import dataclasses
import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from cnf_jax.data.dataset import Examples
from cnf_jax.data.registry import ARRAYS, needs_download
from cnf_jax.errors import UserError, require_choice
from cnf_jax.evaluation.evaluator import score_examples
from cnf_jax.fabric.topology import parse_edge
from cnf_jax.inference.display import STRENGTH_LABEL, draw_fabric
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.plots.curves import draw_run_curves, draw_strengths
from cnf_jax.plots.output import FIGURE_FORMATS, make_displayable, render_figure
from cnf_jax.reports.evaluation_examples import read_split_examples
from cnf_jax.reports.model_comparison import compare
from cnf_jax.reports.volume_slices import draw_volume_slices
from cnf_jax.runtime.filesystem import Location, as_path
from cnf_jax.training.config import DataConfig, ExperimentConfig, parse_config
from cnf_jax.training.workdir import (
    METRICS_FILE,
    SELECTION_DIRECTORY,
    MetricsRow,
    find_workdir,
    read_logged_rows,
    read_stored_config,
)
from cnf_jax.zoo.model_sources import LATEST_MODEL_FILE, MODEL_FILE
from cnf_jax.zoo.serialization import load

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PLOTS_DIRECTORY = "plots"
_MAX_CLASSES = 4096  # the size of a confusion matrix is quadratic in the class count


class Plots(NamedTuple):
    """The result of `cnf_jax.plot`.

    Attributes:
        figures: The matplotlib figures, by the stem of their file names.
        files: The paths that were written.
        left_out: The reason for each skipped figure, by its name in `only`.

    Examples:
        >>> import cnf_jax
        >>> plots = cnf_jax.plot("part_labels_sparse", formats=(), only="curves")
        >>> plots.figures, plots.files, list(plots.left_out)
        ({}, [], ['curves'])
    """

    figures: dict[str, "Figure"]
    files: list[Path]
    left_out: dict[str, str]


@dataclasses.dataclass(frozen=True)
class _PlotSource:
    """A model and its workdir, of which either may be missing. A property raises `UserError` if its input is."""

    saved_model: TrainedModel | None  # None before the run's first checkpoint
    workdir: Location | None
    data_dir: str | None
    split: str | None

    @property
    def trained(self) -> TrainedModel:
        if self.saved_model is None:
            raise UserError("The run has saved no weights yet.")
        return self.saved_model

    @functools.cached_property
    def config(self) -> ExperimentConfig | None:
        stored_config = read_stored_config(self.saved_model, self.workdir)
        config = parse_config(stored_config) if stored_config else None
        return config.with_data(dir=self.data_dir) if config and self.data_dir else config

    @property
    def has_volumes(self) -> bool:
        return self.saved_model is not None and self.saved_model.file_intake.rank == 3

    @functools.cached_property
    def scored_split(self) -> tuple[str, Examples, str]:
        """The name and the examples of the split to predict, and the precision of the run."""
        trained, config = self.trained, self.config
        if config is None:
            raise UserError(
                "The model has no stored config that names its data set. Use: cnf-jax evaluate MODEL DIRECTORY"
            )
        _require_local_data(config.data)
        is_unfinished = self.workdir and not (self.workdir / MODEL_FILE).exists()
        split = self.split or ("test" if config.evaluate.test and not is_unfinished else "validation")
        return split, read_split_examples(trained, config.data, split, self.workdir), config.train.precision

    @functools.cached_property
    def logs(self) -> dict[str, list[MetricsRow]]:
        """The logged rows by figure name prefix. `train.protocol=refit` has a second log, of its selection run."""
        if self.workdir is None:
            raise UserError(f"Only a model's workdir has its {METRICS_FILE}.")
        directories = {f"{SELECTION_DIRECTORY}_": self.workdir / SELECTION_DIRECTORY, "": self.workdir}
        logs = {
            prefix: read_logged_rows(path) for prefix, path in directories.items() if (path / METRICS_FILE).exists()
        }
        return logs or {"": read_logged_rows(self.workdir)}  # which reports the missing file


def plot(
    model: TrainedModel | str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    formats: Sequence[str] = ("png", "svg"),
    only: Sequence[str] = (),
    data_dir: str | os.PathLike[str] | None = None,
    split: str | None = None,
) -> Plots:
    """Draws and writes the fabric, the learning curves, the edge strengths by epoch and the confusion matrix.

    For regression, the predicted against the true values replace the confusion matrix. A model of volumes also gets
    slices with its predictions. A figure that cannot be drawn is skipped. No data is downloaded.

    Args:
        model: An argument or a result of `cnf_jax.load`, or the workdir of an unfinished run.
        output: The output directory. It defaults to `plots` in a local workdir, and otherwise to `NAME_plots` in the
            current directory.
        formats: Any of "png", "svg" and "pdf". If it is empty, no file is written.
        only: Any of "fabric", "curves", "strengths", "confusion" and "slices". If it is empty, all are drawn.
        data_dir: The location of the model's data set, if it has moved since the run.
        split: The split to predict. It defaults to "test", or to "validation" if the run was not tested.

    Returns:
        A `Plots` tuple: the `figures` by name, the written `files`, and in `left_out` why each other was skipped.

    Examples:
        >>> import cnf_jax
        >>> plots = cnf_jax.plot("runs/quickstart", formats=["svg"], only=["curves"])
        >>> list(plots.figures), [path.name for path in plots.files]
        (['curves'], ['curves.svg'])
    """
    formats, only = _parse_choices("format", formats, FIGURE_FORMATS), _parse_choices("figure", only, list(_DRAWERS))
    require_choice("split", split or "test", ("train", "validation", "test"))
    if data_dir and not as_path(data_dir).exists():
        raise UserError(f"There is no data at {data_dir}. Correct data.dir, or omit it.")
    source = _open_source(model, os.fspath(data_dir) if data_dir else None, split)
    output_directory = _resolve_output_directory(output, model, source)

    plots = Plots({}, [], {})
    for kind in only or [kind for kind in _DRAWERS if kind != "slices" or source.has_volumes]:
        try:
            figures = _DRAWERS[kind](source)
        except UserError as error:
            plots.left_out[kind] = str(error)
            continue
        for name, figure in figures.items():
            plots.figures[name] = make_displayable(figure)
            plots.files.extend(_write_figure(figure, output_directory, name, formats))
    return plots


def plot_comparison(
    models: Sequence[str], output: str | None, formats: Sequence[str]
) -> tuple[list[dict[str, Any]], list[Path]]:
    """Writes the figure of `compare` to the last model's output directory. Returns its rows and the written paths."""
    formats = _parse_choices("format", formats, FIGURE_FORMATS)
    output_directory = _resolve_output_directory(output, models[-1], _open_source(models[-1], None, None))
    rows, figure = compare(models)
    return rows, _write_figure(figure, output_directory, "latency", formats)


def _write_figure(figure: "Figure", directory: Path, name: str, formats: Sequence[str]) -> list[Path]:
    paths = [directory / f"{name}.{file_format}" for file_format in formats]
    for path, file_format in zip(paths, formats, strict=True):
        directory.mkdir(parents=True, exist_ok=True)
        path.write_bytes(render_figure(figure, file_format))
    return paths


def _parse_choices(kind: str, choices: Sequence[str], valid_names: Sequence[str]) -> list[str]:
    """Validates `choices`, which may be one comma-separated string, and returns them in the order of `valid_names`."""
    names = [name.strip(" .").lower() for name in (choices.split(",") if isinstance(choices, str) else choices)]
    for name in filter(None, names):
        require_choice(kind, name, valid_names)
    return [name for name in valid_names if name in names]


def _open_source(model: TrainedModel | str | os.PathLike[str], data_dir: str | None, split: str | None) -> _PlotSource:
    if isinstance(model, TrainedModel):
        return _PlotSource(model, None, data_dir, split)
    workdir = find_workdir(model)
    has_no_weights = workdir and not any((workdir / name).exists() for name in (MODEL_FILE, LATEST_MODEL_FILE))
    return _PlotSource(None if has_no_weights else load(model), workdir, data_dir, split)


def _resolve_output_directory(output: str | os.PathLike[str] | None, model: object, source: _PlotSource) -> Path:
    if not output and isinstance(source.workdir, Path):
        return source.workdir / _PLOTS_DIRECTORY
    name = model.model_name if isinstance(model, TrainedModel) else Path(str(model)).stem
    directory = as_path(output or f"{name}_{_PLOTS_DIRECTORY}")
    if "://" in str(output) or directory.is_file():
        raise UserError(f"The output must be a local directory, not {output or directory}.")
    if source.config and (data := source.config.data).contains_path(directory):
        raise UserError(f"The figures in {directory} would later be read as data. Choose an output outside {data.dir}.")
    return directory


def _draw_curves(source: _PlotSource) -> dict[str, "Figure"]:
    nonempty_logs = {prefix: rows for prefix, rows in source.logs.items() if rows}
    return {f"{prefix}curves": draw_run_curves(rows) for prefix, rows in (nonempty_logs or source.logs).items()}


def _draw_strengths(source: _PlotSource) -> dict[str, "Figure"]:
    _ = source.saved_model and source.saved_model.fabric_spec  # raises `UserError` if the model is not a fabric
    figures = {}
    for prefix, rows in source.logs.items():
        strengths_by_epoch = {
            row["epoch"]: {parse_edge(label): strength for label, strength in row["strengths"].items()}
            for row in rows
            if row.get("strengths")
        }
        if strengths_by_epoch:
            figures[f"{prefix}strengths"] = draw_strengths(strengths_by_epoch, STRENGTH_LABEL)
    if not figures:
        raise UserError(f"The run has logged no edge strengths in its {METRICS_FILE}.")
    return figures


def _draw_error_analyses(source: _PlotSource) -> dict[str, "Figure"]:
    """Scores a split, and draws the figure of each target's `ErrorAnalysis`."""
    trained = source.trained
    for task in trained.tasks.values():
        if task.has_classes and task.output_count > _MAX_CLASSES:
            raise UserError(f"The model has {task.output_count:,} classes, and the limit is {_MAX_CLASSES:,}.")
    split, examples, precision = source.scored_split
    example_count = len(examples["input"])
    title = f"{example_count:,} {split} examples"
    print(f"Scoring {title}.", file=sys.stderr)

    analyses = {name: task.create_error_analysis(range(example_count)) for name, task in trained.tasks.items()}
    score_examples(trained, examples, (), precision, analyses=analyses)
    return {
        f"{name}_{analysis.figure_name}" if index else analysis.figure_name: analysis.draw_figure(title)
        for index, (name, analysis) in enumerate(analyses.items())
    }


def _draw_slices(source: _PlotSource) -> dict[str, "Figure"]:
    if source.trained.file_intake.rank != 3:
        raise UserError(f"The model's inputs are {source.trained.file_intake.rank}-D, and only volumes have slices.")
    _, examples, precision = source.scored_split
    return {"slices": draw_volume_slices(source.trained, examples, precision)}


def _require_local_data(data: DataConfig) -> None:
    advice = "Pass its directory as --config.data.dir (in Python, data_dir)."
    if data.name == ARRAYS:
        raise UserError("The run was given its data as arrays, which are not stored.")
    if data.is_missing:
        raise UserError(f"The data is not at {data.dir}. {advice}")
    if needs_download(data.name, data.dir):
        raise UserError(f"The data set {data.name} is not on this machine. {advice} `cnf-jax evaluate` downloads it.")


_DRAWERS = {
    "fabric": lambda source: {"fabric": draw_fabric(source.trained)},
    "curves": _draw_curves,
    "strengths": _draw_strengths,
    "confusion": _draw_error_analyses,
    "slices": _draw_slices,
}
"""By the name in `only`, the function that returns that kind's figures by file stem, or raises `UserError`."""
