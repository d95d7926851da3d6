"""Settings and fixtures that apply both to `tests/` and to the doctests in `cnf_jax/`."""

import os
import shutil
import socket
from pathlib import Path

import jax
import pytest

import cnf_jax

os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it on import; `make test-gpu` sets it to 0
jax.config.update("jax_default_matmul_precision", "highest")  # accelerators round float32 products by default
jax.config.update("jax_numpy_rank_promotion", "raise")

QUICKSTART_WORKDIR = "runs/quickstart"


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Redirects the TFDS and compilation caches to temporary directories."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TFDS_DATA_DIR", str(tmp_path_factory.mktemp("tfds")))
        if "HF_HOME" not in os.environ:  # tests read the weights that the user has downloaded
            cache_directory = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
            patch.setenv("HF_HOME", str(Path(cache_directory, "huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("compilations")))
        yield


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """Fails any test that resolves a host other than 127.0.0.1."""
    getaddrinfo = socket.getaddrinfo

    def resolve_loopback(host, *args, **kwargs):
        if host != "127.0.0.1":
            pytest.fail(f"The test resolved the host {host!r}; only 127.0.0.1 is allowed.")
        return getaddrinfo(host, *args, **kwargs)

    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)


@pytest.fixture(scope="session")
def quickstart_run(tmp_path_factory):
    """The workdir of a finished run of a 2-layer, 4-channel fabric, trained for one epoch on `digits`."""
    config = cnf_jax.get_config("quickstart")
    config.model.update(layers=2, channels=4)
    config.train.update(epochs=1, batch_size=128)
    config.log.update(tensorboard=False, every_steps=4)
    workdir = tmp_path_factory.mktemp("quickstart")
    cnf_jax.train(config, workdir)
    return workdir


@pytest.fixture(autouse=True)
def doctest_directory(request, monkeypatch, loopback_only):
    """Runs each doctest in a temporary directory, with a copy of `quickstart_run` if its docstring names that path."""
    if isinstance(request.node, pytest.DoctestItem):
        monkeypatch.chdir(request.getfixturevalue("tmp_path"))
        if QUICKSTART_WORKDIR in request.node.dtest.docstring:
            shutil.copytree(request.getfixturevalue("quickstart_run"), QUICKSTART_WORKDIR)
