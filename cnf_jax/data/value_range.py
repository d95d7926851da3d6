"""The range of a model's training values, which is used to detect inputs on a different scale."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cnf_jax.data.columns import Column, LazyColumn
from cnf_jax.data.conversion import BIT_DEPTHS, is_in_unit_range
from cnf_jax.errors import UserError

_MAX_RMS_RATIO = 4  # relative to the largest training magnitude; an RMS tolerates a few saturated pixels
_MIN_UNSCALED_PEAK = 8
_MAX_SAMPLED_VALUES = 2**18
_MAX_SAMPLED_FILES = 32


@dataclass(frozen=True)
class ValueRange:
    minimum: float
    maximum: float
    min_peak: float = 0.0  # the smallest maximum of a single example, among those above 0

    def to_json(self) -> dict[str, float]:
        return {"minimum": self.minimum, "maximum": self.maximum, "min_peak": self.min_peak}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "ValueRange":
        return cls(fields["minimum"], fields["maximum"], fields["min_peak"])

    def infer_white_level(self, dtype: np.dtype) -> int | None:
        """Returns the value of white in images of this range, or None if it matches no standard scale."""
        if self.minimum < 0:
            return None
        if dtype == np.uint16:
            return next(2**bits - 1 for bits in (1, *BIT_DEPTHS) if self.maximum < 2**bits)
        if self.maximum <= 1:
            return 1
        return 255 if dtype != np.uint8 and 127 < self.maximum <= 255 else None

    def validate(self, x: np.ndarray, *, is_image: bool) -> None:
        """Raises a `UserError` if `x` is far above this range, or is an image in 0..1 where no training image was."""
        sample = x.flat[:: x.size // _MAX_SAMPLED_VALUES | 1].astype(np.float64)
        rms = math.sqrt(np.square(sample).mean()) if x.size else 0
        is_too_large = rms > _MAX_RMS_RATIO * max(-self.minimum, self.maximum) > 0
        if is_too_large or (is_image and self.min_peak >= _MIN_UNSCALED_PEAK and is_in_unit_range(x)):
            raise self.create_error(x)

    def create_error(self, x: np.ndarray) -> UserError:
        return UserError(
            f"its {x.dtype} values run from {float(x.min()):.4g} to {float(x.max()):.4g}, and the model takes values "
            f"from {self.minimum:.4g} to {self.maximum:.4g}. Scale it as the training data was scaled."
        )


def measure_value_range(columns: Iterable[Column]) -> ValueRange:
    """Returns the range of `columns`, from every value of an array and from a sample of a `LazyColumn`."""
    extremes: list[Any] = []
    for column in columns:
        if isinstance(column, LazyColumn):
            extremes += [[(x.min(), x.max())] for x in column[:: -(-len(column) // _MAX_SAMPLED_FILES)]]
        else:
            axes = tuple(range(1, column.ndim))
            extremes.append(np.stack([column.min(axes), column.max(axes)], 1))
    minima, maxima = np.concatenate(extremes).astype(np.float64).T
    min_peak = maxima[maxima > 0].min() if maxima.max() > 0 else 0
    return ValueRange(float(minima.min()), float(maxima.max()), float(min_peak))
