"""The geometry of one edge: its source and target sizes, and the kernel taps that can overlap the input."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Array

from cnf_jax.fabric.bands import Band

Size = tuple[int, ...]
Kind = Literal["same", "down", "up"]

ADJOINT_KINDS: dict[Kind, Kind] = {"same": "same", "down": "up", "up": "down"}
"""The kind of edge that computes each kind's input gradient, with a flipped and transposed kernel."""


def halve_size(size: Size) -> Size:
    return tuple((length + 1) // 2 for length in size)


@dataclass(frozen=True)
class EdgeGeometry:
    """The static description of an edge's convolution. Coarse pixel i is aligned with fine pixel 2i.

    In a pooled edge, it covers the fine pixels 2i and 2i + 1 instead.
    """

    kind: Kind
    fine_size: Size  # the size of the larger of the source and the target
    band: Band
    is_pooled: bool = False  # whether pooling or its adjoint changes the size, so that the kernel has a single tap

    @property
    def stride(self) -> int:
        return 1 if self.kind == "same" else 2

    @property
    def coarse_size(self) -> Size:
        return self.fine_size if self.kind == "same" else halve_size(self.fine_size)

    @property
    def source_size(self) -> Size:
        return self.coarse_size if self.kind == "up" else self.fine_size

    @property
    def target_size(self) -> Size:
        return self.fine_size if self.kind == "up" else self.coarse_size

    @property
    def taps(self) -> Size:
        return (1 if self.is_pooled else 3,) * len(self.fine_size)

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        return (*self.taps, self.band.fan_in, self.band.outputs)

    @property
    def weight_count(self) -> int:
        return math.prod(self.taps) * self.band.connection_count

    @property
    def multiply_adds(self) -> int:
        """The multiply-adds per example. They include the border padding, but not the zeros that an up edge inserts."""
        return self.weight_count * math.prod(self.coarse_size)

    @property
    def valid_taps(self) -> tuple[slice, ...]:
        """The taps of each axis that can overlap the input. On an axis of length 1, the others read only padding."""
        if self.is_pooled:
            return (slice(0, 1),) * len(self.fine_size)
        lengths = zip(self.source_size, self.target_size, strict=True)
        return tuple(slice(0 if target > 1 else 1, 3 if source > 1 else 2) for source, target in lengths)

    @property
    def valid_mask(self) -> np.ndarray:
        """A mask of the kernel entries that affect the output. It broadcasts to `kernel_shape`."""
        tap_mask = np.zeros((*self.taps, 1, 1), bool)
        tap_mask[self.valid_taps] = True
        return tap_mask if self.band.is_dense else tap_mask & self.band.connected


Convolution = Callable[[Array, Array, EdgeGeometry], Array]  # (x, kernel, geometry) -> output
