"""The first pass over the data: validates each file, and reads its header and its mask's orientation and values."""

import functools
import hashlib
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import numpy as np

from cnf_jax.data.conversion import resize_nearest, resize_with_padding
from cnf_jax.data.custom.annotations.rasterization import AnnotationMask
from cnf_jax.data.custom.manifest import Entry, Manifest
from cnf_jax.data.custom.mask_validation import MaskStatistics, add_shape_statistics, compute_key_statistics
from cnf_jax.data.custom.parallel import map_in_parallel, show_progress
from cnf_jax.data.custom.target_readers.mask_classes import Legend, is_declared
from cnf_jax.data.custom.volume_scan import (
    DecodedVolume,
    IntensitySample,
    compute_volume_mask_statistics,
    decode_volume,
    sample_intensities,
)
from cnf_jax.data.file import MIB, read_bytes
from cnf_jax.data.formats.base import DecodedImage, Header, apply_orientation, create_header
from cnf_jax.data.formats.registry import (
    ExampleSource,
    OrientedMask,
    decode_file,
    decode_mask,
    is_volume_source,
    read_header,
)
from cnf_jax.data.mask_encoding import compute_pixel_keys, encode_runs
from cnf_jax.data.mask_runs import MaskRuns
from cnf_jax.errors import UserError

STORED, UPRIGHT, UNDECIDED = "stored", "upright", "undecided"

_COMPARISON_SIZE = 128
_MIN_CONTRAST_RATIO = 1.6
_MAX_SAMPLED_VOXELS, _MAX_SAMPLED_VOXELS_PER_EXAMPLE = 2**24, 10_000
_MIN_AGREEMENT = 0.9  # the fraction of decided masks that determines the orientation of the undecided ones


@dataclass(slots=True)
class ScannedExample:
    """A readable entry, with the results of both passes over its files."""

    entry: Entry
    header: Header
    byte_count: int
    file_digest: int  # of the input file's bytes
    digest: int  # of the input's pixels once `ExampleDecoder` has decoded them; until then, `file_digest`
    mask: MaskStatistics | None = None
    mask_orientation: str | None = None  # the result of `_infer_mask_orientation`
    class_counts: np.ndarray | None = None  # the pixel count of each class in the mask; set by `ExampleDecoder`
    arrays: dict[str, np.ndarray] = field(default_factory=dict)  # set by `ExampleDecoder` unless the columns are lazy
    intensities: IntensitySample | None = None  # set for a volume
    decoded_volume: DecodedVolume | None = None  # kept for the second pass if it fits in memory
    mask_runs: MaskRuns | None = None  # likewise, for a mask that is not a volume

    @property
    def group(self) -> Hashable:
        """The key of the examples that must share a split: the entry's group, or else the copies of its input."""
        return self.entry.group or self.digest


def compute_digest(content: bytes | np.ndarray) -> int:
    data = content if isinstance(content, bytes) else np.ascontiguousarray(content).data
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


