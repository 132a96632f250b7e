"""A beam search over the pieces in hand. It stops where the hand does, so it never sees a future deal."""

from collections.abc import Callable

import numpy as np

from selftaught.blockblast.bitboard import inside_of
from selftaught.blockblast.moves import best_of_each, expand
from selftaught.blockblast.shapes import POOLS

Scorer = Callable[[np.ndarray], np.ndarray]
_LARGE = np.array([shape.bits for shape in POOLS["large"]], np.uint64)
_NO_ROOM = 8.0  # what a piece with no place costs, in logits


def plan(positions: np.ndarray, size: int, score: Scorer, width: int, finalists: int = 1) -> np.ndarray:
    """For each position, the first move of the way to play out the hand that leaves the best-scored board.

    With several `finalists`, that many of the best boards are compared by how well they take large pieces.
    Where the beam finds no way, every way is tried. -1 means that there is none.
    """
    actions = _search(positions, size, score, width, finalists)
    for game in np.flatnonzero(actions < 0):
        actions[game] = _search(positions[game : game + 1], size, score, None, finalists)[0]
    return actions


def _search(positions: np.ndarray, size: int, score: Scorer, width: int | None, finalists: int) -> np.ndarray:
    chosen = np.full(len(positions), -1)
    games, first_moves = np.arange(len(positions)), None
    while len(positions):
        positions, parents, actions = expand(positions, size, inside_of(size))
        games, first_moves = games[parents], actions if first_moves is None else first_moves[parents]
        scores = score(positions)
        # All of a game's positions hold equally many pieces, so it finishes at one level.
        finished = (positions[:, 1] | positions[:, 2] | positions[:, 3]) == 0
        kept = np.arange(len(games)) if width is None else best_of_each(games, scores, positions, width)
        done, kept = kept[finished[kept]], kept[~finished[kept]]
        if finalists > 1 and len(done):
            done = done[best_of_each(games[done], scores[done], positions[done], finalists)]
            scores[done] = _under_stress(positions[done], scores[done], size, score)
        best = done[best_of_each(games[done], scores[done], positions[done], 1)]
        chosen[games[best]] = first_moves[best]
        positions, games, first_moves = positions[kept], games[kept], first_moves[kept]
    return chosen


def _under_stress(positions: np.ndarray, scores: np.ndarray, size: int, score: Scorer) -> np.ndarray:
    """Each board's mean score after its best answer to each large shape, plus half of its own."""
    trials = np.zeros((len(positions), len(_LARGE), 4), np.uint64)
    trials[:, :, 0], trials[:, :, 1] = positions[:, :1], _LARGE
    answers, parents, _ = expand(trials.reshape(-1, 4), size, inside_of(size))
    best = np.repeat(scores, len(_LARGE)) - _NO_ROOM
    np.maximum.at(best, parents, score(answers))
    return best.reshape(len(positions), -1).mean(axis=1) + scores / 2
