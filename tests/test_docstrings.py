"""Every entry of the API reference documents its arguments and its return value, and has an example."""

import doctest
import inspect
import pkgutil
import re

import pytest

from docs.build_api_reference import PUBLIC_API, PUBLIC_METHODS

PUBLIC_PATHS = [f"{module}:{name}" for module, names in PUBLIC_API.items() for name in names]
PUBLIC_PATHS += [f"cnf_jax:{class_name}.{name}" for class_name, names in PUBLIC_METHODS.items() for name in names]


def list_missing_documentation(member):
    docstring = inspect.getdoc(member) or ""
    sections = dict(re.findall(r"^(\w+):\n((?:(?: .*)?(?:\n|$))*)", docstring, re.MULTILINE))
    missing = [] if doctest.DocTestParser().get_examples(docstring) else ["doctest example"]
    if inspect.isclass(member):
        return missing
    signature = inspect.signature(member)
    documented = re.findall(r"^    \*{0,2}(\w+)(?: \(.*\))?:", sections.get("Args", ""), re.MULTILINE)
    missing += [f"Args: {name}" for name in signature.parameters if name not in ("self", *documented)]
    if signature.return_annotation not in (None, "None") and not sections.keys() & {"Returns", "Yields"}:
        missing.append("Returns")
    return missing


@pytest.mark.parametrize("path", PUBLIC_PATHS)
def test_public_docstring_is_complete(path):
    assert list_missing_documentation(pkgutil.resolve_name(path)) == []


def test_incomplete_docstring_is_detected():
    def add_numbers(x, y, **options) -> int:
        """Adds two numbers.

        Args:
            x: The first term. The second term is
                y: a continuation line.
            **options: Unused.

        Raises:
            y: An entry of another section.
        """

    assert list_missing_documentation(add_numbers) == ["doctest example", "Args: y", "Returns"]
