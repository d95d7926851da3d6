import http.server
import threading
from pathlib import Path

import pytest

from cnf_jax import UserError
from cnf_jax.zoo import model_sources
from cnf_jax.zoo.model_sources import resolve_model_file


@pytest.fixture(autouse=True)
def hub_requests(tmp_path, monkeypatch):
    """The request paths that a mock Hugging Face server has received. It serves each path as the file's contents."""
    from huggingface_hub import constants

    request_paths = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            request_paths.append(self.path)
            self.send_response(200 if self.path.startswith(("/ada/fabric/resolve/", "/timm/resnet50.a/")) else 404)
            for header in [("X-Repo-Commit", "a" * 40), ("ETag", len(self.path)), ("Content-Length", len(self.path))]:
                self.send_header(*header)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.path.encode())

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"  # HF_ENDPOINT has no effect after the import
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / ".hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield request_paths
        server.shutdown()


def read_model_file(source):
    with resolve_model_file(source) as path:
        return path.read_text()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("hf://ada/fabric", "/ada/fabric/resolve/main/model.safetensors"),
        ("hf://ada/fabric/old/small.safetensors", "/ada/fabric/resolve/main/old/small.safetensors"),
    ],
)
def test_only_the_model_file_is_downloaded(name, expected, hub_requests):
    assert {read_model_file(name)} == {expected} == set(hub_requests)


def test_missing_repository_is_reported():
    with pytest.raises(UserError, match=r"no model at timm/resnet50\.absent on this machine\. Cannot download"):
        read_model_file("timm/resnet50.absent")


def test_timm_config_is_downloaded_beside_the_weights():
    with resolve_model_file("timm/resnet50.a") as path:
        assert path.read_text() == "/timm/resnet50.a/resolve/main/model.safetensors"
        assert path.with_name("config.json").read_text() == "/timm/resnet50.a/resolve/main/config.json"


@pytest.mark.parametrize(("name", "message"), [("timm/vit_base.a", "is not supported"), ("timm/resnet50", "the tag")])
def test_unusable_timm_name_is_rejected_before_any_download(name, message, hub_requests):
    with pytest.raises(UserError, match=message):
        read_model_file(name)
    assert not hub_requests


@pytest.mark.parametrize(
    "source",
    [
        *("runs/typo", "trials/typo", "trails/a", "./a/b", "a/b/c", "a/model.safetensors", Path("ada/fabric"), "a"),
        *("TRIALS/a", "my_runs/a", "runs2/a", "a/model.onnx", "project/a"),
        *("saved/best", "ada/fabric", "timmy/net", "./timm/net", Path("timm/net"), "hf:/ada/fabric"),
    ],
)
def test_mistyped_local_path_sends_no_request(source, hub_requests, monkeypatch):
    Path("project/trials").mkdir(parents=True)
    monkeypatch.chdir("project")
    with pytest.raises(UserError, match="There is no model at"):
        read_model_file(source)
    assert not hub_requests


def test_local_run_takes_precedence_and_similar_names_are_suggested(tmp_path, monkeypatch):
    monkeypatch.setattr(model_sources, "PRETRAINED_DIRECTORY", tmp_path)
    Path("mnist_dense.safetensors").write_text("pretrained")
    with pytest.raises(UserError, match="Did you mean 'mnist_dense'"):
        read_model_file("MNIST_DENCE")
    assert read_model_file("mnist_dense") == "pretrained"
    Path("mnist_dense").mkdir()
    Path("mnist_dense/config.json").touch()
    with pytest.raises(UserError, match="next checkpoint"):
        read_model_file("mnist_dense")
    for name in ("unfinished", "model"):
        Path(f"mnist_dense/{name}.safetensors").write_text(name)
        assert read_model_file("mnist_dense") == name
