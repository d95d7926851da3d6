"""VGG, ResNet-18 and Layer States in PyTorch: the reference implementations for the tests and the benchmark.

They share no code with cnf_jax. `create_model` builds one by name. The ResNet uses timm's weight names.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from experiments.torch_fabric import BATCH_NORMS, CONVOLUTION_MODULES, INPUT, Fabric

RELU_MEAN = 1 / math.sqrt(2 * math.pi)  # of ReLU applied to a standard normal variable
MAX_POOLS = {1: F.max_pool1d, 2: F.max_pool2d, 3: F.max_pool3d}
AVERAGE_POOLS = {1: F.avg_pool1d, 2: F.avg_pool2d, 3: F.avg_pool3d}


def create_conv_norm(
    rank: int, in_channels: int, channels: int, kernel_size: int = 3, stride: int = 1
) -> list[nn.Module]:
    conv = CONVOLUTION_MODULES[rank](in_channels, channels, kernel_size, stride, padding=kernel_size // 2, bias=False)
    return [conv, BATCH_NORMS[rank](channels)]


class FoldableModule(nn.Module):
    def fold_norms(self) -> "FoldableModule":
        """Folds each evaluation-mode batch norm into the convolution registered before it, and returns `self`."""
        for parent in list(self.eval().modules()):
            for (conv_name, conv), (norm_name, norm) in itertools.pairwise(list(parent.named_children())):
                if isinstance(norm, tuple(BATCH_NORMS.values())):
                    parent.add_module(conv_name, nn.utils.fuse_conv_bn_eval(conv, norm))
                    parent.add_module(norm_name, nn.Identity())
        return self.requires_grad_(False)


class Vgg(FoldableModule):
    def __init__(self, rank: int, in_channels: int, num_classes: int, width: float = 1.0) -> None:
        super().__init__()
        self.rank, self.widths = rank, [max(1, round(width * channels)) for channels in (64, 128, 256, 512, 512)]
        self.stages = nn.ModuleList(nn.Sequential() for _ in self.widths)
        for stage, depth, channels in zip(self.stages, (2, 2, 3, 3, 3), self.widths, strict=True):
            for _ in range(depth):
                stage.extend([*create_conv_norm(rank, in_channels, channels), nn.ReLU(inplace=True)])
                in_channels = channels
        self.fc = nn.Linear(in_channels, num_classes)

    def pool(self, x: Tensor) -> Tensor:
        return MAX_POOLS[self.rank](x, 2, ceil_mode=True)

    def features(self, x: Tensor) -> list[Tensor]:
        outputs = [self.stages[0](x)]
        for stage in self.stages[1:]:
            outputs.append(stage(self.pool(outputs[-1])))
        return outputs

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.pool(self.features(x)[-1]).flatten(2).mean(2))


class BasicBlock(nn.Module):
    def __init__(self, rank: int, in_channels: int, channels: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1, self.bn1 = create_conv_norm(rank, in_channels, channels, stride=stride)
        self.conv2, self.bn2 = create_conv_norm(rank, channels, channels)
        self.downsample = nn.Sequential(*create_conv_norm(rank, in_channels, channels, 1, stride) if stride > 1 else ())

    def forward(self, x: Tensor) -> Tensor:
        return self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())).add_(self.downsample(x)).relu_()


class ResNet18(FoldableModule):
    def __init__(self, rank: int, in_channels: int, num_classes: int, width: float = 1.0, stem: str = "cifar") -> None:
        super().__init__()
        self.rank, self.stem = rank, stem
        self.widths = [max(1, round(width * channels)) for channels in (64, 128, 256, 512)]
        kernel_size, stem_stride = {"cifar": (3, 1), "imagenet": (7, 2)}[stem]
        self.conv1, self.bn1 = create_conv_norm(rank, in_channels, self.widths[0], kernel_size, stem_stride)
        input_widths = [self.widths[0], *self.widths[:-1]]
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(BasicBlock(rank, previous, channels, stride), BasicBlock(rank, channels, channels))
            for previous, channels, stride in zip(input_widths, self.widths, (1, 2, 2, 2), strict=True)
        )
        self.fc = nn.Linear(self.widths[-1], num_classes)

    def features(self, x: Tensor) -> list[Tensor]:
        x = self.bn1(self.conv1(x)).relu_()
        x = MAX_POOLS[self.rank](x, 3, 2, 1) if self.stem == "imagenet" else x
        return [x := layer(x) for layer in (self.layer1, self.layer2, self.layer3, self.layer4)]

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.features(x)[-1].flatten(2).mean(2))


class StateBlock(nn.Module):
    """Maps [batch, in_channels, *size] to [batch, channels]."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.project, self.norm = nn.Linear(in_channels, channels), nn.LayerNorm(channels)

    def forward(self, x: Tensor) -> Tensor:
        window = [math.ceil(length / 4) for length in x.shape[2:]]
        cells = AVERAGE_POOLS[len(window)](x, window, ceil_mode=True) if max(window) > 1 else x
        return self.norm(self.project(cells.flatten(2).mT)).relu().mean(1) - RELU_MEAN


