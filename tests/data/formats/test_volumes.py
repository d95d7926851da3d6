"""Reads NIfTI and DICOM files, and writes masks on their grids."""

import gzip
import itertools
import warnings
from pathlib import Path

import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pydicom.dataset import Dataset

from cnf_jax.data.formats.registry import decode_file, decode_mask
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.data.mask_encoding import MaskEncoding
from cnf_jax.data.volume_spec import VolumeSpec
from cnf_jax.errors import UserError
from tests.data.volume_files import create_affine, create_scan, write_dicom, write_nifti, write_series

VOXELS, MASK = create_scan(0)
OBLIQUE = create_affine(degrees=(20, -15, 100))
SPEC = InputSpec("image", 3, 1, "float32", masks=MaskEncoding((0, 2, 5)), volume=VolumeSpec((1.5, 1, 0.5), (None,)))


def read_pixels(path, rank=None):
    return decode_file(path, rank).image_data.pixels


def assert_matches_simpleitk(path, image):
    sitk = pytest.importorskip("SimpleITK")
    canonical, decoded = sitk.DICOMOrient(image, "LPI"), decode_file(path, 3)
    assert_allclose(decoded.image_data.pixels[..., 0], sitk.GetArrayFromImage(canonical), rtol=1e-6)
    assert_allclose(decoded.grid.get_spacing(3), canonical.GetSpacing()[::-1], rtol=1e-4)


@pytest.mark.parametrize("degrees", [(20, -15, 100), (0, 0, 45)])
def test_every_axis_order_gives_the_same_example_and_its_own_mask(tmp_path, degrees):
    affine = create_affine(degrees=degrees)
    expected = SPEC.read(write_nifti(tmp_path / "reference.nii", VOXELS, affine))
    prediction = SPEC.read_mask(write_nifti(tmp_path / "reference_mask.nii", MASK, affine))
    assert prediction.shape == expected.shape[:-1] != MASK.shape
    for axes, signs in zip(itertools.permutations(range(3)), itertools.product((-1, 1), repeat=3), strict=False):
        orientation = list(zip(axes, signs, strict=True))
        path = write_nifti(tmp_path / "a.nii.gz", VOXELS, affine, orientation)
        assert_array_equal(SPEC.read(path), expected)
        SPEC.write_volume_mask(tmp_path / "mask.nii.gz", prediction, decode_file(path, 3).grid)
        written = nibabel.load(tmp_path / "mask.nii.gz")
        assert_array_equal(written.affine, nibabel.load(path).affine)
        assert_array_equal(written.dataobj, nibabel.apply_orientation(MASK, orientation))


def test_nifti_matches_simpleitk(tmp_path):
    sitk = pytest.importorskip("SimpleITK")
    image = nibabel.Nifti1Image(VOXELS / 7, None, nibabel.Nifti1Header(endianness=">"), dtype=np.int16)
    image.set_qform(np.diag([1e-3, 1e-3, 1e-3, 1]) @ OBLIQUE, 1)
    image.header.set_xyzt_units("meter")
    nibabel.save(image, path := tmp_path / "scaled.nii")
    canonical = sitk.DICOMOrient(sitk.ReadImage(path), "LPI")
    assert_allclose(read_pixels(path)[..., 0], sitk.GetArrayFromImage(canonical), atol=1e-4)
    assert_allclose(decode_file(path, 3).grid.get_spacing(3), canonical.GetSpacing()[::-1], rtol=1e-4)


def test_nifti_2_mask_has_the_geometry_and_no_text(tmp_path):
    image = nibabel.Nifti2Image(np.stack([VOXELS, -VOXELS], -1), OBLIQUE)
    image.header["descrip"] = image.header["aux_file"] = b"Jane Doe"
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension(6, b"Jane Doe"))
    nibabel.save(image, tmp_path / "a.nii.gz")
    decoded = decode_file(tmp_path / "a.nii.gz", None)
    assert_array_equal(decoded.grid.from_canonical(decoded.image_data.pixels[..., 1]), -VOXELS)
    SPEC.write_volume_mask(tmp_path / "mask.nii", np.zeros((2, 2, 2), int), decoded.grid)
    written = nibabel.load(tmp_path / "mask.nii")
    assert written.shape == VOXELS.shape and b"Jane" not in (tmp_path / "mask.nii").read_bytes()
    assert_array_equal(written.affine, OBLIQUE)


