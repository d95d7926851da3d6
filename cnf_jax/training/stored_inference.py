"""Keeps the inferred config values of a started run, so that it resumes after a change of the inference rules."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from cnf_jax.data.dataset import Dataset
from cnf_jax.tasks.base import InferredOverride
from cnf_jax.training.auto_config import INFERRED_KEYS
from cnf_jax.training.config import ExperimentConfig, flatten_config
from cnf_jax.training.resume_validation import describe_data, flatten_resolved_config


class StoredRun(NamedTuple):
    """The description of a run that has saved state."""

    config: ExperimentConfig
    data_description: dict[str, Any]
    inferred_keys: Collection[str] | None  # None in a workdir without `inferred.json`


def restore_inferred_values(
    stored: StoredRun,
    config: ExperimentConfig,
    overrides: Sequence[InferredOverride],
    explicit_values: Mapping[str, Any],
    dataset: Dataset,
) -> InferredOverride | None:
    """Returns the values of `stored` that differ from those of the resolved `config`, if neither run sets their keys.

    A key that only the stored run sets keeps its new value, so that removing a flag is still reported as a change.
    """
    old, new = flatten_resolved_config(stored.config), flatten_resolved_config(config)
    defaults = flatten_resolved_config(ExperimentConfig(model={"name": old["model.name"]}))
    keys = {key for override in overrides for key in override.values}
    if stored.inferred_keys is not None:
        keys = {key for key in keys if old.get(key) == defaults.get(key)}.union(stored.inferred_keys)
    elif config.infer:
        keys.update(INFERRED_KEYS, (key for key in old if key.startswith("model.") and key != "model.task"))
    changed_keys = sorted(key for key in keys - explicit_values.keys() if old.get(key) != new.get(key))
    stored_values = flatten_config(stored.config.to_json())  # without the model's defaults, which stay unset
    values = {key: stored_values.get(key) for key in changed_keys}
    is_same_model = old["model.name"] == new["model.name"]
    if values and is_same_model and describe_data(dataset) == stored.data_description:
        return InferredOverride(values, "as in the run that is resumed")
    return None


def add_final_override(
    overrides: Sequence[InferredOverride], final_override: InferredOverride
) -> list[InferredOverride]:
    """Returns `overrides` without the keys of `final_override`, followed by `final_override`."""
    remainders = (
        override._replace(
            values={key: value for key, value in override.values.items() if key not in final_override.values}
        )
        for override in overrides
    )
    return [override for override in (*remainders, final_override) if override.values]
