"""Ways to get the next logits for rows that fork and end."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from selftaught.reasoning.policy.forest import Forest, Growth, inputs_of


class Decoding(Protocol):
    logits: Tensor
    """[rows, vocabulary]. At first there is a row for each prompt."""

    def extend(self, parents: Tensor, tokens: Tensor) -> None:
        """New row `i` is old row `parents[i]` and then `tokens[i]`."""


class TreeDecoding:
    def __init__(self, model: Any, prompts: Sequence[Sequence[int]]) -> None:
        self.model = model
        forest = Forest([[prompt] for prompt in prompts], model.device, remember=True)
        ends = torch.tensor([paths[0][-1] for paths in forest.paths], device=model.device)
        self.logits = model(**inputs_of(forest), logits_to_keep=ends).logits[0]
        self._growth = Growth(forest)

    def extend(self, parents: Tensor, tokens: Tensor) -> None:
        self._growth.extend(parents, tokens)
        self.logits = self.model(**inputs_of(self._growth)).logits[0]


class RowDecoding:
    """For any causal model, with its own cache. One that takes no cache or no positions reads whole rows each step."""

    def __init__(self, model: Any, prompts: Sequence[Sequence[int]], cached: bool = True) -> None:
        self.model = model
        self._rows = [list(prompt) for prompt in prompts]
        accepted = inspect.signature(model.forward).parameters
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        self._cache = None
        if cached and {"cache", "position_ids"} <= accepted.keys():
            self._mask = padded([[1] * len(row) for row in self._rows], model.device, "left")
            self._read(padded(self._rows, model.device, "left"))
        else:
            self._read_whole_rows()

    def extend(self, parents: Tensor, tokens: Tensor) -> None:
        unchanged = parents.tolist() == list(range(len(self._rows)))
        self._rows = [[*self._rows[row], token] for row, token in zip(parents.tolist(), tokens.tolist(), strict=True)]
        if self._cache is None:
            self._read_whole_rows()
            return
        parents = parents.to(self.model.device)
        if not unchanged:
            self._cache.reorder_cache(parents)
        self._mask = nn.functional.pad(self._mask[parents], (0, 1), value=1)
        self._read(tokens[:, None].to(self.model.device))

    def _read(self, tokens: Tensor) -> None:
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        output = self.model(
            tokens,
            attention_mask=self._mask,
            position_ids=positions,
            cache=self._cache,
            use_cache=True,
            **self._options,
        )
        self.logits, self._cache = output.logits[:, -1], output.get("cache")

    def _read_whole_rows(self) -> None:
        logits = self.model(input_ids=padded(self._rows, self.model.device), use_cache=False).logits
        self.logits = logits[range(len(self._rows)), [len(row) - 1 for row in self._rows]]


class PartedDecoding:
    """Rows in parts that pass through the model apart. A row whose regime changes is read again, in a new part.

    A part's rows have one `regime` of their length and, unless the model `pads`, one length.
    """

    def __init__(
        self,
        start: Callable[[list[list[int]]], Decoding],
        prompts: Sequence[Sequence[int]],
        regime: Callable[[int], int],
        pads: bool,
    ) -> None:
        self._start, self._regime, self._pads = start, regime, pads
        self._rows = [list(prompt) for prompt in prompts]
        self._parts: list[tuple[Decoding, list[int]]] = []
        self._add_parts()

    def extend(self, parents: Tensor, tokens: Tensor) -> None:
        origins = parents.tolist()
        self._rows = [[*self._rows[row], token] for row, token in zip(origins, tokens.tolist(), strict=True)]
        staying = [n for n, row in enumerate(self._rows) if self._regime(len(row)) == self._regime(len(row) - 1)]
        before, self._parts = self._parts, []
        for part, members in before:
            places = {row: place for place, row in enumerate(members)}
            if own := [row for row in staying if origins[row] in places]:
                part.extend(torch.tensor([places[origins[row]] for row in own]), tokens[own])
                self._parts.append((part, own))
        self._add_parts()

    def _add_parts(self) -> None:
        """For the rows that are in none."""
        placed = {row for _, members in self._parts for row in members}
        new: dict[int, list[int]] = {}
        for number, row in enumerate(self._rows):
            if number not in placed:
                new.setdefault(self._regime(len(row)) if self._pads else len(row), []).append(number)
        self._parts += [(self._start([self._rows[row] for row in members]), members) for members in new.values()]
        order = torch.tensor([row for _, members in self._parts for row in members]).argsort()
        self.logits = torch.cat([part.logits for part, _ in self._parts])[order]


def padded(rows: Sequence[Sequence[int]], device: torch.device, side: str = "right") -> Tensor:
    """A causal model never looks at padding on the right, so that needs no mask."""
    tensors = [torch.tensor(row) for row in rows]
    return nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_side=side).to(device)
