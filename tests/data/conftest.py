import pytest


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TFDS_DATA_DIR", str(directory))
    return directory


@pytest.fixture(autouse=True)
def assert_cache_not_discarded(caplog):
    """An unreadable cache is rebuilt, so without this check a broken cache reader would pass every test."""
    yield
    assert not [record for record in caplog.get_records("call") if record.name == "cnf_jax.data.cache"]
