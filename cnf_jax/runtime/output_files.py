"""Writes output files. An existing file is replaced atomically, and only if it is an unmodified earlier output."""

import contextlib
import csv
import hashlib
import json
import os
import secrets
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from cnf_jax.errors import UserError
from cnf_jax.runtime.filesystem import format_first_line

OUTPUT_RECORD_FILE = ".cnf_jax_outputs"


class OutputDirectory:
    """Writes files under `directory`, and records their names and checksums in its hidden file `record_name`."""

    def __init__(self, directory: Path, record_name: str = OUTPUT_RECORD_FILE) -> None:
        self._directory, self._record_path = directory, directory / record_name
        self._checksums: dict[Path, set[str]] = defaultdict(set)
        for line in self._record_path.read_bytes().splitlines() if self._record_path.is_file() else ():
            with contextlib.suppress(ValueError, TypeError):  # skips a blank or truncated line
                name, checksum = json.loads(line)
                self._checksums[(directory / name).resolve()].add(checksum)

    def is_recorded(self, path: Path) -> bool:
        return path.resolve() in self._checksums

    def require_replaceable(self, *paths: Path) -> None:
        """Raises `UserError` if a path holds content that was not written through `replace_files`."""
        for path in paths:
            if not path.exists() or (path.is_file() and not path.stat().st_size):
                continue
            if path.is_dir() or _compute_checksum(path) not in self._checksums.get(path.resolve(), ()):
                cause = "has changed since it was written" if self.is_recorded(path) else "is not a recorded output"
                raise UserError(f"{path} exists, and {cause}. Move or delete it, or choose another output path.")

    @contextlib.contextmanager
    def replace_files(self, *paths: Path) -> Iterator[list[Path]]:
        """Yields a temporary path for each of `paths`. They replace `paths` only if the block writes them all."""
        self.require_replaceable(*paths)
        targets = [path.resolve() for path in paths]  # a symbolic link stays a link
        temporary_paths = [
            target.with_name(f".partial_{secrets.token_hex(8)}{path.suffix}")
            for path, target in zip(paths, targets, strict=True)
        ]
        try:
            for target in targets:
                target.parent.mkdir(parents=True, exist_ok=True)
            yield temporary_paths
            self.require_replaceable(*paths)  # the user may have edited one while the block ran
            for path, temporary_path in zip(paths, temporary_paths, strict=True):
                with temporary_path.open("rb+") as file:
                    os.fsync(file.fileno())
                self._record_checksum(path, _compute_checksum(temporary_path))
            for target, temporary_path in zip(targets, temporary_paths, strict=True):
                if target.exists():
                    shutil.copymode(target, temporary_path)
                temporary_path.replace(target)
        except OSError as error:
            path = paths[0] if len(paths) == 1 else self._directory
            cause = format_first_line(error)
            raise UserError(f"Cannot write {path}: {cause}. Check the free space and the permissions.") from error
        finally:
            for temporary_path in filter(Path.exists, temporary_paths):
                temporary_path.unlink()

    def _record_checksum(self, path: Path, checksum: str) -> None:
        """Appends `checksum` for `path`. Earlier ones stay valid, in case the process is killed before the rename."""
        if checksum not in self._checksums[path.resolve()]:
            with self._record_path.open("a") as record:  # the leading newline ends a truncated line
                record.write("\n" + json.dumps([path.relative_to(self._directory).as_posix(), checksum]))
            self._checksums[path.resolve()].add(checksum)


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_rows(file: TextIO, rows: Iterable[Iterable[Any]]) -> None:
    csv.writer(file, lineterminator="\n").writerows(map(escape_cell, row) for row in rows)


def open_csv_file(path: Path) -> TextIO:
    return path.open("w", encoding="utf-8", errors="surrogateescape", newline="")


def escape_cell(value: Any) -> Any:
    """Prefixes `value` with an apostrophe if it is a string that a spreadsheet would evaluate as a formula.

    >>> escape_cell("=1+1"), escape_cell("cat"), escape_cell(-1)
    ("'=1+1", 'cat', -1)
    """
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
