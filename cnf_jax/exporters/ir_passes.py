"""Optimization passes for inference: batch norm is folded into kernels, and selects become maxima and max pools."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from cnf_jax.exporters import ir
from cnf_jax.exporters.ir import Operation, Program, Value, filter_values, record_call

Rewrite = Callable[[list[Operation], Operation, Counter[Value]], Value | None]
"""Takes the preceding operations, an operation and each value's use count. Returns the result's replacement or None."""


def simplify_program(program: Program) -> Program:
    for rewrite in (_fold_channel_affine, _replace_select_with_max, _replace_max_with_pool):
        program = _apply_rewrite(program, rewrite)
    return program


def get_kernel_output_axis(op: Operation) -> int | None:
    """Returns the output axis of the constant kernel of a channels-last convolution or matrix product, else None."""
    if op.name not in ("conv_general_dilated", "dot_general") or isinstance(op.operands[1], Value):
        return None
    x, kernel = op.operands
    layout, last_axis = op.params["dimension_numbers"], len(x.shape) - 1
    if op.name == "dot_general":
        contracts_last_axis = [list(axes) for pair in layout for axes in pair] == [[last_axis], [0], [], []]
        return 1 if kernel.ndim == 2 and contracts_last_axis else None
    return layout.rhs_spec[0] if layout.out_spec[1] == last_axis else None


def find_sparse_indices(kernel: np.ndarray) -> np.ndarray | None:
    """Returns the [count, 2] indices of the nonzero filters of an [a, b, *taps] `kernel`, or None if it is dense."""
    is_nonzero = kernel.reshape(*kernel.shape[:2], -1).any(-1)
    return np.argwhere(is_nonzero) if 0 < is_nonzero.mean() <= 0.5 and kernel.size > is_nonzero.size else None


def _apply_rewrite(program: Program, rewrite: Rewrite) -> Program:
    uses = [*(operand for op in program.operations for operand in op.operands), *program.outputs.values()]
    use_counts = Counter(filter_values(uses))
    operations: list[Operation] = []
    replacements: dict[Value, Value] = {}

    def resolve_operand(operand: Any) -> Any:
        return replacements.get(operand, operand) if isinstance(operand, Value) else operand

    for op in program.operations:
        op.operands = list(map(resolve_operand, op.operands))
        if (replacement := rewrite(operations, op, use_counts)) is None:
            operations.append(op)
        else:
            replacements[op.results[0]], use_counts[replacement] = replacement, use_counts[op.results[0]]
    outputs = {name: resolve_operand(output) for name, output in program.outputs.items()}
    return ir.eliminate_dead_code(Program(program.input, operations, outputs))


def _fold_channel_affine(operations: list[Operation], op: Operation, use_counts: Counter[Value]) -> Value | None:
    """Folds a per-channel scale or offset into the convolutions or matrix products that compute its operand."""
    if op.name not in ("add", "sub", "mul", "div") or len(filter_values(op.operands)) > 1:
        return None
    is_commutative = op.name in ("add", "mul")
    x, constant = op.operands[:: -1 if is_commutative and isinstance(op.operands[1], Value) else 1]
    if not isinstance(x, Value) or x.shape != op.results[0].shape or x.dtype != np.float32:
        return None
    constant = ir.unbroadcast_constant(constant)
    if set(constant.shape[:-1]) - {1} or not (products := _find_summed_products(x, use_counts)):
        return None
    per_channel = np.broadcast_to(constant.ravel(), x.shape[-1])
    if op.name in ("add", "sub"):
        product, offset = products[0], per_channel if is_commutative else -per_channel
        product.bias = offset if product.bias is None else product.bias + offset
        return x
    scale = per_channel if is_commutative else 1 / per_channel
    for product in products:
        kernel = product.operands[1]
        other_axes = [axis for axis in range(kernel.ndim) if axis != get_kernel_output_axis(product)]
        product.operands[1] = kernel * np.expand_dims(scale, other_axes)
        product.bias = None if product.bias is None else product.bias * scale
    return x


def _find_summed_products(total: Value, use_counts: Counter[Value]) -> list[Operation]:
    """Returns the products that sum to `total`, or [] if `total` has another term or a term has a second use."""
    products, pending = [], [total]
    while pending:
        value = pending.pop()
        if not isinstance(value, Value) or (op := value.producer) is None or use_counts[value] > 1:
            return []
        if value.shape[-1:] != total.shape[-1:]:
            return []
        if get_kernel_output_axis(op) is not None:
            products.append(op)
        elif op.name in ("add", "slice", *ir.RESIZE_MODES) or (op.name == "reshape" and not op.params["dimensions"]):
            pending += op.operands
        else:
            return []
    return products[::-1]


def _replace_select_with_max(operations: list[Operation], op: Operation, use_counts: Counter[Value]) -> Value | None:
    """Replaces `where(a > b, a, b)`, which MaxOut and pooling use for its gradient, with `max(a, b)`."""
    is_where = op.name == "select_n" and len(op.operands) == 3
    if not is_where or not (comparison := _match_producer(op.operands[0], "gt", "ge", "lt")):
        return None
    _, on_false, on_true = op.operands
    larger, smaller = comparison.operands[:: -1 if comparison.name == "lt" else 1]
    return record_call(operations, lax.max, on_true, on_false) if larger is on_true and smaller is on_false else None


def _replace_max_with_pool(operations: list[Operation], op: Operation, use_counts: Counter[Value]) -> Value | None:
    """Replaces the maximum of adjacent pairs along a spatial axis with a max pool."""
    if op.name != "max" or not (unstack := _match_producer(op.operands[0], "unstack")):
        return None
    reshape = _match_producer(unstack.operands[0], "reshape")
    if not reshape or set(filter_values(op.operands)) != set(unstack.results):
        return None
    (x,), shape, pooled_axis = reshape.operands, op.results[0].shape, unstack.params["axis"] - 1
    window = tuple(2 if axis == pooled_axis else 1 for axis in range(len(shape)))
    is_pool = 0 < pooled_axis < len(shape) - 1 and x.shape == tuple(np.multiply(shape, window))
    if not is_pool or x.dtype != np.float32 or reshape.params["dimensions"] is not None:
        return None
    return record_call(operations, lambda x: lax.reduce_window(x, -np.inf, lax.max, window, window, "VALID"), x)


def _match_producer(operand: Any, *primitive_names: str) -> Operation | None:
    producer = operand.producer if isinstance(operand, Value) else None
    return producer if producer and producer.name in primitive_names else None
