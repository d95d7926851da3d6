"""File operations on a disk or in a bucket. A bucket has no append, link, lock or rename, but has atomic writes."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from etils import epath
from etils.epath import backend

from cnf_jax.errors import UserError

Location: TypeAlias = Path | epath.Path

_BUCKET_URL_PATTERN = re.compile(r"(gs|s3|az):/+(?=[^/])")  # pathlib collapses the two slashes into one
_SINGLE_REQUEST_OPTIONS = {"gs": {"concurrency": 1}, "s3": {"max_concurrency": 1}}  # of `cat_file`, by scheme
_NO_SPACE_MESSAGES = tuple(map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)))


def as_path(path: str | os.PathLike[str]) -> Path:
    """Expands `~` in `path` as a shell does. `~name` of an unknown user is kept, where `Path.expanduser` raises."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def as_location(path: str | os.PathLike[str]) -> Location:
    """Returns `path` as an `epath.Path` if it is a bucket URL, and otherwise as a `pathlib.Path`."""
    text = os.fspath(path)
    if not _BUCKET_URL_PATTERN.match(text):
        if "://" in text or not text:
            raise UserError(f"{text!r} is neither a local path nor a bucket URL such as gs://BUCKET/DIRECTORY.")
        return as_path(text)
    location = epath.Path(_BUCKET_URL_PATTERN.sub(r"\1://", text, count=1))
    with wrap_storage_errors(f"Cannot use {location}"):
        listing_cache = backend.fsspec_backend.fs(location).dircache
    listing_cache.use_listings_cache = False  # a cached listing would hide the writes of other machines
    listing_cache.clear()
    return location


def is_in_bucket(path: Location) -> bool:
    return "://" in os.fspath(path)


def list_children(directory: Location) -> list[Location]:
    """Returns the entries of `directory`, or [] if it does not exist. An unreachable bucket raises an error."""
    try:
        if not is_in_bucket(directory):
            return [*directory.iterdir()]
        # A console or a FUSE mount creates a placeholder object `directory/`, which the listing includes.
        prefix = os.fspath(directory).partition("://")[2].rstrip("/")
        listing = backend.fsspec_backend.fs(directory).ls(os.fspath(directory), detail=False)
        names = (name.rstrip("/") for name in listing)
        return [directory / name.rpartition("/")[2] for name in dict.fromkeys(names) if name != prefix]
    except (FileNotFoundError, NotADirectoryError):
        return []


def create_directory(directory: Location) -> None:
    if not is_in_bucket(directory):  # in a bucket, a directory is only a prefix of object names
        directory.mkdir(parents=True, exist_ok=True)


def read_bytes(path: Location) -> bytes:
    """Reads `path` in one request. A file object reads ranges, between which the object may be replaced."""
    if not is_in_bucket(path):
        return path.read_bytes()
    url = os.fspath(path)
    return backend.fsspec_backend.fs(url).cat_file(url, **_SINGLE_REQUEST_OPTIONS.get(url.partition(":")[0], {}))


def write_atomically(path: Location, contents: bytes) -> None:
    """Writes `contents` to `path`. If the process is killed, `path` has either its old or its new contents."""
    with wrap_storage_errors(f"Cannot write {path}"):
        if is_in_bucket(path):
            path.write_bytes(contents)
            return
        temporary_path = Path(path).with_name(f".{path.name}.partial")
        try:
            with temporary_path.open("wb") as file:
                file.write(contents)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def copy_path(source: Location, target: Location) -> None:
    """Copies the file or directory `source` to `target`. Either may be in a bucket."""
    if source.is_dir():
        for child in list_children(source):
            copy_path(child, target / child.name)
        return
    create_directory(target.parent)
    target.write_bytes(read_bytes(source))


def remove_directory(directory: Location) -> None:
    epath.Path(directory).rmtree(missing_ok=True)


@contextlib.contextmanager
def wrap_storage_errors(prefix: str, advice: str = "") -> Iterator[None]:
    """Converts any exception to a `UserError` that starts with `prefix`. Storage libraries raise many types."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if cause := next((text for text in _NO_SPACE_MESSAGES if text in str(error)), None):
            raise UserError(f"{prefix}: {cause}. {advice}Free some space, and run the same command again.") from error
        fix = "Install it." if isinstance(error, ImportError) else "Check the path and its permissions."
        raise UserError(f"{prefix}: {format_first_line(error)}. {advice}{fix}") from error


def format_first_line(error: Exception) -> str:
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return str(text).partition("\n")[0][:200].rstrip(".")


@contextlib.contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Holds the lock at `path`. On a file system without `flock`, the existence of `PATH.soft` is the lock."""
    from filelock import FileLock, SoftFileLock

    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path))
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            stack.enter_context(SoftFileLock(f"{path}.soft"))
        yield
