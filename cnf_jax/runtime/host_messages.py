"""The wire format between hosts: one line of JSON, followed by its arrays in NumPy's format. Decoding runs no code."""

import collections
import io
import json
from typing import Any

import jax
import numpy as np

from cnf_jax.errors import UserError

_SEQUENCE_TYPES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPING_TYPES: dict[str, Any] = {"dict": dict, "Counter": collections.Counter}


def encode_message(message: Any) -> bytes:
    """Serializes `message`: None, numbers, strings, bytes, arrays, and lists, tuples, sets and dicts of them.

    >>> decode_message(encode_message({1: (np.arange(2), None)}))
    {1: (array([0, 1]), None)}
    """
    array_stream = io.BytesIO()

    def encode_value(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic | jax.Array) and value.dtype.kind not in "OV":
            np.save(array_stream, np.asarray(value), allow_pickle=False)
            return ["scalar" if isinstance(value, np.generic) else "array", None]
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, bytes):
            return ["bytes", value.hex()]
        if type(value) in _SEQUENCE_TYPES.values():
            return [type(value).__name__, [encode_value(item) for item in value]]
        if isinstance(value, dict):
            type_name = "Counter" if isinstance(value, collections.Counter) else "dict"
            return [type_name, [[encode_value(key), encode_value(item)] for key, item in value.items()]]
        description = type(value).__name__ + (f" of dtype {value.dtype}" if hasattr(value, "dtype") else "")
        raise UserError(
            f"Cannot send type {description} to other hosts. A metric's `collect` must return numbers, strings, "
            "arrays of built-in NumPy dtypes, or plain lists, tuples, sets and dicts of them."
        )

    header = json.dumps(encode_value(message), separators=(",", ":"))
    return header.encode() + b"\n" + array_stream.getvalue()


def decode_message(data: bytes) -> Any:
    """Inverts `encode_message`. Ignores trailing padding in `data`, and raises `ValueError` if it is malformed."""
    stream = io.BytesIO(data)

    def decode_value(node: Any) -> Any:
        if not isinstance(node, list):
            return node
        type_name, items = node
        if type_name in ("array", "scalar"):
            array = np.lib.format.read_array(stream, allow_pickle=False)
            return array[()] if type_name == "scalar" else array
        if type_name == "bytes":
            return bytes.fromhex(items)
        if type_name in _MAPPING_TYPES:
            return _MAPPING_TYPES[type_name]({decode_value(key): decode_value(item) for key, item in items})
        return _SEQUENCE_TYPES[type_name](map(decode_value, items))

    try:
        return decode_value(json.loads(stream.readline()))
    except (KeyError, TypeError) as error:
        raise ValueError(f"Malformed message from another host: {error!r}") from error
