"""The conversion of raw examples to model inputs. Stored models include it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from cnf_jax.data.columns import Column, get_example_shapes
from cnf_jax.errors import UserError

NORMALIZATIONS = ("dataset", "example", "range")
_SAMPLED_VALUE_COUNT = 2**23  # enough to estimate a mean and a standard deviation
_SAMPLED_IMAGE_COUNT = 32


@dataclass(frozen=True)
class Preprocessing:
    """Pads, downsamples, then normalizes. Training augments before normalizing, so a shift fills with raw zeros."""

    raw_shape: tuple[int, ...]  # one training example: [*size, channels]
    raw_dtype: str
    pad: int = 0  # on every side; a negative value crops
    downsample: int = 1
    mean: tuple[float, ...] | None = None  # per channel; None standardizes each example separately
    deviation: tuple[float, ...] | None = None  # the standard deviation per channel

    def to_json(self) -> dict[str, Any]:
        """Returns the stored fields, in a fixed order."""
        return {
            "raw_shape": self.raw_shape,
            "raw_dtype": self.raw_dtype,
            "pad": self.pad,
            "downsample": self.downsample,
            "mean": self.mean,
            "deviation": self.deviation,
        }

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Preprocessing":
        mean, deviation = (None if fields[key] is None else tuple(fields[key]) for key in ("mean", "deviation"))
        return cls(
            raw_shape=tuple(fields["raw_shape"]),
            raw_dtype=fields["raw_dtype"],
            pad=fields["pad"],
            downsample=fields["downsample"],
            mean=mean,
            deviation=deviation,
        )

    def compute_input_shape(self, raw_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the shape of an example of `raw_shape` after padding and downsampling."""
        size = [(length + 2 * self.pad) // self.downsample for length in raw_shape[:-1]]
        if min(size) < 1:
            raise UserError(
                f"An input of size {raw_shape[:-1]} is empty after data.pad={self.pad} and "
                f"data.downsample={self.downsample}. Use larger inputs, or crop and downsample less."
            )
        return (*size, raw_shape[-1])

    def __call__(self, raw: Shaped[Array, "batch *raw channels"]) -> Float[Array, "batch *size channels"]:
        return self.normalize(self.resize(raw))

    def resize(self, raw: Shaped[Array, "batch *raw channels"]) -> Float[Array, "batch *size channels"]:
        *size, channels = self.compute_input_shape(raw.shape[1:])
        x = jnp.pad(raw, [(0, 0), *[(max(self.pad, 0),) * 2] * len(size), (0, 0)])
        start = max(-self.pad, 0)
        x = x[:, *(slice(start, start + length * self.downsample) for length in size)].astype(jnp.float32)
        if self.downsample == 1:
            return x
        blocks = x.reshape(len(x), *(n for length in size for n in (length, self.downsample)), channels)
        return blocks.mean(range(2, blocks.ndim, 2))

    def compute_statistics(self, x: Float[Array, "batch *size channels"]) -> tuple[Array, Array]:
        """Returns the mean and the standard deviation that `normalize` applies to `x`."""
        if self.mean is None:
            deviation = x.std(range(1, x.ndim), keepdims=True)
            return x.mean(range(1, x.ndim), keepdims=True), jnp.where(deviation > 0, deviation, 1)
        return jnp.array(self.mean, ndmin=x.ndim), jnp.array(self.deviation, ndmin=x.ndim)

    def normalize(self, x: Float[Array, "batch *size channels"]) -> Float[Array, "batch *size channels"]:
        mean, deviation = self.compute_statistics(x)
        return (x - mean) / deviation


def fit_preprocessing(
    inputs: Column, normalize: str, pad: int = 0, downsample: int = 1, patch_size: tuple[int, ...] = ()
) -> Preprocessing:
    """Returns the preprocessing for the training `inputs`, or for their patches of `patch_size`."""
    *size, channels = get_example_shapes(inputs)[0].tolist()
    preprocessing = Preprocessing((*(patch_size or size), channels), inputs.dtype.name, pad, downsample)
    if normalize == "example":
        return preprocessing
    if normalize == "range":
        max_value = float(np.iinfo(inputs.dtype).max) if inputs.dtype.kind in "iu" else 1.0
        return dataclasses.replace(preprocessing, mean=(0.0,) * channels, deviation=(max_value,) * channels)
    sample = _sample_pixels(inputs, subsample_pixels=bool(patch_size))
    mean, deviation = sample.mean(0, np.float64), sample.std(0, np.float64)
    deviation = np.where(deviation > 0, deviation, 1)
    return dataclasses.replace(preprocessing, mean=tuple(mean.tolist()), deviation=tuple(deviation.tolist()))


def _sample_pixels(inputs: Column, subsample_pixels: bool) -> Shaped[np.ndarray, "pixels channels"]:
    """Returns all pixels of a few examples or, with `subsample_pixels`, a subset of the pixels of more examples."""
    stride = -(-inputs.nbytes // inputs.dtype.itemsize // _SAMPLED_VALUE_COUNT)
    example_stride = min(stride, -(-len(inputs) // _SAMPLED_IMAGE_COUNT)) if subsample_pixels else stride
    pixel_stride = stride // example_stride | 1
    # Each slice is copied, so that its image can be freed.
    return np.concatenate([x.reshape(-1, x.shape[-1])[::pixel_stride].copy() for x in inputs[::example_stride]])
