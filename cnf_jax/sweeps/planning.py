"""Matches the points of a sweep to the runs in its workdir. Each run has its own record, so no file is shared."""

import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from etils import epath

from cnf_jax.configs.references import resolve_references
from cnf_jax.errors import UserError
from cnf_jax.runtime import filesystem
from cnf_jax.sweeps.points import Config, Point, infers_unset_keys
from cnf_jax.sweeps.worker import OUTCOME_FILE
from cnf_jax.training.config import ExperimentConfig, flatten_config, parse_config
from cnf_jax.training.resume_validation import RESUMABLE_CHANGE_KEYS, describe_config_changes, flatten_resolved_config
from cnf_jax.training.workdir import DATA_FILE, RESULT_FILE, has_saved_state, read_logged_rows, write_json

POINT_FILE = "point.json"


@dataclasses.dataclass(eq=False)
class Run:
    """One run of a sweep, as passed to `on_result`.

    Attributes:
        folder: The run's workdir.
        config: The requested config, which identifies the run. Its `config.json` also has the values that `train`
            infers, and is never compared.
        swept_keys: The keys that its point sets.
        result: The contents of `result.json` and `outcome.json`, or None until the run has finished.
        error: The error message, if the run failed in this call.
    """

    folder: epath.Path
    config: Config
    swept_keys: list[str]
    result: dict[str, Any] | None = None
    error: str | None = None

    @classmethod
    def from_json(cls, directory: epath.Path, record: dict[str, Any]) -> "Run":
        config, swept_keys = record["config"], record["swept"]
        if "flip_until" not in (augment := config.get("augment", {})) and "flip" in augment:
            # The record is from before `custom` inferred the flips, when it stored an unset `flip` as false.
            is_set = augment["flip"] or "augment.flip" in swept_keys
            config["augment"] = augment | {"flip": augment["flip"] if is_set else None, "flip_until": None}
        return cls(directory, config, swept_keys)

    def to_json(self) -> dict[str, Any]:
        return {"swept": self.swept_keys, "config": self.config}

    @functools.cached_property
    def settings(self) -> ExperimentConfig:
        """The parsed `config`."""
        return parse_config(self.config)

    @functools.cached_property
    def flat_config(self) -> dict[str, Any]:
        return _flatten_requested_config(self.config)

    @property
    def status(self) -> str:
        return "finished" if self.result else "failed" if self.error else "unfinished"

    def metrics(self) -> list[dict[str, Any]]:
        """Returns the rows of the run's `metrics.jsonl`."""
        return read_logged_rows(self.folder)

    def write_point_file(self) -> None:
        if _read_optional_json(self.folder / POINT_FILE) is None:
            filesystem.create_directory(self.folder)
            write_json(self.folder / POINT_FILE, self.to_json())

    def read_result(self, is_requested: bool = True) -> None:
        """Updates `result`. If a requested run has a new `data.dir` or lacks its test scores, `train` must rerun."""
        outcome, result = (_read_optional_json(self.folder / name) for name in (OUTCOME_FILE, RESULT_FILE))
        self.result = None
        if outcome and result:
            has_same_data = outcome.pop("data.dir") == self.settings.data.dir
            if not is_requested or (has_same_data and ("test" in result or not self.settings.evaluate.test)):
                self.result, self.error = outcome | result, None


@dataclasses.dataclass
class SweepPlan:
    swept_keys: list[str]  # of this call and of earlier calls with the same workdir
    runs_by_point: list[Run]  # points with equal configs share a run
    runs: list[Run]  # the distinct requested runs, followed by the other stored runs


def plan_runs(
    workdir: epath.Path, points: Sequence[Point], configs: Sequence[Config], base_config: Any, overrides: Point
) -> SweepPlan:
    """Matches `points` to the runs in `workdir` by their `configs`: `base_config` with `overrides` and each point."""
    stored_runs = _read_stored_runs(workdir)
    key_lists = [*points, *(run.swept_keys for run in stored_runs)]
    swept_keys = list(dict.fromkeys(key for keys in key_lists for key in keys))
    for config in {config["model"].get("name"): config for config in configs}.values():
        _require_same_base_config(stored_runs, config, swept_keys, base_config, overrides)
    unmatched_runs = {_get_identity(run.flat_config, swept_keys): run for run in stored_runs}
    requested_runs: dict[frozenset[Any], Run] = {}
    runs_by_point = []
    for point, config in zip(points, configs, strict=True):
        flat_config = _flatten_requested_config(config)
        identity = _get_identity(flat_config, swept_keys)
        if identity not in requested_runs:
            stored_run = unmatched_runs.pop(identity, None)
            directory = stored_run.folder if stored_run else workdir / _format_run_name(point, flat_config, identity)
            requested_runs[identity] = Run(directory, config, list(point))
            requested_runs[identity].read_result()
        runs_by_point.append(requested_runs[identity])
    for run in unmatched_runs.values():
        run.read_result(is_requested=False)
    return SweepPlan(swept_keys, runs_by_point, [*requested_runs.values(), *unmatched_runs.values()])


