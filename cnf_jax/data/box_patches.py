"""Resizing of images with boxes, and sampling of patches from them, on the host."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cnf_jax.data.boxes import BOXES, clip_to_image, is_object, remove_unused_slots, stack_boxes, transform_boxes
from cnf_jax.data.columns import LazyColumn, get_example_shapes
from cnf_jax.data.conversion import resize_with_padding
from cnf_jax.data.dataset import Examples
from cnf_jax.data.patches import create_window, pad_to_size

MAX_BOXES_PER_PATCH = 512


@dataclass(frozen=True)
class BoxPatchSampler:
    """Samples patches of `size` at uniform positions, except for a fraction that must contain the center of a box."""

    size: tuple[int, ...]
    foreground_fraction: float

    def sample_patches(
        self, random: np.random.RandomState, image: np.ndarray, boxes: np.ndarray, count: int
    ) -> dict[str, np.ndarray]:
        """Returns the columns `input` and `boxes` of `count` patches. A smaller image is padded with zeros."""
        image, objects = pad_to_size(image, self.size, 0), boxes[is_object(boxes)]
        max_corner = np.subtract(image.shape[:2], self.size)
        corners = random.randint(max_corner + 1, size=(count, 2))
        for index in np.flatnonzero(random.uniform(size=count) < self.foreground_fraction) if len(objects) else ():
            center = objects[random.randint(len(objects)), :4].reshape(2, 2).mean(0)[::-1]
            corners[index] = np.clip(center - random.randint(np.array(self.size)), 0, max_corner)
        shifted_boxes = (transform_boxes(boxes, np.eye(2), -corner[::-1]) for corner in corners)
        visible_boxes = [remove_unused_slots(clip_to_image(each, self.size)) for each in shifted_boxes]
        return {
            "input": np.stack([image[create_window(corner, self.size)] for corner in corners]),
            BOXES: stack_boxes(visible_boxes, min(len(boxes), MAX_BOXES_PER_PATCH)),
        }


def resize_examples(
    examples: Examples, compute_size: Callable[[tuple[int, ...]], tuple[int, ...]], max_cache_bytes: int
) -> Examples:
    """Returns the images and boxes at `compute_size` of each image's size. An image is resized when it is read."""
    inputs, shapes = examples["input"], get_example_shapes(examples["input"])
    sizes = np.array([compute_size(size) for size in shapes[:, :2].tolist()])
    boxes = examples[BOXES].copy()
    boxes[..., :4] *= np.tile((sizes / shapes[:, :2])[:, None, ::-1], 2)

    def read_image(row: int) -> np.ndarray:
        return resize_with_padding(inputs[row], tuple(sizes[row].tolist()), math.inf)

    new_shapes, rows = np.column_stack([sizes, shapes[:, 2]]), np.arange(len(inputs))
    fits_in_cache = new_shapes.prod(1).sum() * inputs.dtype.itemsize <= max_cache_bytes
    read = functools.cache(read_image) if fits_in_cache else read_image
    return {"input": LazyColumn(read, rows, new_shapes, inputs.dtype, rows.astype(np.uint64)), BOXES: boxes}
