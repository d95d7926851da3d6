"""The exporters' intermediate representation (IR): a traced function as a flat list of JAX primitives.

Tracing inlines calls, unrolls scans and evaluates every operation whose operands are constants.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

_CALL_PRIMITIVES = {"jit", "closed_call", "eval_jaxpr", "remat2", "custom_jvp_call", "custom_vjp_call"}
_IDENTITY_PRIMITIVES = {"copy", "name", "optimization_barrier", "sharding_constraint", "stop_gradient"}
RESIZE_MODES = {"upsample_nearest": "nearest", "upsample_linear": "linear"}
"""The functions of `fabric.upsampling`, which are not inlined, with the mode of each in ONNX's `Resize`."""


@dataclass(eq=False)
class Value:
    """An array that depends on the program's input. Constants are NumPy arrays."""

    shape: tuple[int, ...]
    dtype: np.dtype
    producer: "Operation | None" = field(default=None, repr=False)


@dataclass(eq=False)
class Operation:
    """One application of a JAX primitive."""

    primitive: Primitive
    params: dict[str, Any]
    operands: list[Any]  # each is a `Value` or a constant
    results: list[Value]
    bias: np.ndarray | None = None  # added along the last axis of a convolution or a matrix product

    @property
    def name(self) -> str:
        is_resize = self.primitive.name == "jit" and self.params["name"] in RESIZE_MODES
        return self.params["name"] if is_resize else self.primitive.name

    def bind_primitive(self, operands: Sequence[Any]) -> list[Any]:
        results = self.primitive.bind(*operands, **self.params)
        return list(results) if self.primitive.multiple_results else [results]


class Program(NamedTuple):
    input: Value
    operations: list[Operation]
    outputs: dict[str, Value | np.ndarray]


def trace_program(
    function: Callable[[Any, Any], dict[str, Any]], constants: Any, input_shape: tuple[int, ...]
) -> Program:
    """Returns the program of `function(constants, x)` for a float32 `x` of `input_shape`, without dead code."""
    operations: list[Operation] = []
    x = Value(input_shape, np.dtype(np.float32))
    outputs = record_call(operations, function, jax.tree.map(_convert_constant, constants), x)
    return eliminate_dead_code(Program(x, operations, outputs))


def record_call(operations: list[Operation], function: Callable[..., Any], *operands: Any) -> Any:
    """Traces `function` on pytrees of `operands`, appends its operations to `operations`, and returns its results."""
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), operands)
    jaxpr, outputs = jax.make_jaxpr(function, return_shape=True)(*shapes)
    return jax.tree.unflatten(jax.tree.structure(outputs), _inline_jaxpr(operations, jaxpr, jax.tree.leaves(operands)))


def eliminate_dead_code(program: Program) -> Program:
    live_values, live_operations = set(filter_values(program.outputs.values())), []
    for operation in reversed(program.operations):
        if live_values.intersection(operation.results):
            live_values.update(filter_values(operation.operands))
            live_operations.append(operation)
    return program._replace(operations=live_operations[::-1])


def filter_values(operands: Iterable[Any]) -> list[Value]:
    """Returns the `operands` that are not constants."""
    return [operand for operand in operands if isinstance(operand, Value)]


def unbroadcast_constant(constant: np.ndarray) -> np.ndarray:
    """Returns the smallest array of the same rank that broadcasts to `constant`."""
    for axis, length in enumerate(constant.shape):
        first_slice = constant[(slice(None),) * axis + (slice(1),)]
        if length > 1 and (constant.strides[axis] == 0 or (constant == first_slice).all()):
            constant = first_slice
    return constant


def _convert_constant(x: Any, dtype: Any = None) -> Any:
    is_prng_key = isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    return x if is_prng_key else np.asarray(x, dtype)


