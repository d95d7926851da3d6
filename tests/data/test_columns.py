import numpy as np

from cnf_jax.data.columns import concatenate_columns
from cnf_jax.data.preprocessing import fit_preprocessing
from tests.helpers import create_bar_dataset, create_lazy_column


def test_lazy_column_has_the_statistics_of_its_array():
    inputs = create_bar_dataset().train["input"]
    assert fit_preprocessing(create_lazy_column(inputs), "dataset") == fit_preprocessing(inputs, "dataset")


def test_lazy_columns_concatenate_like_arrays():
    arrays = create_bar_dataset().train["input"], create_bar_dataset().test["input"]
    column = concatenate_columns(*map(create_lazy_column, arrays))
    np.testing.assert_array_equal(list(column[40:]), np.concatenate(arrays)[40:])
