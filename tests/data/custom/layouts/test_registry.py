import io
import json
import stat
import tarfile
import zipfile

import pytest

from cnf_jax.data.custom.layouts import registry
from cnf_jax.data.custom.layouts.base import Layout, Match
from cnf_jax.data.custom.manifest import Entry, Manifest
from cnf_jax.data.formats import archive
from cnf_jax.errors import UserError
from tests.data.custom.helpers import (
    assert_datasets_equal,
    get_labels_by_name,
    load_custom,
    save_image,
    write_classes,
    write_table,
)
from tests.data.files import create_random_bytes, pack_directory


@pytest.mark.parametrize("name", ["data.zip", "data.tar.gz"])
def test_archive_loads_like_its_directory(tmp_path, name, monkeypatch):
    write_classes(tmp_path / "directory", {"é": 4, "b": 4})
    parent = pack_directory(tmp_path / "directory", tmp_path / "packed" / name)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="the limit is"):
        patch.setattr(archive, "MAX_ARCHIVE_BYTES", 1000)
        load_custom(parent)
    assert_datasets_equal(load_custom(tmp_path / "directory"), load_custom(parent / name))
    assert load_custom(parent).class_names == ("b", "é")


def test_archive_members_cannot_escape_the_cache_directory(tmp_path, cache_directory):
    with zipfile.ZipFile(tmp_path / "up.zip", "w") as archive_file:
        archive_file.writestr("a/../../../up.png", b"x")
    with tarfile.open(tmp_path / "link.tar", "w") as archive_file:
        link = tarfile.TarInfo("a")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        archive_file.addfile(link)
        for name in ("a/linked.png", str(tmp_path / "absolute.png")):
            archive_file.addfile(tarfile.TarInfo(name), io.BytesIO())
    with pytest.raises(UserError, match="outside the extraction directory"):
        load_custom(tmp_path / "up.zip")
    with pytest.raises(UserError, match="it is empty"):
        load_custom(tmp_path / "link.tar")
    assert not [*tmp_path.rglob("*.png"), *cache_directory.rglob("up.png")]


def test_zip_links_and_preview_images_are_skipped(tmp_path):
    write_classes(tmp_path / "directory", {"a": 3, "b": 3})
    parent = pack_directory(tmp_path / "directory", tmp_path / "packed/data.zip")
    with zipfile.ZipFile(parent / "data.zip", "a") as archive_file:
        link = zipfile.ZipInfo(next(name for name in archive_file.namelist() if name.endswith(".png")) + ".png")
        link.external_attr = stat.S_IFLNK << 16
        archive_file.writestr(link, "0.png")
    save_image(parent / "preview.png", create_random_bytes(4, 4))
    assert_datasets_equal(load_custom(tmp_path / "directory"), load_custom(parent))


def test_table_that_contradicts_class_directories_is_rejected(tmp_path):
    names = write_classes(tmp_path, {"a": 4, "b": 4})
    (tmp_path / "predictions.csv").write_text(
        "\n".join(["file,label", *(f"{name},{int(name[2]) % 2}" for name in names)])
    )
    with pytest.raises(UserError, match="labels differ from the directories"):
        load_custom(tmp_path)
    assert load_custom(tmp_path, labels="folders").class_names == ("a", "b")
    assert load_custom(tmp_path, labels="predictions.csv").class_names == ("0", "1")


def test_unmatched_directory_error_lists_its_contents(tmp_path):
    save_image(tmp_path / "cover.png", create_random_bytes(4, 4))
    (tmp_path / "meta").mkdir()
    for name in ("meta/1.xml", "meta/2.xml", "notes.csv"):
        (tmp_path / name).write_text("a,b")
    with pytest.raises(UserError, match="matches no layout") as exception_info:
        load_custom(tmp_path)
    for phrase in ("one directory per class", "2 .xml, 1 .png, 1 .csv", "directories: meta", "tables: notes.csv"):
        assert phrase in str(exception_info.value)


def test_conflict_error_lists_the_layouts_and_their_keys(tmp_path):
    write_table(tmp_path, ("x", "y") * 4, image_directories=("a", "b"))
    with pytest.raises(UserError, match="matches 2 layouts") as exception_info:
        load_custom(tmp_path)
    for phrase in ("data.labels=labels.csv", "data.labels=folders", "8 .png", "directories: a, b"):
        assert phrase in str(exception_info.value)


def test_new_layout_needs_only_a_list_entry(tmp_path, monkeypatch):
    def match_source(source):
        return Match("labels.json", "data.labels=labels.json") if "labels.json" in source.file_index.files else None

    def build_manifest(source):
        labels = json.loads((source.file_index.root / "labels.json").read_text())
        return Manifest([Entry(name, source.file_index.get_path(name), label) for name, label in labels.items()])

    expected = dict(zip(write_classes(tmp_path, {"a": 3, "b": 3}), "xyxyxy", strict=True))
    (tmp_path / "labels.json").write_text(json.dumps(expected))
    layout = Layout("a JSON file of labels", ("classification",), match_source, build_manifest)
    monkeypatch.setattr(registry, "LAYOUTS", [layout, *registry.LAYOUTS])
    assert get_labels_by_name(load_custom(tmp_path)) == expected
