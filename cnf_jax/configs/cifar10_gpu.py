"""A large dense fabric on CIFAR-10, for one GPU.

    cnf-jax train --config=cifar10_gpu --workdir=runs/cifar10_gpu

This config has not been run. Its target is 96% accuracy after 60 seconds of training on an H100. The model size and
the epoch count are estimated from multiply-add counts only.
"""

from ml_collections import ConfigDict

from cnf_jax.configs import cifar10_dense
from cnf_jax.configs.base import default_config, is_paper


def get_config(variant: str = "") -> ConfigDict:
    if is_paper(variant):
        return cifar10_dense.get_config(variant)
    return default_config(
        model={"layers": 6, "channels": 128, "widths": (0.25, 1, 2, 2), "scales": 4},
        data={"name": "cifar10"},
        augment={"shift": 4, "flip": True, "cutout": 12},
        train={"epochs": 48, "batch_size": 512},
        loss={"label_smoothing": 0.2},
        evaluate={"every_epochs": 12},
    )
