"""The `cnf-jax prune` command."""

import shlex
from typing import Any

from cnf_jax.cli.arguments import COMPONENTS_HELP, Arguments, Command, register_components
from cnf_jax.errors import UserError

_BUDGET_FLAGS = ("keep", "multiply-adds", "parameters", "path")


def run_command(arguments: Arguments) -> None:
    flags = arguments.flags
    texts = {name.replace("-", "_"): flags[name].value for name in _BUDGET_FLAGS}
    budgets = {kind: _parse_amount(text) for kind, text in texts.items() if text is not None}
    if not (arguments.positional and flags.workdir and len(budgets) == 1):
        raise UserError("Pass MODEL, one budget and --workdir: cnf-jax prune runs/a --keep=0.33 --workdir=runs/b")
    model = arguments.positional[0]

    from flax.traverse_util import unflatten_dict

    from cnf_jax import hosts
    from cnf_jax.configs.overrides import apply_overrides
    from cnf_jax.pruning.pipeline import create_fine_tuning_config, prune
    from cnf_jax.training.config import flatten_config
    from cnf_jax.training.progress import log_message
    from cnf_jax.zoo.serialization import load

    hosts.join()  # before the model is loaded onto a device
    register_components(flags)
    loaded = load(model)
    # The values in the fine-tuning config determine the types that the overrides are parsed as.
    values = flatten_config(apply_overrides(create_fine_tuning_config(model, loaded), arguments.overrides))
    overrides = unflatten_dict({key: values[key] for key in arguments.overrides}, sep=".")
    prune(model, flags.workdir, by=flags.by, config=overrides, loaded=loaded, **budgets)
    log_message(f"To compare score and latency: {shlex.join(['cnf-jax', 'plot', model, flags.workdir])}")


def _parse_amount(text: str) -> Any:
    """Parses a number or a percentage up to 100%. Other text is returned as a string, which `prune` validates."""
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        return text.lower()
    if text.endswith("%"):
        return number / 100 if number <= 100 else text  # 300% must not be read as a count of 3
    return int(number) if number.is_integer() else number


COMMAND = Command(
    description="Prune a trained fabric to a budget, and fine-tune it. The same command resumes.",
    synopsis="cnf-jax prune MODEL (--keep=X | --multiply-adds=X | --parameters=X | --path=RANK) --workdir=DIRECTORY "
    "[--by=CRITERION] [--config.KEY=VALUE ...]",
    flags={
        "keep": "The edges to keep: a fraction such as 0.33 or 33%, a count above 1, or `mean` for the edges above "
        "the mean strength, which is the paper's rule.",
        "multiply-adds": "The multiply-adds to keep: a fraction of the model's, or a count. Use this budget for speed.",
        "parameters": "The parameters to keep: a fraction of the model's, or a count.",
        "path": "Keep only the path of this rank, which is an ordinary CNN. 1 is the strongest.",
        "by": "How edges are scored: importance, penalty, strength or random.",
        "workdir": "The directory for the pruned model and its fine-tuning.",
        "config": f"{COMPONENTS_HELP} --config.KEY overrides the fine-tuning config, "
        "which defaults to the model's training config.",
    },
    examples="""
        cnf-jax prune runs/a --keep=0.33 --workdir=runs/third
        cnf-jax prune runs/a --multiply-adds=0.25 --workdir=runs/fast --config.train.epochs=4
        cnf-jax prune runs/a --path=1 --workdir=runs/chain
    """,
    run=run_command,
    max_positional_count=1,
)
