"""Trains a U-Net for a given time. `benchmark_datasets.py` runs it in the peers' environment.

The variant is "monai" for MONAI's 3-D U-Net, as in its tutorials, or else the encoder of the U-Net of
segmentation-models-pytorch: "resnet18" with random weights, or "efficientnet_b0" with timm's. All train with AdamW, a
cosine schedule over the time, cross-entropy plus Dice, and in 2-D bfloat16 where the processor has it. In 3-D,
float32 is faster.
"""

import functools
import json
import math
import sys
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from timed_training import HAS_BFLOAT16, Scores, train_for_duration
from torch.nn import functional

IGNORE, BATCH_SIZE = -1, 8

Example = tuple[torch.Tensor, torch.Tensor]  # the standardized [channels, *size] input, and its mask


class Recipe(NamedTuple):
    patch_size: tuple[int, ...]
    size_multiple: int  # of the input of the network
    max_log_zoom: float
    max_rotation_degrees: float
    flip: bool
    learning_rate: float


RECIPES = {
    "monai": Recipe((32, 48, 32), 8, 0.2, 20, False, 3e-3),
    "resnet18": Recipe((256, 256), 32, 0.4, 0, True, 2e-3),
    "efficientnet_b0": Recipe((256, 256), 32, 0.4, 0, True, 1e-3),
}


def create_model(variant: str, channel_count: int, class_count: int) -> torch.nn.Module:
    if variant == "monai":
        from monai.networks.nets import UNet

        model = UNet(3, channel_count, class_count, (16, 32, 64, 128), (2, 2, 2), num_res_units=2, norm="batch")
        return model.to(memory_format=torch.channels_last_3d)
    import segmentation_models_pytorch as smp

    encoder, weights = (variant, None) if variant == "resnet18" else (f"tu-{variant}.ra_in1k", "imagenet")
    model = smp.Unet(encoder, encoder_weights=weights, in_channels=channel_count, classes=class_count)
    return model.to(memory_format=torch.channels_last)


def read_splits(directory: Path) -> dict[str, list[Example]]:
    arrays = {path.name: [np.load(file) for file in sorted(path.iterdir())] for path in directory.iterdir()}
    pixels = np.concatenate([each["input"].reshape(-1, each["input"].shape[-1])[::7] for each in arrays["train"]])
    mean, deviation = (torch.tensor(statistic(pixels, 0, float)).float() for statistic in (np.mean, np.std))
    return {
        split: [
            (((torch.tensor(each["input"]) - mean) / deviation).movedim(-1, 0), torch.tensor(each["mask"]))
            for each in examples
        ]
        for split, examples in arrays.items()
    }


def sample_patch(example: Example, recipe: Recipe) -> Example:
    """Returns a zoomed, rotated and mirrored patch, with a random contrast and brightness."""
    image, mask = example
    size, rank = torch.tensor(mask.shape[::-1]), mask.ndim  # in the order x, y, z
    zoom, angle, contrast, brightness, mirror = (2 * torch.rand(5) - 1).tolist()
    angle, matrix = math.radians(angle * recipe.max_rotation_degrees), torch.eye(rank)
    matrix[:2, :2] = torch.tensor([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    matrix[0] *= -1 if recipe.flip and mirror < 0 else 1
    extent = torch.tensor(recipe.patch_size[::-1]) * math.exp(zoom * recipe.max_log_zoom)
    center = (1 - extent / size).abs() * (2 * torch.rand(rank) - 1)
    transform = torch.cat([matrix * extent / size[:, None], center[:, None]], 1)[None]
    grid = functional.affine_grid(transform, [1, 1, *recipe.patch_size], align_corners=False)
    if rank == 3 and mirror < 0:  # volumes are not mirrored; half of them get an elastic warp of 5% of a side
        offsets = functional.interpolate(0.2 * torch.rand(1, 3, 4, 4, 4) - 0.1, recipe.patch_size, mode="trilinear")
        grid += offsets.movedim(1, -1)
    image = functional.grid_sample(image[None], grid, align_corners=False)[0]
    mask = functional.grid_sample((mask - IGNORE)[None, None].float(), grid, "nearest", align_corners=False)[0, 0]
    return image * math.exp(0.3 * contrast) + 0.3 * brightness, mask.long() + IGNORE


def compute_loss(logits: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
    log_probabilities, axes = logits.float().contiguous().log_softmax(1), (0, *range(2, logits.ndim))
    targets = masks[:, None] == torch.arange(logits.shape[1]).reshape(-1, *[1] * (masks.ndim - 1))
    predicted = log_probabilities.exp() * (masks != IGNORE)[:, None]
    dice = (2 * (predicted * targets).sum(axes) + 1) / ((predicted + targets).sum(axes) + 1)
    return functional.nll_loss(log_probabilities, masks, ignore_index=IGNORE) + 1 - dice.mean()


@torch.no_grad()
def score_examples(model: torch.nn.Module, examples: list[Example], recipe: Recipe) -> Scores:
    """Predicts whole inputs. The Dice scores exclude the most frequent class."""
    counts = []
    for image, mask in examples:
        padding = [width for length in mask.shape[::-1] for width in (0, -length % recipe.size_multiple)]
        logits = model(functional.pad(image, padding)[None])[0][:, *map(slice, mask.shape)]
        predicted, true = logits.argmax(0)[mask != IGNORE], mask[mask != IGNORE].long()
        groups = true[predicted == true], true, predicted
        counts.append([group.bincount(minlength=len(logits)).tolist() for group in groups])
    correct, true, predicted = np.moveaxis(counts, 1, 0)
    is_foreground, totals = np.arange(true.shape[1]) != true.sum(0).argmax(), true + predicted
    with np.errstate(invalid="ignore"):
        return {
            "mean_iou": np.nanmean(correct.sum(0) / (totals - correct).sum(0)),
            "dice": np.nanmean((2 * correct.sum(0) / totals.sum(0))[is_foreground]),
            "case_dice": np.nanmean(np.nanmean(2 * correct / totals, 0)[is_foreground]),
            "count": len(examples),
        }


def main(data_directory: Path, workdir: Path, seconds: float, core_count: int, seed: int, variant: str) -> None:
    torch.manual_seed(seed)
    torch.set_num_threads(core_count)
    splits, recipe = read_splits(data_directory), RECIPES[variant]
    class_count = 1 + max(int(mask.max()) for _, mask in splits["train"])
    model = create_model(variant, len(splits["train"][0][0]), class_count)
    optimizer = torch.optim.AdamW(model.parameters(), recipe.learning_rate, weight_decay=0.05, fused=True)
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=HAS_BFLOAT16 and variant != "monai")

    def compute_batch_loss() -> torch.Tensor:
        indices = torch.randint(len(splits["train"]), (BATCH_SIZE,))
        patches = (sample_patch(splits["train"][index], recipe) for index in indices)
        images, masks = map(torch.stack, zip(*patches, strict=True))
        return compute_loss(autocast(model)(images), masks)

    score_validation = functools.partial(autocast(score_examples), model, splits["validation"], recipe)
    metric_name, library = ("dice", "monai") if variant == "monai" else ("mean_iou", "segmentation-models-pytorch")
    result = train_for_duration(model, optimizer, compute_batch_loss, score_validation, metric_name, seconds)
    result["versions"] = {name: version(name) for name in ("torch", library)}
    result["test"] = score_examples(model, splits["test"], recipe)
    patch, _ = sample_patch(splits["train"][0], recipe)
    torch.onnx.export(model, (patch[None],), workdir / "model.onnx", dynamo=False)
    (workdir / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4]), int(sys.argv[5]), sys.argv[6])
