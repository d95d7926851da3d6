"""Writes the tables and figures of a sweep."""

from typing import Any

import numpy as np
import pandas as pd
from etils import epath

from cnf_jax.plots.comparisons import draw_heat_map, draw_score_against_cost
from cnf_jax.plots.output import get_scale_and_label, render_figure
from cnf_jax.runtime import filesystem
from cnf_jax.sweeps import scores
from cnf_jax.tasks.registry import is_higher_better

RUNS_FILE, SUMMARY_FILE, TABLE_FILE = "sweep.csv", "summary.csv", "table.md"
HEAT_MAP_FILE, COST_FILE = "heatmap.png", "cost.png"
REPORT_FILES = (RUNS_FILE, SUMMARY_FILE, TABLE_FILE, HEAT_MAP_FILE, COST_FILE)


def write_report(workdir: epath.Path, run_table: pd.DataFrame, summary: pd.DataFrame, setting_keys: list[str]) -> None:
    summaries = scores.split_by_metric(summary)
    text = "\n\n".join(scores.format_summary(rows, setting_keys, metric) for metric, rows in summaries.items())
    filesystem.write_atomically(workdir / RUNS_FILE, scores.format_csv(run_table).encode())
    filesystem.write_atomically(workdir / SUMMARY_FILE, scores.format_csv(summary).encode())
    filesystem.write_atomically(workdir / TABLE_FILE, f"{text}\n".encode())
    metric, rows = next(iter(summaries.items()))
    if splits := scores.list_scored_splits(rows):
        _save_figures(workdir, rows, setting_keys, splits[0], metric)
    else:
        (workdir / HEAT_MAP_FILE).unlink(missing_ok=True)
        (workdir / COST_FILE).unlink(missing_ok=True)
    print(f"\n{text}\n\nThe tables and figures are in {workdir}", flush=True)


def save_figure(figure: Any, path: epath.Path) -> None:
    filesystem.write_atomically(path, render_figure(figure, "png", dpi=130))


def _save_figures(workdir: epath.Path, summary: pd.DataFrame, setting_keys: list[str], split: str, metric: str) -> None:
    scale, score_label = get_scale_and_label(f"{split} {metric}")
    table = scores.pivot_summary(summary, setting_keys)
    heat_map = draw_heat_map(
        scale * np.array([[cell.get(f"{split}.mean") for cell in row] for row in table.cells], float),
        rows=(table.row_title, table.row_labels),
        columns=(table.column_title, table.column_labels),
        title=score_label,
    )
    save_figure(heat_map, workdir / HEAT_MAP_FILE)
    scored = summary[summary[f"{split}.count"] > 0]
    cost_figure = draw_score_against_cost(
        names=[scores.format_label(record, setting_keys) for record in scored.to_dict("records")],
        means=scale * scored[f"{split}.mean"].to_numpy(float),
        stds=scale * scored[f"{split}.std"].to_numpy(float),
        costs={name.replace("_", "-"): scored[name].to_numpy(float, na_value=np.nan) for name in scores.COST_COLUMNS},
        score_label=score_label,
        title=", ".join(setting_keys),
        higher_is_better=is_higher_better(metric),
    )
    save_figure(cost_figure, workdir / COST_FILE)
