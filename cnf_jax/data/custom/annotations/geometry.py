"""Converts shapes to polygons and boxes, and decodes run lengths."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from cnf_jax.data.custom.annotations.records import Box, RunLengthMask

_ELLIPSE_ANGLES = np.linspace(0, 2 * np.pi, 128, endpoint=False)  # the error is below 0.04% of the radius
_MAX_CHARACTERS_PER_COUNT = 7


def parse_box(coordinates: Iterable[Any]) -> Box:
    """Returns the box with the opposite corners x, y, x, y, which are numbers or their texts."""
    x_first, y_first, x_second, y_second = map(float, coordinates)
    if not math.isfinite(x_first + y_first + x_second + y_second):
        raise ValueError("a coordinate is NaN or infinite")
    return min(x_first, x_second), min(y_first, y_second), max(x_first, x_second), max(y_first, y_second)


def parse_polygon(coordinates: Any) -> np.ndarray:
    """Returns x, y, x, y, ... from a flat or nested list of numbers or their texts."""
    polygon = np.array(coordinates, np.float64).ravel()
    if len(polygon) % 2 or not len(polygon):
        raise ValueError(f"a shape has {len(polygon)} coordinates; expected pairs of x and y")
    return polygon


def compute_bounding_box(polygons: Sequence[np.ndarray]) -> Box:
    points = np.concatenate(polygons).reshape(-1, 2)
    return parse_box(points.min(0).tolist() + points.max(0).tolist())


def create_rectangle(box: Box, degrees: float = 0.0) -> np.ndarray:
    """Returns the polygon of `box`, rotated clockwise about its center."""
    x_min, y_min, x_max, y_max = box
    corners = np.array([[x_min, y_min], [x_max, y_min], [x_max, y_max], [x_min, y_max]], np.float64)
    return _rotate_points(corners, degrees)


def create_ellipse(center: Sequence[float], x_radius: float, y_radius: float, degrees: float = 0.0) -> np.ndarray:
    offsets = np.stack([x_radius * np.cos(_ELLIPSE_ANGLES), y_radius * np.sin(_ELLIPSE_ANGLES)], 1)
    return _rotate_points(offsets + center, degrees)


def create_line_polygons(points: np.ndarray, width: float) -> tuple[np.ndarray, ...]:
    """Returns one rectangle per segment of the line through `points`, [count, 2]."""
    polygons = []
    for start, end in pairwise(points):
        normal = (end - start)[::-1] * (1, -1) * (width / 2 / (math.dist(start, end) or 1))
        polygons.append(np.concatenate([start + normal, end + normal, end - normal, start - normal]))
    return tuple(polygons)


def _rotate_points(points: np.ndarray, degrees: float) -> np.ndarray:
    if not degrees:
        return points.ravel()
    cosine, sine, center = math.cos(math.radians(degrees)), math.sin(math.radians(degrees)), points.mean(0)
    return ((points - center) @ np.array([[cosine, sine], [-sine, cosine]]) + center).ravel()


def decode_run_lengths(rle: RunLengthMask) -> np.ndarray:
    """Returns the run lengths of `rle`. Raises `ValueError` unless they cover its size exactly."""
    counts = decompress_counts(rle.counts.encode()) if isinstance(rle.counts, str) else rle.counts
    pixel_count = math.prod(rle.size)
    if counts.ndim != 1 or counts.sum(dtype=np.float64) != pixel_count or min(rle.size) < 1 or counts.min() < 0:
        raise ValueError(f"the run lengths of a mask do not add up to its {pixel_count:,} pixels")
    return counts


def decompress_counts(text: bytes) -> np.ndarray:
    """Decodes COCO's string of signed, little-endian base-32 numbers, in which bit 5 of a digit means "continued".

    pycocotools only decodes it to a whole image per object, and leaves that uninitialized if the runs are too short.
    """
    digits = np.frombuffer(text, np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(digits < 32)
    starts = np.concatenate([[0], ends[:-1] + 1])
    lengths = ends + 1 - starts
    if not len(ends) or ends[-1] != len(digits) - 1 or lengths.max() > _MAX_CHARACTERS_PER_COUNT:
        raise ValueError("the compressed run lengths of a mask are damaged")
    counts = np.add.reduceat((digits & 31) << 5 * (np.arange(len(digits)) - starts.repeat(lengths)), starts)
    counts -= (digits[ends] & 16) << 5 * lengths - 4
    counts[1::2], counts[2::2] = counts[1::2].cumsum(), counts[2::2].cumsum()  # each is relative to the second last
    return counts


def encode_run_lengths(mask: np.ndarray) -> np.ndarray:
    """Returns the row-major run lengths of the boolean `mask`."""
    return np.diff(np.flatnonzero(np.diff(mask.ravel(), prepend=False)), prepend=0, append=mask.size)
