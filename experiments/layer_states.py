"""Measures whether Layer States, a state that is carried through the layers, make a network more accurate.

    python experiments/layer_states.py --workdir=runs/layer_states

It runs one sweep per data set, and the same command resumes it. `--help` lists the flags.
"""

import bisect
import dataclasses
import functools
import json
import shlex
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs without installing the package

import jax
from etils import epath

import cnf_jax
from cnf_jax.cli import main as cli
from cnf_jax.cli.arguments import Arguments, Command
from cnf_jax.cli.sweep import LAUNCH_FLAGS, parse_launch_flags
from cnf_jax.data.registry import DATASET_METADATA
from cnf_jax.errors import UserError, require_choice
from cnf_jax.plots.curves import compute_mean_curve, draw_curves
from cnf_jax.sweeps.planning import Run
from cnf_jax.sweeps.points import Point, create_point_configs, split_values
from cnf_jax.sweeps.report import save_figure
from cnf_jax.sweeps.scores import SPLITS, format_markdown_table, format_mean_and_std
from cnf_jax.training.config import parse_config
from cnf_jax.training.experiment import create_spec_from_metadata
from experiments.benchmarks.report import Record

CONTROL_MODEL = "vgg_wide"
MODELS = ("vgg", "vgg_states", CONTROL_MODEL, "resnet18", "fabric", "fabric_states")
BASELINES = {"vgg_states": ("vgg", CONTROL_MODEL, "resnet18"), "fabric_states": ("fabric",)}
PAPER_FIGURES = {"cifar10": ("CIFAR-10", 5), "cifar100": ("CIFAR-100", 7), "tiny_imagenet": ("Tiny ImageNet", 9)}
RESULTS_FILE = "layer_states.json"
_WIDTH_STEP = 1 / 512  # one channel of the widest stage
_RESULT_KEYS = ("parameters", "multiply_adds", "steps", "seconds", "processor", "cores", "devices", "dtype", "versions")


def run_comparison(arguments: Arguments) -> None:
    flags = arguments.flags
    if not (flags.workdir or flags.report):
        raise UserError("Pass --workdir=DIRECTORY to train, or --report=FILE to regenerate the tables and figures.")
    if flags.report:
        path = epath.Path(flags.report)
        write_report(read_results(path), epath.Path(flags.workdir or path.parent))
        return

    jax.config.update("jax_platforms", "cpu")  # this process only counts parameters; the runs use the accelerator
    config, workdir = flags.config or "layer_states", epath.Path(flags.workdir).expanduser()
    models = list(dict.fromkeys(split_values("--models", flags.models or ",".join(MODELS))))
    seeds = list(dict.fromkeys(split_values("--seeds", flags.seeds or "0,1,2")))
    if not (models and seeds) or arguments.overrides.keys() & {"seed", "model.name"}:
        raise UserError("Set model.name and seed only through non-empty lists: --models=vgg,vgg_states --seeds=0,1")
    for model in models:
        require_choice("model", model, MODELS)

    base_config, comparisons = cnf_jax.get_config(config), {}
    for data in flags.data or [""]:  # every data set is validated before the first one trains
        name, _, directory = data.partition("=")
        data_overrides = {"data.name": name, "data.dir": directory}
        overrides = arguments.overrides | {key: value for key, value in data_overrides.items() if value}
        model_points = [
            create_control_overrides(base_config, overrides) if model == CONTROL_MODEL else {"model.name": model}
            for model in models
        ]
        # Ordered by seed first, so that an interrupted comparison includes every model.
        points = [point | {"seed": seed} for seed in seeds for point in model_points]
        comparisons[create_point_configs(base_config, overrides, points)[0]["data"]["name"]] = overrides, points

    path = workdir / RESULTS_FILE
    results, has_saved = read_results(path) if path.exists() else {}, False
    try:
        for name, (overrides, points) in comparisons.items():
            finished_runs: dict[int, Record] = {}

            def save_run(index: int, run: Run, name: str = name, finished_runs: Any = finished_runs) -> None:
                nonlocal has_saved
                finished_runs[index] = describe_run(models[index % len(models)], run)
                runs = [finished_runs[index] for index in sorted(finished_runs)]
                results[name] = {"command": shlex.join(["python", *sys.argv]), "runs": runs}
                path.write_text(format_results(results))
                has_saved = True

            sweep_options = {"points": points, "overrides": overrides, "on_result": save_run}
            cnf_jax.sweep(config, workdir / name, **sweep_options, **parse_launch_flags(arguments))
    finally:
        if has_saved:
            write_report(results, workdir)


