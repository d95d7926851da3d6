import flax.linen as nn
import numpy as np
import pytest

import cnf_jax
from cnf_jax.data.preprocessing import Preprocessing
from cnf_jax.inference import tiling
from cnf_jax.inference.trained_model import TrainedModel
from tests.helpers import create_test_spec


def blend_image(outputs, size, tile_size):
    return np.concatenate(list(tiling.blend_tiles(iter(outputs), size, tile_size)))


@pytest.mark.parametrize("size", [(50,), (8,), (21, 33), (5, 9), (15, 3), (9, 17, 6)])
def test_blending_unmodified_tiles_reconstructs_the_image(size):
    image, tile_size = np.random.RandomState(0).rand(*size, 2).astype(np.float32), (8,) * len(size)
    tiles = tiling.split_into_tiles(image, tile_size)
    np.testing.assert_allclose(blend_image(tiles, size, tile_size), image, atol=1e-6)


def test_blending_is_smooth_and_gives_tile_borders_little_weight():
    tile_count = len(list(tiling.split_into_tiles(np.zeros((300, 1)), (128,))))
    values = blend_image([np.full((128, 1), index % 2) for index in range(tile_count)], (300,), (128,))[:, 0]
    assert np.ptp(values) == 1 and np.abs(np.diff(values)).max() < 0.06
    border_tile = np.pad(np.zeros((124, 1)), [(2, 2), (0, 0)], constant_values=1)
    assert blend_image([border_tile] * tile_count, (300,), (128,))[2:-2].max() < 0.01


def test_images_of_any_size_share_one_compilation_and_are_read_lazily():
    traced_shapes, reads = [], []

    class Identity(nn.Module):
        def __call__(self, x, train):
            traced_shapes.append(x.shape)
            return x

    cnf_jax.register_model("identity", Identity)
    preprocessing = Preprocessing((8, 8, 2), "float32", mean=(0.0, 0.0), deviation=(1.0, 1.0))
    model_spec = create_test_spec("identity", {}, preprocessing, {"mask": ("no", "yes")}, is_tiled=True)
    trained = TrainedModel.from_variables(model_spec, {})
    images = [np.random.RandomState(0).randn(*size, 2).astype(np.float32) for size in [(3, 5), (40, 61), (8, 8)] * 9]
    stream = trained.predict_each(reads.append(1) or image for image in images)
    first = next(stream)
    assert len(reads) < 6
    for image, probabilities in zip(images, [first, *stream], strict=True):
        np.testing.assert_array_equal(probabilities.argmax(-1), image.argmax(-1))
    for image, predictions in zip(images, trained.create_predictor().predict_stream(images, reduce=True), strict=True):
        np.testing.assert_array_equal(predictions["mask"], image.argmax(-1))
    np.testing.assert_allclose(trained.predict(images[1])[..., 1], 1 / (1 + np.exp(-np.diff(images[1])[..., 0])), 1e-5)
    assert len(traced_shapes) == 1
