import pytest

from cnf_jax.data.custom import split_lists
from cnf_jax.data.custom.file_index import index_directory
from cnf_jax.errors import UserError

IMAGE_NAMES = ["train/a b.1.jpg", "train/c.jpg", "val/d.jpg"]


def read_lists(root, text, encoding="utf-8"):
    (root / "Train.txt").write_text(text, encoding)
    (root / "val.txt").write_text("d")
    (root / "test.txt").write_text("")
    return split_lists.read_split_lists(index_directory(root), IMAGE_NAMES, "Segmentation")


@pytest.mark.parametrize(
    "line",
    [
        "a b.1",
        "A B.1.JPG",
        "/SegNet/CamVid/train/a b.1.png /SegNet/CamVid/trainannot/a b.1.png",
        '"/train/a b.1.jpg" "trainannot/a b.1.png"',
        r"C:\data\train\a b.1.jpg",
    ],
)
def test_lines_name_images(tmp_path, line):
    listed = read_lists(tmp_path, f"# ids\r\n\r\n{line} \r\n", "utf-8-sig")
    assert listed == ({IMAGE_NAMES[0]: "train", IMAGE_NAMES[2]: "validation"}, [], [], [])


def test_image_in_another_directory_is_missing(tmp_path):
    (error,) = read_lists(tmp_path, "/data/train/c.png\n/data/train/d.png").errors
    assert "line 2, lists '/data/train/d.png'" in error


def test_size_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(split_lists, "MAX_LIST_BYTES", 4)
    with pytest.raises(UserError, match="the limit"):
        read_lists(tmp_path, "c\n" * 3)