def create_control_overrides(config: Any, overrides: Point) -> Record:
    """Returns the overrides for a `vgg` whose width brings its parameter count closest to that of `vgg_states`."""
    base, augmented = (
        create_spec_from_metadata(parsed.with_data(dir=None) if parsed.data.name in DATASET_METADATA else parsed)
        for parsed in map(
            parse_config, create_point_configs(config, overrides, [{"model.name": name} for name in MODELS[:2]])
        )
    )
    target_count = cnf_jax.summarize(augmented.model, augmented.input_shape).parameters

    @functools.cache
    def count_excess_parameters(channels: int) -> int:
        model = base.model.clone(width=channels * _WIDTH_STEP)
        return cnf_jax.summarize(model, base.input_shape).parameters - target_count

    lower = upper = max(1, int(base.model.width / _WIDTH_STEP))
    while count_excess_parameters(upper) < 0:
        lower, upper = upper, 2 * upper
    upper = bisect.bisect_left(range(upper + 1), 0, lo=lower, key=count_excess_parameters)
    nearest = min(upper, max(upper - 1, 1), key=lambda channels: abs(count_excess_parameters(channels)))
    return {"model.name": "vgg", "model.width": nearest * _WIDTH_STEP}


def describe_run(model: str, run: Run) -> Record:
    assert run.result
    return (
        {"model": model, "seed": run.settings.seed}
        | {key: run.result[key] for key in (*_RESULT_KEYS, *SPLITS) if key in run.result}
        | {"config": dataclasses.asdict(run.settings.with_data(dir=None)), "curves": run.metrics()}
    )


def format_results(results: Record) -> str:
    """Returns `results` as JSON with one line per run, because indented curves would take thousands of lines."""
    sections = []
    for name, comparison in results.items():
        runs = ",\n".join(f"    {json.dumps(run)}" for run in comparison["runs"])
        command = json.dumps(comparison["command"])
        sections.append(f'  {json.dumps(name)}: {{"command": {command}, "runs": [\n{runs}\n  ]}}')
    return "{\n" + ",\n".join(sections) + "\n}\n"


def read_results(path: epath.Path) -> Record:
    try:
        results = json.loads(path.read_text())
        _ = [(entry["command"], run["model"], run["curves"]) for entry in results.values() for run in entry["runs"]]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        advice = "Delete it and repeat the training command, which rewrites it from the finished runs."
        raise UserError(f"{path} is not a valid {RESULTS_FILE}. {advice}") from error
    return results


def write_report(results: Record, directory: epath.Path) -> None:
    """Writes the tables and the figures for `results` to `directory`, and prints the tables."""
    directory.mkdir(parents=True, exist_ok=True)
    sections = []
    for name, comparison in results.items():
        title, first_figure_number = PAPER_FIGURES.get(name, (name, None))
        runs_by_model: dict[str, dict[int, Record]] = {}
        for run in sorted(comparison["runs"], key=lambda run: (MODELS.index(run["model"]), run["seed"])):
            runs_by_model.setdefault(run["model"], {})[run["seed"]] = run
        sections += [f"## {title}", f"    {comparison['command']}", format_hardware(comparison["runs"])]
        sections += format_tables(runs_by_model)

        curves = {model: [run["curves"] for run in runs.values()] for model, runs in runs_by_model.items()}
        for offset, metric in enumerate(("loss", "accuracy")):
            if any(len(compute_mean_curve(runs, "training", metric)[0]) for runs in curves.values()):
                prefix = f"figure_{first_figure_number + offset}_" if first_figure_number else ""
                figure = draw_curves(curves, metric, f"{title}: mean and standard deviation over the seeds")
                save_figure(figure, directory / f"{prefix}{Path(name).name}_{metric}.png")
    text = "\n\n".join(sections) + "\n"
    (directory / "layer_states.md").write_text(text)
    print(f"\n{text}\nThese tables and the figures are in {directory}")


