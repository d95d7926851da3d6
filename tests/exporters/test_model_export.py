"""Compares exported files with `predict`, which uses another lowering and its own batch norm folding."""

import ast
import dataclasses
import json
import re
import shutil
import zipfile
from collections import Counter

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest

import cnf_jax
from cnf_jax.cli.main import main
from cnf_jax.errors import UserError
from cnf_jax.models.summary import get_variable_shapes
from cnf_jax.zoo.serialization import serialize_model
from tests.exporters.helpers import CLASS_NAMES, create_random_model, mark_slow
from tests.helpers import ROOT, run_python
from tests.test_docs import read_code_blocks

EDGES = ("layer_1/down_to_1", "layer_1/same_to_0", "layer_2/up_to_0", "layer_3/up_to_0", "layer_2/same_to_1")
EDGES += ("layer_3/same_to_0", "layer_3/inner_down_to_1")


def create_examples(trained, count=5):
    shape = (count, *trained.preprocessing.raw_shape)
    return np.random.RandomState(1).randint(256, size=shape).astype(trained.preprocessing.raw_dtype)


def export_and_compare(trained, path):
    """Exports `trained` to `path`, compares the file with `predict` at two batch sizes, and returns `path`."""
    cnf_jax.export(trained, path)
    raw = create_examples(trained)
    expected = jax.tree.leaves(trained.predict(raw, precision="float32"))
    assert all(np.ptp(y, axis=0).max() > 1e-3 for y in expected), (
        "the probabilities are almost independent of the input"
    )
    if path.suffix == ".onnx":
        onnx.checker.check_model(path, full_check=True)
        session = onnxruntime.InferenceSession(path, sess_options=create_single_thread_options())
    for batch_size in (1, len(raw)):
        if path.suffix == ".onnx":
            outputs = session.run(None, {"input": raw[:batch_size]})
        else:
            outputs = jax.tree.leaves(jax.export.deserialize(bytearray(path.read_bytes())).call(raw[:batch_size]))
        for actual, y in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(actual, y[:batch_size], rtol=0, atol=2e-5, equal_nan=False, strict=True)
    return path


def create_single_thread_options():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return options


def count_operators(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


def assert_batch_norm_folded(path):
    """Asserts that only sums of feature maps occur between a convolution and its activation."""
    graph = onnx.load(path).graph
    constants = {constant.name for constant in graph.initializer}
    linear_outputs = {node.output[0] for node in graph.node if node.op_type.startswith("Conv")}
    assert linear_outputs
    for node in graph.node:
        if linear_outputs.intersection(node.input) and node.op_type in ("Add", "Sub", "Mul", "Div"):
            assert node.op_type == "Add" and not constants.intersection(node.input), node
            linear_outputs.update(node.output)
    assert not {"BatchNormalization", "Where"} & count_operators(path).keys()


@pytest.mark.slow
def test_hard_swish_exports_as_one_product_per_node(tmp_path):
    counts = {}
    for node in ("relu", "hard_swish"):
        trained = create_random_model(node=node, residual=True, resampling="pooling")
        counts[node] = count_operators(export_and_compare(trained, tmp_path / f"{node}.onnx"))
    assert counts["hard_swish"]["Mul"] - counts["relu"]["Mul"] == counts["relu"]["Relu"] > 0


def test_fabric_exports_as_convolutions_sums_and_relus(tmp_path):
    trained = create_random_model(layers=4, scales=3)
    path = export_and_compare(trained, tmp_path / "model.onnx")
    assert_batch_norm_folded(path)
    counts, edge_counts = count_operators(path), Counter(edge.kind for edge in trained.fabric_spec.topology.edges)
    assert (counts["Conv"], counts["ConvTranspose"]) == (
        1 + edge_counts["same"] + edge_counts["down"],
        edge_counts["up"],
    )
    assert (counts["Relu"], counts["Transpose"], counts["Pad"], counts["Mul"]) == (12, 1, 0, 0)


@pytest.mark.parametrize("suffix", [".onnx", mark_slow(".stablehlo")])
@pytest.mark.parametrize("shape", [(10, 13, 3), mark_slow((21, 2)), mark_slow((6, 9, 8, 1))], ids=str)
def test_pooled_and_strided_fabric_exports_with_resize_nodes(shape, suffix, tmp_path):
    trained = create_random_model(shape=shape, task="segmentation", stride=2, resampling="pooling", residual=True)
    path = export_and_compare(trained, tmp_path / f"model{suffix}")
    if suffix == ".onnx":
        assert_batch_norm_folded(path)
        counts = count_operators(path)
        assert (counts["Resize"], counts["ConvTranspose"], counts["MatMul"]) == (2, 1, 0)  # one up edge is inner


MODEL_OPTIONS = {
    "vgg": {"width": 1 / 8, "shape": (9, 12, 3)},
    "resnet18": {"width": 1 / 16, "shape": (19, 20, 3), "stem": "imagenet"},
    "fabric": {},
}


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".onnx", ".stablehlo"])
@pytest.mark.parametrize("name", ["fabric_states", "vgg", "vgg_states", "resnet18", "resnet18_states"])
def test_other_models_export_with_batch_norm_folded(name, suffix, tmp_path):
    path = export_and_compare(
        create_random_model(name, **MODEL_OPTIONS[name.removesuffix("_states")]), tmp_path / f"model{suffix}"
    )
    if suffix == ".onnx" and "states" not in name:
        assert_batch_norm_folded(path)
        assert (
            count_operators(path)["Transpose"] == 1
            and count_operators(path)["MaxPool"]
            and not count_operators(path)["Mul"]
        )


