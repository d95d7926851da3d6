"""A sparse fabric that segments faces into hair, skin and background.

    cnf-jax train --config=part_labels_sparse --workdir=runs/part_labels_sparse --config.data.dir=PART_LABELS

See docs/results.md for the expected results.
"""

from ml_collections import ConfigDict

from cnf_jax.configs.base import default_config, is_paper, paper_config


def get_config(variant: str = "") -> ConfigDict:
    common_sections: dict[str, dict] = {"data": {"name": "part_labels"}, "augment": {"flip": True}}
    model = {"connectivity": "sparse", "layers": 8, "channels": 16}
    if is_paper(variant):
        return paper_config(model=model, train={"epochs": 100, "batch_size": 8}, **common_sections)
    return default_config(
        model=model | {"initializer": "identity"},
        train={"epochs": 8, "batch_size": 8},
        loss={"label_smoothing": 0.0},
        log={"every_steps": 25},
        **common_sections,
    )
