"""The promises to programs that import selftaught, and the direction of its own imports."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MODULES = re.findall(r"^\| `(selftaught[\w.]*)` \|(.*)\|.*\|$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)


def signature(name, thing):
    """Without the types, which a release may widen."""
    if issubclass(thing, Exception):
        return name
    parameters = inspect.signature(thing).parameters.values()
    shown = (each.name if each.default is each.empty else f"{each.name}={each.default!r}" for each in parameters)
    return f"{name}({', '.join(shown)})"


def surface():
    modules = (importlib.import_module(name) for name, _ in MODULES)
    return [signature(f"{each.__name__}.{name}", getattr(each, name)) for each in modules for name in each.__all__]


def test_the_public_names_and_their_arguments_are_those_on_record():
    assert sorted(surface()) == (ROOT / "tests/api.txt").read_text().splitlines()


def test_the_docs_list_exactly_what_is_exported():
    for name, listed in MODULES:
        assert sorted(re.findall(r"`(\w+)`", listed)) == sorted(importlib.import_module(name).__all__)
    exporting = {module for module, path in sources() if "\n__all__ = " in path.read_text()}
    assert exporting - {"selftaught.reasoning.sandbox"} == {name for name, _ in MODULES}


def sources():
    for top in ("selftaught", "lightning_modules", "datamodules", "callbacks"):
        for path in (ROOT / top).rglob("*.py"):
            parts = path.relative_to(ROOT).with_suffix("").parts
            yield ".".join(("selftaught", *parts[top == "selftaught" :])).removesuffix(".__init__"), path


def imports(path):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level != 1:  # a sibling belongs to the same part
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def reach():
    """For each part of the package, the parts and the libraries that it imports, directly or through others."""

    def part(name):
        top, *rest = name.split(".")
        return top if top != "selftaught" or not rest else rest[0]

    graph = {}
    for module, path in sources():
        if module != "selftaught":  # which loads RunDirectory only when asked for it
            graph.setdefault(part(module), set()).update(map(part, imports(path)))
    for _ in graph:
        for found in graph.values():
            found |= {further for each in found for further in graph.get(each, ())}
    return graph


DOMAIN = ("language", "rl", "blockblast", "unroll", "reasoning", "report")
WORKLOADS = {"language", "blockblast", "unroll", "reasoning"}


@pytest.mark.parametrize(
    ("part", "banned"),
    [
        *((name, {"lightning", "cli"}) for name in DOMAIN),
        ("rl", WORKLOADS),
        ("report", {"torch"}),
        ("callbacks", {"cli", "lightning_modules", "datamodules", *WORKLOADS}),
        ("strategies", {"cli", "lightning_modules", "datamodules", *WORKLOADS}),
        ("run_directory", {"cli", "lightning_modules", "datamodules", *WORKLOADS}),
        ("lightning_modules", {"cli", "datamodules"}),
        ("datamodules", {"cli", "lightning_modules"}),
    ],
)
def test_imports_run_one_way(part, banned):
    assert reach()[part] & banned == set()
