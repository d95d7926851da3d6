"""Validates the notebooks, and executes them in a kernel outside the repository."""

import copy
import importlib.util
import re
from importlib.machinery import ModuleSpec

import jax
import nbformat
import pytest
from IPython.core.inputtransformer2 import TransformerManager
from nbclient import NotebookClient

import cnf_jax
from tests.helpers import ROOT

NOTEBOOKS = {path.stem: nbformat.read(path, 4) for path in sorted((ROOT / "notebooks").glob("*.ipynb"))}


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_notebook_uses_only_public_names_and_has_no_outputs(name):
    nbformat.validate(NOTEBOOKS[name])
    cells = [cell for cell in NOTEBOOKS[name].cells if cell.cell_type == "code"]
    code = "\n".join(cell.source for cell in cells)
    assert set(re.findall(r"\bcnf_jax\.(\w+)", code)) <= set(cnf_jax.__all__)
    assert not any(cell.outputs for cell in cells)


def record_pip_commands(name, module_spec, monkeypatch):
    """Returns the pip commands of the notebook's install cell when `find_spec("cnf_jax")` returns `module_spec`."""
    commands, namespace, find_spec = [], {}, importlib.util.find_spec

    class MockShell:
        def run_line_magic(self, magic, line):
            commands.append(line.format(**namespace))

    namespace["get_ipython"] = MockShell
    with monkeypatch.context() as patch:
        patch.setattr(
            importlib.util, "find_spec", lambda module: module_spec if module == "cnf_jax" else find_spec(module)
        )
        exec(TransformerManager().transform_cell(NOTEBOOKS[name].cells[1].source), namespace)
    return commands


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_install_cell_pins_the_installed_jax_version(name, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT / "notebooks")
    assert record_pip_commands(name, cnf_jax.__spec__, monkeypatch) == []
    for module_spec in (None, ModuleSpec("cnf_jax", None, is_package=True)):  # not installed, or a clone's directory
        (command,) = record_pip_commands(name, module_spec, monkeypatch)
        assert f" jax=={jax.__version__} jaxlib==" in command
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RuntimeError, match="Set SOURCE"):
        record_pip_commands(name, None, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_notebook_runs(name, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = copy.deepcopy(NOTEBOOKS[name])
    executed = NotebookClient(notebook, timeout=900, resources={"metadata": {"path": str(tmp_path)}}).execute()
    nbformat.write(executed, tmp_path / "executed.ipynb")
    assert any("data" in output for cell in executed.cells for output in cell.get("outputs", ()))
