import pytest

from cnf_jax.errors import UserError
from cnf_jax.sweeps import slots
from cnf_jax.sweeps.slots import Slot, find_slots


@pytest.fixture(autouse=True)
def mock_two_gpus(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-a; echo GPU-b\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(slots, "find_spec", lambda name: None)
    for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES", "TPU_WORKER_ID"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("environment", "expected_gpus"),
    [
        ({}, ["GPU-a", "GPU-b"]),
        ({"CUDA_VISIBLE_DEVICES": "3, 1,-1,2"}, ["3", "1"]),
        ({"CUDA_VISIBLE_DEVICES": ""}, [None]),
        ({"JAX_PLATFORMS": "cpu"}, [None]),
        ({"TPU_WORKER_ID": "2"}, [None]),
    ],
)
def test_each_visible_gpu_is_one_slot(environment, expected_gpus, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert find_slots(None) == [Slot(gpu) for gpu in expected_gpus]


def test_slots_do_not_share_devices(monkeypatch):
    assert find_slots(1) == [Slot("GPU-a")]
    with pytest.raises(UserError, match="at most 2"):
        find_slots(3)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setattr(slots, "list_usable_cores", lambda: [2, 3, 4, 5, 9])
    assert [slot.cores for slot in find_slots(2)] == [(2, 3), (4, 5, 9)]


def test_tpu_host_index_is_queried_in_a_subprocess(tmp_path, monkeypatch):
    (tmp_path / "jax.py").write_text("def process_index(): return 3")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert slots.get_host_index() == 0
    monkeypatch.setattr(slots, "find_spec", lambda name: name == "libtpu" or None)
    assert slots.get_host_index() == 3
