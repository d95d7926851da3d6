"""The `sweep` function, which plans the runs, launches them and writes the report."""

import contextlib
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from etils import epath

from cnf_jax.configs.registry import get_config
from cnf_jax.errors import UserError, require_count
from cnf_jax.runtime import filesystem
from cnf_jax.runtime.signals import RunInterrupted, capture_stop_signals
from cnf_jax.runtime.workdir_lock import acquire_lock, get_host_name
from cnf_jax.sweeps import slots
from cnf_jax.sweeps.local import LOGS_DIRECTORY, run_local_jobs
from cnf_jax.sweeps.planning import Run, SweepPlan, list_run_directories, plan_runs, require_same_data
from cnf_jax.sweeps.points import MAX_RUN_COUNT, Point, create_point_configs, expand_grid
from cnf_jax.sweeps.slurm import create_executor, run_slurm_jobs
from cnf_jax.sweeps.worker import Job
from cnf_jax.training.workdir import resolve_workdir

if TYPE_CHECKING:
    import pandas as pd

_MAX_REPORTED_FAILURES = 10


class Results(NamedTuple):
    """The tables that `sweep` returns.

    Attributes:
        runs: One row per run, as in `sweep.csv`.
        summary: One row per setting, aggregated over its seeds and folds, as in `summary.csv`.

    Examples:
        >>> import pandas as pd
        >>> from cnf_jax.sweeps.run import Results
        >>> summary = pd.DataFrame({"model.layers": [2, 4], "best": [False, True]})
        >>> Results(pd.DataFrame(), summary).best["model.layers"].tolist()
        [4]
    """

    runs: "pd.DataFrame"
    summary: "pd.DataFrame"

    @property
    def best(self) -> "pd.DataFrame":
        """The rows of `summary` with the best mean validation score, one per data set."""
        return self.summary[self.summary["best"]]


def sweep(
    config: Any,
    workdir: str | os.PathLike[str],
    grid: Mapping[str, Any] | None = None,
    *,
    points: Sequence[Point] | None = None,
    overrides: Point | None = None,
    jobs: int | None = None,
    slurm: Mapping[str, Any] | None = None,
    on_result: Callable[[int, Run], None] | None = None,
) -> Results:
    """Trains a config at many points and compares the runs. A repeated call skips finished runs and resumes the rest.

    Args:
        config: A config, its name, or its file. Custom components need the file, which each worker loads again.
        workdir: The directory for the report, with one subdirectory per run.
        grid: The values of each swept key. Every combination is trained.
        points: Instead of `grid`, a list of dicts from config keys to values.
        overrides: Config values for all runs, as with `--config.KEY`.
        jobs: The number of concurrent runs. The default is one per GPU, or else one. On Slurm it is unlimited.
        slurm: Options of submitit's `SlurmExecutor`. If given, the runs are submitted as a job array.
        on_result: Called with the index and the run of each point, once that run has finished.

    Returns:
        The tables `runs`, `summary` and `best`.

    Raises:
        UserError: Before training if an argument is invalid, or after writing the report if a run failed.

    Examples:
        >>> import cnf_jax
        >>> cnf_jax.sweep("quickstart", "runs/s", {"model.layers": [2, 4], "seed": [0, 1]}).best  # doctest: +SKIP
        >>> cnf_jax.sweep("quickstart", "runs/s", {"model.layer": [2, 4]})
        Traceback (most recent call last):
        cnf_jax.errors.UserError: Unknown config key 'model.layer'. Did you mean 'model.layers'?
    """
    overrides = dict(overrides or {})
    points = _resolve_points(grid, points, overrides)
    source = os.fspath(config) if isinstance(config, str | os.PathLike) else None
    base_config = config if source is None else get_config(source)
    configs = create_point_configs(base_config, overrides, points)
    directory = epath.Path(filesystem.as_location(workdir))
    if jobs is not None:
        require_count("jobs", jobs, 1, MAX_RUN_COUNT)
    resources = slots.find_slots(jobs) if slurm is None else create_executor(directory, slurm, jobs)
    run_jobs: Any = run_local_jobs if slurm is None else run_slurm_jobs
    with filesystem.wrap_storage_errors(f"Cannot use {directory} as the workdir"):
        filesystem.list_children(directory)
    _check_directories(directory, plan_runs(directory, points, configs, base_config, overrides), is_local=slurm is None)
    host_index = slots.get_host_index() if slurm is None else 0

    with lock_sweep(directory, host_index):
        # All hosts of a pod compute the same plan: no run can finish before every host has planned and joined it.
        plan = plan_runs(directory, points, configs, base_config, overrides)
        point_indices: dict[Run, list[int]] = {}
        for index, run in enumerate(plan.runs_by_point):
            point_indices.setdefault(run, []).append(index)
        pending_runs = [run for run in point_indices if not run.result]
        run_count = len(point_indices)
        print(f"{run_count - len(pending_runs)} of {run_count} runs have finished already.", flush=True)

        def report_result(run: Run) -> None:
            if on_result and run.result and host_index == 0:
                for index in point_indices[run]:
                    on_result(index, run)

        for run in point_indices:
            if host_index == 0:
                run.write_point_file()
            report_result(run)
        with capture_stop_signals() as stop_event:
            if pending_jobs := [_create_job(run, source) for run in pending_runs]:
                with contextlib.closing(run_jobs(pending_jobs, resources, stop_event)) as statuses:
                    for index, status in statuses:
                        run = pending_runs[index]
                        run.error = None if status.succeeded or stop_event.is_set() else status.error_message
                        run.read_result()
                        report_result(run)
        results = _collect_results(directory, plan, writes_report=host_index == 0)

    if stop_event.is_set() and not all(run.result for run in pending_runs):
        raise RunInterrupted("Stopped. Run the same command to resume the sweep.")
    if failed_runs := [run for run in pending_runs if run.error]:
        errors = "".join(f"\n  {run.folder.name}: {run.error}" for run in failed_runs[:_MAX_REPORTED_FAILURES])
        raise UserError(
            f"{len(failed_runs)} of {run_count} runs failed. The output of each is in its {LOGS_DIRECTORY}/ directory. "
            f"Run the same command to retry them.{errors}"
        )
    return results


