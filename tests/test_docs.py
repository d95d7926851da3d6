"""Runs the manual's code blocks outside the repository, and checks its links."""

import itertools
import json
import re
import shutil

import pytest

from cnf_jax.configs.base import default_config
from cnf_jax.training.config import flatten_config
from tests.data.custom.helpers import save_image
from tests.data.files import create_mnist_arrays, create_random_bytes, write_mnist
from tests.helpers import ROOT, run_python


def read_code_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


QUICK_PAGES = ["README.md"]
SLOW_PAGES = [
    f"docs/{page}.md"
    for page in (
        "data",
        "fabric",
        "folders",
        "layer_states",
        "multilabel",
        "plots",
        "pruning",
        "speed",
        "sweeps",
        "tasks",
    )
]
SEPARATELY_TESTED_PAGES = ["docs/embedding.md", "docs/export.md", "docs/extending.md"]


@pytest.mark.parametrize("page", [*QUICK_PAGES, *(pytest.param(page, marks=pytest.mark.slow) for page in SLOW_PAGES)])
def test_page_examples_run(page, tmp_path, request):
    if page in SLOW_PAGES:  # the files that these pages assume
        shutil.copytree(request.getfixturevalue("finished_run"), tmp_path / "runs/a")
        write_mnist(tmp_path / "data/mnist", *create_mnist_arrays())
        for index, species in itertools.product(range(12), ("oak", "ash")):
            save_image(
                tmp_path / f"leaves/{species}/tree{index}_a.png",
                create_random_bytes(8, 8, 3, seed=(index, ord(species[0]))),
            )
    save_image(tmp_path / "photo.jpg", create_random_bytes(48, 64, 3))
    assert read_code_blocks(page)
    process = run_python("-c", "\n".join(read_code_blocks(page)), cwd=tmp_path, HOME=str(tmp_path))
    assert process.returncode == 0, process.stderr


def test_every_page_with_code_is_tested_and_every_link_resolves():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    pages_with_code = {page.relative_to(ROOT).as_posix() for page in pages if read_code_blocks(page)}
    assert pages_with_code == {*QUICK_PAGES, *SLOW_PAGES, *SEPARATELY_TESTED_PAGES}
    for page in pages:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in slugs, f"{page.name} links to {file}#{anchor}"


@pytest.mark.slow
def test_config_file_trains_with_custom_components(tmp_path):
    (tmp_path / "mine.py").write_text("\n".join(read_code_blocks("docs/extending.md")))

    def run_cli(*arguments):
        return run_python("-m", "cnf_jax.cli", *arguments, cwd=tmp_path)

    process = run_cli("train", "--config=mine.py", "--workdir=run")
    assert process.returncode == 0, process.stderr
    scores = json.loads((tmp_path / "run/result.json").read_text())["test"]
    assert scores["top_2"] >= scores["accuracy"] > 0.8

    # The stored model names the components, and never imports them.
    assert "config file that registers it" in run_cli("evaluate", "run").stderr
    assert json.loads(run_cli("evaluate", "run", "--config=mine.py").stdout) == scores
    script = """
import cnf_jax
from cnf_jax.fabric.naming import to_named
cnf_jax.get_config("mine.py")
arrays = to_named(cnf_jax.load("run").variables)
assert arrays["params/layer_1/edges/same_to_0/gate"].any() and arrays["params/layer_1/nodes/scale_0/votes"].any()
"""
    assert run_python("-c", script, cwd=tmp_path).returncode == 0

    process = run_cli(
        "train", "--config=mine.py", "--workdir=other", "--config.model.name=perceptron", "--config.model.hidden=7"
    )
    assert process.returncode == 0, process.stderr
    assert json.loads((tmp_path / "other/result.json").read_text())["parameters"] == 64 * 7 + 7 + 7 * 10 + 10


def test_every_config_key_is_documented():
    manual = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("training", "fabric", "folders"))
    keys = [
        key.removeprefix("model.") if key != "model.name" else key for key in flatten_config(default_config().to_dict())
    ]
    assert [key for key in keys if f"`{key}`" not in manual] == []
