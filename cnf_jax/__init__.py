"""Convolutional Neural Fabrics and Layer States in JAX and Flax.

Exports and submodules are imported on first access, so `import cnf_jax` is instant and initializes no backend.
"""

import ast
import functools
import importlib.util
from pathlib import Path
from types import ModuleType
from typing import Any

__version__ = "0.1.0"

_PACKAGE_DIRECTORY = Path(__file__).parent


def _read_exports() -> dict[str, str]:
    """Returns the dotted path of each name that `__init__.pyi` exports, relative to the package."""
    paths = {}
    for node in ast.parse((_PACKAGE_DIRECTORY / "__init__.pyi").read_bytes()).body:
        if isinstance(node, ast.ImportFrom) and node.module:
            paths |= {alias.asname: f"{node.module}.{alias.name}" for alias in node.names if alias.asname}
        elif isinstance(node, ast.Assign):
            paths[ast.unparse(node.targets[0])] = ast.unparse(node.value)
    return paths


def _import_submodule(package_name: str, name: str) -> ModuleType:
    if name.startswith("_") or not name.isidentifier() or not importlib.util.find_spec(f"{package_name}.{name}"):
        raise AttributeError(f"module {package_name!r} has no attribute {name!r}")
    return _attach_lazy_submodules(importlib.import_module(f"{package_name}.{name}"))


def _attach_lazy_submodules(module: ModuleType) -> ModuleType:
    if hasattr(module, "__path__"):
        vars(module).setdefault("__getattr__", functools.partial(_import_submodule, module.__name__))
    return module


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_PATHS:
        return _import_submodule(__name__, name)
    module_name, *attributes = _EXPORT_PATHS[name].split(".")
    return functools.reduce(getattr, attributes, _import_submodule(__name__, module_name))


def __dir__() -> list[str]:
    return __all__


_EXPORT_PATHS = _read_exports()
__all__ = sorted(_EXPORT_PATHS)

# An import statement bypasses `__getattr__`, so the subpackages get theirs now. Their `__init__.py` imports nothing.
for _path in _PACKAGE_DIRECTORY.glob("*/__init__.py"):
    _import_submodule(__name__, _path.parent.name)
