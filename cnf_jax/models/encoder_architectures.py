"""The architectures of the pretrained encoders, as records under timm's names."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from cnf_jax.fabric import rules
from cnf_jax.fabric.rules import Activation


class ResNetArchitecture(NamedTuple):
    """A ResNet (He et al., 2015). A bottleneck block has its stride on the 3×3 convolution."""

    block_counts: tuple[int, int, int, int]
    bottleneck_width: int | None = None  # multiplies the inner channels of bottleneck blocks; None selects basic blocks

    def count_fine_stages(self) -> int:
        """Returns the number of stages before the stride reaches 32."""
        return len(self.block_counts) - 1


class BlockRow(NamedTuple):
    """Consecutive inverted residual blocks. Only the first has `stride`."""

    repeats: int
    kernel_size: int
    stride: int
    expansion: float  # 1 omits the expanding convolution
    channels: int
    has_squeeze: bool = True  # whether it has a squeeze-and-excitation gate
    activation: Activation | None = None  # None selects that of the architecture


class MobileArchitecture(NamedTuple):
    """A MobileNetV3 (Howard et al., 2019) or an EfficientNet (Tan and Le, 2019). Channels are given at `width` 1."""

    stages: tuple[tuple[BlockRow, ...], ...]
    activation: Activation
    stem_channels: int
    final_channels: int  # of the 1×1 convolution before the pooling
    hidden_channels: int | None = None  # of MobileNetV3's dense layer after the pooling; EfficientNet has none
    width: float = 1.0
    depth: float = 1.0

    @property
    def is_mobilenet(self) -> bool:
        return self.hidden_channels is not None

    def count_fine_stages(self) -> int:
        """Returns the number of stages before the stride reaches 32."""
        return max(index for index, rows in enumerate(self.stages) if rows[0].stride > 1)

    def list_blocks(self) -> Iterator[tuple[str, BlockRow]]:
        """Yields the name of each block, and its row with `width` and the default activation applied."""
        for stage, rows in enumerate(self.stages, 1):
            blocks = [row for row in rows for _ in range(math.ceil(row.repeats * self.depth))]
            for index, row in enumerate(blocks):
                row = row._replace(repeats=1, stride=1 if index else row.stride)
                channels, activation = round_channels(row.channels * self.width), row.activation or self.activation
                yield f"stage_{stage}_block_{index}", row._replace(channels=channels, activation=activation)


def round_channels(channels: float) -> int:
    """Rounds to the nearest multiple of 8, but never down by more than 10%."""
    rounded = max(8, int(channels + 4) // 8 * 8)
    return rounded + 8 if rounded < 0.9 * channels else rounded


_MOBILENET_SMALL = MobileArchitecture(
    (
        (BlockRow(1, 3, 2, 1, 16, True, rules.relu),),
        (BlockRow(1, 3, 2, 4.5, 24, False, rules.relu), BlockRow(1, 3, 1, 3.67, 24, False, rules.relu)),
        (BlockRow(1, 5, 2, 4, 40), BlockRow(2, 5, 1, 6, 40)),
        (BlockRow(2, 5, 1, 3, 48),),
        (BlockRow(3, 5, 2, 6, 96),),
    ),
    rules.hard_swish,
    stem_channels=16,
    final_channels=576,
    hidden_channels=1024,
)
_MOBILENET_LARGE = MobileArchitecture(
    (
        (BlockRow(1, 3, 1, 1, 16, False, rules.relu),),
        (BlockRow(1, 3, 2, 4, 24, False, rules.relu), BlockRow(1, 3, 1, 3, 24, False, rules.relu)),
        (BlockRow(3, 5, 2, 3, 40, True, rules.relu),),
        (BlockRow(1, 3, 2, 6, 80, False), BlockRow(1, 3, 1, 2.5, 80, False), BlockRow(2, 3, 1, 2.3, 80, False)),
        (BlockRow(2, 3, 1, 6, 112),),
        (BlockRow(3, 5, 2, 6, 160),),
    ),
    rules.hard_swish,
    stem_channels=16,
    final_channels=960,
    hidden_channels=1280,
)
_EFFICIENTNET = MobileArchitecture(
    (
        (BlockRow(1, 3, 1, 1, 16),),
        (BlockRow(2, 3, 2, 6, 24),),
        (BlockRow(2, 5, 2, 6, 40),),
        (BlockRow(3, 3, 2, 6, 80),),
        (BlockRow(3, 5, 1, 6, 112),),
        (BlockRow(4, 5, 2, 6, 192),),
        (BlockRow(1, 3, 1, 6, 320),),
    ),
    rules.silu,
    stem_channels=32,
    final_channels=1280,
)

ARCHITECTURES: dict[str, ResNetArchitecture | MobileArchitecture] = {
    "resnet18": ResNetArchitecture((2, 2, 2, 2)),
    "resnet34": ResNetArchitecture((3, 4, 6, 3)),
    "resnet26": ResNetArchitecture((2, 2, 2, 2), bottleneck_width=1),
    "resnet50": ResNetArchitecture((3, 4, 6, 3), bottleneck_width=1),
    "resnet101": ResNetArchitecture((3, 4, 23, 3), bottleneck_width=1),
    "resnet152": ResNetArchitecture((3, 8, 36, 3), bottleneck_width=1),
    "wide_resnet50_2": ResNetArchitecture((3, 4, 6, 3), bottleneck_width=2),
    "wide_resnet101_2": ResNetArchitecture((3, 4, 23, 3), bottleneck_width=2),
    "mobilenetv3_small_050": _MOBILENET_SMALL._replace(width=0.5, stem_channels=32),  # timm keeps the stem at 16
    "mobilenetv3_small_075": _MOBILENET_SMALL._replace(width=0.75),
    "mobilenetv3_small_100": _MOBILENET_SMALL,
    "mobilenetv3_large_100": _MOBILENET_LARGE,
    "efficientnet_b0": _EFFICIENTNET,
    "efficientnet_b1": _EFFICIENTNET._replace(depth=1.1),
    "efficientnet_b2": _EFFICIENTNET._replace(width=1.1, depth=1.2),
    "efficientnet_b3": _EFFICIENTNET._replace(width=1.2, depth=1.4),
    "efficientnet_b4": _EFFICIENTNET._replace(width=1.4, depth=1.8),
    "efficientnet_b5": _EFFICIENTNET._replace(width=1.6, depth=2.2),
}
