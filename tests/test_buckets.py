"""Bucket access through the real gcsfs client, whose HTTP requests are mocked."""

import json

import numpy as np
import pytest
from etils.epath import backend
from gcsfs.core import GCSFileSystem

from cnf_jax.runtime import filesystem
from cnf_jax.training.checkpoints import Checkpoint, CheckpointStore, list_checkpoint_steps
from cnf_jax.training.workdir import read_json


class MockGcs(GCSFileSystem):
    """`replacements` contains the objects that another process uploads right after the first download request."""

    cachable = False

    def __init__(self):
        super().__init__(token="anon", endpoint_url="http://127.0.0.1:1")
        self.objects, self.replacements = {}, {}

    async def _call(self, method, path, *args, headers=None, prefix=None, delimiter=None, **options):
        if path == "b/{}/o":
            return self._list_prefix(prefix or "", delimiter)
        name = args[1] if args else next((key for key in self.objects if self.url(f"bucket/{key}") == path), None)
        if name not in self.objects:
            raise FileNotFoundError(name)
        if method == "DELETE":
            return self.objects.pop(name)
        if args:
            return self._describe_object(name)
        first, last = (headers or {}).get("Range", "bytes=0-").removeprefix("bytes=").split("-")
        contents = self.objects[name][int(first) : int(last) + 1 if last else None]
        self.objects |= self.replacements
        return {}, contents

    def _describe_object(self, name):
        return {"kind": "storage#object", "bucket": "bucket", "name": name, "size": str(len(self.objects[name]))}

    def _list_prefix(self, prefix, delimiter):
        names = sorted(name for name in self.objects if name.startswith(prefix))
        nested = {name for name in names if delimiter and delimiter in name.removeprefix(prefix)}
        prefixes = {f"{prefix}{name.removeprefix(prefix).partition('/')[0]}/" for name in nested}
        items = [self._describe_object(name) for name in names if name not in nested]
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(prefixes)}


@pytest.fixture
def gcs(monkeypatch):
    file_system, get_file_system = MockGcs(), backend.fsspec_backend._get_filesystem
    monkeypatch.setenv("EPATH_USE_TF", "0")
    monkeypatch.setattr(
        backend.fsspec_backend, "_get_filesystem", lambda name: file_system if name == "gcs" else get_file_system(name)
    )
    return file_system


def test_checkpoint_with_directory_placeholders_is_read_and_removed(gcs, tmp_path):
    arrays = {"kernel": np.arange(6, dtype=np.float32)}
    CheckpointStore(tmp_path / "7/saved_steps").save(Checkpoint(4, arrays, {"rows": []}))
    for path in tmp_path.rglob("*"):
        name = path.relative_to(tmp_path).as_posix()
        gcs.objects |= {f"{name}/": b""} if path.is_dir() else {name: path.read_bytes()}
    gcs.objects |= {"7/saved_steps/4/commit_success.txt": b"", "7/saved_steps/9/": b"", "7/saved_steps/4/empty/": b""}

    workdir = filesystem.as_location("gs://bucket/7")
    assert filesystem.list_children(workdir) == [workdir / "saved_steps"]
    assert not filesystem.list_children(workdir / "saved_steps/9")
    assert not filesystem.list_children(workdir / "absent") and filesystem.list_children(workdir.parent) == [workdir]
    assert list_checkpoint_steps(workdir / "saved_steps") == [4]
    np.testing.assert_array_equal(CheckpointStore(workdir / "saved_steps").read(4).arrays["kernel"], arrays["kernel"])
    for step in ("4", "9"):
        filesystem.remove_directory(workdir / "saved_steps" / step)
    assert set(gcs.objects) == {"7/", "7/saved_steps/"}


def test_large_object_replaced_during_download_is_read_as_one_version(gcs, tmp_path):
    original = b"a" * 3 * gcs.MIN_CHUNK_SIZE_FOR_CONCURRENCY
    gcs.objects, gcs.replacements = {"model": original}, {"model": b"b" * len(original)}
    filesystem.copy_path(filesystem.as_location("gs://bucket/model"), tmp_path / "model")
    assert (tmp_path / "model").read_bytes().count(b"a") == len(original)


def test_object_that_grows_after_its_size_was_read_is_not_truncated(gcs, monkeypatch):
    gcs.objects = {"result.json": json.dumps({"steps": 1000}).encode()}
    stale_description = gcs._describe_object("result.json") | {"size": "5"}
    monkeypatch.setattr(gcs, "_describe_object", lambda name: stale_description)
    assert read_json(filesystem.as_location("gs://bucket/result.json")) == {"steps": 1000}
