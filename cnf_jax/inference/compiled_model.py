"""One compiled method of a model, which runs on padded batches of a fixed size."""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from cnf_jax.data.columns import Column, get_common_shape, read_rows
from cnf_jax.errors import UserError, require_count
from cnf_jax.fabric import folding
from cnf_jax.inference.inputs import require_same_shape
from cnf_jax.inference.model_spec import ModelSpec
from cnf_jax.models.fabric import Fabric
from cnf_jax.runtime import hardware

_MAX_BATCH_SIZE = 256
_MAX_STREAM_BATCH_SIZE = 64  # per device; limits the padding of a short stream
_MAX_CPU_TILE_BATCH_PIXELS = 2**16  # per device; malloc retains the freed buffers of a batch in each thread
_DEFAULT_CHANNEL_COUNT = 32  # assumed for a model that is not a fabric
_VALUES_PER_FEATURE_MAP = {"cpu": 2**21, "accelerator": 2**27}  # a CPU is fastest while the maps fit its cache


class CompiledModel:
    """Runs `method` on raw inputs: "predict" gives the predictions by target, and "features" the feature maps."""

    def __init__(self, model_spec: ModelSpec, method: str, precision: str) -> None:
        self._dtype, compiler_options = hardware.choose_execution(precision)
        self._preprocessing = preprocessing = model_spec.preprocessing
        self._replicated, self._batch_sharding = hardware.get_shardings(local=True)  # no other host takes part
        self._is_per_pixel = model_spec.is_per_pixel
        self._cached_leaves: list[Any] = []
        self._cached_variables: Any = None
        model = model_spec.create_model_in_dtype(self._dtype)
        # Folding drops all batch statistics, and a subclass of Fabric may have other norms that need theirs.
        fabric_spec = model.create_fabric_spec(model_spec.input_shape) if type(model) is Fabric else None
        self._channel_count = fabric_spec.topology.widths[0] if fabric_spec else _DEFAULT_CHANNEL_COUNT
        self._folded_spec = fabric_spec if fabric_spec and folding.can_fold_batch_norm(fabric_spec) else None
        if self._folded_spec:
            model = model.clone(norm="none")

        @hardware.configure_tracing(self._dtype, self._batch_sharding.mesh)
        def apply_model(variables: Any, raw: Array) -> Any:
            if method == "features":
                return model.apply(variables, preprocessing(raw), train=False, method=method)
            return model_spec.decode_outputs(model.apply(variables, preprocessing(raw), train=False))

        shardings = (self._replicated, self._batch_sharding)
        self._apply = jax.jit(apply_model, in_shardings=shardings, compiler_options=compiler_options)

    def run_column(self, variables: Any, inputs: Column, batch_size: int | None) -> Iterator[tuple[slice, Any]]:
        """Yields the rows of each batch of `inputs` and its outputs."""
        if (shape := get_common_shape(inputs)) is None:
            raise UserError("The inputs differ in size, and this model requires one size per batch. Resize them.")
        variables = self._prepare_variables(variables)
        batch_size = self._choose_batch_size(shape, len(inputs), batch_size)
        for start in range(0, max(len(inputs), 1), batch_size):
            batch = read_rows(inputs, slice(start, start + batch_size))
            yield slice(start, start + len(batch)), self._run_batch(variables, batch, batch_size)

    def compile_stream(self, variables: Any, batch_size: int | None) -> None:
        """Compiles the program of `run_stream` now, so that the compiler's memory and an input's are not both held."""
        shape = (self._choose_stream_batch_size(batch_size), *self._preprocessing.raw_shape)
        batch = jax.device_put(np.zeros(shape, self._preprocessing.raw_dtype), self._batch_sharding)
        hardware.compile_ahead(self._apply, self._prepare_variables(variables), batch)

    def run_stream(self, variables: Any, examples: Iterable[np.ndarray], batch_size: int | None) -> Iterator[Any]:
        """Yields the outputs of each of `examples`, which have the training shape."""
        variables, examples = self._prepare_variables(variables), iter(examples)
        batch_size = self._choose_stream_batch_size(batch_size)
        while batch := list(itertools.islice(examples, batch_size)):
            require_same_shape(batch)
            outputs = self._run_batch(variables, np.stack(batch), batch_size)
            yield from (jax.tree.map(operator.itemgetter(row), outputs) for row in range(len(batch)))

    def _run_batch(self, variables: Any, batch: np.ndarray, batch_size: int) -> Any:
        """Pads `batch` to `batch_size`, so that all batches share one compilation."""
        row_count = len(batch)
        if row_count < batch_size:
            batch = np.pad(batch, [(0, batch_size - row_count)] + [(0, 0)] * (batch.ndim - 1))
        device_batch = jax.device_put(batch, self._batch_sharding)  # multi-host `jit` cannot shard a NumPy array
        return jax.tree.map(lambda y: np.asarray(y, np.float32)[:row_count], self._apply(variables, device_batch))

    def _prepare_variables(self, variables: Any) -> Any:
        """Replicates `variables` and folds batch norm. The result is reused for the same immutable arrays."""
        leaves = jax.tree.leaves(variables)
        is_cached = len(leaves) == len(self._cached_leaves) and all(map(_is_same_array, leaves, self._cached_leaves))
        if self._cached_variables is None or not is_cached:
            variables = jax.device_put(variables, self._replicated)
            if self._folded_spec:
                params, batch_stats = variables["params"], variables["batch_stats"]
                variables = {"params": folding.fold_batch_norm(self._folded_spec, params, batch_stats, self._dtype)}
            self._cached_leaves, self._cached_variables = leaves, variables
        return self._cached_variables

    def _choose_stream_batch_size(self, requested_size: int | None) -> int:
        shape, max_count = self._preprocessing.raw_shape, _MAX_STREAM_BATCH_SIZE
        if self._is_per_pixel and jax.default_backend() == "cpu":
            max_count = min(max_count, max(_MAX_CPU_TILE_BATCH_PIXELS // math.prod(shape[:-1]), 1))
        return self._choose_batch_size(shape, max_count * self._batch_sharding.num_devices, requested_size)

    def _choose_batch_size(self, shape: tuple[int, ...], example_count: int, requested_size: int | None) -> int:
        """Returns a multiple of the device count: `requested_size` rounded up, or a size that suits `shape`."""
        device_count = self._batch_sharding.num_devices
        if requested_size is not None:
            require_count("batch_size", requested_size, 1, 2**20)
            return -(-requested_size // device_count) * device_count
        values_per_example = math.prod(self._preprocessing.compute_input_shape(shape)[:-1]) * self._channel_count
        max_values = _VALUES_PER_FEATURE_MAP["cpu" if jax.default_backend() == "cpu" else "accelerator"]
        per_device = max(1, min(_MAX_BATCH_SIZE, max_values // values_per_example, -(-example_count // device_count)))
        return device_count << (per_device - 1).bit_length()  # powers of two limit the number of compilations


def _is_same_array(new: Any, old: Any) -> bool:
    """Returns whether `new` is `old` and is immutable. A NumPy array may have been modified in place."""
    return new is old and not isinstance(new, np.ndarray)
