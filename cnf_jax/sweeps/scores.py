"""The score tables of a sweep, and their Markdown and CSV forms.

A setting is a combination of swept values without the seed and the fold. Settings are compared by the primary metric,
which is the first score after `count` in a run's result.
"""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from cnf_jax.plots.output import is_percentage
from cnf_jax.runtime.output_files import escape_cell
from cnf_jax.sweeps.planning import Run, SweepPlan, format_value
from cnf_jax.tasks.registry import is_higher_better
from cnf_jax.training.config import flatten_config

SPLITS = ("validation", "test")
COST_COLUMNS = ("parameters", "multiply_adds")
_DEFAULT_METRIC = "accuracy"


class PivotTable(NamedTuple):
    """The settings in two dimensions. `cells[row][column]` is a row of the summary, or empty."""

    row_title: str
    column_title: str
    row_labels: list[str]
    column_labels: list[str]
    cells: list[list[dict[str, Any]]]


def list_setting_keys(plan: SweepPlan) -> list[str]:
    return [key for key in plan.swept_keys if key not in ("seed", "data.fold")]


def create_tables(plan: SweepPlan) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns the table with one row per run and the summary with one row per setting, sorted by the swept values."""
    runs = sorted(plan.runs, key=lambda run: [_get_sort_key(run.flat_config.get(key)) for key in plan.swept_keys])
    metrics = list(dict.fromkeys(filter(None, map(_get_primary_metric, runs)))) or [_DEFAULT_METRIC]
    return _create_run_table(runs, plan.swept_keys, metrics), _create_summary(runs, list_setting_keys(plan), metrics)


def _create_run_table(runs: list[Run], swept_keys: list[str], metrics: list[str]) -> pd.DataFrame:
    rows = []
    for run in runs:
        result = run.result or {}
        scores = flatten_config({split: result.get(split, {}) for split in SPLITS})
        rows.append(
            {"run": run.folder.name}
            | {key: run.flat_config.get(key) for key in swept_keys}
            | {"status": run.status}
            | {name: result.get(name) for name in (*COST_COLUMNS, "steps", "seconds")}
            | {f"{split}.{metric}": None for metric in metrics for split in SPLITS}
            | {name: value for name, value in scores.items() if "per_class" not in name}
        )
    table = _create_data_frame(rows, ["run", *swept_keys, "status"])
    return table.assign(error=pd.Series([run.error for run in runs], dtype=object))


def _create_summary(runs: list[Run], setting_keys: list[str], metrics: list[str]) -> pd.DataFrame:
    runs_by_setting: dict[tuple[Any, ...], list[Run]] = {}
    for run in runs:
        runs_by_setting.setdefault(tuple(map(run.flat_config.get, setting_keys)), []).append(run)
    rows = []
    for values, setting_runs in runs_by_setting.items():
        results = [run.result for run in setting_runs if run.result]
        metric = next(filter(None, map(_get_primary_metric, setting_runs)), metrics[0])
        row = dict(zip(setting_keys, values, strict=True)) | {"metric": metric}
        row |= {cost: pd.Series([result.get(cost) for result in results], dtype=float).max() for cost in COST_COLUMNS}
        for split in SPLITS:
            scores = pd.Series([result.get(split, {}).get(metric) for result in results], dtype=float)
            row |= {f"{split}.mean": scores.mean(), f"{split}.std": scores.std(), f"{split}.count": scores.count()}
        rows.append(row)
    summary = _create_data_frame(rows, [*setting_keys, "metric"])

    # Each data set and metric has its own best setting. A tie goes to the setting with fewer parameters.
    signs = [-1 if is_higher_better(metric) else 1 for metric in summary["metric"]]
    ranking = summary.assign(rank=summary["validation.mean"] * signs).dropna(subset="rank")
    group_keys = ["metric", *(key for key in setting_keys if key in ("data.name", "data.dir"))]
    best_rows = ranking.sort_values(["rank", "parameters"], kind="stable").drop_duplicates(group_keys)
    summary["best"] = summary.index.isin(best_rows.index)
    return summary.drop(columns="metric") if metrics == [_DEFAULT_METRIC] else summary


def split_by_metric(summary: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Groups the rows of `summary` by primary metric. There are several only if the sweep mixes tasks."""
    return dict(iter(summary.groupby("metric", sort=False))) if "metric" in summary else {_DEFAULT_METRIC: summary}


