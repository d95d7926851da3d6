"""The `cnf-jax list` command."""

import cnf_jax
from cnf_jax.cli.arguments import Arguments, Command, register_components
from cnf_jax.errors import require_choice


def run_command(arguments: Arguments) -> None:
    from cnf_jax.data.registry import DATASETS
    from cnf_jax.fabric.rules import EDGES, NODES
    from cnf_jax.tasks.registry import LOSSES, METRICS, TASKS
    from cnf_jax.training.optimizers import OPTIMIZERS

    register_components(arguments.flags)
    names_by_kind = {
        "configs": cnf_jax.list_configs(),
        "models": cnf_jax.list_models(),
        "pretrained": cnf_jax.list_pretrained(),
        "datasets": DATASETS.list_names(),
        "tasks": TASKS.list_names(),
        "nodes": NODES.list_names(),
        "edges": EDGES.list_names(),
        "losses": LOSSES.list_names(),
        "metrics": METRICS.list_names(),
        "optimizers": OPTIMIZERS.list_names(),
    }
    for kind in arguments.positional or names_by_kind:
        require_choice("listing", kind, names_by_kind)
        print(f"{kind:<12}{', '.join(names_by_kind[kind]) or 'none'}")


COMMAND = Command(
    description="List the names of the configs, models, data sets, tasks and other components.",
    synopsis="cnf-jax list [KIND] [--config=FILE]",
    flags={"config": "A config file whose registered components are listed too."},
    examples="""
        cnf-jax list
        cnf-jax list configs
    """,
    run=run_command,
    max_positional_count=1,
)
