"""The jobs that measure cnf_jax. Each passes its remaining keyword arguments, `options`, to the model."""

import functools
import math
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import cnf_jax
from cnf_jax.data.registry import ARRAYS
from cnf_jax.inference.model_spec import ModelSpec
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.runtime import hardware
from cnf_jax.tasks.targets import prepare_targets
from cnf_jax.training.config import ExperimentConfig, parse_config
from cnf_jax.training.experiment import create_model_spec
from cnf_jax.training.loop import DISPATCH_SECONDS
from cnf_jax.training.optimizers import create_optimizer
from cnf_jax.training.step import TrainState, create_train_steps
from experiments.benchmarks import jobs
from experiments.benchmarks.cases import Workload
from experiments.benchmarks.end_to_end_jobs import create_random_dataset, create_training_config
from experiments.benchmarks.jobs import Job, create_sampler

BATCH_COUNT = 4  # the size of the data set that the steps sample from, in batches
SCHEDULE_STEP_COUNT = 10**6  # the length of the learning rate schedule


def create_training_job(
    workload: Workload, dispatch_seconds: float = DISPATCH_SECONDS, load_kernels: bool = False, **options: Any
) -> Job:
    """Measures the training step that `cnf_jax.train` runs.

    `load_kernels` runs one step immediately, because Triton kernels are assembled at their first launch. The step's
    temporary buffers then stay in JAX's memory pool.
    """
    model_spec, train_steps, (state, data, indices) = _prepare_training(workload, options)
    hardware.compile_ahead(train_steps, state, data, indices, 1)

    def run_steps(step_count: int) -> None:
        nonlocal state
        state, metrics = train_steps(state, data, indices, step_count)
        np.asarray(metrics)  # waits for the device

    if load_kernels:
        run_steps(1)
    return Job(create_sampler(run_steps, dispatch_seconds), _create_metadata(model_spec, 3 * workload.batch_size))


def create_user_step_job(workload: Workload, choose_execution: bool, **options: Any) -> Job:
    """Measures a step as a user would write it. Without `choose_execution`, it has float32 and no compiler options."""
    config, model_spec, examples = _prepare_experiment(workload, options)
    dtype, compiler_options = cnf_jax.choose_execution() if choose_execution else (jnp.dtype("float32"), {})
    model, optimizer = model_spec.create_model_in_dtype(dtype), create_optimizer(config.optimizer, SCHEDULE_STEP_COUNT)
    raw_inputs, labels = (column[: workload.batch_size] for column in examples.values())
    x, labels = model_spec.preprocessing(raw_inputs), jnp.asarray(labels, jnp.int32)
    state = _create_random_state(model_spec, optimizer)

    @functools.partial(jax.jit, donate_argnums=0, compiler_options=compiler_options)
    def train_step(state: TrainState, x: jax.Array, labels: jax.Array) -> TrainState:
        def compute_loss(params: Any) -> tuple[jax.Array, Any]:
            logits, mutated = model.apply(state.variables | {"params": params}, x, train=True, mutable=["batch_stats"])
            return model_spec.main_task.compute_loss(logits, labels, config.loss, labels), mutated

        params = state.variables["params"]
        gradients, mutated = jax.grad(compute_loss, has_aux=True)(params)
        updates, optimizer_state = optimizer.update(gradients, state.optimizer_state, params)
        return TrainState(state.step + 1, {"params": optax.apply_updates(params, updates), **mutated}, optimizer_state)

    def run_steps(step_count: int) -> None:
        nonlocal state
        for _ in range(step_count):
            state = train_step(state, x, labels)
        jax.block_until_ready(state)

    return Job(create_sampler(run_steps), _create_metadata(model_spec, 3 * workload.batch_size) | {"dtype": dtype.name})


def create_inference_job(workload: Workload, **options: Any) -> Job:
    _, model_spec, examples = _prepare_experiment(workload, options)
    trained_model = TrainedModel.from_variables(model_spec, jax.device_put(_create_random_variables(model_spec)))
    raw_inputs = examples["input"][: workload.batch_size]
    trained_model.predict(raw_inputs)  # compiles
    sample = create_sampler(lambda repeat_count: [trained_model.predict(raw_inputs) for _ in range(repeat_count)])
    return Job(sample, _create_metadata(trained_model, workload.batch_size))


def create_compilation_job(workload: Workload, **options: Any) -> Job:
    """Measures the time to trace and compile the training step with empty caches."""
    jax.config.update("jax_enable_compilation_cache", False)
    _, train_steps, arguments = _prepare_training(workload, options)

    def sample() -> float:
        jax.clear_caches()
        start_time = time.perf_counter()
        train_steps.lower(*arguments, 1).compile()
        return time.perf_counter() - start_time

    return Job(sample, {}, needs_warm_up=False)


