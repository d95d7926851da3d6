"""The mean prediction of several models, and of each input and its mirror image."""

import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cnf_jax.data.conversion import resize_nearest
from cnf_jax.data.formats.registry import ExampleSource
from cnf_jax.errors import UserError
from cnf_jax.inference.model_spec import ModelSpec
from cnf_jax.inference.predictor import Predictions, Predictor, predict_sources


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Averages `members`. Each converts an input itself, since folds may differ in spacing and normalization."""

    members: Sequence[Predictor]
    mirror: bool

    def __post_init__(self) -> None:
        first, *others = (member.model_spec for member in self.members)
        if first.is_detector:
            raise UserError("Boxes cannot be averaged. Predict with one detector, without mirror and ensemble.")
        for other in others:
            if (actual := _describe_interface(other)) != (expected := _describe_interface(first)):
                raise UserError(f"An ensemble needs one rank, task and list of outputs, not {expected} and {actual}.")

    def predict_stream(self, examples: Iterable[Sequence[Any]], *, reduce: bool = False) -> Iterator[Predictions]:
        """Yields the mean predictions of each of `examples`, which has one converted array per member."""
        views = list(itertools.product(range(len(self.members)), (False, True)[: 1 + self.mirror]))
        streams = (
            _predict_view(self.members[index], map(operator.itemgetter(index), example_stream), is_mirrored)
            for (index, is_mirrored), example_stream in zip(views, _copy_stream(examples, len(views)), strict=True)
        )
        for predictions in zip(*streams, strict=True):
            means = {}
            for name, task in self.members[0].model_spec.tasks.items():
                shape, is_per_pixel = predictions[0][name].shape, task.spec.is_per_pixel
                arrays = (resize_nearest(each[name], shape) if is_per_pixel else each[name] for each in predictions)
                mean = np.divide(sum(arrays), len(views), dtype=np.float32)
                means[name] = task.reduce_prediction(mean) if reduce and is_per_pixel else mean
            yield means

    def predict_files(
        self, sources: Iterable[ExampleSource], on_error: Callable[[UserError], None]
    ) -> Iterator[tuple[ExampleSource, Predictions]]:
        """Yields each source that every member can read with its reduced predictions, as `Predictor` does."""

        def read_examples(source: ExampleSource) -> list[np.ndarray]:
            return [member.read_example(source) for member in self.members]

        return predict_sources(sources, read_examples, self.predict_stream, on_error)


def _copy_stream(items: Iterable[Any], count: int) -> list[Iterator[Any]]:
    """Like `itertools.tee`, which would retain dozens of consumed items, and so of large volumes."""
    queues, iterator = [deque[Any]() for _ in range(count)], iter(items)

    def enqueue_next_item() -> bool:
        for item in itertools.islice(iterator, 1):
            for queue in queues:
                queue.append(item)
            return True
        return False

    def read_queue(queue: deque[Any]) -> Iterator[Any]:
        while queue or enqueue_next_item():
            yield queue.popleft()

    return list(map(read_queue, queues))


def _describe_interface(model_spec: ModelSpec) -> str:
    targets = " and ".join(f"{target.task_name} of {list(target.output_names)}" for target in model_spec.targets)
    return f"{model_spec.file_intake.rank}-D {targets}"


def _predict_view(predictor: Predictor, examples: Iterable[np.ndarray], is_mirrored: bool) -> Iterator[Predictions]:
    if not is_mirrored:
        yield from predictor.predict_stream(examples)
        return
    axis = predictor.model_spec.file_intake.rank - 1  # the one that `augment.flip` mirrors
    pixel_names = {target.name for target in predictor.model_spec.targets if target.is_per_pixel}
    for predictions in predictor.predict_stream(np.flip(example, axis) for example in examples):
        yield predictions | {name: np.flip(predictions[name], axis) for name in pixel_names}
