"""Verifies the scores of the models that ship with the package, or adds a model. docs/results.md has the table.

    python experiments/zoo.py score --data=DATA            # DATA has one subdirectory per data set
    python experiments/zoo.py add NAME WORKDIR --data=DATA

`score` fails if a model's test score differs from the one on its model card.
"""

import argparse
import dataclasses
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import cnf_jax
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.zoo.model_sources import PRETRAINED_DIRECTORY
from cnf_jax.zoo.serialization import serialize_model

RESULTS_PATH = Path(__file__).with_name("results") / "zoo.json"
TOLERANCE = 2.5e-4  # allows 2 of 10,000 examples to differ, because processors round differently
DATASET_CREDITS = {
    "mnist": {"name": "MNIST", "by": "LeCun, Cortes and Burges", "terms": "See the publisher."},
    "cifar10": {"name": "CIFAR-10", "by": "Krizhevsky, Nair and Hinton", "terms": "See the publisher."},
    "part_labels": {
        "name": "Part Labels",
        "by": "Kae, Sohn, Lee and Learned-Miller; LFW by Huang et al.",
        "terms": "Research only.",
    },
    "bccd": {"name": "BCCD", "by": "cosmicad and akshaylamba, as arranged by Shenggan", "terms": "MIT."},
}


def get_data_name(model_name: str, trained_model: TrainedModel) -> str:
    """Returns the name of a model's data set. A model of `custom` data has that as the first word of its own name."""
    data_name = trained_model.config["data"]["name"]
    return model_name.partition("_")[0] if data_name == "custom" else data_name


def evaluate_on_test_set(name: str, trained_model: TrainedModel, data_root: Path | None) -> dict[str, Any]:
    """Returns the scores, of which the first is the one that `verify_scores` checks."""
    directory = data_root and data_root / get_data_name(name, trained_model)
    examples = cnf_jax.load_dataset(trained_model.config["data"]["name"], directory).test
    scores = cnf_jax.evaluate(trained_model, examples, precision="float32")
    return {key: scores[key] for key in ("accuracy", "mean_iou", "map50", "map50_95", "count") if key in scores}


def add_model(name: str, workdir: Path, data_root: Path | None) -> None:
    """Ships the model in `workdir` with float16 kernels, which halves its size. The card scores the rounded weights."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "rounded").write_bytes(serialize_model(cnf_jax.load(workdir), "float16"))
        trained_model = cnf_jax.load(Path(directory, "rounded"))
    result, config = json.loads((workdir / "result.json").read_text()), trained_model.config
    scores = evaluate_on_test_set(name, trained_model, data_root)
    card = {"test": scores, "data": DATASET_CREDITS[get_data_name(name, trained_model)], "licence": "Apache-2.0"}
    shipped_config = config | {"data": config["data"] | {"dir": None}}
    shipped_model = dataclasses.replace(trained_model, card=card, config=shipped_config)
    PRETRAINED_DIRECTORY.mkdir(exist_ok=True)
    (PRETRAINED_DIRECTORY / f"{name}.safetensors").write_bytes(serialize_model(shipped_model, "float16"))

    summary = cnf_jax.summarize(trained_model.model, trained_model.input_shape)
    metric_name = next(iter(scores))
    row = {
        "model": summary.title,
        "parameters": summary.parameters,
        "multiply_adds": summary.multiply_adds,
        "seed": config["seed"],
        "epochs": config["train"]["epochs"],
        f"validation_{metric_name}": result.get("validation", {}).get(metric_name),
        "test": scores,
        **{key: result[key] for key in ("steps", "versions", "devices", "dtype")},
    }
    rows = json.loads(RESULTS_PATH.read_text()) if RESULTS_PATH.exists() else {}
    RESULTS_PATH.write_text(json.dumps(dict(sorted((rows | {name: row}).items())), indent=2) + "\n")
    print(name, scores)


def verify_scores(data_root: Path | None) -> None:
    unverified_names = []
    for name in cnf_jax.list_pretrained():
        trained_model = cnf_jax.load(PRETRAINED_DIRECTORY / f"{name}.safetensors")
        try:
            metric_name, actual = next(iter(evaluate_on_test_set(name, trained_model, data_root).items()))
        except cnf_jax.UserError as error:  # Part Labels and BCCD cannot be downloaded
            print(f"{name:<20} not scored. {error}")
            unverified_names.append(name)
            continue
        expected = trained_model.card["test"][metric_name]
        print(f"{name:<20} {actual:.2%} measured, {expected:.2%} on its card")
        if abs(actual - expected) > TOLERANCE:
            unverified_names.append(name)
    if unverified_names:
        sys.exit(f"The test score could not be verified for: {', '.join(unverified_names)}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    subparsers = parser.add_subparsers(dest="command", required=True)
    parsers = {name: subparsers.add_parser(name) for name in ("score", "add")}
    parsers["add"].add_argument("name")
    parsers["add"].add_argument("workdir", type=Path)
    for subparser in parsers.values():
        subparser.add_argument("--data", type=Path, help="without it, the data sets are downloaded")
    flags = parser.parse_args()
    if flags.command == "add":
        add_model(flags.name, flags.workdir, flags.data)
    else:
        verify_scores(flags.data)
