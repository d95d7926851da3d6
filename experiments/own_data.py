"""Measures the `custom` config on generated data set directories, by running the `cnf-jax` command.

    python experiments/own_data.py photos --cifar10=DIRECTORY  # PNG against mixed formats, and fine-tuning
    python experiments/own_data.py microscopy                  # 200 images of 2048×2048, with 1% foreground
    python experiments/own_data.py tiles                       # that model on 4096×4096: memory and tile seams
    python experiments/own_data.py files                       # 100,000 files: startup time, and streaming memory

Each writes its results, commands and hardware to `own_data_NAME.json` in `--output`, and its data and workdirs to
`--scratch`. Flags such as --config.train.steps=20 are forwarded to `cnf-jax train`.
"""

import argparse
import json
import shlex
import sys
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs without installing the package

import cnf_jax
from experiments import dataset_generators as generators
from experiments.benchmarks.jobs import get_versions
from experiments.benchmarks.report import Record, describe_processor, save_results
from experiments.processes import (
    CLI_COMMAND,
    TimedLines,
    create_train_arguments,
    parse_flags_with_overrides,
    reset_directory,
    run_process,
)

RESNET18 = "timm/resnet18.a1_in1k"


def measure_photos(flags: argparse.Namespace) -> Record:
    """Also scores each model on the first CIFAR-10 test images, because a run's test split has only 70 images."""
    cifar, directory = cnf_jax.load_dataset("cifar10", flags.cifar10), reset_directory(flags.scratch / "photos")
    train_examples = generators.select_balanced_examples(cifar.train, flags.images)
    test_examples = generators.select_balanced_examples(cifar.test, flags.scored)
    generators.write_png_images(directory / "clean", *train_examples, cifar.class_names)
    generators.write_mixed_images(directory / "untidy", *train_examples, cifar.class_names)
    generators.write_png_images(directory / "more", *test_examples, cifar.class_names)
    runs: dict[str, tuple[str, list[str]]] = {"clean": ("clean", []), "untidy": ("untidy", [])}
    runs |= {f"from {Path(source).name}": ("clean", [f"--config.init_from={source}"]) for source in flags.init_from}
    results = {}
    for index, (name, (data_name, overrides)) in enumerate(runs.items()):
        workdir = directory / f"run_{index}"
        results[name] = train_model(flags, directory / data_name, workdir, *overrides)
        _, stdout, _ = run_cli(flags, "evaluate", workdir, directory / "more", f"--output={workdir / 'evaluation'}")
        scores = json.loads("".join(line for _, line in stdout))
        results[name]["cifar10_test"] = {key: scores[key] for key in ("count", "accuracy")}
    return results


def measure_microscopy(flags: argparse.Namespace) -> Record:
    directory = reset_directory(flags.scratch / "microscopy")
    data_statistics = generators.write_micrographs(directory / "data", flags.images, flags.side)
    training_result = train_model(flags, directory / "data", directory / "run")
    return {"images": flags.images, "side": flags.side, **data_statistics, **training_result}


def measure_tiles(flags: argparse.Namespace) -> Record:
    """Measures the discontinuity of a tiled prediction at the tile boundaries, with and without blending."""
    directory, model_path = reset_directory(flags.scratch / "tiles"), flags.model or flags.scratch / "microscopy/run"
    image, true_mask = generators.create_micrograph(flags.side, seed=10**6)
    tifffile.imwrite(directory / "large.tif", image)
    usage, _, _ = run_cli(flags, "predict", model_path, directory / "large.tif", f"--output={directory / 'mask.png'}")
    mask = np.asarray(Image.open(directory / "mask.png")) > 0

    from cnf_jax.inference.tiling import list_tile_starts

    model = cnf_jax.load(model_path)
    size = model.input_shape[0]
    count, starts = flags.side // size, np.array(list_tile_starts(flags.side, size))
    tiles = image[: count * size, : count * size].reshape(count, size, count, size).swapaxes(1, 2)
    unblended = model.predict(tiles.reshape(-1, size, size))[..., 1].reshape(tiles.shape).swapaxes(1, 2)
    return usage | {
        "mask_size": mask.shape,
        "dice": 2 * int((mask & true_mask).sum()) / int(mask.sum() + true_mask.sum()),
        "jump_at_edges": compute_seam_ratio(model.predict(image)[..., 1], np.union1d(starts, starts + size), size),
        "jump_at_edges_unblended": compute_seam_ratio(
            unblended.reshape(count * size, -1), size * np.arange(count), size
        ),
    }


