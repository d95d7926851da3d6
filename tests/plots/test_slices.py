import numpy as np
import pytest

from cnf_jax.data.columns import IGNORE
from cnf_jax.plots.overlays import draw_batch_preview
from cnf_jax.plots.slices import extract_batch_slices, extract_slice, select_slice_index


@pytest.mark.parametrize(("axis", "expected_shape"), [(0, (192, 384)), (1, (384, 128)), (2, (384, 64))])
def test_slices_are_upright_with_the_physical_aspect_ratio(axis, expected_shape):
    volume = np.zeros((4, 4, 8))
    volume[0, 0, 0] = 1  # superior, anterior and right
    image = extract_slice(volume, axis, 0, (6, 1, 1))
    assert image.shape == expected_shape and image[0, 0] == 1


def test_slice_has_the_most_classes_and_then_voxels():
    empty_mask = np.full((7, 3, 3), IGNORE)
    mask = empty_mask.copy()
    mask[0], mask[1, 0, :2], mask[5, 0] = 1, (1, 2), (1, 2, 2)
    assert select_slice_index(mask.shape, [empty_mask, mask], 0) == 5
    assert select_slice_index(mask.shape, [empty_mask], 0) == 3


def test_batch_slices_are_normal_to_the_coarse_axis():
    volumes = np.broadcast_to(np.arange(5.0)[:, None, None], (2, 6, 5, 6, 1))
    masks = np.full((2, 6, 5, 6), IGNORE)
    masks[0, 2, 4, 2] = 1
    images, mask_slices = extract_batch_slices(volumes, masks, (1, 4, 1))
    assert [np.unique(image).tolist() for image in images] == [[4], [2]] and mask_slices[0].max() == 1


def test_series_preview_shows_every_channel_and_the_mask():
    series = np.random.RandomState(0).randn(1, 20, 3)
    preview = draw_batch_preview(series, None)
    assert preview != draw_batch_preview(series * [1, 1, -1], None)
    with_mask = np.asarray(draw_batch_preview(series, np.repeat([[IGNORE, 1]], 10, axis=1)))
    is_tinted = np.ptp(with_mask[preview.height :, :192], axis=-1).any(0)
    assert is_tinted.tolist() == [False] * 96 + [True] * 96
