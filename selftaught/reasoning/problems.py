"""A target problem, split into what training may see and what only scoring may."""

import ast
import re
from dataclasses import dataclass, field
from typing import Any

from selftaught.reasoning import literals

_ARROW = re.compile(r"\s*(?:#\s*)?(?:==?>|->|➞|==?|should return|returns?)\s*(.+)")


@dataclass(frozen=True)
class Problem:
    """All that training sees. A ready-made program has its source as the prompt, and one input."""

    task_id: str
    prompt: str
    entry_point: str
    examples: tuple[str, ...] = ()
    """Asserts that the prompt shows."""
    imports: str = ""
    """What the examples need before they run."""
    input: str | None = None

    @property
    def stub(self) -> ast.FunctionDef | None:
        """The function's beginning, if the prompt is code to complete."""
        body = getattr(literals.parse(self.prompt) or literals.parse(self.prompt.rstrip() + " pass"), "body", [])
        return next(
            (each for each in body if isinstance(each, ast.FunctionDef) and each.name == self.entry_point), None
        )

    @property
    def setup(self) -> str:
        """Code that comes before any test. A prompt that is code may hold helpers that tests use."""
        return self.imports + (f"\n{self.prompt}" if self.stub and literals.parse(self.prompt) else "")

    @property
    def example_inputs(self) -> list[str]:
        nodes = (node for example in self.examples for node in ast.walk(literals.parse(example) or ast.Pass()))
        calls = (
            node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "id", "") == self.entry_point
        )
        return [text for text in dict.fromkeys(map(literals.arguments_of, calls)) if text is not None]

    def program_from(self, completion: str) -> str:
        """A sample's `completion` continues the prompt, if that is code."""
        return self.prompt + completion if self.stub and self.input is None else completion


@dataclass(frozen=True)
class Asserts:
    """Hidden tests as code. A plus pass needs both kinds."""

    base: tuple[str, ...]
    plus: tuple[str, ...] = ()
    setup: str = ""
    visible_only: bool = False


@dataclass(frozen=True)
class Reference:
    """Hidden inputs, and the solution whose outputs they must give."""

    solution: str
    base: list[Any] = field(repr=False)
    plus: list[Any] = field(repr=False)
    tolerance: float


@dataclass(frozen=True)
class Output:
    """What a ready-made program returns."""

    literal: str


Hidden = Asserts | Reference | Output


def examples_in(prompt: str, entry_point: str) -> tuple[str, ...]:
    """The examples in a prompt, as asserts: whole asserts, doctests, and lines such as `f(1) => 2`."""
    examples = []
    lines = [line.strip() for line in prompt.splitlines()]
    for line, following in zip(lines, [*lines[1:], ""], strict=True):
        if f"{entry_point}(" not in line.replace(" (", "(") or line.startswith("def "):
            continue
        if line.startswith("assert "):
            examples.append(line if literals.parse(line) else None)
        elif line.startswith(">>>") and literals.parse(expression := line[3:].strip(), "eval"):
            tree = literals.parse(expression, "eval").body
            compares = isinstance(tree, ast.Compare) and following != "False"
            examples.append(f"assert {ast.unparse(tree)}" if compares else _equality(ast.unparse(tree), following))
        else:
            examples.append(_arrow_example(line, entry_point))
    return tuple(dict.fromkeys(filter(None, examples)))


def _arrow_example(line: str, entry_point: str) -> str | None:
    rest = line.partition(f"{entry_point}(")[2]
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
    return f"assert {expression} == {literals.show(value)}"
