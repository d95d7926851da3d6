"""Sampling of patches from large images and their masks, on the host."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Shaped

from cnf_jax.data.columns import IGNORE, get_ignore_value


@dataclass(frozen=True)
class PatchSampler:
    """Samples patches of `size` at uniform positions, except for a fraction that must contain a foreground pixel."""

    size: tuple[int, ...]
    foreground_fraction: float = 0.0
    background_class: int = 0

    def sample_patches(
        self, random: np.random.RandomState, image: np.ndarray, mask: Shaped[np.ndarray, "*size"], count: int
    ) -> dict[str, np.ndarray]:
        """Returns the columns `input` and `mask` of `count` patches. An image smaller than `size` is padded."""
        image, mask = pad_to_size(image, self.size), pad_to_size(mask, self.size, get_ignore_value(mask.dtype))
        max_corner = np.subtract(mask.shape, self.size)
        corners = random.randint(max_corner + 1, size=(count, len(self.size)))
        if self.foreground_fraction and (pixels_by_class := self._find_foreground_pixels(mask)):
            for index in np.flatnonzero(random.uniform(size=count) < self.foreground_fraction):
                pixels = pixels_by_class[random.randint(len(pixels_by_class))]  # uniform over classes, however rare
                pixel = np.unravel_index(pixels[random.randint(len(pixels))], mask.shape)
                # A random offset in the patch prevents a bias toward foreground at its center.
                corners[index] = np.clip(pixel - random.randint(np.array(self.size)), 0, max_corner)
        windows = [create_window(corner, self.size) for corner in corners]
        return {name: np.stack([x[window] for window in windows]) for name, x in (("input", image), ("mask", mask))}

    def _find_foreground_pixels(self, mask: np.ndarray) -> list[np.ndarray]:
        """Returns the flat pixel indices of each foreground class that occurs in `mask`."""
        indices = np.flatnonzero((mask != self.background_class) & (mask != IGNORE))
        classes = mask.ravel()[indices]
        return [indices[classes == class_index] for class_index in np.flatnonzero(np.bincount(classes))]


def create_window(corner: Sequence[int], size: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(start, start + length) for start, length in zip(corner, size, strict=True))


def pad_to_size(array: np.ndarray, size: Sequence[int], fill: float | None = None) -> np.ndarray:
    """Pads the end of each leading axis of `array` to at least `size`, with `fill` or else by reflection."""
    widths = [(0, max(min_length - length, 0)) for min_length, length in zip(size, array.shape, strict=False)]
    if not np.any(widths):
        return array
    widths += [(0, 0)] * (array.ndim - len(size))
    return np.pad(array, widths, "symmetric") if fill is None else np.pad(array, widths, constant_values=fill)
