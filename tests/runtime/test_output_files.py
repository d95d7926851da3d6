import errno
import os

import pytest

from cnf_jax.errors import UserError
from cnf_jax.runtime.output_files import OUTPUT_RECORD_FILE, OutputDirectory


def write_files(directory, **contents):
    with OutputDirectory(directory).replace_files(*(directory / name for name in contents)) as temporary_paths:
        for path, content in zip(temporary_paths, contents.values(), strict=True):
            path.write_text(content)


def read_files(directory):
    return {path.name: path.read_text() for path in directory.iterdir() if path.name != OUTPUT_RECORD_FILE}


@pytest.mark.parametrize(
    ("error", "expected_error"),
    [(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), UserError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_failed_write_keeps_old_files_and_removes_temporary_files(tmp_path, error, expected_error):
    write_files(tmp_path, a="old a", b="old b")
    with (
        pytest.raises(expected_error),
        OutputDirectory(tmp_path).replace_files(tmp_path / "a", tmp_path / "b") as paths,
    ):
        paths[0].write_text("new a")
        paths[1].write_text("ne")
        raise error
    assert read_files(tmp_path) == {"a": "old a", "b": "old b"}


def test_file_edited_during_write_is_not_replaced(tmp_path):
    write_files(tmp_path, a="old")
    with (
        pytest.raises(UserError, match="has changed"),
        OutputDirectory(tmp_path).replace_files(tmp_path / "a") as (temporary_path,),
    ):
        temporary_path.write_text("new")
        (tmp_path / "a").write_text("edited")
    assert read_files(tmp_path) == {"a": "edited"}


def test_truncated_record_does_not_affect_later_entries(tmp_path):
    (tmp_path / OUTPUT_RECORD_FILE).write_text('["a", "12')
    for content in ("first", "second"):
        write_files(tmp_path, a=content)
    assert read_files(tmp_path) == {"a": "second"}
