"""The assignment of boxes to the points of a detection head, and its loss. All shapes are static.

Points are assigned by their distance to a box's center and by its size (FCOS: Tian et al., 2019). The class score
learns the IoU of the predicted box (Li et al., 2020), and the box learns the GIoU loss. The cross-entropy has no focal
factor, which would raise the scores of false boxes above the default threshold.
"""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from cnf_jax.data.boxes import CLASS_FIELD, CROWD_FIELD, compute_areas, is_object

_MIN_SIZE, _MAX_SIZE = 2.0, 6.0  # of a box in strides; the ratio exceeds 2, so most boxes are learned on two scales
_CENTER_RADIUS = 1.5  # in strides
_BOX_LOSS_WEIGHT = 2.0
_MAX_LOG_DISTANCE = 6.0


def decode_head(outputs: Array) -> tuple[Float[Array, "*points classes"], Float[Array, "*points 4"]]:
    """Returns the class logits and the box corners of the rows of a `DetectionHead`."""
    logits, log_distances, centers, strides = (
        outputs[..., :-7],
        outputs[..., -7:-3],
        outputs[..., -3:-1],
        outputs[..., -1:],
    )
    distances = jnp.exp(jnp.minimum(log_distances, _MAX_LOG_DISTANCE)) * strides
    return logits, jnp.concatenate([centers - distances[..., :2], centers + distances[..., 2:]], axis=-1)


def assign_boxes(
    points: Float[Array, "points 3"], boxes: Float[Array, "slots 6"]
) -> tuple[Int[Array, " points"], Bool[Array, " points"]]:
    """Returns the slot of each point's box, and whether it has one. Among several, the nearest center wins."""
    x, y, strides = points.T[:, None]  # points are the last axis, which a CPU vectorizes
    x_min, y_min, x_max, y_max = boxes.T[:4, :, None]
    sizes = jnp.sqrt(compute_areas(boxes))[:, None] / strides
    is_on_scale = ((sizes >= _MIN_SIZE) | (strides == strides.min())) & (
        (sizes < _MAX_SIZE) | (strides == strides.max())
    )

    def compute_distances(positions: Array, starts: Array, stops: Array) -> Array:
        radii = jnp.clip((stops - starts) / 2, strides / 2, _CENTER_RADIUS * strides)  # a thin box still gets a point
        offsets = jnp.abs(positions - (starts + stops) / 2)
        return jnp.where(offsets <= radii, offsets, jnp.inf)

    distances = compute_distances(x, x_min, x_max) + compute_distances(y, y_min, y_max)
    distances = jnp.where(is_on_scale & is_object(boxes)[:, None], distances, jnp.inf)
    min_distances = distances.min(0, keepdims=True)  # two reductions are several times as fast as `argmin` on a CPU
    slots = jnp.where(distances == min_distances, jnp.arange(len(boxes))[:, None], len(boxes) - 1).min(0)
    return slots, jnp.isfinite(min_distances[0])


def compute_overlaps(first: Float[Array, "points 4"], second: Float[Array, "points 4"]) -> tuple[Array, Array]:
    """Returns the IoU and the generalized IoU (Rezatofighi et al., 2019) of each pair of boxes."""
    lower, upper = jnp.minimum(first, second), jnp.maximum(first, second)
    intersection = compute_areas(jnp.concatenate([upper[:, :2], lower[:, 2:]], axis=-1))
    hull = compute_areas(jnp.concatenate([lower[:, :2], upper[:, 2:]], axis=-1)) + 1e-6
    union = compute_areas(first) + compute_areas(second) - intersection + 1e-6
    return intersection / union, intersection / union - (hull - union) / hull


def compute_image_loss(outputs: Float[Array, "points outputs"], boxes: Float[Array, "slots 6"]) -> Array:
    """Returns the loss of one image, summed over its points."""
    points, (logits, corners) = jax.lax.stop_gradient(outputs[:, -3:]), decode_head(outputs)
    slots, is_assigned = assign_boxes(points, boxes)
    iou, generalized_iou = compute_overlaps(corners, boxes[slots, :4])
    box_classes = jax.nn.one_hot(boxes[:, CLASS_FIELD].astype(jnp.int32), logits.shape[-1])
    targets = box_classes[slots] * jax.lax.stop_gradient(jnp.where(is_assigned, iou, 0))[:, None]
    class_losses = optax.sigmoid_binary_cross_entropy(logits, targets)

    x, y = points[:, 0, None], points[:, 1, None]
    x_min, y_min, x_max, y_max, is_crowd = (boxes[None, :, index] for index in (0, 1, 2, 3, CROWD_FIELD))
    is_in_crowd = (is_crowd > 0) & (x >= x_min) & (x <= x_max) & (y >= y_min) & (y <= y_max)
    is_ignored = (is_in_crowd.astype(jnp.float32) @ box_classes > 0) & ~is_assigned[:, None]
    box_losses = jnp.where(is_assigned, 1 - generalized_iou, 0)
    return jnp.where(is_ignored, 0, class_losses).sum() + _BOX_LOSS_WEIGHT * box_losses.sum()
