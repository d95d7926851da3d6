import pytest

import cnf_jax
from tests.subprocess_jobs import get_config_without_periodic_saves


@pytest.fixture(scope="session")
def reference_run(tmp_path_factory):
    """The workdir of an uninterrupted single-device run of the config in `tests.subprocess_jobs`."""
    workdir = tmp_path_factory.mktemp("reference")
    cnf_jax.train(get_config_without_periodic_saves(), workdir)
    return workdir
