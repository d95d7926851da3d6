"""Prediction of columns, streams and files of any size, which are resized or tiled to the training size."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from cnf_jax.data.columns import Column, LazyColumn, get_common_shape
from cnf_jax.data.conversion import resize_nearest
from cnf_jax.data.formats.registry import ExampleSource
from cnf_jax.errors import UserError
from cnf_jax.inference.compiled_model import CompiledModel
from cnf_jax.inference.inputs import convert_example
from cnf_jax.inference.model_spec import ModelSpec
from cnf_jax.inference.tiling import blend_tiles, concatenate_strips, split_into_tiles
from cnf_jax.tasks.detection import Detection

Predictions = dict[str, np.ndarray]
"""The prediction of each target, by the target's name."""


@dataclass(frozen=True, eq=False)
class Predictor:
    """Binds a compiled `predict` method to variables and a batch size."""

    model_spec: ModelSpec
    compiled_model: CompiledModel
    variables: Any
    batch_size: int | None
    min_score: float  # of the boxes that a detector returns

    def predict_column(self, inputs: Column) -> Iterator[tuple[slice, Predictions]]:
        """Yields the rows of each batch of `inputs` and its predictions. An array must come from `convert_inputs`."""
        model_spec, needs_conversion = self.model_spec, self._needs_conversion(inputs)
        has_training_shape = get_common_shape(inputs) == model_spec.preprocessing.raw_shape
        if not len(inputs) or (has_training_shape and not needs_conversion and not model_spec.is_tiled):
            yield from self.compiled_model.run_column(self.variables, inputs, self.batch_size)
            return
        examples = (convert_example(each, model_spec) for each in inputs) if needs_conversion else inputs
        for row, predictions in enumerate(self.predict_stream(examples)):
            yield slice(row, row + 1), {name: prediction[None] for name, prediction in predictions.items()}

    def predict_stream(self, examples: Iterable[np.ndarray], *, reduce: bool = False) -> Iterator[Predictions]:
        """Yields the predictions of each converted example. `reduce` applies `Task.reduce_prediction` per pixel."""
        model_spec, tile_size = self.model_spec, self.model_spec.preprocessing.raw_shape[:-1]
        if isinstance(detection := model_spec.main_task, Detection):
            run_tiles = functools.partial(self.compiled_model.run_stream, self.variables, batch_size=self.batch_size)
            yield from detection.detect_objects(examples, tile_size, run_tiles, self.min_score)
            return
        pending_sizes: deque[tuple[tuple[int, ...], tuple[int, ...]]] = deque()  # before and after resizing

        def split_example(example: np.ndarray) -> Iterable[np.ndarray]:
            resized = model_spec.file_intake.resize(example)
            pending_sizes.append((example.shape[:-1], resized.shape[:-1]))
            return split_into_tiles(resized, tile_size) if model_spec.is_per_pixel else [resized]

        inputs = itertools.chain.from_iterable(map(split_example, examples))  # releases an example after its last tile
        outputs = self.compiled_model.run_stream(self.variables, inputs, self.batch_size)
        for predictions in outputs:
            original_size, size = pending_sizes.popleft()
            for name, task in model_spec.tasks.items():
                if not task.spec.is_per_pixel:
                    continue
                reduce_strip = task.reduce_prediction if reduce else np.asarray
                if model_spec.is_per_pixel:  # the example's other tiles follow in `outputs`
                    tiles = (each[name] for each in itertools.chain([predictions], outputs))
                    prediction = concatenate_strips(map(reduce_strip, blend_tiles(tiles, size, tile_size)), size[0])
                else:
                    prediction = reduce_strip(predictions[name])
                predictions[name] = resize_nearest(prediction, (*original_size, *prediction.shape[len(size) :]))
            yield predictions

    def predict_files(
        self, sources: Iterable[ExampleSource], on_error: Callable[[UserError], None]
    ) -> Iterator[tuple[ExampleSource, Predictions]]:
        """Yields each readable source with its reduced predictions, and calls `on_error` for each other source."""
        self.compiled_model.compile_stream(self.variables, self.batch_size)
        yield from predict_sources(sources, self.read_example, self.predict_stream, on_error)

    def read_example(self, source: ExampleSource) -> np.ndarray:
        return self.model_spec.file_intake.read(source).astype(self.model_spec.preprocessing.raw_dtype, copy=False)

    def _needs_conversion(self, inputs: Column) -> bool:
        """Returns whether `inputs` is read from files with a different input specification from the model's."""
        if not isinstance(inputs, LazyColumn) or not len(inputs):
            return False
        input_spec = self.model_spec.file_intake
        has_other_layout = (inputs.dtype.name, inputs.shapes[0, -1]) != (input_spec.dtype, input_spec.channels)
        return has_other_layout or input_spec.normalize_digits


def predict_sources(
    sources: Iterable[ExampleSource],
    read_example: Callable[[ExampleSource], Any],
    predict_stream: Callable[..., Iterator[Predictions]],
    on_error: Callable[[UserError], None],
) -> Iterator[tuple[ExampleSource, Predictions]]:
    """Streams the readable `sources` through `predict_stream`, and pairs each with its reduced predictions."""
    pending_sources: deque[ExampleSource] = deque()

    def read_and_enqueue(source: ExampleSource) -> Any:
        example = read_example(source)
        pending_sources.append(source)
        return example

    def read_examples() -> Iterator[Any]:
        for source in sources:
            try:
                yield read_and_enqueue(source)  # without a local variable, which would keep the example in memory
            except UserError as error:
                on_error(error)

    for predictions in predict_stream(read_examples(), reduce=True):
        yield pending_sources.popleft(), predictions
