"""Every entry point applies the stored input specification."""

import dataclasses
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageDraw

import cnf_jax
from cnf_jax import UserError
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.inference.inputs import convert_inputs
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.training.workdir import SOURCE_FILE
from cnf_jax.zoo.input_specs import create_base_input_spec, migrate_input_spec
from cnf_jax.zoo.model_sources import PRETRAINED_DIRECTORY
from cnf_jax.zoo.serialization import serialize_model
from tests.data.custom.helpers import get_column_by_name, save_image
from tests.data.files import MNIST_NAMES, create_mnist_arrays, write_mnist
from tests.helpers import (
    create_bar_dataset,
    create_lazy_column,
    create_random_variables,
    create_tiny_config,
    prepare_test_experiment,
)

PIXELS = create_bar_dataset(size=6).test["input"][0]


def create_converted_dataset(convert):
    dataset = create_bar_dataset(size=6)
    splits = {name: split | {"input": convert(split["input"])} for name, split in dataset.splits.items()}
    return dataclasses.replace(dataset, **splits)


def store_model(path, dataset):
    model_spec = prepare_test_experiment(create_tiny_config(model={"scales": 1}), dataset).model_spec
    variables = create_random_variables(model_spec.model, model_spec.input_shape)
    path.write_bytes(serialize_model(TrainedModel.from_variables(model_spec, variables)))
    return cnf_jax.load(path)


def prepare_fine_tuning(source, dataset=None, **data):
    return prepare_test_experiment(
        create_tiny_config() | {"model": {}, "init_from": str(source), "data": data}, dataset
    )


def draw_digit(glyph, offset=0):
    image = Image.new("RGB", (120, 100), "ivory")
    ImageDraw.Draw(image).text((20 + offset, 10), glyph, "navy", font_size=60 + offset)
    return image


