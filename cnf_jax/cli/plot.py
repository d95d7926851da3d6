"""The `cnf-jax plot` command."""

import sys

from cnf_jax.cli.arguments import COMPONENTS_HELP, Arguments, Command, register_components
from cnf_jax.errors import UserError, require_choice


def run_command(arguments: Arguments) -> None:
    flags, models = arguments.flags, arguments.positional
    if not models:
        raise UserError("MODEL is required, as in: cnf-jax plot runs/a")
    for key in arguments.overrides:
        require_choice("key for plotting", key, ("data.dir",))

    from cnf_jax.reports.run_plots import plot, plot_comparison

    register_components(flags)
    formats = (flags.format or "").strip(" ,.") or "png,svg"
    if len(models) > 1:
        if flags.only or flags.split or arguments.overrides:
            raise UserError("A comparison of several models takes no --only, --split or --config.KEY. Remove them.")
        import pandas

        rows, paths = plot_comparison(models, flags.output, formats)
        print(pandas.DataFrame(rows).to_string(index=False, float_format="{:.4g}".format), *paths, sep="\n")
        return
    data_dir = arguments.overrides.get("data.dir")
    plots = plot(models[0], flags.output, formats=formats, only=flags.only or (), data_dir=data_dir, split=flags.split)
    for path in plots.files:
        print(path)
    for name, reason in plots.left_out.items():
        print(f"Skipped {name!r}. {reason}", file=sys.stderr)
    if not plots.files:
        raise UserError("Every figure was skipped, for the reasons above.")


COMMAND = Command(
    description="Plot a model's edges, learning curves and errors; or for several models, score against latency.",
    synopsis="cnf-jax plot MODEL... [--output=DIRECTORY] [--format=png,svg] [--only=FIGURES] "
    "[--config.data.dir=DIRECTORY]",
    flags={
        "output": "The output directory. Default: plots in the workdir, or else NAME_plots in the current directory.",
        "format": "Any of png, svg and pdf. Default: png,svg.",
        "only": "Any of fabric, curves, strengths, slices (of volumes) and confusion, which for regression is the "
        "predicted against the true values. Only slices and confusion read the data, and they never download it.",
        "split": "The split for slices and confusion: train, validation or test. Default: test, if the run was tested.",
        "config": f"{COMPONENTS_HELP} --config.KEY can set only data.dir.",
    },
    examples="""
        cnf-jax plot runs/a
        cnf-jax plot runs/a --only=fabric --format=svg --output=figures
        cnf-jax plot runs/a runs/pruned
        cnf-jax plot model.safetensors --config.data.dir=~/data/cifar10
    """,
    run=run_command,
    max_positional_count=sys.maxsize,
)
