"""How sequences pass through a model, in sampling and in training."""

import inspect
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from selftaught.machine.compiling import caller
from selftaught.reasoning.policy import forest
from selftaught.reasoning.policy.decoding import Decoding, PartedDecoding, RowDecoding, TreeDecoding, padded
from selftaught.reasoning.policy.lengths import Regimes

Groups = Sequence[tuple[list[int], list[list[int]]]]
"""Prompts, each with its answers."""
Way = Literal["trees", "padded", "unpadded", "uncached"]
"""Fastest first: prefix trees, or rows that sample with the model's cache, with it but apart by length, or without."""


class Passes:
    def __init__(self, model: Any) -> None:
        self.model, self.regimes = model, Regimes(model)
        self.way: Way = "uncached"

    def take(self, way: Way) -> None:
        if way == "trees":
            forest.install(self.model)
        elif self.way == "trees":
            self.model.set_attn_implementation("sdpa")
        self.way = way

    def decoding(self, prompts: Sequence[Sequence[int]]) -> Decoding:
        if self.regimes or self.way == "unpadded":
            return PartedDecoding(self._start, prompts, self.regimes.of, self.way != "unpadded")
        return self._start(prompts)

    def _start(self, prompts: Sequence[Sequence[int]]) -> Decoding:
        if self.way == "trees":
            return TreeDecoding(self.model, prompts)
        return RowDecoding(self.model, prompts, cached=self.way != "uncached")

    def logits(self, groups: Groups, compiles: bool = False) -> tuple[Tensor, Tensor]:
        """Rows of logits, and for each answer token in turn the row that predicts it."""
        spans = [
            [
                (regime, (prompt + answer)[:last], first - 1)
                for answer in answers
                for regime, first, last in self.regimes.spans(len(prompt), len(prompt) + len(answer) - 1)
            ]
            for prompt, answers in groups
        ]
        regimes, rows, starts = zip(*(span for group in spans for span in group), strict=True)
        device = self.model.device
        if self.way == "trees":
            layout = forest.Forest([[row for _, row, _ in group] for group in spans], device, regimes=regimes)
            paths = [path for group in layout.paths for path in group]
            nodes = torch.tensor([node for path, start in zip(paths, starts, strict=True) for node in path[start:]])
            kept, index = nodes.unique(return_inverse=True)
            inputs = layout.as_tensors() if compiles else forest.inputs_of(layout)
            inputs["logits_to_keep"] = kept.to(device)
            places: list[Any] = [(0, path) for path in paths]
        else:
            inputs = {"input_ids": padded(rows, device), "use_cache": False}
            width, skipped = max(map(len, rows)), 0
            if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
                skipped = min(starts)
                inputs["logits_to_keep"] = width = width - skipped
            ends = enumerate(zip(starts, map(len, rows), strict=True))
            index = torch.cat([torch.arange(start, end) + n * width - skipped for n, (start, end) in ends])
            places = [(n, slice(len(row))) for n, row in enumerate(rows)]
        marks = torch.full_like(inputs["input_ids"], -1)
        for place, regime in zip(places, regimes, strict=True) if self.regimes else ():
            marks[place] = regime
        with self.regimes.applying(marks):
            return caller(compiles, True)(self.model, **inputs).logits.flatten(0, 1), index.to(device)
