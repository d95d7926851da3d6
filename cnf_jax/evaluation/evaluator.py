"""Evaluation of a model's metrics, in which each example is counted exactly once."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from cnf_jax import hosts
from cnf_jax.data.columns import LazyColumn, read_rows
from cnf_jax.data.dataset import Examples, select_examples
from cnf_jax.evaluation.case_scores import CaseScorer, create_case_scorer
from cnf_jax.inference.inputs import convert_inputs
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.tasks.error_analysis import ErrorAnalysis
from cnf_jax.tasks.targets import validate_examples


def evaluate(
    trained: TrainedModel,
    examples: Examples,
    *,
    metrics: Sequence[str] = (),
    ignore_label: int | None = None,
    precision: str = "auto",
    batch_size: int | None = None,
) -> dict[str, Any]:
    """Scores a model on arrays.

    Args:
        trained: The result of `cnf_jax.load`.
        examples: A dict with `input` and the model's targets, as in a split of a `Dataset`.
        metrics: The names of metrics to add to the standard ones of the model's task.
        ignore_label: A target value that is not scored. It defaults to the one that the model was trained with.
        precision: "auto", "float32" or "bfloat16".
        batch_size: The number of examples per device call. By default it follows from the input size.

    Returns:
        `count`, the number of examples, and each score by name. A joint model's mask scores are under "mask".
        The masks of medical volumes also get `case_dice` and `hd95_mm`, on the voxel grids of their files.

    Examples:
        >>> import cnf_jax
        >>> scores = cnf_jax.evaluate(cnf_jax.load("runs/quickstart"), cnf_jax.load_dataset("digits").test)
        >>> list(scores), scores["count"]
        (['count', 'accuracy', 'loss'], 358)
    """
    if ignore_label is None and trained.dataset_input_spec is None:  # for custom data it is not a class index
        ignore_label = trained.config.get("data", {}).get("ignore_label")
    examples = validate_examples(examples, trained.tasks.values(), ignore_label, "evaluation")
    metric_names = [metrics] if isinstance(metrics, str) else metrics
    examples, case_scorer = convert_examples(trained, examples), create_case_scorer(trained, examples)
    return score_examples(trained, examples, metric_names, precision, batch_size, case_scorer=case_scorer)


def score_with_cases(
    trained: TrainedModel, examples: Examples, metric_names: Sequence[str], precision: str
) -> dict[str, Any]:
    """Scores converted examples, and each case if they are medical volumes. Every host must call it."""
    case_scorer = create_case_scorer(trained, examples)
    return score_examples(trained, examples, metric_names, precision, case_scorer=case_scorer, distributed=True)


def convert_examples(trained: TrainedModel, examples: Examples) -> Examples:
    """Converts input arrays to the model's channels and scale. Files are converted while they are predicted."""
    inputs = examples["input"]
    return {**examples, "input": inputs if isinstance(inputs, LazyColumn) else convert_inputs(inputs, trained)[0]}


def score_examples(
    trained: TrainedModel,
    examples: Examples,
    metric_names: Sequence[str],
    precision: str,
    batch_size: int | None = None,
    *,
    analyses: Mapping[str, ErrorAnalysis] | None = None,
    case_scorer: CaseScorer | None = None,
    distributed: bool = False,
) -> dict[str, Any]:
    """Scores validated, converted examples, and adds each batch to `case_scorer` and to `analyses`, by target.

    With `distributed`, every host must call it, and each predicts a contiguous part of the examples.
    """
    example_count, distributed = len(examples["input"]), distributed and jax.process_count() > 1
    if distributed:
        start, stop = (example_count * (jax.process_index() + end) // jax.process_count() for end in (0, 1))
        examples = select_examples(examples, slice(start, stop))
    predictor, tasks, batch_states = trained.create_predictor(precision, batch_size), trained.tasks, []
    for rows, predictions in predictor.predict_column(examples["input"]) if len(examples["input"]) else ():
        batch = {name: read_rows(column, rows) for name, column in examples.items() if name != "input"}
        for name, analysis in (analyses or {}).items():
            analysis.add_batch(rows, predictions[name], batch[name])
        if case_scorer:
            case_scorer.add_batch(predictions, batch)
        states = {name: tasks[name].collect_metric_states(metric_names, predictions[name], batch) for name in tasks}
        batch_states.append(states)
    if distributed:
        batch_states = [states for host_states in hosts.gather_values(batch_states) for states in host_states]
        if case_scorer:
            case_scorer.gather_cases()
    scores = {
        target: {
            name: task.get_metric(name).compute_score([states[target][name] for states in batch_states])
            for name in batch_states[0][target]
        }
        for target, task in tasks.items()
    }
    if case_scorer:
        scores[case_scorer.task.spec.name] = case_scorer.extend_scores(scores[case_scorer.task.spec.name])
    return {"count": example_count} | scores.pop(trained.targets[0].name) | scores
