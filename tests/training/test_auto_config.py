import numpy as np
import pytest

import cnf_jax
from cnf_jax.configs.overrides import apply_overrides
from cnf_jax.data.dataset import TargetSpec, create_numbered_names
from cnf_jax.tasks.base import DatasetStatistics
from cnf_jax.tasks.registry import create_task
from cnf_jax.training.auto_config import infer_config
from cnf_jax.training.config import get_explicit_values, parse_config
from cnf_jax.training.experiment import validate_config_names
from cnf_jax.training.statistics import measure_run_lengths

PHOTOS = DatasetStatistics(False, 350, (64, 48), (35,) * 10)
CELLS = DatasetStatistics(True, 140, (2048, 2048), (99, 1))
ALL_STATISTICS = [
    PHOTOS,
    CELLS,
    DatasetStatistics(False, 3, (1, 1), (2, 1)),
    DatasetStatistics(False, 10**6, (224, 224), (10**6, 1, 0)),
    DatasetStatistics(False, 500, (8192,), (250, 250), is_audio=True),
    DatasetStatistics(False, 500, (60_000,), (250, 250), validation_count=80),
    DatasetStatistics(True, 50, (3, 500), (6, 4), run_lengths=(40, 40)),
    DatasetStatistics(True, 9, (20, 300, 300), (6, 4), has_mixed_sizes=True),
]


def infer_values(statistics, explicit_values):
    name, task_name = ("mask", "segmentation") if statistics.is_per_pixel else ("label", "classification")
    task = create_task(TargetSpec(name, task_name, create_numbered_names(len(statistics.class_counts))))
    overrides = infer_config(task, statistics, explicit_values)
    return {key: value for override in overrides for key, value in override.values.items()}


def resolve_config(statistics, **flags):
    """Returns the config `custom` with `flags`, in whose names `__` stands for a dot, and with the inferred keys."""
    overrides = {key.replace("__", "."): text for key, text in flags.items()}
    raw_config = apply_overrides(cnf_jax.get_config("custom"), overrides)
    config = parse_config(raw_config)
    return config.with_keys(infer_values(statistics, get_explicit_values(raw_config, config)))


@pytest.mark.parametrize("statistics", ALL_STATISTICS, ids=str)
def test_custom_config_leaves_inferred_keys_unset_and_disables_flips(statistics):
    config = resolve_config(statistics)
    validate_config_names(config)
    assert config.with_keys(infer_values(statistics, {})) == config
    assert not config.augment.flip and config.train.min_steps >= 500 and config.train.keep == "best"


def test_patches_loss_and_metric_follow_task_and_class_balance():
    photos, cells = resolve_config(PHOTOS), resolve_config(CELLS)
    assert (photos.train.patch_size, photos.loss.dice, photos.loss.class_weights) == ((), 0, ())
    assert (cells.train.patch_size, cells.loss.dice, cells.evaluate.best_by) == ((128, 128), 1, "dice")
    imbalanced = resolve_config(PHOTOS._replace(class_counts=(340, 10)))
    assert (imbalanced.loss.class_weights, imbalanced.evaluate.best_by) == (("balanced",), "balanced_accuracy")


@pytest.mark.parametrize(("counts", "background"), [((99, 1), 0), ((22, 78), 1), ((1, 99), 1), ((2, 3, 5), 2)])
def test_background_is_most_frequent_class(counts, background):
    assert resolve_config(CELLS._replace(class_counts=counts)).data.background == background


def test_run_lengths_count_every_axis_and_skip_ignored_pixels():
    mask = np.zeros((6, 8), np.int8)
    mask[:, 2:4], mask[:, 7] = 3, -1
    assert measure_run_lengths([mask, mask], 4) == (2 * 30 / (12 + 5), 2 * 12 / (6 + 2))


@pytest.mark.parametrize(
    ("size", "run_lengths", "stride"),
    [
        ((360, 480), (90, 6, 20, 40), 4),
        ((360, 480), (90, 3, 20, 40), 2),  # one thin class
        ((360, 480), (300, 9), 2),  # small objects on a background
        ((360, 480), (300, 4), 1),
        ((360, 480), (), 1),
        ((64, 64), (30, 30), 2),
        ((12, 200, 200), (30, 30), 1),
    ],
)
def test_stride_of_masks_follows_the_run_lengths_of_the_classes(size, run_lengths, stride):
    statistics = DatasetStatistics(True, 100, size, (5, 4, 3, 2), run_lengths=run_lengths)
    assert resolve_config(statistics).model["stride"] == stride
    assert resolve_config(statistics, model__stride="1").model["widths"][0] == 0.5


