"""What passes between the language module and its DataModule, and the two protocols through which they meet."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
import torch

from selftaught.language.streams import Stream
from selftaught.language.tokenizer import Tokenizer

IGNORED = -100


class TextBatch(NamedTuple):
    inputs: torch.Tensor
    """[rows, context]"""
    targets: torch.Tensor
    """[rows, context]. Only the last held-out window of a topic has `IGNORED` positions."""
    topics: torch.Tensor
    """[rows]; -1 for a replayed row. In validation and test, the numbers after the topics' are of `other_names`."""


class TextSource(Protocol):
    """The DataModule, as the module sees it."""

    tokenizer: Tokenizer
    context: int
    total_steps: int | None
    prompt: str

    @property
    def topic_names(self) -> list[str]: ...

    @property
    def has_checkpoint(self) -> bool: ...

    def feed_back(self, losses: torch.Tensor) -> None:
        """Take the mean loss of each row of the latest training batch."""


@runtime_checkable
class Reader(Protocol):
    """The module, as the DataModule sees it."""

    def own_tokenizer(self) -> Tokenizer | None:
        """The tokenizer that its starting weights were trained with, if they were."""

    def score(self, batch: TextBatch) -> torch.Tensor:
        """Each row's summed loss, without dropout or gradients."""


class HeldOutBatches:
    """One rank's share of the windows of held-out streams. All ranks get as many batches, filled up with empty rows."""

    def __init__(
        self, streams: Sequence[Stream], context: int, limit: int | None, rows: int, rank: int, ranks: int
    ) -> None:
        self._streams = list(streams)
        self._starts = [stream.window_starts(context, limit) for stream in streams]
        self._firsts = np.cumsum([0, *map(len, self._starts)])
        self._context, self._rows, self._rank, self._ranks = context, rows, rank, ranks

    def followed_by(self, others: Sequence[tuple[Stream, int | None]]) -> Self:
        """With more streams, each under a limit of its own. Their rows' topics are numbered on from the rest."""
        self._streams += [stream for stream, _ in others]
        self._starts += [stream.window_starts(self._context, limit) for stream, limit in others]
        self._firsts = np.cumsum([0, *map(len, self._starts)])
        return self

    def __len__(self) -> int:
        return -(-int(self._firsts[-1]) // (self._rows * self._ranks))

    def __iter__(self) -> Iterator[TextBatch]:
        for batch in range(len(self)):
            first = (batch * self._ranks + self._rank) * self._rows
            yield self._batch(range(first, min(first + self._rows, int(self._firsts[-1]))))

    def _batch(self, windows: range) -> TextBatch:
        tokens = np.full((max(1, len(windows)), self._context + 1), IGNORED)
        topics = np.zeros(len(tokens), np.int64)
        for row, window in enumerate(windows):
            topics[row] = topic = int(self._firsts.searchsorted(window, side="right")) - 1
            stream, start = self._streams[topic], self._starts[topic][window - self._firsts[topic]]
            length = min(self._context + 1, len(stream) - start)
            tokens[row, :length] = stream.read(start, length)
        return TextBatch(torch.tensor(tokens[:, :-1].clip(min=0)), torch.tensor(tokens[:, 1:]), torch.tensor(topics))