@pytest.mark.parametrize(
    ("options", "transpose_count"),
    [
        ({"node": "maxout", "residual": True, "share_scales": True, "shape": (7, 1), "dtype": "int16"}, 0),
        ({"task": "segmentation", "norm": "group", "channels": 16, "preprocessing": {"mean": None, "pad": 1}}, 2),
        mark_slow({"task": "joint", "num_mask_classes": 2, "norm": "none", "dropout": 0.5}, 2),
        mark_slow({"shape": (9, 8, 7, 1), "preprocessing": {"pad": -1, "downsample": 2}, "dtype": "uint16"}, 0),
        mark_slow({"connectivity": "sparse", "doubling": True, "channels": 8, "layers": 3, "dtype": "float64"}, 1),
        mark_slow({"edges": EDGES, "layers": 4, "widths": (2, 3), "dtype": "float32"}, 1),
        mark_slow({"layers": 7, "remat": True, "channels": 8, "exits": (2, 7)}, 1),
        mark_slow(
            {"name": "fabric_states", "task": "joint", "num_mask_classes": 2, "combiner": "gated", "layers": 4}, 2
        ),
        mark_slow({"name": "fabric_states", "task": "segmentation", "combiner": "mlp", "initial_state": "learned"}, 2),
        mark_slow({"name": "vgg", "width": 1 / 8, "shape": (21, 2), "norm": "group"}, 1),
        mark_slow({"name": "resnet18", "width": 1 / 16, "shape": (5, 4, 3, 1), "stem": "imagenet"}, 0),
    ],
)
def test_model_options_transpose_only_inputs_and_outputs(options, transpose_count, tmp_path):
    path = export_and_compare(create_random_model(**options), tmp_path / "model.onnx")
    assert count_operators(path)["Transpose"] == transpose_count
    if options.get("norm") != "group" and "task" not in options:
        assert_batch_norm_folded(path)


def test_early_exits_are_removed(tmp_path):
    assert (
        count_operators(cnf_jax.export(create_random_model(layers=3, exits=(2,)), tmp_path / "model.onnx"))["Gemm"] == 1
    )


@pytest.mark.parametrize("suffix", [".onnx", mark_slow(".stablehlo")])
def test_sparse_fabric_file_stays_sparse(suffix, tmp_path):
    trained = create_random_model(connectivity="sparse", channels=96, scales=1, layers=3)
    assert export_and_compare(trained, tmp_path / f"model{suffix}").stat().st_size < 2 * len(serialize_model(trained))