@pytest.mark.parametrize(("white", "dtype"), [(1, "float32"), (255, "float32"), (4095, "uint16"), (255, "uint8")])
@pytest.mark.parametrize("channels", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_files_pillow_images_and_arrays_give_the_training_values(tmp_path, white, dtype, channels):
    def convert(x):
        return (x * (white / 255)).repeat(channels, -1).astype(dtype)

    trained = store_model(tmp_path / "model", create_converted_dataset(convert))
    for mode in ("L", "LA", "RGB", "RGBA"):
        image = Image.fromarray(PIXELS[..., 0]).convert(mode)
        from_file = trained.file_intake.read(save_image(tmp_path / "a.png", image))
        array = np.asarray(image)
        for raw in (from_file, image, array, array[None], *([array * np.uint16(257)] if dtype != "uint16" else [])):
            assert_allclose(convert_inputs(raw, trained)[0], [convert(PIXELS)], atol=white / 250)


@pytest.mark.parametrize(
    ("convert", "raw"),
    [
        (lambda x: x / 255, PIXELS.astype(np.float32)),
        (lambda x: x / 255, PIXELS.astype(np.int64)),
        (lambda x: x / 1, PIXELS / 255),
        (lambda x: x / 127.5 - 1, PIXELS),
        (lambda x: x / 127.5 - 1, Image.fromarray(PIXELS[..., 0])),
        (lambda x: x * np.uint16(16), PIXELS * np.uint16(257)),
    ],
)
def test_values_on_another_scale_are_rejected(tmp_path, convert, raw):
    trained = store_model(tmp_path / "model", create_converted_dataset(convert))
    with pytest.raises(UserError, match="the model takes values from"):
        convert_inputs(raw, trained)


@pytest.mark.parametrize(
    ("convert", "accepts_bytes"), [(lambda x: x / 255, True), (lambda x: x / 1, True), (lambda x: x / 3 - 80, False)]
)
def test_migration_infers_the_scale_of_a_float_model_from_its_normalization(convert, accepts_bytes):
    model_spec = prepare_test_experiment(create_tiny_config(), create_converted_dataset(convert)).model_spec
    # Formats 1 and 2 stored neither the white level nor the value range.
    model_spec = dataclasses.replace(
        model_spec, file_intake=create_base_input_spec(model_spec.preprocessing, model_spec.targets)
    )
    migrated = dataclasses.replace(model_spec, file_intake=migrate_input_spec(model_spec))
    assert_array_equal(convert_inputs(convert(PIXELS), migrated)[0], [convert(PIXELS)])
    if accepts_bytes:
        assert_allclose(convert_inputs(PIXELS, migrated)[0], [convert(PIXELS)])
    else:
        with pytest.raises(UserError, match="the model takes values from"):
            convert_inputs(PIXELS, migrated)


@pytest.mark.slow
def test_evaluate_scales_arrays_and_streamed_files(tmp_path):
    dataset, examples = create_converted_dataset(lambda x: np.float32(x / 255)), create_bar_dataset(size=6).test
    trained = store_model(tmp_path / "model", dataset)
    expected = cnf_jax.evaluate(trained, dataset.test, precision="float32", batch_size=8)["loss"]
    for inputs in (examples["input"], create_lazy_column(examples["input"])):
        scores = cnf_jax.evaluate(trained, examples | {"input": inputs}, precision="float32", batch_size=8)
        assert scores["loss"] == pytest.approx(expected, rel=1e-5)


def test_audio_array_is_converted_like_its_file():
    samples = np.rint(9000 * np.sin(np.arange(64) / 3))[None, :, None]
    for batch in (samples / 32768, samples, samples.astype(np.int32), samples.repeat(2, -1).astype(np.int16)):
        assert_array_equal(InputSpec("audio", 1, 1, "int16", (64,), 8000).convert_batch(batch), samples)


def test_pruning_converts_arrays_and_fine_tuning_refits_the_normalization_of_another_scale(tmp_path):
    dataset = create_converted_dataset(lambda x: np.float32(x / 255))
    source = store_model(tmp_path / "model", dataset)
    rgb_bytes = create_converted_dataset(lambda x: x.repeat(3, -1))
    pruning = prepare_fine_tuning(tmp_path / "model", rgb_bytes, normalize="source")
    assert_allclose(pruning.dataset.train["input"], dataset.train["input"], rtol=1e-6)
    assert pruning.model_spec.preprocessing == source.preprocessing
    for other_dataset in (rgb_bytes, create_converted_dataset(np.float32)):
        (mean,) = prepare_fine_tuning(tmp_path / "model", other_dataset).model_spec.preprocessing.mean
        assert mean == pytest.approx(255 * source.preprocessing.mean[0], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mnist_sparse", "part_labels_sparse"])
def test_subnetwork_stores_the_input_spec_of_its_source(name, tmp_path):
    full = cnf_jax.load(name)
    subnetwork = full.with_edges(edge.label for edge in full.fabric_spec.topology.edges)
    (tmp_path / "subnetwork").write_bytes(serialize_model(subnetwork))
    path = save_image(tmp_path / "a.png", draw_digit("7"))
    assert_array_equal(cnf_jax.load(tmp_path / "subnetwork").file_intake.read(path), full.file_intake.read(path))


@pytest.mark.slow
def test_fine_tuning_normalizes_only_digit_images(tmp_path):
    for glyph in "27":
        for index in range(4):
            save_image(tmp_path / f"digits/{glyph}/{index}.png", draw_digit(glyph, index))
            noise = np.random.default_rng([int(glyph), index]).integers(256, size=(40, 40), dtype=np.uint8)
            save_image(tmp_path / f"photos/{glyph}/{index}.png", noise)
    expected = convert_inputs(draw_digit("7"), cnf_jax.load("mnist_sparse"))[0]
    digits, photos = (
        prepare_fine_tuning("mnist_sparse", name="custom", dir=str(tmp_path / name)) for name in ("digits", "photos")
    )
    assert_array_equal([get_column_by_name(digits.dataset, "input")["7/0.png"]], expected)
    assert_array_equal(convert_inputs(draw_digit("7"), digits.model_spec)[0], expected)
    assert not photos.model_spec.file_intake.normalize_digits


@pytest.mark.slow
def test_mnist_model_normalizes_digits(real_data):
    config = create_tiny_config() | {"data": {"name": "mnist", "dir": str(real_data / "mnist")}}
    expected = convert_inputs(draw_digit("7"), cnf_jax.load("mnist_sparse"))[0]
    assert_array_equal(convert_inputs(draw_digit("7"), prepare_test_experiment(config).model_spec)[0], expected)


@pytest.mark.slow
def test_emnist_model_transposes_an_upright_image(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "cache"))
    directory = write_mnist(
        tmp_path / "data", *create_mnist_arrays(), names=[f"emnist-digits-{name}" for name in MNIST_NAMES]
    )
    experiment = prepare_test_experiment(create_tiny_config() | {"data": {"name": "mnist", "dir": str(directory)}})
    stored = experiment.dataset.train["input"][0]
    for raw in (stored, Image.fromarray(stored[..., 0].T)):
        assert_array_equal(convert_inputs(raw, experiment.model_spec)[0], [stored])


def test_source_copy_in_an_older_workdir_does_not_normalize_digits(tmp_path):
    copy = shutil.copy(PRETRAINED_DIRECTORY / "mnist_sparse.safetensors", tmp_path / SOURCE_FILE)
    assert not cnf_jax.load(copy).file_intake.normalize_digits
    copy.write_bytes(serialize_model(cnf_jax.load("mnist_sparse")))
    assert cnf_jax.load(copy).file_intake.normalize_digits


def test_migrated_model_of_dark_files_keeps_the_background_of_transparent_drawings(tmp_path):
    dataset = dataclasses.replace(create_bar_dataset(), intake=InputSpec("image", 2, 1, "uint8"))
    model_spec = prepare_test_experiment(create_tiny_config(), dataset).model_spec
    is_foreground = np.tri(4, dtype=np.uint8)[..., None]
    red_path, black_path = (
        save_image(tmp_path / f"{red}.png", is_foreground * np.uint8([red, 0, 0, 255])) for red in (200, 0)
    )
    assert_array_equal(model_spec.file_intake.read(red_path), np.where(is_foreground, 60, 255))
    assert_array_equal(migrate_input_spec(model_spec).read(red_path), np.where(is_foreground, 60, 0))
    assert_array_equal(migrate_input_spec(model_spec).read(black_path), np.where(is_foreground, 0, 255))
