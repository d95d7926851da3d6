"""A mock object store for fsspec. It has no directories, and cannot append, link, lock or rename.

Like gcsfs, it caches listings. Each object is a file in one flat directory, so that several processes can share them.
"""

import errno
import io
import os
import sys
import uuid
from pathlib import Path
from urllib.parse import quote, unquote

import fsspec

DIRECTORY_VARIABLE = "TEST_STORE"
URL = "az://store"  # epath supports this scheme, and its real client is not a dependency


def register_file_system():
    fsspec.register_implementation("az", MockBucket, clobber=True)


def _get_object_path(name):
    return Path(os.environ[DIRECTORY_VARIABLE], quote(name, safe=""))


class _Upload(io.BytesIO):
    def __init__(self, name):
        super().__init__()
        self._name = name

    def close(self):
        if not self.closed:
            contents = self.getvalue()
            super().close()
            sys.audit("store.put", self._name)
            if len(contents) > MockBucket.max_object_bytes:
                raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
            (temporary_path := _get_object_path(f".{uuid.uuid4()}")).write_bytes(contents)
            temporary_path.replace(_get_object_path(self._name))


class MockBucket(fsspec.AbstractFileSystem):
    protocol = "az"
    max_object_bytes = 2**40

    def ls(self, path, detail=True, **options):
        path = self._strip_protocol(path)
        entries = self.dircache.get(path)
        if entries is None:
            names = [unquote(file.name) for file in Path(os.environ[DIRECTORY_VARIABLE]).iterdir()]
            parts = [name.removeprefix(f"{path}/").partition("/") for name in names if name.startswith(f"{path}/")]
            kinds = {f"{path}/{first}": "directory" if rest else "file" for first, _, rest in parts}
            kinds |= {path: "file"} if path in names else {}
            entries = [{"name": name, "type": kind, "size": 0} for name, kind in kinds.items()]
        if not entries:
            raise FileNotFoundError(path)
        self.dircache[path] = entries
        return entries if detail else [entry["name"] for entry in entries]

    def info(self, path, **options):
        path = self._strip_protocol(path)
        return {"name": path, "type": "file" if path in self.ls(path, detail=False) else "directory", "size": 0}

    def _open(self, path, mode="rb", **options):
        assert mode in ("rb", "wb"), "a bucket cannot append"
        return _Upload(path) if mode == "wb" else io.BytesIO(_get_object_path(path).read_bytes())

    def rm(self, path, recursive=False, **options):
        path = self._strip_protocol(path)
        for name in (recursive and self.find(path)) or [path]:
            sys.audit("store.remove", name)
            _get_object_path(name).unlink()

    def mv(self, *paths, **options):
        raise AssertionError("a bucket cannot rename")

    def makedirs(self, *paths, **options):
        raise AssertionError("mkdir would create a bucket")

    mkdir = makedirs
