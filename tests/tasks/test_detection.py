import contextlib
import csv
import dataclasses
import io
import json
import signal

import jax
import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import cnf_jax
from cnf_jax.cli.main import main
from cnf_jax.data.boxes import stack_boxes
from cnf_jax.runtime.host_messages import decode_message, encode_message
from cnf_jax.runtime.signals import RunInterrupted
from cnf_jax.tasks.detection import Detection
from cnf_jax.tasks.detection_analysis import count_errors
from cnf_jax.tasks.detection_loss import assign_boxes, compute_image_loss
from cnf_jax.tasks.detection_writers import open_detection_writer
from tests.helpers import call_at_step, create_tiny_config, prepare_test_experiment, run_python


def create_points(side, strides=(4, 8, 16, 32)):
    grids = [(stride, np.arange(stride / 2, side, stride)) for stride in strides]
    return np.float32([(x, y, stride) for stride, centers in grids for y in centers for x in centers])


def test_every_box_from_a_pixel_to_the_whole_image_gets_a_point():
    random, points = np.random.RandomState(0), create_points(256)
    sizes = np.exp(random.uniform(0, np.log(256), (200, 2)))
    corners = random.uniform(0, 256 - sizes)
    boxes = np.hstack([corners, corners + sizes, np.zeros((200, 2))]).astype(np.float32)
    _, is_assigned = jax.jit(jax.vmap(assign_boxes, (None, 0)))(points, boxes[:, None])
    assert is_assigned.any(1).all() and is_assigned.sum(1).max() <= 32


def test_loss_agrees_with_a_loop():
    points = create_points(32, (4, 8))
    outputs = np.hstack([np.random.RandomState(0).normal(size=(len(points), 6)), points]).astype(np.float32)
    boxes = stack_boxes([np.float32([[3, 5, 16, 14, 1, 0], [17, 17, 32, 32, 0, 1]])], 3)[0]
    expected = 0
    for *logits, left, top, right, bottom, x, y, stride in outputs.astype(np.float64):
        targets, weights = np.zeros(2), np.array([not (x >= 17 and y >= 17), 1])
        if stride == 4 and abs(x - 9.5) <= 6 and abs(y - 9.5) <= 4.5:
            box = np.array([x, y, x, y]) + stride * np.exp([left, top, right, bottom]) * [-1, -1, 1, 1]
            lower, upper = np.minimum(box, boxes[0, :4]), np.maximum(box, boxes[0, :4])
            intersection, hull = (lower[2:] - upper[:2]).clip(0).prod(), (upper[2:] - lower[:2]).prod()
            union = (box[2:] - box[:2]).prod() + 13 * 9 - intersection
            targets[1] = intersection / union
            expected += 2 * (1 - targets[1] + (hull - union) / hull)
        expected += (weights * (np.logaddexp(0, logits) - targets * logits)).sum()
    assert jax.jit(compute_image_loss)(outputs, boxes) == pytest.approx(expected, rel=1e-4)


def score_with_pycocotools(truth, results):
    with contextlib.redirect_stdout(io.StringIO()):
        evaluator = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return evaluator.stats[:2].tolist()


def score_with_task(detections, boxes):
    task = Detection(cnf_jax.TargetSpec("boxes", "detection", ("a", "b", "absent")))
    states = [
        decode_message(encode_message(task.collect_metric_states(["ap_per_class"], found[None], {"boxes": true[None]})))
        for found, true in zip(detections, stack_boxes(boxes), strict=True)
    ]
    return {name: task.get_metric(name).compute_score([state[name] for state in states]) for name in states[0]}


