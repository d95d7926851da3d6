"""The Triton kernels. `index_tables.py` builds the records that they unpack, and documents their fields.

A feature map is a matrix of [batch * pixels, width]. Widths and offsets in the records count vectors of 8 channels,
which proves the alignment to the compiler and keeps them within int32; addresses are 64-bit. Shapes are run-time
values, so stages of different sizes share a kernel. No kernel uses atomics, so results are bitwise reproducible.
"""

import triton
import triton.language as tl

from cnf_jax.fabric import norms
from cnf_jax.fabric.lowerings.triton import launch, weight_layout

EPSILON = tl.constexpr(norms.EPSILON)
VECTOR = tl.constexpr(weight_layout.VECTOR)
TAIL_BIT = tl.constexpr(1 << 9)  # above the three tap bits of each of three axes

# The interpreter patches `triton.language` again at each call of a `triton.jit` function, which is slow.
device_function = (lambda function: function) if launch.is_interpreted() else triton.jit


@device_function
def load_fields(record: tl.tensor, COUNT: tl.constexpr) -> tuple:
    fields = ()
    for index in tl.static_range(COUNT):
        fields += (tl.load(record + index),)
    return fields


@device_function
def load_axes(record: tl.tensor, RANK: tl.constexpr, COUNT: tl.constexpr) -> tuple:
    """Loads `COUNT` fields for each of `RANK` spatial axes, starting with the last axis."""
    axes = ()
    for axis in tl.static_range(RANK):
        axes += (load_fields(record + axis * COUNT, COUNT),)
    return axes


@device_function
def select_pointer(pointers: tl.tuple, index: tl.tensor) -> tl.tensor:
    pointer = pointers[0]
    for candidate in tl.static_range(1, len(pointers)):
        if index == candidate:
            pointer = pointers[candidate]
    return pointer


@device_function
def locate_vectors(pointer: tl.tensor, vectors: tl.tensor) -> tl.tensor:
    return pointer + vectors.to(tl.int64) * VECTOR


@device_function
def divide_encoded(dividend: tl.tensor, divisor: tl.tensor, multiplier: tl.tensor, shift: tl.tensor) -> tuple:
    """Returns the quotient and remainder, using the `multiplier` and `shift` from `index_tables.encode_divisor`."""
    product = dividend.to(tl.uint32).to(tl.uint64) * multiplier.to(tl.uint32).to(tl.uint64)
    quotient = (product >> shift.to(tl.uint64)).to(tl.int32)
    return quotient, dividend - quotient * divisor


@device_function
def locate_rows(rows: tl.tensor, grid_axes: tl.tuple, map_axes: tl.tuple) -> tuple:
    """Maps rows of a grid to rows of a feature map, at `coordinate * stride + start` on each axis.

    Returns the map's rows, and the positions by axis, which may lie outside the map.
    """
    map_rows, pitch, positions = 0, 1, ()
    for axis in tl.static_range(len(grid_axes)):
        rows, coordinate = divide_encoded(rows, grid_axes[axis][0], grid_axes[axis][1], grid_axes[axis][2])
        position = coordinate * map_axes[axis][1] + map_axes[axis][2]
        positions += (position,)
        map_rows += position * pitch
        pitch *= map_axes[axis][0]
    return map_rows + rows * pitch, positions


@device_function
def is_inside(position: tl.tensor, length: tl.tensor) -> tl.tensor:
    return position.to(tl.uint32) < length.to(tl.uint32)


