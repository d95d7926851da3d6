"""Text files, in the encodings that editors and Excel write."""

import codecs
import re
from pathlib import Path

import numpy as np

from cnf_jax.data.file import File, create_file_error, wrap_decode_errors

# A few accented letters cannot identify one of all code pages: "niño" would be detected as "nińo".
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_WORD_WITHOUT_ASCII = re.compile(rb"(?<![A-Za-z\x80-\xff])[\x80-\xff]{2,}(?![A-Za-z\x80-\xff])")


def read_text(file: File) -> str:
    import chardet

    is_ascii = file.content.isascii() and b"\0" not in file.content  # detection takes longer than parsing numbers
    detection = (
        {"encoding": "ascii"}
        if is_ascii
        else chardet.detect(file.content, max_bytes=len(file.content) + 1, include_encodings=_ENCODINGS)
    )
    encoding = detection["encoding"]
    try:
        text = file.content.decode(encoding or "")  # None is chardet's result for binary content
    except (UnicodeDecodeError, LookupError) as error:
        cause = "it is not UTF-8, UTF-16 or Windows-1252 text"
        raise create_file_error(file.path, cause, "Save it as UTF-8.") from error
    if not is_ascii and len(text) == len(file.content) and _is_non_latin_script(file.content):
        raise create_file_error(file.path, "it is in a code page other than Windows-1252", "Save it as UTF-8.")
    if not text or text.isspace():
        raise create_file_error(file.path, "it is empty")
    return text


def _is_non_latin_script(content: bytes) -> bool:
    """Returns whether most non-ASCII bytes are in words without ASCII letters, as in Cyrillic or Chinese text."""
    non_ascii_count = int((np.frombuffer(content, np.uint8) > 127).sum())
    return non_ascii_count > 0 and 2 * sum(map(len, _WORD_WITHOUT_ASCII.findall(content))) > non_ascii_count


def read_lines(file: File) -> dict[int, str]:
    """Returns the stripped non-blank lines of `file`, by line number from 1."""
    return {number: line.strip() for number, line in enumerate(read_text(file).splitlines(), start=1) if line.strip()}


def read_text_prefix(path: Path, byte_count: int = 2**16) -> str:
    """Returns the start of a file to identify its format, without undecodable bytes. It is empty for a broken link."""
    if not path.is_file():
        return ""
    with wrap_decode_errors(path, "a file"), path.open("rb") as file:
        content = file.read(byte_count)
    is_utf_16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if is_utf_16 else "utf-8-sig", errors="ignore").replace("\r", "\n")
