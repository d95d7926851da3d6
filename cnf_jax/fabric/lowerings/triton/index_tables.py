"""Builds the int32 tables that assign work to each program of a kernel, in NumPy and for any rank.

A program's row indexes a group, whose record has the geometry. No table has an entry per pixel: the kernels derive
coordinates from row indices. Per-axis fields list the last axis first. Widths, channel offsets and weight offsets
count vectors of `VECTOR` values, unless a comment says otherwise.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cnf_jax.fabric.geometry import Size
from cnf_jax.fabric.lowerings.triton.block_sizes import Tiling
from cnf_jax.fabric.lowerings.triton.stages import Connection, MapShape
from cnf_jax.fabric.lowerings.triton.weight_layout import VECTOR, Block, get_row_pitch, get_tap_size, list_blocks

ABSENT = -1


class ConvolutionTables(NamedTuple):
    programs: np.ndarray
    groups: np.ndarray  # one per target, coordinate parity and block of columns
    segments: np.ndarray  # one per group and edge
    block_counts: list[int]  # row blocks per target
    mixes_taps: bool  # whether a step of `block_k` channels can span two taps


class WeightGradientTables(NamedTuple):
    programs: np.ndarray
    groups: np.ndarray  # one per edge, block of columns and block of lanes
    sum_programs: np.ndarray  # for `sum_weight_gradient`


class _AxisTaps(NamedTuple):
    """Grid coordinate g reads source position `g * stride + start + j` with kernel tap `taps[j]`."""

    stride: int
    start: int
    taps: range


def encode_divisor(divisor: int) -> tuple[int, int, int]:
    """Returns (divisor, multiplier, shift), with `n * multiplier >> shift == n // divisor` for 0 <= n < 2**31."""
    shift = 31 + (divisor - 1).bit_length()
    return divisor, -(-(1 << shift) // divisor), shift


def build_convolution_tables(
    connections_by_target: Sequence[Sequence[Connection]],
    addend_indices: Sequence[int],
    bias_starts: Sequence[int],
    batch_size: int,
    tiling: Tiling,
) -> ConvolutionTables:
    """Returns the tables of `convolve`. `addend_indices` and `bias_starts` have a value or `ABSENT` per target.

    A target with an up edge is split by coordinate parity, so that no block multiplies the inserted zeros.
    """
    groups, group_blocks, block_counts, mixes_taps = [], [], [], False
    segments: list[list[int]] = []
    for target_index, connections in enumerate(connections_by_target):
        size, width = connections[0].target
        spacing = 2 if any(connection.kind == "up" for connection in connections) else 1
        blocks = [list_blocks(edge.geometry.band, tiling.block_n, edge.transpose) for edge in connections]
        mixes_taps |= any(block.channel_count % tiling.block_k for block in itertools.chain(*blocks))
        first_block = 0
        for parity in itertools.product(*(range(min(spacing, length)) for length in size)):
            grid = [len(range(start, length, spacing)) for start, length in zip(parity, size, strict=True)]
            row_count = batch_size * math.prod(grid)
            block_count = -(-row_count // tiling.block_m)
            for edge_blocks in zip(*blocks, strict=True):
                segment_start = len(segments)
                for connection, block in zip(connections, edge_blocks, strict=True):
                    segments.append(_build_segment(connection, block, grid, spacing, parity))
                groups.append([
                    target_index, *_count_vectors(width, *edge_blocks[0][:2]), row_count,
                    segment_start, len(segments), addend_indices[target_index], bias_starts[target_index], first_block,
                    *_encode_axes(grid, size, spacing, parity),
                ])  # fmt: skip
                group_blocks.append((block_count, -math.prod(size)))
            first_block += block_count
        block_counts.append(first_block)
    programs = _order_programs(group_blocks, reverse_maps=True)
    return ConvolutionTables(programs, _build_table(groups), _build_table(segments), block_counts, mixes_taps)


def build_weight_gradient_tables(
    connections: Sequence[Connection], source_count: int, batch_size: int, tiling: Tiling, buffer_index: int
) -> WeightGradientTables:
    """Returns tables whose map indices refer to the `source_count` sources, followed by the targets' gradients.

    An up edge is handled as its adjoint, a down edge from the target's gradient to the source. The partial blocks of
    these programs are entry `buffer_index` of the buffers that `sum_weight_gradient` reads.
    """
    groups: list[list[int]] = []
    programs, sum_programs = [], []
    lanes_per_block, partial_count = tiling.block_m // VECTOR, 0
    for edge in connections:
        edge = edge._replace(target_index=source_count + edge.target_index)
        edge = edge.reverse() if edge.kind == "up" else edge
        (fine_size, fine_width), (grid, coarse_width) = edge.source, edge.target
        row_count, tap_count = batch_size * math.prod(grid), math.prod(edge.geometry.taps)
        row_starts = np.arange(0, row_count, tiling.chunk_rows)
        row_stops = np.minimum(row_starts + tiling.chunk_rows, row_count)
        for block in list_blocks(edge.geometry.band, tiling.block_n, edge.transpose):
            window = block.channel_count // VECTOR
            for lane_start in range(0, tap_count * window, lanes_per_block):
                partial_indices = partial_count + np.arange(len(row_starts))
                programs.append(_stack_columns(len(groups), row_starts, row_stops, partial_indices))
                groups.append([
                    edge.source_index, fine_width // VECTOR, edge.target_index, coarse_width // VECTOR,
                    *_count_vectors(*block[:3]), lane_start, *encode_divisor(window),
                    *_encode_axes(grid, fine_size, edge.geometry.stride, [-1] * len(grid)),
                ])  # fmt: skip
                lanes = np.arange(lane_start, min(lane_start + lanes_per_block, tap_count * window))
                partial_pitch = tiling.block_m * tiling.block_n // VECTOR
                sum_programs.append(_stack_columns(
                    buffer_index, partial_count * partial_pitch + (lanes - lane_start) * tiling.block_n,
                    len(row_starts), partial_pitch, *_count_vectors(tiling.block_n, block.column_count),
                    *_locate_weights(edge, block, *np.divmod(lanes, window)),
                ))  # fmt: skip
                partial_count += len(row_starts)
    table = np.concatenate(programs)
    order = np.lexsort((table[:, 1], table[:, 1] - table[:, 2]))  # longest first; equal row ranges share the cache
    return WeightGradientTables(table[order], _build_table(groups), np.concatenate(sum_programs))


def build_norm_tables(
    shapes: Sequence[MapShape], skip_indices: Mapping[int, int], batch_size: int, device_count: int, tiling: Tiling
) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """Returns the programs and groups of `apply_batch_norm`, and the number of row blocks of each map."""
    groups: list[list[int]] = []
    group_blocks, block_counts = [], []
    channel_start, channel_count = 0, sum(shape.width for shape in shapes)
    for map_index, (size, width) in enumerate(shapes):
        row_count = batch_size * math.prod(size)
        block_counts.append(-(-row_count // tiling.block_m))
        for column_start in range(0, width, tiling.block_n):
            groups.append([
                map_index, *_count_vectors(width, column_start), row_count,
                *_count_vectors(channel_start, channel_count), skip_indices.get(map_index, ABSENT),
                int(np.float32(row_count * device_count).view(np.int32)),  # the values per channel on all devices
            ])  # fmt: skip
            group_blocks.append((block_counts[-1], map_index))
        channel_start += width
    return _order_programs(group_blocks), _build_table(groups), block_counts


def build_statistics_table(block_counts: Iterable[int], widths: Iterable[int]) -> np.ndarray:
    """Returns the programs of `reduce_statistics`: one per vector of channels, in the order of the result."""
    maps = enumerate(zip(block_counts, _count_vectors(*widths), strict=True))
    return np.concatenate([_stack_columns(index, count, width, np.arange(width)) for index, (count, width) in maps])


def _build_segment(connection: Connection, block: Block, grid: list[int], spacing: int, parity: Size) -> list[int]:
    band, (source_size, source_width) = connection.geometry.band, connection.source
    row_pitch, tap_pitch = _count_vectors(get_row_pitch(band), get_tap_size(band))
    weight_start = connection.weight_offset // VECTOR
    weight_start += block.channel_start // VECTOR if connection.transpose else block.channel_start * row_pitch
    axis_fields, vector_count = [], block.channel_count // VECTOR
    for length, grid_length, phase in reversed(list(zip(source_size, grid, parity, strict=True))):
        stride, start, taps = _select_taps(connection, length, grid_length, spacing, phase)
        reciprocal = -(-256 // len(taps))  # divides a flat tap index by the tap count, in `decode_taps`
        axis_fields += [length, stride, start, len(taps), reciprocal, taps.step * tap_pitch]
        weight_start += taps.start * tap_pitch
        vector_count *= len(taps)
        tap_pitch *= 3
    return [
        connection.source_index, *_count_vectors(source_width, block.channel_start), weight_start, row_pitch,
        vector_count, *encode_divisor(block.channel_count // VECTOR), *axis_fields,
    ]  # fmt: skip


def _select_taps(connection: Connection, source_length: int, grid_length: int, spacing: int, phase: int) -> _AxisTaps:
    """Returns the taps for the target positions `g * spacing + phase`, except those that read only padding."""
    if connection.kind == "up":
        stride, start, taps = 1, 0, range(0, 3, 2) if phase else range(1, 2)
    else:
        stride, start, taps = spacing * connection.geometry.stride, phase * connection.geometry.stride - 1, range(3)
    if connection.transpose:
        taps = range(2 - taps.start, 2 - taps.stop, -taps.step)
    skipped = max(0, -start - (grid_length - 1) * stride)
    return _AxisTaps(stride, start + skipped, taps[skipped : source_length - start])


def _locate_weights(edge: Connection, block: Block, taps: np.ndarray, vectors: np.ndarray) -> tuple:
    """Returns the packed address of each vector of lanes, the lane stride and the column stride, all in values."""
    row_pitch, channels = get_row_pitch(edge.geometry.band), block.channel_start + vectors * VECTOR
    taps = math.prod(edge.geometry.taps) - 1 - taps if edge.transpose else taps
    lane_stride, column_stride = (1, row_pitch) if edge.transpose else (row_pitch, 1)
    tap_starts = edge.weight_offset + taps * get_tap_size(edge.geometry.band)
    return tap_starts + channels * lane_stride + block.column_start * column_stride, lane_stride, column_stride


def _encode_axes(grid: Sequence[int], map_size: Size, stride: int, starts: Sequence[int]) -> list[int]:
    """Returns the axis fields for `locate_rows`: the grid's divisors, then the map's (length, stride, start)."""
    map_axes = [(length, stride, start) for length, start in zip(map_size, starts, strict=True)]
    return list(itertools.chain(*map(encode_divisor, reversed(grid)), *reversed(map_axes)))


def _order_programs(group_blocks: Sequence[tuple[int, int]], reverse_maps: bool = False) -> np.ndarray:
    """Returns rows of (group, row block), given each group's (block count, map key) in `group_blocks`.

    The groups of one map are interleaved, since they read the same rows, which then stay in the cache.
    """
    counts, map_keys = np.transpose(group_blocks)
    group_indices = np.repeat(np.arange(len(counts)), counts)
    block_indices = np.concatenate([np.arange(count) for count in counts])
    keys = map_keys[group_indices]
    order = np.lexsort((block_indices / counts[group_indices], -keys if reverse_maps else keys))
    return _stack_columns(group_indices, block_indices)[order]


def _count_vectors(*counts: int) -> list[int]:
    return [count // VECTOR for count in counts]


def _stack_columns(*columns: np.ndarray | int) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*columns), axis=1).astype(np.int32)


def _build_table(records: Sequence[Sequence[int]]) -> np.ndarray:
    return np.array(records, np.int64).astype(np.int32)  # a multiplier wraps, and the kernels read it as unsigned
