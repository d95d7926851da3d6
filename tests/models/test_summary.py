import flax.linen as nn
import jax
import numpy as np
import pytest

from cnf_jax import create_model, summarize

CIFAR, MNIST, PART_LABELS = (32, 32, 3), (28, 28, 1), (250, 250, 3)
SPARSE, SEGMENTATION = {"connectivity": "sparse"}, {"task": "segmentation", "num_classes": 3}
PAPER_MODELS = [
    (CIFAR, {"layers": 8, "channels": 128}, 18_006_666, 21.2e6),
    (CIFAR, {"layers": 16, "channels": 256} | SPARSE, 1_782_134, 2e6),
    (CIFAR, {"layers": 8, "channels": 8, "doubling": True} | SPARSE, 246_758, 81 * 8 * 8 * 64),
    (MNIST, {"layers": 8, "channels": 64}, 4_504_778, 5.3e6),
    (MNIST, {"layers": 16, "channels": 32} | SPARSE, 218_262, 249e3),
    (PART_LABELS, {"layers": 8, "channels": 16} | SPARSE | SEGMENTATION, 81_861, 93e3),
    (PART_LABELS, {"layers": 8, "channels": 64} | SEGMENTATION, 7_052_163, 8.0e6),
]


@pytest.mark.parametrize(("shape", "options", "exact", "paper"), PAPER_MODELS)
def test_parameter_counts_of_the_paper_models(shape, options, exact, paper):
    model = create_model("fabric", **options)
    summary = summarize(model, input_shape=shape)
    assert summary.parameters == exact
    assert summary.table_1.parameters == pytest.approx(paper, rel=0.01)

    # The stored arrays also contain the clipped ends of each band, which are two entries per tap.
    arrays = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, *shape), np.float32))["params"]
    edges = len(model.create_fabric_spec(shape).topology.edges)
    assert sum(leaf.size for leaf in jax.tree.leaves(arrays)) == exact + 9 * 2 * edges * ("connectivity" in options)


def test_multiply_add_and_activation_counts():
    summary = summarize(create_model("fabric", layers=8, channels=128), CIFAR)
    assert round(summary.multiply_adds / 1e9, 2) == 2.22
    assert summary.activations == 8 * 128 * (1024 + 256 + 64 + 16 + 4 + 1)


def test_small_fabric_matches_analytic_counts():
    """The scales have lengths 4 and 2. The terms are the stem, two same edges, and four edges costed at length 2."""
    summary = summarize(create_model("fabric", layers=2, channels=(2, 3), num_classes=5), (4, 1))
    assert summary.multiply_adds == 3 * (1 * 2 * 4 + 2 * 2 * 4 + 3 * 3 * 2 + 4 * 2 * 3 * 2) + 3 * 5
    assert (summary.paths, summary.response_maps, summary.table_1) == (4, 10, None)


@pytest.mark.parametrize(
    ("task", "prefix"),
    [
        ("classification", "Dense fabric"),
        ("segmentation", "Dense segmentation fabric"),
        ("joint", "Dense joint fabric"),
    ],
)
def test_title_names_only_tasks_with_a_per_pixel_head(task, prefix):
    model = create_model("fabric", layers=2, channels=2, task=task, num_mask_classes=2)
    assert summarize(model, (2, 1)).title == f"{prefix} on 2×1: 2 layers, 2 scales, 2 channels"


def test_options_change_the_parameter_count():
    def count_parameters(**options):
        return summarize(create_model("fabric", layers=4, channels=8, num_classes=2, **options), (8, 8, 1)).parameters

    stem, norms, head, edges = 9 * 8, 2 * 4 * 4 * 8, 8 * 2 + 2, 3 * 10 + 2 * 3
    assert count_parameters(share_scales=True) == (3 * 3 + 2) * 9 * 64 + stem + norms + head
    assert count_parameters(node="maxout") == 2 * (edges * 9 * 64 + stem + norms) + head
    assert (
        count_parameters(connectivity="sparse", band=15) == count_parameters() == edges * 9 * 64 + stem + norms + head
    )


def test_huge_fabric_is_summarized_without_allocation():
    summary = summarize(create_model("fabric", layers=1000, channels=50_000), CIFAR)
    assert summary.parameters > 10**14 and "e4" in str(summary).splitlines()[-1]


def test_parameters_of_a_custom_model_are_counted():
    class Linear(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.Dense(5)(x)

    assert summarize(Linear(), (4, 3)).parameters == 20
