import dataclasses
import json
import sys
from types import ModuleType

import jax
import numpy as np
import pytest
import safetensors.numpy

import cnf_jax
from cnf_jax import UserError
from cnf_jax.data.dataset import Dataset
from cnf_jax.zoo.timm import load_timm_resnet18
from cnf_jax.zoo.timm_weights import adapt_stem_kernel

PUBLISHED_NAMES = [
    "resnet18.a1_in1k",
    "resnet50.a1_in1k",
    "mobilenetv3_small_100.lamb_in1k",
    "mobilenetv3_large_100.ra_in1k",
    "efficientnet_b0.ra_in1k",
]
MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.3, 0.4)  # they differ from ImageNet's, so a test notices if they are not read


def import_timm(monkeypatch):
    # timm imports torchvision, but uses none of its compiled operators. PyPI's torchvision cannot load them with a
    # CPU-only torch, and this submodule then fails on import.
    monkeypatch.setitem(sys.modules, "torchvision._meta_registrations", ModuleType("_meta_registrations"))
    return pytest.importorskip("timm")


def write_timm_directory(directory, architecture, arrays, **changes):
    input_config = {"input_size": [3, 40, 40], "mean": MEAN, "std": STD}
    config = {"architecture": architecture, "num_classes": 5, "pretrained_cfg": input_config}
    (directory / "config.json").write_text(json.dumps(config | changes))
    safetensors.numpy.save_file(arrays, directory / "model.safetensors")
    return directory


@pytest.fixture(scope="module")
def random_weights(tmp_path_factory):
    """A PyTorch ResNet-18, and a directory with its weights in timm's format."""
    torch = pytest.importorskip("torch")
    from experiments import torch_backbones

    torch.manual_seed(0)
    torch_model = torch_backbones.create_model("resnet18", (224, 224, 3), 1000, stem="imagenet").eval()
    for name, tensor in torch_model.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(*(0.5, 1.5) if name.endswith(("weight", "var")) else (-0.2, 0.2))
    directory = tmp_path_factory.mktemp("timm")
    arrays = {name: tensor.numpy() for name, tensor in torch_model.state_dict().items()}
    safetensors.numpy.save_file(arrays, directory / "model.safetensors")
    return torch_model, directory


def assert_same_logits(trained, torch_model, size, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)):
    import torch

    raw = np.random.RandomState(0).randint(256, size=(2, *size, 3)).astype(np.uint8)
    expected = torch_model(torch.tensor((raw / 255 - mean) / std, dtype=torch.float32).movedim(-1, 1)).detach().numpy()
    actual = jax.jit(lambda variables: trained.model.apply(variables, trained.preprocessing(raw)))(trained.variables)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)
    assert np.abs(expected[0] - expected[1]).max() > 1e-3  # the logits depend on the input


def test_local_file_matches_pytorch_logits(random_weights):
    torch_model, directory = random_weights
    trained = load_timm_resnet18(directory)
    assert (trained.input_shape, len(trained.class_names)) == ((224, 224, 3), 1000)
    assert_same_logits(trained, torch_model, (45, 64))


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED_NAMES)
def test_published_weights_match_timm_logits(name, monkeypatch):
    timm = import_timm(monkeypatch)
    import huggingface_hub

    for file in ("model.safetensors", "config.json"):
        if not isinstance(huggingface_hub.try_to_load_from_cache(f"timm/{name}", file), str):
            pytest.skip(f"The model is not cached. Run: hf download timm/{name} model.safetensors config.json")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    torch_model, trained = timm.create_model(name, pretrained=True).eval(), cnf_jax.load(f"timm/{name}")
    normalization = {key: torch_model.pretrained_cfg[key] for key in ("mean", "std")}
    assert_same_logits(trained, torch_model, (224, 224), **normalization)
    assert trained.class_names[309:311] == ("bee", "ant")


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["mobilenetv3_small_050", "efficientnet_b2"])
def test_random_weights_match_timm_logits(architecture, monkeypatch, tmp_path):
    timm, torch = import_timm(monkeypatch), pytest.importorskip("torch")
    torch.manual_seed(0)
    torch_model = timm.create_model(architecture, num_classes=5)
    for module in torch_model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            module.weight.data.uniform_(0.2, 0.6)
            module.bias.data.uniform_(-0.2, 0.2)
    with torch.no_grad():  # sets the statistics, so that the input affects the last layer
        torch_model(((torch.rand(8, 45, 70, 3) - torch.tensor(MEAN)) / torch.tensor(STD)).movedim(-1, 1))
    arrays = {name: tensor.numpy() for name, tensor in torch_model.state_dict().items()}
    for name in arrays:
        if name.endswith("running_var"):
            arrays[name] *= 1.25  # in place; otherwise a deep random network amplifies rounding errors
    trained = cnf_jax.load(write_timm_directory(tmp_path, architecture, arrays, label_names=list("abcde")))
    assert (trained.input_shape, trained.class_names) == ((40, 40, 3), tuple("abcde"))
    reference = dataclasses.replace(trained, options=trained.options | {"lowering": "reference"})  # compiles faster
    assert_same_logits(reference, torch_model.eval(), (45, 70), MEAN, STD)