def pivot_summary(summary: pd.DataFrame, setting_keys: list[str]) -> PivotTable:
    """Pivots `summary`. The columns are `model.channels`, as in the paper, or else the last of `setting_keys`."""
    column_keys = [key for key in setting_keys if key == "model.channels"] or setting_keys[-1:]
    column_keys = column_keys if len(setting_keys) > 1 else []
    row_keys = [key for key in setting_keys if key not in column_keys]
    records = summary.to_dict("records")

    def list_labels(keys: list[str]) -> list[str]:
        ordered = sorted(records, key=lambda record: [_get_sort_key(record[key]) for key in keys])
        return list(dict.fromkeys(format_label(record, keys) for record in ordered))

    row_labels, column_labels = list_labels(row_keys), list_labels(column_keys)
    by_labels = {(format_label(record, row_keys), format_label(record, column_keys)): record for record in records}
    cells = [[by_labels.get((row, column), {}) for column in column_labels] for row in row_labels]
    return PivotTable(", ".join(row_keys), ", ".join(column_keys), row_labels, column_labels, cells)


def list_scored_splits(summary: pd.DataFrame) -> list[str]:
    return [split for split in SPLITS if summary[f"{split}.count"].any()]


def format_label(record: dict[str, Any], keys: Sequence[str]) -> str:
    return ", ".join(format_value(record[key]) for key in keys)


def format_summary(summary: pd.DataFrame, setting_keys: list[str], metric: str) -> str:
    """Returns Markdown with a table of `metric` for each scored split, followed by the best settings."""

    def format_score(record: dict[str, Any], split: str) -> str:
        return format_mean_and_std(record[f"{split}.mean"], record[f"{split}.std"], metric)

    def format_cell(record: dict[str, Any], split: str) -> str:
        run_count = record.get(f"{split}.count")
        return f"{format_score(record, split)} ({run_count}; {record['parameters']:,})" if run_count else ""

    table, paragraphs = pivot_summary(summary, setting_keys), []
    corner = " / ".join(filter(None, [table.row_title, table.column_title]))
    unit = " in %" if is_percentage(metric) else ""
    for split in list_scored_splits(summary):
        rows = zip(table.row_labels, table.cells, strict=True)
        body = [[label, *(format_cell(record, split) for record in records)] for label, records in rows]
        paragraphs.append(f"{split.title()} {metric}{unit}: mean ± standard deviation (runs; parameters)")
        paragraphs.append(format_markdown_table([corner, *(label or split for label in table.column_labels)], body))
    for record in summary[summary["best"]].to_dict("records"):
        setting = " ".join(f"{key}={format_value(record[key])}" for key in setting_keys) or "the only setting"
        scores = ", ".join(f"{split} {format_score(record, split)}" for split in SPLITS if record[f"{split}.count"])
        paragraphs.append(f"Best on validation: {_escape_markdown(setting)} ({scores})")
    if paragraphs and not summary["best"].any():
        paragraphs.append("No run has a validation score, so there is no best setting. Set train.protocol=holdout.")
    return "\n\n".join(paragraphs) or "No run has a score yet."


def format_markdown_table(header: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    """Returns a Markdown table with padded cells, so that its columns also align in a terminal."""
    rows = [[_escape_markdown(cell) for cell in row] for row in (header, *body)]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def format_mean_and_std(mean: float, std: float | None, metric: str = _DEFAULT_METRIC) -> str:
    """Formats an accuracy as a percentage, and any other `metric` to four digits. A missing `std` is omitted."""
    values = [mean] if std is None or pd.isna(std) else [mean, std]
    return " ± ".join(f"{100 * value:.2f}" if is_percentage(metric) else f"{value:.4g}" for value in values)


def format_csv(table: pd.DataFrame) -> str:
    rows = [
        [escape_cell(format_value(value) if isinstance(value, tuple) else value) for value in row]
        for row in table.astype(object).itertuples(index=False)
    ]
    return pd.DataFrame(rows, columns=table.columns, dtype=object).to_csv(index=False, lineterminator="\n")


def _get_primary_metric(run: Run) -> str | None:
    return next((name for split in SPLITS for name in (run.result or {}).get(split, ()) if name != "count"), None)


def _create_data_frame(rows: list[dict[str, Any]], label_columns: list[str]) -> pd.DataFrame:
    """Converts all but `label_columns` to numbers. Counts stay integers in a column with missing values."""
    table = pd.DataFrame(rows, dtype=object)
    for name in table.columns.drop(label_columns):
        is_count = name in (*COST_COLUMNS, "steps") or name.endswith(".count")
        table[name] = pd.to_numeric(table[name], errors="coerce").astype("Int64" if is_count else float)
    return table


def _get_sort_key(value: Any) -> tuple[Any, ...]:
    """Orders values of mixed types: None, then numbers, tuples and strings."""
    if isinstance(value, tuple):
        return 2, [_get_sort_key(item) for item in value]
    return (0,) if value is None else (1, value) if isinstance(value, numbers.Real) else (3, str(value))


def _escape_markdown(text: str) -> str:
    return " ".join(text.splitlines()).translate({ord(special): f"\\{special}" for special in "\\|<[*`$"})
