"""NIfTI-1 and NIfTI-2 files, on nibabel. Text fields and extensions are neither read nor written."""

import gzip
import io
import logging
import math
from pathlib import Path
from typing import Any

import numpy as np

from cnf_jax.data.file import MIB, create_file_error, require_size, wrap_decode_errors
from cnf_jax.data.formats.base import (
    DecodedFile,
    DecodeOptions,
    VolumeFormat,
    convert_to_native_byte_order,
    decode_voxels,
    require_pixel_count,
)
from cnf_jax.data.formats.voxel_grid import VoxelGrid, format_lengths

_MAX_HEADER_BYTES = 64 * MIB  # with extensions
_MILLIMETERS_BY_UNIT_CODE = {1: 1000.0, 3: 0.001}  # meters and micrometers; an unknown unit means millimeters
_GEOMETRY_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z"),
)
_EXPECTED_CONTENT = "a NIfTI file"
_HEADER_LOGGER = logging.Logger(__name__, logging.CRITICAL + 1)  # discards nibabel's reports of repaired fields


class NiftiFormat(VolumeFormat):
    suffixes = (".nii", ".nii.gz")

    def decode_file(self, path: str | Path, content: bytes, options: DecodeOptions) -> DecodedFile:
        with wrap_decode_errors(path, _EXPECTED_CONTENT):
            stream = _open_stream(content)
            grid = _read_grid(path, stream)
            return decode_voxels(_read_voxels(path, stream, grid), grid, options)

    def read_grid(self, path: str | Path, content: bytes) -> VoxelGrid:
        with wrap_decode_errors(path, _EXPECTED_CONTENT):
            return _read_grid(path, _open_stream(content))


def _open_stream(content: bytes) -> io.BufferedIOBase:
    """Detects compression by content, since browsers decompress a download without renaming it."""
    return gzip.GzipFile(fileobj=io.BytesIO(content)) if content.startswith(b"\x1f\x8b") else io.BytesIO(content)


def _read_grid(path: str | Path, stream: io.BufferedIOBase) -> VoxelGrid:
    """The affine is the sform if it is set, and otherwise the qform."""
    import nibabel

    block = stream.read(nibabel.Nifti1Header.sizeof_hdr)
    header_type: Any = nibabel.Nifti1Header if block[344:347] == b"n+1" else nibabel.Nifti2Header
    if header_type is nibabel.Nifti2Header and block[4:7] != b"n+2":
        raise ValueError("it has no NIfTI header")
    header = header_type(block + stream.read(header_type.sizeof_hdr - len(block)), check=False)
    header.check_fix(_HEADER_LOGGER, error_level=40)
    shape = (*header.get_data_shape(), 1, 1, 1)
    if min(shape) < 1 or sorted(shape[:3])[1] < 2:
        cause = f"its shape is {format_lengths(shape[:-3])}, which is not an image or a volume"
        raise create_file_error(path, cause, "Surface and CIFTI data are not supported.")
    require_pixel_count(path, shape[:3], math.prod(shape[3:]))
    affine = header.get_best_affine()
    affine[:3] *= _MILLIMETERS_BY_UNIT_CODE.get(int(header["xyzt_units"]) & 7, 1.0)
    grid = VoxelGrid(shape[:3], affine, header)
    if not grid.is_valid:
        raise create_file_error(path, "its affine is singular or not finite", "Correct its sform or qform.")
    return grid


def _read_voxels(path: str | Path, stream: io.BufferedIOBase, grid: VoxelGrid) -> np.ndarray:
    """Returns [i, j, k, channels]. The axes after the third, and the components of RGB, are the channels."""
    from nibabel.volumeutils import array_from_file

    header = grid.nifti_header
    dtype, offset = header.get_data_dtype(), max(header.get_data_offset(), header.single_vox_offset)
    if dtype.kind not in "iuf" and not dtype.names:
        raise create_file_error(path, f"its values are {dtype.name}", "Save their magnitude.")
    require_size(path, offset, _MAX_HEADER_BYTES)
    shape = header.get_data_shape()
    if isinstance(stream, io.BytesIO):  # `getvalue` shares the file's content, where `array_from_file` would copy it
        voxels = np.frombuffer(stream.getvalue(), dtype, math.prod(shape), offset)
    else:
        voxels = array_from_file(shape, dtype, stream, offset, mmap=False)
        stream.read(1)  # gzip verifies its checksum at the end of the stream
    voxels = voxels.reshape((*grid.shape, -1), order="F")
    if dtype.names:
        return np.concatenate([voxels[name] for name in dtype.names[:3]], -1)
    slope, intercept = header.get_slope_inter()
    if slope is None or (slope, intercept) == (1, 0):
        return convert_to_native_byte_order(voxels)
    return voxels.astype(np.float32) * np.float32(slope) + np.float32(intercept)


def write_nifti_mask(path: Path, voxels: np.ndarray, grid: VoxelGrid) -> None:
    """Writes `voxels`, [i, j, k], under a new header that has only the geometry of `grid`."""
    import nibabel

    source_header = grid.nifti_header
    image_type: Any = nibabel.Nifti2Image if isinstance(source_header, nibabel.Nifti2Header) else nibabel.Nifti1Image
    shape = grid.shape if source_header is None else source_header.get_data_shape()[:3]
    image = image_type(voxels.reshape(shape), None, dtype=voxels.dtype)
    if source_header is None:
        image.set_qform(grid.affine, "scanner")
        image.set_sform(grid.affine, "scanner")
        image.header.set_xyzt_units("mm")
    else:
        for name in _GEOMETRY_FIELDS:
            image.header[name] = source_header[name]
        image.header["pixdim"][:4] = source_header["pixdim"][:4]
        image.header["xyzt_units"] = source_header["xyzt_units"] & 7
    content = image.to_bytes()
    path.write_bytes(gzip.compress(content, 1, mtime=0) if path.suffix.lower() == ".gz" else content)
