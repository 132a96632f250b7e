"""The promises to programs that import selftaught."""

import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
from jsonargparse import ArgumentParser

ROOT = Path(__file__).parents[1]
MODULES = re.findall(r"^\| `(selftaught[\w.]*)` \|(.*)\|.*\|$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)


def signature(name, thing):
    """Without the types, which a release may widen."""
    if isinstance(thing, type) and issubclass(thing, Exception):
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
    exporting = {module for module, path in sources() if re.search(r"^(\w+, )*__all__ = ", path.read_text(), re.M)}
    assert exporting - {"selftaught.reasoning.code.sandbox"} == {name for name, _ in MODULES}


def test_the_packages_import_without_torch():
    script = "import sys, selftaught.blockblast, selftaught.reasoning; selftaught.UserError, selftaught.Table"
    subprocess.run([sys.executable, "-c", f"{script}; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.parametrize("path", ["selftaught.reasoning.Batched", "selftaught.blockblast.Afterstate"])
def test_a_config_stores_the_public_path_of_a_name_that_loads_late(path):
    package, _, name = path.rpartition(".")
    parser = ArgumentParser()
    parser.add_argument("--kind", type=type)
    home = getattr(importlib.import_module(package), name).__module__
    assert parser.dump(parser.parse_args([f"--kind={home}.{name}"])) == f"kind: {path}\n"


def sources():
    for top in ("selftaught", "lightning_modules", "datamodules", "callbacks"):
        for path in (ROOT / top).rglob("*.py"):
            parts = path.relative_to(ROOT).with_suffix("").parts
            yield ".".join(("selftaught", *parts[top == "selftaught" :])).removesuffix(".__init__"), path
