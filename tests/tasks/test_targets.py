import dataclasses

import numpy as np
import pytest

from cnf_jax import UserError
from cnf_jax.data.columns import IGNORE
from cnf_jax.tasks.targets import prepare_targets
from tests.helpers import create_bar_dataset


def create_dataset(**train_columns):
    dataset = create_bar_dataset(("label", "mask"), train=4)
    return dataclasses.replace(dataset, train=dataset.train | train_columns)


def test_ignore_label_is_replaced_in_a_copy():
    dataset = create_dataset(mask=np.full((4, 4, 4), 255, np.uint8))
    prepared, _ = prepare_targets(dataset, ignore_label=255)
    assert (prepared.train["mask"] == IGNORE).all()
    assert (dataset.train["mask"] == 255).all()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"mask": np.full((4, 4, 4), 255, np.uint8)}, "is 255.*data.ignore_label"),
        ({"label": np.zeros((4, 1), int)}, r"integers of shape \(4,\)"),
        ({"label": np.zeros(4)}, "not float64"),
        ({"input": np.full((4, 4, 4, 1), np.nan)}, "NaN"),
        ({"input": np.zeros((0, 4, 4, 1))}, "examples, .size, channels"),
    ],
)
def test_invalid_columns_are_rejected(columns, message):
    with pytest.raises(UserError, match=message):
        prepare_targets(create_dataset(**columns))