@pytest.mark.parametrize(
    ("size", "sizes"),
    [((32, 32), [32, 16, 8]), ((64, 64), [32, 16, 8]), ((224, 224), [56, 28, 14, 7]), ((8, 8), [8, 4, 2])],
)
def test_image_classifier_has_a_stride_and_a_bounded_coarsest_scale(size, sizes):
    config = resolve_config(PHOTOS._replace(median_size=size))
    topology = cnf_jax.create_model(**config.model | {"name": "fabric"}).create_fabric_spec((*size, 3)).topology
    assert [height for height, _ in topology.sizes] == sizes and config.optimizer.muon_stem


def test_stride_follows_the_size_after_padding_and_downsampling():
    images = PHOTOS._replace(median_size=(128, 128))
    assert resolve_config(images, data__downsample="4").model["stride"] == 1
    assert resolve_config(images, data__pad="-32").model["stride"] == 2


def test_stride_lengthens_the_schedule():
    series = DatasetStatistics(False, 500, (60_000,), (250, 250))
    epochs = [resolve_config(series, model__stride=stride).train.epochs for stride in ("1", "4")]
    assert epochs == [9, 35]  # 2**28 samples times the stride, in epochs of 32 batches of 16


def test_only_photographs_with_classes_are_mirrored_and_not_until_the_end():
    photographs = PHOTOS._replace(has_photographs=True)
    assert (resolve_config(photographs).augment.flip, resolve_config(photographs).augment.flip_until) == (True, 0.75)
    assert resolve_config(photographs, augment__flip="true").augment.flip_until == 1
    assert not resolve_config(photographs, augment__preset="none").augment.flip
    assert not resolve_config(CELLS._replace(has_photographs=True)).augment.flip


def test_many_images_are_only_shifted():
    assert resolve_config(PHOTOS).augment.preset == "photos"
    assert resolve_config(PHOTOS._replace(example_count=45_000)).augment.preset == "shifts"


def test_inferred_options_suit_a_custom_edge_and_doubling():
    series = DatasetStatistics(False, 300, (251,), (150, 150))
    assert resolve_config(series).model["resampling"] == "pooling"
    assert "resampling" not in resolve_config(series, model__edge="other").model
    assert resolve_config(series, model__max_channels="64").model["doubling"]
    assert resolve_config(series, model__doubling="true").model["max_channels"] == 128
    assert resolve_config(series, optimizer__name="muon").optimizer == resolve_config(series).optimizer


def test_few_validation_series_are_trained_on_unless_a_flag_needs_them():
    series = DatasetStatistics(False, 30, (251,), (15, 15), validation_count=6)
    assert resolve_config(series).train.protocol == "merged"
    for config in (
        resolve_config(series, train__keep="best"),
        resolve_config(series, data__fold="0"),
        resolve_config(series, evaluate__best_by="loss"),
        resolve_config(series._replace(validation_count=50)),
        resolve_config(series._replace(is_audio=True)),
        resolve_config(PHOTOS._replace(validation_count=6)),
    ):
        assert (config.train.protocol, config.train.keep) == ("holdout", "best")


def test_explicit_flags_override_inference_and_affect_later_rules():
    config = resolve_config(CELLS, augment__preset="none", loss__dice="0", train__keep="last", train__epochs="2")
    assert (config.augment.preset, config.loss.dice, config.train.keep, config.train.min_steps) == (
        "none",
        0,
        "last",
        0,
    )
    assert resolve_config(CELLS, train__patch_size="none").train.patch_size == ()
    assert resolve_config(CELLS, train__patch_size="64").train.batch_size == 4 * resolve_config(CELLS).train.batch_size
    data = resolve_config(PHOTOS, data__groups="(1)", data__size="8,9").data
    assert data.get_reader_options() == {"groups": "(1)", "size": (8, 9)}


@pytest.mark.parametrize(
    "flags",
    [{"model__channels": "256"}, {"model__channels": "4,8"}, {"model__doubling": "false"}, {"model__name": "resnet18"}],
)
def test_inferred_model_options_are_valid_with_overrides(flags):
    for statistics in ALL_STATISTICS:
        validate_config_names(resolve_config(statistics, **flags))
