"""Declares and parses the arguments of a command. Each parse uses its own absl `FlagValues`, so no flag is global."""

import textwrap
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from absl import flags

from cnf_jax.configs.registry import get_config
from cnf_jax.errors import UserError, create_unknown_name_error

if TYPE_CHECKING:
    from cnf_jax.inference.trained_model import TrainedModel

CONFIG_HELP = "A name from `cnf-jax list`, or a Python file. Add :paper for the paper's recipe."
COMPONENTS_HELP = "A config file that registers the model's custom components, such as its task."
MODEL_FLAGS = {"exit": "Use the early exit after this many layers.", "config": COMPONENTS_HELP}
_OVERRIDE_PREFIX, _NEGATED_OVERRIDE_PREFIX = "--config.", "--noconfig."


class Arguments(NamedTuple):
    flags: flags.FlagValues
    positional: list[str]
    overrides: dict[str, str]  # from --config.KEY=VALUE


class Command(NamedTuple):
    description: str
    synopsis: str
    examples: str
    run: Callable[[Arguments], None]
    flags: dict[str, str]  # the help text by flag name
    max_positional_count: int = 0
    repeatable_flags: tuple[str, ...] = ()  # the flags whose values are lists
    boolean_flags: tuple[str, ...] = ()  # the flags that take no value


def parse_arguments(command: Command, argv: list[str]) -> Arguments:
    overrides, remaining_argv = _extract_overrides(argv)
    values = flags.FlagValues()
    values.set_gnu_getopt()
    for name, help_text in command.flags.items():
        define: Callable[..., Any] = flags.DEFINE_boolean if name in command.boolean_flags else flags.DEFINE_string
        define = flags.DEFINE_multi_string if name in command.repeatable_flags else define
        define(name, None, help_text, flag_values=values)
    try:
        _, *positional = values(["cnf-jax", *remaining_argv])
    except flags.UnrecognizedFlagError as error:
        valid_flags = [f"--{name}" for name in ("help", *values)]
        advice = "A config key is set with --config.KEY=VALUE."
        raise create_unknown_name_error("flag", f"--{error.flagname}", valid_flags, advice) from error
    except flags.Error as error:
        raise UserError(f"{error}. Usage: {command.synopsis}") from error
    if unexpected := positional[command.max_positional_count :]:
        raise UserError(f"Unexpected argument {unexpected[0]!r}. Usage: {command.synopsis}")
    return Arguments(values, positional, overrides)


def format_help(command: Command) -> str:
    flag_lines = "\n".join(
        textwrap.fill(help_text, 100, initial_indent=f"  --{name:<14}", subsequent_indent=" " * 18)
        for name, help_text in command.flags.items()
    )
    examples = textwrap.indent(textwrap.dedent(command.examples).strip(), "  ")
    return f"{command.description}\n\nusage: {command.synopsis}\n\n{flag_lines}\n\nexamples:\n{examples}"


def reject_overrides(arguments: Arguments) -> None:
    for key in arguments.overrides:
        raise UserError(f"The config of a stored model cannot be changed. Remove --config.{key}.")


def load_config(arguments: Arguments) -> dict[str, Any]:
    """Returns the config that `--config` names, with the overrides applied."""
    from cnf_jax.configs.overrides import apply_overrides

    return apply_overrides(get_config(arguments.flags.config), arguments.overrides)


def register_components(flags: flags.FlagValues) -> None:
    """Executes the `--config` file, if there is one, which registers its models, tasks and other components."""
    if flags.config:
        get_config(flags.config)


def load_model(source: str, flags: flags.FlagValues) -> "TrainedModel":
    """Loads the model `source`, and applies the `MODEL_FLAGS` in `flags`."""
    from cnf_jax.zoo.serialization import load

    register_components(flags)
    trained = load(source)
    return trained.at_exit(int(flags.exit) if flags.exit.isdecimal() else flags.exit) if flags.exit else trained


def _extract_overrides(argv: list[str]) -> tuple[dict[str, str], list[str]]:
    """Returns the config overrides in `argv`, and its other arguments.

    It accepts all forms of absl: `--config.a=1`, `--config.a 1`, and for a boolean `--config.a` and `--noconfig.a`.
    """
    overrides, remaining_argv, stack = {}, [], argv[::-1]
    while stack:
        argument = stack.pop()
        if argument.startswith(_NEGATED_OVERRIDE_PREFIX):
            overrides[argument.removeprefix(_NEGATED_OVERRIDE_PREFIX)] = "false"
        elif argument.startswith(_OVERRIDE_PREFIX):
            key, separator, text = argument.removeprefix(_OVERRIDE_PREFIX).partition("=")
            has_separate_value = stack and not stack[-1].startswith("--")
            overrides[key] = text if separator else stack.pop() if has_separate_value else "true"
        else:
            remaining_argv.append(argument)
    return overrides, remaining_argv
