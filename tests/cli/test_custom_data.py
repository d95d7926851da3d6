"""`cnf-jax train`, `predict` and `evaluate` on a directory of custom data."""

import contextlib
import csv
import dataclasses
import io
import json
import shutil

import numpy as np
import pytest
import safetensors
import tifffile
from PIL import Image
from sklearn.metrics import confusion_matrix

import cnf_jax
from cnf_jax import UserError
from cnf_jax.cli.main import main
from cnf_jax.data.custom.prediction_inputs import list_inputs
from cnf_jax.tasks.writers import MaskWriter
from tests.helpers import ROOT, create_bar_examples, prepare_test_experiment, run_python

TINY_OVERRIDES = [
    "model.layers=2",
    "model.channels=4",
    "model.scales=2",
    "train.precision=float32",
    "log.tensorboard=false",
]
FORMAT_1, FORMAT_2 = (ROOT / f"tests/fixtures/format_{version}" for version in (1, 2))
CLASS_NAMES = ("=row $^$", "column")


def run_train(directory, *keys):
    flags = [f"--config.{key}" for key in (f"data.dir={directory / 'data'}", *TINY_OVERRIDES, *keys)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["train", "--config=custom", f"--workdir={directory / 'run'}", *flags]) == 0
    return output.getvalue()


