import csv
import dataclasses
import functools
import json

import flax.linen as nn
import jax
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import cnf_jax
from cnf_jax import hosts
from cnf_jax.data.columns import IGNORE
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.data.preprocessing import Preprocessing
from cnf_jax.data.volume_spec import VolumeSpec
from cnf_jax.evaluation import surface_distance
from cnf_jax.evaluation.case_scores import ClassScores, score_case
from cnf_jax.evaluation.evaluator import score_with_cases
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.reports import evaluation_report, run_plots
from cnf_jax.runtime.host_messages import decode_message, encode_message
from cnf_jax.training.config import parse_config
from tests.helpers import create_test_spec

SPACING, CLASS_NAMES = (0.7, 1.1, 3.0), ("background", "liver", "tumor")


def create_random_mask(seed, shape=(12, 10, 7)):
    return ndimage.gaussian_filter(np.random.RandomState(seed).randn(*shape), 1.5) > 0.02


def compute_reference_hd95(first_mask, second_mask, spacing):
    """Applies the definition voxel by voxel."""
    steps, surfaces = np.vstack([np.eye(first_mask.ndim, dtype=int), -np.eye(first_mask.ndim, dtype=int)]), []
    for mask in (first_mask, second_mask):
        voxels = set(map(tuple, np.argwhere(mask)))
        surfaces.append(np.array([x for x in voxels if not voxels.issuperset(map(tuple, x + steps))]) * spacing)
    distances = np.linalg.norm(surfaces[0][:, None] - surfaces[1][None], axis=-1)
    return max(np.percentile(distances.min(axis), 95) for axis in (0, 1))


@pytest.mark.parametrize("voxels_per_query", [0, 10**6], ids=["tree", "transform"])
@pytest.mark.parametrize("shape", [(12, 10, 7), (20, 15)])
def test_scores_match_the_definition(shape, voxels_per_query, monkeypatch):
    monkeypatch.setattr(surface_distance, "_VOXELS_PER_QUERY", voxels_per_query)
    first, second = (np.pad(create_random_mask(seed, shape), (3, 0)) for seed in (0, 1))
    spacing = SPACING[: len(shape)]
    (scores,) = score_case(first.astype(np.int8), second.astype(np.int8), spacing, [1])
    assert scores.dice == pytest.approx(2 * (first & second).sum() / (first.sum() + second.sum()))
    assert scores.hd95_mm == pytest.approx(compute_reference_hd95(first, second, spacing))


def test_scores_match_simpleitk():
    sitk = pytest.importorskip("SimpleITK")
    masks = [np.pad(create_random_mask(seed, (24, 20, 9)), 1).astype(np.int8) for seed in (2, 3)]
    images = [sitk.GetImageFromArray(mask.T.astype(np.uint8)) for mask in masks]
    for image in images:
        image.SetSpacing(SPACING)
    contours = [sitk.BinaryContour(image, fullyConnected=False) for image in images]
    percentiles = []
    for source, target in (contours, contours[::-1]):
        distances = sitk.SignedMaurerDistanceMap(target, squaredDistance=False, useImageSpacing=True)
        percentiles.append(np.percentile(sitk.GetArrayFromImage(distances)[sitk.GetArrayFromImage(source) > 0], 95))
    (overlap := sitk.LabelOverlapMeasuresImageFilter()).Execute(*images)
    assert score_case(*masks, SPACING, [1])[0][:2] == pytest.approx((overlap.GetDiceCoefficient(), max(percentiles)))


def test_empty_masks_and_ignored_voxels():
    predicted, true = np.array([[1, 1, 1, 0, 3, 4]], np.int8), np.array([[1, 1, IGNORE, 2, 0, IGNORE]], np.int8)
    unmatched = ClassScores(0.0, 13.0, is_unmatched=True)  # the diagonal of 5 × 12 mm
    assert score_case(predicted, true, (5, 2), [1, 2, 3, 4]) == [(1.0, 0.0, False), unmatched, unmatched, ClassScores()]


class LogitsAsInputs(nn.Module):
    def __call__(self, x, train):
        return x


@pytest.fixture(scope="module")
def trained():
    cnf_jax.register_model("logits_as_inputs", LogitsAsInputs)
    preprocessing = Preprocessing((6, 5, 4, 3), "float32", mean=(0.0,) * 3, deviation=(1.0,) * 3)
    model_spec = create_test_spec(
        "logits_as_inputs", {}, preprocessing, {"mask": CLASS_NAMES}, config={"data": {"background": 0}}
    )
    input_spec = dataclasses.replace(model_spec.file_intake, volume=VolumeSpec((1.4, 1.1, 3.0)))
    return TrainedModel.from_variables(dataclasses.replace(model_spec, file_intake=input_spec), {})


def create_examples(native_masks, inputs, spacing=SPACING):
    """Returns examples whose files have twice the resolution of `inputs` along the first axis."""
    readers = (functools.partial(tuple, (mask, spacing)) for mask in native_masks)
    names = np.array([f"case_{index}.nii.gz" for index in range(len(inputs))])
    return {"input": inputs, "mask": native_masks[:, 1::2], "native_mask": np.fromiter(readers, object), "name": names}


