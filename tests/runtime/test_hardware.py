import os

import pytest

from tests.helpers import run_python

_FORWARD_SCRIPT = """
import os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import jax, numpy as np, cnf_jax
from tests.helpers import create_random_variables
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
dtype, options = cnf_jax.choose_execution()
model = cnf_jax.create_model("fabric", layers=2, channels=32, dtype=dtype)
forward = jax.jit(model.apply, compiler_options=options)
assert np.isfinite(forward(create_random_variables(model, (32, 32, 3)), np.ones((64, 32, 32, 3), np.float32))).all()
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_program_cached_on_one_core_runs_on_two_cores(tmp_path):
    for core_count in (1, 2):
        process = run_python("-c", _FORWARD_SCRIPT, core_count, JAX_COMPILATION_CACHE_DIR=str(tmp_path))
        assert process.returncode == 0, process.stderr
