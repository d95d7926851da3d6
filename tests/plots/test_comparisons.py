import io

import numpy as np

from cnf_jax.plots.comparisons import draw_heat_map, draw_score_against_cost, find_pareto_front

INVALID_MATHTEXT = r"$\nonsense$"


def test_heat_map_labels_each_cell_with_its_value():
    figure = draw_heat_map(
        np.array([[1, np.nan, 3], [4, 5, 6]]),
        (INVALID_MATHTEXT, ["a", INVALID_MATHTEXT]),
        ("c", ["x", "y", "z"]),
        INVALID_MATHTEXT,
    )
    cell_texts = {text.get_position(): text.get_text() for text in figure.axes[0].texts}
    assert len(cell_texts) == 5 and (cell_texts[2, 0], cell_texts[0, 1]) == ("3.00", "4.00")
    figure.savefig(io.BytesIO())


def test_heat_map_shows_three_significant_digits_of_small_values():
    figure = draw_heat_map(np.array([[0.00123, 0.5]]), ("r", ["a"]), ("c", ["x", "y"]), "mae")
    assert [text.get_text() for text in figure.axes[0].texts] == ["0.00123", "0.5"]


def test_pareto_front_follows_decreasing_scores_if_lower_is_better():
    costs, errors = np.array([1.0, 2, 3]), np.array([5.0, 6, 4])
    figure = draw_score_against_cost(
        ["a", "b", "c"], errors, 0 * errors, {"cost": costs}, "mae", higher_is_better=False
    )
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[1, 5], [3, 4]]


def test_score_against_cost_omits_unknown_costs():
    costs, scores = np.array([4, 1, 2, 2, np.nan, 3]), np.array([9.0, 5, 6, 7, 10, 7])
    assert find_pareto_front(costs, scores) == [1, 3, 0]
    figure = draw_score_against_cost(
        [INVALID_MATHTEXT] * 6, scores, np.nan * scores, {"a": costs, "b": np.nan * costs}, "score"
    )
    assert [axes.get_xlabel() for axes in figure.axes] == ["a"]
    figure.savefig(io.BytesIO())