def create_memory_job(workload: Workload, **options: Any) -> Job:
    """Measures the peak memory of a training step. On a CPU, that includes the compiler's memory."""

    def get_peak_bytes() -> int:
        memory_stats = jax.local_devices()[0].memory_stats()
        return memory_stats["peak_bytes_in_use"] if memory_stats else jobs.get_peak_resident_bytes()

    cnf_jax.choose_execution()  # initializes the backend first, to exclude its memory
    job = jobs.wrap_in_memory_job(lambda: create_training_job(workload, **options), get_peak_bytes)
    return job._replace(metadata=job.metadata | {"flops": None})


def create_matmul_job(workload: Workload) -> Job:
    """Measures a large matrix product, in the faster of bfloat16 and float32. Ignores `workload`."""
    size = jobs.CPU_MATMUL_SIZE if jax.default_backend() == "cpu" else jobs.ACCELERATOR_MATMUL_SIZE
    values = np.random.default_rng(0).standard_normal((size, size), np.float32)
    square_matrix = jax.jit(lambda matrix: jnp.dot(matrix, matrix, preferred_element_type=jnp.float32))

    def run_matmuls(matrix: jax.Array, repeat_count: int) -> None:
        for _ in range(repeat_count):
            product = square_matrix(matrix)
        product.block_until_ready()

    metadata = {
        "platform": jax.default_backend(),
        "devices": [device.device_kind for device in jax.local_devices()],
        "dtype": cnf_jax.choose_execution().dtype.name,
        "flops": 2 * size**3,
        "versions": jobs.get_versions("jax", "jaxlib", "flax", "optax") | {"cnf_jax": cnf_jax.__version__},
    }
    matrices = [jnp.asarray(values, dtype) for dtype in (jnp.bfloat16, jnp.float32)]
    samplers = [create_sampler(functools.partial(run_matmuls, matrix)) for matrix in matrices]
    return Job(lambda: min(sample() for sample in samplers), metadata)


def _prepare_experiment(workload: Workload, options: dict[str, Any]) -> tuple[ExperimentConfig, ModelSpec, Any]:
    config = parse_config(create_training_config(workload, **options)).with_data(name=ARRAYS)
    dataset = create_random_dataset(workload, BATCH_COUNT * workload.batch_size)
    return config, create_model_spec(config, *prepare_targets(dataset)), dict(dataset.train)


def _prepare_training(workload: Workload, options: dict[str, Any]) -> tuple[ModelSpec, Any, tuple[Any, ...]]:
    """Returns the model spec, the jitted step function and its arguments, as the training loop creates them."""
    config, model_spec, examples = _prepare_experiment(workload, options)
    optimizer, batch_size = create_optimizer(config.optimizer, SCHEDULE_STEP_COUNT), workload.batch_size
    state, data = jax.device_put((_create_random_state(model_spec, optimizer), examples), hardware.get_shardings()[0])
    rng = np.random.default_rng(0)
    indices = rng.integers(BATCH_COUNT * batch_size, size=(jobs.MAX_REPEAT_COUNT, batch_size), dtype=np.int32)
    return model_spec, create_train_steps(model_spec, optimizer, config, SCHEDULE_STEP_COUNT), (state, data, indices)


def _create_random_state(model_spec: ModelSpec, optimizer: optax.GradientTransformation) -> TrainState:
    variables = _create_random_variables(model_spec)
    shapes = jax.eval_shape(optimizer.init, variables["params"])
    optimizer_state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    return jax.device_put(TrainState(np.int32(0), variables, optimizer_state))


def _create_random_variables(model_spec: ModelSpec) -> Any:
    """Initializes the variables with NumPy, which avoids compiling `model.init`."""
    rng, input_ndim = np.random.default_rng(0), len(model_spec.input_shape)

    def init_leaf(path: Any, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        if path[-1].key == "kernel":
            return rng.standard_normal(leaf.shape, leaf.dtype) * math.prod(leaf.shape[:-1][-input_ndim:]) ** -0.5
        return np.full(leaf.shape, path[-1].key in ("scale", "variance"), leaf.dtype)

    return jax.tree.map_with_path(init_leaf, model_spec.variable_shapes)


def _create_metadata(model_spec: ModelSpec, pass_count: int) -> dict[str, Any]:
    """`pass_count` is the number of single-example forward passes, where a backward pass counts as two."""
    flops = 2 * pass_count * cnf_jax.summarize(model_spec.model, model_spec.input_shape).multiply_adds
    dtype = cnf_jax.choose_execution().dtype
    return {"framework": "jax", "platform": jax.default_backend(), "dtype": dtype.name, "flops": flops}
