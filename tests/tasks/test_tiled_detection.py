import numpy as np
import pytest
from pycocotools import mask as coco_mask
from scipy import ndimage

from cnf_jax.data.conversion import resize_with_padding
from cnf_jax.tasks import tiled_detection


def test_suppression_agrees_with_a_full_iou_matrix():
    random = np.random.RandomState(0)
    boxes = np.hstack([random.uniform(0, 60, (600, 2)), random.uniform(5, 60, (600, 2))])
    scores, labels = random.uniform(size=600), random.randint(2, size=600)
    ious, expected_rows = coco_mask.iou(boxes, boxes, [False] * 600), []
    for row in np.argsort(-scores):
        if not any(ious[row, other] > 0.5 and labels[row] == labels[other] for other in expected_rows):
            expected_rows.append(row)
    detections = np.column_stack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:], scores, labels])
    assert len(expected_rows) < 500
    np.testing.assert_array_equal(tiled_detection.suppress_duplicates(detections), detections[expected_rows])

    weights = (ious > 0.5) * (labels[:, None] == labels) * scores**2
    averaged = np.column_stack([weights @ detections[:, :4] / weights.sum(1, keepdims=True), scores, labels])
    actual = tiled_detection.suppress_duplicates(detections, min_score=0.4, average_boxes=True)
    np.testing.assert_allclose(actual, averaged[[row for row in expected_rows if scores[row] >= 0.4]])


@pytest.mark.parametrize(
    ("size", "expected"), [((300, 400), (75, 100)), ((600, 450), (100, 75)), ((100, 50), (25, 12))]
)
def test_scale_is_fitted_within_the_training_range_and_fixed_outside(size, expected):
    assert tiled_detection.compute_scaled_size(size, (100, 400, 600)) == expected
    assert tiled_detection.compute_scaled_size((6000, 3000), (100, 400, 600)) == (1000, 500)


def detect_components(tile):
    """Acts as a detector of the bright regions in `tile` that are at least 6 pixels wide."""
    windows = ndimage.find_objects(ndimage.label(tile[..., 0] > 127)[0])
    rows = [(x.start, y.start, x.stop, y.stop, 0.9) for y, x in windows if x.stop - x.start >= 6]
    return np.float32(rows).reshape(-1, 5)


def test_each_object_of_a_large_image_is_found_once_and_whole():
    expected = [(x, y, x + 12, y + 12) for x in range(0, 390, 21) for y in (0, 37, 58, 288)] + [(90, 110, 290, 250)]
    image, tile_size = np.zeros((300, 400, 1), np.uint8), (64, 96)
    for x_min, y_min, x_max, y_max in expected:
        image[y_min:y_max, x_min:x_max] = 255
    tiles = tiled_detection.list_tiles((300, 400), (400, 400, 400), tile_size)
    pixels = tiled_detection.cut_tiles(image, tiles, tile_size, resize_with_padding)
    detections = tiled_detection.merge_tiles(map(detect_components, pixels), tiles, tile_size, (300, 400), 0.5)
    errors = np.abs(detections[:, None, :4] - expected).max(-1)
    assert len(detections) == len(expected) and errors.min(0).max() <= 3
