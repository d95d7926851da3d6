"""The ONNX and StableHLO writers, on traced functions with a regression output."""

import jax
import numpy as np
import onnx
import onnxruntime
import pytest

from cnf_jax.exporters import onnx_writer, stablehlo_writer
from cnf_jax.exporters.ir import trace_program
from cnf_jax.exporters.ir_passes import simplify_program

KERNEL = np.random.RandomState(0).normal(size=(3, 2)).astype(np.float32)
HEADS = {
    "index": lambda kernel, x: 2 * (x.mean((1, 2)) @ kernel[:, :1])[:, 0] + 1,
    "squeeze": lambda kernel, x: (2 * (x.mean((1, 2)) @ kernel[:, :1]) + 1).squeeze(-1),
    "vector_product": lambda kernel, x: x.mean((1, 2)) @ kernel[:, 0],
    "reduction": lambda kernel, x: (x @ kernel).mean((1, 2, 3)),
    "rank_2": lambda kernel, x: 2 * (x.mean((1, 2)) @ kernel) + 1,
}


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
def test_writers_keep_the_shape_of_a_regression_output(head):
    program = simplify_program(trace_program(lambda kernel, x: {"label_values": head(kernel, x)}, KERNEL, (1, 4, 5, 3)))
    arguments = program, np.dtype(np.uint8), {"model": "test"}
    onnx_bytes = onnx_writer.serialize(*arguments)
    onnx.checker.check_model(onnx_bytes, full_check=True)
    session = onnxruntime.InferenceSession(onnx_bytes)
    exported = jax.export.deserialize(bytearray(stablehlo_writer.serialize(*arguments)))
    for batch_size in (1, 3):
        raw = np.random.RandomState(1).randint(256, size=(batch_size, 4, 5, 3)).astype(np.uint8)
        expected = head(KERNEL, raw.astype(np.float32))
        assert session.get_outputs()[0].shape == ["batch", *expected.shape[1:]]
        for actual in (session.run(["label_values"], {"input": raw})[0], exported.call(raw)):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, strict=True)
