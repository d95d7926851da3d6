"""The model of `train.teacher`: loading it, matching its outputs to the data's, and checking it for leaks."""

from collections.abc import Mapping, Sequence
from typing import Any

from cnf_jax.data.custom.header_scan import compute_digest
from cnf_jax.data.custom.names import format_name_list, get_class_key
from cnf_jax.data.dataset import Dataset, TargetSpec
from cnf_jax.errors import UserError
from cnf_jax.inference.model_spec import ModelSpec
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.training import workdir as run_files
from cnf_jax.training.config import ExperimentConfig
from cnf_jax.training.resume_validation import describe_data
from cnf_jax.zoo.serialization import load


def load_teacher(config: ExperimentConfig) -> TrainedModel | None:
    try:
        return load(config.train.teacher) if config.train.teacher else None
    except UserError as error:
        raise UserError(f"Cannot use train.teacher. {error}") from error


def match_outputs(teacher: ModelSpec, target: TargetSpec) -> list[int]:
    """Returns the index among the teacher's outputs of each output of `target`, by name."""
    teacher_target = next((each for each in teacher.targets if each.task_name == target.task_name), None)
    if teacher_target is None:
        raise UserError(
            f"The task of train.teacher is {teacher.targets[0].task_name}, and that of the data is "
            f"{target.task_name}. Set data.task, or use another teacher."
        )
    names, teacher_names = list(target.output_names), list(teacher_target.output_names)
    if set(names) != set(teacher_names):
        names, teacher_names = list(map(get_class_key, names)), list(map(get_class_key, teacher_names))
    index_by_name = {name: index for index, name in enumerate(teacher_names)}
    if sorted(names) != sorted(teacher_names) or len(index_by_name) < len(names):
        data_only = format_name_list([name for name in names if name not in index_by_name], 5) or "none"
        teacher_only = format_name_list(sorted(set(teacher_names).difference(names)), 5) or "none"
        raise UserError(
            f"The outputs of train.teacher differ from the data's. Only in the data: {data_only}. Only in the teacher: "
            f"{teacher_only}. Rename them, or first fine-tune the teacher on this data with init_from. "
            "If the files have no labels, set data.unlabeled_dir instead of data.dir."
        )
    return [index_by_name[name] for name in names]


def require_no_leak(teacher: ModelSpec, config: ExperimentConfig, dataset: Dataset) -> None:
    """Raises `UserError` if the teacher's workdir shows that it has used examples that `dataset` holds out.

    An example that selected the teacher's weights may select the student's, but must not be a test example.
    """
    if not (workdir := run_files.find_workdir(config.train.teacher or "")):
        return
    paths = workdir / run_files.SPLITS_FILE, workdir / run_files.DIGESTS_FILE
    records: list[dict[str, Any]] = [run_files.read_json(path) if path.exists() else {} for path in paths]
    teacher_data, data = run_files.read_json(workdir / run_files.DATA_FILE), describe_data(dataset)
    is_holdout = teacher.config.get("train", {}).get("protocol", "holdout") == "holdout"
    used_splits = {"test": ["train", "validation"]}
    if dataset.validation is not None and config.train.protocol != "merged":
        used_splits["validation"] = ["train"] if is_holdout else ["train", "validation"]
    for split, teacher_splits in used_splits.items():
        examples = dataset.splits[split]
        if any(teacher_data.get(each) == data[split] for each in teacher_splits):
            leak = f"all {split} examples"
        elif leaked_names := _list_used_examples(teacher, config, dataset, split, teacher_splits, *records):
            leak = f"{len(leaked_names):,} of the {len(examples['input']):,} {split} examples ({min(leaked_names)})"
        else:
            continue
        raise UserError(
            f"train.teacher has used {leak} in {workdir}, so the scores would be too high. Use the teacher's data, "
            "data.size, data.split_seed and train.protocol; data.downsample gives the student smaller inputs. "
            "Or put new examples in test/ and validation/ directories."
        )


def _list_used_examples(
    teacher: ModelSpec,
    config: ExperimentConfig,
    dataset: Dataset,
    split: str,
    teacher_splits: Sequence[str],
    names: Mapping[str, Any],
    digests: Mapping[str, Any],
) -> list[str]:
    """Returns the examples of `split` that are in `teacher_splits`: by content, or by name if that is unavailable."""
    examples, root = dataset.splits[split], config.data.path
    used_names, used_digests = ({item for each in teacher_splits for item in x.get(each, ())} for x in (names, digests))
    if "digest" not in examples or root is None or not used_names:
        return []

    def is_used(name: str, digest: int) -> bool:
        if not used_digests:
            return name in used_names
        if digest in used_digests or dataset.intake == teacher.dataset_input_spec:
            return digest in used_digests
        try:  # the teacher's digests are those of its own conversion
            path = (root if root.is_dir() else root.parent) / name
            return compute_digest(teacher.file_intake.read(path)) in used_digests
        except UserError:
            return name in used_names

    rows = zip(map(str, examples["name"]), examples["digest"].tolist(), strict=True)
    return [name for name, digest in rows if is_used(name, digest)]
