"""A dense fabric on MNIST.

    cnf-jax train --config=mnist_dense --workdir=runs/mnist_dense

Training takes 1 hour on one core. See docs/results.md for the expected results.
"""

from ml_collections import ConfigDict

from cnf_jax.configs.base import default_config, is_paper, paper_config


def get_config(variant: str = "") -> ConfigDict:
    if is_paper(variant):
        return paper_config(
            model={"layers": 8, "channels": 64},
            data={"name": "mnist", "pad": 2},  # with the shift, a random position on a 32×32 canvas
            augment={"shift": 2},
            train={"epochs": 26},
        )
    return default_config(
        model={"layers": 5, "channels": 32, "widths": (0.5, 1, 2, 2), "scales": 4},
        data={"name": "mnist", "normalize": "range"},  # so that the zero padding of a warp equals the background
        augment={"shift": 2, "preset": "handwriting"},
        train={"epochs": 56},
    )
