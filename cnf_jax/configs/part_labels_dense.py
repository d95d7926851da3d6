"""A dense fabric that segments faces into hair, skin and background.

    cnf-jax train --config=part_labels_dense --workdir=runs/part_labels_dense --config.data.dir=PART_LABELS

See docs/results.md for the expected results.
"""

from ml_collections import ConfigDict

from cnf_jax.configs import part_labels_sparse
from cnf_jax.configs.base import is_paper


def get_config(variant: str = "") -> ConfigDict:
    config = part_labels_sparse.get_config(variant)
    config.model.connectivity = "dense"
    if is_paper(variant):
        config.model.channels = 64
    else:  # the finest scale has three quarters of the pixels, so it gets the fewest channels
        config.model.update(layers=5, channels=32, widths=(0.25, 0.5, 0.75, 1), scales=7, initializer="he")
        config.augment.shift = 8
        config.train.epochs = 12
    return config
