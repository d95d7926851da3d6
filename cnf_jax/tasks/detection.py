"""Object detection: a class and a box per object."""

import contextlib
import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from cnf_jax.data.boxes import BOXES, compute_areas, is_object, validate_boxes
from cnf_jax.data.columns import Column, get_example_shapes
from cnf_jax.data.conversion import resize_with_padding
from cnf_jax.data.dataset import Dataset
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.errors import UserError
from cnf_jax.tasks import tiled_detection
from cnf_jax.tasks.base import MIRRORING, DatasetStatistics, InferredOverride, Task
from cnf_jax.tasks.detection_analysis import DetectionAnalysis
from cnf_jax.tasks.detection_loss import compute_image_loss, decode_head
from cnf_jax.tasks.detection_metrics import DetectionBatch, collect_batch
from cnf_jax.tasks.detection_writers import open_detection_writer
from cnf_jax.tasks.error_analysis import ErrorAnalysis
from cnf_jax.tasks.losses import LossConfig
from cnf_jax.tasks.metrics import Metric
from cnf_jax.tasks.writers import InputFiles, PredictionWriter

_SIZE_MULTIPLE = 16
_MIN_OBJECT_SIZE = 14  # in pixels after resizing; 95% of the objects are larger
_MIN_INFERRED_SIDE = 256
_MAX_UNTILED_PIXELS = 2**18
_TILE_SIDE = 320
_BATCH_SIZE = 8
_MIN_WIDE_EXAMPLE_COUNT = 1000
_WEIGHT_DECAY = 0.2  # for Muon, from scratch


