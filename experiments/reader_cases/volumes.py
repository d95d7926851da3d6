"""NIfTI files, a DICOM series, and a Decathlon data set."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import pydicom

from cnf_jax.data.formats.registry import decode_file
from reader_cases import ReaderCase, load_data_set


def create_voxels(shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
    return np.random.RandomState(seed).randint(1000, size=shape, dtype=np.int16)


def write_nifti(name: str, slice_count: int, directory: Path, size_factor: int) -> None:
    """Repeats one slice. It is larger than the window of gzip, so the repetition does not affect compression."""
    voxels = np.broadcast_to(create_voxels((1, 256, 256)), (slice_count * size_factor, 256, 256)).T
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), directory / name)


def write_series(directory: Path, size_factor: int) -> None:
    for index, pixels in enumerate(create_voxels((40 * size_factor, 512, 512))):
        dataset = pydicom.Dataset()
        dataset.SOPClassUID, dataset.ImagePositionPatient = pydicom.uid.CTImageStorage, [0, 0, index]
        dataset.RescaleSlope, dataset.RescaleIntercept = 1, -1024
        dataset.set_pixel_data(pixels, "MONOCHROME2", 16)
        dataset.save_as(directory / f"{index}.dcm", enforce_file_format=True)


def write_decathlon(directory: Path, size_factor: int) -> None:
    mask = np.pad(np.ones((32, 32, 16), np.uint8), [(48, 48), (48, 48), (24, 24)])
    for index in range(4 * size_factor):
        for name, voxels in (("imagesTr", create_voxels(mask.shape, index)), ("labelsTr", mask)):
            (directory / name).mkdir(exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), directory / name / f"{index}.nii.gz")


def read_each_file(read_file: Callable[[Path], np.ndarray], directory: Path) -> list[np.ndarray]:
    return list(map(read_file, sorted(directory.rglob("*.nii*"))))


def decode_voxels(path: Path) -> np.ndarray:
    return decode_file(path, 3).image_data.pixels


def read_with_nibabel(path: Path) -> np.ndarray:
    return np.asarray(nibabel.Nifti1Image.from_filename(path, mmap=False).dataobj)


def read_decathlon(directory: Path) -> list[np.ndarray]:
    """Returns float32 images, as cnf_jax does, but does not standardize them."""
    images = read_each_file(lambda path: read_with_nibabel(path).astype(np.float32), directory / "imagesTr")
    return images + read_each_file(read_with_nibabel, directory / "labelsTr")


def read_with_pydicom(directory: Path) -> list[np.ndarray]:
    datasets = sorted(map(pydicom.dcmread, directory.iterdir()), key=lambda dataset: dataset.ImagePositionPatient[2])
    return [np.stack([pydicom.pixels.apply_rescale(dataset.pixel_array, dataset) for dataset in datasets])]


_NIFTI_READERS = (partial(read_each_file, decode_voxels), partial(read_each_file, read_with_nibabel))

CASES = [
    ReaderCase("NIfTI, .nii", "nibabel", partial(write_nifti, "a.nii", 280), *_NIFTI_READERS),
    ReaderCase("NIfTI, .nii.gz", "nibabel", partial(write_nifti, "a.nii.gz", 60), *_NIFTI_READERS),
    ReaderCase(
        "DICOM series", "pydicom", write_series, lambda directory: [decode_voxels(directory)], read_with_pydicom
    ),
    ReaderCase("NIfTI, as a Decathlon data set", "nibabel", write_decathlon, load_data_set, read_decathlon),
]
