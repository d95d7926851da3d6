import pytest

from cnf_jax.data.custom.prediction_inputs import list_inputs
from tests.data.custom.helpers import get_column_by_name, load_custom, save_image, write_classes
from tests.data.files import create_random_bytes


def test_cyclic_and_ancestor_links_are_skipped(tmp_path):
    write_classes(tmp_path, {"data/a": 3, "data/b": 3, "other": 3})
    (tmp_path / "data/a/up").symlink_to(tmp_path)
    (tmp_path / "data/a/self").symlink_to("self")
    (tmp_path / "data/lost+found").mkdir()
    assert len(get_column_by_name(load_custom(tmp_path / "data"), "label")) == 6


def test_list_inputs_skips_hidden_files(tmp_path):
    for name in ("b/1.JPG", "a.png", ".hidden/c.png", "._a.png"):
        save_image(tmp_path / name, create_random_bytes(2, 2), format="PNG")
    inputs = list_inputs([tmp_path, tmp_path / "b/1.JPG"], pytest.fail)
    assert [name for _, name in inputs] == ["a.png", "b/1.JPG", "1.JPG"]
