"""Groups the files that together hold one volume: the slices of a DICOM series, and nnU-Net's channel files."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from cnf_jax.data.custom.names import remove_suffix
from cnf_jax.data.custom.parallel import show_progress
from cnf_jax.data.file import create_file_error
from cnf_jax.data.formats.base import CompositeSource, DecodedFile, DecodedImage, DecodeOptions
from cnf_jax.data.formats.dicom import DicomSeries, group_series, is_dicom_file
from cnf_jax.data.formats.dicom_file import DicomFile, read_dicom_header
from cnf_jax.data.formats.registry import NIFTI_SUFFIXES, ExampleSource, decode_file, read_grid
from cnf_jax.data.formats.voxel_grid import VoxelGrid
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.errors import UserError

CHANNEL_STEM = re.compile(r"(.+)_(\d{4})")  # the case and the channel index

NamedSource = tuple[ExampleSource, str]


@dataclass(frozen=True)
class ChannelFiles(CompositeSource):
    """The sources of the channels of one volume, which must share a grid."""

    sources: tuple[ExampleSource, ...]
    modalities: tuple[str, ...] = ()  # per channel, if declared

    def __str__(self) -> str:
        return str(self.sources[0])

    def read_grid(self) -> VoxelGrid:
        return read_grid(self.sources[0])

    def decode(self, options: DecodeOptions) -> DecodedFile:
        first, *others = parts = [decode_file(source, options.rank) for source in self.sources]
        for source, other in zip(self.sources[1:], others, strict=True):
            require_same_grid(self, first, source, other)
        pixels = np.concatenate([part.image_data.pixels for part in parts], -1) if others else first.image_data.pixels
        if self.modalities and len(self.modalities) != pixels.shape[-1]:
            cause = f"its case has {pixels.shape[-1]} channel(s), and dataset.json names {len(self.modalities)}"
            raise create_file_error(self, cause, "Add the missing files, or correct dataset.json.")
        modalities = self.modalities or (() if others else first.modalities)
        return first._replace(image_data=DecodedImage(pixels, None), modalities=modalities)


def require_same_grid(
    source: ExampleSource, decoded: DecodedFile, other: ExampleSource, other_decoded: DecodedFile
) -> None:
    if not (decoded.grid and other_decoded.grid):
        raise UserError(f"Only one of {source} and {other} has a voxel grid to align them by. Save both as NIfTI.")
    if difference := decoded.grid.describe_difference(other_decoded.grid):
        raise UserError(
            f"{source} and {other} are on different grids: {difference}. Resample the second to the grid of the "
            "first, or copy the affine if only the header is wrong."
        )


def read_dicom_headers(paths: Sequence[str | Path], on_error: Callable[[UserError], None]) -> list[DicomFile]:
    """Returns the files among `paths` that have an image. Parsing holds the GIL, so threads would not speed it up."""
    files = []
    for path in show_progress(paths, "Reading DICOM headers"):
        try:
            files.append(read_dicom_header(path))
        except UserError as error:
            on_error(error)
    return list(filter(None, files))


def name_series(files: Sequence[DicomFile], names: dict[str, str], as_volumes: bool) -> dict[DicomSeries, str]:
    """Returns each example in `files` with a name that has a suffix. `names` has the relative name of each path.

    A volume that is alone in its directory is named after the directory, and any other example after its first file.
    """
    files_by_directory, series_names, file_names = defaultdict(list), {}, set(names.values())
    for file in files:
        files_by_directory[Path(file.path).parent].append(file)
    for directory, members in files_by_directory.items():
        series = group_series(members) if as_volumes else [DicomSeries((file,)) for file in members]
        for each in series:
            name = names[str(each)]
            directory_name = f"{name.rpartition('/')[0] or directory.absolute().name}.dcm"
            if len(series) == 1 and len(each.files) > 1 and directory_name not in file_names:
                name = directory_name
            series_names[each] = name if PurePosixPath(name).suffix[1:].isalpha() else f"{name}.dcm"
    return series_names


def group_volume_files(
    files: list[tuple[Path, str]], input_spec: InputSpec, on_error: Callable[[UserError], None]
) -> list[NamedSource]:
    """Replaces the files of a DICOM series, or of the channels of a case, with one source. Other files are kept."""
    dicom_names = {str(path): name for path, name in files if is_dicom_file(path)}
    headers = read_dicom_headers(list(dicom_names), on_error)
    other_files = [(path, name) for path, name in files if str(path) not in dicom_names]
    if dicom_names and not (headers or other_files):
        raise UserError(f"None of the DICOM files, such as {files[0][0]}, has a readable image. Name a series.")
    series_names = name_series(headers, dicom_names, as_volumes=input_spec.rank == 3)
    return [*_group_channel_files(other_files, input_spec.channels, on_error), *series_names.items()]


def _group_channel_files(
    files: list[tuple[Path, str]], channel_count: int, on_error: Callable[[UserError], None]
) -> list[NamedSource]:
    sources: list[NamedSource] = []
    paths_by_case: dict[tuple[Path, str], list[tuple[int, Path]]] = defaultdict(list)
    for path, name in files:
        is_candidate = channel_count > 1 and name.lower().endswith(NIFTI_SUFFIXES)
        if is_candidate and (match := CHANNEL_STEM.fullmatch(remove_suffix(name))) and _has_one_channel(path):
            paths_by_case[path.parent, match[1]].append((int(match[2]), path))
        else:
            sources.append((path, name))
    for (_, case), members in paths_by_case.items():
        indices, paths = zip(*sorted(members), strict=True)
        if indices == tuple(range(channel_count)):
            sources.append((ChannelFiles(paths), f"{case}.nii"))
        else:
            on_error(create_channel_error(paths[0], indices, channel_count))
    if files and not sources:
        raise UserError(f"No case has all {channel_count} channels of the model. Pass the directory of the files.")
    return sources


def create_channel_error(path: object, indices: Sequence[int], channel_count: int) -> UserError:
    found = ", ".join(f"_{index:04}" for index in indices)
    cause = f"its case has the channel files {found}; expected _0000 to _{channel_count - 1:04}"
    return create_file_error(path, cause, "Provide one file per channel.")


def _has_one_channel(path: Path) -> bool:
    try:
        return max(read_grid(path).nifti_header.get_data_shape()[3:], default=1) == 1
    except UserError:  # decoding the case reports the file
        return True
