"""The shardings of the training state, and its transfers between the devices and the host."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from cnf_jax import hosts
from cnf_jax.fabric.naming import format_path, is_stacked
from cnf_jax.runtime import hardware


def create_shardings(shapes: Any, shard_weights: bool) -> Any:
    """Returns a sharding per leaf of `shapes`. With `shard_weights`, kernels and their moments are partitioned."""
    replicated, partitioned = hardware.get_shardings()

    def select_sharding(path: Any, leaf: jax.ShapeDtypeStruct) -> NamedSharding:
        axes = range(is_stacked(format_path(path)), leaf.ndim)  # excludes the layer axis of stacked arrays
        divisible_axes = [axis for axis in axes if leaf.shape[axis] % partitioned.num_devices == 0]
        if not (shard_weights and len(axes) > 1 and divisible_axes):
            return replicated
        return partitioned.update(spec=PartitionSpec(*[None] * divisible_axes[-1], *partitioned.spec))

    return jax.tree.map_with_path(select_sharding, shapes)


def copy_to_devices(arrays: Any, shapes: Any, shardings: Any) -> Any:
    """Inverts `copy_to_host`. Every host must pass the same `arrays`. `shapes` identifies the PRNG keys among them."""

    def copy_leaf(array: np.ndarray, shape: jax.ShapeDtypeStruct, sharding: NamedSharding) -> jax.Array:
        device_array = hardware.put_on_devices(array, sharding)
        return jax.random.wrap_key_data(device_array) if _is_prng_key(shape) else device_array

    return jax.tree.map(copy_leaf, arrays, shapes, shardings)


def copy_to_host(tree: Any) -> Any:
    """Returns unsharded NumPy copies of the leaves, which buffer donation cannot overwrite. Every host must call it."""

    def copy_leaf(leaf: jax.Array) -> np.ndarray:
        leaf = jax.random.key_data(leaf) if _is_prng_key(leaf) else leaf
        is_local = not isinstance(leaf, jax.Array) or leaf.is_fully_addressable or leaf.is_fully_replicated
        return np.array(leaf if is_local else multihost_utils.process_allgather(leaf, tiled=True))

    hosts.synchronize_hosts()
    return jax.tree.map(copy_leaf, tree)


def copy_to_local_devices(tree: Any) -> Any:
    """Returns `tree` as arrays that are fully addressable by this host. Every host must call it."""
    return tree if jax.process_count() == 1 else jax.device_put(copy_to_host(tree))


def _is_prng_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
