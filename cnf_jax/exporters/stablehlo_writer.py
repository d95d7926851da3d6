"""Serialization of an IR program as StableHLO, in the container format of `jax.export`."""

import io
import json
import zipfile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from cnf_jax.errors import UserError
from cnf_jax.exporters.ir import Operation, Program, Value, unbroadcast_constant
from cnf_jax.exporters.ir_passes import find_sparse_indices

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def serialize(program: Program, input_dtype: np.dtype, metadata: dict[str, Any]) -> bytes:
    """Returns a `jax.export.Exported` that applies `program` to a batch, followed by a ZIP archive of `metadata`.

    The container has no metadata field. It is parsed from the start and a ZIP from the end, so one file can be both.
    """

    def predict(raw: Array) -> Any:  # the exported module stores these two names
        outputs = jax.vmap(lambda example: _evaluate_program(program, example[None].astype(jnp.float32)))(raw)
        return outputs if len(outputs) > 1 else outputs.popitem()[1]

    shape = (*jax.export.symbolic_shape("batch"), *program.input.shape[1:])
    abstract_input = jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(input_dtype))
    try:
        exported = jax.export.export(jax.jit(predict), platforms=_PLATFORMS)(abstract_input)
    except (NotImplementedError, ValueError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UserError(f"JAX cannot export an operation of the model: {cause}. Rewrite it with jax.numpy.") from error
    buffer = io.BytesIO(exported.serialize())
    buffer.seek(0, io.SEEK_END)
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("metadata.json"), json.dumps(metadata, indent=2))
    return buffer.getvalue()


def _evaluate_program(program: Program, x: Array) -> dict[str, Array]:
    arrays = {program.input: x}

    def read_operand(operand: Any) -> Any:
        if isinstance(operand, np.ndarray):  # the file stores only the unbroadcast constant
            return jnp.broadcast_to(unbroadcast_constant(operand), operand.shape)
        return arrays[operand] if isinstance(operand, Value) else operand

    for op in program.operations:
        if op.name == "conv_general_dilated" and not isinstance(op.operands[1], Value):
            results = op.bind_primitive([read_operand(op.operands[0]), _pack_kernel(op)])
        else:
            results = op.bind_primitive(list(map(read_operand, op.operands)))
        if op.bias is not None:
            results[0] += lax.broadcast_to_rank(op.bias, results[0].ndim)
        arrays.update(zip(op.results, results, strict=True))
    return {name: read_operand(output)[0] for name, output in program.outputs.items()}


def _pack_kernel(convolution: Operation) -> Any:
    """Returns the kernel of `convolution`. A sparse one is a scatter, so the file stores only its nonzero filters."""
    axes = convolution.params["dimension_numbers"].rhs_spec
    kernel = convolution.operands[1].transpose(axes)
    if (indices := find_sparse_indices(kernel)) is None:
        return convolution.operands[1]
    return jnp.zeros(kernel.shape, kernel.dtype).at[*indices.T].set(kernel[*indices.T]).transpose(np.argsort(axes))