def require_same_data(plan: SweepPlan) -> None:
    """Raises `UserError` if two finished runs have the same data config but different data checksums."""
    first_runs: dict[tuple[Any, ...], tuple[Run, Any]] = {}
    for run in plan.runs:
        if run.result:
            checksums = _read_optional_json(run.folder / DATA_FILE)
            prefixes = ("data.", "init_from", "train.teacher")
            data_keys = [key for key in run.flat_config if key.startswith(prefixes)]  # swept or derived
            source = tuple(run.flat_config[key] for key in data_keys if key != "data.dir" or key in plan.swept_keys)
            first_run, expected_checksums = first_runs.setdefault(source, (run, checksums))
            if checksums != expected_checksums:
                raise UserError(
                    f"The data changed between the runs {first_run.folder} and {run.folder}, so their scores are not "
                    "comparable. Move the runs on one version of the data to another directory."
                )


def list_run_directories(workdir: epath.Path) -> list[epath.Path]:
    directories = (workdir / child.name for child in filesystem.list_children(workdir))
    return sorted(directory for directory in directories if (directory / POINT_FILE).exists())


def format_value(value: Any) -> str:
    """Formats a config value in the syntax of `--sweep`."""
    if isinstance(value, tuple):
        return f"({','.join(map(format_value, value))})"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _read_stored_runs(workdir: epath.Path) -> list[Run]:
    """Returns the runs that have saved state. Others are skipped, so that an invalid config can be corrected."""
    directories = filter(has_saved_state, list_run_directories(workdir))
    return [Run.from_json(path, record) for path in directories if (record := _read_optional_json(path / POINT_FILE))]


def _read_optional_json(path: epath.Path) -> Any:
    """Returns None if `path` is missing or truncated. In both cases the sweep writes it again."""
    try:
        return json.loads(filesystem.read_bytes(path))
    except (FileNotFoundError, ValueError):
        return None


def _flatten_requested_config(config: Config) -> dict[str, Any]:
    """Flattens `config` with its defaults. A key that `train` infers is None, so it differs from any explicit value."""
    parsed = parse_config(config)
    values, raw_values = flatten_resolved_config(parsed), flatten_config(config)
    if not infers_unset_keys(parsed):
        return values
    # A record from an earlier release lacks the keys that were added since. Those keep their defaults.
    unset = {key for key in values if raw_values.get(key) is None and (key in raw_values or key.startswith("model."))}
    return values | dict.fromkeys(unset - {"train.protocol"})  # which a sweep never infers


def _get_identity(flat_config: dict[str, Any], swept_keys: Collection[str]) -> frozenset[Any]:
    """Returns the entries of `flat_config` that distinguish runs: all but the unswept ones that a resume may change."""
    keys = (key for key in flat_config if key in swept_keys or not key.startswith(RESUMABLE_CHANGE_KEYS))
    return frozenset((key, flat_config[key]) for key in keys)


def _format_run_name(point: Point, flat_config: dict[str, Any], identity: frozenset[Any]) -> str:
    """Returns a shell-safe, portable directory name: the values of `point`, and a digest of `identity`."""
    keys = [key for key in point if key in flat_config]
    pairs = [f"{key.removesuffix('.name').rpartition('.')[2]}-{format_value(flat_config[key])}" for key in keys]
    prefix = "_".join(re.sub(r"[^\w.]+", "-", pair, flags=re.ASCII).strip("-") for pair in pairs)
    digest = hashlib.sha256(json.dumps(dict(identity), sort_keys=True).encode()).hexdigest()
    return f"{prefix[:100] or 'run'}_{digest[:8]}"


def _require_same_base_config(
    stored_runs: list[Run], config: Config, swept_keys: list[str], base_config: Any, overrides: Point
) -> None:
    """Raises `UserError` if a stored run differs from `config` in more than `swept_keys` and the keys they derive."""
    flat_config = _flatten_requested_config(config)
    override_values = {key: value for key, value in flatten_config(config).items() if key in overrides}

    def derive_values(point_config: Config) -> dict[str, Any]:
        swept_values = {key: value for key, value in flatten_config(point_config).items() if key in swept_keys}
        return resolve_references(base_config, override_values | swept_values)

    derived_values = derive_values(config)
    for run in stored_runs:
        stored = run.flat_config
        requested = flat_config | {
            key: tuple(value) if isinstance(value, list) else value
            for key, value in derive_values(run.config).items()
            if value != derived_values[key]
        }
        keys = (stored.keys() | requested.keys()) - set(swept_keys)
        if stored["model.name"] != requested["model.name"]:  # each model has its own options and defaults
            explicit_options = {f"model.{name}" for name in run.settings.model | config["model"]}
            common_options = explicit_options & stored.keys() & requested.keys()
            keys = {key for key in keys if key in common_options or not key.startswith("model.")}
        if changes := describe_config_changes(*({key: side.get(key) for key in keys} for side in (stored, requested))):
            raise UserError(
                f"{run.folder.parent} contains a sweep of another config: {'; '.join(changes)}. "
                "Revert the change, use a new workdir, or sweep the changed keys."
            )
