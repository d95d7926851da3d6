from xml.etree import ElementTree

import numpy as np

from cnf_jax.plots.output import render_figure
from cnf_jax.plots.regression import draw_predicted_against_true


def test_each_value_has_a_scatter_panel_with_the_identity_line():
    targets, predictions = np.array([[1.0, 7], [2, 7], [3, 7]]), np.array([[1.5, 7], [9, np.nan], [-4, np.inf]])
    figure = draw_predicted_against_true(targets, predictions, [r"$\nonsense$", "bell\a"], title="$^$")
    varying_panel, constant_panel = figure.axes
    assert varying_panel.collections[0].get_offsets().tolist() == [[1, 1.5], [2, 9], [3, -4]]
    assert not varying_panel.collections[0].get_rasterized()
    for axes, minimum, maximum in ((varying_panel, -4, 9), (constant_panel, 7, 7)):
        low, high = axes.get_xlim()
        assert low < minimum and maximum < high and axes.get_ylim() == (low, high)
        assert axes.lines[0].get_xydata().tolist() == [[low, low], [high, high]]
    assert {r"$\nonsense$", "bell ", "$^$"} <= set(ElementTree.fromstring(render_figure(figure, "svg")).itertext())


def test_large_inputs_are_limited_to_9_panels_of_5000_rasterized_points():
    targets = np.arange(6000 * 12).reshape(6000, 12)
    figure = draw_predicted_against_true(targets, targets + 1, [f"v{index}" for index in range(12)])
    assert [axes.get_title() for axes in figure.axes] == [f"v{index}" for index in range(9)]
    scatter = figure.axes[0].collections[0]
    x, y = scatter.get_offsets().T
    assert scatter.get_rasterized() and len(np.unique(x)) == 5000 and (y == x + 1).all()
    assert figure.get_supxlabel() == "Showing the first 9 of 12 values and 5,000 of 6,000 examples"