@pytest.fixture(scope="module")
def examples():
    random = np.random.RandomState(0)
    native_masks, predicted = (
        random.randint(3, size=(5, 12, 5, 4)).astype(np.int8),
        random.randint(3, size=(5, 6, 5, 4)),
    )
    native_masks[:2], predicted[1:3] = (
        native_masks[:2] % 2,
        predicted[1:3] % 2,
    )  # the tumor is in neither mask of case 1
    return create_examples(native_masks, np.eye(3, dtype=np.float32)[predicted])


@pytest.mark.parametrize("batch_size", [1, 4])
def test_evaluate_averages_the_cases_on_their_own_grids(trained, examples, batch_size):
    scores = cnf_jax.evaluate(trained, examples, batch_size=batch_size, precision="float32")
    expected_means = []
    for class_index in (1, 2):
        cases = []
        for x, read_mask in zip(examples["input"], examples["native_mask"], strict=True):
            first, second = x.argmax(-1).repeat(2, 0) == class_index, read_mask()[0] == class_index
            if first.any() and second.any():
                dice = 2 * (first & second).sum() / (first.sum() + second.sum())
                cases.append((dice, compute_reference_hd95(first, second, SPACING)))
            elif first.any() or second.any():
                cases.append((0, np.linalg.norm([8.4, 5.5, 12])))
        row = scores["per_class"][CLASS_NAMES[class_index]]
        expected_means.append(np.mean(cases, 0))
        assert (row["case_dice"], row["hd95_mm"]) == pytest.approx(expected_means[-1])
    assert (scores["case_dice"], scores["hd95_mm"]) == pytest.approx(np.mean(expected_means, 0))
    assert [row["unmatched_cases"] for row in scores["per_class"].values()] == [None, 0, 2]
    json.dumps(scores, allow_nan=False)


@pytest.mark.parametrize("host_count", [2, 7])
def test_hosts_score_each_case_once(trained, examples, host_count, monkeypatch):
    expected_scores, exchanges = score_with_cases(trained, examples, (), "float32"), ([], [])

    def gather_values(pending_exchanges, value):
        values = next(pending_exchanges)
        values.append(decode_message(encode_message(value)))
        return values

    predictor = trained.create_predictor("float32", None)
    monkeypatch.setattr(TrainedModel, "create_predictor", lambda *arguments: predictor)
    monkeypatch.setattr(jax, "process_count", lambda: host_count)
    for host_index in reversed(range(host_count)):  # the last call receives the values of all hosts
        monkeypatch.setattr(jax, "process_index", functools.partial(int, host_index))
        monkeypatch.setattr(hosts, "gather_values", functools.partial(gather_values, iter(exchanges)))
        scores = score_with_cases(trained, examples, (), "float32")
    for key in ("case_dice", "hd95_mm"):
        assert scores[key] == pytest.approx(expected_scores[key])


@pytest.mark.slow
def test_report_has_a_row_per_case_and_slices(trained, examples, tmp_path, monkeypatch, capsys):
    for module in (evaluation_report, run_plots):
        monkeypatch.setattr(module, "read_split_examples", lambda *arguments: examples)
    paths = {"output_directory": tmp_path / "report", "overlays_path": tmp_path / "slices.png"}
    evaluation_report.report_evaluation(
        trained, parse_config({}), (), workdir=None, data_directory=None, split=None, **paths
    )
    scores = json.loads(capsys.readouterr().out)
    rows = list(csv.DictReader((tmp_path / "report/cases.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert [row["file"] for row in rows] == list(examples["name"])
    assert [row["dice(tumor)"] for row in rows[:3]] == ["0.0", "", "0.0"]
    mean_distance = np.mean([float(row["hd95_mm(liver)"]) for row in rows])
    assert mean_distance == pytest.approx(scores["per_class"]["liver"]["hd95_mm"])
    assert np.asarray(Image.open(tmp_path / "slices.png")).std() > 10
    assert len(cnf_jax.plot(trained, formats=(), only="slices").figures["slices"].axes) == 5 * 6


@pytest.mark.slow
def test_training_scores_cases_only_on_the_test_split(tmp_path):
    native_masks = np.stack([create_random_mask(seed, (16, 8, 4)) for seed in range(4)]).astype(np.int8)
    examples = create_examples(native_masks, native_masks[:, ::2, ..., None].astype(np.float32))
    input_spec = InputSpec("image", 3, 1, "float32", volume=VolumeSpec((1.4, 1.4, 3.0)))
    dataset = cnf_jax.Dataset(examples, examples, examples, mask_class_names=CLASS_NAMES[:2], intake=input_spec)
    config = {
        "model": {"layers": 2, "channels": 2, "scales": 2},
        "train": {"steps": 2, "batch_size": 8, "patch_size": (8, 4, 4)},
        "augment": {"preset": "light"},
        "log": {"preview": True},
    }
    result = cnf_jax.train(config, tmp_path, dataset)
    assert result["test"]["hd95_mm"] > 0 and "hd95_mm" not in result["validation"]
    assert (tmp_path / "augmented_batch.png").exists()
