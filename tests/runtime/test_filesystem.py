import errno
import fcntl

import pytest

from cnf_jax.runtime.filesystem import lock_file


@pytest.mark.parametrize("error_number", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_lock_file_falls_back_to_soft_lock_without_flock(error_number, tmp_path, monkeypatch):
    def fail_flock(*arguments):
        raise OSError(error_number, "not supported")

    monkeypatch.setattr(fcntl, "flock", fail_flock)
    with lock_file(tmp_path / ".lock"):
        assert (tmp_path / ".lock.soft").exists()
    assert not (tmp_path / ".lock.soft").exists()
