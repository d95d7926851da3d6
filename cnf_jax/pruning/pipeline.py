"""`cnf_jax.prune`: scores the edges of a trained fabric, selects those within a budget, and fine-tunes the result."""

import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax.traverse_util import unflatten_dict

from cnf_jax import hosts
from cnf_jax.data.dataset import Dataset
from cnf_jax.errors import UserError, require_choice
from cnf_jax.fabric.strengths import compute_strengths
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.pruning.budgets import PruningBudget, compare_costs
from cnf_jax.pruning.importance import importances
from cnf_jax.runtime import filesystem, hardware
from cnf_jax.runtime.filesystem import Location
from cnf_jax.training import workdir as run_files
from cnf_jax.training.config import ExperimentConfig, flatten_config, get_explicit_values, parse_config
from cnf_jax.training.experiment import Experiment, prepare_experiment, read_training_data
from cnf_jax.training.fine_tuning import RUNTIME_MODEL_KEYS
from cnf_jax.training.plan import create_batch_sampler
from cnf_jax.training.progress import log_message
from cnf_jax.training.run import train
from cnf_jax.zoo.model_sources import CONFIG_FILE
from cnf_jax.zoo.serialization import compute_model_digest, load

CRITERIA = ("importance", "penalty", "strength", "random")
PRUNING_FILE, PENALTY_DIRECTORY = "pruning.json", "penalty"

_DEFAULT_COST_PENALTY = 0.1
_IMPORTANCE_BATCH_COUNT = 16


def prune(
    model: str | os.PathLike[str],
    workdir: str | os.PathLike[str],
    *,
    keep: float | str | None = None,
    multiply_adds: float | None = None,
    parameters: float | None = None,
    path: int | None = None,
    by: str | None = None,
    config: Any = None,
    dataset: Dataset | None = None,
    loaded: TrainedModel | None = None,
) -> dict[str, Any]:
    """Prunes a stored fabric to a budget, and fine-tunes it. The same call resumes a stopped run.

    Exactly one of `keep`, `multiply_adds`, `parameters` and `path` is required. For the first three, a number up to 1
    is a fraction of the model's total, and a larger one is a count.

    Args:
        model: A workdir, a model file or the name of a shipped model.
        workdir: The directory for the pruned model and its fine-tuning.
        keep: The number of edges to keep, or "mean" for those above the mean strength, which is the paper's rule.
        multiply_adds: The maximum number of multiply-adds.
        parameters: The maximum number of parameters.
        path: The rank of the only path to keep. 1 is the strongest.
        by: How edges are scored: "importance", "penalty", "strength" or "random". It defaults to "importance", or to
            "strength" for `keep="mean"`.
        config: Nested overrides of the fine-tuning config, which defaults to the model's training config.
        dataset: The training arrays, for a model that was trained on arrays.
        loaded: The result of `cnf_jax.load(model)`, if the caller already has it.

    Returns:
        The result of `cnf_jax.train` for the fine-tuning, with the contents of `pruning.json` under "pruning".

    Examples:
        >>> import cnf_jax
        >>> overrides = {"train": {"steps": 1}}
        >>> result = cnf_jax.prune("runs/quickstart", "runs/pruned", path=1, by="strength", config=overrides)
        ... # doctest: +ELLIPSIS, +NORMALIZE_WHITESPACE
        before after kept
        edges ...
        >>> cnf_jax.summarize(cnf_jax.load("runs/pruned").model, (8, 8, 1)).paths
        1
    """
    amounts = {"keep": keep, "multiply_adds": multiply_adds, "parameters": parameters, "path": path}
    budgets = [PruningBudget(kind, amount) for kind, amount in amounts.items() if amount is not None]
    if len(budgets) != 1:
        raise UserError(f"Pass exactly one budget of {', '.join(amounts)}, not {len(budgets)}.")
    hosts.join()
    budget, unpruned = budgets[0], loaded or load(model)
    criterion = by or ("strength" if budget.is_mean_threshold else "importance")
    require_choice("criterion", criterion, CRITERIA)
    budget.validate_for_model(unpruned)
    config = _apply_config_overrides(create_fine_tuning_config(model, unpruned), config or {})
    directory = run_files.resolve_workdir(workdir, config.data)

    request = {budget.kind: budget.amount, "by": criterion, "model_sha256": compute_model_digest(unpruned)}
    record = hosts.broadcast_value(_read_matching_record(directory, request))
    source, batches = unpruned, []
    if record is None:  # invalid data is reported before any training
        if dataset is None and config.data.is_missing:
            raise UserError(f"The model's data is not at {config.data.dir}. Pass its directory as --config.data.dir.")
        dataset = dataset or read_training_data(config, get_explicit_values(config, config), unpruned)
        batches = _sample_batches(_prepare_validated_experiment(model, unpruned, config, dataset), criterion)
    if criterion == "penalty":
        source = _train_with_penalty(unpruned, config, directory / PENALTY_DIRECTORY, dataset)
        config = config.with_keys({"optimizer.cost_penalty": 0.0})
    if record is None:
        scores = hosts.broadcast_value(_score_edges(criterion, source, config, batches))
        kept_edges, disconnected_edges = budget.select_edges(source, scores)
        labels = [edge.label for edge in sorted(kept_edges)]
        record = {"request": request, "counts": compare_costs(unpruned, source.with_edges(labels))}
        record |= {"stranded": len(disconnected_edges), "edges": labels, "scores": scores}
        if hosts.is_primary_host():
            filesystem.create_directory(directory)
            run_files.write_json(directory / PRUNING_FILE, record)
        batches.clear()  # frees their memory for the fine-tuning
    log_message(_format_record(record))
    return train(config, workdir, dataset, source=source.with_edges(record["edges"])) | {"pruning": record}


