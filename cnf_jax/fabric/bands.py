"""The channel connectivity of an edge: which input channels each output channel reads."""

from dataclasses import dataclass
from functools import cached_property

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float


@dataclass(frozen=True)
class Band:
    """Dense, sparse or doubling connectivity from `inputs` channels to `channels` channels.

    Both channel ranges are mapped onto the same interval. Two channels are connected if they lie within a window of
    `width` channels of the narrower side. At width 3, channel c reads c-1, c and c+1. From 2C to C channels it reads
    2c-1 to 2c+2, and the connectivity from C to 2C channels is the transpose of that.

    A kernel has shape [*taps, fan_in, outputs], and its entry [..., f, o] multiplies input channel `sources[f, o]`.

    >>> Band(inputs=8, channels=4, width=3).sources[:, 1]
    array([1, 2, 3, 4])
    """

    inputs: int
    channels: int
    width: int | None = None  # None for dense connectivity
    pieces: int = 1  # adjacent outputs per channel, as in `NodeRule.pieces`

    @property
    def outputs(self) -> int:
        return self.channels * self.pieces

    @property
    def fan_in(self) -> int:
        """The maximum number of input channels that one output reads."""
        start, stop = self.windows
        return min(int((stop - start).max()), self.inputs)

    @property
    def connection_count(self) -> int:
        start, stop = np.clip(self.windows, 0, self.inputs)
        return int((stop - start).sum())

    @property
    def is_dense(self) -> bool:
        return self.connection_count == self.inputs * self.outputs

    @property
    def sources(self) -> np.ndarray:
        """The input channel of each [fan_in, outputs] entry. If `fan_in == inputs`, the layout is a dense kernel's."""
        return self.first_sources + np.arange(self.fan_in)[:, None]

    @property
    def first_sources(self) -> np.ndarray:
        """`sources[0]`, without allocating `sources`, which is quadratic in the width of a dense edge."""
        return self.windows[0] if self.fan_in < self.inputs else np.zeros(self.outputs, int)

    @property
    def connected(self) -> np.ndarray:
        """A [fan_in, outputs] mask that is False where the band is clipped. Those entries are zero and never read."""
        start, stop = np.clip(self.windows, 0, self.inputs)
        return (start <= self.sources) & (self.sources < stop)

    @cached_property
    def windows(self) -> np.ndarray:
        """The start and stop of each output's range of input channels before clipping, with shape [2, outputs]."""
        if self.width is None:
            return np.repeat([[0], [self.inputs]], self.outputs, axis=1)
        below, above = (self.width - 1) // 2, self.width // 2
        if self.inputs < self.channels:  # a window of even width is asymmetric, so the transpose mirrors it
            below, above = above, below
        # On an interval of length 2 * inputs * channels, the center of every channel is an integer.
        centers = (2 * np.arange(self.channels) + 1) * self.inputs
        step, spacing = 2 * max(self.inputs, self.channels), 2 * self.channels
        first = -((self.channels - centers + below * step) // spacing)
        last = (centers + above * step - self.channels) // spacing
        return np.repeat([first, last + 1], self.pieces, axis=1)

    def expand(self, kernel: Float[Array, "*taps fan_in outputs"]) -> Float[Array, "*taps inputs outputs"]:
        """Returns the dense convolution kernel that is equivalent to the banded `kernel`."""
        return kernel if self.is_dense else self.scatter_rows(kernel, self.sources, self.inputs)

    def expand_by_mask(self, kernel: Float[Array, "*taps fan_in outputs"]) -> Float[Array, "*taps inputs outputs"]:
        """Computes `expand` as a masked sum. Neither it nor its gradient has a scatter, which is slow on a GPU."""
        if self.is_dense:
            return kernel
        sources = np.where(self.connected, self.sources, -1).astype(np.int32)
        is_source = jnp.arange(self.inputs)[None, :, None] == sources[:, None]
        return jnp.where(lax.broadcast_to_rank(is_source, kernel.ndim + 1), kernel[..., None, :], 0).sum(-3)

    def scatter_rows(self, kernel: Array, rows: np.ndarray, row_count: int) -> Array:
        """Writes each connected entry [..., f, o] of `kernel` to row `rows[f, o]` of zeros with `row_count` rows."""
        offsets, outputs = np.nonzero(self.connected)
        zeros = jnp.zeros((*kernel.shape[:-2], row_count, self.outputs), kernel.dtype)
        return zeros.at[..., rows[offsets, outputs], outputs].set(kernel[..., offsets, outputs], unique_indices=True)
