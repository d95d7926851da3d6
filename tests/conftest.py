import os
from pathlib import Path

import pytest

from tests.helpers import create_bar_dataset, create_tiny_config


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and os.environ["TRITON_INTERPRET"] != "0":
        pytest.skip("`make test-gpu` runs it")


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """The workdir of a tiny run on `create_bar_dataset()`. Tests must not change it."""
    import cnf_jax

    workdir = tmp_path_factory.mktemp("finished")
    cnf_jax.train(create_tiny_config(log={"tensorboard": True}), workdir, create_bar_dataset())
    return workdir


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """The URL of an empty mock bucket, which this process shares with those of `tests.subprocess_jobs`."""
    from tests import mock_bucket

    (tmp_path / "objects").mkdir()
    monkeypatch.setenv(mock_bucket.DIRECTORY_VARIABLE, str(tmp_path / "objects"))
    monkeypatch.setenv("EPATH_USE_TF", "0")
    mock_bucket.register_file_system()
    return mock_bucket.URL


@pytest.fixture
def real_data():
    if "CNF_JAX_DATA" not in os.environ:
        pytest.skip("CNF_JAX_DATA is not set to a directory of data sets")
    return Path(os.environ["CNF_JAX_DATA"])
