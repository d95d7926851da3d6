import numpy as np
import pytest

from cnf_jax import create_model
from cnf_jax.fabric.bands import Band
from cnf_jax.fabric.lowerings.triton import block_sizes, index_tables
from cnf_jax.fabric.lowerings.triton.stages import split_into_stages
from cnf_jax.fabric.lowerings.triton.weight_layout import get_row_pitch, get_tap_size, list_blocks, pack_kernel

BANDS = [Band(5, 5, 3), Band(256, 256, 3), Band(150, 300, 3), Band(300, 70, 4), Band(200, 210, 41), Band(9, 130)]


def test_encoded_division_is_exact_for_int32_range():
    random = np.random.RandomState(0)
    for divisor in [1, 2, 3, 7, 250, 2**16, 2**31 - 1, *random.randint(1, 10**6, 50).tolist()]:
        _, multiplier, shift = index_tables.encode_divisor(divisor)
        last_multiple = (2**31 - 1) // divisor * divisor
        assert multiplier < 2**32
        for dividend in (0, divisor - 1, divisor, last_multiple - 1, last_multiple, 2**31 - 1):
            assert dividend * multiplier >> shift == dividend // divisor


@pytest.mark.parametrize("band", BANDS, ids=str)
@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("block_size", [16, 64])
def test_packed_kernel_blocks_equal_expanded_kernel(band, transpose, block_size):
    kernel = np.random.RandomState(0).normal(size=(1, 1, band.fan_in, band.outputs)).astype(np.float32)
    packed, matrix = np.asarray(pack_kernel(band, kernel))[0], np.zeros((band.inputs + 8, band.outputs + 8), np.float32)
    for column_start, column_count, channel_start, channel_count in list_blocks(band, block_size, transpose):
        columns, channels = column_start + np.arange(column_count), channel_start + np.arange(channel_count)
        inputs, outputs = np.ix_(columns, channels) if transpose else np.ix_(channels, columns)
        matrix[inputs, outputs] = packed[inputs * get_row_pitch(band) + outputs]
    np.testing.assert_array_equal(matrix, np.pad(band.expand(kernel)[0, 0], (0, 8)))


def test_band_storage_and_compute_are_linear_in_channels():
    def measure_costs(channels):
        band = Band(channels, channels, 3)
        products = sum(block.column_count * block.channel_count for block in list_blocks(band, 64, False))
        return np.array([get_tap_size(band), products])

    np.testing.assert_allclose(measure_costs(4096) / measure_costs(1024), 4, rtol=0.02)


def test_tables_for_four_billion_values_are_small_and_do_not_overflow(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    fabric_spec = create_model("fabric", channels=32).create_fabric_spec((256, 512, 512, 1))
    connections = split_into_stages(fabric_spec, fabric_spec.topology.layer_groups[1])[0].connections
    finest = [connection for connection in connections if connection.target_index == 0]
    blocks = block_sizes.choose_convolution_tiling(finest, 2, 2)
    tables = index_tables.build_convolution_tables([finest], [index_tables.ABSENT], [index_tables.ABSENT], 2, blocks)
    assert tables.block_counts == [2**27 // blocks.block_m] and sum(table.nbytes for table in tables[:3]) < 2**25
    blocks = block_sizes.choose_weight_gradient_tiling(connections, 2, 2)
    tables = index_tables.build_weight_gradient_tables(connections, 10, 2, blocks, 0)
    assert tables.programs.min() == tables.sum_programs.min() == 0 and tables.programs[:, 2].max() == 2**27