class Detection(Task):
    """Targets are the column `boxes`. The prediction of an image has a row per object, as in `tiled_detection`.

    Images and boxes stay in the pixels of their files. `data.size` is the longest side at which the model sees them.
    """

    target_name = BOXES
    reader_name = "detection"
    prediction_name = "candidates"
    metric_names = ("map50_95", "map50")
    max_inferred_epochs = 40  # a longer run memorizes which objects the annotations omit

    @classmethod
    def matches_dataset(cls, dataset: Dataset) -> bool:
        return cls is Detection

    @classmethod
    def get_output_names(cls, dataset: Dataset) -> tuple[str, ...]:
        return tuple(map(str, dataset.class_names))

    def validate_targets(self, targets: Any, inputs: Column, ignore_label: object, split: str) -> Column:
        if ignore_label is not None:
            raise UserError(f"data.ignore_label={ignore_label} cannot skip boxes in arrays. Remove those boxes.")
        return validate_boxes(targets, get_example_shapes(inputs)[:, :-1], self.output_count, split)

    def fit_to_dataset(self, dataset: Dataset) -> dict[str, Any]:
        """Returns the sizes of the images in pixels, and other lengths as fractions of an image's longest side."""
        sizes, boxes = get_example_shapes(dataset.train["input"])[:, :2], dataset.train[BOXES]
        if not is_object(boxes).any():
            raise UserError("The training images have no boxes with an area. Add annotations.")
        sides = sizes.max(1, keepdims=True)
        return {
            "category_ids": list(dataset.category_ids or range(self.output_count)),
            "image_sides": np.quantile(sides, (0, 0.5, 1), method="lower").tolist(),
            "image_extent": (sizes / sides).max(0).tolist(),
            "object_sizes": np.quantile(
                (np.sqrt(compute_areas(boxes)) / sides)[is_object(boxes)], (0.05, 0.95)
            ).tolist(),
        }

    def infer_config(self, statistics: DatasetStatistics, known: Mapping[str, Any]) -> list[InferredOverride]:
        median_side, (small_size, _) = self.spec.parameters["image_sides"][1], self.spec.parameters["object_sizes"]
        side = min(median_side, 64 * math.ceil(max(_MIN_OBJECT_SIZE / small_size, _MIN_INFERRED_SIDE) / 64))
        side = known.get("data.size", min(side, known.get("data.max_size", side)))
        input_size = self.compute_input_size(side)
        if math.prod(input_size) > _MAX_UNTILED_PIXELS:
            input_size = tuple(min(length, _TILE_SIDE) for length in input_size)
        reason = f"small objects are then {small_size * self._get_side(side):.0f} pixels wide"
        model = {
            "layers": 6,
            "channels": 16,
            "widths": (1.0, 1.5, 2.0) if statistics.example_count < _MIN_WIDE_EXAMPLE_COUNT else (1.0, 2.0, 3.0),
            "scales": 4,
            "stride": 4,
            "residual": True,
            "doubling": False,
        }
        recipe = {"data.normalize": "dataset", "augment.preset": "scenes", "train.batch_size": _BATCH_SIZE}
        if "init_from" not in known and known.get("optimizer.name", "muon") == "muon":
            recipe["optimizer.weight_decay"] = _WEIGHT_DECAY
        return [
            InferredOverride({"data.size": side, "train.patch_size": input_size}, reason),
            InferredOverride(recipe, "the recipe for boxes"),
            *[MIRRORING] * known.get("augment.flip", True),
            InferredOverride(
                {} if "init_from" in known else {f"model.{key}": value for key, value in model.items()},
                "a head on each scale",
            ),
        ]

    def compute_input_size(self, data_size: int | tuple[int, ...] | None) -> tuple[int, ...]:
        """Returns the smallest model input that holds each training image whole, once it is resized to `data_size`."""
        lengths = np.rint(np.multiply(self.spec.parameters["image_extent"], self._get_side(data_size)))
        return tuple(_SIZE_MULTIPLE * math.ceil(length / _SIZE_MULTIPLE) for length in lengths)

    @property
    def scale_rule(self) -> tuple[int, int, int]:
        """The rule of `compute_scaled_size`. Images that are learned in tiles all get the scale of the median one."""
        side = self._get_side(self.config.get("data", {}).get("size"))
        min_side, median_side, max_side = self.spec.parameters["image_sides"]
        is_tiled = side > max(self.config.get("train", {}).get("patch_size") or (side,))
        return (side, median_side, median_side) if is_tiled else (side, min_side, max_side)

    def compute_scaled_size(self, size: Sequence[int]) -> tuple[int, ...]:
        return tiled_detection.compute_scaled_size(size, self.scale_rule)

    def _get_side(self, data_size: int | Sequence[int] | None) -> int:
        return int(np.max(data_size or self.spec.parameters["image_sides"][1]))

    def compute_item_losses(self, outputs: Array, targets: Array, config: LossConfig) -> Array:
        return jax.vmap(compute_image_loss)(outputs, targets)

    def compute_loss(self, outputs: Array, targets: Array, config: LossConfig, batch_targets: Array) -> Array:
        object_count = jnp.maximum(is_object(batch_targets).sum(dtype=jnp.float32), len(batch_targets))
        return self.compute_item_losses(outputs.astype(jnp.float32), targets, config).sum() / (10 * object_count)

    def compute_train_metric(self, outputs: Array, targets: Array, batch_targets: Array) -> Array:
        return jnp.zeros(())

    def decode_outputs(self, outputs: Array) -> Array:
        """Returns the four corners and the class scores of each point."""
        logits, corners = decode_head(outputs)
        return jnp.concatenate([corners, jax.nn.sigmoid(logits)], axis=-1)

    def sample_output_gradients(self, key: PRNGKeyArray, outputs: Array) -> Array:
        """Treats the scores as Bernoulli variables, and the distances as Gaussian where there is an object."""
        scores = jax.nn.sigmoid(decode_head(outputs)[0])
        box_variances = scores.max(-1, keepdims=True).repeat(outputs.shape[-1] - self.output_count, -1)
        variances = jnp.concatenate([scores * (1 - scores), box_variances], axis=-1)
        return jnp.sqrt(variances) * super().sample_output_gradients(key, outputs)

    def detect_objects(
        self,
        images: Iterable[np.ndarray],
        tile_size: Sequence[int],
        run_tiles: Callable[[Iterable[np.ndarray]], Iterator[dict[str, np.ndarray]]],
        min_score: float,
    ) -> Iterator[dict[str, np.ndarray]]:
        """Yields the detections of each of `images`. `run_tiles` maps a stream of tiles to their decoded outputs."""
        pending: deque[tuple[list[tiled_detection.Tile], tuple[int, ...]]] = deque()
        resize = functools.partial(resize_with_padding, max_stretch=math.inf)

        def generate_tiles() -> Iterator[np.ndarray]:
            for image in images:
                tiles = tiled_detection.list_tiles(image.shape[:2], self.scale_rule, tile_size)
                pending.append((tiles, image.shape[:2]))
                yield from tiled_detection.cut_tiles(image, tiles, tile_size, resize)

        outputs = (each[BOXES] for each in run_tiles(generate_tiles()))
        for first_output in outputs:
            tiles, size = pending.popleft()
            image_outputs = itertools.chain([first_output], outputs)
            yield {BOXES: tiled_detection.merge_tiles(image_outputs, tiles, tile_size, size, min_score)}

    def get_metric(self, name: str) -> Metric:
        metric = super().get_metric(name)
        if metric.target_dtype:
            raise UserError(f"The metric {name!r} does not apply to boxes. Use map50 or map50_95.")
        return metric._replace(collect=self._collect_batch) if metric.collect is collect_batch else metric

    def _collect_batch(self, predictions: np.ndarray, targets: np.ndarray) -> DetectionBatch:
        return collect_batch(predictions, targets, self.output_count)

    def open_writer(
        self, inputs: InputFiles, output: Path | None, input_spec: InputSpec
    ) -> contextlib.AbstractContextManager[PredictionWriter]:
        return open_detection_writer(inputs, output, self.spec.output_names, self.spec.parameters["category_ids"])

    def create_error_analysis(self, example_names: Sequence[Any]) -> ErrorAnalysis:
        return DetectionAnalysis(self.spec.output_names, example_names)
