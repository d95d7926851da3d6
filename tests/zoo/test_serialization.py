import dataclasses
import json
import pickle
import shutil

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from PIL import Image

import cnf_jax
from cnf_jax import UserError
from cnf_jax.training.resume_validation import describe_data
from cnf_jax.zoo.model_sources import MODEL_FILE
from cnf_jax.zoo.serialization import compute_model_digest, serialize_model
from tests.helpers import ROOT, assert_trees_close, create_bar_dataset

FORMAT_1 = ROOT / "tests/fixtures/format_1"
FORMAT_2 = ROOT / "tests/fixtures/format_2"


def copy_with_header_changes(source, target, **changes):
    with safetensors.safe_open(source / MODEL_FILE, "numpy") as file:
        header = json.loads(file.metadata()["cnf_jax"]) | changes
    arrays = safetensors.numpy.load_file(source / MODEL_FILE)
    safetensors.numpy.save_file(arrays, target, {"cnf_jax": json.dumps(header)})
    return target


def assert_format_1_predictions(source):
    actual = cnf_jax.load(source).predict(create_bar_dataset().test["input"][:4], precision="float32")
    np.testing.assert_allclose(actual, json.loads((FORMAT_1 / "probabilities.json").read_text()), atol=1e-5)


def test_format_1_model_reproduces_its_stored_predictions():
    assert_format_1_predictions(FORMAT_1)


@pytest.mark.parametrize("lowering", ["separate", "merged", "shifts", "triton"])
def test_model_with_a_removed_or_gpu_lowering_predicts_on_a_cpu(lowering, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    options = cnf_jax.load(FORMAT_1).options | {"lowering": lowering}
    assert_format_1_predictions(copy_with_header_changes(FORMAT_1, tmp_path / MODEL_FILE, options=options))


def test_format_2_model_reproduces_its_file_conversion_tiled_predictions_and_mask(tmp_path):
    """The file is 8-bit RGB, and the model takes 16-bit grayscale."""
    trained, expected = cnf_jax.load(FORMAT_2), np.array(json.loads((FORMAT_2 / "probabilities.json").read_text()))
    probabilities = trained.predict(trained.file_intake.read(FORMAT_2 / "image.png"), precision="float32")
    np.testing.assert_allclose(probabilities[..., 1], expected, atol=1e-5)
    trained.file_intake.write_mask(tmp_path / "mask.png", probabilities.argmax(-1))
    np.testing.assert_array_equal(Image.open(tmp_path / "mask.png"), 255 * (expected > 0.5))


def test_model_with_a_fortran_ordered_array_round_trips(finished_run, tmp_path):
    trained = cnf_jax.load(finished_run)
    head = trained.variables["params"]["label_head"]
    head["kernel"] = np.asfortranarray(head["kernel"])
    (tmp_path / "copy").write_bytes(serialize_model(trained))
    copy = cnf_jax.load(tmp_path / "copy")
    assert_trees_close(copy.variables, trained.variables, 0)
    assert (copy.preprocessing, copy.class_names) == (trained.preprocessing, ("row", "column"))
    assert dataclasses.asdict(copy.model) == dataclasses.asdict(trained.model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 99}, "format 99.*Upgrade"),
        ({"model": "os.system"}, "config file that registers it"),
        ({"options": {"layers": 3}}, "has shape .*; expected"),
        ({"preprocessing": None}, "damaged"),
    ],
)
def test_invalid_header_is_rejected(changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        cnf_jax.load(copy_with_header_changes(FORMAT_1, tmp_path / "model", **changes))


def test_invalid_or_missing_file_is_rejected(tmp_path):
    valid_contents = (FORMAT_1 / MODEL_FILE).read_bytes()
    for contents, message in [
        (b"", "is damaged"),
        (valid_contents[:-9], "is damaged"),
        (pickle.dumps({"a": 1}), "not a safetensors file"),
        (safetensors.numpy.save({"a": np.ones(2)}), "another library's weights"),
    ]:
        (tmp_path / "model").write_bytes(contents)
        with pytest.raises(UserError, match=message):
            cnf_jax.load(tmp_path / "model")
    with pytest.raises(UserError, match=r"contains no model\.safetensors"):
        cnf_jax.load(tmp_path)
    with pytest.raises(UserError, match="no model at"):
        cnf_jax.load(tmp_path / "absent")


@pytest.mark.parametrize("corruption", ["zeroed_tail", "changed_header"])
def test_corrupt_model_fails_its_checksum(corruption, tmp_path):
    content = serialize_model(cnf_jax.load(FORMAT_1))
    corrupt = content[:-64] + bytes(64) if corruption == "zeroed_tail" else content.replace(b"column", b"colour")
    (tmp_path / MODEL_FILE).write_bytes(corrupt)
    with pytest.raises(UserError, match=r"is damaged.*checksum"):
        cnf_jax.load(tmp_path)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (FORMAT_1, "9d600e5981b1a5a506942edfacd7ed86283de6fc3303d5e37e949f13f2377ff6"),
        (FORMAT_2, "c849fe4c1fb241d866e87e2519938fdb110e5829bfcf1f645f06ca5d9cf202d5"),
        ("mnist_sparse", "0f9370b87bd2a777b2d85fd5896de44a323ea51078660f6649a074c78ceeb999"),
    ],
    ids=["format_1", "format_2", "mnist_sparse"],
)
def test_round_trip_preserves_the_input_spec_and_the_pruning_digest(source, expected, tmp_path):
    trained = cnf_jax.load(source)
    (tmp_path / MODEL_FILE).write_bytes(serialize_model(trained))
    copy = cnf_jax.load(tmp_path)
    assert compute_model_digest(trained) == compute_model_digest(copy) == expected
    assert copy.file_intake.to_json() == trained.file_intake.to_json()


def test_streamed_run_of_format_2_has_unchanged_data_checksums():
    fixture = ROOT / "tests/fixtures/streamed_run"
    dataset = cnf_jax.load_dataset("custom", fixture / "data", memory_mib=0)
    assert describe_data(dataset) == json.loads((fixture / "stopped/data.json").read_text())


@pytest.mark.slow
def test_streamed_run_of_format_2_resumes(tmp_path):
    fixture = shutil.copytree(ROOT / "tests/fixtures/streamed_run", tmp_path / "fixture")
    config = json.loads((fixture / "stopped/config.json").read_text())
    config["data"]["dir"] = str(fixture / "data")
    result = cnf_jax.train(config, fixture / "stopped")
    assert (result["resumed_from"], result["steps"]) == (4, 8)
    assert_trees_close(cnf_jax.load(fixture / "stopped").variables, cnf_jax.load(fixture).variables, 1e-3)
