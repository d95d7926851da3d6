"""The data sets of the comparison, with the peers of each."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from cnf_jax.training.encoder_transfer import RECOMMENDED_SOURCE
from experiments.dataset_generators import write_scenes

SERIES_NAMES = ("ArrowHead", "BasicMotions", "GunPoint", "ItalyPowerDemand", "JapaneseVowels")


class Peer(NamedTuple):
    name: str
    script_name: str  # in experiments/peers
    seconds: float
    # "yolo" and "arrays" are the examples and the splits that `custom` reads. The boxes of "yolo" are scored here.
    data_format: Literal["files", "yolo", "arrays"] = "arrays"
    variant: str = ""  # an argument of the script
    seed_count: int = 1

    @property
    def key(self) -> str:
        """The name that `--peers` takes."""
        return self.variant or self.script_name


class Case(NamedTuple):
    metric_name: str
    peers: tuple[Peer, ...] = ()  # the time to a score refers to the first
    overrides: Mapping[str, Any] = {}
    data_name: str = ""  # the subdirectory of the data, if it is not the case's name
    write_data: Callable[[Path], None] | None = None


_CAMVID_KEYS = {"data.ignore_label": 11, "evaluate.best_by": "mean_iou"}
_SERIES_PEERS = (
    Peer("InceptionTime, one network", "series", 240, variant="inception_time"),
    Peer("ROCKET", "series", 120, variant="rocket", seed_count=3),
)

CASES = {
    "bccd": Case("map50", (Peer("YOLOv8n", "yolov8n", 1200, "yolo"),)),
    "hymenoptera": Case("accuracy", (Peer("ResNet-18", "resnet18", 180, "files"),), {"init_from": RECOMMENDED_SOURCE}),
    "scenes": Case(
        "map50", (), {"evaluate.metrics": "map50_by_size"}, write_data=functools.partial(write_scenes, count=600)
    ),
    "camvid": Case("mean_iou", (Peer("U-Net", "unet", 1200, variant="resnet18"),), _CAMVID_KEYS),
    "camvid_pretrained": Case(
        "mean_iou",
        (Peer("U-Net", "unet", 1500, variant="efficientnet_b0"),),
        _CAMVID_KEYS | {"init_from": RECOMMENDED_SOURCE},
        "camvid",
    ),
    "cifar10": Case("accuracy", (Peer("ResNet-20", "resnet20", 600),), {"data.name": "cifar10"}),
    "hippocampus": Case("dice", (Peer("MONAI's U-Net", "unet", 600, variant="monai"),)),
    **{name: Case("accuracy", _SERIES_PEERS, data_name=f"ucr_uea/{name}") for name in SERIES_NAMES},
}
