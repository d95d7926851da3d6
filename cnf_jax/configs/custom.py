"""A custom data set. The task, model size, batch size and schedule are inferred from the data and printed.

    cnf-jax train --config=custom --config.data.dir=DIR --workdir=runs/mine
    cnf-jax train --config=custom --config.data.dir=DIR --workdir=runs/tuned \\
        --config.init_from=timm/efficientnet_b0.ra_in1k

See docs/own_data.md for the inferred values and the expected results.
"""

from ml_collections import ConfigDict

from cnf_jax.configs.base import default_config, is_paper, paper_config, unset_keys
from cnf_jax.training.auto_config import INFERRED_KEYS
from cnf_jax.training.fine_tuning import INHERITED_KEYS


def get_config(variant: str = "") -> ConfigDict:
    """The paper variant uses the paper's optimizer, batch size and normalization, and no augmentation."""
    common_sections: dict[str, dict] = {"data": {"name": "custom"}, "log": {"preview": True}}
    if is_paper(variant):
        config = paper_config(**common_sections)
        unset_keys(config, ["train.patch_size", "train.epochs", "train.min_steps", "evaluate.every_epochs"])
    else:
        config = default_config(**common_sections)
        unset_keys(config, [*INFERRED_KEYS, *INHERITED_KEYS])
    config.infer = True
    return config
