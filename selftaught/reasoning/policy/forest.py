"""Attention over prefix trees, so that tokens which several sequences share pass through the model once.

The model sees one flat row of distinct tokens, each with its own position. Only attention needs to know which token
follows which, and transformers lets us supply that one function. There is a tree for each prompt.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

_NAME = "selftaught_forest"
_SPARE_STEPS = 24


class Layout(Protocol):
    tokens: Tensor
    positions: Tensor

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """From [heads, tokens, width] each to [tokens, heads, width]."""


def install(model: Any) -> None:
    """Let `model` take a `layout`. Without one it computes as before."""
    from transformers import AttentionInterface, AttentionMaskInterface

    ordinary = AttentionInterface()["sdpa"]

    def attention(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
        if (layout := options.pop("layout", None)) is None:
            return ordinary(layer, query, key, value, *args, **options)
        key, value = key[0].to(value.dtype), value[0]  # under autocast, rotary embeddings leave the types unequal
        return layout.attend(layer, query[0].to(value.dtype), key, value, options.get("scaling"))[None], None

    AttentionInterface.register(_NAME, attention)
    AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["sdpa"])
    model.set_attn_implementation(_NAME)


def inputs_of(layout: Layout) -> dict[str, Any]:
    # transformers passes a four-dimensional mask through, and so builds none of its own.
    unused = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=layout.tokens.device)
    inputs = {"input_ids": layout.tokens[None], "position_ids": layout.positions[None], "attention_mask": unused}
    return inputs | {"layout": layout, "use_cache": False}


class _Masked:
    """Attention under one mask of [trees, queries, keys], which all layers share."""

    def __init__(self, visible: Tensor) -> None:
        self.visible = visible
        self._biases: dict[tuple[int, torch.dtype], Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        trees, heads, queries, width = query.shape
        # Heads that share their keys count as further queries, so the keys are neither copied nor read twice.
        kind = (heads // key.shape[1], query.dtype)
        if kind not in self._biases:
            bias = query.new_zeros(self.visible.shape).masked_fill_(~self.visible, -torch.inf)
            self._biases[kind] = bias.repeat(1, kind[0], 1)[:, None]
        folded = query.reshape(trees, key.shape[1], -1, width)
        mixed = F.scaled_dot_product_attention(folded, key, value, self._biases[kind], scale=scale)
        return mixed.reshape(trees, heads, queries, -1)


class Forest:
    """Whole sequences, in groups. `paths[g][s]` holds the flat index of each token of sequence `s` in group `g`.

    `regimes` has a number for each sequence in turn, and those that differ in it share nothing.
    """

    def __init__(
        self,
        groups: Sequence[Sequence[Sequence[int]]],
        device: torch.device,
        remember: bool = False,
        regimes: Iterable[int] = (),
    ) -> None:
        regimes = iter(regimes)
        nodes: dict[tuple[int, int], int] = {}
        depths: list[int] = []
        self.paths: list[list[list[int]]] = []
        self._trees: list[tuple[slice, Tensor, _Masked]] = []
        self.remembered: dict[nn.Module, tuple[Tensor, Tensor]] | None = {} if remember else None
        for group in groups:
            first, paths = len(nodes), []
            for sequence in group:
                node, path = -1 - next(regimes, 0), []
                for depth, token in enumerate(sequence):
                    path.append(node := nodes.setdefault((node, token), len(nodes)))
                    if node == len(depths):
                        depths.append(depth)
                paths.append(path)
            self.paths.append(paths)
            if len(nodes) > first:
                self._trees.append(_tree(paths, first, len(nodes), device))
        self.tokens = torch.tensor([token for _, token in nodes], device=device)
        self.positions = torch.tensor(depths, device=device)

    def as_tensors(self) -> dict[str, Any]:
        """A model's inputs with one mask over all trees, since a compiled graph cannot follow their changing number."""
        visible = self.tokens.new_zeros(len(self.tokens), len(self.tokens), dtype=torch.bool)
        for own, seen, masked in self._trees:
            visible[own, seen] = masked.visible[0]
        inputs = {"input_ids": self.tokens[None], "position_ids": self.positions[None], "use_cache": False}
        return inputs | {"attention_mask": visible[None, None]}

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        if self.remembered is not None:
            self.remembered[layer] = (key, value)
        parts = [
            masked(query[None, :, own], key.index_select(1, seen)[None], value.index_select(1, seen)[None], scale)[0]
            for own, seen, masked in self._trees
        ]
        return torch.cat([part.transpose(0, 1) for part in parts])