def _inline_jaxpr(operations: list[Operation], closed_jaxpr: Any, operands: Sequence[Any]) -> list[Any]:
    jaxpr = getattr(closed_jaxpr, "jaxpr", closed_jaxpr)
    constants = zip(jaxpr.constvars, getattr(closed_jaxpr, "consts", ()), strict=True)
    bindings = {variable: _convert_constant(constant, variable.aval.dtype) for variable, constant in constants}
    bindings.update(zip(jaxpr.invars, operands, strict=True))

    def read_atom(atom: Any) -> Any:
        return _convert_constant(atom.val, atom.aval.dtype) if hasattr(atom, "val") else bindings[atom]

    for equation in jaxpr.eqns:
        operation = Operation(equation.primitive, dict(equation.params), list(map(read_atom, equation.invars)), [])
        operation.results = [Value(result.aval.shape, result.aval.dtype, operation) for result in equation.outvars]
        bindings.update(zip(equation.outvars, _record_operation(operations, operation), strict=True))
    return list(map(read_atom, jaxpr.outvars))


def _record_operation(operations: list[Operation], operation: Operation) -> list[Any]:
    """Inlines, evaluates or appends `operation`, and returns its results."""
    name, params, operands = operation.name, operation.params, operation.operands
    if name in _CALL_PRIMITIVES:
        return _inline_jaxpr(operations, params["call_jaxpr" if "call_jaxpr" in params else "jaxpr"], operands)
    if name == "scan":
        return _unroll_scan(operations, operation)
    if name == "cond" and not isinstance(operands[0], Value):
        return _inline_jaxpr(operations, params["branches"][int(operands[0])], operands[1:])
    if name in _IDENTITY_PRIMITIVES or (name == "convert_element_type" and operands[0].dtype == params["new_dtype"]):
        return operands
    if not filter_values(operands):
        return _evaluate_constants(operation)
    if name == "dynamic_slice" and not filter_values(operands[1:]):
        sizes = params["slice_sizes"]
        starts = np.clip(operands[1:], 0, np.subtract(operands[0].shape, sizes))
        limits = starts + sizes
        return [record_call(operations, lambda x: lax.slice(x, starts.tolist(), limits.tolist()), operands[0])]
    operations.append(operation)
    return operation.results


def _unroll_scan(operations: list[Operation], scan: Operation) -> list[Any]:
    params = scan.params
    if "ft_in" in params:  # newer versions of jax
        constant_count, carry_count, _ = map(len, params["ft_in"].unpack())
    else:
        constant_count, carry_count = params["num_consts"], params["num_carry"]
    constants, remaining = scan.operands[:constant_count], scan.operands[constant_count:]
    carry, sequences = remaining[:carry_count], remaining[carry_count:]

    def get_element(xs: Any, index: int) -> Any:
        return record_call(operations, lambda x: x[index], xs) if isinstance(xs, Value) else xs[index, ...]

    def stack_elements(ys: Sequence[Any]) -> Any:
        return record_call(operations, jnp.stack, ys) if filter_values(ys) else np.stack(ys)

    direction, outputs = -1 if params["reverse"] else 1, []
    for index in range(params["length"])[::direction]:
        elements = [get_element(xs, index) for xs in sequences]
        results = _inline_jaxpr(operations, params["jaxpr"], [*constants, *carry, *elements])
        carry = results[:carry_count]
        outputs.append(results[carry_count:])
    return [*carry, *map(stack_elements, zip(*outputs[::direction], strict=True))]


def _evaluate_constants(operation: Operation) -> list[Any]:
    """Evaluates `operation`. Broadcasts, reshapes and slices become NumPy views, which need no compilation or copy."""
    name, params, operands = operation.name, operation.params, operation.operands
    shape = operation.results[0].shape if operation.results else ()
    if operands and isinstance(x := operands[0], np.ndarray):
        if name == "broadcast_in_dim":
            new_axes = tuple(axis for axis in range(len(shape)) if axis not in params["broadcast_dimensions"])
            return [np.broadcast_to(np.expand_dims(x, new_axes), shape)]
        if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
            return [x.reshape(shape)]
        if name == "slice":
            strides = params["strides"] or (1,) * x.ndim
            return [np.asarray(x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))])]
    return [_convert_constant(result) for result in operation.bind_primitive(operands)]
