"""Translation rules from JAX primitives to ONNX operators.

A rule takes the graph builder, the IR operation and its operands, and returns the result tensor or a list of them.
"""

import dataclasses
import itertools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cnf_jax.errors import UserError
from cnf_jax.exporters.ir import RESIZE_MODES, Operation, unbroadcast_constant
from cnf_jax.exporters.ir_passes import find_sparse_indices, get_kernel_output_axis
from cnf_jax.exporters.onnx_graph import GraphBuilder, Tensor, align_constant, drop_singleton_axes

Rule = Callable[..., Tensor | list[Tensor]]
_RULES: dict[str, Rule] = {}
_SUPPORTED_DTYPES = ("float32", "int32", "bool")


def translate_operation(graph: GraphBuilder, op: Operation, operands: Sequence[Tensor | np.ndarray]) -> list[Tensor]:
    _check_supported(op, op.name in _RULES)
    for result in op.results:
        _check_supported(op, result.dtype.name in _SUPPORTED_DTYPES, f"with dtype {result.dtype.name}")
        _check_supported(op, 0 not in result.shape, "with an empty result")
    results = _RULES[op.name](graph, op, *operands)
    return results if isinstance(results, list) else [results]


def _check_supported(op: Operation, is_supported: Any, usage: str = "") -> None:
    if not is_supported:
        raise UserError(
            f"The model uses the JAX primitive {f'{op.name!r} {usage}'.strip()}, which the ONNX exporter does not "
            "support. Export it as StableHLO, with an output path that ends in .stablehlo."
        )


def _register_rule(*primitive_names: str) -> Callable[[Rule], Rule]:
    def add_rule(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(primitive_names, rule))
        return rule

    return add_rule


def _create_result(op: Operation, name: str, axes: Sequence[int]) -> Tensor:
    return Tensor.from_axes(name, op.results[0].shape, axes)


# Elementwise operations. An entry is an ONNX operator, or a function of `add_node`, the operation and its operands.

_ONE = np.ones((), np.float32)
_ELEMENTWISE: dict[str, Any] = {
    **{name: name.title() for name in ("abs", "add", "ceil", "cos", "div", "erf", "exp", "floor", "log", "min")},
    **{name: name.title() for name in ("mul", "neg", "pow", "sign", "sin", "sqrt", "sub", "tanh", "and", "or", "not")},
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "lt": "Less",
    "logistic": "Sigmoid",
    "clamp": lambda add_node, op, minimum, x, maximum: add_node("Min", add_node("Max", x, minimum), maximum),
    "erfc": lambda add_node, op, x: add_node("Sub", _ONE, add_node("Erf", x)),
    "expm1": lambda add_node, op, x: add_node("Sub", add_node("Exp", x), _ONE),
    "integer_pow": lambda add_node, op, x: add_node("Pow", x, np.array(op.params["y"], np.float32)),
    "log1p": lambda add_node, op, x: add_node("Log", add_node("Add", x, _ONE)),
    "max": lambda add_node, op, x, y: add_node("Relu", x) if _is_zero(y) else add_node("Max", x, y),
    "ne": lambda add_node, op, x, y: add_node("Not", add_node("Equal", x, y)),
    "rsqrt": lambda add_node, op, x: add_node("Reciprocal", add_node("Sqrt", x)),
    "select_n": lambda add_node, op, condition, on_false, on_true: add_node("Where", condition, on_true, on_false),
    "square": lambda add_node, op, x: add_node("Mul", x, x),
}


def _is_zero(x: str | np.ndarray) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == np.float32 and not x.any()


