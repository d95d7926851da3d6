"""The typed and validated form of a config. The field names are the config keys, and the defaults are theirs."""

import dataclasses
import math
import numbers
import os
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from cnf_jax.data.augmentation import PRESETS
from cnf_jax.data.custom.config import CustomDataConfig
from cnf_jax.data.preprocessing import NORMALIZATIONS
from cnf_jax.data.registry import CUSTOM, TFDS
from cnf_jax.errors import UserError, create_unknown_name_error, require_choice, require_count, require_fraction
from cnf_jax.runtime.filesystem import as_path
from cnf_jax.runtime.hardware import PRECISIONS
from cnf_jax.tasks.losses import LossConfig

PROTOCOLS = ("holdout", "merged", "refit")
SCHEDULES = ("linear", "cosine", "steps", "constant")
MAX_STEPS = 2**31 - 1
_MAX_MINUTES = 10**6
_UNSET_VALUES = (None, "")

Section = TypeVar("Section")


def _require_at_most_one(key: str, value: float) -> None:
    if value > 1:
        raise UserError(f"{key} must be a fraction from 0 to 1, not {value}.")


@dataclass(frozen=True)
class DataConfig(CustomDataConfig):
    name: str = "digits"
    dir: str | None = None
    unlabeled_dir: str | None = None  # files that `train.teacher` labels
    normalize: str = "dataset"
    pad: int = 0
    downsample: int = 1
    background: int | None = None  # a class index of the masks; by default that of the most frequent class

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("data.normalize", self.normalize, (*NORMALIZATIONS, "source"))
        require_count("data.pad", self.pad, -4096, 4096)
        require_count("data.downsample", self.downsample, 1, 4096)

    @property
    def is_custom(self) -> bool:
        """Whether `name` selects the custom data reader, to which the fields of `CustomDataConfig` apply."""
        return self.name == CUSTOM or self.name.startswith(TFDS)

    @property
    def path(self) -> Path | None:
        """The absolute path of `dir`, or None if `dir` is not set."""
        return as_path(self.dir).resolve() if self.dir else None

    @property
    def unlabeled_path(self) -> Path | None:
        return as_path(self.unlabeled_dir).resolve() if self.unlabeled_dir else None

    @property
    def is_unlabeled(self) -> bool:
        """Whether all examples are in `unlabeled_dir`, so that the teacher provides the targets of every split."""
        return self.name == CUSTOM and bool(self.unlabeled_dir) and not self.dir

    @property
    def is_missing(self) -> bool:
        """Whether `dir` is set and does not exist."""
        return self.path is not None and not self.path.exists()

    def contains_path(self, directory: Path) -> bool:
        """Returns whether files that are written to `directory` would be read as data."""
        paths = (self.path if self.is_custom else None, self.unlabeled_path)
        return any(path and directory.resolve().is_relative_to(path) for path in paths)

    def get_reader_options(self) -> dict[str, Any]:
        """Returns the reader's keys that differ from their defaults.

        For a data set that is not custom, `ignore_label` and `task` are omitted, since `prepare_targets` applies them.
        """
        omitted_keys = () if self.is_custom else ("ignore_label", "task")
        defaults = {key: value for key, value in vars(CustomDataConfig()).items() if key not in omitted_keys}
        return {key: getattr(self, key) for key, default in defaults.items() if getattr(self, key) != default}


@dataclass(frozen=True)
class AugmentConfig:
    shift: int = 0
    flip: bool = False
    preset: str = "none"
    cutout: int = 0
    flip_until: float = 1.0  # the fraction of the schedule after which `flip` stops

    def __post_init__(self) -> None:
        require_choice("augment.preset", self.preset, PRESETS)
        require_count("augment.shift", self.shift, 0, 2**20)
        require_count("augment.cutout", self.cutout, 0, 2**20)
        _require_at_most_one("augment.flip_until", self.flip_until)


