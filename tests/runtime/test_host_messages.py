import collections
import io
import pickle

import jax.numpy as jnp
import numpy as np
import pytest

from cnf_jax import UserError
from cnf_jax.runtime.host_messages import decode_message, encode_message


def test_round_trip_preserves_values_and_types():
    message = {
        "numbers": (1, 2**70, 0.1, float("inf"), True, None, np.float32(0.1), np.int64(2**62 + 1), np.float64(0.1)),
        (1, "key"): [{3}, frozenset(), b"\x00\n", "line\nbreak\udcff", collections.Counter("aab"), ["tuple", []]],
        "arrays": [np.arange(6, dtype=np.uint8).reshape(2, 3).T, np.zeros((0, 2), np.float32), np.array(True)],
    }
    assert repr(decode_message(encode_message(message) + b"   ")) == repr(message)


@pytest.mark.parametrize("value", [object(), np.array([None]), np.ones(1, jnp.bfloat16), range(2)])
def test_unsupported_type_is_rejected(value):
    with pytest.raises(UserError, match="Cannot send type"):
        encode_message([value])


def test_pickle_is_not_decoded():
    object_array = io.BytesIO()
    np.save(object_array, np.array([None]))
    for data in (pickle.dumps((None, 1)), b'["array",null]\n' + object_array.getvalue(), b'["range",[1]]\n'):
        with pytest.raises(ValueError):
            decode_message(data)
