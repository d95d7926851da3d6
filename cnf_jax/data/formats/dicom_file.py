"""One DICOM file, on pydicom. Its header is parsed once, and only its geometry and pixel encoding are kept."""

import hashlib
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from cnf_jax.data.file import GIB, create_file_error, require_size, wrap_decode_errors
from cnf_jax.data.formats.base import convert_to_native_byte_order, require_pixel_count
from cnf_jax.data.formats.dicom_jpeg import get_decoder, is_available

_EXPECTED_CONTENT = "a DICOM file"
_MAGIC, _MAGIC_OFFSET = b"DICM", 128
_DEFLATED_SYNTAX = b"1.2.840.10008.1.2.1.99"  # pydicom would inflate the whole file, without a size limit
_PIXEL_KEYWORDS = {0x10: "PixelData", 0x08: "FloatPixelData", 0x09: "DoubleFloatPixelData"}  # in group 7FE0
_PIXEL_VRS = ("OB", "OW", "OF", "OD", "UN")
_FUNCTIONAL_GROUPS = (
    "PlanePositionSequence",
    "PlaneOrientationSequence",
    "PixelMeasuresSequence",
    "PixelValueTransformationSequence",
)
_MAX_FRAMES = 2**16
_DECODER_ADVICE = 'Install a decoder with: pip install "pylibjpeg[all]". Or decompress it with gdcmconv --raw.'

Numbers = tuple[float, ...]


class Frame(NamedTuple):
    """One slice. Its coordinates are LPS, in millimeters."""

    position: Numbers  # the center of the first pixel
    orientation: Numbers  # the direction along a row, then the direction along a column
    pixel_spacing: Numbers  # between rows, then between columns
    thickness: float
    slope: float
    intercept: float

    @property
    def normal(self) -> np.ndarray:
        return np.cross(self.orientation[:3], self.orientation[3:])


class DicomFile(NamedTuple):
    path: str
    frames: tuple[Frame, ...]
    modality: str
    is_localizer: bool
    subject_digests: tuple[bytes, ...]  # of the ids of the patient, the study and the series; empty for a missing id
    has_lookup_table: bool
    pixel_offset: int
    pixel_options: dict[str, Any]  # the arguments of pydicom's decoder

    @property
    def frame_shape(self) -> tuple[int, ...]:
        return tuple(self.pixel_options[key] for key in ("rows", "columns", "samples_per_pixel"))


def has_dicom_magic(content: bytes) -> bool:
    return content.startswith(_MAGIC, _MAGIC_OFFSET)


def read_dicom_header(path: str | Path) -> DicomFile | None:
    """Returns None for a file without an image, such as a DICOMDIR, a report, RTSTRUCT or SEG."""
    import pydicom

    with wrap_decode_errors(path, _EXPECTED_CONTENT), Path(path).open("rb") as stream:
        require_size(path, Path(path).stat().st_size, GIB)
        prefix = stream.read(4096)
        if _DEFLATED_SYNTAX in prefix:
            raise create_file_error(path, "its transfer syntax is deflated", "Convert it with gdcmconv --raw.")
        if not has_dicom_magic(prefix) and not prefix.startswith((b"\x02\0", b"\x08\0", b"\0\x08")):
            raise ValueError("it has no DICOM header")
        stream.seek(0)
        dataset = pydicom.dcmread(stream, stop_before_pixels=True, force=True)
        modality, image_type = _get_text(dataset, "Modality"), _get_text(dataset, "ImageType")
        sop_class = dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.get("SOPClassUID")
        if modality == "SEG" or ("Rows" not in dataset and sop_class and "Image Storage" not in sop_class.name):
            return None
        if "MOSAIC" in image_type:
            raise create_file_error(path, "it is a mosaic of slices", "Convert it to NIfTI with dcm2niix.")
        options = _read_pixel_options(dataset, stream)
        frame_count = options["number_of_frames"]
        require_pixel_count(path, (frame_count, options["rows"], options["columns"]), options["samples_per_pixel"])
        if not 0 < frame_count <= _MAX_FRAMES:
            raise create_file_error(path, f"it has {frame_count:,} frames, and the limit is {_MAX_FRAMES:,}")
        ids = (_get_text(dataset, keyword) for keyword in ("PatientID", "StudyInstanceUID", "SeriesInstanceUID"))
        return DicomFile(
            path=str(path),
            frames=_read_frames(dataset, frame_count),
            modality=modality,
            is_localizer="LOCALIZER" in image_type,
            subject_digests=tuple(hashlib.sha256(text.encode()).digest() if text else b"" for text in ids),
            has_lookup_table="ModalityLUTSequence" in dataset,
            pixel_offset=stream.tell(),
            pixel_options=options,
        )


