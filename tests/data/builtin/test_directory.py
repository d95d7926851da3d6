import gzip
import io
import tarfile

import pytest

from cnf_jax.data.builtin.directory import DatasetDirectory
from cnf_jax.data.file import GIB, MIB
from cnf_jax.errors import UserError


def read_texts(root):
    return {file.name: file.content for file in DatasetDirectory(root, [r".*\.txt"], MIB).read_unique_files()}


def create_tar_header(name, **fields):
    info = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(info, field, value)
    return info


def write_tar(path, members):
    with tarfile.open(path, "w:gz", compresslevel=0) as archive:
        for name, content in members.items():
            archive.addfile(create_tar_header(name, size=len(content)), io.BytesIO(content))
        archive.addfile(create_tar_header("link.txt", type=tarfile.SYMTYPE, linkname="elsewhere"))
    return path


def test_archives_are_never_extracted(tmp_path):
    (tmp_path / "data").mkdir()
    members = {"../a.txt": b"a", f"{tmp_path}/b.txt": b"b", "./._a.txt": b"metadata", "__MACOSX/c.txt": b"metadata"}
    archive = write_tar(tmp_path / "data" / "all.tgz", members)
    assert read_texts(archive.parent) == {"a.txt": b"a", "b.txt": b"b"}
    assert set(tmp_path.rglob("*")) == {archive.parent, archive}


def test_files_with_the_same_name_must_be_identical(tmp_path):
    assert read_texts(write_tar(tmp_path / "same.tgz", {"x/a.txt": b"a", "y/A.TXT": b"a"})) == {"a.txt": b"a"}
    with pytest.raises(UserError, match="ambiguous"):
        read_texts(write_tar(tmp_path / "other.tgz", {"x/a.txt": b"a", "y/a.txt": b"b"}))


@pytest.mark.parametrize(
    "corrupt", [lambda data: data[:600], lambda data: data.replace(b"words", b"wards"), lambda data: b"<html>"]
)
def test_corrupt_archive_error_has_its_path(tmp_path, corrupt):
    archive = write_tar(tmp_path / "all.tgz", {"a.txt": b"words" * 100})
    archive.write_bytes(corrupt(archive.read_bytes()))
    with pytest.raises(UserError, match=r"all\.tgz: it is damaged"):
        read_texts(tmp_path)


@pytest.mark.parametrize(("name", "size", "limit"), [("a.txt", 2 * MIB, "1 MiB"), ("unmatched", 9 * GIB, "8,192 MiB")])
def test_oversized_member_is_rejected_by_its_header(tmp_path, name, size, limit):
    (tmp_path / "oversized.tgz").write_bytes(gzip.compress(create_tar_header(name, size=size).tobuf()))
    with pytest.raises(UserError, match=f"limit is {limit}"):
        read_texts(tmp_path)


def test_oversized_file_is_rejected(tmp_path):
    (tmp_path / "a.txt").write_bytes(bytes(MIB + 1))
    with pytest.raises(UserError, match="limit is 1 MiB"):
        read_texts(tmp_path)


def test_symlinks_are_followed_and_cycles_terminate(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "real" / "a.txt").write_bytes(b"a")
    (tmp_path / "real" / "loop").symlink_to(tmp_path)
    (tmp_path / "broken.txt").symlink_to("nowhere")
    assert read_texts(tmp_path) == {"a.txt": b"a"}
