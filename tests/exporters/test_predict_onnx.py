"""Compares `predict_onnx.py`, in a process that cannot import jax, with `cnf-jax predict`."""

import csv
import dataclasses
import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw
from sklearn.datasets import load_sample_image

import cnf_jax
from cnf_jax.cli.main import main
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.data.mask_encoding import MaskEncoding
from cnf_jax.exporters import onnx_writer, predict_onnx
from cnf_jax.exporters.ir import trace_program
from cnf_jax.exporters.model_export import create_metadata
from cnf_jax.zoo.serialization import serialize_model
from tests.exporters.helpers import create_random_model, mark_slow
from tests.helpers import ROOT, run_python

RUN_WITHOUT_JAX = """
import runpy, sys
sys.modules.update(dict.fromkeys(["jax", "jaxlib", "flax", "cnf_jax", "onnx", "scipy"]))
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def write_photos(directory, reduce=1):
    photo = Image.fromarray(load_sample_image("china.jpg")).reduce(reduce)
    exif, drawing = Image.Exif(), Image.new("RGBA", photo.size)
    exif[ExifTags.Base.Orientation] = 6
    drawing.putalpha(photo.convert("L"))
    photo.save(directory / "rotated.jpg", exif=exif)
    uint16_pixels = np.asarray(photo.convert("L")) * np.uint16(250)
    two_colors = Image.fromarray(np.uint8([[0, 0, 0, 255], [200, 0, 0, 255], [0, 0, 0, 0]])[uint16_pixels // 22_000])
    photos = {
        "plain.jpg": photo,
        "gray.jpg": photo.convert("L"),
        "cmyk.jpg": photo.convert("CMYK"),
        "panorama.jpg": photo.crop((0, 0, photo.width, photo.height // 4)),
        "tiny.jpg": photo.resize((5, 17)),
        "alpha.png": photo.convert("RGBA"),
        "palette.png": photo.quantize(),
        "sixteen_bits.png": Image.fromarray(uint16_pixels),
        "big_endian.tif": Image.frombytes("I;16B", photo.size, uint16_pixels.astype(">u2").tobytes()),
        "drawing.png": drawing,
        "drawing_rgba.tif": drawing,
        "two_colors.png": two_colors,
        "two_colors_palette.gif": two_colors,
        "twelve_bits.png": Image.fromarray(uint16_pixels >> 4),
        "binary_floats.tif": Image.fromarray(np.float32(uint16_pixels > 2**15)),
        "lab.tif": photo.convert("LAB"),
    }
    for name, image in photos.items():
        image.save(directory / name)
    return ["rotated.jpg", *photos]


def run_script_and_cli(trained, names, directory, monkeypatch, capsys):
    """Returns the rows that the script prints and the rows that `cnf-jax predict` prints."""
    monkeypatch.chdir(directory)
    (directory / "model.safetensors").write_bytes(serialize_model(trained))
    assert main(["export", ".", "--output=app/model.onnx", "--script=app/predict.py"]) == 0
    assert (directory / "app/predict.py").read_text() == (ROOT / "examples/predict_onnx.py").read_text()
    process = run_python("-c", RUN_WITHOUT_JAX, "app/predict.py", "app/model.onnx", *names, cwd=directory)
    assert process.returncode == 0, process.stderr
    capsys.readouterr()
    output = ["--output=expected"] if "mask" in trained.classes else []
    assert main(["predict", ".", *names, "--precision=float32", *output]) == 0
    script_rows = [line.split("\t") for line in process.stdout.splitlines()]
    return script_rows, list(csv.reader(io.StringIO(capsys.readouterr().out)))


@pytest.mark.parametrize(
    ("channels", "dtype", "white_level"),
    [(3, "uint8", None), (1, "uint8", 200), mark_slow(1, "uint16", None), mark_slow(3, "float32", 99)],
)
def test_labels_of_full_size_files_match_cli(channels, dtype, white_level, tmp_path, monkeypatch, capsys):
    trained = create_random_model(
        shape=(12, 10, channels), dtype=dtype, preprocessing={"mean": None} if dtype == "uint16" else {}
    )
    input_spec = InputSpec("image", 2, channels, dtype, (12, 10), white=white_level)
    targets = (cnf_jax.TargetSpec("label", "classification", ("a", "b", "c")),)
    trained = dataclasses.replace(
        trained, file_intake=input_spec if white_level else trained.file_intake, targets=targets
    )
    rows, (_, *cli_rows) = run_script_and_cli(trained, write_photos(tmp_path), tmp_path, monkeypatch, capsys)
    expected = {row[0]: row for row in cli_rows}
    assert len(rows) == len(expected) == 17
    for name, label, *probabilities in rows:
        assert label == expected[name][1]
        np.testing.assert_allclose(np.float64(probabilities), np.float64(expected[name][3:]), 0, 5e-6, err_msg=name)


@pytest.mark.parametrize(
    ("options", "size", "encoding"),
    [
        ({"task": "segmentation"}, None, MaskEncoding(values=(0, 7, 255))),
        mark_slow({"task": "segmentation"}, (12, 10), MaskEncoding(colors=((255, 0, 0), (0, 255, 0), (0, 0, 255)))),
        mark_slow({"task": "joint", "num_mask_classes": 2}, (12, 10), MaskEncoding((0, 3), ((0, 0, 0), (9, 99, 0)))),
    ],
)
def test_masks_match_cli_when_tiled_or_resized(options, size, encoding, tmp_path, monkeypatch, capsys):
    trained = create_random_model(shape=(12, 10, 3), **options)
    head = trained.variables["params"]["mask_head"]
    head.update(kernel=head["kernel"] - head["kernel"].mean(0), bias=0 * head["bias"])  # so that the argmax varies
    input_spec = InputSpec("image", 2, 3, "uint8", size, masks=encoding)
    trained = dataclasses.replace(trained, file_intake=input_spec, is_tiled=not size)
    run_script_and_cli(trained, write_photos(tmp_path, reduce=10), tmp_path, monkeypatch, capsys)
    pairs = [
        (Image.open(tmp_path / "predictions" / path.name), Image.open(path)) for path in tmp_path.glob("expected/*.png")
    ]
    assert len(pairs) == 17 and any(len(expected.getcolors()) > 1 for _, expected in pairs)
    for actual, expected in pairs:
        assert (actual.mode, actual.size, actual.getpalette()) == (expected.mode, expected.size, expected.getpalette())
        assert np.mean(np.asarray(actual) != np.asarray(expected)) < 1e-3  # rounding may flip a near tie


@pytest.mark.parametrize(("index", "expected"), [(0, "10"), (slice(2), "10\t20")])
def test_regression_values_are_printed_without_a_class(index, expected, tmp_path, monkeypatch, capsys):
    program = trace_program(lambda _, x: {"label_values": x.max((1, 2))[:, index]}, None, (1, 5, 6, 3))
    metadata = create_metadata(create_random_model(shape=(5, 6, 3)))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.onnx").write_bytes(onnx_writer.serialize(program, np.dtype(np.uint8), metadata))
    Image.new("RGB", (12, 10), (10, 20, 30)).save("image.png")
    predict_onnx.main("model.onnx", "image.png")
    assert capsys.readouterr().out == f"image.png\t{expected}\n"


@pytest.mark.slow
def test_dark_digits_are_normalized_for_pretrained_mnist_model(tmp_path, monkeypatch, capsys):
    for digit, glyph in enumerate("0l23456789"):  # a 1 in MNIST is a single stroke, like "l"
        image = Image.new("RGB", (200, 150), "ivory")
        ImageDraw.Draw(image).text((20, 10), glyph, "navy", font_size=70)
        image.save(tmp_path / f"{digit}.png")
    names = [f"{digit}.png" for digit in range(10)]
    rows, (_, *expected_rows) = run_script_and_cli(cnf_jax.load("mnist_dense"), names, tmp_path, monkeypatch, capsys)
    assert [row[1] for row in rows] == list("0123456789")
    np.testing.assert_allclose(np.float64([r[2:] for r in rows]), np.float64([r[3:] for r in expected_rows]), 0, 2e-5)