def decode_frames(file: DicomFile) -> np.ndarray:
    """Returns [frames, rows, columns, channels], before the rescale slope, and with the largest value as white."""
    import pydicom
    from pydicom import pixels

    options = file.pixel_options
    syntax, interpretation = options["transfer_syntax_uid"], options["photometric_interpretation"]
    with wrap_decode_errors(file.path, _EXPECTED_CONTENT), Path(file.path).open("rb") as stream:
        stream.seek(file.pixel_offset)
        try:
            frames, _ = get_decoder(syntax).as_array(stream, **options)
        except RuntimeError as error:  # includes the NotImplementedError of an unknown syntax
            if is_available(syntax):
                raise ValueError("its JPEG data is invalid") from error
            cause = f"no installed package decodes its pixels, whose transfer syntax is {syntax.name}"
            raise create_file_error(file.path, cause, _DECODER_ADVICE) from error
        frames = convert_to_native_byte_order(frames)
        if interpretation == "MONOCHROME1":
            is_unsigned = frames.dtype.kind == "u"
            frames = (2 ** options["bits_stored"] - 1 if is_unsigned else -1) - frames
        if interpretation == "PALETTE COLOR":
            frames = pixels.apply_color_lut(frames, pydicom.dcmread(file.path, force=True))[..., :3]
        elif file.has_lookup_table:
            frames = pixels.apply_modality_lut(frames, pydicom.dcmread(file.path, force=True))
        return frames.reshape(len(file.frames), *file.frame_shape[:2], -1)


def _read_pixel_options(dataset: Any, stream: BinaryIO) -> dict[str, Any]:
    """Advances `stream` from the tag of the pixel data to its value."""
    from pydicom import pixels, uid

    is_implicit, is_little_endian = dataset.original_encoding
    element_header = stream.read(8)
    if not element_header:
        raise ValueError("it ends before its pixel data")
    pixel_vr = element_header[4:6].decode("latin-1")
    if is_explicit := pixel_vr in _PIXEL_VRS and element_header[6:] == b"\0\0" and not is_implicit:
        stream.read(4)  # some files declare explicit value representations, and have none
    _, element = struct.unpack_from("<HH" if is_little_endian else ">HH", element_header)
    default_syntax = uid.ImplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
    return pixels.as_pixel_options(
        dataset,
        transfer_syntax_uid=dataset.file_meta.get("TransferSyntaxUID") or default_syntax,
        pixel_keyword=_PIXEL_KEYWORDS[element],
        pixel_vr=pixel_vr if is_explicit else None,
    )


def _read_frames(dataset: Any, frame_count: int) -> tuple[Frame, ...]:
    """An enhanced file positions each frame. In any other file, the frames follow each other along the normal."""
    shared_items = [*_list_group_items((dataset.get("SharedFunctionalGroupsSequence") or [{}])[0]), dataset]
    frame_items = list(map(_list_group_items, dataset.get("PerFrameFunctionalGroupsSequence") or ()))
    frames = [_read_frame(items + shared_items) for items in frame_items]
    if len(frames) != frame_count:
        frames = [_read_frame(shared_items)] * frame_count
    if frame_count == 1 or any("ImagePositionPatient" in item for items in frame_items for item in items):
        return tuple(frames)
    first_frame = frames[0]
    offsets = _get_numbers([dataset], ("GridFrameOffsetVector",), tuple(first_frame.thickness * np.arange(frame_count)))
    positions = np.add(first_frame.position, np.outer(np.subtract(offsets, offsets[0]), first_frame.normal)).tolist()
    return tuple(frame._replace(position=tuple(position)) for frame, position in zip(frames, positions, strict=True))


def _list_group_items(groups: Any) -> list[Any]:
    return [groups.get(keyword)[0] for keyword in _FUNCTIONAL_GROUPS if groups.get(keyword)]


def _read_frame(items: list[Any]) -> Frame:
    spacing = _get_numbers(items, ("PixelSpacing", "ImagerPixelSpacing"), (1, 1))
    return Frame(
        position=_get_numbers(items, ("ImagePositionPatient",), (0, 0, 0)),
        orientation=_get_numbers(items, ("ImageOrientationPatient",), (1, 0, 0, 0, 1, 0)),
        pixel_spacing=spacing if min(spacing) > 0 else (1, 1),
        thickness=_get_numbers(items, ("SpacingBetweenSlices", "SliceThickness"), (1,))[0] or 1,
        slope=_get_numbers(items, ("RescaleSlope",), (1,))[0] or 1,
        intercept=_get_numbers(items, ("RescaleIntercept",), (0,))[0],
    )


def _get_numbers(items: list[Any], keywords: tuple[str, ...], default: Numbers) -> Numbers:
    """Returns the first of `keywords` that any of `items` has. It must have as many values as `default`."""
    for keyword in keywords:
        for item in items:
            if text := _get_text(item, keyword):
                numbers = tuple(map(float, text.replace(",", ".").split("\\")))
                if len(numbers) != len(default):
                    raise ValueError(f"{keyword} has {len(numbers)} value(s); expected {len(default)}")
                return numbers
    return default


def _get_text(dataset: Any, keyword: str) -> str:
    """Returns the unconverted value of an element. pydicom's conversion is slow, and its warnings quote the value."""
    from pydicom.datadict import tag_for_keyword

    element = dataset.get_item(tag_for_keyword(keyword))
    value = b"" if element is None else element.value or b""
    return (value.decode("latin-1") if isinstance(value, bytes) else str(value)).strip(" \0")