@_register_rule(*_ELEMENTWISE)
def _translate_elementwise(graph: GraphBuilder, op: Operation, *operands: Any) -> Tensor:
    if op.name in ("and", "or", "not", "select_n"):
        _check_supported(op, op.operands[0].dtype == bool, "on integers")
    shape = op.results[0].shape
    tensors = {
        i: graph.reshape_tensor(x, x.shape or [1] * len(shape)) for i, x in enumerate(operands) if isinstance(x, Tensor)
    }
    constants = {i: unbroadcast_constant(x) for i, x in enumerate(operands) if i not in tensors}
    largest = max(tensors.values(), key=lambda x: math.prod(x.shape))
    axes = largest.extend_layout(drop_singleton_axes(shape, range(len(shape))))
    inputs: dict[int, Any] = {i: align_constant(x, axes) for i, x in constants.items()}
    has_same_layout = all((x.shape, x.layout) == (shape, largest.layout) for x in tensors.values())
    if has_same_layout and all(x.size == 1 for x in constants.values()):
        inputs |= {i: graph.add_reshape(x, largest.onnx_shape) for i, x in tensors.items()}
        result = largest
    else:  # the constants are unbroadcast, so the node's output may be smaller than `shape`
        inputs |= {i: graph.convert_layout(x, axes) for i, x in tensors.items()}
        operand_shapes = [x.shape for x in tensors.values()] + [x.shape for x in constants.values()]
        result = Tensor.from_axes("", np.broadcast_shapes(*operand_shapes), axes)
    entry, arguments = _ELEMENTWISE[op.name], [inputs[i] for i in range(len(operands))]
    name = graph.add_node(entry, *arguments) if isinstance(entry, str) else entry(graph.add_node, op, *arguments)
    return _broadcast_tensor(graph, dataclasses.replace(result, name=name), shape)


@_register_rule("convert_element_type")
def _translate_cast(graph: GraphBuilder, op: Operation, x: Tensor) -> Tensor:
    return dataclasses.replace(x, name=graph.add_cast(x.name, op.results[0].dtype))


# Convolutions and matrix products


@_register_rule("conv_general_dilated")
def _translate_convolution(graph: GraphBuilder, op: Operation, x: Tensor, kernel: np.ndarray) -> Tensor:
    params = op.params
    _check_supported(op, isinstance(kernel, np.ndarray), "with a kernel that depends on the input")
    (batch_axis, *input_axes), kernel_axes, (_, *output_axes) = params["dimension_numbers"]
    _check_supported(op, x.shape[batch_axis] == params["batch_group_count"] == 1, "on a batch within one example")
    kernel, padding = kernel.transpose(kernel_axes), np.array(params["padding"]).T  # [outputs, inputs, *taps]
    strides, dilation, group_count = params["window_strides"], params["lhs_dilation"], params["feature_group_count"]
    if max(dilation) == 1:
        operator, attributes = "Conv", {"strides": strides, "group": group_count}
    else:  # a dilated input, as on an up edge, is a transposed convolution with the flipped kernel
        _check_supported(op, max(strides) == group_count == 1, "with a dilated input, and strides or groups")
        padding = np.subtract(kernel.shape[2:], 1) * params["rhs_dilation"] - padding
        output_padding = np.maximum(-padding[1], 0)
        _check_supported(op, (output_padding < dilation).all(), f"with padding {params['padding']}")
        padding[1] += output_padding
        kernel = np.flip(kernel, tuple(range(2, kernel.ndim))).swapaxes(0, 1)
        operator, attributes = "ConvTranspose", {"strides": dilation, "output_padding": output_padding.tolist()}
    _check_supported(op, padding.min() >= 0, f"with padding {params['padding']}")
    attributes |= {"kernel_shape": kernel.shape[2:], "dilations": params["rhs_dilation"]}
    inputs = [graph.convert_layout(x, input_axes), _pack_kernel(graph, kernel), *_list_bias_inputs(op)]
    name = graph.add_node(operator, *inputs, pads=padding.ravel().tolist(), **attributes)
    return _create_result(op, name, output_axes)


