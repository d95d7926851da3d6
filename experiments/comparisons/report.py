"""Formats the results of one case as a table, and draws its validation score against time."""

from cnf_jax.plots.output import create_figure, render_figure
from experiments.benchmarks.report import Record, format_table


def format_time_to_score(run: Record, metric_name: str, score: float) -> str:
    """Returns the time of the first validation of `run` that reached `score`. Scores of patches do not count."""
    curve = [(run["seconds"], run["validation"][metric_name])] if run.get("is_curve_on_patches") else run["curve"]
    return next((f"{seconds:.0f} s" for seconds, value in curve if value >= score), "never")


def format_report(name: str, results: Record) -> str:
    metric_name, rows, (custom, *peers) = results["metric"], [], results["models"]
    peer_score = peers[0]["runs"][0].get("validation", {}).get(metric_name) if peers else None
    for model in results["models"]:
        latency = f"{1000 * model['onnx_seconds']:.2f} ms" if "onnx_seconds" in model else ""
        for seed, run in enumerate(model["runs"]):
            scores = (f"{run[split][metric_name]:.3f}" if run.get(split) else "" for split in ("validation", "test"))
            time_to_score = format_time_to_score(run, metric_name, peer_score) if peer_score and model is custom else ""
            parameters = f"{run['parameters']:,}" if run["parameters"] else ""
            rows.append(
                [model["name"], str(seed), parameters, *scores, f"{run['seconds']:.0f} s", time_to_score, latency]
            )
    header = ["model", "seed", "parameters", "validation", "test", "training", "to the peer's score", "ONNX"]
    hardware = results["hardware"]
    return f"{name}: {metric_name}. {hardware['cpu']}, {hardware['cores']} cores.\n\n{format_table(header, rows)}"


def render_curves(name: str, results: Record) -> bytes:
    figure = create_figure(6, 3.5)
    axes = figure.add_subplot(title=name, xlabel="seconds", ylabel=f"validation {results['metric']}")
    for index, model in enumerate(results["models"]):
        for seed, run in enumerate(run for run in model["runs"] if run["curve"]):
            label = None if seed else model["name"] + ", on patches" * run.get("is_curve_on_patches", False)
            axes.plot(*zip(*run["curve"], strict=True), f"C{index}", linewidth=1, label=label)
            if run.get("is_curve_on_patches"):
                final_label = None if seed else f"{model['name']}, on whole images"
                axes.plot(run["seconds"], run["validation"][results["metric"]], f"oC{index}", label=final_label)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.legend()
    return render_figure(figure, "png", 100)
