import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from cnf_jax.fabric.bands import Band


def list_sources(band, output):
    return band.sources[:, output][band.connected[:, output]].tolist()


def build_matrix(band):
    return np.array([[i in list_sources(band, o) for o in range(band.outputs)] for i in range(band.inputs)])


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 9])
def test_width_3_matches_paper_connectivity(channels):
    def clip_indices(indices, channel_count):
        return [index for index in indices if 0 <= index < channel_count]

    for channel in range(channels):
        assert list_sources(Band(channels, channels, 3), channel) == clip_indices(
            [channel - 1, channel, channel + 1], channels
        )
        assert list_sources(Band(2 * channels, channels, 3), channel) == clip_indices(
            range(2 * channel - 1, 2 * channel + 3), 2 * channels
        )
    for j in range(2 * channels):
        assert list_sources(Band(channels, 2 * channels, 3), j) == clip_indices(
            [(j - 1) // 2, (j - 1) // 2 + 1], channels
        )


@pytest.mark.parametrize("width", range(3, 9))
def test_interior_fan_in_equals_band_width(width):
    assert len(list_sources(Band(20, 20, width), 10)) == Band(20, 20, width).fan_in == width


@pytest.mark.parametrize("width", [3, 4, 7])
def test_reverse_band_is_transpose_and_connects_every_channel(width):
    for inputs, outputs in itertools.combinations([1, 3, 8, 12, 16, 25], 2):
        matrix = build_matrix(Band(inputs, outputs, width))
        np.testing.assert_array_equal(matrix, build_matrix(Band(outputs, inputs, width)).T)
        assert matrix.any(0).all() and matrix.any(1).all()
        assert matrix.sum() == Band(inputs, outputs, width).connection_count


def test_band_covering_all_inputs_is_dense():
    assert Band(6, 6, 11).is_dense and Band(6, 6, 999).fan_in == 6
    assert not Band(6, 6, 9).is_dense


def test_pieces_of_one_channel_share_sources():
    band = Band(5, 5, 3, pieces=2)
    assert list_sources(band, 4) == list_sources(band, 5) == [1, 2, 3]


def test_expand_writes_each_weight_to_its_source_row():
    kernel = jnp.arange(1.0, 13).reshape(3, 4)
    expected = [[5, 2, 0, 0], [9, 6, 3, 0], [0, 10, 7, 4], [0, 0, 11, 8]]
    np.testing.assert_array_equal(Band(4, 4, 3).expand(kernel), expected)