def read_table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def write_photos(directory, examples):
    for index, (image, label) in enumerate(zip(examples["input"], examples["label"], strict=True)):
        (directory / CLASS_NAMES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(directory / CLASS_NAMES[label] / f"{index}.png")


def write_cells(directory, sizes, seed):
    """Writes 16-bit images and their masks. At 8 bits, the foreground would equal the background."""
    random = np.random.RandomState(seed)
    for name in ("images", "masks"):
        (directory / name).mkdir(parents=True)
    for index, size in enumerate(sizes):
        mask = random.rand(*size) < 0.1
        tifffile.imwrite(
            directory / f"images/{index}.tif", (1030 + random.randint(20, size=size) + 80 * mask).astype("u2")
        )
        Image.fromarray(255 * mask.astype(np.uint8)).save(directory / f"masks/{index}.png")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """A directory with labelled images in `data`, a workdir `run`, and what the run printed in `output`."""
    directory = tmp_path_factory.mktemp("photos")
    write_photos(directory / "data", create_bar_examples(60, 0, size=8))
    (directory / "output").write_text(run_train(directory, "train.steps=40"))
    return directory


def test_train_prints_inferred_keys_records_splits_and_recognizes_a_finished_run(photos, capsys):
    output, result = (photos / "output").read_text(), json.loads((photos / "run/result.json").read_text())
    assert "train.batch_size=32" in output and "train.steps" not in output and result["test"]["accuracy"] > 0.8
    splits = json.loads((photos / "run/splits.json").read_text())
    assert len({name for names in splits.values() for name in names}) == 60
    assert len(splits["test"]) == result["test"]["count"] and np.ptp(Image.open(photos / "run/augmented_batch.png"))
    assert "already finished" in run_train(photos, "train.steps=40")
    assert main(["evaluate", str(photos / "run")]) == 0
    assert json.loads(capsys.readouterr().out) == result["test"]


def test_model_is_stored_in_the_newest_format(photos):
    with safetensors.safe_open(photos / "run/model.safetensors", "numpy") as file:
        assert json.loads(file.metadata()["cnf_jax"])["format_version"] == 3


def test_predict_converts_files_and_continues_after_an_unreadable_one(photos, tmp_path, capsys):
    images = create_bar_examples(3, 5, size=8)["input"][..., 0]
    Image.fromarray(images[0]).convert("RGB").save(tmp_path / "a.PNG")
    (tmp_path / "b.png").write_bytes(b"no image")
    Image.fromarray(images[1].repeat(3, 0).repeat(3, 1)).save(tmp_path / "c.bmp")
    tifffile.imwrite(tmp_path / "d.tif", images[2].astype(np.uint16) * 257)
    assert main(["predict", str(photos / "run"), str(tmp_path), "--output", str(tmp_path / "labels.csv")]) == 1
    assert "b.png" in capsys.readouterr().err
    rows, expected = read_table(tmp_path / "labels.csv"), cnf_jax.load(photos / "run").predict(images)
    assert [row["file"] for row in rows] == [str(tmp_path / name) for name in ("a.PNG", "c.bmp", "d.tif")]
    np.testing.assert_allclose([float(row["p(column)"]) for row in rows], expected[:, 1], atol=0.02)
    assert [row["label"] for row in rows] == [("'=row $^$", "column")[label] for label in expected.argmax(-1)]


def test_format_1_model_predicts_files(tmp_path, capsys):
    Image.fromarray(create_bar_examples(37, 1)["input"][0, ..., 0]).save(tmp_path / "a.png")
    assert main(["predict", str(FORMAT_1), str(tmp_path / "a.png"), "--precision=float32"]) == 0
    expected = json.loads((FORMAT_1 / "probabilities.json").read_text())[0]
    assert list(map(float, capsys.readouterr().out.split(",")[-2:])) == pytest.approx(expected, abs=1e-5)


def test_evaluate_ranks_mislabelled_files_first(photos, tmp_path, capsys):
    examples = create_bar_examples(20, 7, size=8)
    examples["label"][:3] ^= 1
    write_photos(tmp_path / "more", examples)
    assert main(["evaluate", str(photos / "run"), str(tmp_path / "more"), f"--output={tmp_path}"]) == 0
    probabilities = cnf_jax.load(photos / "run").predict(examples["input"], precision="float32")
    expected = confusion_matrix(examples["label"], probabilities.argmax(-1))
    assert [
        list(map(int, list(row.values())[1:])) for row in read_table(tmp_path / "confusion.csv")
    ] == expected.tolist()
    assert json.loads(capsys.readouterr().out)["per_class"]["column"]["recall"] == expected[1, 1] / expected[1].sum()
    ranking = [int(row["file"].split("/")[1].removesuffix(".png")) for row in read_table(tmp_path / "mistakes.csv")]
    assert len(ranking) == 20 and (np.diff(probabilities[ranking, examples["label"][ranking]]) > -1e-5).all()
    assert len(read_table(tmp_path / "per_class.csv")) == 2 and (tmp_path / "confusion.png").exists()


def test_masks_of_mixed_sizes_give_the_spec_of_the_format_2_fixture(tmp_path):
    """The fixture was trained on these files, so the tests below use it instead of training on masks."""
    write_cells(tmp_path, [(12 + index, 16) for index in range(10)], 0)
    config = cnf_jax.get_config("custom")
    config.data.dir = tmp_path
    model_spec, stored = prepare_test_experiment(config).model_spec, cnf_jax.load(FORMAT_2)
    assert (model_spec.dataset_input_spec, model_spec.classes) == (stored.dataset_input_spec, stored.classes)
    assert model_spec.is_tiled and model_spec.main_task.background == 0


def test_predicted_masks_have_the_input_size_and_values_and_replace_only_predictions(tmp_path, capsys):
    write_cells(tmp_path, [(5, 7), (40, 33)], 1)
    predict_argv = ["predict", str(FORMAT_2), str(tmp_path / "images")]
    assert (
        main([*predict_argv, f"--output={tmp_path / 'out'}"])
        == main([*predict_argv, f"--output={tmp_path / 'out'}"])
        == 0
    )
    for index in range(2):
        names = f"out/{index}_mask.png", f"masks/{index}.png"
        actual, expected = (np.asarray(Image.open(tmp_path / name)) for name in names)
        assert actual.shape == expected.shape and (actual == expected).mean() > 0.96 and actual.max() == 255
    shutil.copy(tmp_path / "masks/1.png", tmp_path / "masks/1_mask.png")
    assert main([*predict_argv, f"--output={tmp_path / 'masks'}"]) == 1
    assert "not a recorded output" in capsys.readouterr().err and not (tmp_path / "masks/0_mask.png").exists()


def test_evaluate_ranks_the_worst_mask_first(tmp_path, capsys):
    write_cells(tmp_path / "more", [(9, 30), (20, 20), (11, 8)], 2)
    Image.open(tmp_path / "more/masks/1.png").rotate(90).save(tmp_path / "more/masks/1.png")
    flags = [f"--output={tmp_path}", f"--overlays={tmp_path / 'sheet.png'}"]
    assert main(["evaluate", str(FORMAT_2), str(tmp_path / "more"), *flags]) == 0
    scores, (worst, *others) = json.loads(capsys.readouterr().out), read_table(tmp_path / "mistakes.csv")
    assert worst["file"].endswith("1.tif") and float(worst["dice"]) < 0.4 < 0.8 < float(others[0]["dice"])
    wrong_pixel_count = sum(int(row["wrong_pixels"]) for row in (worst, *others))
    assert scores["accuracy"] == pytest.approx(1 - wrong_pixel_count / (270 + 400 + 88))
    assert Image.open(tmp_path / "sheet.png").size == (58, 60)


def test_fine_tuning_inherits_the_input_spec(photos, tmp_path):
    write_photos(tmp_path, create_bar_examples(20, 0, size=12))
    config = cnf_jax.get_config("custom")
    config.data.dir, config.init_from = tmp_path, str(photos / "run")
    model_spec, source = prepare_test_experiment(config).model_spec, cnf_jax.load(photos / "run")
    assert (model_spec.options, model_spec.preprocessing) == (source.options, source.preprocessing)
    config.data.size = 12
    assert prepare_test_experiment(config).model_spec.input_shape == (12, 12, 1)


def test_files_do_not_inherit_the_normalization_of_another_white_level(photos, tmp_path):
    source = cnf_jax.load(FORMAT_1)
    digits = dataclasses.replace(source, file_intake=dataclasses.replace(source.file_intake, white=16))
    config = {"data": {"name": "custom", "dir": photos / "data"}, "init_from": "given"}
    normalizations = [prepare_test_experiment(config, source=each).config.data.normalize for each in (source, digits)]
    assert normalizations == ["source", "dataset"]


def test_predict_replaces_only_its_unedited_output(photos, tmp_path, capsys):
    predict_argv = ["predict", str(photos / "run"), str(next(photos.glob("data/*/0.png")))]
    (tmp_path / "labels.csv").write_text("file,label\n0.png,column\n")
    assert main([*predict_argv, f"--output={tmp_path / 'labels.csv'}"]) == 1
    assert "not a recorded output" in capsys.readouterr().err
    assert (tmp_path / "labels.csv").read_text() == "file,label\n0.png,column\n"
    predict_argv.append(f"--output={tmp_path / 'predicted.csv'}")
    assert main(predict_argv) == main(predict_argv) == 0
    edited = (tmp_path / "predicted.csv").read_text().replace("0.png,", "0.png,checked ")
    (tmp_path / "predicted.csv").write_text(edited)
    assert main(predict_argv) == 1 and "has changed since" in capsys.readouterr().err
    assert (tmp_path / "predicted.csv").read_text() == edited


def test_predict_reports_unsupported_files_and_keeps_its_table_if_no_file_is_read(photos, tmp_path, capsys):
    image_path = shutil.copy(next(photos.glob("data/*/0.png")), tmp_path)
    for name in ("scan.xyz", "notes.txt", "LICENSE"):
        (tmp_path / name).write_text("content")
    predict_argv = ["predict", str(photos / "run"), str(tmp_path), f"--output={tmp_path / 'predicted.csv'}"]
    assert main(predict_argv) == 1
    errors = capsys.readouterr().err
    assert "scan.xyz: its format is not supported" in errors and "1 of 2 files" in errors
    (tmp_path / "0.png").write_bytes(b"no image")
    assert main(predict_argv) == 1
    assert [row["file"] for row in read_table(tmp_path / "predicted.csv")] == [image_path]


def test_evaluate_keeps_an_edited_report(photos, tmp_path, capsys):
    evaluate_argv = ["evaluate", str(photos / "run"), f"--output={tmp_path}"]
    assert main(evaluate_argv) == 0
    edited = (tmp_path / "mistakes.csv").read_text() + "checked by hand\n"
    (tmp_path / "mistakes.csv").write_text(edited)
    assert main(evaluate_argv) == 1 and "mistakes.csv exists, and has changed" in capsys.readouterr().err
    assert (tmp_path / "mistakes.csv").read_text() == edited


@pytest.mark.parametrize("source", ["digest_file", "original_data", "moved_data"])
def test_evaluate_scores_only_the_test_examples_of_a_renamed_copy(photos, tmp_path, capsys, source):
    run, copy = shutil.copytree(photos / "run", tmp_path / "run"), shutil.copytree(photos / "data", tmp_path / "copy")
    for path in list(copy.glob("*/*.png")):
        Image.open(path).save(path.with_name(f"copy_{path.stem}.bmp"))
        path.unlink()
    if source == "digest_file":
        (copy / "column" / min(path.name for path in (copy / "column").iterdir())).unlink()
    else:
        (run / "example_digests.json").unlink(missing_ok=True)
    if source != "original_data":
        config = json.loads((run / "config.json").read_text())
        config["data"]["dir"] = str(tmp_path / "deleted")
        (run / "config.json").write_text(json.dumps(config))
    assert main(["evaluate", str(run), str(copy), f"--output={tmp_path / 'report'}"]) == 0
    test_names = json.loads((run / "splits.json").read_text())["test"]
    expected = {name.replace("/", "/copy_").replace(".png", ".bmp") for name in test_names}
    scored = {row["file"].lstrip("'") for row in read_table(tmp_path / "report/mistakes.csv")}
    assert scored == {name for name in expected if (copy / name).exists()}


def test_evaluate_rejects_a_directory_of_training_examples_unless_that_split_is_requested(photos, tmp_path, capsys):
    for name in json.loads((photos / "run/splits.json").read_text())["train"][:6]:
        (tmp_path / "copy" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(photos / "data" / name, tmp_path / "copy" / name)
    evaluate_argv = ["evaluate", str(photos / "run"), str(tmp_path / "copy"), f"--output={tmp_path / 'report'}"]
    assert main(evaluate_argv) == 1 and "trained or validated on every example" in capsys.readouterr().err
    assert main([*evaluate_argv, "--split=train"]) == 0 and json.loads(capsys.readouterr().out)["count"] == 6


def test_mask_writer_skips_earlier_predictions_and_keeps_edited_masks(tmp_path):
    def create_writer(output=tmp_path):
        return MaskWriter(list_inputs([tmp_path], pytest.fail), output, cnf_jax.load(FORMAT_2).file_intake)

    Image.new("L", (5, 4)).save(tmp_path / "a.png")
    with pytest.raises(UserError, match=r"End --output in \.png"):
        create_writer(tmp_path / "mask.jpg")
    for _ in range(2):
        assert create_writer().input_paths == [tmp_path / "a.png"]
        create_writer().write(tmp_path / "a.png", np.zeros((4, 5), int))
        assert (tmp_path / "a_mask.png").exists()
    Image.new("L", (5, 4), 255).save(tmp_path / "a_mask.png")
    with pytest.raises(UserError, match="has changed since it was written"):
        create_writer()


def test_arrays_are_converted_like_files(photos):
    trained, image = cnf_jax.load(photos / "run"), create_bar_examples(1, 5, size=8)["input"][0]
    larger_16_bit_image = image.repeat(3, 0).repeat(3, 1).astype(np.uint16) * 257
    expected = trained.predict(image, precision="float32")
    np.testing.assert_allclose(trained.predict(larger_16_bit_image, precision="float32"), expected, atol=1e-5)


def test_resizing_mask_model_predicts_at_the_input_size(tmp_path):
    trained = cnf_jax.load(FORMAT_2)
    trained = dataclasses.replace(
        trained, is_tiled=False, file_intake=dataclasses.replace(trained.file_intake, size=(8, 8))
    )
    image = np.random.RandomState(0).randint(1030, 1130, (16, 24), np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", image)
    ((_, outputs),) = trained.create_predictor("float32").predict_files([tmp_path / "a.tif"], pytest.fail)
    assert 0 < outputs["mask"].mean() < 1
    actual = trained.predict(image, precision="float32").argmax(-1)
    np.testing.assert_array_equal(actual, outputs["mask"].repeat(2, 0).repeat(3, 1))


def test_evaluate_scores_no_training_file_of_a_changed_data_directory(photos, tmp_path, capsys):
    splits = json.loads((photos / "run/splits.json").read_text())
    run, data = shutil.copytree(photos / "run", tmp_path / "run"), shutil.copytree(photos / "data", tmp_path / "data")
    for name in splits["test"][2:]:
        (data / name).unlink()
    assert set(cnf_jax.load_dataset("custom", data).test["name"]) - set(splits["test"])
    evaluate_argv = ["evaluate", str(run / "model.safetensors"), str(data), f"--config.data.dir={data}"]
    assert main([*evaluate_argv, f"--output={tmp_path}"]) == 0 and "has changed" in capsys.readouterr().err
    assert {row["file"].lstrip("'") for row in read_table(tmp_path / "mistakes.csv")} == set(splits["test"][:2])

    assert main([*evaluate_argv, f"--output={data / 'report'}"]) == 1 and "outside" in capsys.readouterr().err
    assert (
        main([*evaluate_argv, f"--output={run / 'data.json'}"]) == 1 and "Pass a directory" in capsys.readouterr().err
    )
    model_file = shutil.copy(run / "model.safetensors", tmp_path)
    assert main(["evaluate", model_file, f"--config.data.dir={data}"]) == 1 and "held out" in capsys.readouterr().err


def test_dice_scores_the_foreground_even_if_it_is_the_most_frequent_class():
    mask = np.random.RandomState(0).rand(1, 8, 8) < 0.7
    examples = {"input": np.full((1, 8, 8, 1), 1040, np.uint16), "mask": mask}
    scores = cnf_jax.evaluate(cnf_jax.load(FORMAT_2), examples, precision="float32")
    assert scores["dice"] == scores["per_class"]["foreground"]["dice"] != scores["per_class"]["background"]["dice"]


def test_workdir_inside_the_data_directory_is_rejected(photos, capsys):
    assert main(["train", "--config=custom", f"--config.data.dir={photos}/data", f"--workdir={photos}/data/run"]) == 1
    assert "outside" in capsys.readouterr().err


@pytest.mark.slow
def test_measurement_script_runs(tmp_path):
    script_argv = [
        "experiments/own_data.py",
        "microscopy",
        f"--scratch={tmp_path}",
        f"--output={tmp_path}",
        "--side=320",
    ]
    process = run_python(
        *script_argv, "--images=8", "--config.train.steps=2", *(f"--config.{key}" for key in TINY_OVERRIDES)
    )
    assert process.returncode == 0, process.stderr
    script_argv[1] = "tiles"
    assert run_python(*script_argv).returncode == 0
    assert json.loads((tmp_path / "own_data_microscopy.json").read_text())["best_threshold_dice"] < 0.5
    assert json.loads((tmp_path / "own_data_tiles.json").read_text())["mask_size"] == [320, 320]