@pytest.mark.slow
@pytest.mark.parametrize("channels", [1, 2, 3, 7])
def test_stem_is_adapted_as_in_timm(channels, monkeypatch):
    timm, torch = import_timm(monkeypatch), pytest.importorskip("torch")
    kernel = np.random.RandomState(0).randn(3, 3, 3, 4).astype(np.float32)
    expected = timm.models.adapt_input_conv(channels, torch.tensor(kernel).permute(3, 2, 0, 1)).permute(2, 3, 1, 0)
    np.testing.assert_allclose(adapt_stem_kernel(kernel, channels), expected.numpy(), atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "tf_efficientnet_b0"}, "'tf_efficientnet_b0' is not supported"),
        ({"num_classes": 0}, "num_classes"),
        ({"pretrained_cfg": {}}, "not a valid timm config"),
        ({}, "is not a timm ResNet-18"),
    ],
)
def test_invalid_config_is_reported(changes, message, tmp_path):
    arrays = {"conv_stem.weight": np.zeros(1, np.float32)}
    write_timm_directory(tmp_path, **{"architecture": "resnet18"} | changes, arrays=arrays)
    with pytest.raises(UserError, match=message):
        cnf_jax.load(tmp_path)


def test_missing_or_invalid_file_is_reported(tmp_path):
    with pytest.raises(UserError, match="no weights at"):
        load_timm_resnet18(tmp_path)
    (tmp_path / "text.safetensors").write_text("<html>")
    safetensors.numpy.save_file({"fc.bias": np.zeros(3, np.float32)}, tmp_path / "other.safetensors")
    for name in ("text", "other"):
        with pytest.raises(UserError, match="is not a timm ResNet-18"):
            load_timm_resnet18(tmp_path / f"{name}.safetensors")


def test_failed_download_suggests_a_local_file(monkeypatch, tmp_path):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UserError, match="pass the path of that file"):
        load_timm_resnet18()


@pytest.mark.slow
def test_frozen_backbone_experiment_separates_dark_and_bright_images(random_weights):
    from experiments import frozen_backbone

    labels = np.arange(40, dtype=np.int32) % 2
    noise = np.random.RandomState(0).randint(50, size=(40, 8, 8, 3))
    examples = {"input": (noise + 200 * labels[:, None, None, None]).astype(np.uint8), "label": labels}
    flags = frozen_backbone.parse_flags(["--size=32", "--epochs=40", "--seeds=2", "--rates", "1e-9", "0.01"])
    dataset = Dataset(examples, examples, examples, ("dark", "bright"))
    results = json.loads(
        json.dumps(frozen_backbone.compare_heads(load_timm_resnet18(random_weights[1]), dataset, flags))
    )
    for row in results["heads"].values():
        assert row["test_by_seed"] == [1, 1] and row["validation_by_rate"][str(row["rate"])] == 1
