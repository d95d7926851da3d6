"""Compares Layer States with a linear probe on CIFAR-10, using a frozen ImageNet ResNet-18.

    python experiments/frozen_backbone.py --output=experiments/results/frozen_backbone.json
    python experiments/frozen_backbone.py --size=224 --train=45000 --epochs=20     # for an accelerator

The backbone is frozen and nothing is augmented, so the features are computed once. Three heads train on them: the
probe, states on all four stages, and a State Block on the last stage only, as an ablation of the earlier stages. Each
head's learning rate is selected on the validation set with the first seed. Each seed is then tested once at that rate.
"""

import argparse
import functools
import shlex
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs without installing the package

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import cnf_jax
from cnf_jax.data.dataset import Examples
from cnf_jax.errors import UserError, require_count
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.models.heads import DenseHead
from cnf_jax.models.layer_states import LayerStates
from cnf_jax.states.block import pool_to_grid
from cnf_jax.states.carry import Carry
from cnf_jax.tasks.classification import compute_cross_entropy
from cnf_jax.tasks.losses import LossConfig
from cnf_jax.training.config import OptimizerConfig
from cnf_jax.training.optimizers import create_optimizer
from cnf_jax.zoo.timm import RESNET18_HUB_ID, load_timm_resnet18
from experiments.benchmarks import report
from experiments.benchmarks.jobs import get_versions

BATCH_SIZE = 100
STAGE_COUNTS = {"linear probe": 0, "last stage's block": 1, "states": 4}  # by head: final stages with a State Block


class Features(NamedTuple):
    grids: tuple[Any, ...]  # the State Block's input for each stage
    pooled: Any  # the linear probe's input
    labels: Any


class TrainableHead(nn.Module):
    """The trainable part of `resnet18` or `resnet18_states` when the backbone is frozen."""

    num_classes: int
    stage_count: int
    carry: Carry

    @nn.compact
    def __call__(self, batch: Features) -> jax.Array:
        x = batch.pooled
        if self.stage_count:
            x = LayerStates(self.carry, name="states")(batch.grids[-self.stage_count :])[-1]
        return DenseHead(self.num_classes, name="label_head")(x)


def parse_flags(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data_dir", help="the CIFAR-10 directory; without it, the data set is downloaded")
    parser.add_argument(
        "--weights", default=RESNET18_HUB_ID, help="a Hugging Face model name, or the path of its weights"
    )
    parser.add_argument("--size", type=int, default=96, help="the height and width that images are resized to")
    for split, count in {"train": 10_000, "validation": 5_000, "test": 10_000}.items():
        parser.add_argument(f"--{split}", type=int, default=count, help="the number of examples to use from this split")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 3e-3, 1e-2], help="AdamW learning rates")
    parser.add_argument("--state_channels", type=int, default=256)
    parser.add_argument("--output", type=Path, default=Path("frozen_backbone.json"))
    flags = parser.parse_args(argv)
    for name in ("size", "train", "validation", "test", "epochs", "seeds"):
        require_count(f"--{name}", getattr(flags, name), 1, 1024 if name == "size" else 10**6)
    if not all(0 < learning_rate < np.inf for learning_rate in flags.rates):
        raise UserError(f"--rates is {flags.rates}; expected finite numbers above 0.")
    return flags


def create_feature_extractor(backbone: TrainedModel, size: int) -> Callable[[Examples, int], Features]:
    dtype, compiler_options = cnf_jax.choose_execution()

    @functools.partial(jax.jit, compiler_options=compiler_options)
    def apply_backbone(variables: Any, inputs: jax.Array, labels: jax.Array) -> Features:
        x = jax.image.resize(backbone.preprocessing(inputs), (len(inputs), size, size, inputs.shape[-1]), "cubic")
        feature_maps = backbone.create_model_in_dtype(dtype).apply(variables, x, method="features")
        return Features(
            tuple(map(pool_to_grid, feature_maps)), feature_maps[-1].astype(jnp.float32).mean((1, 2)), labels
        )

    def extract_features(examples: Examples, count: int) -> Features:
        inputs, labels = examples["input"][:count], examples["label"][:count]
        slices = [slice(start, start + BATCH_SIZE) for start in range(0, len(inputs), BATCH_SIZE)]
        progress = tqdm(slices, "features", leave=False, disable=None)
        batches = [jax.device_get(apply_backbone(backbone.variables, inputs[span], labels[span])) for span in progress]
        return jax.device_put(jax.tree.map(lambda *leaves: np.concatenate(leaves), *batches))

    return extract_features


