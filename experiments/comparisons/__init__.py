"""The parts of `benchmark_datasets.py`."""
