import json

import numpy as np
import pytest
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageDraw, ImageOps

import cnf_jax
from cnf_jax.training.config import parse_config
from cnf_jax.training.resume_validation import flatten_resolved_config, list_changed_keys
from cnf_jax.zoo.model_sources import PRETRAINED_DIRECTORY
from tests.helpers import ROOT, run_python

RESULTS = json.loads((ROOT / "experiments/results/zoo.json").read_text())


def test_pretrained_models_match_the_results_and_fit_in_15_mib():
    assert cnf_jax.list_pretrained() == list(RESULTS)
    assert sum(path.stat().st_size for path in PRETRAINED_DIRECTORY.iterdir()) <= 15 * 2**20


@pytest.mark.parametrize("name", RESULTS)
def test_pretrained_model_has_data_terms_and_the_config_of_its_name(name):
    trained = cnf_jax.load(name)
    assert trained.card["data"]["terms"]
    assert f"{RESULTS[name]['parameters']:,}" in (ROOT / "docs/results.md").read_text()
    assert trained.config["data"]["dir"] is None and all(trained.class_names)
    if config_name := {"vgg_states": "layer_states", "cifar10_pruned": None, "bccd_detector": None}.get(name, name):
        configs = trained.config, cnf_jax.get_config(config_name)
        stored, current = (flatten_resolved_config(parse_config(config)) for config in configs)
        assert not list_changed_keys(stored, current)


@pytest.mark.parametrize("scale", [1, 3])
def test_pretrained_model_segments_an_unseen_face(scale):
    with get_sample_data("grace_hopper.jpg") as file:
        image = np.asarray(ImageOps.fit(Image.open(file), (250 * scale,) * 2, centering=(0.5, 0)))
    trained = cnf_jax.load("part_labels_dense")
    labels = np.array(trained.class_names)[trained.predict(image).argmax(-1)][::scale, ::scale]
    assert (labels[100:130, 115:145] == "skin").all() and (labels[:, 225:] == "background").all()


def test_pretrained_model_classifies_dark_off_center_digits():
    images = [Image.new("RGB", (200, 150), "ivory") for _ in range(10)]
    for glyph, image in zip("0l23456789", images, strict=True):  # a 1 in MNIST is a single stroke, like "l"
        ImageDraw.Draw(image).text((20, 10), glyph, "navy", font_size=70)
    assert cnf_jax.load("mnist_dense").predict(images).argmax(-1).tolist() == list(range(10))


@pytest.mark.slow
def test_pretrained_weights_reproduce_their_model_card_scores(real_data):
    process = run_python("experiments/zoo.py", "score", f"--data={real_data}")
    assert process.returncode == 0, process.stdout + process.stderr
    assert process.stdout.count("on its card") == len(RESULTS)
