"""The `cnf-jax summary` command."""

import re

from cnf_jax.cli.arguments import Arguments, Command, load_config, reject_overrides
from cnf_jax.errors import UserError


def run_command(arguments: Arguments) -> None:
    if not (arguments.flags.config or arguments.positional):
        raise UserError("--config or MODEL is required, as in: cnf-jax summary --config=mnist_dense")
    if arguments.positional:
        reject_overrides(arguments)
    shape_text = arguments.flags.input_shape
    if shape_text and not re.fullmatch(r"\d{1,9}([,x×]\d{1,9})+", shape_text):
        raise UserError(f"--input_shape must be the size and the channels, as in 32,32,3, not {shape_text!r}.")
    input_shape = tuple(map(int, re.findall(r"\d+", shape_text or "")))

    from cnf_jax.inference.model_spec import ModelSpec
    from cnf_jax.models.summary import summarize
    from cnf_jax.training.config import get_explicit_values, parse_config
    from cnf_jax.training.experiment import create_spec_from_metadata, prepare_experiment
    from cnf_jax.zoo.serialization import load

    model_spec: ModelSpec
    config = load_config(arguments) if arguments.flags.config else None
    if arguments.positional:
        model_spec = load(arguments.positional[0])
    elif (parsed_config := parse_config(config)).infer or parsed_config.init_from:
        model_spec = prepare_experiment(parsed_config, get_explicit_values(config, parsed_config)).model_spec
    else:
        model_spec = create_spec_from_metadata(parsed_config)
    print(summarize(model_spec.model, input_shape or model_spec.input_shape))


COMMAND = Command(
    description="Count a model's parameters, multiply-adds, activations and paths, without allocating it.",
    synopsis="cnf-jax summary (--config=CONFIG [--config.KEY=VALUE ...] | MODEL) [--input_shape=SHAPE]",
    flags={
        "config": "A name from `cnf-jax list`, or a Python file. With MODEL, it only registers its components.",
        "input_shape": "The size and channels of one example, instead of the data set's.",
    },
    examples="""
        cnf-jax summary --config=cifar10_dense:paper
        cnf-jax summary --config=mnist_sparse --config.model.doubling=true --input_shape=16,64,64,1
        cnf-jax summary runs/a
    """,
    run=run_command,
    max_positional_count=1,
)
