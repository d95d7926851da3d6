import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cnf_jax.data.augmentation import PRESETS, AugmentationPreset, apply_cutout, apply_preset, shift_and_flip
from cnf_jax.data.columns import IGNORE

KEY = jax.random.key(0)
apply_preset_jit = jax.jit(apply_preset, static_argnums=2)


def create_numbered_batch(size, batch_size):
    """Returns copies of one example, whose input and mask both number the pixels from 1."""
    masks = jnp.asarray(np.stack([np.arange(1, np.prod(size) + 1).reshape(size)] * batch_size))
    return {"input": masks[..., None].astype(jnp.float32), "mask": masks, "label": jnp.arange(batch_size)}


def create_coordinate_batch(size, batch_size=24):
    """Returns copies of one example, whose input holds each pixel's coordinates and whose mask holds its flat index."""
    image, mask = np.stack(np.indices(size, np.float32), -1), np.arange(np.prod(size), dtype=np.int32).reshape(size)
    return {"input": jnp.stack([image] * batch_size), "mask": jnp.stack([mask] * batch_size)}


def test_shift_and_flip_produce_exactly_the_crops_of_the_padded_image():
    batch = create_numbered_batch((4, 5), 400)
    padded = np.pad(batch["mask"][0], 1)
    crops = [padded[top : top + 4, left : left + 5] for top in range(3) for left in range(3)]
    actual = {tuple(x.ravel()) for x in np.asarray(shift_and_flip(KEY, batch, shift=1, flip=True)["input"])}
    assert actual == {tuple(x.ravel()) for crop in crops for x in (crop, crop[:, ::-1])}


@pytest.mark.parametrize("size", [(7,), (4, 5), (3, 4, 5)])
def test_shift_and_flip_transform_the_mask_and_ignore_its_padding(size):
    batch = create_numbered_batch(size, 20)
    augmented = shift_and_flip(KEY, batch, shift=2, flip=True)
    pixels = augmented["input"][..., 0]
    np.testing.assert_array_equal(augmented["mask"], np.where(pixels == 0, IGNORE, pixels))
    np.testing.assert_array_equal(augmented["label"], batch["label"])
    assert (pixels == 0).any()


def test_shift_and_flip_default_to_the_identity():
    batch = create_numbered_batch((4, 5), 3)
    np.testing.assert_array_equal(shift_and_flip(KEY, batch)["input"], batch["input"])


def test_cutout_zeroes_one_square_that_may_cross_the_border():
    batch = {"input": np.ones((200, 6, 8, 2), np.float32), "mask": np.ones((200, 6, 8), np.int32)}
    augmented = apply_cutout(KEY, batch, 3)
    is_zero = np.asarray(augmented["input"]) == 0
    heights, widths = is_zero.any((2, 3)).sum(1), is_zero.any((1, 3)).sum(1)
    assert (is_zero.sum((1, 2, 3)) == 2 * heights * widths).all() and set(heights) == set(widths) == {2, 3}
    assert is_zero.any(0).all() and np.array_equal(augmented["mask"], batch["mask"])


@pytest.mark.parametrize("size", [(31,), (12, 15), (7, 8, 9)])
def test_preset_applies_the_same_transform_to_input_and_mask(size):
    preset = AugmentationPreset(max_shift=0.2, max_log_zoom=0.2, max_rotation_degrees=180, elastic_scale=0.05)
    augmented = jax.device_get(apply_preset_jit(KEY, create_coordinate_batch(size), preset))
    is_scored = augmented["mask"] != IGNORE
    coordinates = np.stack(np.unravel_index(augmented["mask"][is_scored], size), -1)
    is_interior = ((coordinates > 0) & (coordinates < np.array(size) - 1)).all(-1)
    assert np.abs(augmented["input"][is_scored] - coordinates)[is_interior].max() <= 0.5001
    assert 0.4 < is_scored.mean() < 1 and len(np.unique(augmented["mask"], axis=0)) > 12


@pytest.mark.parametrize("name", PRESETS)
def test_preset_does_not_mirror(name):
    x = np.asarray(apply_preset_jit(KEY, create_coordinate_batch((15, 15)), PRESETS[name])["input"])
    jacobians = np.stack([x[:, 8, 7] - x[:, 7, 7], x[:, 7, 8] - x[:, 7, 7]], 1)
    assert (np.linalg.det(jacobians) > 0.2).all()
    assert (len(np.unique(x, axis=0)) == 1) == (name == "none")


def test_elastic_displacements_are_smooth_and_bounded():
    batch = create_coordinate_batch((20, 20))
    augmented = apply_preset_jit(KEY, batch, AugmentationPreset(elastic_scale=0.05))
    displacements = np.asarray(augmented["input"] - batch["input"])[:, 2:-2, 2:-2]
    assert 0.5 < np.abs(displacements).max() < 1.5 and 0.05 < np.abs(np.diff(displacements, axis=1)).max() < 0.7