def test_singleton_axis_is_2d_unless_the_rank_is_3(tmp_path):
    path = write_nifti(tmp_path / "a.nii", VOXELS[:, :1])
    assert (read_pixels(path).shape, read_pixels(path, 3).shape) == ((6, 10, 1), (6, 1, 10, 1))
    assert decode_file(path, 2).grid.get_spacing(2) == (3, 1)


def test_scaled_mask_is_rounded_to_its_labels(tmp_path):
    nibabel.save(nibabel.Nifti1Image(MASK.astype(float), OBLIQUE, dtype=np.int16), tmp_path / "a.nii")
    assert np.unique(decode_mask(tmp_path / "a.nii", 3).pixels).tolist() == [0, 2, 5]


def test_invalid_nifti_is_named(tmp_path):
    content = write_nifti(tmp_path / "a.nii", VOXELS).read_bytes()
    header = nibabel.Nifti1Header(content[:348])
    header.set_data_shape((2000, 2000, 2000))
    wrong_checksum = bytearray(gzip.compress(content))
    wrong_checksum[-6] ^= 1
    for invalid_content, message in [
        (content[:-9], "damaged"),
        (wrong_checksum, "CRC"),
        (b"<html>", "no NIfTI header"),
        (header.binaryblock, "the limit is"),
        (content[:280] + bytes(48) + content[328:], "affine is singular"),
    ]:
        (tmp_path / "b.nii.gz").write_bytes(invalid_content)
        with pytest.raises(UserError, match=f"b.nii.gz.*{message}"):
            read_pixels(tmp_path / "b.nii.gz")
    with pytest.raises(UserError, match="Check the spacing"):
        SPEC.read(write_nifti(tmp_path / "c.nii", VOXELS, create_affine((1000, 1000, 1000))))


def test_series_and_its_mask_match_simpleitk(tmp_path):
    sitk = pytest.importorskip("SimpleITK")
    paths = write_series(tmp_path / "series", VOXELS, OBLIQUE, name="IM{}", RescaleIntercept=-1024, RescaleSlope=1)
    for index, path in enumerate(paths):
        dataset = pydicom.dcmread(path)
        dataset.RescaleSlope = 0.5 + index
        dataset.save_as(path)
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path / "series")), sitk.sitkFloat32)
    assert_matches_simpleitk(tmp_path / "series", image)
    prediction = SPEC.read_mask(write_nifti(tmp_path / "truth.nii", MASK, OBLIQUE))
    SPEC.write_volume_mask(tmp_path / "mask.nii", prediction, decode_file(tmp_path / "series", 3).grid)
    written = sitk.ReadImage(tmp_path / "mask.nii")
    for getter in (sitk.Image.GetOrigin, sitk.Image.GetSpacing, sitk.Image.GetDirection):
        assert_allclose(getter(written), getter(image), atol=1e-4)
    assert_array_equal(sitk.GetArrayFromImage(written).T, MASK)
    assert b"Jane" not in (tmp_path / "mask.nii").read_bytes()


@pytest.mark.parametrize("dtype", [np.uint16, np.int16])
def test_monochrome1_matches_simpleitk(tmp_path, dtype):
    sitk = pytest.importorskip("SimpleITK")
    (path,) = write_series(tmp_path, VOXELS[..., 2:3].astype(dtype), PhotometricInterpretation="MONOCHROME1")
    assert_matches_simpleitk(path, sitk.ReadImage(path))


