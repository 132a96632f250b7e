"""Every legal move of many positions, and the position that each one leaves.

A position is four words: the board, then the three pieces, each 0 once played. It holds nothing of future deals.
"""

import numpy as np

from selftaught.blockblast.bitboard import NONE, ONE, Word, cleared, compiled, count, lowest, places, up


@compiled
def expand(positions: np.ndarray, size: int, inside: Word) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each legal move, in order of position and action: the position that it leaves, its parent, and its action."""
    total = 0
    for index in range(len(positions)):
        for slot in range(1, 4):
            if positions[index, slot]:
                total += count(places(inside & ~positions[index, 0], positions[index, slot]))
    children, parents, actions = np.empty((total, 4), np.uint64), np.empty(total, np.int64), np.empty(total, np.int64)
    child = 0
    for index in range(len(positions)):
        board = positions[index, 0]
        for slot in range(1, 4):
            piece = positions[index, slot]
            spots = places(inside & ~board, piece) if piece else NONE
            while spots:
                spot = lowest(spots)
                spots &= spots - ONE
                children[child, 0] = cleared(board | up(piece, spot), inside)
                for other in range(1, 4):
                    children[child, other] = NONE if other == slot else positions[index, other]
                parents[child], actions[child] = index, ((slot - 1) * size + spot // 8) * size + spot % 8
                child += 1
    return children, parents, actions


@compiled
def best_of_each(games: np.ndarray, scores: np.ndarray, positions: np.ndarray, width: int) -> np.ndarray:
    """The indices of each game's `width` best distinct positions. `games` is sorted, and so is the result's."""
    kept, total, first = np.empty(len(games), np.int64), 0, 0
    for index in range(len(games)):
        if games[index] != games[max(0, index - 1)]:
            first = total
        if total - first == width and scores[index] <= scores[kept[total - 1]]:
            continue
        place, seen = total, False
        while place > first and scores[kept[place - 1]] < scores[index]:
            place -= 1
        for other in range(first, total):
            same = kept[other]
            seen |= positions[same, 0] == positions[index, 0] and (positions[same, 1:] == positions[index, 1:]).all()
        if not seen:
            total = min(total + 1, first + width)
            for later in range(total - 1, place, -1):
                kept[later] = kept[later - 1]
            kept[place] = index
    return kept[:total]