def lock_sweep(workdir: filesystem.Location, host_index: int) -> contextlib.AbstractContextManager[filesystem.Location]:
    """Allows one sweep in `workdir` per machine. Across machines, the lock of `train` protects each run."""
    return acquire_lock(workdir, "sweep", group=f"sweep_{get_host_name()}_{host_index}")


def _resolve_points(grid: Mapping[str, Any] | None, points: Sequence[Point] | None, overrides: Point) -> list[Point]:
    if bool(grid) == bool(points):
        raise UserError("Pass exactly one of grid, as in {'model.layers': [2, 4]}, and points.")
    if conflicting_keys := overrides.keys() & (grid or {}).keys():
        raise UserError(f"{min(conflicting_keys)} is both swept and overridden. Remove one of the two.")
    return expand_grid(grid) if grid else list(points or ())


def _check_directories(workdir: epath.Path, plan: SweepPlan, is_local: bool) -> None:
    from cnf_jax.sweeps.report import REPORT_FILES

    for data_config in {run.settings.data for run in plan.runs_by_point}:  # rejects a workdir inside `data.dir`
        resolve_workdir(workdir, data_config)
    if not list_run_directories(workdir):
        for name in REPORT_FILES:
            if (workdir / name).exists():
                raise UserError(f"{workdir} contains no sweep, but a {name} that would be replaced. Use a new workdir.")
    for data_config in {run.settings.data for run in plan.runs_by_point if not run.result and is_local}:
        if data_config.is_missing:
            raise UserError(f"data.dir is {data_config.dir}, which does not exist.")


def _create_job(run: Run, source: str | None) -> Job:
    return {"config": run.config, "workdir": str(run.folder), "source": source, "command": sys.argv}


def _collect_results(workdir: epath.Path, plan: SweepPlan, writes_report: bool) -> Results:
    from cnf_jax.sweeps import report, scores

    for run in plan.runs_by_point:
        if not run.result:  # a sweep on another machine may have finished it
            run.read_result()
    require_same_data(plan)
    run_table, summary = scores.create_tables(plan)
    if writes_report:
        report.write_report(workdir, run_table, summary, scores.list_setting_keys(plan))
    return Results(run_table, summary)
