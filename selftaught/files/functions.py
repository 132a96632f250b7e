"""A user's function: finding it by name, saying where it failed, and telling whether it has been edited."""

import ast
import functools
import hashlib
import importlib
import inspect
import linecache
import os
import pkgutil
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from selftaught.errors import UserError, did_you_mean, explained, listed

Frames = Iterable[tuple[FrameType, int]]
_FORMS = "Name a function as module.function or as path/to/file.py:function."


def find(name: str, what: str) -> Any:
    """What `module.function` or `path/to/file.py:function` names. `what` is the setting, for messages."""
    home, _, attribute = name.rpartition(":")
    in_file = home.endswith(".py")
    if name.endswith(".py") or not (in_file or all(map(str.isidentifier, name.replace(":", ".").split(".")))):
        raise UserError(f"{what} is {name!r}. {_FORMS}")
    _search(os.getcwd())
    try:
        found, rest = (_run(Path(home).expanduser()), attribute.split(".")) if in_file else _import(name)
    except UserError as error:
        raise UserError(f"{what} is {name}: {error}") from error
    except (Exception, SystemExit) as error:
        raise UserError(f"{what} is {name}, and importing that raised {described(error)}.") from error
    for part in rest:
        if not hasattr(found, part):
            known = [key for key, value in inspect.getmembers_static(found, callable) if not key.startswith("_")]
            hint = did_you_mean(part, known) or f"It has: {listed(known) or 'no function'}."
            owner = getattr(found, "__file__", None) or getattr(found, "__name__", found)
            raise UserError(f"{what} is {name}, but {owner} has no {part}. {hint}")
        found = getattr(found, part)
    if not callable(found):
        raise UserError(f"{what} is {name}, which is a {type(found).__name__}. {_FORMS}")
    return found


def _search(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()


def _import(name: str) -> tuple[ModuleType, list[str]]:
    """The longest start of `name` that is a module, and the rest."""
    parts = name.replace(":", ".").split(".")
    module, length = None, 0
    while length < len(parts) and (module is None or (hasattr(module, "__path__") and not _has(module, parts[length]))):
        path = ".".join(parts[: length + 1])
        try:
            module, length = importlib.import_module(path), length + 1
        except ModuleNotFoundError as error:
            if error.name != path:
                raise
            near = (each.name for each in pkgutil.iter_modules(getattr(module, "__path__", [os.getcwd()])))
            if (hint := did_you_mean(parts[length], near)) or module is None:
                raise UserError(f"there is no module {path}, here or installed. {hint or _FORMS}") from error
            break
    assert module is not None
    return module, parts[length:]


def _has(module: ModuleType, name: str) -> bool:
    return not isinstance(getattr(module, name, module), ModuleType)


def _run(path: Path) -> ModuleType:
    """Once for each content, so that two functions of a file share its state."""
    if not path.is_file():
        raise UserError(f"there is no file {path}. {near_file(path)}".rstrip())
    with explained(f"cannot read {path}"):
        path, source = path.resolve(), path.read_bytes()
    name = f"_file_{hashlib.sha256(os.fsencode(path) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        _search(str(path.parent))  # for the modules beside it
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def near_file(path: Path) -> str:
    """A suggestion for a file that does not exist."""
    with suppress(OSError):
        return did_you_mean(path.name, os.listdir(path.parent), 0.75)
    return ""


def place_in(frames: Frames) -> str:
    """The last line of the user's own among `frames`, outermost first, or else the first of a library's."""
    standard = sysconfig.get_path("stdlib"), "<frozen"
    own, of_libraries = [], []
    for frame, line in frames:
        file = frame.f_code.co_filename
        if frame.f_globals.get("__name__", "").partition(".")[0] == "selftaught":
            continue
        if "-packages" in file:
            of_libraries.append(f"{file}, line {line}")
        elif not file.startswith(standard):
            own.append(f"{file}, line {line}")
    return next(iter(own[::-1] + of_libraries), "")


def described(error: BaseException) -> str:
    """Its kind, its message and its place, to stand for a traceback."""
    text, place = str(error).strip().rstrip(".")[:500], place_in(traceback.walk_tb(error.__traceback__))
    if isinstance(error, SyntaxError) and error.filename:
        text, place = error.msg, f"{error.filename}, line {error.lineno}"
    return type(error).__name__ + f": {text}" * bool(text) + f" (at {place})" * bool(place)


def innermost(function: Any) -> Any:
    """Beneath partials and decorators; of an object, the method that a call runs."""
    while True:
        if isinstance(function, functools.partial):
            function = function.func
        elif inspect.ismethod(function):
            function = function.__func__
        elif hasattr(function, "__wrapped__"):
            function = inspect.unwrap(function)
        elif inspect.isroutine(function):
            return function
        else:
            return inspect.unwrap(type(function).forward if is_network(function) else type(function).__call__)


def is_network(function: Any) -> bool:
    """Whether it is called as a torch module is, which hides the parameters of its `forward`."""
    return getattr(type(function).__call__, "__module__", None) == "torch.nn.modules.module"


def source_of(function: Any) -> str:
    """Its source with that of whatever it names in its own file, less comments and layout. Else its name alone."""
    inner = innermost(function)
    name, code = getattr(inner, "__qualname__", ""), getattr(inner, "__code__", None)
    if code is None or str(inner.__module__).partition(".")[0] == "selftaught":  # ours may change with a release
        return name
    linecache.checkcache(code.co_filename)
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename, inner.__globals__)))
    except (SyntaxError, ValueError):
        return name
    # A method's helpers are the other methods of its class.
    owner = name.rpartition(".")[0].rpartition(".")[2]
    parts = [node for node in ast.walk(tree) if _defines(node, code.co_firstlineno, owner)]
    statements = {node: set(_names_bound(node)) for node in tree.body}
    for part in parts:  # which grows
        used = {node.id for node in ast.walk(part) if isinstance(node, ast.Name)} - _locals_of(part)
        parts += [node for node, bound in statements.items() if bound & used and node not in parts]
    return "\n".join(map(ast.unparse, parts)) or name


def _defines(node: ast.AST, line: int, owner: str) -> bool:
    if isinstance(node, ast.ClassDef):
        return node.name == owner and node.lineno <= line <= (node.end_lineno or line)
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        return min(each.lineno for each in (node, *getattr(node, "decorator_list", ()))) == line
    return False


def _names_bound(statement: ast.stmt) -> Iterator[str]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield statement.name
    elif isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        yield from _locals_of(statement)


def _locals_of(part: ast.AST) -> set[str]:
    stored = {node.id for node in ast.walk(part) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return stored | {node.arg for node in ast.walk(part) if isinstance(node, ast.arg)}