class WithStates(FoldableModule):
    """Adds summed states to `base`, whose `features(x)` returns one map per stage, with `base.widths` channels."""

    def __init__(self, base: nn.Module, num_classes: int, state_channels: int | None = None) -> None:
        super().__init__()
        channels = state_channels or base.widths[-1]
        self.base, base.fc = base, None
        self.blocks = nn.ModuleList(StateBlock(in_channels, channels) for in_channels in base.widths)
        self.fc = nn.Linear(channels, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(sum(block(output) for block, output in zip(self.blocks, self.base.features(x), strict=True)))


class MapBlock(nn.Linear):
    """Maps [batch, in_channels, *size] to [batch, *size, channels]."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(1, -1)).relu() - RELU_MEAN


class FabricStates(Fabric):
    """A fabric whose head reads a sum over layers, of their pooled maps or, for segmentation, of their finest map."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.scale_count = sum(layer == 0 for layer, _ in self.positions)
        widths = [node.norm.num_features for node in self.nodes[: self.scale_count]]
        channels, block_class = (widths[0], MapBlock) if self.task == "segmentation" else (sum(widths), StateBlock)
        self.blocks = nn.ModuleList(block_class(channels, channels) for _ in range(self.positions[-1][0] + 1))
        self.head = nn.Linear(channels, self.head.out_channels)

    def forward(self, x: Tensor) -> Tensor:
        feature_maps, state = {INPUT: x}, 0
        for node_count, ((layer, scale), node) in enumerate(zip(self.positions, self.nodes, strict=True), 1):
            feature_maps[layer, scale] = node(feature_maps, size=[-(-length // 2**scale) for length in x.shape[2:]])
            feature_maps.pop((layer - 2, scale), None)
            if node_count % self.scale_count == 0:
                layer_maps = [feature_maps[layer, index] for index in range(self.scale_count)]
                state = state + self.blocks[layer](self._compute_block_input(layer_maps))
        return self.head(state).movedim(-1, 1)

    def _compute_block_input(self, feature_maps: list[Tensor]) -> Tensor:
        if self.task == "segmentation":
            return feature_maps[0]
        return torch.cat([x.mean(list(range(2, x.ndim)), keepdim=True) for x in feature_maps], 1)


def create_model(name: str, input_shape: Sequence[int], num_classes: int, **options: float | str) -> nn.Module:
    """Returns the model `name`, which maps [batch, channels, *size] to logits. `input_shape` is (*size, channels)."""
    model_class = {"vgg": Vgg, "resnet18": ResNet18}[name.removesuffix("_states")]
    base = model_class(len(input_shape) - 1, input_shape[-1], num_classes, **options)
    return WithStates(base, num_classes) if name.endswith("_states") else base