@device_function
def decode_taps(taps: tl.tensor, axes: tl.tuple) -> tuple:
    """Returns the source row offset, the weight offset and one mask bit per axis, for the flat indices `taps`."""
    row_offset, weight_offset, bits, pitch = 0, 0, 0, 1
    for axis in tl.static_range(len(axes)):
        length, _, _, tap_count, reciprocal, weight_step = axes[axis]
        quotient = (taps * reciprocal) >> 8
        tap = taps - quotient * tap_count
        taps = quotient
        row_offset += tap * pitch
        weight_offset += tap * weight_step
        bits |= (tap + 1 + tap // 2) << (3 * axis)  # 1 << tap, in operations whose constancy Triton can prove
        pitch *= length
    return row_offset, weight_offset, bits


@device_function
def accumulate_segment(
    total: tl.tensor,
    sources: tl.tuple,
    weights: tl.tensor,
    segment: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    grid_axes: tl.tuple,
    columns: tl.tensor,
    column_mask: tl.tensor,
    TRANSPOSE: tl.constexpr,
    MIXED_TAPS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Adds one edge to `total`. The reduction runs over (tap, channel); with `MIXED_TAPS` a step may span taps."""
    source_index, width, channel_start, weight_start, row_pitch, vector_count = load_fields(segment, 6)
    window, multiplier, shift = load_fields(segment + 6, 3)
    axes = load_axes(segment + 9, len(grid_axes), 6)
    source_rows, positions = locate_rows(rows, grid_axes, axes)
    outside_bits = tl.where(row_mask, TAIL_BIT, -1)
    for axis in tl.static_range(len(axes)):
        for tap in tl.static_range(3):
            outside_bits |= tl.where(is_inside(positions[axis] + tap, axes[axis][0]), 0, 1 << (3 * axis + tap))

    # A run of lanes shares a tap: one vector with `MIXED_TAPS`, and otherwise the step, whose taps are then scalars.
    lanes = tl.arange(0, BLOCK_K)
    run_starts, lane_channels = (lanes // VECTOR, lanes % VECTOR) if MIXED_TAPS else (tl.arange(0, 1), lanes)
    source, source_vectors = select_pointer(sources, source_index), source_rows * width + channel_start
    channel_stride, column_stride = (1, row_pitch * VECTOR) if TRANSPOSE else (row_pitch * VECTOR, 1)
    weight_offsets = (lane_channels * channel_stride)[:, None] + (columns * column_stride)[None, :]
    for start in range(0, vector_count, BLOCK_K // VECTOR):
        taps, channel_vectors = divide_encoded(start + run_starts, window, multiplier, shift)
        row_offset, weight_offset, bits = decode_taps(taps, axes)
        lane_mask = start + run_starts < vector_count
        bits = tl.where(lane_mask, bits, TAIL_BIT)
        input_vectors = source_vectors[:, None] + (row_offset * width + channel_vectors)[None, :]
        input_pointers = locate_vectors(source, input_vectors) + lane_channels[None, :]
        inputs = tl.load(input_pointers, (outside_bits[:, None] & bits[None, :]) == 0, 0.0)
        weight_vectors = weight_start + weight_offset + channel_vectors * channel_stride
        weight_pointers = locate_vectors(weights, weight_vectors)[:, None] + weight_offsets
        block = tl.load(weight_pointers, lane_mask[:, None] & column_mask[None, :], 0.0)
        total = tl.dot(inputs, block, total, input_precision="ieee")
    return total


@triton.jit
def convolve(
    sources: tl.tuple,
    weights: tl.tensor,
    addends: tl.tuple,
    biases: tl.tensor,
    programs: tl.tensor,
    groups: tl.tensor,
    segments: tl.tensor,
    targets: tl.tuple,
    partial_moments: tl.tuple,
    MODE: tl.constexpr,
    RANK: tl.constexpr,
    MIXED_TAPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Sums the incoming edges of one block of a target.

    MODE "moments" also stores the block's batch norm statistics, "activate" applies the bias and ReLU, and
    "transpose" computes the input gradient.
    """
    group_index, block_index = load_fields(programs + 2 * tl.program_id(0), 2)
    group = groups + group_index * (10 + 6 * RANK)
    target_index, width, column_start, column_count, row_count = load_fields(group, 5)
    segment_start, segment_stop, addend_index, bias_start, first_block = load_fields(group + 5, 5)
    grid_axes, target_axes = load_axes(group + 10, RANK, 3), load_axes(group + 10 + 3 * RANK, RANK, 3)
    rows, columns = block_index * BLOCK_M + tl.arange(0, BLOCK_M), column_start * VECTOR + tl.arange(0, BLOCK_N)
    row_mask, column_mask = rows < row_count, tl.arange(0, BLOCK_N) < column_count * VECTOR

    total = tl.full((BLOCK_M, BLOCK_N), 0.0, tl.float32)
    for segment_index in range(segment_start, segment_stop):
        total = accumulate_segment(
            total, sources, weights, segments + segment_index * (9 + 6 * RANK), rows, row_mask, grid_axes,
            columns, column_mask, MODE == "transpose", MIXED_TAPS, BLOCK_K,
        )  # fmt: skip

    target_rows, _ = locate_rows(rows, grid_axes, target_axes)
    vectors, mask = (target_rows * width)[:, None], row_mask[:, None] & column_mask[None, :]
    if MODE != "transpose":  # noqa: SIM102
        if addend_index >= 0:
            addend = locate_vectors(select_pointer(addends, addend_index), vectors)
            total += tl.load(addend + columns[None, :], mask, 0.0)
    if MODE == "activate":  # noqa: SIM102
        if bias_start >= 0:
            total = apply_relu(total + tl.load(locate_vectors(biases, bias_start) + columns, column_mask, 0.0)[None, :])
    target = select_pointer(targets, target_index)
    tl.store(locate_vectors(target, vectors) + columns[None, :], total, mask)
    if MODE == "moments":
        # Deviations from the block's own mean stay accurate when a channel's mean is large.
        count = tl.minimum(row_count - block_index * BLOCK_M, BLOCK_M).to(tl.float32)
        mean = tl.sum(total, 0) / count
        deviations = tl.where(row_mask[:, None], total - mean[None, :], 0.0)
        record = locate_vectors(select_pointer(partial_moments, target_index), (first_block + block_index) * 3 * width)
        tl.store(record + columns, mean, column_mask)
        tl.store(record + width * VECTOR + columns, tl.sum(deviations * deviations, 0), column_mask)
        tl.store(record + 2 * width * VECTOR + columns, count, column_mask)


@device_function
def apply_relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x)  # unlike `tl.maximum` it propagates NaN, so that divergence is detected


@triton.jit
def compute_weight_gradient(
    maps: tl.tuple,
    programs: tl.tensor,
    groups: tl.tensor,
    partial_gradients: tl.tensor,
    RANK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Sums one block of [(tap, fine map channel), coarse map channel] over a range of rows of the coarse map."""
    group_index, row_start, row_stop, partial_index = load_fields(programs + 4 * tl.program_id(0), 4)
    group = groups + group_index * (11 + 6 * RANK)
    fine_index, fine_width, coarse_index, coarse_width = load_fields(group, 4)
    column_start, column_count, channel_start, lane_start, window, multiplier, shift = load_fields(group + 4, 7)
    grid_axes, fine_axes = load_axes(group + 11, RANK, 3), load_axes(group + 11 + 3 * RANK, RANK, 3)
    fine, coarse = select_pointer(maps, fine_index), select_pointer(maps, coarse_index)

    lanes, columns = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    taps, channel_vectors = divide_encoded(lane_start + lanes // VECTOR, window, multiplier, shift)
    row_offset, pitch, axis_taps = 0, 1, ()
    for axis in tl.static_range(RANK):
        axis_taps += (taps % 3,)
        row_offset += taps % 3 * pitch
        pitch *= fine_axes[axis][0]
        taps //= 3
    lane_vectors = row_offset * fine_width + channel_start + channel_vectors

    total = tl.full((BLOCK_M, BLOCK_N), 0.0, tl.float32)
    for start in range(row_start, row_stop, BLOCK_K):
        rows = start + tl.arange(0, BLOCK_K)
        fine_rows, positions = locate_rows(rows, grid_axes, fine_axes)
        row_mask = (rows < row_stop)[:, None]
        mask = row_mask & (taps == 0)[None, :]
        for axis in tl.static_range(RANK):
            mask &= is_inside(positions[axis][:, None] + axis_taps[axis][None, :], fine_axes[axis][0])
        fine_vectors = (fine_rows * fine_width)[:, None] + lane_vectors[None, :]
        fine_block = tl.load(locate_vectors(fine, fine_vectors) + (lanes % VECTOR)[None, :], mask, 0.0)
        coarse_pointers = locate_vectors(coarse, (rows * coarse_width + column_start)[:, None]) + columns[None, :]
        coarse_block = tl.load(coarse_pointers, row_mask & (columns < column_count * VECTOR)[None, :], 0.0)
        total = tl.dot(tl.trans(fine_block), coarse_block, total, input_precision="ieee")
    block = partial_gradients + partial_index.to(tl.int64) * (BLOCK_M * BLOCK_N)
    tl.store(block + lanes[:, None] * BLOCK_N + columns[None, :], total, (taps == 0)[:, None])


@triton.jit
def sum_weight_gradient(
    partial_gradients: tl.tuple, programs: tl.tensor, gradient: tl.tensor, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
) -> None:
    """Sums the partial blocks of one vector of lanes, and stores the result in the packed weight layout."""
    record = programs + 9 * tl.program_id(0)
    buffer_index, partial_start, partial_count, partial_pitch, lane_pitch = load_fields(record, 5)
    column_count, gradient_start, lane_stride, column_stride = load_fields(record + 5, 4)
    lanes, columns = tl.arange(0, VECTOR)[:, None], tl.arange(0, BLOCK_N)[None, :]
    buffer, column_mask = select_pointer(partial_gradients, buffer_index), columns < column_count * VECTOR
    total = tl.full((BLOCK_K, VECTOR, BLOCK_N), 0.0, tl.float32)
    for start in range(0, partial_count, BLOCK_K):
        partials = start + tl.arange(0, BLOCK_K)[:, None, None]
        vectors = partial_start + partials * partial_pitch + (lanes * lane_pitch)[None]
        addresses = locate_vectors(buffer, vectors) + columns[None]
        total += tl.load(addresses, (partials < partial_count) & column_mask[None], 0.0)
    pointers = gradient + gradient_start + lanes * lane_stride + columns * column_stride
    tl.store(pointers, tl.sum(total, 0), column_mask)


@triton.jit
def reduce_statistics(
    partials: tl.tuple, programs: tl.tensor, statistics: tl.tensor, MOMENTS: tl.constexpr, BLOCK_M: tl.constexpr
) -> None:
    """Reduces the per-block records of one vector of channels to two values per channel.

    With `MOMENTS`, records of (mean, squared deviations, count) give the mean and the variance. Otherwise records of
    two sums give their totals.
    """
    map_index, block_count, width, vector = load_fields(programs + 4 * tl.program_id(0), 4)
    records = locate_vectors(select_pointer(partials, map_index), vector) + tl.arange(0, VECTOR)[None, :]
    first, second = tl.full((BLOCK_M, VECTOR), 0.0, tl.float32), tl.full((BLOCK_M, VECTOR), 0.0, tl.float32)
    counts, pivot = tl.full((BLOCK_M, VECTOR), 0.0, tl.float32), tl.load(records)
    for start in range(0, block_count, BLOCK_M):
        blocks = start + tl.arange(0, BLOCK_M)[:, None]
        record, mask = locate_vectors(records, blocks * (3 if MOMENTS else 2) * width), blocks < block_count
        first_values, second_values = tl.load(record, mask, 0.0), tl.load(record + width * VECTOR, mask, 0.0)
        if MOMENTS:
            count, deviation = tl.load(record + 2 * width * VECTOR, mask, 0.0), first_values - pivot
            first_values = count * deviation
            second_values += first_values * deviation
            counts += count
        first += first_values
        second += second_values
    first_total, second_total = tl.sum(first, 0)[None, :], tl.sum(second, 0)[None, :]
    if MOMENTS:
        count_total = tl.sum(counts, 0)[None, :]
        mean_deviation = first_total / count_total
        first_total = pivot + mean_deviation
        second_total = apply_relu(second_total / count_total - mean_deviation * mean_deviation)
    channels = tl.program_id(0) * VECTOR + tl.arange(0, VECTOR)[None, :]
    tl.store(statistics + channels, first_total)
    tl.store(statistics + tl.num_programs(0) * VECTOR + channels, second_total)


@triton.jit
def apply_batch_norm(
    sums: tl.tuple,
    skips: tl.tuple,
    moments: tl.tensor,
    affine: tl.tensor,
    gradients: tl.tuple,
    affine_gradient: tl.tensor,
    programs: tl.tensor,
    groups: tl.tensor,
    outputs: tl.tuple,
    skip_gradients: tl.tuple,
    MODE: tl.constexpr,
    RESIDUAL: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Applies training-mode batch norm, the skip and ReLU to one block, or one of the two passes of their gradient.

    By MODE, `outputs` are the activations ("forward"), per-block sums for the gradients of the offset and the scale
    ("affine_gradient"), or the gradients of `sums` ("input_gradient").
    """
    group_index, block_index = load_fields(programs + 2 * tl.program_id(0), 2)
    group = groups + 8 * group_index
    fields = load_fields(group, 8)
    map_index, width, column_start, row_count, channel_start, channel_count, skip_index, value_count = fields
    rows = block_index * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = column_start * VECTOR + tl.arange(0, BLOCK_N)[None, :]
    column_mask, channels, plane = columns < width * VECTOR, channel_start * VECTOR + columns, channel_count * VECTOR
    offsets, mask = (rows * width).to(tl.int64) * VECTOR + columns, (rows < row_count) & column_mask

    x = tl.load(select_pointer(sums, map_index) + offsets, mask, 0.0).to(tl.float32)
    inverse_std = tl.rsqrt(tl.load(moments + plane + channels, column_mask, 1.0) + EPSILON)
    standardized = (x - tl.load(moments + channels, column_mask, 0.0)) * inverse_std
    scale = tl.load(affine + plane + channels, column_mask, 0.0)
    y = standardized * scale + tl.load(affine + channels, column_mask, 0.0)
    if RESIDUAL:  # noqa: SIM102
        if skip_index >= 0:
            y += tl.load(select_pointer(skips, skip_index) + offsets, mask, 0.0)
    output = select_pointer(outputs, map_index)
    if MODE == "forward":
        tl.store(output + offsets, apply_relu(y), mask)
    else:
        gradient = tl.load(select_pointer(gradients, map_index) + offsets, mask, 0.0).to(tl.float32)
        gradient = tl.where(y > 0, gradient, 0.0)
        if MODE == "affine_gradient":
            record = locate_vectors(output, block_index * 2 * width) + columns
            tl.store(record, tl.sum(gradient, 0)[None, :], column_mask)
            tl.store(record + width * VECTOR, tl.sum(gradient * standardized, 0)[None, :], column_mask)
        else:
            inverse_count = 1.0 / value_count.to(tl.float32, bitcast=True)
            offset_term = tl.load(affine_gradient + channels, column_mask, 0.0) * inverse_count
            scale_term = tl.load(affine_gradient + plane + channels, column_mask, 0.0) * inverse_count
            pointers = output + offsets
            tl.store(pointers, (gradient - offset_term - standardized * scale_term) * (scale * inverse_std), mask)
            if RESIDUAL:  # noqa: SIM102
                if skip_index >= 0:
                    tl.store(select_pointer(skip_gradients, skip_index) + offsets, gradient, mask)