@dataclass(frozen=True)
class TrainConfig:
    epochs: int = 10
    steps: int | None = None
    minutes: float | None = None  # without `steps`, the run sets that key from its measured speed
    min_steps: int = 0
    batch_size: int = 128
    accumulate: int = 1  # the number of microbatches per batch
    shard_weights: bool = False
    patch_size: tuple[int, ...] = ()  # one length for all axes, or one per axis
    foreground: float = 0.5  # the fraction of patches that are sampled around a foreground pixel
    freeze: tuple[str, ...] = ()
    teacher: str | None = None
    distill_weight: float = 0.5  # of the teacher's loss; that of the targets has the remainder
    distill_temperature: float = 2.0
    keep: str = "last"
    protocol: str = "holdout"
    precision: str = "auto"
    checkpoint_seconds: float = 120.0

    def __post_init__(self) -> None:
        require_count("train.epochs", self.epochs, 1, 10**6)
        require_count("train.batch_size", self.batch_size, 1, 2**20)
        require_count("train.accumulate", self.accumulate, 1, 2**20)
        if self.batch_size % self.accumulate:
            raise UserError(f"train.accumulate={self.accumulate} must divide train.batch_size={self.batch_size}.")
        require_count("train.min_steps", self.min_steps, 0, MAX_STEPS)
        for length in self.patch_size:
            require_count("train.patch_size", length, 1, 2**22)
        _require_at_most_one("train.foreground", self.foreground)
        if not all(isinstance(pattern, str) for pattern in self.freeze):
            raise UserError(f"train.freeze must be module names, such as body or stem, not {self.freeze!r}.")
        _require_at_most_one("train.distill_weight", self.distill_weight)
        if not 0.1 <= self.distill_temperature <= 20:
            raise UserError(f"train.distill_temperature must be from 0.1 to 20, not {self.distill_temperature}.")
        require_choice("train.keep", self.keep, ("last", "best"))
        require_choice("train.protocol", self.protocol, PROTOCOLS)
        require_choice("train.precision", self.precision, PRECISIONS)
        if self.steps is not None:
            require_count("train.steps", self.steps, 1, MAX_STEPS)
        if self.minutes is not None and not 0 < self.minutes <= _MAX_MINUTES:
            raise UserError(f"train.minutes must be above 0 and at most {_MAX_MINUTES:,}, not {self.minutes:g}.")
        if self.protocol == "refit" and (self.steps or self.minutes):
            key = "train.steps" if self.steps else "train.minutes"
            raise UserError(f"train.protocol=refit selects a number of epochs. Set train.epochs, not {key}.")

    @property
    def needs_step_count(self) -> bool:
        """Whether `steps` has yet to be derived from `minutes`."""
        return self.minutes is not None and self.steps is None


@dataclass(frozen=True)
class OptimizerConfig:
    name: str = "muon"
    learning_rate: float = 0.01
    muon_rate: float = 0.04
    muon_stem: bool | None = None  # if true, Muon trains the first kernel too, in place of AdamW
    encoder_rate: float | None = None  # if set, AdamW trains the pretrained encoder at this peak rate
    momentum: float = 0.9
    weight_decay: float | None = None  # None selects the optimizer's default
    schedule: str = "linear"
    warmup: float = 0.05
    cost_penalty: float = 0.0
    options: dict[str, Any] = field(default_factory=dict)  # for a registered optimizer

    def __post_init__(self) -> None:
        require_choice("optimizer.schedule", self.schedule, SCHEDULES)
        require_fraction("optimizer.momentum", self.momentum)
        require_fraction("optimizer.warmup", self.warmup)
        if self.learning_rate == 0:
            raise UserError("optimizer.learning_rate must be above 0.")


@dataclass(frozen=True)
class EvaluateConfig:
    metrics: tuple[str, ...] = ()
    best_by: str = "accuracy"
    every_epochs: int = 1
    test: bool = True

    def __post_init__(self) -> None:
        require_count("evaluate.every_epochs", self.every_epochs, 1, 10**6)

    @property
    def metric_names(self) -> tuple[str, ...]:
        """The metrics that are computed in addition to the task's defaults."""
        return (*self.metrics, self.best_by)


@dataclass(frozen=True)
class LogConfig:
    every_steps: int = 100
    tensorboard: bool = True
    profile: bool = False
    preview: bool = False

    def __post_init__(self) -> None:
        require_count("log.every_steps", self.every_steps, 1, MAX_STEPS)


