"""Trains ResNet-20 (He et al., 2016) for a given time. `benchmark_datasets.py` runs it in the peers' environment.

The blocks are timm's. The recipe is that of chenyaofo/pytorch-cifar-models, with a cosine schedule over the time in
place of 200 epochs: Nesterov momentum, weight decay, shifts of 4 pixels and flips. The batches are half as large, for
more updates in a short run, and are in bfloat16 where the processor has it.
"""

import json
import sys
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from timed_training import HAS_BFLOAT16, Scores, train_for_duration
from timm.models.resnet import BasicBlock, downsample_conv
from torch import nn
from torch.nn import functional

BATCH_SIZE, SHIFT = 128, 4

Examples = tuple[torch.Tensor, torch.Tensor]  # the standardized [count, height, width, channels] images, and labels


def create_model(channel_count: int, class_count: int) -> nn.Module:
    layers, width = [nn.Conv2d(channel_count, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()], 16
    for next_width in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        stride = next_width // width
        shortcut = downsample_conv(width, next_width, 1, stride) if stride > 1 else None
        layers.append(BasicBlock(width, next_width, stride, shortcut))
        width = next_width
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, class_count))
    return model.to(memory_format=torch.channels_last)


def read_splits(directory: Path) -> dict[str, Examples]:
    arrays = {path.stem: dict(np.load(path)) for path in directory.iterdir()}
    deviation, mean = torch.std_mean(torch.tensor(arrays["train"]["input"]).float(), (0, 1, 2))
    return {
        split: ((torch.tensor(each["input"]) - mean) / deviation, torch.tensor(each["label"]).long())
        for split, each in arrays.items()
    }


def generate_batches(images: torch.Tensor, labels: torch.Tensor) -> Iterator[Examples]:
    """Yields shuffled batches without end. Each image is shifted, and half of them are mirrored."""
    _, height, width, _ = images.shape
    padded = functional.pad(images, (0, 0, *[SHIFT] * 4))
    while True:
        for indices in torch.randperm(len(images)).split(BATCH_SIZE):
            top, left = torch.randint(2 * SHIFT + 1, (2, len(indices), 1))
            rows, columns = top + torch.arange(height), left + torch.arange(width)
            columns = torch.where(torch.rand(len(indices), 1) < 0.5, columns, columns.flip(1))
            yield padded[indices[:, None, None], rows[:, :, None], columns[:, None]], labels[indices]


def main(data_directory: Path, workdir: Path, seconds: float, core_count: int, seed: int) -> None:
    torch.manual_seed(seed)
    torch.set_num_threads(core_count)
    splits = read_splits(data_directory)
    train_images, train_labels = splits["train"]
    model = create_model(train_images.shape[-1], int(train_labels.max()) + 1)
    batches = generate_batches(train_images, train_labels)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4, nesterov=True, fused=True)

    @torch.autocast("cpu", torch.bfloat16, enabled=HAS_BFLOAT16)
    def compute_logits(images: torch.Tensor) -> torch.Tensor:
        return model(images.movedim(-1, 1)).float()

    def compute_batch_loss() -> torch.Tensor:
        images, labels = next(batches)
        return functional.cross_entropy(compute_logits(images), labels)

    @torch.no_grad()
    def score_split(split: str) -> Scores:
        images, labels = splits[split]
        predicted = torch.cat([compute_logits(batch).argmax(-1) for batch in images.split(BATCH_SIZE)])
        return {"accuracy": (predicted == labels).double().mean().item(), "count": len(labels)}

    result = train_for_duration(
        model, optimizer, compute_batch_loss, lambda: score_split("validation"), "accuracy", seconds
    )
    result |= {"versions": {name: version(name) for name in ("torch", "timm")}, "test": score_split("test")}
    torch.onnx.export(model, (train_images[:1].movedim(-1, 1),), workdir / "model.onnx", dynamo=False)
    (workdir / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4]), int(sys.argv[5]))
