"""Defines the benchmark's cases: the quantity measured, the workload and the target of each."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

INPUT_CHANNEL_COUNT, CLASS_COUNT = 3, 10
LEARNING_RATE, MOMENTUM, WEIGHT_DECAY, LABEL_SMOOTHING = 0.01, 0.9, 1e-4, 0.1
PIXEL_MEAN, PIXEL_STD = 127.5, 73.9  # of uniformly distributed uint8 values

SPEED_MEASURES = ("train", "infer")  # their target is a minimum speedup; all other targets are maximum costs
MAX_COSTS = {"compile": 1.3, "start": 10.0, "epoch": 1.15, "memory": 0.5}  # ratios, except "start" in seconds
COLD_START = "first start"  # the variant of a "start" case that runs with empty caches
OUT_OF_TIME = "out of time"  # the failure reason of a variant that did not finish before the deadline
STATES_MARGIN = 0.1  # the target of a "states" case is the ratio of the multiply-adds plus this margin
MODELS = ("fabric", "fabric_states", "vgg", "vgg_states", "resnet18", "resnet18_states")
WORKLOAD_FIELDS = {  # by JSON key, which is also the name of the flag
    "channels": "channels", "layers": "layers", "connectivity": "connectivity", "doubling": "doubling", "task": "task",
    "size": "size", "batch": "batch_size", "examples": "example_count", "model": "model", "width": "width",
}  # fmt: skip


@dataclass(frozen=True)
class Workload:
    channels: int = 32
    layers: int = 8
    connectivity: str = "dense"
    doubling: bool = False
    task: str = "classification"
    size: Sequence[int] = (32, 32)
    batch_size: int = 64
    example_count: int = 50_000  # per epoch
    model: str = "fabric"
    width: float = 0.25  # the channel multiplier of a VGG or a ResNet

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Workload":
        return cls(**{WORKLOAD_FIELDS[key]: value for key, value in record.items()})

    def to_json(self) -> dict[str, Any]:
        return {key: getattr(self, field) for key, field in WORKLOAD_FIELDS.items()}

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (*self.size, INPUT_CHANNEL_COUNT)

    @property
    def label_shape(self) -> tuple[int, ...]:
        return tuple(self.size) if self.task == "segmentation" else ()

    @property
    def model_options(self) -> dict[str, Any]:
        if not self.model.startswith("fabric"):
            return {"width": self.width}
        return {name: getattr(self, name) for name in ("layers", "channels", "connectivity", "doubling", "task")}


class Case(NamedTuple):
    measure: str
    workload: Workload
    include_user_step: bool = False  # also measure a step as a user would write it
    include_plain_jax_on_cpu: bool = False  # it is 100 times slower there, so only one small case includes it
    runs_on_cpu: bool = True
    fixed_target: float | None = None  # overrides the target that `get_target` derives from the workload
    cold_target: float | None = None  # in seconds, for a "start" case with empty caches

    def get_target(self, on_cpu: bool) -> float | None:
        model, channels, is_sparse = self.workload.model, self.workload.channels, self.workload.connectivity == "sparse"
        if self.fixed_target is not None:
            return self.fixed_target
        if self.measure in MAX_COSTS:
            return MAX_COSTS[self.measure]
        if self.measure == "states":
            return STATES_MARGIN
        if not model.startswith("fabric"):
            return 1.0
        if not on_cpu or (self.measure == "infer" and (self.workload.batch_size == 1 or is_sparse)):
            return 2.0
        if is_sparse:
            return 4.0 if channels >= 256 else 2.0 if channels >= 64 else None
        return 2.0 if channels <= 16 else 1.3 if channels < 64 else 1.0


SparseWorkload = functools.partial(Workload, connectivity="sparse")
_SEGMENTATION: dict[str, Any] = {"task": "segmentation", "size": (250, 250)}

SUITE = {
    "train/dense-c8": Case("train", Workload(8), include_plain_jax_on_cpu=True),
    "train/dense-c16": Case("train", Workload(16)),
    "train/dense-c32": Case("train", Workload(32), include_user_step=True),
    "train/dense-c64": Case("train", Workload(64)),
    "train/dense-c128": Case("train", Workload(128)),
    "train/dense-c256": Case("train", Workload(256, batch_size=16)),
    "train/sparse-c16": Case("train", SparseWorkload(16)),
    "train/sparse-c64": Case("train", SparseWorkload(64), include_user_step=True),
    "train/sparse-c256": Case("train", SparseWorkload(256, batch_size=32)),
    "train/sparse-doubling-c8": Case("train", SparseWorkload(8, doubling=True)),
    "train/segmentation": Case("train", SparseWorkload(16, batch_size=4, **_SEGMENTATION)),
    "train/1d": Case("train", Workload(16, layers=4, size=(4096,), batch_size=32)),
    "train/3d": Case("train", Workload(8, layers=4, size=(16, 32, 32), batch_size=8)),
    "train/odd": Case("train", Workload(24, layers=5, size=(37, 53), batch_size=20)),
    **{f"train/{model}": Case("train", Workload(16, layers=4, model=model)) for model in MODELS[1:]},
    **{f"states/{model}": Case("states", Workload(16, layers=4, model=model)) for model in MODELS[::2]},
    "states/segmentation": Case("states", Workload(16, layers=4, batch_size=4, **_SEGMENTATION)),
    **{
        f"infer/{connectivity}-c{channels}-b{batch_size}": Case(
            "infer", Workload(channels, connectivity=connectivity, batch_size=batch_size)
        )
        for connectivity, channels in [("dense", 16), ("dense", 64), ("sparse", 64)]
        for batch_size in (1, 256)
    },
    "compile/dense-c32": Case("compile", Workload(32, layers=32)),
    "start/dense-c32": Case("start", Workload(32)),
    "epoch/dense-l4-c8": Case("epoch", Workload(8, layers=4)),  # a short step exposes the loop's overhead
    "epoch/dense-c64": Case("epoch", Workload(64), runs_on_cpu=False),
    "memory/segmentation": Case("memory", SparseWorkload(64, layers=16, batch_size=8, **_SEGMENTATION)),
}

# The targets on an H100. A name that is also in SUITE has the same workload there.
GPU_SUITE = {
    "train/dense-c32": Case("train", Workload(32), fixed_target=2.0),
    "train/dense-c128": Case("train", Workload(128), fixed_target=2.0),
    "train/segmentation-b8": Case("train", SparseWorkload(16, batch_size=8, **_SEGMENTATION), fixed_target=2.0),
    "train/sparse-c64": Case("train", SparseWorkload(64), fixed_target=2.0),
    "train/sparse-c256-b64": Case("train", SparseWorkload(256), fixed_target=4.0),
    "train/dense-c128-b512": Case("train", Workload(128, batch_size=512), fixed_target=1.5),
    "infer/dense-c64-b1": Case("infer", Workload(64, batch_size=1), fixed_target=2.0),
    "infer/dense-c64-b256": Case("infer", Workload(64, batch_size=256), fixed_target=2.0),
    "start/dense-c32": Case("start", Workload(32), fixed_target=10.0, cold_target=30.0),
}

# The cases of --quick, by priority. Only the last one is compared with torch.compile, which may take minutes.
QUICK_CASES = ("train/dense-c128", "train/sparse-c64", "infer/dense-c64-b1", "infer/sparse-c64-b256", "train/dense-c32")
