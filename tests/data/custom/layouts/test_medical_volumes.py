"""Loads data sets of NIfTI and DICOM files."""

import json

import nibabel
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from cnf_jax.data.columns import IGNORE
from cnf_jax.data.conversion import resize_nearest
from cnf_jax.data.custom.config import CustomDataConfig
from cnf_jax.data.custom.loading import load_custom_dataset, read_labeled_examples
from cnf_jax.data.custom.prediction_inputs import list_examples, list_inputs
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.errors import UserError
from cnf_jax.tasks.writers import MaskWriter
from tests.data.volume_files import create_affine, create_scan, write_nifti, write_series

REORDERED = [[2, -1], [0, 1], [1, -1]]


def load_dataset(directory, **options):
    return load_custom_dataset(directory, CustomDataConfig(**options))


def write_cases(directory, image_name="imagesTr/a_{}.nii.gz", mask_name="labelsTr/a_{}.nii.gz", **scan_options):
    for index in range(5):
        voxels, mask = create_scan(index, **scan_options)
        write_nifti(directory / image_name.format(index), voxels)
        write_nifti(directory / mask_name.format(index), mask, orientation=REORDERED)


def list_names(dataset):
    return sorted(name for examples in dataset.splits.values() for name in examples["name"])


def test_decathlon_layout_has_named_classes_and_standardized_volumes(tmp_path):
    write_cases(tmp_path / "Task04")
    write_nifti(tmp_path / "Task04/imagesTs/b.nii.gz", create_scan(9)[0])
    description = {"modality": {"0": "MRI"}, "labels": {"0": "background", "2": "head", "5": "tail"}}
    (tmp_path / "Task04/dataset.json").write_text(json.dumps(description), "utf-8-sig")
    dataset = load_dataset(tmp_path)
    assert dataset.mask_class_names == ("background", "head", "tail")
    assert len(list_names(dataset)) == 5 and any("b.nii.gz" in note for note in dataset.notes)
    assert InputSpec.from_json(json.loads(json.dumps(dataset.intake.to_json()))) == dataset.intake
    example, mask = dataset.train["input"][0], dataset.train["mask"][0]
    assert_allclose([example.mean(), example.std()], [0, 1], atol=1e-6)
    assert_array_equal(mask > 0, example[..., 0] > 0.5)
    assert_array_equal(dataset.intake.read(tmp_path / dataset.train["name"][0]), example)
    assert_allclose(dataset.intake.convert_batch(1000 * example[None] + 7)[0], example, atol=1e-5)


