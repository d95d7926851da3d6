"""Cross-compiles the training step for an H100. It needs the `cuda` extra, and runs itself in a subprocess."""

import importlib.util
import json
import math
import re
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental import topologies

from cnf_jax.runtime import hardware
from cnf_jax.tasks.targets import prepare_targets
from cnf_jax.training.config import parse_config
from cnf_jax.training.experiment import create_model_spec
from cnf_jax.training.optimizers import create_optimizer
from cnf_jax.training.step import create_train_steps, init_state
from tests.helpers import create_bar_dataset, create_tiny_config, run_python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(importlib.util.find_spec("jax_triton") is None, reason="needs the extra cuda"),
]

IMAGE_SIZE, BATCH_SIZE = 50, 16
H100_TARGET_CONFIG = """
gpu_device_info {
  cuda_compute_capability { major: 9 }
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  l2_cache_size: 52428800 device_memory_size: 85000000000 memory_bandwidth: 3350000000000
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 19 } runtime_version { major: 13 }
"""


def compile_step(device_count, model):
    """Returns the optimized HLO of a sparse segmentation step."""
    devices = topologies.get_topology_desc(
        "", "cuda", target_config=H100_TARGET_CONFIG, topology=f"1x1x{device_count}"
    ).devices
    model = {"channels": 16, "connectivity": "sparse"} | model
    config = parse_config(create_tiny_config(model=model, train={"precision": "bfloat16"}))
    dataset = create_bar_dataset(("mask",), size=IMAGE_SIZE)
    with mock.patch.multiple(jax, default_backend=lambda: "gpu", devices=lambda: devices):
        model_spec = create_model_spec(config, *prepare_targets(dataset))
        optimizer = create_optimizer(config.optimizer, 10)
        state, (replicated, _) = jax.eval_shape(lambda: init_state(model_spec, optimizer, 0)), hardware.get_shardings()
        arguments = state, dict(dataset.train), np.zeros((2, BATCH_SIZE), np.int32), np.int32(2)
        arguments = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=replicated), arguments)
        return create_train_steps(model_spec, optimizer, config, 10).lower(*arguments).compile().as_text()


def get_compiled_step(device_count=1, xla_flags="", **model):
    environment = {"JAX_PLATFORMS": "cpu", "TRITON_INTERPRET": "0", "XLA_FLAGS": xla_flags}
    process = run_python(__file__, json.dumps([device_count, model]), **environment)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_xla_step_has_no_scatter_and_only_3x3_convolutions():
    text = get_compiled_step(lowering="accelerator")
    assert " scatter(" not in text
    assert set(re.findall(r"window=\{size=(\w+).*__cudnn", text)) == {"3x3"}
    float32_shapes = re.findall(r"= f32\[([\d,]+)\]\S* fusion\(", text)
    assert max(math.prod(map(int, shape.split(","))) for shape in float32_shapes) < BATCH_SIZE * IMAGE_SIZE**2 * 16


def test_fused_middle_layer_has_9_launches_and_no_cudnn_call():
    shallow, deep = (get_compiled_step(lowering="triton", layers=layers) for layers in (4, 5))
    launch = 'custom_call_target="triton_kernel_call'
    assert deep.count(launch) - shallow.count(launch) == 9
    assert "__cudnn" not in deep and not re.search(r"bf16\[\d+,50,50,16\]\S* copy\(", deep)


@pytest.mark.parametrize("lowering", ["accelerator", "triton"])
def test_step_is_one_cuda_graph(lowering, tmp_path):
    get_compiled_step(lowering=lowering, xla_flags=f"--xla_dump_to={tmp_path} --xla_dump_hlo_module_re=jit_train_steps")
    (schedule,) = tmp_path.glob("*thunk_sequence_after_thunk_passes.txt")
    loop_body = re.search(r"body:\n((?: .*\n)+)", schedule.read_text())[1]
    assert re.findall(r"^ {4}\d+: (\w+)", loop_body, re.MULTILINE) == ["kCommandBuffer"]


def test_two_devices_shard_the_batch():
    text = get_compiled_step(device_count=2, lowering="triton")
    assert f"bf16[{BATCH_SIZE // 2},50,50,16]" in text and f"bf16[{BATCH_SIZE},50,50,16]" not in text


if __name__ == "__main__":
    print(compile_step(*json.loads(sys.argv[1])))
