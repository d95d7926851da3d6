"""Reading a data file into memory, and the errors that report a file's path."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from cnf_jax.errors import UserError

MIB = 1 << 20
GIB = 1 << 30


@dataclass(frozen=True)
class File:
    """The content of a file. `path` is used only for names and messages, since it may point into an archive."""

    path: PurePath
    content: bytes = field(repr=False)

    @property
    def name(self) -> str:
        return self.path.name.lower()


def read_bytes(path: str | Path, max_bytes: int = GIB) -> bytes:
    with wrap_decode_errors(path, "a file"):
        try:
            with open(path, "rb") as file:  # noqa: PTH123 (creating a Path for each of 100,000 files is slow)
                require_size(path, file.seek(0, io.SEEK_END), max_bytes)
                file.seek(0)
                return file.read()
        except FileNotFoundError as error:
            raise create_file_error(path, "there is no such file", "Check the path, or the link.") from error


def create_file_error(path: object, cause: str, advice: str = "Replace it with an intact copy.") -> UserError:
    """Returns the error for an unreadable file. `str(path)` identifies the file, or a row of it."""
    return UserError(f"Cannot read {path}: {cause}. {advice}")


def require_size(path: str | PurePath, byte_count: int, max_bytes: int) -> None:
    if byte_count > max_bytes:
        cause = f"its actual or declared size is {byte_count:,} bytes, and the limit is {max_bytes // MIB:,} MiB"
        raise create_file_error(path, cause, "Check that it is the right file.")


@contextmanager
def wrap_decode_errors(path: str | PurePath, expected: str) -> Iterator[None]:
    """Converts any exception to a `UserError` about `path`: decoders raise arbitrary types on corrupt input."""
    try:
        yield
    except UserError:
        raise
    except PermissionError as error:
        raise create_file_error(path, "permission denied", "Make it readable.") from error
    except Exception as error:
        detail = str(error).partition("\n")[0].rstrip(".:")[:100] or type(error).__name__
        raise create_file_error(path, f"it is damaged or is not {expected} ({detail})") from error