@dataclass(frozen=True)
class ExperimentConfig:
    seed: int = 0
    infer: bool = False  # whether unset keys are inferred from the data
    init_from: str | None = None
    model: dict[str, Any] = field(default_factory=dict)  # `name`, and options for `create_model`
    data: DataConfig = DataConfig()
    augment: AugmentConfig = AugmentConfig()
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    loss: LossConfig = LossConfig()  # noqa: RUF009  It is frozen.
    evaluate: EvaluateConfig = EvaluateConfig()
    log: LogConfig = LogConfig()

    def __post_init__(self) -> None:
        require_count("seed", self.seed, 0, 2**32 - 1)
        if self.data.normalize == "source" and not self.init_from:
            raise UserError("data.normalize=source uses the normalization of init_from, which is not set. Set it.")
        if self.train.freeze and not self.init_from:
            raise UserError("train.freeze would freeze randomly initialized weights. Set init_from.")
        if self.data.unlabeled_dir and not self.train.teacher:
            raise UserError("data.unlabeled_dir needs a model that labels its files. Set train.teacher.")

    def to_json(self) -> dict[str, Any]:
        """Returns nested dicts. The field names are the documented config keys, which `config.json` stores."""
        return dataclasses.asdict(self)

    def with_data(self, **changes: Any) -> "ExperimentConfig":
        """Returns a copy with other values for the given keys of `data`."""
        return dataclasses.replace(self, data=dataclasses.replace(self.data, **changes))

    def with_keys(self, changes: Mapping[str, Any]) -> "ExperimentConfig":
        """Returns a copy with other values for keys in a section, such as `train.epochs`."""
        sections: dict[str, Any] = {}
        for key, value in changes.items():
            section, name = key.split(".")
            current = getattr(self, section)
            sections.setdefault(section, dict(current if isinstance(current, dict) else vars(current)))[name] = value
        hints = typing.get_type_hints(ExperimentConfig)
        sections = {name: _parse_value(values, hints[name], name) for name, values in sections.items()}
        return dataclasses.replace(self, **sections)


def parse_config(config: Any) -> ExperimentConfig:
    """Parses a `ConfigDict` or nested dicts. Keys that are missing or None get their defaults."""
    return config if isinstance(config, ExperimentConfig) else _parse_section(ExperimentConfig, config, "")


def get_explicit_values(config: Any, parsed_config: ExperimentConfig) -> dict[str, Any]:
    """Returns the keys that `config` sets, with their parsed values. An `ExperimentConfig` sets all its keys."""
    values = flatten_config(parsed_config.to_json())
    raw_values = values if isinstance(config, ExperimentConfig) else flatten_config(config)
    return {key: values[key] for key, value in raw_values.items() if value not in _UNSET_VALUES and key in values}


def _parse_section(section_type: type[Section], config: Any, prefix: str) -> Section:
    if not hasattr(config, "items"):
        raise UserError(f"{prefix[:-1] or 'The config'} must be a ConfigDict or a dict, not {config!r}.")
    hints = typing.get_type_hints(section_type)
    for key in dict(config.items()).keys() - hints:
        advice = f"Custom keys go under {prefix}options." if "options" in hints else ""
        raise create_unknown_name_error("config key", prefix + str(key), [prefix + name for name in hints], advice)
    values = {key: _parse_value(value, hints[key], prefix + key) for key, value in config.items() if value is not None}
    return section_type(**values)


def _parse_value(value: Any, hint: Any, key: str) -> Any:
    """Converts the `value` of `key` to the type `hint`. A scalar is accepted for a tuple, and an int for a float."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if dataclasses.is_dataclass(hint):
        return _parse_section(typing.cast(type, hint), value, key + ".")
    if origin is dict and hasattr(value, "items"):
        return {name: _to_json_value(item, f"{key}.{name}") for name, item in value.items() if item is not None}
    value = _to_json_value(value, key)
    if origin is tuple and type(value) in (*arguments, str, tuple):
        return value if isinstance(value, tuple) else (value,)
    alternatives = arguments if arguments and origin not in (dict, tuple) else (hint,)  # the members of a union
    allowed_types = [typing.get_origin(alternative) or alternative for alternative in alternatives]
    if float in allowed_types and type(value) in (int, float):
        if not 0 <= value < math.inf:
            raise UserError(f"{key} must be a finite number of 0 or more, not {value!r}.")
        return float(value)
    if type(value) not in allowed_types:
        raise UserError(f"{key} must be of type {allowed_types[0].__name__}, not {value!r}.")
    return value


def _to_json_value(value: Any, key: str) -> Any:
    """Converts `value` to a JSON-serializable type, since the config is stored with the run and the model."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return tuple(_to_json_value(item, key) for item in value)
    raise UserError(f"{key} must be a number, a string or a tuple of them, not {value!r}.")


def flatten_config(tree: Mapping[str, Any], separator: str = ".") -> dict[str, Any]:
    """Returns nested dicts or `ConfigDict`s as one dict, with keys such as `train.epochs`."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if hasattr(value, "items"):
            flat |= {f"{key}{separator}{name}": item for name, item in flatten_config(value, separator).items()}
        else:
            flat[key] = value
    return flat