def scan_headers(
    manifest: Manifest, rank: int | None, mask_orientation: str | None = None, memory_mib: int = 0
) -> list[ScannedExample]:
    """Returns the readable entries of `manifest`, and adds an error to `manifest.errors` for each of the others.

    Decoded volumes and masks are kept in up to half of `memory_mib`.
    """
    entry_count, legend = max(len(manifest.entries), 1), manifest.mask_legend
    max_kept_bytes = memory_mib * MIB // (2 * entry_count)
    scan_volume = functools.partial(
        _scan_volume,
        has_legend=bool(legend),
        sample_count=min(_MAX_SAMPLED_VOXELS // entry_count, _MAX_SAMPLED_VOXELS_PER_EXAMPLE),
        max_kept_bytes=max_kept_bytes,
    )
    scan_mask = functools.partial(_scan_mask, legend=legend, max_kept_bytes=max_kept_bytes)

    def scan_entries(entries: list[Entry], orientation: str | None) -> list[ScannedExample]:
        scan_entry = functools.partial(
            _scan_entry, rank=rank, mask_orientation=orientation, scan_volume=scan_volume, scan_mask=scan_mask
        )
        results = list(map_in_parallel(scan_entry, entries, "Checking", use_workers=not manifest.is_array_backed))
        manifest.errors += (line for item in results if isinstance(item, UserError) for line in str(item).split("\n"))
        return [result for result in results if not isinstance(result, UserError)]

    examples = scan_entries(manifest.entries, mask_orientation)
    undecided_entries = [example.entry for example in examples if example.mask_orientation == UNDECIDED]
    if not undecided_entries:
        return _complete_mask_statistics(examples, legend)
    decided_examples = [example for example in examples if example.mask_orientation != UNDECIDED]
    counts = Counter(example.mask_orientation for example in decided_examples if example.mask_orientation)
    for orientation, count in counts.items():
        if count >= _MIN_AGREEMENT * counts.total():
            return _complete_mask_statistics(decided_examples + scan_entries(undecided_entries, orientation), legend)
    raise UserError(
        f"{len(undecided_entries):,} image(s), such as {undecided_entries[0].name}, have an EXIF orientation that "
        "their masks lack, and both orientations fit. Set data.mask_orientation=upright if the masks were drawn on the "
        "images as a viewer shows them, or data.mask_orientation=stored if the annotation tool ignored the orientation."
    )


def _scan_mask(image_data: DecodedImage, legend: Legend, max_kept_bytes: int) -> tuple[MaskStatistics, MaskRuns | None]:
    """Omits the shape statistics of a mask whose keys `legend` declares, since that mask is valid."""
    runs = encode_runs(image_data)
    statistics = compute_key_statistics(runs, compute_digest(image_data.pixels))
    if not is_declared(statistics, legend):
        statistics = add_shape_statistics(statistics, runs)
    return statistics, runs if runs.nbytes <= max_kept_bytes else None


def _complete_mask_statistics(examples: list[ScannedExample], legend: Legend) -> list[ScannedExample]:
    """Adds the statistics that `_scan_mask` omitted if an undeclared mask must be compared with the declared ones."""
    if legend and not all(is_declared(example.mask, legend) for example in examples if example.mask):
        for example in show_progress(examples, "Comparing masks"):
            mask, source = example.mask, example.entry.mask
            if mask and source and not example.intensities and is_declared(mask, legend):
                runs = example.mask_runs or encode_runs(decode_mask(source, len(example.header.size)))
                example.mask = add_shape_statistics(mask, runs)
    return examples


def _scan_volume(
    entry: Entry, rank: int | None, has_legend: bool, sample_count: int, max_kept_bytes: int
) -> ScannedExample:
    """The digest is that of the canonical voxels, so it identifies a scan in any format and axis order."""
    entry, volume = decode_volume(entry, rank)
    if volume.mask:  # the canonical axes are a flipped view, which each of the following steps would copy
        volume = volume._replace(mask=volume.mask._replace(pixels=np.ascontiguousarray(volume.mask.pixels)))
    header, pixels = create_header(entry.input, volume.input), volume.input.image_data.pixels
    digest = compute_digest(pixels.astype(np.float32, order="C"))
    example = ScannedExample(entry, header, pixels.nbytes, digest, digest)
    example.intensities = sample_intensities(volume, sample_count)
    if volume.mask:
        mask_digest = compute_digest(volume.mask.pixels)
        example.mask = compute_volume_mask_statistics(entry, volume.mask, mask_digest, has_legend)
    if pixels.nbytes + (volume.mask.pixels.nbytes if volume.mask else 0) <= max_kept_bytes:
        example.decoded_volume = volume
    return example


def _scan_entry(
    entry: Entry,
    rank: int | None,
    mask_orientation: str | None,
    scan_volume: Callable[..., ScannedExample],
    scan_mask: Callable[[DecodedImage], tuple[MaskStatistics, MaskRuns | None]],
) -> ScannedExample:
    if is_volume_source(entry.input) or is_volume_source(entry.mask):
        return scan_volume(entry, rank)
    try:
        content = b"" if callable(entry.input) else read_bytes(str(entry.input))
        header = read_header(entry.input, rank, content)
    except UserError as error:
        if entry.mask is not None and not isinstance(entry.mask, AnnotationMask):
            try:
                decode_mask(entry.mask, rank)
            except UserError as mask_error:
                raise UserError(f"{error}\n{mask_error}") from mask_error
        raise
    digest = compute_digest(content)
    if isinstance(entry.mask, AnnotationMask):
        mask_orientation = mask_orientation or entry.mask.image.default_orientation
        entry = entry._replace(mask=entry.mask.fit_to_header(header, mask_orientation))
    if entry.mask is None:
        return ScannedExample(entry, header, len(content), digest, digest)
    if rank is None and header.axis_source != "format":  # the rank of the mask determines the rank of the input
        mask_size = decode_file(entry.mask, None, is_mask=True).image_data.pixels.shape[:-1]
        if len(mask_size) != len(header.size):
            alternative = read_header(entry.input, len(mask_size), content)
            header = alternative if alternative.size == mask_size else header
    orientation = _infer_mask_orientation(entry.input, header, entry.mask, mask_orientation)
    mask = OrientedMask(entry.mask, header.orientation) if orientation == STORED else entry.mask
    image_data = decode_mask(mask, len(header.size))
    if (size := image_data.pixels.shape[:-1]) != header.size:
        mask_text, image_text = ("×".join(map(str, lengths)) for lengths in (size, header.size))
        raise UserError(
            f"The mask {entry.mask} is {mask_text}; expected {image_text}, the size of its image {entry.name}."
        )
    example = ScannedExample(entry._replace(mask=mask), header, len(content), digest, digest, None, orientation)
    example.mask, example.mask_runs = scan_mask(image_data)
    return example


def _infer_mask_orientation(
    image: ExampleSource, header: Header, mask: ExampleSource, default: str | None
) -> str | None:
    """Returns the pixels of `image` on which `mask` was drawn: STORED, UPRIGHT, UNDECIDED, or None if irrelevant.

    The sizes decide if they can. Otherwise `default` does, or else the contrast of the image along the mask's contours.
    """
    if header.orientation == 1 or (decoded_mask := decode_file(mask, 2, is_mask=True)).orientation != 1:
        return None
    as_upright = compute_pixel_keys(decoded_mask.image_data)
    as_stored = apply_orientation(as_upright, header.orientation)
    if as_stored.shape != as_upright.shape:
        return {as_stored.shape: STORED, as_upright.shape: UPRIGHT}.get(header.size)
    if as_upright.shape != header.size or np.array_equal(as_stored, as_upright):
        return None
    if default:
        return default
    gradient = _compute_gradient_magnitude(image, header.size)
    stored_contrast, upright_contrast = (_measure_contrast(gradient, keys) for keys in (as_stored, as_upright))
    if stored_contrast > _MIN_CONTRAST_RATIO * upright_contrast:
        return STORED
    return UPRIGHT if upright_contrast > _MIN_CONTRAST_RATIO * stored_contrast else UNDECIDED


def _compute_gradient_magnitude(image: ExampleSource, full_size: tuple[int, ...]) -> np.ndarray:
    from scipy.ndimage import gaussian_gradient_magnitude

    size = tuple(min(length, _COMPARISON_SIZE) for length in full_size)
    pixels = resize_with_padding(decode_file(image, 2, size).image_data.colors.astype(np.float32), size, np.inf)
    return np.sum([gaussian_gradient_magnitude(channel, 1.0) for channel in np.moveaxis(pixels, -1, 0)], 0)


def _measure_contrast(gradient: np.ndarray, mask: np.ndarray) -> float:
    """Returns the mean of `gradient` along the contours of `mask`."""
    mask = resize_nearest(mask, gradient.shape)
    is_contour = (mask[1:, 1:] != mask[:-1, 1:]) | (mask[1:, 1:] != mask[1:, :-1])
    return float(gradient[1:, 1:][is_contour].mean()) if is_contour.any() else float("nan")
