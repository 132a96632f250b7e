"""A target problem, split into what training may see and what only scoring may."""

import ast
from dataclasses import dataclass, field
from typing import Any

from selftaught.reasoning.code import literals

_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef, ast.Assign, ast.AnnAssign)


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
        body = getattr(literals.parse(self.prompt), "body", []) if self.stub else []
        kept = (
            each for each in body if isinstance(each, _DEFINITIONS) and getattr(each, "name", "") != self.entry_point
        )
        return "\n".join([self.imports, *map(ast.unparse, kept)])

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
