"""The `cnf-jax train` command."""

import itertools
import re
import shlex

from cnf_jax.cli.arguments import CONFIG_HELP, Arguments, Command, load_config
from cnf_jax.errors import UserError
from cnf_jax.runtime.signals import report_interruption

_NEXT_STEPS = """
What to try next:
  cnf-jax evaluate {workdir}
  cnf-jax train --config=quickstart --workdir=runs/sparse --config.model.connectivity=sparse
  cnf-jax train --config=mnist_dense --workdir=runs/mnist
  cnf-jax summary --config=cifar10_dense:paper"""


@report_interruption()
def run_command(arguments: Arguments) -> None:
    if not (arguments.flags.config and arguments.flags.workdir):
        raise UserError(
            "--config and --workdir are required, as in: cnf-jax train --config=quickstart --workdir=runs/a"
        )
    config = load_config(arguments)

    from cnf_jax.training.progress import log_message
    from cnf_jax.training.resume_validation import RunMismatchError
    from cnf_jax.training.run import train

    try:
        train(config, arguments.flags.workdir)
    except RunMismatchError as error:
        advice = "Undo that to resume, or use a new workdir. To start a new run from its model and weights:"
        raise UserError(f"{error.difference} {advice}\n  {_format_fine_tuning_command(arguments)}") from error
    if arguments.flags.config == "quickstart":
        log_message(_NEXT_STEPS.format(workdir=shlex.quote(arguments.flags.workdir)))


def _format_fine_tuning_command(arguments: Arguments) -> str:
    """Returns a command that fine-tunes the model in `--workdir`, in an unused workdir.

    It omits the overrides that determine weight shapes, so those keys are inherited from `init_from`.
    """
    from cnf_jax.runtime.filesystem import as_location
    from cnf_jax.training.fine_tuning import RUNTIME_MODEL_KEYS

    flags, workdir = arguments.flags, as_location(arguments.flags.workdir)
    workdir = workdir if workdir.name not in ("", "..") else workdir.resolve()
    is_bucket_root = re.fullmatch(r"\w+://[^/]+", str(workdir))  # a numeric suffix would name another bucket
    stem = workdir / "run" if is_bucket_root else workdir
    new_workdir = next(path for index in itertools.count(2) if not (path := as_location(f"{stem}_{index}")).exists())
    override_flags = [
        f"--config.{key}={text}"
        for key, text in (arguments.overrides | {"init_from": str(workdir)}).items()
        if not key.startswith("model.") or key in (*RUNTIME_MODEL_KEYS, "model.task")
    ]
    return shlex.join(["cnf-jax", "train", f"--config={flags.config}", f"--workdir={new_workdir}", *override_flags])


COMMAND = Command(
    description="Train a model and score it. The same command resumes a stopped run.",
    synopsis="cnf-jax train --config=CONFIG --workdir=DIRECTORY [--config.KEY=VALUE ...]",
    flags={
        "config": CONFIG_HELP,
        "workdir": "The directory for the logs, checkpoints, model and result. It may be in a bucket: gs://...",
    },
    examples="""
        cnf-jax train --config=quickstart --workdir=runs/quickstart
        cnf-jax train --config=mnist_dense --workdir=runs/a --config.model.layers=4 --config.model.channels=16
        cnf-jax train --config=cifar10_dense:paper --workdir=runs/b --config.data.dir=~/data/cifar10
    """,
    run=run_command,
)
