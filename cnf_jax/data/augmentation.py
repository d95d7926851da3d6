"""Random augmentation of a batch on the device. An input and its mask get the same geometric transform."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Float, PRNGKeyArray

from cnf_jax.data.anisotropy import select_rotation_axes
from cnf_jax.data.boxes import BOXES, clip_to_image, transform_boxes
from cnf_jax.data.columns import get_ignore_value
from cnf_jax.data.dataset import PIXEL_TARGET_NAMES
from cnf_jax.errors import UserError
from cnf_jax.runtime.hardware import materialize_on_cpu

Batch = dict[str, Array]
Spacing = tuple[float, ...] | None  # of medical volumes, in millimeters per voxel

_ELASTIC_GRID_SIZE = 4  # control points per axis
_WARP_PROBABILITY = 0.5  # interpolation blurs an image, so the other examples stay as sharp as inputs at prediction
_MIN_VISIBLE_FRACTION = 0.85  # a moved box below it becomes a crowd region, since annotators often omit cut objects


class AugmentationPreset(NamedTuple):
    """The maximum magnitude of each random transform. The values are sampled uniformly, with either sign."""

    max_shift: float = 0.0  # as a fraction of each side
    max_log_zoom: float = 0.0
    max_rotation_degrees: float = 0.0  # in the plane of the last two spatial axes, or of two with equal spacing
    max_log_contrast: float = 0.0
    max_brightness: float = 0.0  # in the units of the normalized input
    elastic_scale: float = 0.0  # the maximum displacement of a control point, as a fraction of each side


PRESETS = {
    "none": AugmentationPreset(),
    "shifts": AugmentationPreset(max_shift=1 / 16),
    "light": AugmentationPreset(max_log_zoom=0.1, max_rotation_degrees=10, max_log_contrast=0.2, max_brightness=0.2),
    "photos": AugmentationPreset(
        max_shift=0.125, max_log_zoom=0.2, max_rotation_degrees=15, max_log_contrast=0.3, max_brightness=0.4
    ),
    "any_angle": AugmentationPreset(
        max_log_zoom=0.2, max_rotation_degrees=180, max_log_contrast=0.2, max_brightness=0.2
    ),
    "scenes": AugmentationPreset(max_shift=0.1, max_log_zoom=0.2, max_log_contrast=0.3, max_brightness=0.4),
    "sound": AugmentationPreset(max_shift=0.1, max_log_zoom=0.1, max_log_contrast=0.3),
    "series": AugmentationPreset(
        max_shift=0.05, max_log_zoom=0.1, max_log_contrast=0.1, max_brightness=0.1, elastic_scale=0.03
    ),
    "volumes": AugmentationPreset(
        max_log_zoom=0.2, max_rotation_degrees=20, max_log_contrast=0.3, max_brightness=0.3, elastic_scale=0.05
    ),
    "handwriting": AugmentationPreset(max_log_zoom=0.15, max_rotation_degrees=15, elastic_scale=0.08),
}


def shift_and_flip(key: PRNGKeyArray, batch: Batch, shift: int = 0, flip: bool | Array = False) -> Batch:
    """Shifts each example by up to `shift` pixels per axis. `flip` mirrors half of them along the last spatial axis."""
    batch_size, rank = len(batch["input"]), batch["input"].ndim - 2
    shift_key, flip_key = jax.random.split(key)
    columns, size, boxes = _select_spatial_columns(batch), batch["input"].shape[1:-1], batch.get(BOXES)
    if shift:
        corners = jax.random.randint(shift_key, (batch_size, rank), 0, 2 * shift + 1)
        columns = {
            name: jax.vmap(functools.partial(_pad_and_crop, name, shift))(x, corners) for name, x in columns.items()
        }
        if boxes is not None:
            offsets = (shift - corners[:, ::-1]).astype(jnp.float32)
            boxes = jax.vmap(functools.partial(_move_boxes, size, jnp.eye(2)))(offsets, boxes)
    if flip is not False:
        is_flipped = jax.random.bernoulli(flip_key, shape=(batch_size,)) & flip
        columns = {name: jax.vmap(jnp.where)(is_flipped, jnp.flip(x, rank), x) for name, x in columns.items()}
        if boxes is not None:
            mirror_boxes = functools.partial(_move_boxes, size, jnp.diag(jnp.array([-1.0, 1.0])), jnp.zeros(2))
            boxes = jax.vmap(jnp.where)(is_flipped, jax.vmap(mirror_boxes)(boxes), boxes)
    return batch | columns | ({} if boxes is None else {BOXES: boxes})


def apply_cutout(key: PRNGKeyArray, batch: Batch, side: int) -> Batch:
    """Zeroes a cube of `side` pixels per axis in each normalized input (DeVries and Taylor, 2017).

    The cube may extend past the border. Masks are unchanged.
    """
    if not side:
        return batch
    x = batch["input"]
    size = x.shape[1:-1]
    starts = jax.random.randint(key, (len(x), len(size)), 0, jnp.array([size])) - side // 2
    offsets = jnp.indices(size)[None] - jnp.expand_dims(starts, range(2, x.ndim))
    is_in_cube = ((offsets >= 0) & (offsets < side)).all(axis=1)
    return batch | {"input": jnp.where(is_in_cube[..., None], 0, x)}


def apply_preset(key: PRNGKeyArray, batch: Batch, preset: AugmentationPreset, spacing: Spacing = None) -> Batch:
    """Applies `preset` to normalized inputs. Pixels from outside the image are 0, and are ignored in the mask."""
    if preset == AugmentationPreset():
        return batch
    keys = jax.random.split(key, len(batch["input"]))
    if preset.elastic_scale and BOXES in batch:
        raise UserError("This augment.preset has an elastic warp, which cannot move boxes. Use scenes or photos.")
    columns = _select_spatial_columns(batch) | {name: batch[name] for name in batch.keys() & {BOXES}}
    transform = functools.partial(_transform_example, preset, select_rotation_axes(spacing) if spacing else (-2, -1))
    return batch | materialize_on_cpu(jax.vmap(transform)(keys, columns))


def _move_boxes(size: tuple[int, ...], matrix: Array, offset: Array, boxes: Array) -> Array:
    """Applies `matrix` about the center of an image of `size`, and then `offset`. Both are in the order x, y."""
    center = jnp.array(size[::-1], jnp.float32) / 2
    moved_boxes = transform_boxes(boxes, matrix, center - (matrix * center[None]).sum(-1) + offset)
    return clip_to_image(moved_boxes, size, _MIN_VISIBLE_FRACTION)


def _select_spatial_columns(batch: Batch) -> Batch:
    return {name: batch[name] for name in ("input", *PIXEL_TARGET_NAMES) if name in batch}


def _get_fill_value(column_name: str, array: Array) -> float:
    return 0 if column_name == "input" else get_ignore_value(array.dtype)


def _pad_and_crop(column_name: str, padding: int, example: Array, corner: Array) -> Array:
    """Pads each spatial axis of `example` by `padding`, and crops the original shape at `corner`."""
    channel_axis_count = example.ndim - len(corner)
    widths = [(padding, padding)] * len(corner) + [(0, 0)] * channel_axis_count
    padded = jnp.pad(example, widths, constant_values=_get_fill_value(column_name, example))
    return lax.dynamic_slice(padded, [*corner, *[0] * channel_axis_count], example.shape)


def _transform_example(
    preset: AugmentationPreset, rotation_axes: tuple[int, ...], key: PRNGKeyArray, example: Batch
) -> Batch:
    size = example["input"].shape[:-1]
    samples = jax.random.uniform(key, (5 + len(size),), minval=-1)
    (warp, zoom, rotation, contrast, brightness), shifts = samples[:5], samples[5:]
    is_warped = (warp + 1) / 2 < _WARP_PROBABILITY
    shifts = jnp.round(preset.max_shift * shifts * jnp.array(size))
    zoom = jnp.exp(is_warped * preset.max_log_zoom * zoom)
    angle = jnp.radians(is_warped * preset.max_rotation_degrees * rotation)
    coordinates = _compute_source_coordinates(size, shifts, zoom, angle, rotation_axes)
    if preset.elastic_scale:
        grid_shape = (len(size), *[_ELASTIC_GRID_SIZE] * len(size))
        grid = jax.random.uniform(jax.random.fold_in(key, 2**16), grid_shape, minval=-1)
        offsets = is_warped * preset.elastic_scale * jax.image.resize(grid, (len(size), *size), "cubic")
        coordinates = [axis + length * offset for axis, length, offset in zip(coordinates, size, offsets, strict=True)]
    coordinates = materialize_on_cpu(coordinates)  # otherwise each gather recomputes them, unvectorized
    x = example["input"] * jnp.exp(preset.max_log_contrast * contrast) + preset.max_brightness * brightness
    transformed = {"input": jax.vmap(lambda channel: map_coordinates(channel, coordinates, order=1), -1, -1)(x)}
    if BOXES in example:  # the inverse of the map from output to input coordinates
        matrix = zoom * jnp.array([[jnp.cos(angle), -jnp.sin(angle)], [jnp.sin(angle), jnp.cos(angle)]])
        transformed[BOXES] = _move_boxes(size, matrix, -(matrix * shifts[None, ::-1]).sum(-1), example[BOXES])
    for name in example.keys() - {"input", BOXES}:
        transformed[name] = map_coordinates(example[name], coordinates, 0, cval=_get_fill_value(name, example[name]))
    return transformed


def _compute_source_coordinates(
    size: tuple[int, ...], shifts: Float[Array, " rank"], zoom: Array, angle: Array, rotation_axes: tuple[int, ...]
) -> list[Array]:
    """Returns, for each axis, the input coordinate that each output pixel is sampled from."""
    centers = [(length - 1) / 2 for length in size]
    offsets = [(axis - center) / zoom for axis, center in zip(jnp.indices(size, jnp.float32), centers, strict=True)]
    if len(size) > 1 and rotation_axes:
        y_axis, x_axis = rotation_axes
        y, x, cos, sin = offsets[y_axis], offsets[x_axis], jnp.cos(angle), jnp.sin(angle)
        offsets[y_axis], offsets[x_axis] = cos * y - sin * x, sin * y + cos * x
    return [offset + center + shift for offset, center, shift in zip(offsets, centers, shifts, strict=True)]
