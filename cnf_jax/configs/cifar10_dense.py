"""A dense fabric on CIFAR-10.

    cnf-jax train --config=cifar10_dense --workdir=runs/cifar10_dense

Training takes 1.5 hours on one core. See docs/results.md for the expected results.
"""

from ml_collections import ConfigDict

from cnf_jax.configs.base import default_config, is_paper, paper_config


def get_config(variant: str = "") -> ConfigDict:
    if is_paper(variant):
        return paper_config(
            model={"layers": 8, "channels": 128},
            data={"name": "cifar10"},
            augment={"shift": 4, "flip": True},  # a random crop of the image padded to 40×40
            train={"epochs": 200},
        )
    return default_config(
        # A channel is most expensive at the finest scale. Scales below 4×4 would add parameters but little accuracy.
        model={"layers": 5, "channels": 64, "widths": (0.25, 1, 2, 2), "scales": 4},
        data={"name": "cifar10"},
        augment={"shift": 2, "flip": True, "cutout": 10},
        train={"epochs": 30, "protocol": "merged"},
        loss={"label_smoothing": 0.2},
    )
