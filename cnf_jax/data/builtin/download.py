"""Downloads files and verifies their checksums.

The downloader of TFDS has no timeout, retries an unreachable host for 40 s, and supports only SHA-256.
"""

import hashlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cnf_jax.data.file import GIB, MIB
from cnf_jax.errors import UserError
from cnf_jax.runtime.filesystem import lock_file

MAX_DOWNLOAD_BYTES = GIB
TIMEOUT_SECONDS = (4.0, 10.0)  # connect timeout, read timeout


class Download(NamedTuple):
    name: str
    url: str
    checksum: str | None  # "algorithm:hex digest", or None if none is published


def download_files(downloads: Sequence[Download], directory: Path, advice: str) -> None:
    """Downloads the files that `directory` lacks. A file is renamed to its final name only after it is verified."""
    if all(_is_valid_file(directory / name, checksum) for name, _, checksum in downloads):
        return  # without taking the lock, so that `directory` may be read-only
    import requests

    directory.mkdir(parents=True, exist_ok=True)
    partial_path = directory / ".partial"
    with lock_file(directory / ".lock"):
        for name, url, checksum in downloads:
            if _is_valid_file(directory / name, checksum):
                continue
            try:
                _download_file(url, partial_path)
                if not _is_valid_file(partial_path, checksum):
                    raise UserError("the response does not match the checksum")
                partial_path.replace(directory / name)
            except (requests.RequestException, UserError) as error:
                cause = error if isinstance(error, UserError) else f"no connection ({type(error).__name__})"
                raise UserError(f"Cannot download {url}: {cause}. {advice}") from error
            finally:
                partial_path.unlink(missing_ok=True)


def _download_file(url: str, path: Path) -> None:
    import requests
    from tqdm import tqdm

    print(f"Downloading {url}", file=sys.stderr)
    with requests.get(url, headers={"Accept-Encoding": "identity"}, stream=True, timeout=TIMEOUT_SECONDS) as response:
        if not response.ok:
            raise UserError(f"the server returned {response.status_code} {response.reason}")
        total_bytes = int(response.headers.get("Content-Length", 0))
        progress_bar = tqdm(total=total_bytes, unit="B", unit_scale=True, leave=False, disable=None)
        with progress_bar, path.open("wb") as file:
            for chunk in response.iter_content(MIB // 16):
                progress_bar.update(file.write(chunk))
                if max(total_bytes, file.tell()) > MAX_DOWNLOAD_BYTES:
                    raise UserError(f"it is over the limit of {MAX_DOWNLOAD_BYTES // MIB:,} MiB")


def _is_valid_file(path: Path, checksum: str | None) -> bool:
    if checksum is None or not path.exists():
        return path.exists()
    algorithm, expected = checksum.split(":")
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest() == expected
