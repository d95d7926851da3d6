"""Well-known file formats that have no reader. They are identified so that an error can name them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePath
from typing import NamedTuple

from cnf_jax.data.file import create_file_error

_IMAGE, _ARRAY, _VOLUME = "PNG or TIFF", ".npy or TIFF", "NIfTI, .npy or TIFF"
_AUDIO, _SERIES = "WAV or FLAC", "CSV or .npy"
_SIGNATURE_BYTES = 512


class UnsupportedFormat(NamedTuple):
    name: str
    alternatives: str  # the supported formats to convert it to
    suffixes: tuple[str, ...]
    signature: bytes | None = None  # a regular expression that matches the start of a file


_FORMATS = (
    UnsupportedFormat("NRRD", _VOLUME, (".nrrd", ".nhdr"), rb"NRRD000"),
    UnsupportedFormat("MetaImage", _VOLUME, (".mha", ".mhd"), rb"ObjectType *="),
    UnsupportedFormat("Analyze, ENVI or two-file NIfTI", "one .nii file, .npy or TIFF", (".img",)),
    UnsupportedFormat("MINC", _VOLUME, (".mnc",)),
    UnsupportedFormat("FreeSurfer MGH", _VOLUME, (".mgh", ".mgz")),
    UnsupportedFormat("MRC", _ARRAY, (".mrc",)),
    UnsupportedFormat("Zeiss CZI", _ARRAY, (".czi",), rb"ZISRAWFILE"),
    UnsupportedFormat("Nikon ND2", _ARRAY, (".nd2",), rb"\xda\xce\xbe\x0a"),
    UnsupportedFormat("Leica LIF", _ARRAY, (".lif",)),
    UnsupportedFormat("whole-slide imaging", "PNG or TIFF tiles", (".svs", ".ndpi", ".mrxs")),
    UnsupportedFormat("FITS", _ARRAY, (".fits", ".fit"), rb"SIMPLE  ="),
    UnsupportedFormat("OpenEXR", _ARRAY, (".exr",), rb"v/1\x01"),
    UnsupportedFormat("MATLAB", _ARRAY, (".mat",), rb"MATLAB \d"),
    UnsupportedFormat("HDF5", _ARRAY, (".h5", ".hdf5", ".hdf"), rb"\x89HDF\r\n"),
    UnsupportedFormat("NetCDF", _ARRAY, (".nc",), rb"CDF[\x01\x02\x05]"),
    UnsupportedFormat("Parquet", "CSV, .npy or image files", (".parquet",), rb"PAR1"),
    UnsupportedFormat("Arrow", "CSV, .npy or image files", (".arrow", ".feather"), rb"ARROW1"),
    UnsupportedFormat("EDF", _SERIES, (".edf", ".bdf"), rb"0 {7}|\xffBIOSEMI"),
    UnsupportedFormat(
        "camera raw",
        _IMAGE,
        (".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".pef", ".srw"),
        rb"FUJIFILMCCD|IIRO|IIU\0|....ftypcrx ",
    ),
    UnsupportedFormat("JPEG XL", _IMAGE, (".jxl",), rb"\xff\x0a|\0\0\0\x0cJXL "),
    UnsupportedFormat("JPEG 2000", _IMAGE, (".jp2", ".j2k"), rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  "),
    UnsupportedFormat("TGA", _IMAGE, (".tga",)),
    UnsupportedFormat("Photoshop", _IMAGE, (".psd",), rb"8BPS"),
    UnsupportedFormat("PDF", _IMAGE, (".pdf",), rb"%PDF-"),
    UnsupportedFormat("SVG", _IMAGE, (".svg", ".svgz"), rb"(\xef\xbb\xbf)?\s*(<\?xml.*)?<svg"),
    UnsupportedFormat("AAC audio", _AUDIO, (".m4a", ".aac"), rb"....ftypM4A |\xff[\xf1\xf9]"),
    UnsupportedFormat("WMA audio", _AUDIO, (".wma",)),
    UnsupportedFormat("AMR audio", _AUDIO, (".amr",), rb"#!AMR"),
    UnsupportedFormat(
        "video",
        "PNG frames, or WAV for its audio",
        (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".wmv", ".mpg", ".mpeg", ".3gp"),
        rb"....ftyp(isom|mp4|qt  |3gp|M4V |dash)|RIFF....AVI |\x1a\x45\xdf\xa3",
    ),
)
_FORMAT_BY_SUFFIX = {suffix: entry for entry in _FORMATS for suffix in entry.suffixes}


def reject_unsupported_format(path: str | PurePath) -> None:
    """Raises a `UserError` with conversion advice if `path` has the suffix of an unsupported format."""
    if entry := _FORMAT_BY_SUFFIX.get(PurePath(path).suffix.lower()):
        raise create_file_error(path, f"{entry.name} is not supported", f"Convert it to {entry.alternatives}.")


def reject_unsupported_content(path: str | PurePath, content: bytes) -> None:
    """Raises a `UserError` if `content` has the signature of an unsupported format."""
    for entry in _FORMATS:
        if entry.signature and re.match(entry.signature, content[:_SIGNATURE_BYTES], re.DOTALL):
            cause = f"its content is {entry.name}, which is not supported"
            raise create_file_error(path, cause, f"Convert it to {entry.alternatives}.")


def describe_unsupported_files(names: Iterable[str]) -> list[str]:
    """Returns a message for each unsupported format among the file `names`, the most frequent format first."""
    names_by_format = defaultdict(list)
    for name in names:
        if entry := _FORMAT_BY_SUFFIX.get(name[name.rfind(".") :].lower()):
            names_by_format[entry].append(name)
    return [
        f"{entry.name} is not supported: {len(matches):,} file(s), such as {matches[0]}. "
        f"Convert them to {entry.alternatives}."
        for entry, matches in sorted(names_by_format.items(), key=lambda item: -len(item[1]))
    ]
