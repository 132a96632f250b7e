"""The four ways of dealing a hand. Each draws from `rng`, a SplitMix64 state in an array of one word."""

import numpy as np

from selftaught.blockblast.bitboard import NONE, ONE, Word, cleared, compiled, count, down, lowest, places, up

DEALERS = ("random", "playable", "adaptive_playable", "solvable")
RANDOM, PLAYABLE, ADAPTIVE, SOLVABLE = range(4)

_ATTEMPTS = 50
_RAMP_PIECES = 105
_GOLDEN, _MIX_1, _MIX_2 = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
# By the least empty share of the board: small, medium and large shapes' weights, then the density factor of large ones.
# Each is (value at the start, change over the ramp).
_BY_SPACE = np.array(
    [
        [0.82, 0.22, -0.07, 0.33, 0.03, 0.45, 0.04, 1, 0.15],
        [0.68, 0.30, -0.08, 0.42, 0.04, 0.28, 0.04, 1, 0.15],
        [0.52, 0.46, -0.12, 0.44, 0.08, 0.10, 0.04, 0.45, 0.10],
        [0.38, 0.68, -0.16, 0.31, 0.155, 0.01, 0.005, 0.08, 0.04],
        [0.25, 0.84, -0.12, 0.159, 0.119, 0.001, 0, 0.01, 0],
        [0.0, 0.94, 0, 0.06, 0, 0, 0, 0, 0],
    ]
)


@compiled
def scramble(word: Word) -> Word:
    word = (word ^ down(word, 30)) * _MIX_1
    word = (word ^ down(word, 27)) * _MIX_2
    return word ^ down(word, 31)


@compiled
def _uniform(rng: np.ndarray) -> float:
    rng[0] += _GOLDEN
    return down(scramble(rng[0]), 11) / 2.0**53


@compiled
def any_bit(rng: np.ndarray, word: Word) -> int:
    for _ in range(int(_uniform(rng) * count(word))):
        word &= word - ONE
    return lowest(word)


@compiled
def adaptive_weights(table: np.ndarray, empty_share: float, placed: int) -> np.ndarray:
    ramp, band = min(1.0, placed / _RAMP_PIECES), 0
    while empty_share < _BY_SPACE[band, 0]:
        band += 1
    weights = np.empty(len(table))
    for shape in range(len(table)):
        size = int(table[shape, 0])
        weight = _BY_SPACE[band, 1 + 2 * size] + _BY_SPACE[band, 2 + 2 * size] * ramp
        if size == 2:
            weight *= _BY_SPACE[band, 7] + _BY_SPACE[band, 8] * ramp
        weights[shape] = (
            weight * (table[shape, 1] + table[shape, 2] * ramp) * (table[shape, 3] + table[shape, 4] * ramp)
        )
    return weights


@compiled
def _weighted(rng: np.ndarray, weights: np.ndarray, among: Word) -> int:
    total = 0.0
    for shape in range(len(weights)):
        total += weights[shape] * (down(among, shape) & ONE)
    if total <= 1e-9:
        return any_bit(rng, among)
    point, chosen = _uniform(rng) * total, 0
    for shape in range(len(weights)):
        if down(among, shape) & ONE and weights[shape] > 0:
            chosen, point = shape, point - weights[shape]
            if point < 0:
                break
    return chosen


@compiled
def _shuffle(rng: np.ndarray, hand: np.ndarray) -> None:
    for slot in (2, 1):
        other = int(_uniform(rng) * (slot + 1))
        hand[slot], hand[other] = hand[other], hand[slot]


@compiled
def _fitting(empty: Word, pool: np.ndarray) -> Word:
    shapes = NONE
    for shape in range(len(pool)):
        if places(empty, pool[shape]):
            shapes |= up(ONE, shape)
    return shapes


@compiled
def _deal_playable(rng: np.ndarray, hand: np.ndarray, empty: Word, pool: np.ndarray, weights: np.ndarray) -> bool:
    everything = up(ONE, len(pool)) - ONE
    for _ in range(_ATTEMPTS):
        for slot in range(3):
            hand[slot] = pool[_weighted(rng, weights, everything)]
        if places(empty, hand[0]) or places(empty, hand[1]) or places(empty, hand[2]):
            return True
    fitting = _fitting(empty, pool)
    if not fitting:
        return False
    for slot in range(3):
        hand[slot] = pool[_weighted(rng, weights, everything if slot else fitting)]
    _shuffle(rng, hand)
    return True


@compiled
def _next_move(rng: np.ndarray, empty: Word, pool: np.ndarray, shapes: Word, piece: Word, spots: Word) -> tuple:
    """One step through a node's moves, shape by shape in random order: what is left, and the cells that it covers."""
    while not spots and shapes:
        shape = any_bit(rng, shapes)
        shapes, piece = shapes & ~up(ONE, shape), pool[shape]
        spots = places(empty, piece)
    if not spots:
        return shapes, piece, spots, NONE
    spot = any_bit(rng, spots)
    return shapes, piece, spots & ~up(ONE, spot), up(piece, spot)


@compiled
def _deal_solvable(rng: np.ndarray, hand: np.ndarray, board: Word, inside: Word, pool: np.ndarray) -> bool:
    everything = up(ONE, len(pool)) - ONE
    shapes_1, hand[0], spots_1, cells = _next_move(rng, inside & ~board, pool, everything, NONE, NONE)
    while cells:
        board_1 = cleared(board | cells, inside)
        shapes_2, hand[1], spots_2, cells = _next_move(rng, inside & ~board_1, pool, everything, NONE, NONE)
        while cells:
            empty = inside & ~cleared(board_1 | cells, inside)
            _, hand[2], _, cells = _next_move(rng, empty, pool, everything, NONE, NONE)
            if cells:
                _shuffle(rng, hand)
                return True
            shapes_2, hand[1], spots_2, cells = _next_move(rng, inside & ~board_1, pool, shapes_2, hand[1], spots_2)
        shapes_1, hand[0], spots_1, cells = _next_move(rng, inside & ~board, pool, shapes_1, hand[0], spots_1)
    return False


@compiled
def deal(
    rng: np.ndarray,
    hand: np.ndarray,
    board: Word,
    placed: int,
    inside: Word,
    dealer: int,
    pool: np.ndarray,
    table: np.ndarray,
) -> bool:
    """Fill `hand` with three pieces. False if the dealer finds none that it may give."""
    if dealer == RANDOM:
        for slot in range(3):
            hand[slot] = pool[int(_uniform(rng) * len(pool))]
        return True
    if dealer == SOLVABLE:
        return _deal_solvable(rng, hand, board, inside, pool)
    empty = inside & ~board
    weights = (
        adaptive_weights(table, count(empty) / count(inside), placed) if dealer == ADAPTIVE else np.ones(len(pool))
    )
    return _deal_playable(rng, hand, empty, pool, weights)
