"""Prunes a dense CIFAR-10 fabric, trains the controls, and measures an early exit. docs/pruning.md has the results.

    python experiments/pruning.py criteria final exits report --data=CIFAR10 --workdir=runs/pruning

Each stage resumes, and skips the finished runs. `report` measures latency, so run it on an idle machine.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import cnf_jax
from cnf_jax.configs.base import default_config
from cnf_jax.pruning.pipeline import CRITERIA, create_fine_tuning_config
from cnf_jax.reports.model_comparison import measure_latencies

RESULTS_DIRECTORY = Path(__file__).with_name("results") / "pruning"
BUDGETS: dict[str, dict[str, Any]] = {"third_of_edges": {"keep": 0.33}, "quarter_of_cost": {"multiply_adds": 0.25}}
TRIAL_STEP_COUNT = 360  # about one epoch
EXIT_DEPTH = 4


def train_fabric(workdir: Path, data_directory: str | None, epochs: int, **model_options: Any) -> Path:
    data, augment = {"name": "cifar10", "dir": data_directory}, {"shift": 2, "flip": True}
    cnf_jax.train(default_config(model=model_options, data=data, augment=augment, train={"epochs": epochs}), workdir)
    return workdir


def train_full_fabric(root: Path, data_directory: str | None) -> Path:
    return train_fabric(root / "full", data_directory, 8, layers=6, channels=32)


def compare_criteria(root: Path, data_directory: str | None) -> None:
    """Runs a short trial per budget and criterion, scored on the validation set only."""
    full_workdir = train_full_fabric(root, data_directory)

    def run_trial(budget_name: str, suffix: str, criterion: str = "importance", **sections: Any) -> None:
        step_count = TRIAL_STEP_COUNT * 2 // 3 if criterion == "penalty" else TRIAL_STEP_COUNT  # equal total steps
        config = {"train": {"steps": step_count}, "evaluate": {"test": False}} | sections
        workdir = root / "criteria" / f"{budget_name}_{suffix}"
        cnf_jax.prune(full_workdir, workdir, by=criterion, config=config, **BUDGETS[budget_name])

    for budget_name in BUDGETS:
        for criterion in CRITERIA:
            run_trial(budget_name, f"by_{criterion}", criterion)
    run_trial("quarter_of_cost", "half_as_long", train={"epochs": 4})
    run_trial("quarter_of_cost", "by_gentler_penalty", "penalty", optimizer={"cost_penalty": 0.025})


def prune_with_defaults(root: Path, data_directory: str | None) -> None:
    full_workdir = train_full_fabric(root, data_directory)
    for name, budget in BUDGETS.items():
        cnf_jax.prune(full_workdir, root / name, **budget)
        cnf_jax.prune(full_workdir, root / f"{name}_at_random", by="random", **budget)
    cnf_jax.train(create_fine_tuning_config(full_workdir), root / "full_trained_on")
    cnf_jax.prune(full_workdir, root / "strongest_path", path=1)


def train_exit_models(root: Path, data_directory: str | None) -> None:
    train_fabric(root / "with_exit", data_directory, 5, layers=2 * EXIT_DEPTH, channels=16, exits=(EXIT_DEPTH,))
    train_fabric(root / "as_deep_as_exit", data_directory, 5, layers=EXIT_DEPTH, channels=16)


def write_report(root: Path, data_directory: str | None) -> None:
    workdirs = [path.parent for path in sorted(root.rglob("result.json"))]
    runs = {workdir.relative_to(root).as_posix(): read_run_summary(workdir) for workdir in workdirs}
    models = {name: cnf_jax.load(root / name) for name in runs if "/" not in name}
    models["at_exit"] = exit_model = models["with_exit"].at_exit(EXIT_DEPTH)
    splits = cnf_jax.load_dataset("cifar10", data_directory).splits
    runs["at_exit"] = {name: cnf_jax.evaluate(exit_model, splits[name])["accuracy"] for name in ("validation", "test")}
    for name, trained_model in models.items():
        summary = cnf_jax.summarize(trained_model.model, trained_model.input_shape)
        runs[name] |= {"parameters": summary.parameters, "multiply_adds": summary.multiply_adds}
    for batch_size in (1, 256):
        for name, seconds in measure_latencies(models, batch_size).items():
            runs[name][f"milliseconds_at_batch_{batch_size}"] = round(1000 * seconds, 3)

    RESULTS_DIRECTORY.mkdir(exist_ok=True)
    (RESULTS_DIRECTORY / "pruning.json").write_text(json.dumps(runs, indent=2) + "\n")
    _, figure = cnf_jax.compare([root / name for name in models if "exit" not in name])
    figure.savefig(RESULTS_DIRECTORY / "latency.png", dpi=100)
    scores = json.loads((root / "quarter_of_cost" / "pruning.json").read_text())["scores"]
    (path,) = cnf_jax.strongest_paths(models["full"], 1, scores)
    title = "A CIFAR-10 fabric, and the strongest of the CNNs inside it"
    figure = cnf_jax.draw_fabric(models["full"], scores, path.edges, measure="importance", title=title)
    figure.savefig(RESULTS_DIRECTORY / "importance.png", dpi=100)
    figure = cnf_jax.draw_fabric(models["quarter_of_cost"], scores, measure="importance in the full fabric")
    figure.savefig(RESULTS_DIRECTORY / "quarter_of_cost.png", dpi=100)


def read_run_summary(workdir: Path) -> dict[str, Any]:
    result = json.loads((workdir / "result.json").read_text())
    row = {split: result[split]["accuracy"] for split in ("validation", "test") if split in result}
    row |= {key: result[key] for key in ("steps", "versions", "devices", "dtype")}
    if (workdir / "pruning.json").exists():
        record = json.loads((workdir / "pruning.json").read_text())
        remaining_counts = {name: count["after"] for name, count in record["counts"].items()}
        row |= {"by": record["request"]["by"], "kept": remaining_counts, "stranded": record["stranded"]}
    return row


STAGES = {
    "criteria": compare_criteria,
    "final": prune_with_defaults,
    "exits": train_exit_models,
    "report": write_report,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="+", choices=STAGES)
    parser.add_argument("--data", help="the CIFAR-10 directory; without it, the data set is downloaded")
    parser.add_argument("--workdir", type=Path, default=Path("runs/pruning"))
    flags = parser.parse_args()
    for stage_name in flags.stages:
        STAGES[stage_name](flags.workdir, flags.data)
