"""Cross-compiles the kernels for GPUs. It runs itself in a subprocess, because the tests set TRITON_INTERPRET=1."""

import json
import re
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import pytest

from cnf_jax import create_model
from tests.helpers import run_python

triton = pytest.importorskip("triton")

SHARED_MEMORY_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # per block, from the CUDA programming guide
KERNELS = {"convolve", "compute_weight_gradient", "sum_weight_gradient", "reduce_statistics", "apply_batch_norm"}
# Name: (options, input shape with the batch). Together they reach every branch of `block_sizes.py`.
MODELS = {
    "wide": ({"channels": 128, "scales": 1}, (64, 32, 32, 3)),
    "mixed": ({"channels": (32, 64, 256), "residual": True}, (256, 32, 32, 3)),
    "narrow": ({"channels": 32, "scales": 4}, (64, 32, 32, 3)),
    "band": ({"channels": 256, "scales": 2, "connectivity": "sparse"}, (64, 32, 32, 3)),
    "volume": ({"channels": (8, 24, 128), "task": "segmentation"}, (2, 64, 64, 64, 1)),
    "signal": ({"channels": 16, "scales": 2}, (32, 4096, 1)),
    "float32": ({"channels": (20, 96), "dtype": jnp.float32}, (64, 32, 32, 3)),
}


def report_resources(name, compute_capability):
    from experiments.kernel_launches import compile_launch, record_model_launches

    options, shape = MODELS[name]
    model = create_model("fabric", **{"layers": 2, "dtype": jnp.bfloat16} | options)
    launches = [
        launch for train in (True, False) for launch in record_model_launches(model, shape, train, compute_capability)
    ]
    unique = {(launch.kernel, jax.tree.structure(launch.arguments), str(launch.options)): launch for launch in launches}
    for launch in unique.values():
        compiled = compile_launch(launch, compute_capability)
        with tempfile.NamedTemporaryFile() as binary:
            binary.write(compiled.asm["cubin"])
            binary.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True)
        spilled_bytes = sum(map(int, re.search(r"STACK:(\d+).*LOCAL:(\d+)", usage).groups()))
        print(json.dumps([launch.kernel.__name__, compiled.metadata.shared, spilled_bytes, launch.options]))


@pytest.mark.parametrize(
    ("name", "compute_capability"),
    [
        pytest.param(name, capability, marks=() if (name, capability) == ("wide", 90) else pytest.mark.slow)
        for name in MODELS
        for capability in SHARED_MEMORY_BYTES
    ],
)
def test_every_kernel_fits_in_shared_memory_and_spills_no_registers(name, compute_capability, tmp_path):
    process = run_python(__file__, name, compute_capability, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    assert process.returncode == 0, process.stderr
    reports = [json.loads(line) for line in process.stdout.splitlines()]
    assert {kernel for kernel, *_ in reports} == KERNELS
    assert not [report for report in reports if report[1] > SHARED_MEMORY_BYTES[compute_capability] or report[2]]


if __name__ == "__main__":
    report_resources(sys.argv[1], int(sys.argv[2]))
