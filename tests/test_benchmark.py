"""Tests the benchmark's scheduling and reporting. No test asserts a measured speed."""

import copy
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from experiments.benchmark import group_cases
from experiments.benchmarks import report, scheduler
from experiments.benchmarks.cases import COLD_START, GPU_SUITE, QUICK_CASES, SUITE, Workload
from experiments.benchmarks.scheduler import SchedulerConfig, create_environment, is_clearly_slower, measure_cases
from experiments.benchmarks.variants import VARIANT_FACTORIES, Variant, VariantConfig

ROOT = Path(__file__).parents[1]
HARDWARE = {"cpu": "A processor", "cores": 2, "platform": "cpu", "devices": ["cpu"], "peak_flops": 1e12}
TINY_FLAGS = [
    "--layers=2",
    "--channels=4",
    "--batch=8",
    "--examples=64",
    "--size",
    "2",
    "2",
    "--rounds=1",
    "--seconds=0",
]
OPTIONAL_MODULES = ["tensorflow_datasets", "grain", "tensorboardX", "imagecodecs", "ml_collections", "submitit"]

# A job that records its stages in a file, and can wait for another job's stage, fail or hang.
MOCK_JOBS = """
import time
from pathlib import Path
from experiments.benchmarks.jobs import Job

def create_job(workload, name, events, wait_for=None, fail_in=None, hang_in=None, autotunes=False, mode=None):
    def run_stage(stage):
        with open(events, "a") as file:
            print(name, stage, file=file)
        if stage == fail_in:
            raise MemoryError(stage)
        if stage == hang_in:
            time.sleep(600)
        return {}

    def sample():
        run_stage("sample")
        return 1.0

    run_stage("prepare")
    while wait_for and wait_for not in Path(events).read_text():
        time.sleep(0.01)
    run_stage("prepared")
    return Job(sample, {}, needs_warm_up=False, autotune=(lambda: run_stage("autotune")) if autotunes else None)
"""


@pytest.fixture
def run_mock_cases(tmp_path, monkeypatch):
    """Measures `{case: {variant: options of the mock job}}`, and returns the results and the recorded stages."""
    (tmp_path / "mock_jobs.py").write_text(MOCK_JOBS)
    events = tmp_path / "events"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", ".")  # relative, although the workers have another working directory
    monkeypatch.setattr(scheduler, "JOB_PREFIX", "")
    monkeypatch.setattr(scheduler, "COOLDOWN_SECONDS", 0)

    def create_variant(name, options):
        return Variant("mock_jobs:create_job", {"name": name, "events": str(events), **options})

    def run_cases(cases, **config_options):
        mock_cases = {
            case_name: ({name: create_variant(name, options) for name, options in variants.items()}, Workload())
            for case_name, variants in cases.items()
        }
        config_options = {"deadline": time.monotonic() + 120, "process_count": 4} | config_options
        return dict(
            measure_cases(mock_cases, SchedulerConfig(1, 0, sys.executable, **config_options))
        ), events.read_text().splitlines()

    return run_cases


def run_benchmark(*flags, cwd):
    command = [sys.executable, ROOT / "experiments" / "benchmark.py", *flags]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, cwd=cwd).stdout


def create_row(role, median, **metadata):
    return {"role": role, "median": median, "spread": 0, "samples": 3, "framework": "torch", **metadata}


@pytest.mark.parametrize("on_cpu", [True, False])
def test_every_case_has_exactly_one_variant_under_test(on_cpu):
    assert set(QUICK_CASES) <= set(SUITE)
    for case in SUITE.values():
        variants = VARIANT_FACTORIES[case.measure](case, VariantConfig(on_cpu, "bfloat16", ["accelerator"]))
        assert [variant.role for variant in variants.values()].count("ours") == 1
        assert ("cnf_jax, accelerator" in variants) == (case.measure in ("train", "infer"))


