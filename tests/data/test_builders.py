"""The builders of Tiny ImageNet and Part Labels are covered by the tests of those data sets, which use the cache."""

import socket
from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cnf_jax.data.builtin.cifar import Cifar10, Cifar100
from cnf_jax.data.builtin.mnist import Mnist
from tests.data.files import create_mnist_arrays, create_random_bytes, write_cifar10, write_mnist


@pytest.mark.parametrize("source_type", [Mnist, Cifar10, Cifar100])
def test_builder_prepares_its_source_without_the_network(tmp_path, monkeypatch, source_type):
    from tensorflow_datasets.core import shuffle
    from tensorflow_datasets.core.utils import gcs_utils

    from cnf_jax.data import builders

    write_mnist(tmp_path, *create_mnist_arrays())
    write_cifar10(tmp_path, *[create_random_bytes(10, 32, 32, 3), np.arange(10)] * 2)
    for name in ("train.bin", "test.bin"):
        create_random_bytes(10, 3074, below=100).tofile(tmp_path / name)
    monkeypatch.setattr(shuffle, "MAX_MEM_BUFFER_SIZE", 1000)  # simulates a split above the buffer size of TFDS
    network = Mock(side_effect=AssertionError("Tried to use the network"))
    for owner, name in [(socket.socket, "connect"), (socket, "getaddrinfo"), (gcs_utils, "gcs_path")]:
        monkeypatch.setattr(owner, name, network)

    builder = getattr(builders, f"{source_type.__name__}Builder")(source_type(tmp_path))
    builder.download_and_prepare()
    expected = source_type(tmp_path).read_dataset().train
    assert [example["label"] for example in builder.as_data_source("train")] == expected["label"].tolist()
    assert_array_equal(builder.read_dataset().train["input"], expected["input"], strict=True)
    network.assert_not_called()
