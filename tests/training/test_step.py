"""Inspects the training step as it is lowered for accelerators. These tests need none, and do not measure speed."""

import re

import jax
import numpy as np
import pytest

from cnf_jax import create_model
from cnf_jax.models.summary import get_variable_shapes
from cnf_jax.runtime import hardware
from cnf_jax.tasks.targets import prepare_targets
from cnf_jax.training.config import parse_config
from cnf_jax.training.experiment import create_model_spec
from cnf_jax.training.optimizers import create_optimizer
from cnf_jax.training.step import create_train_steps, init_state
from tests.helpers import create_bar_dataset, create_tiny_config

MODELS = [{"channels": 16}, {"channels": 64, "connectivity": "sparse"}]
CPU_LOWERING_PATTERN = re.compile(r"optimization_barrier.*tensor<\d+xf32>")  # the barrier on a norm's sums


def lower_train_step(platform, monkeypatch, precision="bfloat16", targets=("label",), **model):
    """Returns the StableHLO text of the training step, traced with `platform` as the default backend."""
    config = parse_config(create_tiny_config(model={"scales": 3} | model, train={"precision": precision}))
    dataset = create_bar_dataset(targets, size=8)
    model_spec, optimizer = create_model_spec(config, *prepare_targets(dataset)), create_optimizer(config.optimizer, 10)
    jax.clear_caches()  # cached traces depend on the backend
    with monkeypatch.context() as patch, jax.default_matmul_precision(None):
        patch.setattr(jax, "default_backend", lambda: {"cuda": "gpu"}.get(platform, platform))
        assert (platform == "cuda") == ("xla_gpu_deterministic_ops" in hardware.choose_execution(precision)[1])
        state = jax.eval_shape(lambda: init_state(model_spec, optimizer, 0))
        train_steps = create_train_steps(model_spec, optimizer, config, 10)
        traced = train_steps.trace(state, dict(dataset.train), np.zeros((2, 16), np.int32), 2)
    jax.clear_caches()
    return traced.lower(lowering_platforms=(platform,)).as_text()


def count_operations(text):
    return len(re.findall(r"= \"?stablehlo\.", text))


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize("model", MODELS, ids=str)
def test_accelerator_program_size_is_independent_of_depth(platform, model, monkeypatch):
    depths = (32, 62) if platform == "cuda" else (8, 32)  # on a GPU, both unroll the scan 6 times
    shallow, deep = (lower_train_step(platform, monkeypatch, layers=n, lowering="accelerator", **model) for n in depths)
    assert count_operations(shallow) == count_operations(deep) > 100
    assert not CPU_LOWERING_PATTERN.search(deep)
    assert not re.search("callback|infeed|outfeed", "".join(re.findall(r"stablehlo\.\S+ \S+", deep)))  # no host calls
    assert re.search(r"stablehlo\.convolution.*xbf16>", deep)


def test_sparse_segmentation_step_on_gpu_has_no_scatter_or_grouped_convolution(monkeypatch):
    text = lower_train_step("cuda", monkeypatch, targets=("mask",), lowering="accelerator", **MODELS[1])
    assert not re.search(r"stablehlo.scatter.*\n(.*\n){0,5}.*bf16", text)
    assert set(re.findall(r"(?:feature|batch)_group_count = (\d+)", text)) == {"1"}


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_float32_step_requests_highest_matmul_precision(platform, monkeypatch):
    text = lower_train_step(platform, monkeypatch, precision="float32", name="fabric_states")
    products = re.findall(r"stablehlo\.(?:convolution|dot_general).*", text)
    assert products and all("HIGHEST" in product for product in products)


@pytest.mark.parametrize("name", ["fabric_states", "resnet18_states"])
def test_float32_model_requests_highest_matmul_precision_under_external_jit(name):
    model, x = create_model(name, lowering="accelerator"), jax.ShapeDtypeStruct((2, 4, 4, 3), np.float32)
    with jax.default_matmul_precision(None):
        compute_gradients = jax.grad(lambda variables, x: model.apply(variables, x).sum())
        text = jax.jit(compute_gradients).lower(get_variable_shapes(model, x.shape[1:]), x).as_text()
    products = re.findall(r"stablehlo\.(?:convolution|dot_general).*", text)
    assert products and all("HIGHEST" in product for product in products)


@pytest.mark.parametrize("name", ["fabric_states", "resnet18_states"])
def test_states_and_backbones_use_no_cpu_lowering_on_gpu(name, monkeypatch):
    assert not CPU_LOWERING_PATTERN.search(lower_train_step("cuda", monkeypatch, name=name, width=0.125))


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_cpu_lowering_pattern_matches_cpu_program(model, monkeypatch):
    assert CPU_LOWERING_PATTERN.search(lower_train_step("cpu", monkeypatch, **model))