def test_scores_agree_with_the_summary_of_pycocotools():
    random, boxes, detections, truth, results = np.random.RandomState(0), [], [], COCO(), []
    truth.dataset = {"info": {}, "images": [], "annotations": [], "categories": [{"id": 0}, {"id": 1}]}
    for image_id, count in enumerate([6, 0, 9, 4]):
        corners, sizes = random.uniform(0, 80, (2, count, 2)).round() + 5
        boxes.append(np.column_stack([corners, corners + sizes, random.randint(2, size=count), np.arange(count) == 3]))
        found = np.vstack([boxes[-1][1:], [[0, 0, 9, 9, 0, 0]]])
        noisy_corners = found[:, :4] + random.uniform(-2, 2, (len(found), 4))
        detections.append(np.column_stack([noisy_corners, random.uniform(size=len(found)), found[:, 4]]))
        truth.dataset["images"].append({"id": image_id})
        for x, y, right, bottom, label, is_crowd in boxes[-1].tolist():
            fields = {"id": len(truth.dataset["annotations"]) + 1, "area": 1, "iscrowd": is_crowd, "category_id": label}
            truth.dataset["annotations"].append({"image_id": image_id, "bbox": [x, y, right - x, bottom - y], **fields})
        for x, y, right, bottom, score, label in detections[-1].tolist():
            box = [x, y, right - x, bottom - y]
            results.append({"image_id": image_id, "category_id": label, "bbox": box, "score": score})
    truth.createIndex()
    scores = score_with_task(detections, boxes)
    assert [scores["map50_95"], scores["map50"]] == pytest.approx(score_with_pycocotools(truth, results))
    assert 0.2 < scores["map50_95"] < scores["map50"] < 1 and scores["ap_per_class"]["absent"]["ap50"] is None


def test_image_with_over_100_objects_can_score_1_and_no_detections_score_0():
    boxes = np.float32([(10 * index, 0, 10 * index + 8, 8, 0, 0) for index in range(150)])
    assert score_with_task([boxes + np.float32([0, 0, 0, 0, 1, 0])], [boxes])["map50"] == pytest.approx(1)
    assert score_with_task([boxes[:0]], [boxes])["map50"] == 0


def test_errors_count_duplicates_and_wrong_classes_but_not_crowds():
    boxes = np.float32([[0, 0, 9, 9, 0, 0], [20, 0, 29, 9, 0, 0], [40, 0, 90, 50, 0, 1]])
    detections = np.float32(
        [[0, 0, 9, 9, 0.9, 0], [0, 0, 9, 8, 0.8, 0], [20, 0, 29, 9, 0.7, 1], [50, 5, 59, 9, 0.6, 0]]
    )
    assert count_errors(detections, boxes) == (2, 1, 2)
    assert count_errors(detections[:0], boxes) == (2, 2, 0) and count_errors(detections, boxes[:0]) == (0, 0, 4)


def create_scene(seed):
    """Returns a noise image with a red or green rectangle in each half, and their boxes."""
    random = np.random.RandomState(seed)
    image, boxes = random.randint(80, size=(48, 64, 3)).astype(np.uint8), []
    for left in (0, 32):
        (width, height), label = random.randint(8, 20, 2), random.randint(2)
        x, y = left + random.randint(2, 30 - width), random.randint(2, 46 - height)
        image[y : y + height, x : x + width, label] = 230
        boxes.append([int(value) for value in (x, y, x + width, y + height, label)])
    return image, boxes


def write_split(directory, seeds):
    directory.mkdir(parents=True)
    content = {
        "info": {},
        "images": [],
        "annotations": [],
        "categories": [{"id": 5, "name": "=red"}, {"id": 9, "name": "green"}],
    }
    for seed in seeds:
        image, boxes = create_scene(seed)
        Image.fromarray(image).save(directory / f"{seed:04}.png")
        content["images"].append({"id": seed, "file_name": f"{seed:04}.png", "height": 48, "width": 64})
        for x, y, right, bottom, label in boxes:
            fields = {"id": len(content["annotations"]) + 1, "area": 1, "iscrowd": 0, "category_id": 5 + 4 * label}
            content["annotations"].append({"image_id": seed, "bbox": [x, y, right - x, bottom - y], **fields})
    (directory / "_annotations.coco.json").write_text(json.dumps(content))


@pytest.fixture(scope="module")
def detector_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("detector")
    for split, seeds in {"train": range(64), "valid": range(64, 72), "test": range(72, 88)}.items():
        write_split(directory / "data" / split, seeds)
    config = cnf_jax.get_config("custom")
    config.data.dir, config.train.steps, config.train.precision = str(directory / "data"), 200, "float32"
    config.model.layers, config.model.scales, config.evaluate.every_epochs = 3, 2, 10
    return directory, cnf_jax.train(config, directory / "run")