def test_both_formats_store_the_same_metadata(tmp_path):
    trained = create_random_model(shape=(4, 4, 1), preprocessing={"pad": 2})
    path = export_and_compare(trained, tmp_path / "model.stablehlo")
    exported = jax.export.deserialize(bytearray(path.read_bytes()))
    assert not re.search("stablehlo.(multiply|rsqrt|while)", exported.mlir_module())
    metadata = json.loads(zipfile.ZipFile(path).read("metadata.json"))
    assert metadata["class_names"] == list(CLASS_NAMES) and metadata["resizing"]["size"] == [4, 4]
    assert (metadata["normalization"]["mean"], metadata["normalization"]["pad"]) == ([120], 2)

    session = onnxruntime.InferenceSession(cnf_jax.export(trained, tmp_path / "model.onnx"))
    assert {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()} == metadata
    signature = [(x.name, x.type, x.shape) for x in (*session.get_inputs(), *session.get_outputs())]
    assert signature == [
        ("input", "tensor(uint8)", ["batch", 4, 4, 1]),
        ("label_probabilities", "tensor(float)", ["batch", 3]),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({*cnf_jax.list_pretrained()} - {"bccd_detector"}))  # its graph predicts a tile
def test_pretrained_models_export(name, tmp_path):
    trained = cnf_jax.load(name)
    raw, session = (
        create_examples(trained, 2),
        onnxruntime.InferenceSession(cnf_jax.export(name, tmp_path / "model.onnx")),
    )
    raw[:, [0, -1]] = raw[:, :, [0, -1]] = 0  # with any other background, `predict` normalizes a digit first
    expected = trained.predict(raw, precision="float32")
    np.testing.assert_allclose(session.run(None, {"input": raw})[0], expected, rtol=0, atol=1e-4)


def test_manual_examples_run(tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "tests/fixtures/format_1", tmp_path / "runs/a")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(read_code_blocks("docs/export.md")), {})
    assert ast.literal_eval(capsys.readouterr().out)[0] in cnf_jax.load("runs/a").class_names


class CustomModel(nn.Module):
    """A user-defined model: a convolution with batch norm, the function `BLOCKS[block]` and a dense layer."""

    num_classes: int
    block: str

    @nn.compact
    def __call__(self, x, train):
        x = nn.relu(nn.BatchNorm(use_running_average=not train)(nn.Conv(4, (3, 2), kernel_dilation=(2, 1))(x)))
        return nn.Dense(self.num_classes)(BLOCKS[self.block](x).reshape(len(x), -1))


def reuse_convolution_output(x):
    y = nn.Conv(4, (1, 1))(x)
    return 3 * y + (y - 1)


def scan_rows(x):
    def step(state, row):
        return (jnp.tanh(state + row),) * 2

    return jax.lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1), reverse=True)[1].swapaxes(0, 1)


BLOCKS = {
    "pools": lambda x: nn.avg_pool(nn.max_pool(x, (3, 3), (2, 2), "SAME"), (2, 2), padding="SAME"),
    "transposed": lambda x: nn.ConvTranspose(2, (3, 2), (2, 3))(nn.Conv(4, (3, 3), feature_group_count=2)(x)),
    "activations": lambda x: nn.gelu(nn.LayerNorm()(x), False) + nn.softplus(x) * nn.elu(-x) - nn.gelu(x).clip(0.1, 2),
    "attention": lambda x: nn.MultiHeadDotProductAttention(2)(x.reshape(len(x), -1, 4)),
    "indexing": lambda x: jnp.tile(jnp.stack([x[:, ::-1], x[..., np.array([2, 0, 0, 1])]], 2), 2)[:, 1::2],
    "reused_value": reuse_convolution_output,
    "recurrent": scan_rows,
    "sorted": lambda x: jnp.sort(x, -1),
    "callback": lambda x: jax.pure_callback(
        np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method="sequential"
    ),
}


