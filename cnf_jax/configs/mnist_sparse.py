"""A sparse fabric on MNIST.

    cnf-jax train --config=mnist_sparse --workdir=runs/mnist_sparse

Training takes 1 to 2 hours on one core. See docs/results.md for the expected results.
"""

from ml_collections import ConfigDict

from cnf_jax.configs import mnist_dense
from cnf_jax.configs.base import is_paper


def get_config(variant: str = "") -> ConfigDict:
    config = mnist_dense.get_config(variant)
    config.model.connectivity = "sparse"
    if is_paper(variant):
        config.model.update(layers=16, channels=32)
    else:
        config.model.update(layers=8, widths=(0.25, 1, 2, 2), band=7)
        config.train.update(epochs=40, protocol="merged")
    return config