def create_fine_tuning_config(model: str | os.PathLike[str], trained: TrainedModel | None = None) -> dict[str, Any]:
    """Returns the training config of `model`, changed to inherit its weights, options and normalization.

    `trained` is the result of `load(model)`, if the caller already has it.
    """
    trained = trained or load(model)
    if not trained.config:
        raise UserError("The model has no training config to fine-tune with. First train it with init_from.")
    config = parse_config(run_files.read_stored_config(trained, run_files.find_workdir(model))).to_json()
    # A refitted model was trained on the validation split, so that split cannot select or score weights.
    protocol = "merged" if config["train"]["protocol"] == "refit" else config["train"]["protocol"]
    teacher = str(model) if config["data"]["unlabeled_dir"] else None  # the model replaces its own teacher
    return config | {
        "init_from": str(model),
        "infer": False,
        "model": {"task": trained.options.get("task")},
        "data": config["data"] | {"normalize": "source"},
        "train": config["train"] | {"freeze": (), "protocol": protocol, "teacher": teacher},
        "optimizer": config["optimizer"] | {"cost_penalty": 0.0},
    }


def _apply_config_overrides(config: dict[str, Any], overrides: Any) -> ExperimentConfig:
    """Applies the nested `overrides` to the fine-tuning `config`. They must not change the model's architecture."""
    if not hasattr(overrides, "items"):
        raise UserError(f"config must be nested overrides, such as {{'train': {{'epochs': 2}}}}, not {overrides!r}.")
    values, new_values = flatten_config(config), flatten_config(overrides)
    for key in new_values:
        if key.partition(".")[0] in ("model", "init_from") and key not in RUNTIME_MODEL_KEYS:
            raise UserError(f"{key} is determined by the model that is pruned. Remove it.")
        if any(other.startswith(f"{key}.") or key.startswith(f"{other}.") for other in values):
            raise UserError(f"{key} is not a config key. Name a section and its key, as in train.epochs.")
    if new_values.keys() & {"train.epochs", "train.minutes"}:  # the stored lengths would take precedence
        values |= {"train.steps": None, "train.minutes": None, "train.min_steps": 0}
    return parse_config(unflatten_dict(values | new_values, sep="."))


