"""Precision-recall curves."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from cnf_jax.plots.output import create_figure, format_caption

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_NAMED_CURVES = 10
_MAX_NAME_LENGTH = 24


def draw_precision_recall(
    precisions: Float[np.ndarray, "recalls classes"],
    scores: Float[np.ndarray, " classes"],
    class_names: Sequence[str],
    title: str,
    axis_label: str,
    score_name: str,
) -> "Figure":
    """Draws a curve per class whose `precisions` are not -1, and their mean. The legend has the ten lowest `scores`."""
    figure, recalls = create_figure(7.5, 4.5), np.linspace(0, 1, len(precisions))
    axes = figure.add_subplot(xlabel="recall", ylabel=axis_label, xlim=(0, 1), ylim=(0, 1.02))
    class_indices = sorted(np.flatnonzero(precisions[0] >= 0).tolist(), key=lambda index: scores[index])
    for index in class_indices[_MAX_NAMED_CURVES:]:
        axes.plot(recalls, precisions[:, index], color="0.8", linewidth=0.5)
    curves = [(class_names[index], [index], dict[str, Any]()) for index in class_indices[:_MAX_NAMED_CURVES]]
    if len(class_indices) > 1:
        curves.append(("mean", class_indices, {"color": "black", "linewidth": 2.5}))
    lines = [axes.plot(recalls, precisions[:, indices].mean(1), **style)[0] for _, indices, style in curves]
    captions = [
        f"{scores[indices].mean():.3f}  {format_caption(name, _MAX_NAME_LENGTH)}" for name, indices, _ in curves
    ]
    for text in figure.legend(lines, captions, loc="outside right center", title=score_name).get_texts():
        text.set_parse_math(False)
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    return figure
