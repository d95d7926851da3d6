import numpy as np
import pytest

from cnf_jax import UserError
from cnf_jax.data.preprocessing import fit_preprocessing

RAW = np.random.RandomState(0).randint(256, size=(20, 6, 8, 3)).astype(np.uint8)


def test_range_dataset_and_example_normalization():
    np.testing.assert_allclose(fit_preprocessing(RAW, "range")(RAW), RAW / 255, atol=1e-6)
    by_dataset = (RAW - RAW.mean((0, 1, 2))) / RAW.std((0, 1, 2))
    np.testing.assert_allclose(fit_preprocessing(RAW, "dataset")(RAW), by_dataset, atol=1e-5)
    by_example = (RAW - RAW.mean((1, 2, 3), keepdims=True)) / RAW.std((1, 2, 3), keepdims=True)
    np.testing.assert_allclose(fit_preprocessing(RAW, "example")(RAW), by_example, atol=1e-5)


@pytest.mark.parametrize("normalize", ["dataset", "example"])
def test_constant_input_normalizes_to_zero(normalize):
    assert not np.asarray(fit_preprocessing(RAW * 0, normalize)(RAW * 0)).any()


def test_padding_cropping_and_downsampling():
    padded = fit_preprocessing(RAW, "range", pad=2).resize(RAW)
    np.testing.assert_array_equal(padded, np.pad(RAW, [(0, 0), (2, 2), (2, 2), (0, 0)]))
    downsampled = fit_preprocessing(RAW, "range", pad=-1, downsample=2).resize(RAW)
    np.testing.assert_allclose(downsampled, RAW[:, 1:5, 1:7].reshape(20, 2, 2, 3, 2, 3).mean((2, 4)))
    with pytest.raises(UserError, match="is empty after"):
        fit_preprocessing(RAW, "range", pad=-3).resize(RAW)
