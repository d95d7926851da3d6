"""Slices of volumes, through their foreground and with their physical aspect ratio.

A volume with a spacing has the canonical axes, which point to inferior, posterior and left, so its slices are upright.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from cnf_jax.data.columns import IGNORE
from cnf_jax.data.conversion import resize_nearest
from cnf_jax.plots.output import create_figure, format_caption
from cnf_jax.plots.overlays import convert_to_rgb, get_class_color, overlay, scale_to_uint8

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Spacing = Sequence[float] | None

_PLANE_NAMES = {0: "axial", 1: "coronal", 2: "sagittal"}  # by the canonical axis that is normal to the plane
_SLICE_PIXELS = 384  # along the longer side
_PANEL_INCHES = 1.9
_MAX_LEGEND_CLASSES, _MAX_CAPTION_LENGTH = 24, 28


class VolumePanels(NamedTuple):
    """One row of a figure: the lines of its label, and an RGB image by title."""

    caption_lines: Sequence[str]
    images: dict[str, np.ndarray]


def hide_background(mask: np.ndarray, background: int) -> np.ndarray:
    """Replaces `background` with IGNORE, which `overlay` does not tint."""
    return np.where(mask == background, np.int8(IGNORE), mask)


def select_slice_index(shape: Sequence[int], masks: Sequence[np.ndarray], axis: int) -> int:
    """Returns the slice with the most classes, and then voxels, in the first nonempty mask, or else the middle one."""
    other_axes = tuple(each for each in range(3) if each != axis)
    for mask in masks:
        if (voxel_counts := np.count_nonzero(mask != IGNORE, axis=other_axes)).any():
            class_counts = [np.count_nonzero(np.bincount(x[x != IGNORE])) for x in np.moveaxis(mask, axis, 0)]
            return int(np.lexsort((voxel_counts, class_counts))[-1])
    return shape[axis] // 2


def extract_slice(volume: np.ndarray, axis: int, index: int, spacing: Spacing) -> np.ndarray:
    """Returns a slice of an image or a mask. With `spacing`, it is resized to square pixels."""
    plane = volume.take(index, axis)
    if spacing is None:
        return plane
    extents = np.multiply(plane.shape[:2], np.delete(spacing, axis))
    size = np.maximum(np.round(_SLICE_PIXELS * extents / extents.max()), 1).astype(int)
    return resize_nearest(plane, (*size, *plane.shape[2:]))


def extract_batch_slices(
    volumes: Shaped[np.ndarray, "batch x y z channels"], masks: Int[np.ndarray, "batch x y z"] | None, spacing: Spacing
) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns a slice of each volume and of its mask, in the plane of the finest spacing, preferably the axial one."""
    axis = 0 if spacing is None else max(_PLANE_NAMES, key=lambda each: round(spacing[each] / min(spacing), 1))
    images, mask_slices = [], []
    for row, volume in enumerate(volumes):
        row_masks = [] if masks is None else [masks[row]]
        index = select_slice_index(volume.shape, row_masks, axis)
        images.append(extract_slice(_select_channels(volume, spacing), axis, index, spacing))
        mask_slices += [extract_slice(mask, axis, index, spacing) for mask in row_masks]
    return np.stack(images), np.stack(mask_slices) if mask_slices else None


def render_planes(volume: np.ndarray, masks: dict[str, np.ndarray], spacing: Spacing) -> dict[str, np.ndarray]:
    """Returns RGB images of three orthogonal slices, by title. Each slice is repeated for each of `masks`."""
    images = {}
    plane_names = _PLANE_NAMES if spacing else {axis: f"axis {axis}" for axis in range(3)}
    for axis, plane_name in plane_names.items():
        index = select_slice_index(volume.shape, list(masks.values()), axis)
        image = scale_to_uint8(extract_slice(_select_channels(volume, spacing), axis, index, spacing))
        for mask_name, mask in masks.items():
            tinted = overlay(image, extract_slice(mask, axis, index, spacing), opacity=0.4)
            images[f"{plane_name}, {mask_name}"] = np.asarray(tinted)
        if not masks:
            images[plane_name] = convert_to_rgb(image)
    return images


def draw_volume_panels(rows: Sequence[VolumePanels], class_names: dict[int, str]) -> "Figure":
    """Draws one row per volume, with a legend of the colors of `class_names`, which is by class index."""
    from matplotlib.patches import Patch

    column_count = len(rows[0].images)
    figure = create_figure(_PANEL_INCHES * column_count + 0.6, _PANEL_INCHES * len(rows) + 0.7)
    for row, row_axes in zip(rows, figure.subplots(len(rows), column_count, squeeze=False), strict=True):
        for (title, image), axes in zip(row.images.items(), row_axes, strict=True):
            axes.imshow(image, interpolation="nearest")
            axes.set(xticks=[], yticks=[])
            axes.set_title(title if row is rows[0] else "", fontsize=9)
        caption = "\n".join(format_caption(line, _MAX_CAPTION_LENGTH) for line in row.caption_lines)
        row_axes[0].set_ylabel(caption, fontsize=8, parse_math=False)
    if 0 < len(class_names) <= _MAX_LEGEND_CLASSES:
        handles = [Patch(color=f"#{bytes(get_class_color(index)).hex()}") for index in class_names]
        labels = [format_caption(name, _MAX_CAPTION_LENGTH) for name in class_names.values()]
        for text in figure.legend(handles, labels, loc="outside lower center", ncols=6, frameon=False).get_texts():
            text.set_parse_math(False)
    return figure


def _select_channels(volume: np.ndarray, spacing: Spacing) -> np.ndarray:
    """Keeps the first channel of a medical volume, whose channels are modalities and not colors."""
    return volume if spacing is None else volume[..., :1]
