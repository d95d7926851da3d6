"""Benchmarks cnf_jax against PyTorch and plain JAX on the default device.

    python experiments/benchmark.py --output=benchmark.json      # the whole suite
    python experiments/benchmark.py --quick                      # at most 8 minutes
    python experiments/benchmark.py --gpu --output=gpu.json      # the targets on an H100: 5 to 8 minutes on 16 cores
    python experiments/benchmark.py --cases 'train/sparse-*' --lowerings=cpu,accelerator
    python experiments/benchmark.py --layers=4 --channels=48 --size 28 28
    python experiments/benchmark.py --model=resnet18_states --width=0.5
    python experiments/benchmark.py --report=benchmark.json

Each variant (an implementation with its options) runs in its own process, so that none shares threads or an allocator.
Variants are timed in round-robin time slices, so that drift in the machine's speed affects all equally. The variants of
one case compile in parallel; with --gpu, those of all cases do.
"""

import argparse
import json
import math
import os
import shutil
import signal
import sys
import time
from fnmatch import fnmatch
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs without installing the package

from cnf_jax.sweeps.slots import list_usable_cores
from experiments.benchmarks import report
from experiments.benchmarks.cases import GPU_SUITE, MODELS, QUICK_CASES, SPEED_MEASURES, SUITE, Case, Workload
from experiments.benchmarks.scheduler import START_TIME, SchedulerConfig, log_progress, measure_cases
from experiments.benchmarks.variants import PEAK_FLOPS_VARIANTS, VARIANT_FACTORIES, VariantConfig

DEFAULT_MINUTES = 7.75  # the time limit with --quick or --gpu
GPU_SLICE_SECONDS, GPU_REQUEST_TIMEOUT = 0.3, 60.0


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    case_names = f"of {', '.join(SUITE)}; with --gpu, of {', '.join(GPU_SUITE)}"
    parser.add_argument("--cases", nargs="+", default=["*"], metavar="GLOB", help=case_names)
    parser.add_argument("--gpu", action="store_true", help="the GPU targets, against PyTorch with CUDA graphs")
    parser.add_argument("--quick", action="store_true", help="an 8-minute subset; with --gpu, skips torch.compile")
    parser.add_argument("--minutes", type=float, help="time limit; compilation may use half of the remaining time")
    parser.add_argument("--jobs", type=int, default=len(list_usable_cores()), help="concurrent compilation processes")
    parser.add_argument("--lowerings", type=lambda text: text.split(","), default=[], help="extra lowerings: A,B")
    parser.add_argument("--rounds", type=int, default=3, help="time slices per variant")
    parser.add_argument("--seconds", type=float, help=f"time slice length: 1, or {GPU_SLICE_SECONDS} with --gpu")
    parser.add_argument("--peer-python", default=sys.executable, help="the interpreter that has PyTorch")
    parser.add_argument("--output", type=Path, default=Path("benchmark.json"), help="rewritten after each case")
    parser.add_argument("--report", type=Path, metavar="FILE.json", help="only print the tables of a results file")
    custom_group = parser.add_argument_group("a custom case, which replaces the suite")
    custom_group.add_argument("--measure", choices=VARIANT_FACTORIES)
    custom_group.add_argument("--model", choices=MODELS)
    custom_group.add_argument("--width", type=float, help="the channel multiplier of a VGG or a ResNet")
    for name in ("layers", "channels", "batch", "examples"):
        custom_group.add_argument(f"--{name}", type=int)
    custom_group.add_argument("--size", type=int, nargs="+", help="the spatial size: 1 to 3 integers")
    custom_group.add_argument("--connectivity", choices=["dense", "sparse"])
    custom_group.add_argument("--doubling", action="store_true", default=None)
    custom_group.add_argument("--task", choices=["classification", "segmentation"])
    flags = parser.parse_args()
    for name in ("rounds", "jobs"):
        if getattr(flags, name) < 1:
            parser.error(f"--{name} is {getattr(flags, name)}; expected at least 1")
    if flags.seconds is None:
        flags.seconds = GPU_SLICE_SECONDS if flags.gpu else 1.0
    if not shutil.which(flags.peer_python):
        parser.error(f"--peer-python: {flags.peer_python} is not an executable")
    for pattern in flags.cases:
        if not any(fnmatch(name, pattern) for name in get_suite(flags)):
            suite_name = "GPU " if flags.gpu else "quick " if flags.quick else ""
            parser.error(f"no {suite_name}case matches {pattern!r}; --help lists the cases")
    return flags


