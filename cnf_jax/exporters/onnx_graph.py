"""A builder of ONNX graphs that tracks the memory layout of each tensor.

An IR program computes one example, channels last, whereas ONNX convolves batches, channels first. Each ONNX tensor
therefore has a leading batch axis, followed by the IR axes in any order, and is transposed only when an operator needs
another order. Axes of length 1 (singleton axes) do not affect the layout.
"""

import dataclasses
import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from cnf_jax.exporters.ir import unbroadcast_constant
from cnf_jax.exporters.limits import check_weight_size

INPUT_NAME = "input"


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # in the IR
    layout: tuple[int, ...]  # the non-singleton IR axes, in memory order
    onnx_shape: tuple[int, ...]  # without the batch axis

    @classmethod
    def from_axes(cls, name: str, shape: Sequence[int], axes: Sequence[int]) -> "Tensor":
        """Returns a tensor whose ONNX axes are the batch axis followed by the IR axes `axes`."""
        return cls(name, tuple(shape), drop_singleton_axes(shape, axes), tuple(shape[axis] for axis in axes))

    def extend_layout(self, required_axes: Iterable[int]) -> list[int]:
        """Returns `layout` with any missing `required_axes` inserted, in channels-first order if possible."""
        missing_axes = sorted(set(required_axes) - set(self.layout))
        channels_first = list_channels_first_axes(len(self.shape))
        if drop_singleton_axes(self.shape, channels_first) == self.layout:
            return [axis for axis in channels_first if axis in self.layout or axis in missing_axes]
        axes = list(self.layout)
        for axis in missing_axes:
            lower_axes = [other for other in axes if other < axis]
            axes.insert(axes.index(max(lower_axes)) + 1 if lower_axes else 0, axis)
        return axes


class GraphBuilder:
    """Collects the nodes and constants of an ONNX graph, and deduplicates both."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self._names: dict[Any, str] = {}
        self._constant_bytes = 0

    def add_node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Returns the name of the node's output. Each of `inputs` is a name, an array or a list of integers."""
        input_names = [x if isinstance(x, str) else self._add_constant(x) for x in inputs]
        if (key := (operator, *input_names, repr(attributes))) not in self._names:
            name = self._names[key] = f"{operator.lower()}_{len(self.nodes)}"
            self.nodes.append(helper.make_node(operator, input_names, [name], name, **attributes))
        return self._names[key]

    def add_cast(self, name: str, dtype: np.dtype) -> str:
        return self.add_node("Cast", name, to=helper.np_dtype_to_tensor_dtype(dtype))

    def add_reshape(self, x: Tensor, onnx_shape: Sequence[int]) -> str:
        return x.name if x.onnx_shape == tuple(onnx_shape) else self.add_node("Reshape", x.name, [0, *onnx_shape])

    def convert_layout(self, x: Tensor, axes: Sequence[int]) -> str:
        """Returns the name of `x` with the batch axis followed by `axes`, which include every non-singleton axis."""
        if (layout := drop_singleton_axes(x.shape, axes)) != x.layout:
            name = self.add_reshape(x, [x.shape[axis] for axis in x.layout])
            name = self.add_node("Transpose", name, perm=[0, *(1 + x.layout.index(axis) for axis in layout)])
            x = Tensor.from_axes(name, x.shape, layout)
        return self.add_reshape(x, [x.shape[axis] for axis in axes])

    def reshape_tensor(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """Changes the IR shape of `x`. Adds nodes only to merge axes that are not adjacent in memory."""
        groups = _group_reshaped_axes(x.shape, shape)
        if any(x.layout[x.layout.index(old[0]) :][: len(old)] != tuple(old) for old, _ in groups):
            row_major = sorted(x.layout)
            x = Tensor.from_axes(self.convert_layout(x, row_major), x.shape, row_major)
        groups.sort(key=lambda group: x.layout.index(group[0][0]))
        return dataclasses.replace(x, shape=tuple(shape), layout=tuple(axis for _, new in groups for axis in new))

    def convert_to_tensor(self, x: Tensor | np.ndarray) -> Tensor:
        """Returns `x` if it is a tensor, and otherwise broadcasts the constant along the batch axis."""
        if isinstance(x, Tensor):
            return x
        axes = drop_singleton_axes(x.shape, list_channels_first_axes(x.ndim))
        batch_size = self.add_node("Shape", INPUT_NAME, end=1)
        shape = self.add_node("Concat", batch_size, [x.shape[axis] for axis in axes], axis=0)
        return Tensor.from_axes(self.add_node("Expand", align_constant(x, axes), shape), x.shape, axes)

    def _add_constant(self, values: np.ndarray | Sequence[int]) -> str:
        array = values if isinstance(values, np.ndarray) else np.array(values, np.int64)
        if (key := (array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest())) not in self._names:
            self._constant_bytes += array.nbytes
            check_weight_size(self._constant_bytes)
            self._names[key] = f"constant_{len(self.constants)}"
            self.constants.append(numpy_helper.from_array(array, self._names[key]))
        return self._names[key]


def align_constant(constant: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """Returns the smallest form of `constant` that broadcasts against tensors whose axes are `axes`."""
    constant = unbroadcast_constant(constant)
    if constant.size == 1:
        return constant.reshape(())
    return np.moveaxis(constant, axes, range(len(axes))).reshape([constant.shape[axis] for axis in axes])


def list_channels_first_axes(rank: int) -> list[int]:
    return [rank - 1, *range(rank - 1)] if rank else []


def drop_singleton_axes(shape: Sequence[int], axes: Iterable[int]) -> tuple[int, ...]:
    return tuple(axis for axis in axes if shape[axis] != 1)


def _group_reshaped_axes(old_shape: Sequence[int], new_shape: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """Returns the smallest (old, new) groups of non-singleton axes that cover the same elements in a reshape."""
    old_axes, new_axes = (list(drop_singleton_axes(shape, range(len(shape)))) for shape in (old_shape, new_shape))
    groups = []
    while old_axes:
        old, new = [old_axes.pop(0)], [new_axes.pop(0)]
        while difference := math.prod(old_shape[axis] for axis in old) - math.prod(new_shape[axis] for axis in new):
            (old if difference < 0 else new).append((old_axes if difference < 0 else new_axes).pop(0))
        groups.append((old, new))
    return groups
