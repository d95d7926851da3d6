"""Runs a detector of a fixed input size on an image of any size, and merges the boxes.

It imports only NumPy, because `cnf-jax export` copies it beside predict_onnx.py.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

SCORE_FIELD, LABEL_FIELD = 4, 5  # a detection is x_min, y_min, x_max, y_max, score and class index
DEFAULT_MIN_SCORE = 0.25
EVALUATION_MIN_SCORE = 0.01

_MAX_IOU = 0.5
_MIN_ALIGNED_FRACTION = 0.6  # of the shorter side of two fragments
_MAX_CANDIDATES = 2000  # per tile, before non-maximum suppression
_MAX_DETECTIONS = 300  # per tile, after it
_OVERLAP = 1 / 3  # of adjacent tiles
_CENTER_MARGIN = 0.4 * _OVERLAP  # under half, so that two tiles cannot both drop one object
_SCALE_STEP = 1.25
_MIN_AGREEING_IOU = 0.7
_AGREEMENT_MARGIN = 0.05  # by which the training scale must beat the fitted one
_BORDER_MARGIN = 0.015  # as a fraction of the tile

Size = tuple[int, ...]


class Tile(NamedTuple):
    pass_index: int  # each pass covers the image at one scale
    image_size: Size  # of the resized image that it is cut from
    corner: Size


def compute_scaled_size(size: Sequence[int], scale_rule: Sequence[float]) -> Size:
    """Returns the size at which a detector sees an image of `size`.

    `scale_rule` is (side, min_side, max_side). A longest side from `min_side` to `max_side` is resized to `side`. An
    image outside that range is scaled like one at its nearer end.
    """
    side, min_side, max_side = scale_rule
    scale = side / min(max(max(size), min_side), max_side)
    return tuple(max(1, round(length * scale)) for length in size)


def list_tiles(size: Sequence[int], scale_rule: Sequence[float], tile_size: Sequence[int]) -> list[Tile]:
    """Returns the tiles of an image of `size`, at one scale or, if its scale is ambiguous, at four.

    An image of an unfamiliar size may show more of a scene, or the same scene at another resolution. Each reading is
    then run at its scale and at a slightly lower one, so that `merge_tiles` can keep the more reproducible.
    """
    side, scaled_size = scale_rule[0], compute_scaled_size(size, scale_rule)
    fitted_size = compute_scaled_size(size, (side, max(size), max(size)))
    if side > max(tile_size):  # the model was trained on tiles, at one scale
        image_sizes = [scaled_size]
    elif 1 / _SCALE_STEP <= max(scaled_size) / side <= _SCALE_STEP:
        image_sizes = [fitted_size]
    else:
        factors = (1, 1 / _SCALE_STEP)
        image_sizes = [
            compute_scaled_size(each, (factor, 1, 1)) for each in (scaled_size, fitted_size) for factor in factors
        ]
    return [
        Tile(pass_index, image_size, corner)
        for pass_index, image_size in enumerate(image_sizes)
        for corner in itertools.product(*map(_list_starts, image_size, tile_size))
    ]


def _list_starts(length: int, tile_length: int) -> list[int]:
    step = max(1, tile_length - int(_OVERLAP * tile_length))
    return [*range(0, length - tile_length, step), max(length - tile_length, 0)]


def cut_tiles(
    image: np.ndarray, tiles: Iterable[Tile], tile_size: Sequence[int], resize: Callable[[np.ndarray, Size], np.ndarray]
) -> Iterator[np.ndarray]:
    """Yields the pixels of `tiles`, padded with zeros to `tile_size`."""
    height, width = tile_size
    for image_size, pass_tiles in itertools.groupby(tiles, lambda tile: tile.image_size):
        resized = resize(image, image_size) if image.shape[:2] != image_size else image
        for top, left in (tile.corner for tile in pass_tiles):
            pixels = resized[top : top + height, left : left + width]
            yield np.pad(pixels, [(0, height - pixels.shape[0]), (0, width - pixels.shape[1]), (0, 0)])


def merge_tiles(
    outputs: Iterator[np.ndarray],
    tiles: Sequence[Tile],
    tile_size: Sequence[int],
    size: Sequence[int],
    min_score: float,
) -> np.ndarray:
    """Consumes one of `outputs` per tile, and returns the detections in an image of `size`, highest score first.

    An output has a row per point of the head: the four corners, and a score per class.
    """
    passes, lowest_score = [], min(min_score, DEFAULT_MIN_SCORE)  # the choice of a pass is independent of `min_score`
    for _, group in itertools.groupby(tiles, lambda tile: tile.pass_index):
        whole, cut = zip(
            *(_convert_output(next(outputs), tile, tile_size, size, lowest_score) for tile in group), strict=True
        )
        passes.append(suppress_duplicates(np.concatenate([*whole, _join_fragments(np.concatenate(cut))])))
    is_fitted = len(passes) > 1 and _measure_agreement(*passes[2:]) + _AGREEMENT_MARGIN > _measure_agreement(
        *passes[:2]
    )
    detections = passes[2 if is_fitted else 0]
    return detections[detections[:, SCORE_FIELD] >= min_score]


def _measure_agreement(first: np.ndarray, second: np.ndarray) -> float:
    """Returns the score-weighted fraction of the confident detections of two passes that pair up between them."""
    first, second = (each[each[:, SCORE_FIELD] >= DEFAULT_MIN_SCORE] for each in (first, second))
    unpaired = suppress_duplicates(np.concatenate([first, second]), _MIN_AGREEING_IOU)
    total_weight = np.square(first[:, SCORE_FIELD]).sum() + np.square(second[:, SCORE_FIELD]).sum()
    return float(2 * (total_weight - np.square(unpaired[:, SCORE_FIELD]).sum()) / (total_weight or 1))


def _join_fragments(fragments: np.ndarray) -> np.ndarray:
    """Returns the bounding box of each set of fragments that intersect, and have one class and a common side."""
    joined = np.zeros((0, 6), np.float32)
    for fragment in fragments:
        while True:
            lower, upper = np.minimum(joined, fragment), np.maximum(joined, fragment)
            overlaps = lower[:, 2:4] - upper[:, :2]
            shorter_sides = np.minimum(joined[:, 2:4] - joined[:, :2], fragment[2:4] - fragment[:2])
            is_aligned = (overlaps > 0).all(1) & (overlaps > _MIN_ALIGNED_FRACTION * shorter_sides).any(1)
            if not (is_part := is_aligned & (joined[:, LABEL_FIELD] == fragment[LABEL_FIELD])).any():
                break
            fragment, joined = np.concatenate([lower[is_part, :2].min(0), upper[is_part, 2:].max(0)]), joined[~is_part]
        joined = np.vstack([joined, fragment])
    return joined


def suppress_duplicates(
    detections: np.ndarray, max_iou: float = _MAX_IOU, min_score: float = 0.0, average_boxes: bool = False
) -> np.ndarray:
    """Applies greedy non-maximum suppression within each class. Returns the rows from `min_score`, by falling score.

    With `average_boxes`, each box becomes the mean of itself and its duplicates, weighted by their squared scores (box
    voting: Gidaris and Komodakis, 2015).
    """
    detections = detections[np.argsort(detections[:, 0], kind="stable")]
    x_min, y_min, x_max, y_max, scores, labels = np.ascontiguousarray(detections.T)
    widths, is_suppressed, kept_rows = x_max - x_min, scores < min_score, []
    areas, merged = widths * (y_max - y_min), detections.copy()
    # A duplicate starts within this range of x, so only those rows are compared.
    starts, stops = np.searchsorted(x_min, [x_min - widths * (1 / max_iou - 1), x_max])
    for row in np.argsort(-scores, kind="stable").tolist():
        if is_suppressed[row]:
            continue
        kept_rows.append(row)
        others = slice(starts[row], stops[row])
        overlap_x = np.minimum(x_max[others], x_max[row]) - np.maximum(x_min[others], x_min[row])
        overlap_y = np.minimum(y_max[others], y_max[row]) - np.maximum(y_min[others], y_min[row])
        intersections = np.maximum(overlap_x, 0) * overlap_y
        is_overlapping = intersections > max_iou * (areas[others] + areas[row] - intersections)
        is_duplicate = is_overlapping & (labels[others] == labels[row])
        is_suppressed[others] |= is_duplicate
        if average_boxes and (weights := is_duplicate * np.square(scores[others])).any():
            merged[row, :4] += weights @ (detections[others, :4] - detections[row, :4]) / weights.sum()
    return merged[kept_rows]


def _convert_output(
    output: np.ndarray, tile: Tile, tile_size: Sequence[int], size: Sequence[int], min_score: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a tile's whole detections, and its fragments of objects that no tile holds whole, in the image's pixels.

    Boxes below `min_score` still enter the averages, so that a box does not depend on that threshold.
    A box near an inner border, or cut by one and smaller than the overlap, is left to the adjacent tile.
    """
    points, labels = np.nonzero(output[:, 4:] >= min(min_score, EVALUATION_MIN_SCORE))
    rows = np.argsort(-output[points, 4 + labels], kind="stable")[:_MAX_CANDIDATES]
    points, labels = points[rows], labels[rows]
    detections = np.column_stack([output[points, :4], output[points, 4 + labels], labels]).astype(np.float32)
    extent, corner, image_extent = (np.array(each[::-1]) for each in (tile_size, tile.corner, tile.image_size))
    detections[:, :4] = detections[:, :4].clip(0, np.tile(np.minimum(extent, image_extent), 2))
    detections = detections[(detections[:, 2:4] > detections[:, :2]).all(1)]
    detections = suppress_duplicates(detections, min_score=min_score, average_boxes=True)[:_MAX_DETECTIONS]
    starts, stops = detections[:, :2] / extent, detections[:, 2:4] / extent
    has_previous, has_next = corner > 0, corner + extent < image_extent
    is_cut = ((starts < _BORDER_MARGIN) & has_previous) | ((stops > 1 - _BORDER_MARGIN) & has_next)
    centers = (starts + stops) / 2
    is_marginal = ((centers < _CENTER_MARGIN) & has_previous) | ((centers > 1 - _CENTER_MARGIN) & has_next)
    is_long = stops - starts >= _OVERLAP - 3 * _BORDER_MARGIN
    is_fragment = is_cut.any(1) & (is_long | ~is_cut).all(1) & (detections[:, SCORE_FIELD] >= DEFAULT_MIN_SCORE)
    detections[:, :4] = (detections[:, :4] + np.tile(corner, 2)) * np.tile(size[::-1] / image_extent, 2)
    return detections[~(is_cut | is_marginal).any(1)], detections[is_fragment]
