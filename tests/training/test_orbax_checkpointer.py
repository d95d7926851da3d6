"""Checkpoints need no file locks, and remain ordinary Orbax checkpoints."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from cnf_jax.training.checkpoints import Checkpoint, CheckpointStore
from tests.helpers import run_python

NO_LOCKS_SOURCE = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
int flock(int descriptor, int operation) { errno = ENOLCK; return -1; }
#define MOCK_FCNTL(name) int name(int descriptor, int command, ...) { \
  __builtin_va_list list; __builtin_va_start(list, command); void *argument = __builtin_va_arg(list, void *); \
  __builtin_va_end(list); \
  if (command == F_SETLK || command == F_SETLKW || command == F_OFD_SETLK || command == F_OFD_SETLKW) { \
    errno = ENOLCK; return -1; } \
  return ((int (*)(int, int, ...))dlsym(RTLD_NEXT, #name))(descriptor, command, argument); }
MOCK_FCNTL(fcntl)
MOCK_FCNTL(fcntl64)
"""


def test_orbax_restores_checkpoint_without_custom_handler(tmp_path):
    import orbax.checkpoint as ocp

    CheckpointStore(tmp_path).save(Checkpoint(3, {"kernel": np.arange(4.0)}, {}))
    np.testing.assert_array_equal(ocp.PyTreeCheckpointer().restore(tmp_path / "3/state")["kernel"], np.arange(4.0))
    assert "cnf_jax" not in (tmp_path / "3/_CHECKPOINT_METADATA").read_text()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs LD_PRELOAD and a C compiler")
def test_checkpoint_is_saved_and_read_when_file_locks_fail(tmp_path):
    library_path = tmp_path / "no_locks.so"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-o", library_path, "-", "-ldl"]
    subprocess.run(command, input=NO_LOCKS_SOURCE, text=True, check=True)
    script = f"""
import fcntl, pathlib, numpy as np, pytest
from cnf_jax.training.checkpoints import Checkpoint, CheckpointStore
with pytest.raises(OSError, match="No locks"):
    fcntl.lockf(1, fcntl.LOCK_EX)
checkpoints = CheckpointStore(pathlib.Path({str(tmp_path)!r}))
checkpoints.save(Checkpoint(3, {{"kernel": np.arange(10**5)}}, {{}}))
print(checkpoints.read(3).arrays["kernel"].sum())
"""
    process = run_python("-c", script, LD_PRELOAD=str(library_path), JAX_PLATFORMS="cpu")
    assert process.stdout == f"{sum(range(10**5))}\n", process.stderr