@pytest.mark.slow
def test_detector_learns_and_every_command_reports_the_same_boxes(detector_run, tmp_path, capsys):
    directory, result = detector_run
    run, images = str(directory / "run"), directory / "data/test"
    assert result["test"]["map50"] > 0.9 and result["test"]["count"] == 16

    main(["predict", run, str(images), f"--output={tmp_path}/boxes.json", "--min-score=0.01", "--precision=float32"])
    results = json.loads((tmp_path / "boxes.json").read_text())
    test_images = [create_scene(seed)[0] for seed in range(72, 88)]
    corners = np.vstack(cnf_jax.load(run).predict(test_images, min_score=0.01, precision="float32"))[:, :4]
    for entry, box in zip(results, np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).tolist(), strict=True):
        assert entry["bbox"] == pytest.approx(box, abs=0.006)
        entry["bbox"] = box  # rounding to 0.01 pixels can move a box across an IoU threshold
    scores = score_with_pycocotools(COCO(images / "_annotations.coco.json"), results)
    assert scores == pytest.approx([result["test"]["map50_95"], result["test"]["map50"]])

    capsys.readouterr()
    main(["evaluate", run, str(images), f"--output={tmp_path}/report", f"--overlays={tmp_path}/worst.png"])
    assert json.loads(capsys.readouterr().out)["map50"] == pytest.approx(result["test"]["map50"])
    assert {"per_class.csv", "precision_recall.png", "worst_images.png"} < {
        *map(str, (path.name for path in (tmp_path / "report").iterdir()))
    }

    scenes = [create_scene(seed) for seed in range(100, 109)]
    mosaic = np.vstack([np.hstack([image for image, _ in scenes[row : row + 3]]) for row in (0, 3, 6)])
    Image.fromarray(mosaic).save(path := tmp_path / "mosaic.png")
    main(["predict", run, str(path), f"--overlays={tmp_path}/pictures", "--precision=float32"])
    header, *rows = csv.reader(capsys.readouterr().out.splitlines())
    assert header == ["file", "label", "score", "x_min", "y_min", "x_max", "y_max"]
    assert {row[1] for row in rows} == {"'=red", "green"}
    assert Image.open(tmp_path / "pictures/mosaic_boxes.jpg").size == (192, 144)
    detections = cnf_jax.load(run).predict(mosaic, precision="float32")
    np.testing.assert_allclose(np.float32([row[2:] for row in rows]), detections[:, [4, 0, 1, 2, 3]], atol=0.01)
    offsets = [[64 * (index % 3), 48 * (index // 3)] * 2 + [0] for index in range(9)]
    boxes = np.vstack([np.add(scene[1], offset) for scene, offset in zip(scenes, offsets, strict=True)])
    _, missed_count, false_count = count_errors(detections[detections[:, 4] > 0.5], np.pad(boxes, [(0, 0), (0, 1)]))
    assert missed_count <= 1 and false_count <= 2

    image, boxes = create_scene(100)
    enlarged = cnf_jax.load(run).predict(image.repeat(3, 0).repeat(3, 1), precision="float32", min_score=0.5)
    assert count_errors(enlarged, np.pad(np.multiply(boxes, [3, 3, 3, 3, 1]), [(0, 0), (0, 1)])) == (2, 0, 0)

    main(["export", run, f"--output={tmp_path}/app/model.onnx", f"--script={tmp_path}/app/detect.py"])
    process = run_python("app/detect.py", "app/model.onnx", path, cwd=tmp_path, PYTHONPATH="")
    exported = np.float32([line.split("\t")[2:] for line in process.stdout.splitlines()])
    np.testing.assert_allclose(exported, detections[:, [4, 0, 1, 2, 3]], atol=0.02)


@pytest.mark.slow
def test_pruned_detector_keeps_its_heads_and_is_plotted(detector_run, tmp_path):
    directory, result = detector_run
    pruned = cnf_jax.prune(directory / "run", tmp_path / "pruned", multiply_adds=0.7, config={"train": {"steps": 60}})
    assert pruned["parameters"] < result["parameters"] and pruned["test"]["map50"] > 0.8
    main(["plot", str(tmp_path / "pruned"), "--format=png"])
    assert {"fabric.png", "curves.png", "precision_recall.png"} <= {
        path.name for path in (tmp_path / "pruned/plots").iterdir()
    }


@pytest.mark.slow
def test_fine_tuning_keeps_the_head_and_takes_the_category_ids_of_the_data(detector_run):
    directory, _ = detector_run
    dataset = dataclasses.replace(cnf_jax.load_dataset("custom", directory / "data"), category_ids=(7, 11))
    config = cnf_jax.get_config("custom")
    config.init_from = str(directory / "run")
    experiment = prepare_test_experiment(config, dataset)
    assert experiment.model_spec.targets[0].parameters["category_ids"] == [7, 11]
    assert experiment.inherited_weights.keys() == experiment.model_spec.weight_shapes.keys()


@pytest.mark.parametrize(("names", "message"), [(["a/1.jpg", "b/001.png"], "same image_id"), (["a.dcm"], "DICOM")])
def test_writer_refuses_inputs_whose_boxes_would_be_wrong(names, message, tmp_path):
    with pytest.raises(cnf_jax.UserError, match=message):
        open_detection_writer([(tmp_path / name, name) for name in names], tmp_path / "boxes.json", ("a",), (0,))


@pytest.mark.slow
def test_detector_of_arrays_resumes_exactly(tmp_path, monkeypatch):
    images, boxes = zip(*map(create_scene, range(8)), strict=True)
    examples = {"input": np.stack(images), "boxes": [[], *boxes[1:]]}
    validation = {"input": examples["input"][:1], "boxes": [boxes[0][:1]]}
    dataset = cnf_jax.Dataset(examples, examples, validation, class_names=("red", "green"))
    config = create_tiny_config(
        model={"stride": 4},
        train={"steps": 12, "batch_size": 4, "patch_size": 32, "protocol": "merged"},
        augment={"preset": "scenes"},
    )
    cnf_jax.train(config, tmp_path / "whole", dataset)
    call_at_step(monkeypatch, 4, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(RunInterrupted):
        cnf_jax.train(config, tmp_path / "resumed", dataset)
    assert cnf_jax.train(config, tmp_path / "resumed", dataset)["resumed_from"] > 0
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "resumed")}) == 1
    assert cnf_jax.evaluate(cnf_jax.load(tmp_path / "whole"), examples)["count"] == 8


def create_letters(count, seed):
    """Returns images with two of the letters b and d, each the mirror image of the other, and their boxes."""
    random, letter = np.random.RandomState(seed), np.zeros((16, 12, 1), np.uint8)
    letter[:, :3] = letter[9:] = 255
    images, boxes = random.randint(60, size=(count, 32, 64, 1)).astype(np.uint8), []
    for image in images:
        corners, labels = random.randint(2, 14, (2, 2)) + np.array([[0, 0], [32, 0]]), random.randint(2, size=2)
        for (x, y), label in zip(corners, labels, strict=True):
            image[y : y + 16, x : x + 12] |= letter[:, ::-1] if label else letter
        boxes.append(np.column_stack([corners, corners + np.array([12, 16]), labels]))
    return {"input": images, "boxes": boxes}


@pytest.mark.slow
def test_default_flips_stop_in_time_to_learn_mirrored_classes(tmp_path):
    config = cnf_jax.get_config("custom")
    config.evaluate.every_epochs = 25
    dataset = cnf_jax.Dataset(create_letters(64, 0), create_letters(32, 1), create_letters(32, 2), ("b", "d"))
    result = cnf_jax.train(config, tmp_path, dataset)
    rows = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    score_with_flips = next(row["validation"]["map50"] for row in rows if row["step"] == 200)
    assert score_with_flips < 0.8 and result["test"]["map50"] > 0.95


@pytest.mark.slow
def test_sweep_selects_a_detector_by_its_average_precision(detector_run, tmp_path):
    config = cnf_jax.get_config("custom")
    config.data.dir, config.model.layers, config.model.scales = str(detector_run[0] / "data"), 2, 2
    results = cnf_jax.sweep(config, tmp_path, {"train.steps": [1, 60]})
    assert results.best["train.steps"].tolist() == [60]
