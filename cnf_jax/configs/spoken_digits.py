"""A 1-D fabric on the raw waveforms of the Free Spoken Digit Dataset.

    cnf-jax train --config=spoken_digits --workdir=runs/spoken_digits --config.data.dir=RECORDINGS

See docs/results.md for the expected results.
"""

from ml_collections import ConfigDict

from cnf_jax.configs.base import default_config, is_paper, paper_config


def get_config(variant: str = "") -> ConfigDict:
    """The paper has no experiment on audio, so the paper variant selects only its training recipe."""
    create_config = paper_config if is_paper(variant) else default_config
    return create_config(
        model={"layers": 4, "channels": 16},
        data={"name": "spoken_digits", "normalize": "example"},  # some speakers are 100 times louder than others
        augment={"shift": 512},
        train={"epochs": 30, "batch_size": 32},
    )
