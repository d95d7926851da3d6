from xml.etree import ElementTree

import numpy as np

from cnf_jax.plots.confusion import draw_confusion
from cnf_jax.plots.output import render_figure


def test_class_names_are_plain_text_in_svg():
    names = [r"$\nonsense$", "<b>&", "bell\a"]
    svg = ElementTree.fromstring(render_figure(draw_confusion(np.eye(3, dtype=int), names, "$^$"), "svg"))
    assert {r"$\nonsense$", "<b>&", "bell ", "$^$"} <= set(svg.itertext())


def test_large_matrix_labels_classes_and_lists_frequent_errors():
    counts = 5 * np.eye(1000, dtype=int)
    counts[0, 0], counts[700, 3], counts[12, 999] = 0, 2, 9
    matrix, error_panel, _ = draw_confusion(counts, [f"c{index}" for index in range(1000)]).axes
    assert [label.get_text() for label in error_panel.get_yticklabels()] == ["c12 → c999", "c700 → c3"]
    assert [bar.get_width() for bar in error_panel.patches] == [9, 2]
    assert len(matrix.collections[0].get_offsets()) == 1001
    # Class 0 never occurs, so each row index is one less than its class index.
    assert all(label.get_text() == f"c{label.get_position()[1] + 1}" for label in matrix.get_yticklabels())