@pytest.mark.parametrize(
    ("name", "variants", "expected_suffix"),
    [
        (
            "train/dense-c32",
            [create_row("ours", 1), create_row("peer", 9), create_row("peer", 1.5)],
            "1.50× | ≥ 1.3× | met",
        ),
        (
            "train/sparse-c256",
            [create_row("ours", 1), create_row("extra", 0.1), create_row("peer", 3)],
            "3.00× | ≥ 4× | missed",
        ),
        ("train/dense-c8", [create_row("ours", 1), create_row("peer", 99, framework="jax")], "no peer"),
        ("train/dense-c8", [create_row("ours", 1), create_row("peer", 99, platform="gpu")], "no peer"),
        ("train/dense-c8", [{"role": "ours", "failed": "MemoryError"}], "failed"),
        ("train/dense-c8", [], "skipped"),
        ("compile/dense-c32", [create_row("ours", 3), create_row("baseline", 2)], "1.50× | ≤ 1.3× | missed"),
        ("start/dense-c32", [create_row("extra", 20), create_row("ours", 6)], "≤ 10 s | met"),
        (
            "states/vgg",
            [create_row("ours", 1.1, flops=103), create_row("baseline", 1, flops=100)],
            "1.10× | ≤ 1.13× | met",
        ),
        (
            "states/vgg",
            [create_row("ours", 1.2, flops=103), create_row("baseline", 1, flops=100)],
            "1.20× | ≤ 1.13× | missed",
        ),
        ("states/vgg", [], "skipped"),
    ],
)
def test_summary_row_status(name, variants, expected_suffix):
    case = report.describe_case(SUITE[name], on_cpu=True)
    case["contenders"] = {str(index): variant for index, variant in enumerate(variants)}
    assert f"{expected_suffix} |\n" in report.format_report(
        {"hardware": HARDWARE, "versions": {}, "cases": {name: case}}
    )


def test_peer_is_stopped_only_when_clearly_slower():
    assert is_clearly_slower([2, 2, 2], best_median=1) and is_clearly_slower([9], best_median=1)
    assert not is_clearly_slower([1.4, 1.4, 1.4], best_median=1) and not is_clearly_slower([2], best_median=1)


def test_gpu_suite_has_only_graph_peers_and_runs_the_start_case_last():
    *parallel_names, start_name = GPU_SUITE
    assert group_cases(GPU_SUITE, is_gpu_suite=True) == [parallel_names, [start_name]]
    for name in parallel_names:
        case = GPU_SUITE[name]
        variants = VARIANT_FACTORIES[case.measure](
            case, VariantConfig(False, "bfloat16", ["accelerator"], is_gpu_suite=True)
        )
        assert list(variants) == [
            "cnf_jax",
            "cnf_jax, accelerator",
            "PyTorch bfloat16 compiled",
            "PyTorch bfloat16 graphed",
        ]
        assert case.workload == SUITE.get(name, case).workload


def test_cold_and_warm_starts_have_separate_summary_rows():
    case = report.describe_case(GPU_SUITE["start/dense-c32"], on_cpu=False)
    results = {"hardware": HARDWARE, "versions": {}, "cases": {"start": case}}
    assert report.format_report(results).count("skipped") == 2
    case["contenders"] = {COLD_START: create_row("extra", 25), "second start": create_row("ours", 12)}
    assert "| start, cold cache | 25.0 s |  |  |  | ≤ 30 s | met |" in report.format_report(results)
    assert "| start, warm cache | 12.0 s |  |  |  | ≤ 10 s | missed |" in report.format_report(results)


@pytest.mark.parametrize("path", sorted(ROOT.glob("experiments/results/speed_*.json")), ids=lambda path: path.name)
def test_stored_results_can_be_reported(path):
    results = json.loads(path.read_text())
    assert "| met |" in report.format_report(results)
    for case in results["cases"].values():
        assert Workload.from_json(case["workload"]).to_json().items() >= case["workload"].items()


