"""Expands the swept values into one validated config per point, without reading files or starting a backend."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from flax.traverse_util import path_aware_map

from cnf_jax.configs.overrides import apply_overrides
from cnf_jax.data.registry import DATASETS
from cnf_jax.errors import UserError
from cnf_jax.models.registry import accepts_option
from cnf_jax.training.config import ExperimentConfig, get_explicit_values, parse_config
from cnf_jax.training.experiment import validate_config_names

MAX_RUN_COUNT = 10_000
Config = dict[str, Any]
Point = Mapping[str, Any]
"""Maps config keys to values. A string is parsed as on the command line."""


def expand_grid(grid: Mapping[str, Any]) -> list[Point]:
    """Returns every combination of the values in `grid`. The seed varies slowest, so every setting is tried early.

    >>> expand_grid({"model.layers": "2,4", "seed": [0]})
    [{'model.layers': '2', 'seed': 0}, {'model.layers': '4', 'seed': 0}]
    """
    axes = {key: _parse_axis(key, grid[key]) for key in sorted(grid, key=lambda key: key != "seed")}
    _check_run_count(math.prod(map(len, axes.values())))
    points = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    return [{key: point[key] for key in grid} for point in points]


def split_values(key: str, text: str) -> list[str]:
    """Splits `text` at the commas outside brackets, and strips the brackets of tuples, as in `--config.KEY=8,16`.

    >>> split_values("model.channels", "4, (8,16),[16,32],()")
    ['4', '8,16', '16,32', '()']
    """
    values, depth = [""], 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if character == "," and depth == 0:
            values.append("")
        else:
            values[-1] += character
    if depth:
        raise UserError(f"The brackets in {key}={text} do not match. Write tuples as (8,16),(16,32).")
    values = [value.strip() for value in values if value.strip()]
    return [value[1:-1] if len(value) > 2 and value[0] + value[-1] in ("()", "[]") else value for value in values]


def create_point_configs(config: Any, overrides: Point, points: Sequence[Point]) -> list[Config]:
    """Returns `config` with `overrides` and each of `points`. A model option goes only to the models that accept it."""
    _check_run_count(len(points))
    base_config = apply_overrides(config, {})
    all_changes = [{**overrides, **point} for point in points]
    model_names = [_get_model_name(base_config, changes) for changes in all_changes]
    swept_keys = {key for point in points for key in point}
    used_keys = {key for key in swept_keys | overrides.keys() for name in set(model_names) if _accepts_key(name, key)}
    configs = []
    for changes, model_name in zip(all_changes, model_names, strict=True):
        # A key that no model accepts is kept, so that `apply_overrides` reports a misspelling.
        point_config = apply_overrides(
            config, {key: changes[key] for key in changes if _accepts_key(model_name, key) or key not in used_keys}
        )
        parsed = parse_config(point_config)
        validate_config_names(parsed)
        _ = DATASETS[parsed.data.name]
        options = {name: value for name, value in parsed.model.items() if _accepts_key(model_name, f"model.{name}")}
        configs.append(_serialize_config(dataclasses.replace(parsed, model=options), point_config))
    if unused_keys := swept_keys - used_keys:
        raise UserError(f"The model {model_names[0]!r} has no option {min(unused_keys)}, so it cannot be swept.")
    return configs


def infers_unset_keys(config: ExperimentConfig) -> bool:
    """Returns whether `train` fills in the unset keys of `config`, from the data or from the `init_from` model."""
    return bool(config.infer or config.init_from)


def _serialize_config(parsed: ExperimentConfig, raw_config: Config) -> Config:
    """Returns `parsed` as nested dicts. If `train` infers the keys that `raw_config` leaves unset, they stay None."""
    if not infers_unset_keys(parsed):
        return parsed.to_json()
    # An inferred protocol might train on the validation split, by whose scores a sweep ranks its settings.
    explicit_values = get_explicit_values(raw_config, parsed) | {"train.protocol": parsed.train.protocol}
    return dict(path_aware_map(lambda path, _: explicit_values.get(".".join(map(str, path))), parsed.to_json()))


def _get_model_name(base_config: Config, changes: Point) -> str | None:
    """Returns the model name after `changes`, or None if it is inherited from `init_from`."""
    name = changes.get("model.name") or (None if changes.get("init_from") else base_config["model"]["name"])
    return name or (None if changes.get("init_from", base_config["init_from"]) else "fabric")


def _parse_axis(key: str, axis: Any) -> list[Any]:
    if not isinstance(axis, Iterable):
        raise UserError(f"The values of {key} must be a list, as in [{axis!r}].")
    values = split_values(key, axis) if isinstance(axis, str) else list(itertools.islice(axis, MAX_RUN_COUNT + 1))
    if not values:
        raise UserError(f"{key} has no values to sweep. List them, as in model.layers=2,4,8.")
    return values


def _check_run_count(run_count: int) -> None:
    if run_count > MAX_RUN_COUNT:
        raise UserError(f"The sweep exceeds the limit of {MAX_RUN_COUNT:,} runs. Sweep fewer values.")


def _accepts_key(model_name: str | None, key: str) -> bool:
    section, _, option = key.partition(".")
    return section != "model" or option in ("name", "task") or model_name is None or accepts_option(model_name, option)
