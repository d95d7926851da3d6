"""Trains `custom` and hand-designed peers on the same files and cores, one after the other, and compares them.

    python -m venv .venv-peers && .venv-peers/bin/pip install -r experiments/peers/requirements.txt
    python experiments/benchmark_datasets.py camvid hippocampus bccd --data=DATA --peer-python=.venv-peers/bin/python

DATA has a subdirectory per data set; `scenes` is generated. Each case writes NAME.json and NAME.png to `--output`.
Times run from the start of a process to the end of its training, with an empty compilation cache. Without
`--peer-python`, only `custom` runs. Flags such as --config.train.steps=20 are forwarded to `cnf-jax train`.
"""

import argparse
import json
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs without installing the package

from experiments.benchmarks.report import Record, describe_processor, save_results
from experiments.comparisons.cases import CASES, Case
from experiments.comparisons.latency import measure_latencies
from experiments.comparisons.report import format_report, render_curves
from experiments.comparisons.runs import ONNX_FILE, run_custom, run_peer
from experiments.processes import parse_flags_with_overrides, reset_directory


def measure_custom(case: Case, data_directory: Path, scratch: Path, flags: argparse.Namespace) -> Record:
    runs = []
    for seed in range(flags.seeds):
        os.environ["XDG_CACHE_HOME"] = str(scratch / f"cache_{seed}")
        runs.append(run_custom(case, data_directory, scratch / f"custom_{seed}", seed, flags.overrides))
    return {"name": "custom", "runs": runs}


def measure_case(name: str, case: Case, flags: argparse.Namespace) -> Record:
    scratch = reset_directory(flags.scratch / name)
    data_directory = scratch / "data" if case.write_data else flags.data / (case.data_name or name)
    if case.write_data:
        case.write_data(data_directory)
    models = {"custom": measure_custom(case, data_directory, scratch, flags)}
    for peer in case.peers if flags.peer_python else ():
        peer, key = peer._replace(seconds=flags.peer_seconds or peer.seconds), peer.key
        if flags.peers and key not in flags.peers:
            continue
        runs = [
            run_peer(case, peer, flags.peer_python, data_directory, scratch / f"{key}_{seed}", seed)
            for seed in range(min(peer.seed_count, flags.seeds))
        ]
        models[key] = {"name": peer.name, "runs": runs}
    onnx_paths = {key: path for key in models if (path := scratch / f"{key}_0" / ONNX_FILE).exists()}
    for key, seconds in measure_latencies(onnx_paths).items():
        models[key]["onnx_seconds"] = seconds
    return {"hardware": describe_processor(), "metric": case.metric_name, "models": list(models.values())}


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", choices=CASES)
    parser.add_argument("--data", type=lambda text: Path(text).resolve(), default="data")
    parser.add_argument("--peer-python", help="the interpreter of the peers' environment")
    peer_keys = sorted({peer.key for case in CASES.values() for peer in case.peers})
    parser.add_argument("--peers", nargs="+", choices=peer_keys, help="run only these of a case's peers")
    parser.add_argument("--peer-seconds", type=float, help="replaces each peer's training time")
    parser.add_argument("--seeds", type=int, default=3, help="the number of runs of `custom`")
    parser.add_argument("--scratch", type=lambda text: Path(text).resolve(), default="runs/datasets")
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("results") / "datasets")
    parser.add_argument("--report", action="store_true", help="only report the results that are in --output")
    return parse_flags_with_overrides(parser)


if __name__ == "__main__":
    flags = parse_flags()
    os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")))
    for name in flags.names:
        path = flags.output / f"{name}.json"
        if not flags.report:
            save_results(measure_case(name, CASES[name], flags), path)
        results = json.loads(path.read_text())
        if any(run["curve"] for model in results["models"] for run in model["runs"]):
            path.with_suffix(".png").write_bytes(render_curves(name, results))
        print(format_report(name, results), end="\n\n")