def format_hardware(runs: list[Record]) -> str:
    descriptions = (
        f"{len(run['devices'])} × {run['devices'][0]} ({run['processor']}, cores: {run['cores']}), "
        f"{run['dtype']}, jax {run['versions']['jax']}"
        for run in runs
    )
    return f"On {'; '.join(dict.fromkeys(descriptions))}."


def format_tables(runs_by_model: dict[str, dict[int, Record]]) -> list[str]:
    def get_accuracies(model: str, split: str) -> dict[int, float]:
        return {seed: run[split]["accuracy"] for seed, run in runs_by_model.get(model, {}).items() if split in run}

    def compute_differences(model: str, baseline: str, split: str) -> dict[int, float]:
        scores, baseline_scores = get_accuracies(model, split), get_accuracies(baseline, split)
        return {seed: scores[seed] - baseline_scores[seed] for seed in scores if seed in baseline_scores}

    model_rows, pair_rows = [], []
    for model, runs in runs_by_model.items():
        run = next(iter(runs.values()))
        name = f"{model} (width {run['config']['model']['width']:.3g})" if model == CONTROL_MODEL else model
        cells = _format_cells([get_accuracies(model, split) for split in SPLITS], "")
        model_rows.append([name, f"{run['parameters']:,}", f"{run['multiply_adds']:,}", *cells])
        for baseline in BASELINES.get(model, ()):
            if baseline in runs_by_model:
                cells = _format_cells([compute_differences(model, baseline, split) for split in SPLITS], "+")
                pair_rows.append([f"{model} − {baseline}", *cells])
    columns = [column for split in SPLITS for column in (split, f"{split} by seed")]
    sections = ["Accuracy in %, as mean ± standard deviation."]
    sections.append(format_markdown_table(["model", "parameters", "multiply-adds", *columns], model_rows))
    if pair_rows:
        sections.append("Differences in points, between runs with the same seed.")
        sections.append(format_markdown_table(["pair", *columns], pair_rows))
    return sections


def _format_cells(splits: list[dict[int, float]], sign: str) -> Iterator[str]:
    """Yields two cells for each of `splits`: the mean ± the standard deviation, and the value of each seed."""
    for values_by_seed in splits:
        if not (values := list(values_by_seed.values())):
            yield from ("", "")
            continue
        mean, std = statistics.mean(values), statistics.stdev(values) if len(values) > 1 else None
        yield (sign if mean >= 0 else "") + format_mean_and_std(mean, std)
        yield ", ".join(f"{seed}: {100 * value:{sign}.2f}" for seed, value in values_by_seed.items())


COMMAND = Command(
    description="Compare networks with and without layer states, and draw Figures 5 to 10 of the paper.",
    synopsis="python experiments/layer_states.py (--workdir=DIRECTORY [--config.KEY=VALUE ...] | --report=FILE)",
    flags={
        "workdir": f"The directory for {RESULTS_FILE}, the tables, the figures and one sweep per data set.",
        "config": "layer_states, which is the default, or layer_states:paper.",
        "data": "NAME or NAME=DIRECTORY, to replace the config's data set. It may be repeated.",
        "seeds": "By default 0,1,2.",
        "models": f"By default {','.join(MODELS)}. {CONTROL_MODEL} is vgg with as many parameters as vgg_states.",
        **LAUNCH_FLAGS,
        "report": f"A {RESULTS_FILE} whose tables and figures to regenerate, in its directory or in --workdir.",
    },
    examples="""
        python experiments/layer_states.py --workdir=runs/a --data cifar10=data/cifar10
        python experiments/layer_states.py --workdir=runs/b --config=layer_states:paper --data cifar10 --data cifar100
        python experiments/layer_states.py --report=runs/a/layer_states.json
    """,
    run=run_comparison,
    repeatable_flags=("data", "slurm"),
)

if __name__ == "__main__":
    cli.COMMANDS["layer_states"] = COMMAND  # reuses the CLI's flag parsing and error reporting
    sys.exit(cli.main(["layer_states", *sys.argv[1:]]))