def _prepare_validated_experiment(
    model: str | os.PathLike[str], trained: TrainedModel, config: ExperimentConfig, dataset: Dataset
) -> Experiment:
    """Checks that `dataset` has the outputs of `trained` and holds out no example that it has used.

    Other outputs would reinitialize the head, and a changed directory gets new splits.
    """
    experiment = prepare_experiment(config, get_explicit_values(config, config), dataset, trained)
    if experiment.model_spec.classes != trained.classes:
        raise UserError("The data has other classes or values than the model. First train on it with init_from.")
    workdir = run_files.find_workdir(model)
    if workdir and (workdir / run_files.SPLITS_FILE).exists():
        recorded_names, splits = run_files.read_json(workdir / run_files.SPLITS_FILE), experiment.dataset.splits
        used_names: set[str] = set()
        for used_split, split in (("train", "validation"), ("validation", "test")):
            used_names.update(recorded_names.get(used_split, ()))
            if leaked_names := used_names.intersection(map(str, splits.get(split, {}).get("name", ()))):
                raise UserError(
                    f"The splits differ from those in {workdir}: the model has used {len(leaked_names):,} of the "
                    f"{split} examples, such as {min(leaked_names)}. Restore the original data, or train a new model."
                )
    return experiment


def _read_matching_record(directory: Location, request: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns the stored record of `request`, None if `directory` has no run, or raises `UserError` for another run.

    A resumed run reuses the recorded edges, because another machine might round the scores differently.
    """
    record = run_files.read_json(directory / PRUNING_FILE) if (directory / PRUNING_FILE).exists() else None
    if isinstance(record, dict) and record.get("request") == request:
        return record
    if (directory / CONFIG_FILE).exists() or run_files.has_saved_state(directory):
        raise UserError(f"{directory} contains another run, or another model, budget or criterion. Use a new workdir.")
    return None


def _train_with_penalty(
    trained: TrainedModel, config: ExperimentConfig, workdir: Location, dataset: Dataset | None
) -> TrainedModel:
    """Returns `trained` after training with the cost penalty, for half the length of the fine-tuning `config`."""
    stored_source = run_files.load_source_copy(workdir, config.init_from)
    if stored_source and compute_model_digest(stored_source) != compute_model_digest(trained):
        raise UserError(f"{workdir} contains a run that started from another model. Use a new workdir.")
    lengths = {key: getattr(config.train, key) for key in ("epochs", "steps", "min_steps")}
    overrides = {
        **{f"train.{key}": length and math.ceil(length / 2) for key, length in lengths.items()},
        "train.minutes": config.train.minutes and config.train.minutes / 2,
        "optimizer.cost_penalty": config.optimizer.cost_penalty or _DEFAULT_COST_PENALTY,
        "train.keep": "last",  # the best validation score may precede most of the penalty's effect
        "evaluate.test": False,
    }
    train(config.with_keys(overrides), workdir, dataset, source=trained)
    return load(workdir)


def _sample_batches(experiment: Experiment, criterion: str) -> list[np.ndarray]:
    """Returns the training microbatches that `criterion` needs."""
    if criterion in ("strength", "random"):
        return []
    sampler = create_batch_sampler(experiment.model_spec, experiment.config, experiment.dataset.train)
    batches = (sampler.read_batch(index * sampler.steps_per_round)["input"] for index in range(_IMPORTANCE_BATCH_COUNT))
    return [microbatch for batch in batches for microbatch in np.split(batch, experiment.config.train.accumulate)]


def _score_edges(
    criterion: str, trained: TrainedModel, config: ExperimentConfig, batches: list[np.ndarray]
) -> dict[str, float]:
    if criterion == "strength":
        strengths = compute_strengths(trained.fabric_spec, trained.variables["params"])
        return {edge.label: strength for edge, strength in strengths.items()}
    if criterion == "random":
        random = np.random.RandomState(config.seed)
        return {edge.label: random.uniform() for edge in sorted(trained.fabric_spec.topology.edges)}
    log_message("Measuring each edge's importance on the training data.")
    hardware.enable_compilation_cache()
    return importances(trained, batches, config.train.precision)


def _format_record(record: Mapping[str, Any]) -> str:
    """Formats the counts in the pruning `record` as a table."""
    rows = [
        f"{name.replace('multiply_', 'multiply-').replace('_', ' '):<20}{count['before']:>16,}{count['after']:>16,}"
        f"{count['after'] / count['before']:>8.0%}"
        for name, count in record["counts"].items()
    ]
    footer = f"{record['stranded']:,} of the edges were removed because a node lost all its inputs or all its outputs."
    return "\n".join([f"{'':<20}{'before':>16}{'after':>16}{'kept':>8}", *rows, footer])