def test_workers_get_empty_caches(tmp_path, monkeypatch):
    for variable in ("JAX_COMPILATION_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(variable, "user_cache")
    environment = create_environment(tmp_path, process_count=16)
    assert "JAX_COMPILATION_CACHE_DIR" not in environment
    for variable in ("XDG_CACHE_HOME", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"):
        assert Path(environment[variable]).parent == tmp_path


def test_cases_prepare_concurrently_and_autotuning_overlaps_only_torch_compile(run_mock_cases):
    _, events = run_mock_cases(
        {
            "first": {"graphed": {"autotunes": True}, "jax": {"wait_for": "graphed prepared"}},
            "second": {"compiled": {"mode": "compiled", "autotunes": True, "wait_for": "graphed autotune"}},
        }
    )
    assert events.index("jax prepared") < events.index("graphed autotune")
    assert events[-5:] == ["compiled prepared", "graphed sample", "jax sample", "compiled autotune", "compiled sample"]


def test_process_count_limits_preparation(run_mock_cases):
    _, events = run_mock_cases({"first": {"a": {}}, "second": {"b": {}}}, process_count=1)
    assert events == ["a prepare", "a prepared", "b prepare", "b prepared", "a sample", "b sample"]


def test_worker_failure_is_recorded_and_not_fatal(run_mock_cases):
    stages = ("prepare", "autotune", "sample")
    variants = {stage: {"fail_in": stage, "autotunes": True} for stage in stages}
    results, _ = run_mock_cases({"case": variants | {"working": {}}})
    for stage in stages:
        assert results["case"][stage]["failed"] == f"MemoryError: {stage}"
    assert results["case"]["working"]["median"] == 1


@pytest.mark.slow
def test_late_or_hanging_worker_does_not_block_the_others(run_mock_cases):
    cases = {"first": {"late": {"hang_in": "prepare"}, "hanging": {"hang_in": "sample"}}, "second": {"working": {}}}
    results, _ = run_mock_cases(cases, deadline=time.monotonic() + 20, request_timeout=2)
    assert results["first"]["late"]["failed"] == "out of time"
    assert results["first"]["hanging"]["failed"].endswith("timed out after 2 s")
    assert results["second"]["working"]["median"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("job_factory", ["create_training_job", "create_inference_job"])
def test_torch_compile_finishes_without_executing(job_factory):
    torch = pytest.importorskip("torch")
    from torch._dynamo.utils import counters

    from experiments.benchmarks import torch_jobs

    workload = Workload(channels=4, layers=2, connectivity="sparse", size=(2, 2), batch_size=8)
    job = getattr(torch_jobs, job_factory)(workload, "float32", mode="compiled")
    compilation_counts = copy.deepcopy(counters)
    with torch.compiler.set_stance("fail_on_recompile"):
        job.sample()
    assert counters["inductor"] == compilation_counts["inductor"]  # the backward pass was compiled too

    total = torch.zeros(())
    increment = torch_jobs._compile_ahead(lambda: total.add_(1))
    assert total == 0
    assert increment() == 1


@pytest.mark.slow
@pytest.mark.parametrize("measure", ["train", "infer", "start"])
def test_gpu_flag_needs_no_optional_module(measure, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules |= dict.fromkeys({OPTIONAL_MODULES})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    run_benchmark("--gpu", "--quick", f"--measure={measure}", *TINY_FLAGS, cwd=tmp_path)

    variants = json.loads((tmp_path / "benchmark.json").read_text())["cases"][f"{measure}/custom"]["contenders"]
    assert len(variants) == 2
    assert all("median" in variant for variant in variants.values()), variants


@pytest.mark.slow
@pytest.mark.parametrize("doubling", [False, True])
@pytest.mark.parametrize("shape", [(9, 2), (5, 6, 2), (2, 3, 4, 1)])
def test_grouped_and_folded_torch_fabrics_equal_the_masked_one(shape, doubling):
    torch = pytest.importorskip("torch")
    from experiments.torch_fabric import Fabric

    torch.manual_seed(0)
    masked = Fabric(shape, layers=3, channels=5, num_classes=3, connectivity="sparse", doubling=doubling).double()
    grouped = copy.deepcopy(masked).group_edges()
    x = torch.randn(8, shape[-1], *shape[:-1], dtype=torch.float64)
    for model in (masked, grouped):  # after a step, the logits also depend on the gradients and batch statistics
        model(x).square().mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.5).step()

    expected = masked.eval()(x)
    torch.testing.assert_close(grouped.eval()(x), expected)
    torch.testing.assert_close(grouped.fold_norms()(x), expected)
    torch.testing.assert_close(masked.fold_norms()(x), expected)


@pytest.mark.slow
@pytest.mark.parametrize("measure", VARIANT_FACTORIES)
def test_report_includes_every_variant(measure, tmp_path):
    pytest.importorskip("torch")
    tables = run_benchmark(f"--measure={measure}", *TINY_FLAGS, "--output=results/run.json", cwd=tmp_path)

    text = (tmp_path / "results" / "run.json").read_text()
    results = json.loads(text)
    assert results["hardware"].keys() >= HARDWARE.keys()
    assert "jax" in results["versions"]["JAX"] and "torch" in results["versions"]["PyTorch"]
    for name, variant in results["cases"][f"{measure}/custom"]["contenders"].items():
        assert name in tables
        assert variant.keys() >= {"median", "spread"}, variant
    for local_path in (ROOT, tmp_path, sys.executable):
        assert str(local_path) not in text
    assert run_benchmark("--report=results/run.json", cwd=tmp_path) == tables
