import json
import subprocess
import venv

import pytest

from tests.helpers import ROOT, run_python


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_the_quickstart_outside_the_checkout(source, tmp_path):
    """Installs the committed files and all dependencies into a new virtual environment."""
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"], check=True)
        assert run_python("-m", "build", "--outdir", tmp_path, tmp_path / "clone").returncode == 0
        (requirement,) = tmp_path.glob("*.whl")
    venv.create(tmp_path / "env", with_pip=True)
    subprocess.run([tmp_path / "env/bin/pip", "install", "--quiet", "--no-compile", requirement], check=True)
    subprocess.run(
        [tmp_path / "env/bin/cnf-jax", "train", "--config=quickstart", "--workdir=run"], cwd=tmp_path, check=True
    )
    assert json.loads((tmp_path / "run/result.json").read_text())["test"]["accuracy"] >= 0.97
    script = "import cnf_jax, numpy; cnf_jax.load('cifar10_dense').predict(numpy.zeros((2, 32, 32, 3), 'uint8'))"
    subprocess.run([tmp_path / "env/bin/python", "-c", script], cwd=tmp_path, check=True)
