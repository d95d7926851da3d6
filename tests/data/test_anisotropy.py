import jax
import numpy as np
import pytest

from cnf_jax.data.anisotropy import compute_patch_size, select_rotation_axes
from cnf_jax.data.augmentation import AugmentationPreset, apply_preset
from cnf_jax.tasks.base import DatasetStatistics
from tests.training.test_auto_config import infer_values


@pytest.mark.parametrize(
    ("median_size", "spacing", "expected_size"),
    [
        ((35, 50, 36), (1, 1, 1), (32, 32, 32)),
        ((512, 90, 512), (0.7, 5, 0.7), (64, 8, 64)),
        ((300, 300, 300), (0.5, 1, 2), (64, 32, 16)),
        ((200, 200, 9), (1, 1, 1), (64, 64, 8)),  # the other axes get the unused voxels
        ((512, 512, 20), (0.1, 0.1, 10), (96, 96, 4)),
        ((512, 512, 2), (1, 1, 1), (128, 128, 2)),
        ((22, 9, 3), (1, 1, 1), (20, 8, 3)),
    ],
)
def test_patch_size_follows_the_spacing(median_size, spacing, expected_size):
    assert compute_patch_size(median_size, spacing, 32**3) == expected_size


def test_inferred_patch_and_scales_change_only_with_a_spacing():
    statistics = DatasetStatistics(True, 40, (512, 512, 90), (99, 1), has_mixed_sizes=True)
    for spacing, expected_values in ((None, ((32, 32, 32), 3)), ((0.7, 0.7, 5.0), ((64, 64, 8), 4))):
        values = infer_values(statistics._replace(spacing=spacing), {})
        assert (values["train.patch_size"], values["model.scales"]) == expected_values


@pytest.mark.parametrize(
    ("spacing", "expected_axes"), [((1, 1, 1), (1, 2)), ((0.5, 0.52, 4), (0, 1)), ((1, 2, 4), ()), ((1, 1), (0, 1))]
)
def test_rotation_axes_have_equal_spacing(spacing, expected_axes):
    assert select_rotation_axes(spacing) == expected_axes


def test_rotation_keeps_the_slices_of_the_coarse_axis_apart():
    mask = np.broadcast_to(np.arange(5, dtype=np.int32)[:, None], (8, 9, 5, 9))
    batch, preset = {"input": mask[..., None].astype(np.float32), "mask": mask}, AugmentationPreset(0, 0, 45)
    rotated = np.asarray(
        jax.jit(apply_preset, static_argnums=(2, 3))(jax.random.key(0), batch, preset, (1, 5, 1))["mask"]
    )
    assert (rotated < 0).any() and (rotated == mask)[rotated >= 0].all()