def test_nnunet_channels_ignore_label_and_prediction_inputs(tmp_path):
    for index in range(5):
        voxels, mask = create_scan(index)
        mask[-1] = 6
        write_nifti(tmp_path / f"imagesTr/a{index}_0000.nii.gz", voxels)
        write_nifti(tmp_path / f"imagesTr/a{index}_0001.nii.gz", -voxels, orientation=REORDERED)
        write_nifti(tmp_path / f"labelsTr/a{index}.nii.gz", mask)
    labels = {"background": 0, "organ": [2, 5], "tumor": 5, "ignore": 6}
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": {"0": "ct", "1": "T2"}, "labels": labels}))
    dataset = load_dataset(tmp_path)
    assert dataset.mask_class_names == ("background", "2", "tumor") and dataset.intake.ct_channel_flags == (True, False)
    assert (dataset.train["mask"][0] == IGNORE).sum() == mask[-1].size

    errors = []
    (tmp_path / "imagesTr/a4_0000.nii.gz").unlink()
    inputs = list_examples(list_inputs([tmp_path / "imagesTr"], errors.append), dataset.intake, errors.append)
    assert len(inputs) == 4 and "_0001; expected _0000 to _0001" in str(errors[0])
    MaskWriter(inputs, tmp_path / "output", dataset.intake).write(inputs[0][0], dataset.train["mask"][0].clip(0))
    assert_array_equal(nibabel.load(tmp_path / "output/a0_mask.nii.gz").dataobj, create_scan(0)[1])
    with pytest.raises(UserError, match=r"a4_0001.nii.gz: its case has the channel files _0001"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("memory_mib", [0, 100])
def test_spacing_and_ct_window_come_from_the_training_split(tmp_path, memory_mib):
    write_cases(tmp_path, is_ct=True)
    for index in range(7):
        voxels, mask = create_scan(10 + index, is_ct=True)
        write_nifti(tmp_path / f"imagesTs/b{index}.nii", voxels + 500.0 * (mask > 0), create_affine((2, 4, 9)))
        write_nifti(tmp_path / f"labelsTs/b{index}.nii", mask, create_affine((2, 4, 9)))
    dataset = load_dataset(tmp_path, memory_mib=memory_mib)
    assert dataset.intake.volume.spacing == (3, 2, 1)
    assert_allclose(dataset.intake.volume.windows, [(60, 169)], atol=1)
    assert dataset.train["input"][0].min() == dataset.intake.volume.windows[0][0]
    evaluated = read_labeled_examples(tmp_path, dataset.intake, "segmentation", dataset.mask_class_names)
    for examples in (dataset.test, evaluated):
        native_mask, spacing = examples["native_mask"][0]()
        assert (native_mask.shape, spacing, examples["input"][0].shape) == ((6, 8, 10), (9, 4, 2), (18, 16, 20, 1))
        assert_array_equal(resize_nearest(examples["mask"][0], native_mask.shape), native_mask)


@pytest.mark.parametrize(
    ("affine", "length", "message"),
    [
        (create_affine(), 9, "sizes are 10×8×6 and 9×8×6"),
        (create_affine((1, 2, 4)), 10, "spacings are 1×2×3 and 1×2×4 mm"),
        (create_affine(origin=(11, -20, 30)), 10, "origins or directions differ, by up to 1 mm"),
    ],
)
def test_mask_on_another_grid_is_named(tmp_path, affine, length, message):
    write_cases(tmp_path, "images/{}.nii", "masks/{}.nii")
    write_nifti(tmp_path / "masks/3.nii", create_scan(0)[1][:length], affine)
    with pytest.raises(UserError, match=f"images/3.nii and .*masks/3.nii are on different grids: their {message}"):
        load_dataset(tmp_path)


def test_case_directories_are_paired(tmp_path):
    write_cases(tmp_path, "case_{}/imaging.nii.gz", "case_{}/segmentation.nii.gz")
    assert list_names(load_dataset(tmp_path)) == [f"case_{index}/imaging.nii.gz" for index in range(5)]


def test_series_pair_with_nifti_masks(tmp_path):
    for index in range(4):
        voxels, mask = create_scan(index)
        write_series(tmp_path / f"images/p{index}/study/1.2.{index}", voxels, name="IM{}", series_number=index)
        write_nifti(tmp_path / f"masks/p{index}.nii.gz", mask, orientation=REORDERED)
    dataset = load_dataset(tmp_path)
    assert list_names(dataset) == [f"images/p{index}.dcm" for index in range(4)]
    assert dataset.intake.ct_channel_flags == (True,)
    assert_array_equal(dataset.train["mask"][0] == 2, dataset.train["input"][0][..., 0] > 100)
    (tmp_path / "images/p1/study/1.2.1/IM2").unlink()
    with pytest.raises(UserError, match=r"p1.*missing slice"):
        load_dataset(tmp_path)


def test_several_series_in_a_class_directory_are_split_by_patient(tmp_path):
    for index in range(12):
        directory, voxels = tmp_path / ("sick", "healthy")[index // 6], create_scan(index)[0][..., :2]
        write_series(
            directory, voxels, name=f"{index // 2}_{index}_{{}}", series_number=index, PatientID=f"{index // 2}"
        )
    dataset = load_dataset(tmp_path)
    assert dataset.class_names == ("healthy", "sick") and dataset.intake.size == (2, 8, 10)
    for examples in dataset.splits.values():
        assert len(examples["name"]) == 4 and len({name.split("_")[0] for name in examples["name"]}) == 2


def test_slices_with_png_masks_are_2d_examples(tmp_path):
    (tmp_path / "masks").mkdir()
    for index in range(3):
        voxels, mask = (array[..., 1:3] for array in create_scan(index))
        affine = create_affine(degrees=(0, 0, 90))
        paths = write_series(tmp_path / "images", voxels, affine, f"{index}_{{}}.dcm", index, Modality="MR")
        for path, slice_mask in zip(paths, mask.T, strict=True):
            Image.fromarray(slice_mask).save(tmp_path / f"masks/{path.stem}.png")
    for examples in load_dataset(tmp_path).splits.values():
        assert len({name.split("_")[0] for name in examples["name"]}) == 1
        assert_array_equal(examples["mask"][0] > 0, examples["input"][0][..., 0] > 0.5)


@pytest.mark.parametrize("file_type", ["nifti", "series", "slices"])
def test_table_names_volumes_or_slices(tmp_path, file_type):
    names = []
    for index in range(6):
        voxels = create_scan(index)[0][..., :2]
        if file_type == "nifti":
            write_nifti(tmp_path / f"scans/p{index}.nii.gz", voxels)
        else:
            paths = write_series(tmp_path / f"scans/p{index}", voxels, name=f"s{index}{{}}.dcm", series_number=index)
        names += [path.name for path in paths] if file_type == "slices" else [f"p{index}"]
    rows = [f"{name},{'ab'[index % 2]}" for index, name in enumerate(names)]
    (tmp_path / "labels.csv").write_text("\n".join(["file,label", *rows]))
    dataset = load_dataset(tmp_path, labels="labels.csv" if file_type == "slices" else None)
    assert (len(list_names(dataset)), dataset.intake.rank) == ((12, 2) if file_type == "slices" else (6, 3))


def test_directories_named_after_formats_are_not_classes(tmp_path):
    for index in range(3):
        write_nifti(tmp_path / f"nifti/{index}.nii.gz", create_scan(index)[0])
        write_series(tmp_path / f"DICOM/{index}", create_scan(index)[0], series_number=index)
    with pytest.raises(UserError, match="no labels or masks were found for its 6 input"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("subject", ["sub-0{}", "patient00{}"])
def test_nifti_files_of_a_subject_share_a_split(tmp_path, subject):
    for index in range(18):
        voxels, mask = create_scan(index)
        name = f"{subject.format(index // 3)}_frame{index % 3}.nii.gz"
        write_nifti(tmp_path / "imagesTr" / name, voxels)
        write_nifti(tmp_path / "labelsTr" / name, mask)
    splits = load_dataset(tmp_path).splits.values()
    assert [len({name.split("_")[0] for name in examples["name"]}) for examples in splits] == [4, 1, 1]
