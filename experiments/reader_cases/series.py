"""The readers of time series, beside aeon, pandas and NumPy."""

from pathlib import Path

import numpy as np

from cnf_jax.data.custom.recordings import extract_recording
from cnf_jax.data.custom.wide_tables import extract_series
from cnf_jax.data.formats.numeric_table import read_numeric_table
from cnf_jax.data.formats.numpy_array import map_npy
from cnf_jax.data.formats.ts_file import read_ts_file
from reader_cases import ReaderCase

_LENGTH, _CHANNEL_COUNT = 1000, 3


def format_lines(row_count: int, column_count: int, delimiter: str) -> list[str]:
    """Returns lines of random numbers. Formatting a pool of numbers once is faster than formatting every cell."""
    generator = np.random.default_rng(row_count)
    cells = np.array([f"{value:g}" for value in generator.normal(size=10_000)], object)
    return list(map(delimiter.join, generator.choice(cells, (row_count, column_count)).tolist()))


def write_ts(directory: Path, size_factor: int) -> None:
    lines = ["@problemName A", "@univariate false", "@classLabel true 0 1", "@data"]
    channels = format_lines(100 * size_factor * _CHANNEL_COUNT, _LENGTH, ",")
    for start in range(0, len(channels), _CHANNEL_COUNT):
        lines.append(":".join([*channels[start : start + _CHANNEL_COUNT], str(start % 2)]))
    (directory / "A_TRAIN.ts").write_text("\n".join(lines))


def write_tsv(directory: Path, size_factor: int) -> None:
    lines = format_lines(700 * size_factor, _LENGTH, "\t")
    (directory / "A_TRAIN.tsv").write_text("\n".join(f"{index % 2}\t{line}" for index, line in enumerate(lines)))


def write_recordings(directory: Path, size_factor: int) -> None:
    file_count = 70 * size_factor
    lines = format_lines(_LENGTH + file_count, _CHANNEL_COUNT, ",")
    for index in range(file_count):
        (directory / f"class_{index % 2}").mkdir(exist_ok=True)
        rows = (f"{time},{line}" for time, line in enumerate(lines[index : index + _LENGTH]))
        (directory / f"class_{index % 2}/{index}.csv").write_text("\n".join(["time,x,y,z", *rows]))


def write_stack(directory: Path, size_factor: int) -> None:
    values = np.random.default_rng(0).random((1500 * size_factor, _LENGTH, _CHANNEL_COUNT), np.float32)
    np.save(directory / "X.npy", values)
    np.save(directory / "y.npy", np.arange(len(values)) % 2)


def read_ts(directory: Path) -> list[np.ndarray]:
    return [series() for series in read_ts_file(directory / "A_TRAIN.ts").series]


def read_tsv(directory: Path) -> list[np.ndarray]:
    return [series() for series in extract_series(read_numeric_table(directory / "A_TRAIN.tsv"), 0).series]


def read_recordings(directory: Path) -> list[np.ndarray]:
    return [extract_recording(read_numeric_table(path)).values for path in directory.glob("*/*.csv")]


def read_stack(directory: Path) -> list[np.ndarray]:
    return [map_npy(directory / "X.npy").copy()]


def read_with_aeon(directory: Path) -> list[np.ndarray]:
    from aeon.datasets import load_from_ts_file

    return [load_from_ts_file(str(directory / "A_TRAIN.ts"))[0].astype(np.float32)]


def read_with_pandas(directory: Path) -> list[np.ndarray]:
    """Omits the first column, which has the labels or the times."""
    import pandas as pd

    tables = [pd.read_csv(path, sep="\t", header=None) for path in directory.glob("*.tsv")]
    return [table.to_numpy(np.float32)[:, 1:] for table in tables or map(pd.read_csv, directory.glob("*/*.csv"))]


def read_with_numpy(directory: Path) -> list[np.ndarray]:
    return [np.load(directory / "X.npy")]


_FILE_CASES = [
    ReaderCase("Series, .ts", "aeon", write_ts, read_ts, read_with_aeon),
    ReaderCase("Series, .tsv", "pandas", write_tsv, read_tsv, read_with_pandas),
    ReaderCase("Series, a CSV each", "pandas", write_recordings, read_recordings, read_with_pandas),
    ReaderCase("Series, a .npy stack", "NumPy", write_stack, read_stack, read_with_numpy),
]
CASES = [case for file_case in _FILE_CASES for case in (file_case, file_case.create_data_set_case())]
