import hashlib
import socket
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from numpy.testing import assert_array_equal

from cnf_jax.data.builtin import download
from cnf_jax.data.builtin.download import Download
from cnf_jax.data.builtin.mnist import Mnist
from cnf_jax.data.builtin.part_labels import PartLabels
from cnf_jax.data.registry import load_dataset
from cnf_jax.errors import UserError
from tests.data.files import create_mnist_arrays, write_mnist


@pytest.fixture
def served_directory(tmp_path, monkeypatch):
    """The directory that a loopback server serves as the official MNIST."""
    write_mnist(tmp_path, *create_mnist_arrays())
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        digests = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted(tmp_path.iterdir())}
        url = f"http://127.0.0.1:{server.server_port}/"
        downloads = [Download(name, url + name, f"sha256:{digest}") for name, digest in digests.items()]
        monkeypatch.setattr(Mnist, "downloads", downloads)
        yield tmp_path
        server.shutdown()


def test_files_are_downloaded_once(served_directory):
    load_dataset("mnist")
    for path in served_directory.iterdir():
        path.unlink()
    assert_array_equal(load_dataset("mnist").test["input"][..., 0], create_mnist_arrays()[2])


def test_file_with_wrong_checksum_is_deleted(served_directory, cache_directory):
    (served_directory / "train-labels-idx1-ubyte.gz").write_bytes(b"<html>")
    with pytest.raises(UserError, match=r"train-labels.*checksum.*data\.dir"):
        load_dataset("mnist")
    assert not [*cache_directory.rglob("train-labels*"), *cache_directory.rglob(".partial")]
    write_mnist(served_directory, *create_mnist_arrays())
    assert len(load_dataset("mnist").train["input"]) == 10


def test_unwritable_download_directory_is_reported(served_directory, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(served_directory / "t10k-images-idx3-ubyte.gz"))
    with pytest.raises(UserError, match="Set TFDS_DATA_DIR"):
        load_dataset("mnist")


def test_http_error_is_reported(served_directory):
    (served_directory / "t10k-images-idx3-ubyte.gz").unlink()
    with pytest.raises(UserError, match="404"):
        load_dataset("mnist")


def test_oversized_download_is_rejected(served_directory, monkeypatch):
    monkeypatch.setattr(download, "MAX_DOWNLOAD_BYTES", 100)
    with pytest.raises(UserError, match="over the limit"):
        load_dataset("mnist")


@pytest.mark.parametrize("is_listening", [False, True], ids=["connection_refused", "timeout"])
def test_unreachable_host_error_has_the_url_and_the_fix(monkeypatch, is_listening):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.1)
    with socket.socket() as host:
        host.bind(("127.0.0.1", 0))
        if is_listening:
            host.listen()
        url = f"http://127.0.0.1:{host.getsockname()[1]}/file"
        monkeypatch.setattr(PartLabels, "downloads", [entry._replace(url=url) for entry in PartLabels.downloads])
        with pytest.raises(UserError, match=rf"{url}.*data\.dir.*parts_train\.txt.*lfw-funneled\.tgz"):
            load_dataset("part_labels")
