import io

import numpy as np
import pytest

from cnf_jax.errors import UserError
from cnf_jax.plots.curves import compute_mean_curve, draw_curves, draw_run_curves

LONG_RUN = [{"epoch": 0.5, "loss": 3.0}, {"epoch": 1.0, "loss": 2.0, "validation": {"loss": 2.5, "accuracy": 0.25}}]
SHORT_RUN = [{"epoch": 0.5, "loss": 5.0}]


def get_drawn_values(figure):
    return {
        axes.get_ylabel(): {line.get_label(): list(line.get_ydata()) for line in axes.lines} for axes in figure.axes
    }


def test_mean_curve_averages_the_runs_that_logged_each_epoch():
    np.testing.assert_allclose(
        compute_mean_curve([LONG_RUN, SHORT_RUN], "training", "loss"), [[0.5, 1], [4, 2], [2**0.5, 0]]
    )


def test_draw_curves_has_one_panel_per_split_with_the_metric():
    assert [axes.get_title() for axes in draw_curves({"a": [LONG_RUN]}, "loss").axes] == ["training", "validation"]
    figure = draw_curves({r"$\nonsense$": [LONG_RUN, SHORT_RUN]}, "accuracy", title="$^$")
    assert [axes.lines[0].get_xydata().tolist() for axes in figure.axes] == [[[1, 25]]]
    figure.savefig(io.BytesIO())  # raises if the names are parsed as mathtext
    with pytest.raises(UserError, match="nothing to draw"):
        draw_curves({"a": [SHORT_RUN]}, "accuracy")


def test_draw_run_has_one_panel_per_scalar_metric():
    scores = {"count": 9, "loss": 2.5, "auc": None, "per_class": {"a": {}}, "mask": {"accuracy": 0.5}}
    figure = draw_run_curves([*SHORT_RUN, {"epoch": 1.0, "loss": 2.0, "validation": scores}])
    drawn = get_drawn_values(figure)
    assert drawn == {"loss": {"training": [5, 2], "validation": [2.5]}, "mask accuracy (%)": {"validation": [50]}}


@pytest.mark.parametrize(("metric_name", "axis_label", "scale"), [("mae", "mae", 1), ("accuracy", "accuracy (%)", 100)])
@pytest.mark.parametrize("has_validation", [False, True])
def test_draw_run_plots_any_training_metric(metric_name, axis_label, scale, has_validation):
    row = {"step": 3, "epoch": 1.0, metric_name: 0.5, "loss": 2.0, "strengths": {"layer_1/same_to_0": 0.1}}
    if has_validation:
        row["validation"] = {"count": 9, metric_name: 0.25, "loss": 2.5}
    loss_panel, metric_panel = draw_run_curves([row]).axes
    assert (loss_panel.get_ylabel(), metric_panel.get_ylabel()) == ("loss", axis_label)
    expected = [0.5 * scale, 0.25 * scale] if has_validation else [0.5 * scale]
    assert [line.get_ydata()[0] for line in metric_panel.lines] == expected


def test_draw_run_accepts_a_task_without_a_training_metric_or_a_validation_loss():
    scores = {"count": 9, "angle_error": 30.0, "r2": None, "per_value": {"angle": {"mae": 30.0}}}
    rows = [{"step": 1, "epoch": 0.5, "loss": 3.0}, {"step": 2, "epoch": 1.0, "loss": 2.0, "validation": scores}]
    assert get_drawn_values(draw_run_curves(rows)) == {
        "loss": {"training": [3, 2]},
        "angle_error": {"validation": [30]},
    }
    assert [axes.get_title() for axes in draw_curves({"a": [rows]}, "loss").axes] == ["training"]
    assert [axes.get_title() for axes in draw_curves({"a": [rows]}, "angle_error").axes] == ["validation"]
    with pytest.raises(UserError, match=r"'per_value'.*nothing to draw"):
        draw_curves({"a": [rows]}, "per_value")
