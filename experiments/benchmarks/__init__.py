"""The modules of `experiments/benchmark.py`. Only the `*_jobs` modules import a framework, in a worker process."""
