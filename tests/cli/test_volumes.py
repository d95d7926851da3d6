"""Trains on volumes, and then predicts, evaluates and exports."""

import json
import os
from pathlib import Path

import nibabel
import numpy as np
import pytest
import safetensors
from numpy.testing import assert_allclose, assert_array_equal

import cnf_jax
from cnf_jax.data.custom.config import CustomDataConfig
from cnf_jax.data.custom.loading import load_custom_dataset
from cnf_jax.data.formats.registry import decode_file
from tests.data.volume_files import create_affine, create_scan, write_nifti, write_series
from tests.helpers import run_python

pytestmark = pytest.mark.slow
DATA = Path(os.environ.get("CNF_JAX_DATA", "absent"))


def run_command(*arguments):
    process = run_python("-m", "cnf_jax.cli", *map(str, arguments))
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_volume_model_predicts_each_format_alike(tmp_path):
    for index in range(6):
        voxels, mask = create_scan(index)
        write_nifti(tmp_path / f"data/imagesTr/{index}.nii.gz", voxels * 10.0**index)
        write_nifti(tmp_path / f"data/labelsTr/{index}.nii.gz", mask)
    workdir, keys = tmp_path / "run", ["train.steps=20", "model.layers=2", "model.channels=4", "model.scales=1"]
    run_command(
        "train",
        "--config=custom",
        f"--workdir={workdir}",
        *(f"--config.{key}" for key in (f"data.dir={tmp_path}/data", *keys)),
    )
    with safetensors.safe_open(workdir / "model.safetensors", "numpy") as file:
        assert json.loads(file.metadata()["cnf_jax"])["format_version"] == 5

    voxels, affine, orientation = create_scan(9)[0], create_affine((1.3, 2, 2), (10, 0, 5)), [[2, -1], [0, 1], [1, -1]]
    write_nifti(tmp_path / "new/a.nii.gz", voxels, affine)
    write_nifti(tmp_path / "new/b.nii", voxels, affine, orientation)
    write_series(tmp_path / "new/c", voxels, affine, name="IM{}")
    run_command("predict", workdir, tmp_path / "new", f"--output={tmp_path}/masks")
    original, reordered, series = (nibabel.load(tmp_path / f"masks/{name}_mask.nii.gz") for name in "abc")
    assert {0} < set(np.unique(original.dataobj)) <= {0, 2, 5}
    assert_array_equal(reordered.dataobj, nibabel.apply_orientation(np.asarray(original.dataobj), orientation))
    assert_array_equal(series.dataobj, original.dataobj)
    assert_allclose(series.affine, affine, atol=1e-4)

    trained, path = cnf_jax.load(workdir), tmp_path / "data/imagesTr/3.nii.gz"
    raw_array = nibabel.load(path).get_fdata().T[::-1, ::-1, ::-1]
    expected = trained.predict(trained.file_intake.read(path), precision="float32")
    assert_allclose(trained.predict(raw_array, precision="float32"), expected, atol=1e-4)

    process = run_python("-m", "cnf_jax.cli", "export", str(workdir), "--output=a.onnx", "--script=a.py", cwd=tmp_path)
    assert "does not read or resample NIfTI" in process.stderr and not (tmp_path / "a.onnx").exists()


@pytest.mark.skipif(not (DATA / "hippocampus").exists(), reason="CNF_JAX_DATA has no hippocampus")
def test_hippocampus_loads_as_distributed():
    dataset = load_custom_dataset(DATA / "hippocampus", CustomDataConfig())
    assert sum(len(examples["input"]) for examples in dataset.splits.values()) == 52
    assert (dataset.intake.volume.spacing, dataset.intake.volume.windows) == ((1, 1, 1), (None,))
    assert_allclose([example.std() for example in dataset.train["input"]], 1, atol=1e-4)


@pytest.mark.skipif(not (DATA / "medical_files").exists(), reason="CNF_JAX_DATA has no medical_files")
def test_real_files_match_simpleitk():
    sitk, directory = pytest.importorskip("SimpleITK"), DATA / "medical_files"
    sources = {path: path for path in (*directory.glob("dicom/*"), directory / "nifti/anatomical.nii")}
    sources[directory / "dicom_series"] = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(f"{directory}/dicom_series")
    for path, files in sources.items():
        image, decoded = sitk.DICOMOrient(sitk.ReadImage(files), "LPI"), decode_file(path, 3)
        assert_array_equal(decoded.image_data.pixels[..., 0], sitk.GetArrayFromImage(image))
        assert_allclose(decoded.grid.get_spacing(3)[1:], image.GetSpacing()[1::-1], rtol=1e-4)