def get_suite(flags: argparse.Namespace) -> dict[str, Case]:
    if flags.gpu:
        return GPU_SUITE
    return {name: SUITE[name] for name in QUICK_CASES} if flags.quick else SUITE


def select_cases(flags: argparse.Namespace) -> dict[str, Case]:
    overrides = {key: value for key in Workload().to_json() if (value := getattr(flags, key)) is not None}
    if overrides or flags.measure:
        measure = flags.measure or "train"
        return {f"{measure}/custom": Case(measure, Workload.from_json(overrides))}
    return {name: case for name, case in get_suite(flags).items() if any(fnmatch(name, glob) for glob in flags.cases)}


def group_cases(cases: dict[str, Case], is_gpu_suite: bool) -> list[list[str]]:
    """Returns the names of the cases that compile together, in order. A "start" case always has its own caches."""
    parallel_names = [name for name, case in cases.items() if is_gpu_suite and case.measure in SPEED_MEASURES]
    return ([parallel_names] if parallel_names else []) + [[name] for name in cases if name not in parallel_names]


def run_benchmark(flags: argparse.Namespace) -> report.Record:
    minutes = flags.minutes or (DEFAULT_MINUTES if flags.quick or flags.gpu else math.inf)
    timeout = GPU_REQUEST_TIMEOUT if flags.gpu else math.inf
    deadline, matmul_case = START_TIME + 60 * minutes, {"peak": (PEAK_FLOPS_VARIANTS, Workload())}
    config = SchedulerConfig(flags.rounds, flags.seconds, flags.peer_python, deadline, flags.jobs, timeout)
    matmul_results = dict(measure_cases(matmul_case, config._replace(round_count=1)))["peak"]
    if "failed" in matmul_results["JAX"]:
        sys.exit(f"The JAX worker failed: {matmul_results['JAX']['failed']}")
    if "failed" in matmul_results["PyTorch"]:
        print("The PyTorch worker failed. If PyTorch is in another environment, pass --peer-python.", file=sys.stderr)
    hardware = report.describe_hardware(matmul_results)
    on_cpu = hardware["platform"] == "cpu"
    if flags.gpu and on_cpu and os.environ.get("JAX_PLATFORMS") != "cpu":
        sys.exit("--gpu: JAX found no GPU. Set JAX_PLATFORMS=cpu to run these cases on the CPU.")
    cases = {name: case for name, case in select_cases(flags).items() if case.runs_on_cpu or not on_cpu}
    results = {
        "hardware": hardware,
        "versions": {name: row.get("versions") for name, row in matmul_results.items()},
        "method": {"rounds": flags.rounds, "seconds": flags.seconds, "quick": flags.quick, "gpu": flags.gpu},
        "cases": {name: report.describe_case(case, on_cpu) for name, case in cases.items()},
    }
    report.save_results(results, flags.output)
    for names in group_cases(cases, flags.gpu):
        if time.monotonic() > deadline:
            break
        use_torch_compile = not flags.quick or (not flags.gpu and names == [QUICK_CASES[-1]])
        variant_config = VariantConfig(on_cpu, hardware["dtype"], flags.lowerings, use_torch_compile, flags.gpu)
        variants = {name: VARIANT_FACTORIES[cases[name].measure](cases[name], variant_config) for name in names}
        for name, rows in measure_cases({name: (variants[name], cases[name].workload) for name in names}, config):
            results["cases"][name]["contenders"] = rows
            report.save_results(results, flags.output)
            log_progress(f"{name}: {report.format_medians(results['cases'][name])}")
    return results


if __name__ == "__main__":
    flags = parse_flags()
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))  # unwinding kills the workers
    tables = report.format_report(json.loads(flags.report.read_text()) if flags.report else run_benchmark(flags))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # exits without a traceback if stdout is closed
    print(tables)
