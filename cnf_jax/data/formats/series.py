"""A series that is already parsed, and the treatment of its padding and its missing values."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cnf_jax.data.file import create_file_error
from cnf_jax.data.formats.numpy_array import SeriesArray


@dataclass(frozen=True, eq=False, slots=True)
class Series:
    """An `ExampleSource` that returns `values` without trailing NaN, and with any other NaN interpolated."""

    values: np.ndarray  # [length, channels]
    name: str
    channel_names: tuple[str, ...] = ()

    def __call__(self) -> np.ndarray:
        values = self.values
        if (is_missing := np.isnan(values)).any():
            if is_missing.all(0).any():
                raise create_file_error(self, "it has a channel without any value", "Add the values, or remove it.")
            values = trim_padding(values).copy()
            for channel in values.T:
                is_nan = np.isnan(channel)
                channel[is_nan] = np.interp(np.flatnonzero(is_nan), np.flatnonzero(~is_nan), channel[~is_nan])
        return values.view(SeriesArray)

    def __str__(self) -> str:
        return self.name


class SeriesFile(NamedTuple):
    """The content of a file with one series per row."""

    series: list[Series]
    labels: list[str] | None  # None if the file has no targets
    task_name: str | None = None  # set if the format declares it
    label_column: str = ""


def trim_padding(values: np.ndarray) -> np.ndarray:
    """Returns `values`, [length, channels], without the trailing samples whose channels are all NaN."""
    return values[: len(values) - np.isnan(values).all(1)[::-1].argmin()]


def cast_to_float32(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):  # an overflow becomes infinity, which is reported with the example's name
        return values.astype(np.float32, order="C")  # pandas is column-major, which would make each row strided
