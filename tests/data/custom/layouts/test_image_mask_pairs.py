import pytest
import tifffile
from numpy.testing import assert_array_equal

from cnf_jax.errors import UserError
from tests.data.custom.helpers import create_masks, get_column_by_name, load_custom, save_image, write_pairs
from tests.data.files import create_random_bytes


def test_volumes_are_paired_in_split_directories(tmp_path):
    mask = create_masks(6)
    for index, split in enumerate(["train"] * 3 + ["test"]):
        for role, array in {"images": create_random_bytes(*mask.shape, seed=index), "masks": mask}.items():
            (tmp_path / role / split).mkdir(parents=True, exist_ok=True)
            tifffile.imwrite(tmp_path / role / split / f"{index}.tif", array)
    dataset = load_custom(tmp_path)
    assert dataset.test["name"].tolist() == ["images/test/3.tif"]
    dataset.intake.write_mask(path := tmp_path / f"out{dataset.intake.mask_suffix}", dataset.test["mask"][0])
    assert_array_equal(tifffile.imread(path), mask, strict=True)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/img_{}.png", "masks/mask_{}.png"),
        ("images/cell{}.png", "masks/mask{}.png"),
        ("frames/day_frame_{}.png", "binary_masks/day_mask_{}.png"),
        ("img_{}.png", "Mask_{}.png"),
        ("case{}/image.png", "case{}/mask.png"),
    ],
)
def test_pairs_may_differ_in_role_words(tmp_path, image, mask):
    masks = create_masks(11)
    for index, pixels in enumerate(masks):
        save_image(tmp_path / image.format(index), create_random_bytes(24, 24, seed=index))
        save_image(tmp_path / mask.format(index), pixels)
    actual = get_column_by_name(load_custom(tmp_path), "mask")
    assert_array_equal([actual[image.format(index)] for index in range(11)], masks)


def test_mask_matching_two_images_is_rejected(tmp_path):
    write_pairs(tmp_path, create_masks(3))
    for name in ("images/cat_7.png", "images/dog_7.png", "masks/mask_7.png"):
        save_image(tmp_path / name, create_masks(1)[0])
    with pytest.raises(UserError, match=r"mask_7.png matches images/cat_7.png, images/dog_7.png"):
        load_custom(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ("face/face_{}", "mask/mask_{}"),
        ("face/{}", "mask/mask_{}"),
        ("bare/img_{}", "with_mask/mask_{}"),
        ("ash/img_{}", "oak/img_{}", "oak/label_{}", "yew/img_{}"),
    ],
)
def test_photographs_with_mask_words_remain_classes(tmp_path, names):
    for index, name in enumerate(name.format(index) for name in names for index in range(3)):
        save_image(tmp_path / f"{name}.png", create_random_bytes(6, 8, seed=index))
    assert set(load_custom(tmp_path).class_names) == {name.split("/")[0] for name in names}


@pytest.mark.parametrize("options", [{"task": "classification"}, {"labels": "folders"}])
@pytest.mark.parametrize("names", [("ford/img_", "ford/gt_", "opel/img_", "opel/gt_"), ("tile/", "mask/mask_")])
def test_config_selects_classification_for_paired_names(tmp_path, names, options):
    files = [f"{name}{index}.png" for name in names for index in range(4)]
    for index, name in enumerate(files):
        save_image(tmp_path / name, create_random_bytes(6, 8, seed=index))
    assert set(get_column_by_name(load_custom(tmp_path, **options), "label")) == set(files)


@pytest.mark.parametrize("directory", ["masks", "GT", "binary_masks"])
def test_unpaired_masks_are_not_a_class(tmp_path, directory):
    for index, pixels in enumerate(create_masks(6)):
        save_image(tmp_path / f"cells/cell_{index}.png", create_random_bytes(24, 24, seed=index))
        save_image(tmp_path / f"{directory}/mask_{index}.png", pixels)
    with pytest.raises(UserError, match=f"{directory} seems to contain masks"):
        load_custom(tmp_path)
    assert set(load_custom(tmp_path, task="classification").class_names) == {"cells", directory}


@pytest.mark.parametrize(
    ("images", "masks"), [("frames", "masks"), ("train", "train_masks"), ("images", "binary_masks")]
)
def test_hinted_directory_names_are_paired(tmp_path, images, masks):
    write_pairs(tmp_path, create_masks(4))
    (tmp_path / "images").rename(tmp_path / images)
    (tmp_path / "masks").rename(tmp_path / masks)
    assert_array_equal(get_column_by_name(load_custom(tmp_path), "mask")[f"{images}/2.png"], create_masks(4)[2])
    assert set(load_custom(tmp_path, task="classification").class_names) == {images, masks}
