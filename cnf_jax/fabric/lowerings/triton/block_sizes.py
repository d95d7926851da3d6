"""The block sizes of each launch. They depend only on the shapes, so a resumed run uses the same sizes.

They are estimates, which `experiments/tune_kernels.py` times against the alternatives.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from cnf_jax.fabric.lowerings.triton.launch import is_interpreted
from cnf_jax.fabric.lowerings.triton.stages import Connection, MapShape
from cnf_jax.fabric.lowerings.triton.weight_layout import MAX_BAND_BLOCK, list_blocks

NARROW_WIDTH = 64
"""Feature maps of up to this many channels share one launch, and wider ones share another."""

_MULTIPROCESSOR_COUNT = 132  # the streaming multiprocessors of an H100


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int = 0
    num_warps: int = 4
    num_stages: int = 3
    chunk_rows: int = 0  # the rows that one program of the weight gradient sums


def choose_convolution_tiling(connections: Sequence[Connection], batch_size: int, itemsize: int) -> Tiling:
    """Returns blocks of [block_m rows, block_n target channels], in steps of `block_k` source channels."""
    block_n = _choose_column_count(connections)
    if is_interpreted():
        return Tiling(_choose_interpreter_rows(connections, batch_size), block_n, 256)
    if itemsize == 4:
        return Tiling(64, min(block_n, 32), 32, num_stages=2)  # steps of 16 channels spill registers
    targets = {connection.target_index: connection.target for connection in connections}.values()
    block_count = sum(batch_size * math.prod(size) / 128 * -(-width // block_n) for size, width in targets)
    if block_count < _MULTIPROCESSOR_COUNT:
        return Tiling(64, min(block_n, 32), 128, num_stages=4)
    return _create_large_tiling(block_n)


def choose_weight_gradient_tiling(connections: Sequence[Connection], batch_size: int, itemsize: int) -> Tiling:
    """Returns blocks of [block_m (tap, channel) pairs, block_n channels], in steps of `block_k` rows."""
    connections = [connection.reverse() if connection.kind == "up" else connection for connection in connections]
    block_n = _choose_column_count(connections)
    if is_interpreted():
        row_count = _choose_interpreter_rows(connections, batch_size)
        return Tiling(256, block_n, row_count, chunk_rows=4 * row_count)
    tiling = Tiling(64, min(block_n, 32), 16, num_stages=2) if itemsize == 4 else _create_large_tiling(block_n)
    return split_rows(tiling, connections, batch_size, program_count=4 * _MULTIPROCESSOR_COUNT)


def split_rows(tiling: Tiling, connections: Sequence[Connection], batch_size: int, program_count: int) -> Tiling:
    """Sets `chunk_rows` so that the weight gradient has about `program_count` programs of equal length."""
    row_count = sum(
        batch_size * math.prod(edge.coarse_size) * -(-math.prod(edge.taps) * block.channel_count // tiling.block_m)
        for edge in (connection.geometry for connection in connections)
        for block in list_blocks(edge.band, tiling.block_n, edge.kind == "up")
    )
    return tiling._replace(chunk_rows=tiling.block_k * max(4, -(-row_count // (program_count * tiling.block_k))))


def choose_norm_tiling(shapes: Sequence[MapShape]) -> Tiling:
    def count_padded_values(block_n: int) -> int:
        return sum(math.prod(size) * (width + -width % block_n) for size, width in shapes)

    min_count = count_padded_values(8)
    block_n = next(n for n in (64, 32, 16, 8) if count_padded_values(n) <= 1.4 * min_count)
    return Tiling((32768 if is_interpreted() else 4096) // block_n, block_n)


def _create_large_tiling(block_n: int) -> Tiling:
    return Tiling(128, block_n, 64, num_warps=8 if block_n == 128 else 4)  # 128 columns on 4 warps spill registers


def _choose_interpreter_rows(connections: Sequence[Connection], batch_size: int) -> int:
    """Returns a large row count, since the interpreter's run time depends mainly on the number of operations."""
    row_count = batch_size * max(math.prod(connection.geometry.coarse_size) for connection in connections)
    return min(512, max(16, 1 << (row_count - 1).bit_length()))


def _choose_column_count(connections: Sequence[Connection]) -> int:
    """Returns the power of two for `block_n` that minimizes the loaded operand values and the multiplied padding."""

    def estimate_cost(block_n: int) -> int:
        return (96 + block_n) * sum(
            math.prod(connection.geometry.coarse_size) * block.channel_count
            for connection in connections
            for block in list_blocks(connection.geometry.band, block_n, connection.transpose)
        )

    is_dense = all(connection.geometry.band.is_dense for connection in connections)
    return min((n for n in (16, 32, 64, 128) if is_dense or n <= MAX_BAND_BLOCK), key=estimate_cost)
