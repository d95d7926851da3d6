import base64
import dataclasses
import io
import re

import numpy as np
import pytest
from PIL import Image

import cnf_jax
from cnf_jax.errors import UserError
from cnf_jax.fabric.naming import to_named
from cnf_jax.fabric.topology import Edge, Node

PATH = ("layer_0/inner_down_to_1", "layer_1/same_to_1", "layer_2/down_to_2")


def get_edge_widths(figure, name="edges"):
    """Returns the line width of each edge in the collections labeled `name`, by edge label."""
    collections = [each for axes in figure.axes for each in axes.collections if each.get_label() == name]
    return {
        Edge(*(Node(*map(int, end)) for end in endpoints)).label: width
        for each in collections
        for endpoints, width in zip(
            each.get_segments(), np.resize(each.get_linewidths(), len(each.get_paths())), strict=True
        )
    }


def get_annotations(figure):
    return {(text.get_text(), tuple(text.xy)) for axes in figure.axes for text in axes.texts}


def draw_untrained(*arguments, shape=(4, 4, 1), **options):
    return cnf_jax.draw_fabric(cnf_jax.create_model("fabric", **options), *arguments, input_shape=shape)


def test_edge_width_increases_with_strength(finished_run):
    trained = cnf_jax.load(finished_run)
    arrays, widths = to_named(trained.variables), get_edge_widths(cnf_jax.draw_fabric(trained))
    strengths = {label: np.mean(arrays[f"params/{label.replace('/', '/edges/')}/kernel"] ** 2) for label in widths}
    assert len(widths) == 6
    assert np.all(np.diff([widths[label] for label in sorted(strengths, key=strengths.get)]) >= 0)
    assert len(set(widths.values())) >= 5


def test_custom_values_and_highlight():
    figure = draw_untrained({PATH[0]: -1, PATH[1]: 3, PATH[2]: np.nan}, PATH[1:], layers=3)
    assert (
        list(get_edge_widths(figure)) == list(PATH[:2])
        and get_edge_widths(figure)[PATH[0]] < get_edge_widths(figure)[PATH[1]]
    )
    assert set(get_edge_widths(figure, "highlight")) == set(PATH[1:])
    assert len(get_edge_widths(figure, "plain")) == 2 + 2 * 7 + 2 - 2
    assert Image.open(io.BytesIO(figure._repr_png_())).format == "PNG"


def test_pruned_fabric_accepts_values_of_removed_edges():
    figure = draw_untrained(dict.fromkeys([*PATH, "layer_1/same_to_0"], 1), layers=3, scales=3, edges=PATH)
    assert set(get_edge_widths(figure)) == set(PATH) and len(get_edge_widths(figure, "removed")) == 18 - 3
    (nodes,) = (each for each in figure.axes[0].collections if each.get_label() == "nodes")
    assert nodes.get_offsets().tolist() == [[0, 0], [0, 1], [1, 1], [2, 2]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {("output\n(label)", (2, 2))}),
        ({"task": "joint", "num_mask_classes": 2}, {("output\n(label)", (2, 2)), ("output\n(mask)", (2, 0))}),
        ({"exits": (2, 3)}, {("exit", (1, 0)), ("exit", (2, 0)), ("output\n(label)", (2, 1))}),
    ],
)
def test_input_outputs_and_exits_are_annotated(options, expected):
    assert get_annotations(draw_untrained(layers=3, **options)) == {("input", (0, 0)), *expected}


def test_deep_fabric_wraps_into_several_rows():
    figure = draw_untrained(layers=70, shape=(3, 1))
    assert len(figure.axes) == 3 and len(get_edge_widths(figure, "plain")) == 2 + 69 * 7 + 2
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["3", "2", "1"]


def test_invalid_arguments_raise_user_error():
    with pytest.raises(UserError, match="no edge layer_9/same_to_0"):
        draw_untrained(None, ["layer_9/same_to_0"], layers=3)
    with pytest.raises(UserError, match="input_shape"):
        draw_untrained(shape=None)
    with pytest.raises(UserError, match="no edges"):
        cnf_jax.draw_fabric(cnf_jax.create_model("vgg"))


def test_html_has_the_diagram_the_summary_and_escaped_names(finished_run):
    targets = (cnf_jax.TargetSpec("label", "classification", ("<script>", "a&b")),)
    trained = dataclasses.replace(cnf_jax.load(finished_run), targets=targets)
    html = trained._repr_html_()
    assert "&lt;script&gt;, a&amp;b" in html and "<script>" not in html and "multiply-adds" in html
    assert Image.open(io.BytesIO(base64.b64decode(re.search('base64,(.*?)"', html)[1]))).width > 300
    html = dataclasses.replace(trained, model_name="resnet18", options={}, variables=None)._repr_html_()
    assert "parameters" in html and "<img" not in html
