"""Cluster detection, with mocks. runtime/test_rendezvous.py tests real connections."""

import jax
import pytest

from cnf_jax import UserError, hosts

EXPLICIT_VARIABLES = {"JAX_COORDINATOR_ADDRESS": "127.0.0.1:1", "JAX_NUM_PROCESSES": "4", "JAX_PROCESS_ID": "3"}
SRUN_VARIABLES = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_NTASKS": "4", "SLURM_PROCID": "2"}


def detect_cluster(address, host_count, host_index, device_ids, method, timeout):
    return {"slurm": ("127.0.0.1:2", 4, 2, [1]), None: ("127.0.0.1:3", 2, 0, None)}[method]


@pytest.fixture
def join_cluster(monkeypatch):
    """Returns a function that calls `hosts.join` in a mock environment and returns the `initialize` calls."""

    def join_with_mocks(variables, has_tpu_chips=False):
        calls = []
        with monkeypatch.context() as patch:
            patch.setattr(hosts.os, "environ", variables)
            patch.setattr(hosts, "find_spec", lambda name: True)
            patch.setattr(hosts, "_has_tpu_chips", lambda: has_tpu_chips)
            patch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
            patch.setattr(hosts.xla_bridge, "backends_are_initialized", lambda: False)
            patch.setattr(hosts.rendezvous, "wait_for_hosts", lambda *arguments: None)
            patch.setattr(hosts.clusters.ClusterEnv, "auto_detect_unset_distributed_params", detect_cluster)
            hosts.join()
        return calls

    return join_with_mocks


@pytest.mark.parametrize(
    ("variables", "has_tpu_chips"),
    [
        ({}, False),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, False),  # a batch script, outside srun
        (SRUN_VARIABLES | {"SLURM_STEP_NUM_TASKS": "1"}, False),
        (SRUN_VARIABLES | {"JAX_NUM_PROCESSES": "1"}, False),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, True),
        ({"TPU_SKIP_MDS_QUERY": "1"}, True),
        ({"JAX_PLATFORMS": "cpu"}, True),
    ],
)
def test_single_host_skips_distributed_initialization(variables, has_tpu_chips, join_cluster):
    assert join_cluster(variables, has_tpu_chips) == []


def test_join_after_backend_initialization_is_rejected(monkeypatch):
    jax.devices()
    for name, value in EXPLICIT_VARIABLES.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=r"Call cnf_jax\.hosts\.join\(\) before"):
        hosts.join()


def test_join_takes_options_from_the_environment(join_cluster):
    def get_expected_calls(address, host_count, host_index, **extra_options):
        options = {"coordinator_address": address, "num_processes": host_count, "process_id": host_index}
        return [
            options | {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"} | extra_options
        ]

    assert join_cluster(EXPLICIT_VARIABLES | SRUN_VARIABLES) == get_expected_calls("127.0.0.1:1", 4, 3)
    assert join_cluster(SRUN_VARIABLES) == get_expected_calls("127.0.0.1:2", 4, 2, local_device_ids=[1])
    pod_calls = get_expected_calls("127.0.0.1:3", 2, 0, local_device_ids=None)
    assert (
        join_cluster({}, has_tpu_chips=True)
        == join_cluster({"TPU_WORKER_HOSTNAMES": "a,b"}, has_tpu_chips=True)
        == pod_calls
    )
    bind_address_calls = get_expected_calls("127.0.0.1:1", 4, 3, coordinator_bind_address="127.0.0.1:4")
    assert join_cluster(EXPLICIT_VARIABLES | {"JAX_COORDINATOR_BIND_ADDRESS": "127.0.0.1:4"}) == bind_address_calls


@pytest.mark.parametrize(
    "invalid_variables", [{"JAX_PROCESS_ID": "4"}, {"JAX_COORDINATOR_ADDRESS": ""}, {"JAX_NUM_PROCESSES": ""}]
)
def test_incomplete_cluster_variables_are_rejected(invalid_variables, join_cluster):
    with pytest.raises(UserError, match="A multi-host run needs"):
        join_cluster(EXPLICIT_VARIABLES | invalid_variables)


def test_lost_connection_raises_user_error(monkeypatch):
    def fail_all_gather(message):
        raise ValueError("Gloo AllGather failed: Connection reset by peer")

    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(hosts, "_all_gather", fail_all_gather)
    with pytest.raises(UserError, match=r"Lost the connection to another host \(Gloo"), hosts.propagate_failures():
        hosts.synchronize_hosts()
