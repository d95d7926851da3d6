"""Tar and zip archives. Links and hidden members are skipped."""

import stat
import tarfile
import zipfile
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from cnf_jax.data.file import GIB, MIB, File, create_file_error, require_size, wrap_decode_errors

MAX_ARCHIVE_BYTES = 8 * GIB
MAX_MEMBER_BYTES = GIB
MAX_ENTRIES = 500_000


class _Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], IO[bytes] | None] | None  # None for directories and links
    is_directory: bool


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith((".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz"))


def is_hidden_file(name: str) -> bool:
    """Returns whether `name` is a hidden file or directory, such as the `._` metadata files of macOS."""
    return (name.startswith(".") and name != "..") or name == "__MACOSX"


def read_members(archive: Path, name_filter: Callable[[str], object], max_file_bytes: int) -> Iterator[File]:
    """Yields the files of `archive` whose lowercase name passes `name_filter`, in one pass."""
    for member_path, content in _read_contents(archive, name_filter, max_file_bytes):
        if content is not None:
            yield File(archive / member_path, content)


def extract_archive(archive: Path, output_directory: Path) -> Iterator[PurePosixPath]:
    """Extracts the regular files and directories into `output_directory`, and yields their relative paths."""
    root = output_directory.resolve()
    with closing(_read_contents(archive, lambda name: True, MAX_MEMBER_BYTES)) as members:
        for member_path, content in members:
            path = root / member_path
            if ".." in member_path.parts or not path.is_relative_to(root):  # no link is extracted, so none escapes
                cause = f"its member {member_path} is outside the extraction directory"
                raise create_file_error(archive, cause, "Recreate the archive without that member.")
            (path if content is None else path.parent).mkdir(parents=True, exist_ok=True)
            if content is not None:
                path.write_bytes(content)
            yield member_path


def _read_contents(
    archive: Path, name_filter: Callable[[str], object], max_file_bytes: int
) -> Generator[tuple[PurePosixPath, bytes | None], None, None]:
    """Yields each path and its content, or None for a directory. The caller's exceptions are not wrapped."""
    iterate_members = _iterate_zip_members if archive.suffix.lower() == ".zip" else _iterate_tar_members
    unpacked_bytes = 0
    with wrap_decode_errors(archive, "an archive"):
        for member_count, member in enumerate(iterate_members(archive), start=1):
            unpacked_bytes += member.size
            _require_limits(archive, member_count, unpacked_bytes)
            member_path = PurePosixPath(member.name.replace("\\", "/").lstrip("/"))
            if any(map(is_hidden_file, member_path.parts)):
                continue
            if member.is_directory:
                yield member_path, None
            elif member.open and name_filter(member_path.name.lower()):
                require_size(archive / member_path, member.size, max_file_bytes)
                if stream := member.open():
                    yield member_path, stream.read(member.size)


def _require_limits(archive: Path, member_count: int, unpacked_bytes: int) -> None:
    require_size(archive, unpacked_bytes, MAX_ARCHIVE_BYTES)
    if member_count > MAX_ENTRIES:
        raise create_file_error(archive, f"it has over {MAX_ENTRIES:,} members", "Check that it is the right file.")


def _iterate_zip_members(path: Path) -> Iterator[_Member]:
    with zipfile.ZipFile(path) as archive:
        _require_limits(path, len(archive.infolist()), sum(info.file_size for info in archive.infolist()))
        for info in archive.infolist():
            name = info.filename
            with suppress(UnicodeError):  # macOS and Linux write UTF-8 names without setting the UTF-8 flag
                name = name.encode("cp437").decode()
            is_file = not info.is_dir() and not stat.S_ISLNK(info.external_attr >> 16)
            yield _Member(name, info.file_size, partial(archive.open, info) if is_file else None, info.is_dir())


def _iterate_tar_members(path: Path) -> Iterator[_Member]:
    with tarfile.open(path) as archive:
        for info in archive:
            opener = partial(archive.extractfile, info) if info.isfile() else None
            yield _Member(info.name, info.size, opener, info.isdir())
        archive.fileobj.read(MIB)  # gzip checks its CRC only at the very end, past the tar's padding