def compute_seam_ratio(probabilities: np.ndarray, boundaries: np.ndarray, tile_size: int) -> float:
    """Returns the mean change in log-odds across `boundaries`, relative to that at a small offset. 1 means no seam.

    Log-odds also reveal seams in the background. The offset keeps the alignment with the model's strides.
    """
    clipped, offset = probabilities.astype(np.float64).clip(1e-30, 1 - 1e-7), tile_size // 8
    log_odds = np.log(clipped / (1 - clipped))
    changes = np.abs(np.diff(log_odds, axis=0)).mean(1) + np.abs(np.diff(log_odds, axis=1)).mean(0)
    boundaries = boundaries[(boundaries > 0) & (boundaries + offset < len(log_odds))]
    return float(changes[boundaries - 1].mean() / changes[boundaries - 1 + offset].mean())


def measure_files(flags: argparse.Namespace) -> Record:
    """Measures the time to the first step with the defaults, then the memory of streaming runs on two data sizes."""
    directory = reset_directory(flags.scratch / "files")
    file_counts = {"1x": flags.images // 10, "10x": flags.images}
    for name, count in file_counts.items():
        generators.write_noise_images(directory / name, count)
    arguments = create_train_arguments(directory / "10x", directory / "run", "--config.log.every_steps=1")
    usage, stdout, stderr = run_cli(flags, *arguments, *flags.overrides, stop_prefix="step ")
    results: Record = {
        "files": flags.images,
        "command": usage["command"],
        "seconds_to_first_progress": next((round(seconds, 1) for seconds, line in stderr if " files" in line), None),
        "seconds_to_first_step": round(next(seconds for seconds, line in stdout if line.startswith("step ")), 1),
    }
    values = ("data.memory_mib=0", "train.steps=300", "train.batch_size=64", "model.layers=2", "model.channels=8")
    for name, count in file_counts.items():
        row = train_model(flags, directory / name, directory / f"run_{name}", *(f"--config.{text}" for text in values))
        data_gib = sum(path.stat().st_size for path in (directory / name).rglob("*.png")) / 2**30
        results[f"streaming_{name}"] = {"files": count, "data_gib": round(data_gib, 3), **row}
    return results


def train_model(flags: argparse.Namespace, data_directory: Path, workdir: Path, *overrides: str) -> Record:
    usage, _, _ = run_cli(flags, *create_train_arguments(data_directory, workdir, *overrides, *flags.overrides))
    result = json.loads((workdir / "result.json").read_text())
    result_keys = ("parameters", "steps", "best_step", "validation", "test", "devices", "dtype")
    return usage | {key: result.get(key) for key in result_keys}


def run_cli(
    flags: argparse.Namespace, *arguments: object, stop_prefix: str = ""
) -> tuple[Record, TimedLines, TimedLines]:
    """Runs `cnf-jax` until it exits or prints a line with `stop_prefix`. Returns its usage, stdout and stderr."""
    seconds, peak_bytes, stdout, stderr = run_process(*CLI_COMMAND, *arguments, stop_prefix=stop_prefix)
    command_text = shlex.join(["cnf-jax", *map(str, arguments)]).replace(str(flags.scratch), "SCRATCH")
    return {"command": command_text, "seconds": seconds, "peak_gib": round(peak_bytes / 2**30, 3)}, stdout, stderr


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    subparsers, parsers = parser.add_subparsers(required=True), {}
    for measure in (measure_photos, measure_microscopy, measure_tiles, measure_files):
        name = measure.__name__.removeprefix("measure_")
        parsers[name] = subparsers.add_parser(name, description=measure.__doc__, allow_abbrev=False)
        parsers[name].set_defaults(name=name, measure=measure)
        parsers[name].add_argument("--scratch", type=Path, default=Path("runs/own_data"))
        parsers[name].add_argument("--output", type=Path, default=Path(__file__).with_name("results"))
    for name, image_count in {"photos": 500, "microscopy": 200, "files": 100_000}.items():
        parsers[name].add_argument("--images", type=int, default=image_count)
    for name, size in {"microscopy": 2048, "tiles": 4096}.items():
        parsers[name].add_argument("--side", type=int, default=size)
    parsers["photos"].add_argument("--cifar10", help="the CIFAR-10 directory; without it, the data set is downloaded")
    parsers["photos"].add_argument("--init_from", nargs="*", default=[RESNET18], help="models not trained on CIFAR-10")
    parsers["photos"].add_argument("--scored", type=int, default=1000, help="the number of CIFAR-10 test images")
    parsers["tiles"].add_argument("--model", type=Path, help="defaults to the model that `microscopy` trained")
    flags = parse_flags_with_overrides(parser)
    flags.scratch = flags.scratch.resolve()
    return flags


if __name__ == "__main__":
    flags = parse_flags()
    results = {"hardware": describe_processor(), "versions": get_versions("jax"), **flags.measure(flags)}
    save_results(results, flags.output / f"own_data_{flags.name}.json")
    print(json.dumps(results, indent=2))
