"""The package's lazy exports and its import graph."""

import grimp
import pytest

import cnf_jax
from tests.helpers import run_python


def test_import_loads_no_dependency_and_submodules_resolve_lazily():
    script = """
import sys
preloaded = set(sys.modules)
import cnf_jax
loaded = {name.partition(".")[0] for name in set(sys.modules) - preloaded}
assert loaded - sys.stdlib_module_names == {"cnf_jax"}, loaded

assert cnf_jax.errors is sys.modules["cnf_jax.errors"]
assert cnf_jax.runtime.registry is sys.modules["cnf_jax.runtime.registry"]
"""
    process = run_python("-c", script)
    assert process.returncode == 0, process.stderr


def test_exports_resolve_to_their_definitions():
    from cnf_jax.fabric.rules import NODES
    from cnf_jax.inference.trained_model import TrainedModel

    assert cnf_jax.TrainedModel is TrainedModel and cnf_jax.register_node == NODES.register
    assert callable(cnf_jax.hosts.join) and callable(cnf_jax.configs.base.default_config)
    assert [name for name in cnf_jax.__all__ if not callable(getattr(cnf_jax, name))] == []


@pytest.mark.parametrize("name", ["no_such_name", "NODES", "__main__", "no_such.name"])
def test_unknown_attribute_raises_attribute_error(name):
    for package in (cnf_jax, cnf_jax.cli):
        with pytest.raises(AttributeError, match=f"'{package.__name__}' has no attribute '{name}'"):
            getattr(package, name)


def find_import_cycles(package_name):
    """Returns the shortest cycle through each import, including `TYPE_CHECKING` and function-level imports."""
    graph = grimp.build_graph(package_name, cache_dir=None)
    cycles = {
        frozenset(chain): " -> ".join([importer, *chain])
        for importer in sorted(graph.modules, reverse=True)
        for imported in graph.find_modules_directly_imported_by(importer) - {importer}
        if (chain := graph.find_shortest_chain(imported, importer))
    }
    return sorted(cycles.values())


def test_package_has_no_import_cycles():
    cycles = find_import_cycles("cnf_jax")
    assert not cycles, "\n".join(cycles)


@pytest.mark.parametrize("block", ["if TYPE_CHECKING:", "def function():"])
def test_cycle_check_detects_a_deferred_import(block, tmp_path, monkeypatch):
    (tmp_path / "cyclic").mkdir()
    sources = {"__init__": "", "a": "from cyclic import b\n", "b": f"{block}\n    from cyclic import a\n"}
    for name, source in sources.items():
        (tmp_path / f"cyclic/{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert find_import_cycles("cyclic") == ["cyclic.a -> cyclic.b -> cyclic.a"]
