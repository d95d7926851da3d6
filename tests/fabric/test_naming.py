import numpy as np
import pytest

from cnf_jax import UserError, create_model
from cnf_jax.fabric.naming import from_named, to_named
from tests.helpers import assert_trees_close, create_random_variables

VARIABLES = create_random_variables(create_model("fabric", layers=5, channels=3), (4, 4, 2))


def test_named_arrays_are_per_layer_and_round_trip():
    named = to_named(VARIABLES)
    stacked = VARIABLES["params"]["layers_1_to_3"]["edges"]["down_to_1"]["kernel"]
    np.testing.assert_array_equal(named["params/layer_3/edges/down_to_1/kernel"], stacked[2])
    assert named["params/layer_4/edges/inner_down_to_2/kernel"].shape == (3, 3, 3, 3)
    assert_trees_close(from_named(named, VARIABLES), VARIABLES, 0)


def test_from_named_reports_extra_misshapen_and_missing_arrays():
    named = to_named(VARIABLES)
    with pytest.raises(UserError, match="no variable params/extra"):
        from_named(named | {"params/extra": np.zeros(1)}, VARIABLES)
    with pytest.raises(UserError, match="params/stem/kernel has shape"):
        from_named(named | {"params/stem/kernel": np.zeros(1)}, VARIABLES)
    del named["batch_stats/layer_2/scale_0/mean"]
    with pytest.raises(UserError, match="batch_stats/layer_2/scale_0/mean is missing"):
        from_named(named, VARIABLES)
