"""One model of the Layer States comparison, by default the augmented VGG at a quarter of the width, on CIFAR-10.

    cnf-jax train --config=layer_states --workdir=runs/vgg_states
    cnf-jax train --config=layer_states:paper --workdir=runs/resnet18 --config.model.name=resnet18

See docs/layer_states.md for the models and the results.
"""

from typing import Any

from ml_collections import ConfigDict

from cnf_jax.configs.base import default_config, is_paper, paper_config


def get_config(variant: str = "") -> ConfigDict:
    # Each model ignores the options that it does not accept, so `model.name` alone selects any of them.
    model = {"name": "vgg_states", "width": 0.25, "layers": 4, "channels": 16}
    common_sections: dict[str, Any] = {"data": {"name": "cifar10"}, "train": {"epochs": 10}}
    if is_paper(variant):  # the paper names the methods but no hyperparameter values, so we chose these
        optimizer = {"name": "nesterov", "learning_rate": 0.05, "schedule": "linear", "warmup": 0.05}
        return paper_config(model=model | {"spatial_dropout": 0.1}, optimizer=optimizer, **common_sections)
    return default_config(model=model, augment={"shift": 2, "flip": True}, **common_sections)