def create_custom_model(block):
    cnf_jax.register_model("custom", CustomModel)
    trained = create_random_model("custom", block=block)
    return dataclasses.replace(
        trained, variables=trained.variables | {"batch_stats": jax.tree.map(np.abs, trained.variables["batch_stats"])}
    )


@pytest.mark.parametrize(
    "block",
    ["reused_value", *map(mark_slow, ["pools", "transposed", "activations", "attention", "indexing", "recurrent"])],
)
def test_custom_model_exports(block, tmp_path):
    graph = onnx.load(export_and_compare(create_custom_model(block), tmp_path / "model.onnx")).graph
    operators = [node.op_type for node in graph.node]
    assert operators[operators.index("Conv") + 1] == "Relu"


def test_unsupported_primitive_is_reported_and_exports_to_stablehlo(tmp_path):
    (tmp_path / "model.onnx").write_text("previous")
    with pytest.raises(UserError, match=r"'sort'.*\.stablehlo"):
        cnf_jax.export(create_custom_model("sorted"), tmp_path / "model.onnx")
    with pytest.raises(UserError, match=r"cannot export.*callback"):
        cnf_jax.export(create_custom_model("callback"), tmp_path / "model.stablehlo")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["previous"]
    export_and_compare(create_custom_model("sorted"), tmp_path / "model.stablehlo")


@pytest.mark.slow
def test_manual_custom_components_export_with_their_config(tmp_path):
    (tmp_path / "mine.py").write_text("\n".join(read_code_blocks("docs/extending.md")))
    cnf_jax.get_config(str(tmp_path / "mine.py"))
    trained = create_random_model(node="voting", edge="gated")
    (tmp_path / "model.safetensors").write_bytes(serialize_model(trained))
    process = run_python("-m", "cnf_jax.cli", "export", ".", "--output=cli.onnx", "--config=mine.py", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert (tmp_path / "cli.onnx").read_bytes() == export_and_compare(trained, tmp_path / "model.onnx").read_bytes()


@pytest.mark.parametrize(
    "options", [{"channels": 4096, "layers": 4}, {"channels": 4096, "share_scales": True, "scales": 3}]
)
def test_oversized_model_is_rejected_before_tracing(options, tmp_path):
    trained = create_random_model()
    oversized = dataclasses.replace(trained, options=trained.options | options)
    oversized = dataclasses.replace(oversized, variables=get_variable_shapes(oversized.model, oversized.input_shape))
    with pytest.raises(UserError, match=r"limit of an exported file is 2\.08 GB"):
        cnf_jax.export(oversized, tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["stored.onnx"], "MODEL and --output are required"),
        (["stored.onnx", "--output=stored.onnx"], "is a stored model"),
        (["stored.onnx", "--output=foreign.onnx"], "cnf_jax did not write"),
        (["stored.onnx", "--output=model.safetensors"], "ends in .onnx or .stablehlo"),
        (["stored.onnx", "--output=memory://bucket/model.onnx"], "must be a local path"),
        (["absent", "--output=new/model.onnx"], "There is no model"),
        (["stored.onnx", "--output=model.onnx", "--script=mine.py"], "mine.py exists"),
        (["stored.onnx", "--output=model.stablehlo", "--script=new.py"], "runs ONNX"),
        (["stored.onnx", "--output=model.onnx", "--config.model.layers=3"], "cannot be changed"),
    ],
)
def test_invalid_arguments_are_reported_and_modify_no_file(arguments, message, tmp_path, monkeypatch, capsys):
    files = {"stored.onnx": (ROOT / "tests/fixtures/format_1/model.safetensors").read_bytes(), "mine.py": b"pass"}
    graph = onnx.helper.make_graph([onnx.helper.make_node("Relu", ["x"], ["y"])], "foreign", [], [])
    files["foreign.onnx"] = onnx.helper.make_model(graph, producer_name="pytorch").SerializeToString()
    for name, contents in files.items():
        (tmp_path / name).write_bytes(contents)
    monkeypatch.chdir(tmp_path)
    assert main(["export", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == files
