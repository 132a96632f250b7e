"""The compiled rules of Block Blast, over any number of games. A game is one row of words."""

import numpy as np

from selftaught.blockblast.bitboard import (
    FIRST_COLUMN,
    FIRST_ROW,
    NONE,
    ONE,
    Word,
    compiled,
    contact,
    count,
    down,
    full_lines,
    places,
    regions,
    up,
)
from selftaught.blockblast.dealers import deal, scramble
from selftaught.blockblast.rules import Rewards, Rules

BOARD, HAND, AVAILABLE, STAGES, LINES, PLACED, RNG, SEED, FULL_ROWS, FULL_COLUMNS, WORDS = 0, 1, *range(4, 13)
INFO_KEYS = (
    "reward/line",
    "reward/stage",
    "reward/contact",
    "reward/holes",
    "reward/game_over",
    "placement/contact_ratio",
    "placement/contact_score",
    "placement/contact_threshold",
    "placement/touching_edges",
    "holes/current_cells",
    "holes/created_cells",
    "game/valid_actions",
)
FIRST_EVALUATION_SEED = np.uint64(10_000)
_WHOLE_HAND = np.uint64(7)


@compiled
def legal_places(game: np.ndarray, slot: int, inside: Word) -> Word:
    return places(inside & ~game[BOARD], game[HAND + slot]) if down(game[AVAILABLE], slot) & ONE else NONE


@compiled
def _deal(game: np.ndarray, rules: Rules) -> bool:
    hand, rng, placed = game[HAND : HAND + 3], game[RNG : RNG + 1], np.int64(game[PLACED])
    played = hand[0], hand[1], hand[2]
    if deal(rng, hand, game[BOARD], placed, rules.inside, rules.dealer, rules.pool, rules.table):
        game[AVAILABLE] = _WHOLE_HAND
        return True
    hand[0], hand[1], hand[2] = played
    return False


@compiled
def start(games: np.ndarray, which: np.ndarray, seeds: np.ndarray, fixed: np.ndarray, rules: Rules) -> None:
    """Begin new games. `SEED` is left at the seed of each one's successor."""
    for index in range(len(which)):
        game, seed = games[which[index]], seeds[index]
        game[:] = NONE
        if len(fixed):
            # Evaluation's i-th game gets the i-th fixed seed, and each game's successor the next in turn.
            total = np.uint64(len(fixed))
            game[RNG] = scramble(fixed[(seed % total + total - FIRST_EVALUATION_SEED % total) % total])
            game[SEED] = seed + ONE
        else:
            game[RNG], game[SEED] = scramble(seed), scramble(~seed)
        _deal(game, rules)


@compiled
def _contact_term(ratio: float, rewards: Rewards) -> tuple[float, float]:
    threshold = min(max(rewards.contact_threshold, 0.0), 0.99)
    if ratio >= threshold:
        score = (ratio - threshold) / (1 - threshold)
        return score, rewards.contact_scale * score**rewards.contact_power
    score = (threshold - ratio) / max(threshold, 1e-6)
    return -score, -rewards.contact_penalty_scale * score**rewards.contact_power


@compiled
def _moves(game: np.ndarray, inside: Word) -> int:
    return (
        count(legal_places(game, 0, inside))
        + count(legal_places(game, 1, inside))
        + count(legal_places(game, 2, inside))
    )


