"""Search for the files of a data set in a directory, its subdirectories and its archives."""

import hashlib
import os
import re
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from pathlib import Path, PurePath

from cnf_jax.data.file import File, read_bytes, require_size, wrap_decode_errors
from cnf_jax.data.formats.archive import MAX_ARCHIVE_BYTES, MAX_ENTRIES, is_archive, is_hidden_file, read_members
from cnf_jax.errors import UserError

_MAX_DEPTH = 4


class DatasetDirectory:
    """The files under `root` whose lowercase names match one of `patterns`, which has one pattern per kind of file.

    The search covers `root`, then its subdirectories, then archives, and stops when every pattern has a match.
    `root` may also be a single file or archive. A file larger than `max_file_bytes` is rejected.
    """

    def __init__(self, root: Path, patterns: Sequence[str], max_file_bytes: int) -> None:
        self.root, self._patterns, self._max_file_bytes = root, patterns, max_file_bytes
        self._match_name = re.compile("|".join(patterns)).fullmatch
        with wrap_decode_errors(root, "a directory"):
            if not root.exists():
                raise UserError(f"data.dir does not exist: {root}. Set it to the directory of the data set.")
            if not os.access(root, os.R_OK):
                raise PermissionError
            paths = list(_walk_files(root, max_depth=0)) if root.is_dir() else [root]
            if root.is_dir() and not self._matches_all_patterns(paths):
                paths = list(_walk_files(root, _MAX_DEPTH))
        self._unpacked_files = [path for path in paths if self._match_name(path.name.lower())]
        self._archives = [] if self._matches_all_patterns(self._unpacked_files) else list(filter(is_archive, paths))

    def read_files(self, name_filter: Callable[[str], object] = lambda name: True) -> Iterator[File]:
        """Yields the files whose name passes `name_filter`, in one pass over each archive. Names may repeat."""
        for path in self._unpacked_files:
            if name_filter(path.name.lower()):
                yield File(path, read_bytes(path, self._max_file_bytes))
        for path in self._archives:
            yield from read_members(
                path, lambda name: self._match_name(name) and name_filter(name), self._max_file_bytes
            )

    def read_unique_files(self, name_filter: Callable[[str], object] = lambda name: True) -> Iterator[File]:
        """Yields one file per name. Raises a `UserError` if two files have the same name and different content."""
        seen: dict[str, tuple[PurePath, int]] = {}
        for file in self.read_files(name_filter):
            if file.name not in seen:
                seen[file.name] = file.path, hash(file.content)
                yield file
            elif seen[file.name][1] != hash(file.content):
                raise create_ambiguity_error(seen[file.name][0], file.path)

    def compute_fingerprint(self) -> str:
        """Hashes the names and the content of the files and archives. Sizes and timestamps would miss some changes."""
        digest = hashlib.sha256()
        for path in self._unpacked_files + self._archives:
            with wrap_decode_errors(path, "a file"), path.open("rb") as stream:
                require_size(path, path.stat().st_size, MAX_ARCHIVE_BYTES if is_archive(path) else self._max_file_bytes)
                digest.update(os.fsencode(path.name) + b"\0" + hashlib.file_digest(stream, "sha256").digest())
        return digest.hexdigest()[:24]

    def require_files(self, names: Iterable[str], found_names: Container[str], expected: str) -> None:
        for name in names:
            if name.lower() not in found_names:
                raise self.create_missing_error(name, expected)

    def create_missing_error(self, missing: str, expected: str) -> UserError:
        return UserError(f"Found no {missing} in {self.root}. data.dir must contain {expected}, packed or unpacked.")

    def _matches_all_patterns(self, paths: Sequence[Path]) -> bool:
        return all(any(re.fullmatch(pattern, path.name.lower()) for path in paths) for pattern in self._patterns)


def create_ambiguity_error(first: PurePath, second: PurePath) -> UserError:
    return UserError(
        f"data.dir is ambiguous: it contains both {first} and {second}, which differ. "
        "Set it to a directory with the files of only one data set."
    )


def _walk_files(root: Path, max_depth: int) -> Iterator[Path]:
    """Yields the files up to `max_depth` levels below `root`, sorted. The limit also terminates symlink cycles."""
    entry_count = 0
    for parent, subdirectories, names in os.walk(root, followlinks=True):
        entry_count += len(subdirectories) + len(names)
        if entry_count > MAX_ENTRIES:
            raise UserError(f"{root} has over {MAX_ENTRIES:,} entries. Set data.dir to the directory of the data set.")
        descend = len(Path(parent).relative_to(root).parts) < max_depth
        subdirectories[:] = sorted(name for name in subdirectories if descend and not is_hidden_file(name))
        paths = (Path(parent, name) for name in sorted(names) if not is_hidden_file(name))
        yield from filter(os.path.isfile, paths)
