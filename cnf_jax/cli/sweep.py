"""The `cnf-jax sweep` command."""

from collections.abc import Sequence
from typing import Any

from cnf_jax.cli.arguments import CONFIG_HELP, Arguments, Command
from cnf_jax.errors import UserError

LAUNCH_FLAGS = {
    "jobs": "The number of concurrent runs. Default: one per GPU, or one on a CPU, where several split the cores.",
    "slurm": "Submit the runs to Slurm, with a submitit option such as partition=gpu or time=240. Repeatable.",
}


def run_command(arguments: Arguments) -> None:
    flags = arguments.flags
    if not (flags.config and flags.workdir and flags.sweep):
        example = "cnf-jax sweep --config=quickstart --workdir=runs/s --sweep model.layers=2,4"
        raise UserError(f"--config, --workdir and --sweep are required, as in: {example}")
    grid = _parse_assignments("sweep", flags.sweep, "model.layers=2,4,8")

    from cnf_jax.sweeps.run import sweep

    sweep(flags.config, flags.workdir, grid, overrides=arguments.overrides, **parse_launch_flags(arguments))


def parse_launch_flags(arguments: Arguments) -> dict[str, Any]:
    """Converts the flags `--jobs` and `--slurm` to keyword arguments of `sweep`."""
    flags = arguments.flags
    options = _parse_assignments("slurm", flags.slurm or (), "partition=gpu")
    slurm = {key.replace("-", "_"): [text] if key == "setup" else _parse_scalar(text) for key, text in options.items()}
    return {"jobs": _parse_scalar(flags.jobs) if flags.jobs else None, "slurm": slurm or None}


def _parse_assignments(flag: str, assignments: Sequence[str], example: str) -> dict[str, str]:
    values = {}
    for assignment in assignments:
        key, separator, text = (part.strip() for part in assignment.partition("="))
        if not (key and separator):
            raise UserError(f"--{flag} expects KEY=VALUE, as in --{flag} {example}, not {assignment!r}.")
        if key in values:
            raise UserError(f"--{flag} sets {key} twice. Remove one of the two.")
        values[key] = text
    return values


def _parse_scalar(text: str) -> Any:
    return int(text) if text.isdecimal() else {"true": True, "false": False}.get(text.lower(), text)


COMMAND = Command(
    description="Train a grid of config values and compare the runs. The same command resumes or extends it.",
    synopsis="cnf-jax sweep --config=CONFIG --workdir=DIRECTORY --sweep KEY=A,B,... [--config.KEY=VALUE ...]",
    flags={
        "config": CONFIG_HELP,
        "workdir": "The directory for the tables and figures, with one subdirectory per run.",
        "sweep": "A config key and its values, with tuples in brackets. Repeat it for each key.",
        **LAUNCH_FLAGS,
    },
    examples="""
        cnf-jax sweep --config=mnist_dense --workdir=runs/s --sweep model.layers=2,4,8 --sweep model.channels=8,16
        cnf-jax sweep --config=quickstart --workdir=runs/t --sweep 'model.channels=(4,8,8,8),(8,8,16,16)' --jobs=2
        cnf-jax sweep --config=cifar10_gpu --workdir=runs/u --sweep seed=0,1,2 --slurm partition=gpu
    """,
    run=run_command,
    repeatable_flags=("sweep", "slurm"),
)
