"""The promises to programs that import selftaught."""

import importlib
import inspect
import re
from pathlib import Path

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
    assert exporting - {"selftaught.reasoning.code.sandbox"} == {name for name, _ in MODULES}


def sources():
    for top in ("selftaught", "lightning_modules", "datamodules", "callbacks"):
        for path in (ROOT / top).rglob("*.py"):
            parts = path.relative_to(ROOT).with_suffix("").parts
            yield ".".join(("selftaught", *parts[top == "selftaught" :])).removesuffix(".__init__"), path
