"""Builds the JSON results of the benchmark, and formats Markdown tables from that JSON alone."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cnf_jax.sweeps.slots import get_processor_name, list_usable_cores
from experiments.benchmarks.cases import COLD_START, OUT_OF_TIME, SPEED_MEASURES, Case

Record = dict[str, Any]

UNITS = {"compile": ("s", 1), "start": ("s", 1), "memory": ("MiB", 2**-20)}  # by measure: unit and scale factor
LEGEND = (
    "For `train` and `infer`, the ratio is the speedup over the fastest peer; otherwise it is the cost relative to the"
    " reference. Values are medians, and the spread is the interquartile range. The fraction of peak FLOP/s counts"
    " only the model's multiply-adds. The target for `states` is the ratio of the multiply-adds, plus 0.1."
)


def describe_processor() -> Record:
    return {"cpu": get_processor_name(), "cores": len(list_usable_cores())}


def describe_hardware(matmul_results: dict[str, Record]) -> Record:
    jax_result = matmul_results["JAX"]
    rows = [row for row in matmul_results.values() if "best" in row and _is_on_device(row, jax_result)]
    device = {key: jax_result[key] for key in ("platform", "devices", "dtype")}
    return describe_processor() | device | {"peak_flops": max(row["flops"] / row["best"] for row in rows)}


def describe_case(case: Case, on_cpu: bool) -> Record:
    """Returns the initial record of `case`. "contenders" gets each variant's result, and stays empty if skipped."""
    unit = "bytes" if case.measure == "memory" else "seconds"
    targets = {"target": case.get_target(on_cpu)} | ({"cold_target": case.cold_target} if case.cold_target else {})
    return {"measure": case.measure, "workload": case.workload.to_json(), "unit": unit, **targets, "contenders": {}}


def save_results(results: Record, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{path.name}.partial")
    temporary_path.write_text(json.dumps(results, indent=2) + "\n")
    temporary_path.replace(path)


def format_report(results: Record) -> str:
    hardware, cases = results["hardware"], results["cases"]
    machine = f"{hardware['cpu']}, {hardware['cores']} cores"
    if hardware["platform"] != "cpu":
        machine = f"{len(hardware['devices'])} × {hardware['devices'][0]}; {machine}"
    version_groups = filter(None, results["versions"].values())
    software = "; ".join(", ".join(map(" ".join, versions.items())) for versions in version_groups)
    heading = f"{machine}; matrix products peak at {hardware['peak_flops'] / 1e12:,.2f} TFLOP/s. {software}."
    summary_table = format_table(
        ["case", "cnf_jax", "reference", "reference median", "ratio", "target", "status"],
        [[name, *_format_summary_row(case, hardware)] for name, case in _split_start_cases(cases)],
    )
    detail_table = format_table(
        ["case", "variant", "median", "spread", "samples", "preparation", "first call", "ratio", "of peak", "note"],
        [[name, *row] for name, case in cases.items() for row in _format_detail_rows(case, hardware)],
    )
    return "\n\n".join([heading, summary_table, LEGEND, detail_table])


def format_medians(case: Record) -> str:
    return "; ".join(
        f"{name} {_format_value(case, row['median']) if 'median' in row else 'failed'}"
        for name, row in case["contenders"].items()
    )


def _split_start_cases(cases: dict[str, Record]) -> Iterator[tuple[str, Record]]:
    """Yields one case per summary row. A case with a `cold_target` has two rows."""
    for name, case in cases.items():
        if "cold_target" not in case:
            yield name, case
            continue
        cold_rows = {key: row | {"role": "ours"} for key, row in case["contenders"].items() if key == COLD_START}
        yield f"{name}, cold cache", case | {"target": case["cold_target"], "contenders": cold_rows}
        yield f"{name}, warm cache", case


def _format_summary_row(case: Record, hardware: Record) -> list[str]:
    measure, target, reference = case["measure"], _compute_target(case), _find_reference(case, hardware)
    is_minimum = measure in SPEED_MEASURES
    target_text = f"{'≥' if is_minimum else '≤'} {target:.3g}{' s' if measure == 'start' else '×'}" if target else ""
    row: Record = next((row for row in case["contenders"].values() if row["role"] == "ours"), {"failed": OUT_OF_TIME})
    if "median" not in row:
        return ["", "", "", "", target_text, "skipped" if row["failed"] == OUT_OF_TIME else "failed"]
    if measure == "start":
        score, comparison = row["median"], ["", "", ""]
    elif reference:
        score = _compute_ratio(case, row, reference)
        comparison = [reference, _format_value(case, case["contenders"][reference]["median"]), f"{score:.2f}×"]
    else:
        return [_format_value(case, row["median"]), "", "", "", target_text, "no peer"]
    status = "" if not target else "met" if (score >= target if is_minimum else score <= target) else "missed"
    return [_format_value(case, row["median"]), *comparison, target_text, status]


def _format_detail_rows(case: Record, hardware: Record) -> Iterator[list[str]]:
    rows, reference = case["contenders"], _find_reference(case, hardware)
    flops = next((row["flops"] for row in rows.values() if row.get("flops")), None)
    for name, row in rows.items():
        note = row.get("failed") or ("" if _is_on_device(row, hardware) else f"on the {row['platform']}")
        if "median" not in row:
            yield [name, *[""] * 7, note]
            continue
        yield [
            name,
            _format_value(case, row["median"]),
            _format_value(case, row["spread"]) if row["samples"] > 1 else "",
            str(row["samples"]),
            f"{row['prepare_s'] + row.get('autotune_s', 0):.1f} s" if "prepare_s" in row else "",
            f"{row['first_call_s']:.1f} s" if "first_call_s" in row else "",
            f"{_compute_ratio(case, row, reference):.2f}×" if reference else "",
            f"{(row.get('flops') or flops) / row['median'] / hardware['peak_flops']:.1%}" if flops else "",
            note,
        ]


def _compute_target(case: Record) -> float | None:
    if case["measure"] != "states":
        return case["target"]
    flops = {row["role"]: row["flops"] for row in case["contenders"].values() if "flops" in row}
    return flops["ours"] / flops["baseline"] + case["target"] if len(flops) == 2 else None


def _find_reference(case: Record, hardware: Record) -> str | None:
    """Returns the name of the best peer or baseline on the same platform, or None if there is only plain JAX."""
    candidates = {
        name: row
        for name, row in case["contenders"].items()
        if row["role"] in ("peer", "baseline") and row.get("median") and _is_on_device(row, hardware)
    }
    if not any(row["role"] == "baseline" or row["framework"] == "torch" for row in candidates.values()):
        return None
    return min(candidates, key=lambda name: candidates[name]["median"])


def _is_on_device(row: Record, hardware: Record) -> bool:
    return row.get("platform", hardware["platform"]) == hardware["platform"]


def _compute_ratio(case: Record, row: Record, reference: str) -> float:
    relative_cost = row["median"] / case["contenders"][reference]["median"]
    return 1 / relative_cost if case["measure"] in SPEED_MEASURES else relative_cost


def _format_value(case: Record, value: float) -> str:
    unit, factor = UNITS.get(case["measure"], ("ms", 1000))
    value *= factor
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def format_table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cell.replace('|', '/') for cell in line)} |" for line in lines)
