"""Lists the files in a directory tree, without hidden files, system files, workdirs and cyclic symbolic links."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cnf_jax.data.file import wrap_decode_errors
from cnf_jax.data.formats.archive import is_hidden_file
from cnf_jax.data.formats.unsupported import describe_unsupported_files
from cnf_jax.errors import UserError

MAX_FILES = 2_000_000
MAX_PREVIEW_FILES = 9  # more media files than this next to an archive or a table are the data itself
_SYSTEM_NAMES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"}
_SYSTEM_NAMES |= {"@eadir", "$recycle.bin", "system volume information", "lost+found", "__pycache__"}


class FileIndex(NamedTuple):
    """The sorted paths of the files and directories below `root`, relative to it and with forward slashes."""

    root: Path
    files: list[str]
    directories: list[str]

    def get_path(self, name: str) -> str:
        return os.path.join(self.root, name)  # noqa: PTH118 (a Path for each of 100,000 files is slow)

    def find_by_suffix(self, *suffixes: str) -> list[str]:
        return [name for name in self.files if name.lower().endswith(suffixes)]

    def describe_unsupported_files(self) -> list[str]:
        """Returns a message for each well-known format among `files` that has no reader."""
        return describe_unsupported_files(self.files)


def index_directory(root: Path) -> FileIndex:
    files: list[str] = []
    directories: list[str] = []
    for name, is_directory in _walk_directory(root, "", frozenset()):
        (directories if is_directory else files).append(name)
        if len(files) + len(directories) > MAX_FILES:
            raise UserError(f"{root} contains more than the limit of {MAX_FILES:,} files. Use a subdirectory.")
    return _remove_workdirs(FileIndex(root, sorted(files), sorted(directories)))


def _remove_workdirs(file_index: FileIndex) -> FileIndex:
    """Removes the workdirs of runs, whose plots would otherwise be read as a class."""
    config_directories = {name.removesuffix("config.json") for name in file_index.find_by_suffix("/config.json")}
    workdirs = tuple(
        config_directories & {name.removesuffix("data.json") for name in file_index.find_by_suffix("/data.json")}
    )
    files = [name for name in file_index.files if not name.startswith(workdirs)]
    directories = [
        name
        for name in file_index.directories
        if not f"{name}/".startswith(workdirs) and not any(workdir.startswith(f"{name}/") for workdir in workdirs)
    ]
    return FileIndex(file_index.root, files, directories)


def _walk_directory(directory: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[tuple[str, bool]]:
    with wrap_decode_errors(directory, "a directory"), os.scandir(directory) as scan:
        entries = [
            entry for entry in scan if not is_hidden_file(entry.name) and entry.name.lower() not in _SYSTEM_NAMES
        ]
    ancestors |= {real_path := directory.resolve(), *real_path.parents}
    for entry in entries:
        if entry.is_symlink() and not os.path.exists(entry):  # noqa: PTH110 (reading the broken link reports it)
            yield prefix + entry.name, False
        elif entry.is_dir():
            if Path(entry).resolve() not in ancestors:
                yield prefix + entry.name, True
                yield from _walk_directory(Path(entry), f"{prefix}{entry.name}/", ancestors)
        elif entry.is_file():
            yield prefix + entry.name, False