def test_enhanced_multi_frame_file_equals_its_series(tmp_path):
    frame_groups, frames = [], []
    for path in sorted(write_series(tmp_path / "series", VOXELS, OBLIQUE)):
        dataset, groups = pydicom.dcmread(path), Dataset()
        for sequence, keyword in [
            ("PlanePositionSequence", "ImagePositionPatient"),
            ("PlaneOrientationSequence", "ImageOrientationPatient"),
            ("PixelMeasuresSequence", "PixelSpacing"),
        ]:
            setattr(groups, sequence, [dataset[dataset[keyword].tag : dataset[keyword].tag + 1]])
        frame_groups.append(groups)
        frames.append(dataset.pixel_array)
    path = write_dicom(tmp_path / "a.dcm", np.stack(frames), PerFrameFunctionalGroupsSequence=frame_groups)
    expected = decode_file(write_nifti(tmp_path / "a.nii", VOXELS, OBLIQUE), None)
    assert_array_equal(read_pixels(path), expected.image_data.pixels)
    assert decode_file(path, None).grid.describe_difference(expected.grid) is None


def test_missing_and_duplicate_slices_are_named(tmp_path):
    paths = write_series(tmp_path, VOXELS)
    (tmp_path / "copy.dcm").write_bytes(paths[2].read_bytes())
    with pytest.raises(UserError, match=f"duplicate slice: {paths[2].name} and copy.dcm"):
        read_pixels(tmp_path)
    paths[2].unlink()
    (tmp_path / "copy.dcm").unlink()
    with pytest.raises(UserError, match=f"missing slice between {paths[1].name} and {paths[3].name}, which are 6 mm"):
        read_pixels(tmp_path)


def test_compressed_dicom_decodes_or_names_a_package(tmp_path):
    dataset = pydicom.dcmread(path := write_dicom(tmp_path / "a.dcm", VOXELS[0].copy()))
    dataset.compress(pydicom.uid.RLELossless)
    dataset.save_as(path)
    assert_array_equal(read_pixels(path)[..., 0], VOXELS[0])
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.HTJ2KLossless
    dataset.save_as(path)
    with pytest.raises(UserError, match=r"High-Throughput JPEG 2000.*pylibjpeg"):
        read_pixels(path)


@pytest.mark.slow
def test_test_files_of_the_libraries_decode_or_raise_user_errors():
    paths = [
        *Path(pydicom.__file__).parent.glob("data/test_files/*.dcm"),
        *Path(nibabel.__file__).parent.glob("tests/data/*.nii*"),
    ]
    decoded_count = 0
    for path in paths:
        with warnings.catch_warnings(action="ignore"):
            try:
                decoded_count += read_pixels(path).size > 0
            except UserError as error:
                assert path.name in str(error)
    assert 2 * decoded_count > len(paths) > 50


@pytest.mark.parametrize("bit_count", [12, 16])
@pytest.mark.parametrize("syntax", [pydicom.uid.JPEGLosslessSV1, pydicom.uid.JPEGLSLossless])
def test_lossless_jpeg_decodes_signed_values_and_rejects_invalid_frames(tmp_path, syntax, bit_count):
    expected = np.random.RandomState(0).randint(-1024, 2000, (20, 30)).astype(np.int16)
    dataset = pydicom.dcmread(path := write_dicom(tmp_path / "a.dcm", expected, BitsStored=bit_count))
    samples = expected.view(np.uint16) & (2**bit_count - 1)
    if syntax == pydicom.uid.JPEGLSLossless:
        frame = imagecodecs.jpegls_encode(samples)
    else:
        frame = imagecodecs.jpeg8_encode(samples, lossless=True, bitspersample=bit_count)
    dataset.file_meta.TransferSyntaxUID, dataset.PixelData = syntax, pydicom.encaps.encapsulate([frame])
    dataset.save_as(path)
    assert_array_equal(read_pixels(path)[..., 0], expected)
    for dataset.Rows, content in ((10, frame), (20, frame[:-200])):
        dataset.PixelData = pydicom.encaps.encapsulate([content])
        dataset.save_as(path)
        with pytest.raises(UserError, match="its JPEG data is invalid"):
            read_pixels(path)


@pytest.mark.parametrize("name", ["SC_rgb_jpeg_gdcm", "JPGExtended", "MR_small_jpeg_ls_lossless"])
def test_jpeg_variants_match_simpleitk(name):
    sitk, path = pytest.importorskip("SimpleITK"), Path(pydicom.__file__).parent / f"data/test_files/{name}.dcm"
    assert_array_equal(read_pixels(path).squeeze(), sitk.GetArrayFromImage(sitk.ReadImage(path))[0])
