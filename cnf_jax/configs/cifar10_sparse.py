"""A sparse fabric on CIFAR-10.

    cnf-jax train --config=cifar10_sparse --workdir=runs/cifar10_sparse

Training takes 30 minutes on one core. See docs/results.md for the expected results.
"""

from ml_collections import ConfigDict

from cnf_jax.configs import cifar10_dense
from cnf_jax.configs.base import is_paper


def get_config(variant: str = "") -> ConfigDict:
    config = cifar10_dense.get_config(variant)
    config.model.connectivity = "sparse"
    if is_paper(variant):
        config.model.update(layers=16, channels=256)
    else:
        config.model.update(layers=10, channels=32, widths=(0.25, 1, 2, 4), band=7)
        config.train.epochs = 15
        config.augment.cutout, config.loss.label_smoothing = 0, 0.1  # this small model needs less regularization
    return config
