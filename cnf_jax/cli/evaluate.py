"""The `cnf-jax evaluate` command."""

from cnf_jax.cli.arguments import COMPONENTS_HELP, MODEL_FLAGS, Arguments, Command, load_model
from cnf_jax.errors import UserError, require_choice
from cnf_jax.runtime.filesystem import as_path

_REPORT_DIRECTORY = "evaluation"
_DATA_KEYS = ("data.name", "data.dir", "data.task", "data.rank", "data.background")
_OVERRIDABLE_KEYS = (*_DATA_KEYS, "evaluate.metrics", "train.precision")


def run_command(arguments: Arguments) -> None:
    flags = arguments.flags
    positional = [flags.workdir, *arguments.positional] if flags.workdir else arguments.positional
    if not positional:
        raise UserError("MODEL is required, as in: cnf-jax evaluate runs/a")
    if len(positional) > 2:
        raise UserError(f"Unexpected argument {positional[2]!r}. Usage: {COMMAND.synopsis}")
    data_directory = as_path(positional[1]) if len(positional) == 2 else None
    require_choice("split", flags.split or "test", ("train", "validation", "test"))

    from cnf_jax.configs.overrides import apply_overrides
    from cnf_jax.reports.evaluation_examples import DIRECTORY_KEYS
    from cnf_jax.reports.evaluation_report import report_evaluation
    from cnf_jax.training.config import parse_config
    from cnf_jax.training.workdir import find_workdir, read_stored_config

    for key in arguments.overrides:
        require_choice("key for evaluation", key, (*_OVERRIDABLE_KEYS, *(f"data.{name}" for name in DIRECTORY_KEYS)))
    trained, workdir = load_model(positional[0], flags), find_workdir(positional[0])
    stored_config = read_stored_config(trained, workdir)
    if not (stored_config or data_directory):
        raise UserError("The model has no stored config that names its data set. Use: cnf-jax evaluate MODEL DIRECTORY")
    report_evaluation(
        trained,
        parse_config(apply_overrides(stored_config, arguments.overrides)),
        arguments.overrides,
        workdir=workdir,
        data_directory=data_directory,
        split=flags.split,
        output_directory=as_path(flags.output or _REPORT_DIRECTORY) if data_directory or flags.output else None,
        overlays_path=as_path(flags.overlays) if flags.overlays else None,
    )


COMMAND = Command(
    description="Score a stored model, on its data set or on a directory with targets, and print the scores as JSON.",
    synopsis="cnf-jax evaluate MODEL [DIRECTORY] [--output=DIRECTORY] [--split=SPLIT] [--overlays=FILE]",
    flags={
        "workdir": "An alternative to MODEL, which is a workdir, a model file or the name of a shipped model.",
        "output": "The directory for the report: the scores per class or value, the examples by their error, and the "
        "confusion matrix or the predicted against the true values. For masks of medical volumes, also the scores per "
        f"case. Default with DIRECTORY: {_REPORT_DIRECTORY}.",
        "split": "train, validation or test. Default: test.",
        "overlays": "Write a PNG of the first images or volumes, with their true and predicted targets.",
        **MODEL_FLAGS,
        "config": f"{COMPONENTS_HELP} --config.KEY can set {', '.join(_OVERRIDABLE_KEYS)}, "
        "and the keys under data that locate the targets.",
    },
    examples="""
        cnf-jax evaluate runs/a
        cnf-jax evaluate runs/photos more_photos/ --output=report
        cnf-jax evaluate runs/a --config.data.dir=~/data/mnist --config.evaluate.metrics=per_class,auc
        cnf-jax evaluate runs/faces --split=validation --overlays=faces.png
    """,
    run=run_command,
    max_positional_count=2,
)
