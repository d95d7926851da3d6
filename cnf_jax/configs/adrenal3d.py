"""A 3-D fabric on the adrenal glands of MedMNIST. The classes are imbalanced, so compare by AUC.

    cnf-jax train --config=adrenal3d --workdir=runs/adrenal3d --config.data.dir=ADRENAL

See docs/results.md for the expected results.
"""

from ml_collections import ConfigDict

from cnf_jax.configs.base import default_config, is_paper, paper_config


def get_config(variant: str = "") -> ConfigDict:
    """The paper has no experiment on volumes, so the paper variant selects only its training recipe."""
    create_config = paper_config if is_paper(variant) else default_config
    return create_config(
        model={"layers": 3, "channels": 16},
        data={"name": "adrenal3d", "pad": -8, "downsample": 3},  # the cropped margin is almost empty
        augment={"shift": 1, "flip": True},
        train={"epochs": 15, "batch_size": 32},
        evaluate={"metrics": ("auc",)},
    )