def _pack_kernel(graph: GraphBuilder, kernel: np.ndarray) -> str | np.ndarray:
    """Stores only the nonzero filters of a sparse `kernel`. A runtime unpacks them once, during constant folding."""
    if (indices := find_sparse_indices(kernel)) is None:
        return kernel
    return graph.add_node("ScatterND", graph.add_node("ConstantOfShape", kernel.shape), indices, kernel[*indices.T])


def _list_bias_inputs(op: Operation) -> list[np.ndarray]:
    return [] if op.bias is None else [op.bias]


@_register_rule("dot_general")
def _translate_dot(graph: GraphBuilder, op: Operation, x: Tensor, kernel: Any) -> Tensor:
    if get_kernel_output_axis(op) is None:
        return _translate_einsum(graph, op, graph.convert_to_tensor(x), graph.convert_to_tensor(kernel))
    channel_axis, (in_channels, out_channels) = len(x.shape) - 1, kernel.shape
    other_axes, bias = [axis for axis in x.layout if axis != channel_axis], _list_bias_inputs(op)
    if not other_axes:
        name = graph.add_node("Gemm", graph.add_reshape(x, [in_channels]), kernel, *bias)
        return _create_result(op, name, [channel_axis])
    if x.layout[0] == channel_axis:  # a pointwise convolution needs no transpose
        is_feature_map = x.onnx_shape[0] == in_channels and len(x.onnx_shape) <= 4
        size = x.onnx_shape[1:] if is_feature_map else (math.prod(x.onnx_shape) // in_channels,)
        kernel = kernel.T.reshape(out_channels, in_channels, *[1] * len(size))
        name = graph.add_node("Conv", graph.add_reshape(x, (in_channels, *size)), kernel, *bias)
        return dataclasses.replace(_create_result(op, name, x.layout), onnx_shape=(out_channels, *size))
    axes = [*other_axes, channel_axis]
    name = graph.add_node("MatMul", graph.convert_layout(x, axes), kernel)
    return _create_result(op, graph.add_node("Add", name, *bias) if bias else name, axes)


def _translate_einsum(graph: GraphBuilder, op: Operation, x: Tensor, y: Tensor) -> Tensor:
    (x_contracted, y_contracted), (x_batch, y_batch) = op.params["dimension_numbers"]
    lhs, rhs = list(string.ascii_lowercase[: len(x.shape)]), list(string.ascii_lowercase[13:][: len(y.shape)])
    for x_axis, y_axis in zip([*x_contracted, *x_batch], [*y_contracted, *y_batch], strict=True):
        rhs[y_axis] = lhs[x_axis]
    output = [lhs[axis] for axis in x_batch] + [letter for letter in lhs + rhs if (letter in lhs) != (letter in rhs)]
    equation = f"z{''.join(lhs)},z{''.join(rhs)}->z{''.join(output)}"
    inputs = (graph.convert_layout(operand, range(len(operand.shape))) for operand in (x, y))
    return _create_result(op, graph.add_node("Einsum", *inputs, equation=equation), range(len(output)))


# Reductions


@_register_rule("reduce_sum", "reduce_max", "reduce_min", "reduce_prod")
def _translate_reduction(graph: GraphBuilder, op: Operation, x: Tensor) -> Tensor:
    reduced_axes = op.params["axes"]
    if not (onnx_axes := [1 + index for index, axis in enumerate(x.layout) if axis in reduced_axes]):
        return graph.reshape_tensor(x, op.results[0].shape)
    name = graph.add_node(op.name.title().replace("_", ""), graph.convert_layout(x, x.layout), onnx_axes, keepdims=0)
    kept_axes = [axis for axis in range(len(x.shape)) if axis not in reduced_axes]
    return _create_result(op, name, [kept_axes.index(axis) for axis in x.layout if axis in kept_axes])


@_register_rule("reduce_window_max", "reduce_window_sum")
def _translate_pool(graph: GraphBuilder, op: Operation, x: Tensor) -> Tensor:
    params, channel_axis = op.params, len(x.shape) - 1
    window, strides, padding = params["window_dimensions"], params["window_strides"], np.array(params["padding"])
    is_spatial = all((window[axis], strides[axis], *padding[axis]) == (1, 1, 0, 0) for axis in (0, -1))
    is_undilated = max(*params["base_dilation"], *params["window_dilation"]) == 1
    is_pool = x.shape[0] == 1 and 2 <= channel_axis <= 4 and is_spatial and is_undilated
    _check_supported(op, is_pool, "other than as an undilated pool over 1 to 3 spatial axes")
    _check_supported(op, ((padding.T >= 0) & (window > padding.T)).all(), f"with padding {params['padding']}")
    axes = [channel_axis, *range(1, channel_axis)]
    attributes = {"kernel_shape": window[1:-1], "strides": strides[1:-1], "pads": padding[1:-1].T.ravel().tolist()}
    if op.name == "reduce_window_max":
        return _create_result(op, graph.add_node("MaxPool", graph.convert_layout(x, axes), **attributes), axes)
    means = graph.add_node("AveragePool", graph.convert_layout(x, axes), count_include_pad=1, **attributes)
    return _create_result(op, graph.add_node("Mul", means, np.array(math.prod(window), np.float32)), axes)


@_register_rule(*RESIZE_MODES)
def _translate_resize(graph: GraphBuilder, op: Operation, x: Tensor) -> Tensor:
    _check_supported(op, x.shape[0] == 1, "on a batch within one example")
    axes = [len(x.shape) - 1, *range(1, len(x.shape) - 1)]
    factors = np.array([1, *(op.results[0].shape[axis] / x.shape[axis] for axis in axes)], np.float32)
    attributes = {"mode": RESIZE_MODES[op.name]}
    if attributes["mode"] == "nearest":  # equal to the defaults at an integer factor; onnxruntime optimizes only these
        attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return _create_result(op, graph.add_node("Resize", graph.convert_layout(x, axes), "", factors, **attributes), axes)


# Shape manipulation and indexing


@_register_rule("reshape", "squeeze")
def _translate_reshape(graph: GraphBuilder, op: Operation, x: Tensor) -> Tensor:
    if op.name == "reshape" and op.params["dimensions"] is not None:
        x = _permute_axes(x, op.params["dimensions"])
    return graph.reshape_tensor(x, op.results[0].shape)


@_register_rule("transpose")
def _translate_transpose(graph: GraphBuilder, op: Operation, x: Tensor) -> Tensor:
    return _permute_axes(x, op.params["permutation"])


def _permute_axes(x: Tensor, permutation: Sequence[int]) -> Tensor:
    shape, layout = tuple(x.shape[axis] for axis in permutation), tuple(map(list(permutation).index, x.layout))
    return dataclasses.replace(x, shape=shape, layout=layout)


@_register_rule("broadcast_in_dim")
def _translate_broadcast(graph: GraphBuilder, op: Operation, x: Tensor) -> Tensor:
    shape, lengths = op.results[0].shape, dict(zip(op.params["broadcast_dimensions"], x.shape, strict=True))
    x = graph.reshape_tensor(x, [lengths.get(axis, 1) for axis in range(len(shape))])
    return _broadcast_tensor(graph, x, shape)


def _broadcast_tensor(graph: GraphBuilder, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    if x.shape == shape:
        return x
    axes = x.extend_layout(drop_singleton_axes(shape, range(len(shape))))
    name = graph.add_node("Expand", graph.convert_layout(x, axes), [1, *(shape[axis] for axis in axes)])
    return Tensor.from_axes(name, shape, axes)


@_register_rule("slice")
def _translate_slice(graph: GraphBuilder, op: Operation, x: Tensor) -> Tensor:
    strides = op.params["strides"] or [1] * len(x.shape)
    ranges = map(range, op.params["start_indices"], op.params["limit_indices"], strides)
    return _slice_tensor(graph, x, dict(enumerate(ranges)))


@_register_rule("split", "unstack")
def _translate_split(graph: GraphBuilder, op: Operation, x: Tensor) -> list[Tensor]:
    offsets = [0, *itertools.accumulate(op.params.get("sizes", [1] * len(op.results)))]
    parts = [_slice_tensor(graph, x, {op.params["axis"]: range(*bounds)}) for bounds in itertools.pairwise(offsets)]
    return [graph.reshape_tensor(part, result.shape) for part, result in zip(parts, op.results, strict=True)]


def _slice_tensor(graph: GraphBuilder, x: Tensor, ranges: dict[int, range]) -> Tensor:
    if not (ranges := {axis: indices for axis, indices in ranges.items() if len(indices) != x.shape[axis]}):
        return x
    starts, stops, strides = zip(*((each.start, each.stop, each.step) for each in ranges.values()), strict=True)
    onnx_axes = [1 + x.layout.index(axis) for axis in ranges]
    name = graph.add_node("Slice", graph.convert_layout(x, x.layout), starts, stops, onnx_axes, strides)
    shape = [len(ranges.get(axis, range(length))) for axis, length in enumerate(x.shape)]
    return Tensor.from_axes(name, shape, x.layout)


@_register_rule("pad")
def _translate_pad(graph: GraphBuilder, op: Operation, x: Tensor, fill_value: np.ndarray) -> Tensor:
    widths = np.array(op.params["padding_config"])  # [axes, (low, high, interior)]
    _check_supported(op, isinstance(fill_value, np.ndarray), "with a fill value that depends on the input")
    _check_supported(op, not widths[:, 2].any(), "with interior padding")
    crops, widths = np.maximum(-widths[:, :2], 0).tolist(), np.maximum(widths[:, :2], 0)
    ranges = {axis: range(low, x.shape[axis] - high) for axis, (low, high) in enumerate(crops)}
    if not all(ranges.values()):  # negative padding crops all of `x`
        return graph.convert_to_tensor(np.broadcast_to(fill_value, op.results[0].shape))
    x = _slice_tensor(graph, x, ranges)
    if not widths.any():
        return x
    axes = x.extend_layout(np.flatnonzero(widths.any(1)).tolist())
    low, high = widths[axes].T.tolist()
    name = graph.add_node("Pad", graph.convert_layout(x, axes), [0, *low, 0, *high], fill_value)
    return _create_result(op, name, axes)


@_register_rule("concatenate", "stack")
def _translate_concatenate(graph: GraphBuilder, op: Operation, *operands: Any) -> Tensor:
    axis, parts = op.params["axis" if op.name == "stack" else "dimension"], list(map(graph.convert_to_tensor, operands))
    if op.name == "stack":
        parts = [graph.reshape_tensor(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts]
    axes = parts[0].extend_layout([axis])
    name = graph.add_node("Concat", *(graph.convert_layout(x, axes) for x in parts), axis=1 + axes.index(axis))
    return _create_result(op, name, axes)


@_register_rule("gather", "rev", "tile")
def _translate_gather(graph: GraphBuilder, op: Operation, x: Tensor, *indices: Any) -> Tensor:
    """Applies the primitive to an array of flat indices, and gathers the resulting indices from `x`."""
    _check_supported(op, all(isinstance(i, np.ndarray) for i in indices), "with indices that depend on the input")
    size = math.prod(x.shape)
    index_op = dataclasses.replace(op, params=op.params | ({"fill_value": -1} if indices else {}))
    flat_indices = np.asarray(index_op.bind_primitive([np.arange(size, dtype=np.int32).reshape(x.shape), *indices])[0])
    _check_supported(op, flat_indices.min() >= 0, "with out-of-bounds indices")
    flattened = graph.convert_layout(graph.reshape_tensor(x, [size]), [0])
    return _create_result(op, graph.add_node("Gather", flattened, flat_indices, axis=1), range(flat_indices.ndim))
