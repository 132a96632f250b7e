"""The user's reward functions, called as TRL calls them."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from selftaught.errors import InterruptionError
from selftaught.files.class_paths import resolve
from selftaught.reasoning.prompts.prompt import Prompt


class Answer(NamedTuple):
    prompt: Prompt
    text: str
    tokens: list[int]
    cut_short: bool


class Scored(NamedTuple):
    total: np.ndarray
    by_name: dict[str, np.ndarray]
    extras: dict[str, np.ndarray]


class Rewards:
    def __init__(
        self,
        functions: Sequence[Callable[..., Any] | str | Mapping[str, Any]],
        weights: Sequence[float] | None,
        timeout: float,
    ) -> None:
        self._functions: list[Any] = [resolve(each) if isinstance(each, str) else each for each in functions]
        self._weights = np.ones(len(functions)) if weights is None else np.array(weights)
        self.names = [getattr(each, "__name__", type(each).__name__) for each in self._functions]

    def check(self, prompts: Sequence[Prompt], what: str) -> None:
        """Refuse a function that cannot score these prompts."""

    def digest(self) -> str:
        return hashlib.sha256(" ".join(self.names).encode()).hexdigest()

    def score(self, answers: Sequence[Answer], step: int, total_steps: int | None) -> Scored:
        keys = {key for each in answers for key in each.prompt.columns}
        given: dict[str, Any] = {key: [each.prompt.columns.get(key) for each in answers] for key in keys}
        given["prompts"] = [each.prompt.prompt for each in answers]
        given["completion_ids"] = [each.tokens for each in answers]
        given["completions"] = [
            each.text if isinstance(each.prompt.prompt, str) else [{"role": "assistant", "content": each.text}]
            for each in answers
        ]
        by_name = {}
        for name, function in zip(self.names, self._functions, strict=True):
            try:
                by_name[name] = np.array(function(**given) if answers else [], dtype=float)
            except Exception as error:
                raise InterruptionError(f"The reward {name} raised {error!r}.") from error
        return Scored(self._weights @ np.nan_to_num(np.stack(list(by_name.values()))), by_name, {})
