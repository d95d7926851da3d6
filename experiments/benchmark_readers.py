"""Times each reader beside the bare library on the same generated files, at two sizes that differ by a factor of 10.

python experiments/benchmark_readers.py [--cpu] [NAME...]
"""

import argparse
import importlib
import itertools
import pkgutil
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import reader_cases
from reader_cases import Reader, ReaderCase

_REPEAT_COUNTS = {1: 3, 10: 2}  # by size factor
_MIN_TIMED_SECONDS = 0.1

Clock = Callable[[], float]


class Measurement(NamedTuple):
    own_seconds: float
    library_seconds: float
    own_peak_bytes: int


def measure_seconds(read_files: Reader, directory: Path, clock: Clock) -> float:
    """Returns the mean time of as many calls as take `_MIN_TIMED_SECONDS`."""
    start, call_count = clock(), 0
    while (seconds := clock() - start) < _MIN_TIMED_SECONDS:
        read_files(directory)
        call_count += 1
    return seconds / call_count


def measure_peak_bytes(read_files: Reader, directory: Path) -> int:
    """Returns the peak of the memory that Python and NumPy allocate."""
    tracemalloc.start()
    read_files(directory)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak_bytes


def measure_case(case: ReaderCase, directory: Path, size_factor: int, clock: Clock) -> Measurement:
    """Returns the fastest of alternating runs. At 1×, an untimed run imports the libraries and compares the sizes."""
    readers = (case.read_with_cnf_jax, case.read_with_library)
    if size_factor == 1:
        own_count, library_count = (sum(array.size for array in reader(directory)) for reader in readers)
        assert own_count == library_count, f"{case.name}: {own_count:,} values; the library has {library_count:,}"
    runs = [[measure_seconds(x, directory, clock) for x in readers] for _ in range(_REPEAT_COUNTS[size_factor])]
    own_seconds, library_seconds = map(min, zip(*runs, strict=True))
    return Measurement(own_seconds, library_seconds, measure_peak_bytes(case.read_with_cnf_jax, directory))


def measure_cases(cases: list[ReaderCase], size_factor: int, clock: Clock) -> list[Measurement]:
    """Measures `cases`, which have the same `write_files`."""
    with tempfile.TemporaryDirectory() as directory_name:
        cases[0].write_files(directory := Path(directory_name), size_factor)
        return [measure_case(case, directory, size_factor, clock) for case in cases]


def format_row(case: ReaderCase, small: Measurement, large: Measurement) -> str:
    ratios = ", ".join(f"{each.own_seconds / each.library_seconds:.2f}" for each in (small, large))
    growth = f"{large.own_seconds / small.own_seconds:.1f} | {large.own_peak_bytes / small.own_peak_bytes:.1f}"
    return f"| {case.name} | {case.library_name} | {large.own_seconds:.2f} | {ratios} | {growth} |"


def main() -> None:
    modules = (f"reader_cases.{module.name}" for module in pkgutil.iter_modules(reader_cases.__path__))
    cases = [case for name in modules for case in importlib.import_module(name).CASES]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="Parts of the names of the cases to run. Default: all cases.")
    parser.add_argument("--cpu", action="store_true", help="Measure CPU time, summed over threads, not elapsed time.")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu else time.perf_counter
    cases = [case for case in cases if any(name.lower() in case.name.lower() for name in arguments.names or [""])]
    print("| Files | Library | Seconds at 10× | Time ÷ library's, at 1× and 10× | Time growth | Memory growth |")
    print("|---|---|---|---|---|---|")
    for _, group in itertools.groupby(cases, lambda case: case.write_files):
        group_cases = list(group)
        measurements = [measure_cases(group_cases, size_factor, clock) for size_factor in _REPEAT_COUNTS]
        print("\n".join(map(format_row, group_cases, *measurements)), flush=True)


if __name__ == "__main__":
    main()
