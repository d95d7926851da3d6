import os
import subprocess
import sys

import pytest
from numpy.testing import assert_array_equal

from cnf_jax.data import cache
from cnf_jax.data.builtin.mnist import Mnist
from cnf_jax.errors import UserError
from tests.data.files import MNIST_NAMES, create_mnist_arrays, write_mnist


@pytest.fixture
def directory(tmp_path):
    return write_mnist(tmp_path, *create_mnist_arrays(), names=MNIST_NAMES)


def assert_loads_arrays(directory, seed=0):
    assert_array_equal(cache.load_cached(Mnist(directory)).test["input"][..., 0], create_mnist_arrays(seed=seed)[2])


def test_second_load_is_silent_and_reads_the_cache(directory, monkeypatch, capfd, caplog):
    caplog.set_level("INFO", logger="absl")
    assert_loads_arrays(directory)
    out, err = capfd.readouterr()
    assert (out, err.count("\n"), "\r" in err) == ("", 1, False)
    monkeypatch.delattr(Mnist, "parse_files")
    assert_loads_arrays(directory)
    assert capfd.readouterr() == ("", "")
    assert not caplog.records
    assert sorted(path.name for path in directory.iterdir()) == sorted(MNIST_NAMES)


def test_change_with_the_same_size_and_timestamp_is_detected(directory):
    assert_loads_arrays(directory)
    original_stats = {path: path.stat() for path in directory.iterdir()}
    write_mnist(directory, *create_mnist_arrays(seed=1), names=MNIST_NAMES)
    for path, stat in original_stats.items():
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert_loads_arrays(directory, seed=1)


def test_change_while_loading_is_not_cached(directory):
    source = Mnist(directory)
    assert source.cache_key
    write_mnist(directory, *create_mnist_arrays(seed=1), names=MNIST_NAMES)
    with pytest.raises(UserError, match="changed while"):
        cache.load_cached(source)


@pytest.mark.parametrize("pattern", ["*test.array_record*", "dataset_info.json", "features.json"])
def test_corrupt_cache_is_rebuilt(directory, cache_directory, caplog, pattern):
    assert_loads_arrays(directory)
    (file,) = cache_directory.rglob(pattern)
    file.write_bytes(file.read_bytes()[:50])
    assert_loads_arrays(directory)
    assert "Discarding" in caplog.text
    caplog.clear()
    assert_loads_arrays(directory)


def test_killed_and_concurrent_preparations(directory, cache_directory):
    imports = "from cnf_jax.data.cache import load_cached; from cnf_jax.data.builtin.mnist import Mnist"
    load_script = f"{imports}; load_cached(Mnist({str(directory)!r}))"
    exit_during_write = (
        "import os, cnf_jax.data.builders as b; b._OfflineInfo.write_to_directory = lambda *_: os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", f"{exit_during_write}; {load_script}"]).returncode == 9
    assert list(cache_directory.rglob("*incomplete*"))
    command = [sys.executable, "-c", load_script]
    processes = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    assert sum(process.communicate()[1].count("Preparing") for process in processes) == 1
    assert [process.returncode for process in processes] == [0, 0]
    assert not list(cache_directory.rglob("*incomplete*"))
    assert_loads_arrays(directory)


def test_unwritable_cache_error_has_the_fix(directory, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(directory / MNIST_NAMES[0]))
    with pytest.raises(UserError, match="TFDS_DATA_DIR"):
        cache.load_cached(Mnist(directory))


def test_split_too_large_for_tfds_loads_uncached(directory, cache_directory, monkeypatch):
    monkeypatch.setattr(cache, "MAX_SPLIT_BYTES", 1000)
    assert_loads_arrays(directory)
    assert not list(cache_directory.iterdir())


def test_dataset_without_a_validation_split_is_cached(tmp_path):
    write_mnist(tmp_path, *create_mnist_arrays(train=5))
    for _ in ("cold", "warm"):
        assert list(cache.load_cached(Mnist(tmp_path)).splits) == ["train", "test"]
