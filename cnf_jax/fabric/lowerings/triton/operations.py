"""One JAX function per kernel: each builds the index tables, declares the outputs and launches the kernel.

Feature maps are [batch, *size, width], with widths padded to a multiple of `VECTOR`. Per-channel values of several
maps are concatenated into float32 arrays of [2, channels]: (mean, variance) or (offset, scale).
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from cnf_jax.fabric.lowerings.triton import block_sizes, index_tables, kernels, launch
from cnf_jax.fabric.lowerings.triton.stages import Connection, MapShape
from cnf_jax.fabric.lowerings.triton.weight_layout import VECTOR

Item = TypeVar("Item")


def convolve(
    mode: Literal["moments", "activate", "transpose"],
    connections: Sequence[Connection],
    sources: Sequence[Array],
    weights: Array,
    addends: Mapping[int, Array],
    biases: Array | None = None,
    activated: Sequence[int] = (),
) -> tuple[list[Array], list[Array]]:
    """Returns each target's sum of `connections` and `addends`, and in mode "moments" its per-block statistics.

    In mode "activate", the targets with indices in `activated` get their slices of `biases`, and ReLU.
    """
    batch_size, dtype = len(sources[0]), weights.dtype
    incoming = _group_by(connections, lambda connection: connection.target_index)
    shapes = {index: edges[0].target for index, edges in sorted(incoming.items())}
    starts = np.cumsum([0, *(shapes[index].width // VECTOR for index in activated)])
    bias_starts, addend_indices = dict(zip(activated, starts, strict=False)), _enumerate_keys(addends)
    outputs: dict[int, tuple[Array, Array]] = {}
    for indices in _group_by(shapes, lambda index: shapes[index].width > block_sizes.NARROW_WIDTH).values():
        edges = [incoming[index] for index in indices]
        blocks = block_sizes.choose_convolution_tiling([*itertools.chain(*edges)], batch_size, dtype.itemsize)
        tables = index_tables.build_convolution_tables(
            edges,
            [addend_indices.get(index, index_tables.ABSENT) for index in indices],
            [bias_starts.get(index, index_tables.ABSENT) for index in indices],
            batch_size,
            blocks,
        )
        target_types = tuple(ShapeDtypeStruct((batch_size, *shapes[i].size, shapes[i].width), dtype) for i in indices)
        moment_types = _describe_partials(tables.block_counts, 3, target_types) if mode == "moments" else None
        targets, moments = launch.launch_kernel(
            kernels.convolve,
            len(tables.programs),
            (tuple(sources), weights, (*addends.values(),) or (weights,), biases, *tables[:3]),
            (target_types, moment_types),
            MODE=mode, RANK=sources[0].ndim - 2, MIXED_TAPS=tables.mixes_taps, BLOCK_K=blocks.block_k,
            **_get_options(blocks),
        )  # fmt: skip
        outputs.update(zip(indices, zip(targets, moments or targets, strict=True), strict=True))
    return [outputs[index][0] for index in shapes], [outputs[index][1] for index in shapes if mode == "moments"]


def compute_weight_gradient(
    connections: Sequence[Connection], sources: Sequence[Array], target_gradients: Sequence[Array]
) -> Array:
    """Returns the gradient of the packed weights. Entries outside a band's blocks are undefined."""
    batch_size, dtype = len(sources[0]), sources[0].dtype
    buffers: list[Array] = []
    sum_programs, block_n = [], 0

    def is_wide(edge: Connection) -> bool:
        return (edge.source if edge.kind == "up" else edge.target).width > block_sizes.NARROW_WIDTH

    for edges in _group_by(connections, is_wide).values():
        blocks = block_sizes.choose_weight_gradient_tiling(edges, batch_size, dtype.itemsize)
        tables = index_tables.build_weight_gradient_tables(edges, len(sources), batch_size, blocks, len(buffers))
        buffers += launch.launch_kernel(
            kernels.compute_weight_gradient,
            len(tables.programs),
            ((*sources, *target_gradients), tables.programs, tables.groups),
            (ShapeDtypeStruct((len(tables.programs), blocks.block_m, blocks.block_n), jnp.float32),),
            RANK=sources[0].ndim - 2, BLOCK_K=blocks.block_k, **_get_options(blocks),
        )  # fmt: skip
        sum_programs.append(tables.sum_programs)
        block_n = max(block_n, blocks.block_n)
    programs = np.concatenate(sum_programs)
    gradient_type = ShapeDtypeStruct((sum(edge.weight_count for edge in connections),), dtype)
    options = {"BLOCK_N": block_n, "BLOCK_K": 512 // block_n}
    inputs = (tuple(buffers), programs)
    return launch.launch_kernel(kernels.sum_weight_gradient, len(programs), inputs, (gradient_type,), **options)[0]


def reduce_statistics(partials: Sequence[Array]) -> Array:
    """Reduces `partials` of [blocks, 3, width] to the mean and variance, or of [blocks, 2, width] to two totals."""
    programs = index_tables.build_statistics_table(map(len, partials), (x.shape[-1] for x in partials))
    output_type = ShapeDtypeStruct((2, len(programs) * VECTOR), jnp.float32)
    options = {"MOMENTS": partials[0].shape[1] == 3, "BLOCK_M": 512, "num_warps": 8}
    inputs = (tuple(partials), programs)
    return launch.launch_kernel(kernels.reduce_statistics, len(programs), inputs, (output_type,), **options)[0]


def apply_batch_norm(
    mode: Literal["forward", "affine_gradient", "input_gradient"],
    sums: Sequence[Array],
    skips: Mapping[int, Array],
    moments: Array,
    affine: Array,
    gradients: Sequence[Array] = (),
    affine_gradient: Array | None = None,
    device_count: int = 1,
) -> tuple[tuple[Array, ...], dict[int, Array]]:
    """Returns the kernel's outputs per map, and in mode "input_gradient" the gradients of `skips`."""
    shapes = [MapShape(x.shape[1:-1], x.shape[-1]) for x in sums]
    blocks, batch_size = block_sizes.choose_norm_tiling(shapes), len(sums[0])
    *tables, block_counts = index_tables.build_norm_tables(
        shapes, _enumerate_keys(skips), batch_size, device_count, blocks
    )
    output_types = _describe_partials(block_counts, 2, sums) if mode == "affine_gradient" else _describe_arrays(sums)
    skip_types = _describe_arrays(skips.values()) if mode == "input_gradient" else ()
    outputs, skip_gradients = launch.launch_kernel(
        kernels.apply_batch_norm,
        len(tables[0]),
        (tuple(sums), (*skips.values(),) or None, moments, affine, tuple(gradients) or None, affine_gradient, *tables),
        (output_types, skip_types or None),
        MODE=mode, RESIDUAL=bool(skips), **_get_options(blocks),
    )  # fmt: skip
    return outputs, dict(zip(skips, skip_gradients or (), strict=False))


def _get_options(blocks: block_sizes.Tiling) -> dict[str, int]:
    schedule = {"num_warps": blocks.num_warps, "num_stages": blocks.num_stages}
    return {"BLOCK_M": blocks.block_m, "BLOCK_N": blocks.block_n, **schedule}


def _describe_arrays(arrays: Iterable[Array]) -> tuple[ShapeDtypeStruct, ...]:
    return tuple(ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)


def _describe_partials(block_counts: Sequence[int], field_count: int, maps: Sequence[Any]) -> tuple:
    shapes = ((count, field_count, x.shape[-1]) for count, x in zip(block_counts, maps, strict=True))
    return tuple(ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)


def _enumerate_keys(arrays: Mapping[int, Array]) -> dict[int, int]:
    return {key: index for index, key in enumerate(arrays)}


def _group_by(items: Iterable[Item], get_key: Callable[[Item], int]) -> dict[int, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return groups
