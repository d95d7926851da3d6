"""Compares the config and the data of a stored run with those of the run that would resume it."""

from dataclasses import dataclass
from typing import Any

from cnf_jax.data.boxes import BOXES, concatenate_boxes
from cnf_jax.data.columns import compute_checksum, get_common_shape
from cnf_jax.data.dataset import TARGET_NAMES, Dataset
from cnf_jax.errors import UserError
from cnf_jax.models.registry import get_serializable_defaults, list_models
from cnf_jax.training.config import ExperimentConfig, flatten_config

_EXECUTION_KEYS = ("model.lowering", "model.remat", "train.accumulate", "train.shard_weights")
# These may change if the examples that are read, and the teacher's weights, do not.
_READER_KEYS = ("data.labels", "data.rank", "data.task", "data.unlabeled_dir", "train.teacher")
_TEACHER_ENTRY = "teacher_sha256"

IS_PSEUDO_LABELED = "is_pseudo_labeled"
"""The column that marks the examples whose targets are the teacher's predictions."""

RESUMABLE_CHANGE_KEYS = ("data.dir", "train.checkpoint_seconds", "evaluate.test", "log.", *_EXECUTION_KEYS)
"""The prefixes of the config keys that may change when a run resumes."""


@dataclass(frozen=True, kw_only=True)
class DistilledDataset(Dataset):
    """The data of a run with `train.teacher`, whose weights are part of what the run learns from."""

    teacher_digest: str


class RunMismatchError(UserError):
    """The workdir contains weights of a run with another config or other data."""

    def __init__(self, message: str, difference: str = "") -> None:
        super().__init__(message)
        self.difference = difference  # `message` without the advice


def flatten_resolved_config(config: ExperimentConfig) -> dict[str, Any]:
    """Returns the flat `config` with the model's defaults, so that an unset option equals its explicit default."""
    model = {"name": "fabric"} | config.model
    defaults = get_serializable_defaults(model["name"]) if model["name"] in list_models() else {}
    return flatten_config(config.to_json() | {"model": defaults | {"task": None} | model})


def list_changed_keys(
    old: dict[str, Any], new: dict[str, Any], *, ignored_prefixes: tuple[str, ...] = RESUMABLE_CHANGE_KEYS
) -> list[str]:
    """Returns the keys whose values differ between the flat configs `old` and `new`."""
    return [key for key in sorted(old | new) if old.get(key) != new.get(key) and not key.startswith(ignored_prefixes)]


def describe_config_changes(
    old: dict[str, Any], new: dict[str, Any], *, ignored_prefixes: tuple[str, ...] = RESUMABLE_CHANGE_KEYS
) -> list[str]:
    """Returns a phrase with both values for each key of `list_changed_keys`."""
    changed_keys = list_changed_keys(old, new, ignored_prefixes=ignored_prefixes)
    return [f"{key} was {old.get(key)!r} and is now {new.get(key)!r}" for key in changed_keys]


def describe_data(dataset: Dataset) -> dict[str, Any]:
    """Returns the contents of `data.json`: the input shape and the checksum of each split, and that of any teacher.

    The teacher's checksum replaces its predictions, which another machine might round differently.
    """
    description: dict[str, Any] = {}
    for split, examples in dataset.splits.items():
        rows = ~examples[IS_PSEUDO_LABELED] if IS_PSEUDO_LABELED in examples else slice(None)
        names = sorted(examples.keys() & {"input", *TARGET_NAMES})
        columns = [examples[name] if name == "input" else examples[name][rows] for name in names]
        if BOXES in names:  # the number of slots may depend on the teacher's predictions
            columns[names.index(BOXES)] = concatenate_boxes(examples[BOXES][rows])
        shape = [len(examples["input"]), *(get_common_shape(examples["input"]) or ())]
        description[split] = {"shape": shape, "sha256": compute_checksum(columns)}
    return description | ({_TEACHER_ENTRY: dataset.teacher_digest} if isinstance(dataset, DistilledDataset) else {})


def describe_run_changes(
    old_config: ExperimentConfig, new_config: ExperimentConfig, old_data: dict[str, Any], new_data: dict[str, Any]
) -> list[str]:
    """Returns a phrase for each change that prevents resuming. `old_data` and `new_data` are from `describe_data`."""
    old_keys, new_keys = map(flatten_resolved_config, (old_config, new_config))
    changes = describe_config_changes(old_keys, new_keys, ignored_prefixes=RESUMABLE_CHANGE_KEYS + _READER_KEYS)
    if old_data.get(_TEACHER_ENTRY) != new_data.get(_TEACHER_ENTRY):
        changes.append(f"train.teacher is not the model that it was ({old_config.train.teacher})")
    split_changes = []
    for split in old_data | new_data:
        if split != _TEACHER_ENTRY and old_data.get(split) != new_data.get(split):
            old_size, new_size = (_format_split_size(data.get(split)) for data in (old_data, new_data))
            change = f"had {old_size} and has {new_size}" if old_size != new_size else "has other contents"
            split_changes.append(f"the {split} split {change}")
    return [*changes, f"the data differs ({', '.join(split_changes)})"] if split_changes else changes


def _format_split_size(description: dict[str, Any] | None) -> str:
    example_count, *shape = description["shape"] if description else [0]
    return f"{example_count:,} examples" + (f" of {'×'.join(map(str, shape))}" if shape else "")
