"""Normalization of handwritten digits to the conventions of MNIST: white on black, size-normalized and centered."""

import hashlib

import numpy as np
from jaxtyping import UInt8

from cnf_jax.data.conversion import crop_or_pad_center, resize_with_padding, round_to_dtype

DIGIT_SIZE = (28, 28)
_BOX_SIZE = 20  # the longer side of the digit's bounding box
_FOREGROUND_THRESHOLD = 0.25  # a fraction of the peak contrast; lower contrast is noise or shadow
_MIN_PLAIN_BORDER_FRACTION = 0.95
_FIRST_MNIST_IMAGE_SHA256 = "23ceaef5eb61f0e70d64ac18fdf0f60df3d5971cf30bbadac7b6ebf07f782d2c"


def is_first_mnist_image(image: np.ndarray) -> bool:
    """Returns whether `image` is the first of MNIST, which distinguishes MNIST from Fashion-MNIST and the like."""
    return hashlib.sha256(image.tobytes()).hexdigest() == _FIRST_MNIST_IMAGE_SHA256


def has_plain_background(image: np.ndarray) -> bool:
    """Returns whether the border of `image`, [height, width, channels], has almost no foreground pixels."""
    gray = image.mean(-1, keepdims=True)
    foreground = _compute_intensity(gray, gray)
    return bool((_get_borders(foreground[None]) == 0).mean() >= _MIN_PLAIN_BORDER_FRACTION)


def normalize_digits(images: UInt8[np.ndarray, "batch height width 1"]) -> UInt8[np.ndarray, "batch 28 28 1"]:
    """Normalizes `images`. Those that are already 28×28 with a black background are unchanged."""
    is_normalized = (_estimate_background(images) == 0) & (images.shape[1:-1] == DIGIT_SIZE)
    if is_normalized.all():
        return images
    return np.stack([x if is_normalized[index] else _center_digit(x) for index, x in enumerate(images)])


def _estimate_background(images: np.ndarray) -> np.ndarray:
    """Returns the median border value of each image."""
    return np.median(_get_borders(images), (1, 2))


def _get_borders(images: np.ndarray) -> np.ndarray:
    return np.concatenate([images[:, 0], images[:, -1], images[:, :, 0], images[:, :, -1]], 1)


def _compute_intensity(levels: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Returns the foreground intensity of `levels` in `image` from 0 to 1, for a dark or a light foreground."""
    background = np.float32(_estimate_background(image[None])[0])
    contrast = levels.astype(np.float32) - background
    peak_contrast = max(np.float32(image.min()) - background, np.float32(image.max()) - background, key=abs) or 1
    return (contrast / peak_contrast - _FOREGROUND_THRESHOLD).clip(0) / (1 - _FOREGROUND_THRESHOLD)


def _center_digit(image: np.ndarray) -> np.ndarray:
    """Scales the digit to fit 20×20 pixels, and moves its center of mass to the center of a 28×28 image."""
    intensities = _compute_intensity(np.arange(256), image)  # a lookup table avoids a float copy of a large image
    rows, columns = (
        np.flatnonzero(intensities[image.min(axes)] + intensities[image.max(axes)]) for axes in ((1, 2), (0, 2))
    )
    if not len(rows):
        return np.zeros((*DIGIT_SIZE, 1), np.uint8)
    cropped = image[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    canvas = crop_or_pad_center(resize_with_padding(cropped, (_BOX_SIZE, _BOX_SIZE), 1, intensities), DIGIT_SIZE)
    center_of_mass = np.tensordot(np.indices(DIGIT_SIZE), canvas[..., 0]) / canvas.sum()
    margin = (DIGIT_SIZE[0] - _BOX_SIZE) // 2
    shift = np.rint(np.divide(DIGIT_SIZE, 2) - center_of_mass).clip(-margin, margin).astype(int)
    gain = 255 / canvas.max()  # downsampling lowers the peak of a thin stroke
    return round_to_dtype(np.roll(canvas, shift, (0, 1)) * gain, np.dtype(np.uint8))
