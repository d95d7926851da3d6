"""A small dense fabric on scikit-learn's 8×8 digits, with nothing to download.

    cnf-jax train --config=quickstart --workdir=runs/quickstart

See docs/results.md for the expected results.
"""

from ml_collections import ConfigDict

from cnf_jax.configs.base import default_config, is_paper, paper_config


def get_config(variant: str = "") -> ConfigDict:
    model = {"layers": 3, "channels": 16}
    if is_paper(variant):
        return paper_config(model=model, data={"name": "digits", "normalize": "dataset"}, train={"epochs": 30})
    return default_config(
        model=model,
        data={"name": "digits"},
        train={"epochs": 20, "batch_size": 64},
        evaluate={"every_epochs": 5},
    )
