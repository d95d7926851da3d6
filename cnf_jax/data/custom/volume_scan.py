"""The first pass over an example that has a voxel grid: checks its mask's grid, and samples its intensities."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cnf_jax.data.custom.annotations.rasterization import AnnotationMask
from cnf_jax.data.custom.manifest import Entry
from cnf_jax.data.custom.mask_validation import MaskStatistics, compute_mask_statistics
from cnf_jax.data.custom.volume_files import require_same_grid
from cnf_jax.data.formats.base import CompositeSource, DecodedFile, DecodedImage, DecodeOptions, Header
from cnf_jax.data.formats.registry import ExampleSource, convert_mask_pixels, decode_file, is_volume_source
from cnf_jax.data.formats.voxel_grid import VoxelGrid
from cnf_jax.data.mask_encoding import compute_pixel_keys, count_distinct_keys
from cnf_jax.errors import UserError

_MAX_ORGAN_COUNT = 32


class DecodedVolume(NamedTuple):
    input: DecodedFile
    mask: DecodedImage | None


class IntensitySample(NamedTuple):
    """Voxels of one example, as [voxels, channels]."""

    anywhere: np.ndarray
    foreground: np.ndarray  # where the mask is not 0; empty without a mask


@dataclass(frozen=True)
class SliceMask(CompositeSource):
    """A mask without a grid, such as a PNG file, that was drawn on the rows and columns of a DICOM slice."""

    source: ExampleSource
    grid: VoxelGrid

    def __str__(self) -> str:
        return str(self.source)

    def read_grid(self) -> VoxelGrid:
        return self.grid

    def decode(self, options: DecodeOptions) -> DecodedFile:
        pixels, palette = decode_file(self.source, 2, is_mask=True).image_data
        columns, rows, _ = self.grid.shape
        if pixels.shape[:-1] != (rows, columns):
            size_text = "×".join(map(str, pixels.shape[:-1]))
            raise UserError(f"The mask {self} is {size_text}; expected {rows}×{columns}, the size of its image.")
        canonical_pixels = self.grid.to_canonical(pixels.swapaxes(0, 1)[:, :, None], options.rank or 2)
        return DecodedFile(DecodedImage(canonical_pixels, palette), grid=self.grid)


def decode_volume(entry: Entry, rank: int | None) -> tuple[Entry, DecodedVolume]:
    """Returns `entry` with a mask source that is aligned with its input, and both of them decoded."""
    decoded, source = decode_file(entry.input, rank), entry.mask
    if source is None:
        return entry, DecodedVolume(decoded, None)
    if (grid := decoded.grid) and grid.nifti_header is None and grid.shape[2] == 1 and not is_volume_source(source):
        if isinstance(source, AnnotationMask):
            source = source.fit_to_header(Header(grid.shape[1::-1], 1, "uint8"), None)
        source = SliceMask(source, grid)
    elif isinstance(source, AnnotationMask):
        raise UserError(f"{source} annotates a volume; expected a 2-D image or a DICOM slice. Save the mask as NIfTI.")
    decoded_mask = decode_file(source, rank, is_mask=True)
    if decoded.grid or decoded_mask.grid:
        require_same_grid(entry.input, decoded, source, decoded_mask)
        if (channel_count := decoded_mask.image_data.pixels.shape[-1]) > 1 and not isinstance(source, SliceMask):
            raise UserError(f"The mask {source} has {channel_count} channels. Save one label value per voxel.")
    return entry._replace(mask=source), DecodedVolume(decoded, convert_mask_pixels(source, decoded_mask.image_data))


def sample_intensities(volume: DecodedVolume, count: int) -> IntensitySample:
    """Draws `count` voxels of each kind with replacement, so that every example has the same weight, as in nnU-Net."""
    pixels, generator = volume.input.image_data.pixels, np.random.RandomState(0)
    size = pixels.shape[:-1]
    indices = np.flatnonzero(compute_pixel_keys(volume.mask) > 0) if volume.mask else np.zeros(0, int)
    foreground_indices = generator.choice(indices, count) if len(indices) else indices
    all_indices = generator.randint(np.prod(size), size=count)
    return IntensitySample(*(pixels[np.unravel_index(each, size)] for each in (all_indices, foreground_indices)))


def compute_volume_mask_statistics(entry: Entry, mask: DecodedImage, digest: int, has_legend: bool) -> MaskStatistics:
    """Omits the evidence of blur and instance ids for a label volume, since each organ is one object."""
    keys, counts = count_distinct_keys(compute_pixel_keys(mask))
    is_mask_file = isinstance(entry.mask, SliceMask) and not isinstance(entry.mask.source, AnnotationMask)
    if is_mask_file or (len(keys) > _MAX_ORGAN_COUNT and not has_legend):
        return compute_mask_statistics(mask, digest)
    return MaskStatistics(tuple(keys.tolist()), tuple(counts.tolist()), None, (), 0, False, digest)
