"""Implements `cnf-jax evaluate`: selects and scores the examples, and writes the error analysis and the overlays."""

import dataclasses
import json
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from cnf_jax.data.boxes import BOXES
from cnf_jax.data.dataset import Examples
from cnf_jax.errors import UserError, require_count
from cnf_jax.evaluation.case_scores import create_case_scorer
from cnf_jax.evaluation.evaluator import score_examples, score_with_cases
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.plots.overlays import draw_overlay_sheet
from cnf_jax.reports.evaluation_examples import read_directory_examples, read_split_examples, read_training_digests
from cnf_jax.reports.volume_slices import draw_volume_slices
from cnf_jax.runtime.filesystem import Location, as_path
from cnf_jax.runtime.output_files import OutputDirectory, open_csv_file, write_rows
from cnf_jax.tasks.error_analysis import ErrorAnalysis, Table
from cnf_jax.training.config import ExperimentConfig

_EXAMPLE_TABLE_FILE = "mistakes.csv"
_CASE_TABLE_FILE = "cases.csv"
_OVERLAY_EXAMPLE_COUNT = 8
_MAX_PRINTED_OUTPUTS = 20


def report_evaluation(
    trained: TrainedModel,
    config: ExperimentConfig,
    overridden_keys: Collection[str],
    *,
    workdir: Location | None,
    data_directory: Path | None,
    split: str | None,
    output_directory: Path | None,
    overlays_path: Path | None,
) -> None:
    """Prints the scores of `trained` as JSON, on `data_directory` or else on a split of its data set."""
    mask_task, rank = trained.mask_task, trained.file_intake.rank
    if overlays_path and not (rank == 3 or (mask_task and rank == 2) or trained.is_detector):
        raise UserError("--overlays needs a model that segments 2-D images, a detector, or a model of volumes.")
    if "data.background" in overridden_keys and mask_task:
        require_count("data.background", config.data.background, 0, mask_task.output_count - 1)
        data_config = trained.config.get("data", {}) | {"background": config.data.background}
        trained = dataclasses.replace(trained, config=trained.config | {"data": data_config})
    training_directory = as_path(config.data.dir) if config.data.dir and config.data.is_custom else None
    if output_directory:  # fail before the scoring, which can be slow
        _check_output_directory(output_directory, trained, data_directory, training_directory)
    if overlays_path:
        OutputDirectory(overlays_path.parent).require_replaceable(overlays_path)

    has_absolute_path = training_directory and training_directory.is_absolute()
    if data_directory and has_absolute_path and data_directory.resolve() == config.data.path:
        print(f"The model was trained on this directory. Scoring its {split or 'test'} split.", file=sys.stderr)
        data_directory = None
    if data_directory:
        training_digests = read_training_digests(workdir, data_directory) if workdir else {}
        if "data.labels" not in overridden_keys:  # the stored value names a table in another directory
            config = config.with_data(labels=None)
        trained = dataclasses.replace(
            trained, is_tiled=trained.is_tiled or trained.is_per_pixel
        )  # the files may have any size
        examples = read_directory_examples(trained, config.data, data_directory, split, training_digests)
    else:
        examples = read_split_examples(trained, config.data, split or "test", workdir)

    if output_directory:
        _write_report(trained, examples, config, output_directory)
    else:
        metric_names, precision = config.evaluate.metric_names, config.train.precision
        print(json.dumps(score_with_cases(trained, examples, metric_names, precision), indent=2))
    if overlays_path and rank == 3:
        with OutputDirectory(overlays_path.parent).replace_files(overlays_path) as (temporary_path,):
            draw_volume_slices(trained, examples, config.train.precision).savefig(temporary_path, format="png")
    elif overlays_path and trained.is_detector:
        analysis = _create_analysis(trained, examples)
        score_examples(trained, examples, (), config.train.precision, analyses={BOXES: analysis})
        with OutputDirectory(overlays_path.parent).replace_files(overlays_path) as (temporary_path,):
            analysis.draw_pictures(examples["input"])[0].save(temporary_path, "PNG")
    elif overlays_path and mask_task:
        inputs, masks = (examples[name][:_OVERLAY_EXAMPLE_COUNT] for name in ("input", mask_task.spec.name))
        predictions = (trained.split_outputs(trained.predict(x[None]))[mask_task.spec.name][0] for x in inputs)
        with OutputDirectory(overlays_path.parent).replace_files(overlays_path) as (temporary_path,):
            draw_overlay_sheet(inputs, masks, predictions).save(temporary_path, "PNG")


