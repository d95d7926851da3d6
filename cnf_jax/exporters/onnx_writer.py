"""Serialization of an IR program as an ONNX model."""

import json
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from cnf_jax import __version__
from cnf_jax.exporters.ir import Program, Value
from cnf_jax.exporters.onnx_graph import INPUT_NAME, GraphBuilder, Tensor, list_channels_first_axes
from cnf_jax.exporters.onnx_rules import translate_operation

_OPSET, _IR_VERSION = 18, 8  # released in 2022, so that older runtimes can load the file


def serialize(program: Program, input_dtype: np.dtype, metadata: dict[str, Any]) -> bytes:
    """Returns an ONNX model that applies `program`, traced for one example, to a batch of any size."""
    graph, shape = GraphBuilder(), program.input.shape
    name = INPUT_NAME if input_dtype == np.float32 else graph.add_cast(INPUT_NAME, np.dtype(np.float32))
    axes = [axis for axis in list_channels_first_axes(len(shape)) if axis]
    name = graph.convert_layout(Tensor.from_axes(name, shape, range(1, len(shape))), axes)
    tensors = {program.input: Tensor.from_axes(name, shape, axes)}

    def read_operand(operand: Any) -> Any:
        return tensors[operand] if isinstance(operand, Value) else operand

    for op in program.operations:
        results = translate_operation(graph, op, list(map(read_operand, op.operands)))
        tensors.update(zip(op.results, results, strict=True))
    output_infos = []
    for output_name, output in program.outputs.items():
        name = graph.convert_layout(graph.convert_to_tensor(read_operand(output)), range(1, len(output.shape)))
        graph.nodes.append(helper.make_node("Identity", [name], [output_name]))
        output_infos.append(helper.make_tensor_value_info(output_name, TensorProto.FLOAT, ["batch", *output.shape[1:]]))

    input_type = helper.np_dtype_to_tensor_dtype(input_dtype)
    input_info = helper.make_tensor_value_info(INPUT_NAME, input_type, ["batch", *shape[1:]])
    model = helper.make_model(
        helper.make_graph(graph.nodes, metadata["model"], [input_info], output_infos, graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="cnf_jax",
        producer_version=__version__,
    )
    helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    return model.SerializeToString()
