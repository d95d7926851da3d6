"""Dispatches to a command, and converts expected exceptions to a short message and an exit status."""

import os
import sys
from collections.abc import Sequence

from cnf_jax import __version__
from cnf_jax.cli import evaluate, export, list_command, plot, predict, prune, summary, sweep, train
from cnf_jax.cli.arguments import Command, format_help, parse_arguments
from cnf_jax.errors import UserError, require_choice

COMMANDS: dict[str, Command] = {
    "train": train.COMMAND,
    "evaluate": evaluate.COMMAND,
    "predict": predict.COMMAND,
    "sweep": sweep.COMMAND,
    "summary": summary.COMMAND,
    "prune": prune.COMMAND,
    "plot": plot.COMMAND,
    "export": export.COMMAND,
    "list": list_command.COMMAND,
}
_HELP_FLAGS = {"-h", "-help", "--help", "--helpshort", "--helpfull"}
_OVERVIEW = """Convolutional Neural Fabrics in JAX.

usage: cnf-jax COMMAND [flags]

{commands}

examples:
  cnf-jax train --config=quickstart --workdir=runs/quickstart
  cnf-jax evaluate runs/quickstart
  cnf-jax summary --config=cifar10_dense:paper
  cnf-jax train --help"""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command in `argv`, by default the arguments of the process, and returns its exit status."""
    try:
        _dispatch_command(list(sys.argv[1:] if argv is None else argv))
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # the reading process, such as `head`, has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        print(f"error: {error}. Check the path, its permissions and the free space.", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interruption:
        print(str(interruption) or "Stopped.", file=sys.stderr)
        return 130
    return 0


def _dispatch_command(argv: list[str]) -> None:
    if argv[:1] == ["help"]:
        argv = [*argv[1:], "--help"]
    if not argv or argv[0] in _HELP_FLAGS:
        command_lines = [f"  {name:<10}{command.description}" for name, command in COMMANDS.items()]
        print(_OVERVIEW.format(commands="\n".join(command_lines)))
        return
    if argv[0] == "--version":
        print(f"cnf_jax {__version__}")
        return
    name, *command_argv = argv
    require_choice("command", name, COMMANDS)
    if _HELP_FLAGS.intersection(command_argv):
        print(format_help(COMMANDS[name]))
    else:
        COMMANDS[name].run(parse_arguments(COMMANDS[name], command_argv))