def _tree(paths: list[list[int]], first: int, end: int, device: torch.device) -> tuple[slice, Tensor, _Masked]:
    """The tokens that this group added ask; those and the ones it shares with earlier groups answer."""
    seen = np.unique(np.concatenate(paths))
    visible = np.zeros((len(seen), len(seen)), bool)
    for path in set(map(tuple, paths)):
        local = np.searchsorted(seen, path)
        visible[np.ix_(local, local)] |= np.tri(len(local), dtype=bool)
    mask = torch.from_numpy(visible[None, first - end :]).to(device)
    return slice(first, end), torch.from_numpy(seen).to(device), _Masked(mask)


class Growth:
    """The trees of a `Forest` of prompts, each row of which grows by a token a step.

    A tree keeps the keys and values of all its branches in one pool, so a row forks or ends without any copying.
    """

    tokens: Tensor
    positions: Tensor

    def __init__(self, prompts: Forest) -> None:
        assert prompts.remembered is not None
        paths = [torch.tensor(group[0]) for group in prompts.paths]
        self._device = prompts.tokens.device
        self._lengths = self._used = torch.tensor([len(path) for path in paths])
        self._tree = torch.arange(len(paths))
        self._visible = torch.arange(int(self._used.max())) < self._used[:, None]  # [rows, slots]
        index = nn.utils.rnn.pad_sequence(paths, batch_first=True).to(self._device)
        self._pools = {  # [trees, heads, slots, width]
            layer: [part[:, index].transpose(0, 1) for part in pair] for layer, pair in prompts.remembered.items()
        }

    def extend(self, parents: Tensor, tokens: Tensor) -> None:
        """New row `i` is old row `parents[i]` and then `tokens[i]`. `parents` ascends."""
        self._tree, self._visible, lengths = self._tree[parents], self._visible[parents], self._lengths[parents]
        self.tokens, self.positions, self._lengths = tokens.to(self._device), lengths.to(self._device), lengths + 1
        self._make_room()
        rows = torch.arange(len(parents))
        place = rows - torch.searchsorted(self._tree, self._tree)
        slots = self._used[self._tree] + place
        self._used = self._used + torch.bincount(self._tree, minlength=len(self._used))
        self._visible[rows, slots] = True
        # A tree with fewer rows than others fills up with copies of row 0, whose results nobody reads.
        queries = torch.zeros(len(self._used), int(place.max()) + 1, dtype=torch.long)
        queries[self._tree, place] = rows
        self._masked = _Masked(self._visible[:, : int(self._used.max())][queries].to(self._device))
        self._indices = [each.to(self._device) for each in (self._tree, place, slots, queries)]

    def _make_room(self) -> None:
        """Repack the pools when they are full, or when much of them belongs to rows that have ended."""
        trees, tree, rows = self._tree.unique_consecutive(return_inverse=True, return_counts=True)
        live = torch.zeros(len(trees), self._visible.shape[1]).index_add_(0, tree, self._visible.float()) > 0
        used = live.sum(1)
        fits = int((self._used[trees] + rows).max()) <= self._visible.shape[1]
        if fits and len(trees) * int(used.max()) > 0.7 * len(self._used) * int(self._used.max()):
            return
        order = torch.argsort(~live, dim=1, stable=True)[:, : int(used.max())]
        slots = int((used + rows * _SPARE_STEPS).max()) + int(used.max()) // 4
        order = F.pad(order, (0, slots - order.shape[1]))
        self._visible = self._visible.gather(1, order[tree]) & (torch.arange(slots) < used[tree, None])
        self._tree, self._used = tree, used
        trees, order = trees.to(self._device), order.to(self._device)
        for pair in self._pools.values():
            for number, pool in enumerate(pair):
                _, heads, before, width = pool.shape
                starts = (trees[:, None] * heads + torch.arange(heads, device=self._device)) * before
                index = (starts[:, :, None] + order[:, None]).flatten()
                pair[number] = pool.reshape(-1, width).index_select(0, index).view(len(trees), heads, slots, width)

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        (keys, values), (tree, place, slots, queries) = self._pools[layer], self._indices
        keys[tree, :, slots], values[tree, :, slots] = key.transpose(0, 1), value.transpose(0, 1)
        used = self._masked.visible.shape[-1]
        mixed = self._masked(query[:, queries].transpose(0, 1), keys[:, :, :used], values[:, :, :used], scale)
        return mixed[tree, :, place]