@compiled
def _play(game: np.ndarray, slot: int, spot: int, rules: Rules, info: np.ndarray) -> tuple[float, bool]:
    rewards, inside, before = rules.rewards, rules.inside, game[BOARD]
    piece = up(game[HAND + slot], spot)
    touching, outer = contact(piece, before, inside)
    score, contact_term = _contact_term(touching / outer, rewards)
    rows, columns = full_lines(before | piece, inside)
    lines = count(rows) + count(columns)
    game[BOARD] = (before | piece) & ~(rows * FIRST_ROW | columns * FIRST_COLUMN)
    game[FULL_ROWS], game[FULL_COLUMNS] = rows, columns
    game[LINES] += np.uint64(lines)
    game[PLACED] += ONE
    game[AVAILABLE] &= ~up(ONE, slot)
    dealt = game[AVAILABLE] == NONE and _deal(game, rules)
    game[STAGES] += np.uint64(dealt)
    holes = created = 0
    if rules.hole_penalty:
        holes = regions(inside & ~game[BOARD])[2]
        created = max(holes - regions(inside & ~before)[2], 0)
    moves = _moves(game, inside)

    info[0] = rewards.line_scale * lines**2 + rewards.line_bonus * lines
    info[1] = rewards.stage_complete * dealt
    info[2] = contact_term
    info[3] = -rewards.hole_penalty_weight * holes - rewards.created_hole_penalty_weight * created
    info[4] = 0.0 if moves else -rewards.game_over * (1 + rewards.game_over_early_weight / (game[STAGES] + 1.0))
    reward = (0.0 if lines else rewards.placement - rewards.no_line) - rewards.filled * count(game[BOARD])
    for term in range(5):
        reward += info[term]
        info[term] *= rewards.scale
    info[5], info[6], info[8], info[9], info[10], info[11] = touching / outer, score, touching, holes, created, moves
    return reward * rewards.scale, moves == 0


@compiled
def step(games: np.ndarray, actions: np.ndarray, rules: Rules) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each game's reward, whether it ended, and its `INFO_KEYS`. An illegal action changes nothing and pays nothing."""
    rewards, ended = np.zeros(len(games)), np.zeros(len(games), np.bool_)
    infos, size = np.zeros((len(games), len(INFO_KEYS))), rules.size
    for index in range(len(games)):
        game, action = games[index], actions[index]
        slot, spot = action // size**2, action // size % size * 8 + action % size
        infos[index, 7] = rules.rewards.contact_threshold
        if 0 <= slot < 3 and down(legal_places(game, slot, rules.inside), spot) & ONE:
            rewards[index], ended[index] = _play(game, slot, spot, rules, infos[index])
        else:
            game[FULL_ROWS] = game[FULL_COLUMNS] = NONE
            infos[index, 11] = _moves(game, rules.inside)
    return rewards, ended, infos


@compiled
def _unpack(word: Word, cells: np.ndarray) -> None:
    for row in range(cells.shape[0]):
        for column in range(cells.shape[1]):
            cells[row, column] = down(word, 8 * row + column) & ONE


@compiled
def observe(games: np.ndarray, size: int, inside: Word) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The boards, masks, hands and availability flags."""
    total = len(games)
    boards, masks = np.empty((total, 1, size, size), np.int32), np.empty((total, 3, size, size), np.int8)
    hands, available = np.empty((total, 3, 3, 3), np.int32), np.empty((total, 3), np.int8)
    for index in range(total):
        game = games[index]
        _unpack(game[BOARD], boards[index, 0])
        for slot in range(3):
            _unpack(legal_places(game, slot, inside), masks[index, slot])
            _unpack(game[HAND + slot], hands[index, slot])
            available[index, slot] = down(game[AVAILABLE], slot) & ONE
    return boards, masks, hands, available


@compiled
def _pack(cells: np.ndarray) -> Word:
    word = NONE
    for row in range(cells.shape[0]):
        for column in range(cells.shape[1]):
            word |= up(np.uint64(cells[row, column] != 0), 8 * row + column)
    return word


@compiled
def positions(boards: np.ndarray, hands: np.ndarray, available: np.ndarray) -> np.ndarray:
    """What a player sees, back in words: [n, 4], the board and then each piece, which is 0 once played."""
    words = np.zeros((len(boards), 4), np.uint64)
    for index in range(len(boards)):
        words[index, 0] = _pack(boards[index, 0])
        for slot in range(3):
            if available[index, slot]:
                words[index, 1 + slot] = _pack(hands[index, slot])
    return words
