"""Tests as people write them: found in a prompt, or given as code that must be able to fail."""

import ast
import builtins
import re
import sys
import typing
from collections.abc import Iterator, Sequence
from contextlib import suppress

from selftaught.reasoning.code import literals

_ARROW = re.compile(r"\s*(?:#\s*)?(?:==?>|->|➞|==?|should return|returns?)\s*(.+)")
_MOST_LINES = 30
"""Of one example in a prompt."""
_KNOWN = {*dir(builtins), *sys.stdlib_module_names, *typing.__all__, "np", "numpy"}


def examples_in(prompt: str, entry_point: str) -> tuple[str, ...]:
    """The examples in a prompt, as asserts: whole asserts, doctests, and lines such as `f(1) => 2`."""
    examples = []
    lines = [line.strip() for line in prompt.splitlines()]
    for number, line in enumerate(lines):
        if line.startswith("def ") or not (call := re.search(rf"(?<![\w.]){entry_point} ?\(", line)):
            continue
        following = lines[number + 1 : number + _MOST_LINES]
        with suppress(ValueError, RecursionError):
            if line.startswith("assert "):
                examples.append(next(filter(literals.parse, _growing([line, *following])), None))
            elif line.startswith(">>>") and (tree := literals.parse(line[3:].strip(), "eval")):
                examples.append(_doctest(tree.body, following))
            else:
                examples.append(_arrow_example(line[call.end() :], entry_point))
    found = dict.fromkeys(filter(None, examples))
    return tuple(each for each in found if not _undefined([each], prompt, entry_point))


def _growing(lines: Sequence[str]) -> Iterator[str]:
    return ("\n".join(lines[:count]) for count in range(1, len(lines) + 1))


def _doctest(expression: ast.expr, following: list[str]) -> str | None:
    if isinstance(expression, ast.Compare) and following[:1] != ["False"]:
        return f"assert {ast.unparse(expression)}"
    if isinstance(expression, ast.Call) and getattr(expression.func, "id", "") == "print" and expression.args:
        return f"assert str({ast.unparse(expression.args[0])}) == {following[0]!r}" if any(following[:1]) else None
    return next(filter(None, (_equality(ast.unparse(expression), text) for text in _growing(following))), None)


def _arrow_example(rest: str, entry_point: str) -> str | None:
    for end in (place for place, character in enumerate(rest[:2000]) if character == ")"):
        if (arrow := _ARROW.fullmatch(rest, end + 1)) and (arguments := literals.arguments_in(rest[:end])) is not None:
            return _equality(f"{entry_point}({arguments})", arrow[1].rstrip("."))
    return None


def _equality(expression: str, expected: str) -> str | None:
    try:
        value = literals.value_of(expected)
    except ValueError:
        return None
    if isinstance(value, float):
        return f"assert math.isclose({expression}, {value!r}, abs_tol=1e-6)"
    if isinstance(value, list | tuple) and value and all(isinstance(each, float) for each in value):
        return f"assert all(math.isclose(a, b, abs_tol=1e-6) for a, b in zip({expression}, {value!r}, strict=True))"
    return f"assert {expression} == {literals.show(value)}"


def _undefined(tests: Sequence[str], prompt: str, entry_point: str) -> list[str]:
    """Names that the tests use, and that nothing anywhere binds."""
    nodes = [node for test in tests for node in ast.walk(literals.parse(test) or ast.Pass())]
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    for node in [*nodes, *ast.walk(literals.parse(prompt) or ast.Pass())]:
        if isinstance(node, ast.alias):
            used = set() if node.name == "*" else used - {node.asname or node.name.partition(".")[0]}
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            used.discard(node.id)
        else:
            used -= {getattr(node, "name", None), getattr(node, "arg", None) if isinstance(node, ast.arg) else None}
    return sorted(used - _KNOWN - {entry_point})


def runnable(tests: Sequence[str], earlier: Sequence[str], prompt: str, entry_point: str) -> tuple[str, ...]:
    """The tests, with a call after each test function. Raises ValueError where no program could fail, or pass, them."""
    tests = [_with_calls(test, tests, entry_point) for test in tests]
    nodes = [node for test in tests for node in ast.walk(literals.parse(test))]
    if any("pytest" in (getattr(node, field, None) for field in ("id", "name", "module")) for node in nodes):
        raise ValueError("pytest does not run in the sandbox; write plain asserts, with math.isclose for floats")
    if any(isinstance(node, ast.Assert) and isinstance(node.test, ast.Tuple) for node in nodes):
        raise ValueError("an assert of a tuple is always true; remove its brackets")
    if tests and not any(isinstance(node, ast.Assert | ast.Raise) or _asserts(node) for node in nodes):
        raise ValueError(f"{tests[-1][:60]!r} asserts nothing, so any program would pass it")
    if tests and not any(getattr(node, "id", None) == entry_point for node in nodes):
        raise ValueError(f"{tests[-1][:60]!r} never uses the entry point, {entry_point}")
    if names := _undefined([*earlier, *tests], prompt, entry_point):
        raise ValueError(f"a test uses {names[0]}, which it does not define or import")
    return tuple(tests)


def _asserts(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and node.attr.startswith("assert")  # as numpy.testing's functions do


def _with_calls(test: str, every: Sequence[str], entry_point: str) -> str:
    for statement in literals.parse(test).body:
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Compare):
            raise ValueError(f"{test[:60]!r} asserts nothing, so any program would pass it")
        if not isinstance(statement, ast.FunctionDef | ast.ClassDef):
            continue
        name = statement.name
        if not re.match(r"(?i)test|check$|.*tests?(case)?$", name):
            continue
        if isinstance(statement, ast.ClassDef):
            raise ValueError(f"the class {name} would never run; write its tests as asserts or functions")
        if not any(re.search(rf"(?<!def )\b{name}\b", each) for each in every):
            if len(statement.args.args) != (name == "check"):
                raise ValueError(f"nothing calls {name}, and its arguments are not known")
            test += f"\n{name}({entry_point if name == 'check' else ''})"
    return test
