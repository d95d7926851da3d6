"""Small fabrics with random weights, shared by the pruning tests."""

import numpy as np

from cnf_jax.data.preprocessing import fit_preprocessing
from cnf_jax.inference.trained_model import TrainedModel
from tests.helpers import create_random_variables, create_test_spec

RAW_INPUTS = np.random.RandomState(0).randint(256, size=(3, 4, 4, 1)).astype(np.uint8)


def create_random_fabric(**options):
    options = {"layers": 4, "channels": 3, "num_classes": 2, "edge": "convolution"} | options
    target = "mask" if options.get("task") == "segmentation" else "label"
    model_spec = create_test_spec("fabric", options, fit_preprocessing(RAW_INPUTS, "dataset"), {target: ("a", "b")})
    return TrainedModel.from_variables(model_spec, create_random_variables(model_spec.model, model_spec.input_shape))


def create_gates(trained, get_gate_value):
    def create_gate(layer_group, edge):
        return np.float32(
            [[get_gate_value(f"layer_{layer}/{edge.name}")] * len(RAW_INPUTS) for layer in layer_group.layers]
        )

    layer_groups = trained.fabric_spec.topology.layer_groups
    return {group.name: {edge.name: create_gate(group, edge) for edge in group.edges} for group in layer_groups}


def select_edge_labels(trained, budget):
    scores = {edge.label: np.cos(index) ** 2 for index, edge in enumerate(sorted(trained.fabric_spec.topology.edges))}
    return [edge.label for edge in budget.select_edges(trained, scores).kept]
