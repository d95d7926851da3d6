import pytest

from cnf_jax.data.custom.prediction_inputs import list_inputs
from cnf_jax.data.formats.registry import decode_example
from cnf_jax.errors import UserError
from tests.data.custom.helpers import create_masks, load_custom, write_classes, write_pairs


def write_placeholders(directory, suffix, content=b"content"):
    directory.mkdir(exist_ok=True)
    for index in range(4):
        (directory / f"{index}{suffix}").write_bytes(content)


@pytest.mark.parametrize(
    "suffix, name", [(".nrrd", "NRRD"), (".img", "two-file NIfTI"), (".CR2", "camera raw"), (".mp4", "video")]
)
@pytest.mark.parametrize("supported_classes", [(), ("a",), ("a", "b")])
def test_class_directories_are_named_by_format(tmp_path, suffix, name, supported_classes):
    write_classes(tmp_path, dict.fromkeys(supported_classes, 4))
    for class_name in {"a", "b", "c"}.difference(supported_classes):
        write_placeholders(tmp_path / class_name, suffix)
    with pytest.raises(UserError, match=f"{name} is not supported") as exception_info:
        load_custom(tmp_path)
    assert "is empty" not in str(exception_info.value)


@pytest.mark.parametrize("directories", [["images"], ["masks"], ["images", "masks"]])
def test_images_and_masks_are_named_by_format(tmp_path, directories):
    write_pairs(tmp_path, create_masks(4))
    for directory in directories:
        for path in list((tmp_path / directory).iterdir()):
            path.rename(path.with_suffix(".mha"))
    with pytest.raises(UserError, match="MetaImage is not supported"):
        load_custom(tmp_path)


def test_prediction_inputs_are_named_by_format(tmp_path):
    write_placeholders(tmp_path, ".h5")
    errors = []
    with pytest.raises(UserError, match=r"HDF5 is not supported: 4 file"):
        list_inputs([tmp_path], errors.append)
    assert "0.h5: HDF5 is not supported" in str(errors[0])


@pytest.mark.parametrize(
    "file_name, content, name",
    [
        ("a.mp3", b"\0\0\0\x1cftypM4A \0\0\0\0", "AAC audio"),
        ("a.wav", b"\x1a\x45\xdf\xa3\x9f\x42", "video"),
        ("a.jpg", b"%PDF-1.7\n", "PDF"),
        ("a.png", b'<?xml version="1.0"?>\n<svg/>', "SVG"),
        ("a.tif", b"ZISRAWFILE\0\0", "Zeiss CZI"),
        ("a.npy", b"\x89HDF\r\n\x1a\n", "HDF5"),
        ("a", b"NRRD0004\n", "NRRD"),
    ],
)
def test_misnamed_file_is_named_by_content(tmp_path, file_name, content, name):
    (tmp_path / file_name).write_bytes(content + bytes(100))
    with pytest.raises(UserError, match=f"its content is {name}, which is not supported"):
        decode_example(tmp_path / file_name, None)
