"""Infers the spacing and the intensity normalization of volumes from the training split, by nnU-Net's rules."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cnf_jax.data.custom.header_scan import ScannedExample
from cnf_jax.data.formats.voxel_grid import format_lengths
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.data.volume_spec import VolumeSpec, Window

_WINDOW_PERCENTILES = (0.5, 99.5)
_MIN_GROUP_COUNT = 3  # one per split
_SUBJECT_LEVELS = ("patient", "study", "series")


def group_by_subject(examples: Sequence[ScannedExample], notes: list[str]) -> None:
    """Keeps the DICOM images of a patient in one split. If anonymization merged the patients, it uses finer ids."""
    examples = [example for example in examples if example.header.subject_digests and not example.entry.group]
    for index, level in enumerate(_SUBJECT_LEVELS):
        keys = [next(filter(None, example.header.subject_digests[index:]), b"").hex() for example in examples]
        if len(set(keys)) >= _MIN_GROUP_COUNT:
            for example, key in zip(examples, keys, strict=True):
                example.entry = example.entry._replace(group=key or None)
            if len(set(keys)) < len(keys):
                notes.append(f"The DICOM images of each {level} stay in one split, unless the data defines the splits.")
            return
    if len(examples) >= _MIN_GROUP_COUNT:
        notes.append(
            "The DICOM images have fewer than 3 series, so the splits share a series, and scores are too high."
        )


def fit_volume_spec(input_spec: InputSpec, examples: Sequence[ScannedExample], notes: list[str]) -> InputSpec:
    """Returns `input_spec` with the median spacing and the CT windows of the training `examples`."""
    grids = [example.header.grid for example in examples if example.header.grid]
    if not grids:
        return input_spec
    spacings = np.array([grid.get_spacing(input_spec.rank) for grid in grids])
    if input_spec.size:
        spacings = spacings * [grid.get_size(input_spec.rank) for grid in grids] / input_spec.size
    spacing = tuple(np.median(spacings, 0).tolist())
    examples = [
        example for example in examples if example.intensities and example.header.channels == input_spec.channels
    ]
    windows = tuple(_fit_window(examples, channel) for channel in range(input_spec.channels))
    notes.append(f"Volumes are resampled to {'about ' * bool(input_spec.size)}{format_lengths(spacing)} mm per voxel.")
    for channel, window in enumerate(windows):
        if window:
            notes.append(f"Channel {channel} is CT, and is clipped to the range from {window[0]:g} to {window[1]:g}.")
    if None in windows:
        notes.append(f"{windows.count(None)} channel(s) are not CT, and are standardized within each volume.")
    return replace(input_spec, volume=VolumeSpec(spacing, windows))


def _fit_window(examples: Sequence[ScannedExample], channel: int) -> Window | None:
    """Returns the percentiles of the foreground, or else of all voxels, if most `examples` are CT in `channel`."""
    if 2 * sum(_is_ct(example, channel) for example in examples) <= len(examples):
        return None
    samples = [example.intensities for example in examples if example.intensities]
    for parts in ([sample.foreground for sample in samples], [sample.anywhere for sample in samples]):
        if len(values := np.concatenate(parts)[:, channel].astype(np.float32)):
            minimum, maximum = np.percentile(values, _WINDOW_PERCENTILES).tolist()
            if minimum < maximum:
                return minimum, maximum
    return None


def _is_ct(example: ScannedExample, channel: int) -> bool:
    """Without a declared modality, CT has air near -1000 and soft tissue near 0. Phase images are symmetric instead."""
    if example.header.modalities:
        return example.header.modalities[channel] == "CT"
    assert example.intensities is not None
    values = example.intensities.anywhere[:, channel].astype(np.float32)
    air, tissue, bone = (np.mean(np.abs(values - center) <= 200) for center in (-900, 0, 900))
    return bool(air >= 0.02 and tissue >= 0.02 and bone < air / 2)