@functools.partial(jax.jit, static_argnames=("head", "epochs"))
def train_head(head: TrainableHead, features: Features, epochs: int, learning_rate: float, seed: int) -> Any:
    init_key, shuffle_key = jax.random.split(jax.random.key(seed))
    count, batch_size = len(features.labels), min(BATCH_SIZE, len(features.labels))
    permutations = jax.vmap(lambda key: jax.random.permutation(key, count))(jax.random.split(shuffle_key, epochs))
    batch_indices = permutations[:, : count - count % batch_size].reshape(-1, batch_size)
    adam = create_optimizer(OptimizerConfig("adam", learning_rate=1.0), len(batch_indices))
    optimizer = optax.chain(adam, optax.scale(learning_rate))  # so that all rates share one compilation

    def train_step(state: Any, indices: jax.Array) -> tuple[Any, None]:
        (params, optimizer_state), batch = state, _select_examples(features, indices)
        gradients = jax.grad(
            lambda params: compute_cross_entropy(head.apply(params, batch), batch.labels, LossConfig()).mean()
        )(params)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
        return (optax.apply_updates(params, updates), optimizer_state), None

    params = head.init(init_key, _select_examples(features, batch_indices[0]))
    return jax.lax.scan(train_step, (params, optimizer.init(params)), batch_indices)[0][0]


@functools.partial(jax.jit, static_argnames="head")
def count_correct(head: TrainableHead, params: Any, split: Features) -> jax.Array:
    return jnp.sum(head.apply(params, split).argmax(-1) == split.labels)


def evaluate_head(head: TrainableHead, splits: dict[str, Features], flags: argparse.Namespace) -> dict[str, Any]:
    def compute_accuracy(params: Any, name: str) -> float:
        return int(count_correct(head, params, splits[name])) / len(splits[name].labels)

    train_with_rate = functools.partial(train_head, head, splits["train"], flags.epochs)
    params_by_rate = {rate: train_with_rate(rate, 0) for rate in flags.rates}
    accuracy_by_rate = {rate: compute_accuracy(params, "validation") for rate, params in params_by_rate.items()}
    best_rate = max(accuracy_by_rate, key=accuracy_by_rate.__getitem__)
    params_by_seed = [params_by_rate[best_rate]] + [train_with_rate(best_rate, seed) for seed in range(1, flags.seeds)]
    scores = [compute_accuracy(params, "test") for params in params_by_seed]
    return {
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(params_by_seed[0])),
        "validation_by_rate": accuracy_by_rate,
        "rate": best_rate,
        "test_by_seed": scores,
        "test_mean": statistics.mean(scores),
        "test_deviation": statistics.stdev(scores) if len(scores) > 1 else None,
    }


def compare_heads(backbone: TrainedModel, dataset: cnf_jax.Dataset, flags: argparse.Namespace) -> dict[str, Any]:
    start_time, extract_features = time.monotonic(), create_feature_extractor(backbone, flags.size)
    if dataset.validation is None:
        raise UserError("The data set is too small for a validation split, which is needed to select from --rates.")
    splits = {name: extract_features(examples, getattr(flags, name)) for name, examples in dataset.splits.items()}
    carry, heads = Carry(flags.state_channels), {}
    for name, stage_count in STAGE_COUNTS.items():
        heads[name] = row = evaluate_head(TrainableHead(len(dataset.class_names), stage_count, carry), splits, flags)
        std_text = "" if row["test_deviation"] is None else f" ± {row['test_deviation']:.2%}"
        print(f"{name}: test {row['test_mean']:.2%}{std_text}, {row['parameters']:,} parameters, rate {row['rate']:g}")
    settings = {name: getattr(flags, name) for name in ("size", "epochs", "seeds", "state_channels")}
    settings |= {name: len(split.labels) for name, split in splits.items()}
    devices = {"devices": [device.device_kind for device in jax.local_devices()]}
    argv = [f"--{name}={value}" for name, value in settings.items()] + ["--rates", *map(str, flags.rates)]
    return {
        "command": shlex.join(["python", "experiments/frozen_backbone.py", *argv]),
        "settings": settings,
        "heads": heads,
        "seconds": round(time.monotonic() - start_time, 1),
        "hardware": report.describe_processor() | devices | {"dtype": cnf_jax.choose_execution().dtype.name},
        "versions": get_versions("jax", "flax", "optax") | {"cnf_jax": cnf_jax.__version__},
    }


def _select_examples(split: Features, indices: jax.Array) -> Features:
    return jax.tree.map(lambda column: column[indices], split)


if __name__ == "__main__":
    try:
        flags = parse_flags()
        backbone = load_timm_resnet18(flags.weights)
        report.save_results(
            compare_heads(backbone, cnf_jax.load_dataset("cifar10", flags.data_dir), flags), flags.output
        )
    except UserError as error:
        sys.exit(str(error))