def _create_analysis(trained: TrainedModel, examples: Examples) -> ErrorAnalysis:
    return trained.main_task.create_error_analysis(examples.get("name", range(len(examples["input"]))))


def _list_report_paths(directory: Path, analysis: ErrorAnalysis, has_cases: bool) -> list[Path]:
    table_files = (*analysis.summary_files, _EXAMPLE_TABLE_FILE, *[_CASE_TABLE_FILE] * has_cases)
    return [directory / name for name in (*table_files, *analysis.picture_files, f"{analysis.figure_name}.png")]


def _check_output_directory(directory: Path, trained: TrainedModel, *data_directories: Path | None) -> None:
    if directory.is_file():
        raise UserError(f"{directory} is a file, and the report has several files. Pass a directory as --output.")
    for data_directory in filter(None, data_directories):
        if directory.resolve().is_relative_to(data_directory.resolve()):
            raise UserError(
                f"The files in {directory} would later be read as data. Set --output outside {data_directory}."
            )
    has_cases = bool(trained.mask_task and trained.file_intake.volume)
    paths = _list_report_paths(directory, trained.main_task.create_error_analysis(()), has_cases)
    OutputDirectory(directory).require_replaceable(*paths)


def _write_report(trained: TrainedModel, examples: Examples, config: ExperimentConfig, directory: Path) -> None:
    """Writes all files of the report, or on failure none of them."""
    example_count = len(examples["input"])
    analysis = _create_analysis(trained, examples)
    metric_names = (*config.evaluate.metric_names, *analysis.metric_names)
    analyses, case_scorer = {trained.targets[0].name: analysis}, create_case_scorer(trained, examples)
    precision = config.train.precision
    scores = score_examples(trained, examples, metric_names, precision, analyses=analyses, case_scorer=case_scorer)
    summary_tables, case_tables = (
        analysis.create_summary_tables(scores),
        [case_scorer.create_table()] if case_scorer else [],
    )
    paths = _list_report_paths(directory, analysis, bool(case_tables))
    with OutputDirectory(directory).replace_files(*paths) as (*other_paths, figure_path):
        tables = [*summary_tables, analysis.create_example_table(), *case_tables]
        for path, picture in zip(other_paths[len(tables) :], analysis.draw_pictures(examples["input"]), strict=True):
            picture.save(path)
        for path, table in zip(other_paths, tables, strict=False):
            with open_csv_file(path) as file:
                write_rows(file, table)
        analysis.draw_figure(f"{example_count:,} examples").savefig(figure_path)
    print(json.dumps(scores, indent=2), flush=True)
    for table in summary_tables if len(trained.class_names) <= _MAX_PRINTED_OUTPUTS else ():
        print(f"\n{_format_table(table)}", file=sys.stderr)
    print(f"\nWrote {', '.join(path.name for path in paths)} to {directory}", file=sys.stderr)


def _format_table(table: Table) -> str:
    def format_cell(value: Any) -> str:
        return f"{value:.3f}" if isinstance(value, float) else "-" if value is None else str(value)

    cells = [list(map(format_cell, row)) for row in table]
    name_width, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return "\n".join("  ".join([name.ljust(name_width), *map(str.rjust, row, widths)]) for name, *row in cells)
