"""Writes small NIfTI and DICOM files."""

import nibabel
import numpy as np
import pydicom
from pydicom.dataset import Dataset, FileMetaDataset
from scipy.spatial.transform import Rotation

PATIENT_NAME = "Doe^Jane"


def create_affine(spacing=(1, 2, 3), degrees=(0, 0, 0), origin=(10, -20, 30)):
    rotation = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    return nibabel.affines.from_matvec(rotation * spacing, origin)


def create_scan(seed, shape=(10, 8, 6), is_ct=False):
    """Returns int16 voxels, and a mask with the values 0, 2 and 5 that has no symmetry."""
    mask = np.zeros(shape, np.uint8)
    mask[1:4, 2:6, 1:3], mask[5:7, 1:3, 2:5] = 2, 5
    voxels = np.random.RandomState(seed).randint(20, size=shape) + 30 * mask
    if is_ct:
        voxels[-2:] = -1000
    return voxels.astype(np.int16), mask


def write_nifti(path, voxels, affine=None, orientation=None):
    """`orientation` stores the same scan in another axis order, as in `nibabel.orientations`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = nibabel.Nifti1Image(voxels, create_affine() if affine is None else affine)
    nibabel.save(image if orientation is None else image.as_reoriented(np.array(orientation)), path)
    return path


def write_dicom(path, pixels, **elements):
    """`pixels` is [rows, columns] or [frames, rows, columns]."""
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.SOPClassUID, dataset.Modality, dataset.PatientName = pydicom.uid.CTImageStorage, "CT", PATIENT_NAME
    dataset.set_pixel_data(pixels, "MONOCHROME2", 16)
    dataset.update(elements)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_series(directory, voxels, affine=None, name="{}.dcm", series_number=1, **elements):
    """Writes `voxels`, [i, j, k], with file names in a shuffled order. Returns the paths in the order of k."""
    lps_affine = np.diag([-1, -1, 1, 1]) @ (create_affine() if affine is None else affine)
    spacing = np.linalg.norm(lps_affine[:3, :3], axis=0)
    elements = {
        "SeriesInstanceUID": f"1.2.3.{series_number}",
        "PixelSpacing": spacing[1::-1].round(6).tolist(),
        "ImageOrientationPatient": (lps_affine[:3, :2] / spacing[:2]).T.ravel().round(8).tolist(),
    } | elements
    return [
        write_dicom(
            directory / name.format(file_number),
            voxels[:, :, index].T.copy(),
            ImagePositionPatient=(lps_affine @ (0, 0, index, 1))[:3].round(6).tolist(),
            **elements,
        )
        for index, file_number in enumerate(np.random.RandomState(0).permutation(voxels.shape[2]))
    ]
