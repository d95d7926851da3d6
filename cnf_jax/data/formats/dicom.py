"""DICOM images and series. The slices of a series are sorted by position, and must be evenly spaced."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from cnf_jax.data.file import create_file_error, wrap_decode_errors
from cnf_jax.data.formats.base import (
    CompositeSource,
    DecodedFile,
    DecodeOptions,
    VolumeFormat,
    decode_voxels,
    require_pixel_count,
)
from cnf_jax.data.formats.dicom_file import DicomFile, Frame, decode_frames, has_dicom_magic, read_dicom_header
from cnf_jax.data.formats.voxel_grid import VoxelGrid

NO_IMAGE_CAUSE = "it is a DICOM file without an image, such as a DICOMDIR, a report, RTSTRUCT or SEG"
_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_MIN_SLICE_DISTANCE = 1e-3  # millimeters
_MAX_GAP_RATIO = 1.5  # relative to the median distance between slices
_MAX_POSITION_ERROR = 0.25  # relative to the same distance; scanners round positions
_SLICE_ADVICE = "To train on single slices, set data.rank=2."


@dataclass(frozen=True, eq=False)
class DicomSeries(CompositeSource):
    """The files of one volume, or a single file."""

    files: tuple[DicomFile, ...]

    def __str__(self) -> str:
        return self.files[0].path

    def read_grid(self) -> VoxelGrid:
        return self._geometry[0]

    def decode(self, options: DecodeOptions) -> DecodedFile:
        grid, slice_indices = self._geometry
        is_rescaled = any((frame.slope, frame.intercept) != (1, 0) for file in self.files for frame in file.frames)
        voxels, remaining_indices = None, iter(slice_indices)
        for file in self.files:
            for frame, pixels in zip(file.frames, decode_frames(file), strict=True):
                if voxels is None:
                    voxels = np.empty((len(slice_indices), *pixels.shape), np.float32 if is_rescaled else pixels.dtype)
                voxels = voxels.astype(np.result_type(voxels, pixels), copy=False)
                plane = voxels[next(remaining_indices)]
                plane[:] = pixels
                if is_rescaled:
                    plane *= frame.slope
                    plane += frame.intercept
        assert voxels is not None
        decoded, first_file = decode_voxels(voxels.transpose(2, 1, 0, 3), grid, options), self.files[0]
        is_known = first_file.modality not in ("", "OT")
        modalities = (first_file.modality,) * voxels.shape[-1] if is_known else ()
        return decoded._replace(modalities=modalities, subject_digests=first_file.subject_digests)

    @cached_property
    def _geometry(self) -> tuple[VoxelGrid, list[int]]:
        """The grid, and the index along k of each frame of `files`."""
        first_file = self.files[0]
        frames, first_frame = [frame for file in self.files for frame in file.frames], first_file.frames[0]
        rows, columns, channels = first_file.frame_shape
        require_pixel_count(self, (len(frames), rows, columns), channels)
        names = [
            Path(file.path).name + (f" (frame {index + 1})" if len(file.frames) > 1 else "")
            for file in self.files
            for index in range(len(file.frames))
        ]
        self._require_equal_planes(frames, names)
        positions = np.array([frame.position for frame in frames], float)
        order = np.argsort(positions @ first_frame.normal, kind="stable")
        positions, step = positions[order], first_frame.normal * abs(first_frame.thickness)
        if len(frames) > 1:
            self._require_even_spacing(positions, first_frame.normal, [names[index] for index in order])
            step = (positions[-1] - positions[0]) / (len(frames) - 1)  # not along the normal if the gantry was tilted
        in_plane_steps = np.reshape(first_frame.orientation, (2, 3)).T * first_frame.pixel_spacing[::-1]
        affine = np.vstack([np.column_stack([in_plane_steps, step, positions[0]]), [0, 0, 0, 1]])
        grid = VoxelGrid((columns, rows, len(frames)), _LPS_TO_RAS @ affine)
        if not grid.is_valid:
            raise create_file_error(self, "its ImageOrientationPatient or ImagePositionPatient is invalid")
        return grid, np.argsort(order).tolist()

    def _require_equal_planes(self, frames: Sequence[Frame], names: Sequence[str]) -> None:
        shapes = [file.frame_shape for file in self.files for _ in file.frames]
        planes = np.hstack([shapes, [(*frame.orientation, *frame.pixel_spacing) for frame in frames]])
        if (is_different := (np.abs(planes - np.median(planes, 0)) > 0.01).any(1)).any():
            name = names[is_different.argmax()]
            cause = f"{name} differs from the other slices of its series in size, orientation or pixel spacing"
            raise create_file_error(self, cause, f"Move it to another directory. {_SLICE_ADVICE}")

    def _require_even_spacing(self, positions: np.ndarray, normal: np.ndarray, names: Sequence[str]) -> None:
        gaps = np.diff(positions @ normal)
        median_gap, index = np.quantile(gaps, 0.5, method="lower"), gaps.argmin()
        if gaps[index] < _MIN_SLICE_DISTANCE:
            cause = f"its series has a duplicate slice: {names[index]} and {names[index + 1]} have the same position"
            advice = "Remove the copy, or convert a series with several echoes or time points to NIfTI with dcm2niix."
            raise create_file_error(self, cause, advice)
        if gaps[index := gaps.argmax()] > _MAX_GAP_RATIO * median_gap:
            cause = (
                f"its series has a missing slice between {names[index]} and {names[index + 1]}, which are "
                f"{gaps[index]:.4g} mm apart; expected {median_gap:.4g} mm"
            )
            raise create_file_error(self, cause, f"Export the whole series again. {_SLICE_ADVICE}")
        errors = np.linalg.norm(positions - np.linspace(positions[0], positions[-1], len(positions)), axis=1)
        if errors.max() > _MAX_POSITION_ERROR * median_gap:
            cause = f"its series is unevenly spaced: {names[errors.argmax()]} is {errors.max():.3g} mm off the grid"
            raise create_file_error(self, cause, "Convert it to evenly spaced NIfTI with dcm2niix.")


class DicomFormat(VolumeFormat):
    suffixes = (".dcm", ".dicom", ".ima")

    def matches_file(self, suffix: str | None, content: bytes) -> bool:
        return suffix in self.suffixes or (suffix is None and has_dicom_magic(content))

    def decode_file(self, path: str | Path, content: bytes, options: DecodeOptions) -> DecodedFile:
        return _open_file(path).decode(options)

    def read_grid(self, path: str | Path, content: bytes) -> VoxelGrid:
        return _open_file(path).read_grid()


def _open_file(path: str | Path) -> DicomSeries:
    if (file := read_dicom_header(path)) is None:
        raise create_file_error(path, NO_IMAGE_CAUSE, "Convert a segmentation to NIfTI.")
    return DicomSeries((file,))


def is_dicom_file(path: str | Path) -> bool:
    """Checks the suffix, or the content of a file whose name has none, such as `IM0001` or a UID."""
    suffix = Path(path).suffix.lower()
    if suffix[1:2].isalpha() and len(suffix) <= 6:
        return suffix in DicomFormat.suffixes
    try:
        with Path(path).open("rb") as stream:
            return has_dicom_magic(stream.read(132))
    except OSError:
        return False


def group_series(files: Iterable[DicomFile]) -> list[DicomSeries]:
    """Groups the files of one directory by series.

    A multi-frame file, and each file of a series that has only one position, is a separate example. Localizers are
    omitted next to a volume.
    """
    files_by_series = defaultdict(list)
    for file in files:
        is_separate = len(file.frames) > 1 or file.is_localizer
        files_by_series[file.path if is_separate else file.subject_digests].append(file)
    series = []
    for members in files_by_series.values():
        is_volume = len({file.frames[0].position for file in members}) > 1
        series += [DicomSeries(tuple(members))] if is_volume else [DicomSeries((file,)) for file in members]
    has_volume = any(len(each.files) > 1 for each in series)
    return [each for each in series if not (has_volume and each.files[0].is_localizer)]


def open_series_directory(directory: Path) -> DicomSeries:
    with wrap_decode_errors(directory, "a directory"):
        paths = sorted(path for path in directory.iterdir() if not path.name.startswith(".") and is_dicom_file(path))
    series = group_series(filter(None, map(read_dicom_header, paths)))
    if len(series) != 1:
        cause = f"it is a directory with {len(series):,} DICOM series"
        raise create_file_error(directory, cause, "Name a file, or a directory with one series.")
    return series[0]
