"""The anchor-free detection head, which predicts one box at each pixel of each scale."""

import math

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from cnf_jax.fabric.layer import FeatureMaps
from cnf_jax.models.heads import HeadSpec, apply_head

_PRIOR_LOGIT = -math.log(99)  # a score of 0.01, so that the background does not dominate the first steps


class DetectionHead(nn.Module):
    """A linear layer per scale.

    Its output has a row per pixel of every scale, finest first: the class logits; the logarithms of the distances to
    the left, top, right and bottom sides in units of the stride; and the constants x, y and stride, in input pixels.
    """

    class_count: int
    finest_stride: int
    lowering: str = "auto"

    @nn.compact
    def __call__(self, feature_maps: FeatureMaps) -> Float[Array, "batch points outputs"]:
        outputs, offsets = [], np.array([[[_PRIOR_LOGIT] * self.class_count + [0.5] * 4]], np.float32)
        for scale, x in sorted(feature_maps.items()):
            head = HeadSpec(f"scale_{scale}", self.class_count + 4, is_per_pixel=True)
            values = apply_head(head, x, self.lowering).reshape(len(x), -1, head.output_count)
            points = _create_points(x.shape[1:3], self.finest_stride << scale)
            outputs.append(jnp.concatenate([values + offsets, jnp.broadcast_to(points, (len(x), *points.shape))], -1))
        return jnp.concatenate(outputs, axis=1)


def _create_points(size: tuple[int, ...], stride: int) -> Float[np.ndarray, "points 3"]:
    y, x = (np.indices(size, np.float32).reshape(2, -1) + 0.5) * stride
    return np.stack([x, y, np.full_like(x, stride)], axis=-1)
