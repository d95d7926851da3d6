"""Fine-tunes ResNet-18 by the recipe of PyTorch's transfer learning tutorial (Sasank Chilamkurthy).

`benchmark_datasets.py` runs it in the peers' environment. It stops after 25 epochs, or with the epoch in which its time
ends. The tutorial selects an epoch on `val`. That is the test split here, so the last epoch is scored.
"""

import json
import sys
import time
from importlib.metadata import version
from pathlib import Path

import timm
import torch
from torchvision import datasets, transforms

MAX_EPOCHS, IMAGE_SIDE = 25, 224


def main(data_directory: Path, workdir: Path, seconds: float, core_count: int) -> None:
    deadline = time.monotonic() + seconds
    torch.manual_seed(0)
    torch.set_num_threads(core_count)
    model = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=2)  # torchvision's weights
    normalize = transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])

    def create_loader(split: str, *geometry: torch.nn.Module) -> torch.utils.data.DataLoader:
        transform = transforms.Compose([*geometry, transforms.ToTensor(), normalize])
        return torch.utils.data.DataLoader(datasets.ImageFolder(data_directory / split, transform), 4, shuffle=True)

    train_loader = create_loader("train", transforms.RandomResizedCrop(IMAGE_SIDE), transforms.RandomHorizontalFlip())
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.1)
    while scheduler.last_epoch < MAX_EPOCHS and time.monotonic() < deadline:
        for images, labels in train_loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        scheduler.step()
    print("finished", flush=True)

    model.eval()
    with torch.no_grad():
        test_loader = create_loader("val", transforms.Resize(256), transforms.CenterCrop(IMAGE_SIDE))
        is_correct = torch.cat([model(images).argmax(-1) == labels for images, labels in test_loader])
    torch.onnx.export(model, (torch.zeros(1, 3, IMAGE_SIDE, IMAGE_SIDE),), workdir / "model.onnx", dynamo=False)
    result = {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "versions": {name: version(name) for name in ("torch", "timm")},
        "epochs": scheduler.last_epoch,
        "test": {"accuracy": is_correct.double().mean().item(), "count": len(is_correct)},
    }
    (workdir / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4]))
