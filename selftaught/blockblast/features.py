"""Describes positions to the afterstate network. Every feature is of about unit size."""

import numpy as np

from selftaught.blockblast.bitboard import (
    ALL,
    FIRST_COLUMN,
    FIRST_ROW,
    NONE,
    NOT_LAST_COLUMN,
    ONE,
    Word,
    cleared,
    compiled,
    count,
    down,
    lowest,
    neighbours,
    places,
    up,
)
from selftaught.blockblast.shapes import BITS

_TEXTURE, _LINES, _SPACE, _HAND, FEATURES = 0, 10, 24, 39, 48
_LAST = np.uint64(2**63)
_ROOM = (np.log1p(np.arange(65)) / 2).astype(np.float32)
_SQUARE3, _SQUARE2, _SLAB_H, _SLAB_V, _BAR_H, _BAR_V = (
    np.uint64(BITS[name]) for name in ("square3", "square2", "slab_h", "slab_v", "bar3_h", "bar3_v")
)
_BIG_CORNERS, _BIG_TEES, _ZIGZAGS, _ELLS, _JAYS = (
    tuple(np.uint64(bits) for name, bits in BITS.items() if name.startswith(prefix))
    for prefix in ("big_corner", "big_tee", ("ess", "zed"), "ell", "jay")
)


@compiled
def _surrounded(cells: Word) -> Word:
    a, b, c, d = neighbours(cells)
    return a & b & c & d


@compiled
def _texture(board: Word, inside: Word, size: int, out: np.ndarray) -> None:
    empty = inside & ~board
    a, b, c, d = neighbours(empty)
    out[0] = count(board) / 16
    out[1] = (4 * count(empty) - 2 * count(empty & a) - 2 * count(empty & c) - 4 * size) / 16  # the rim of the space
    out[2] = count(empty & ~(a | b | c | d)) / 2  # holes of one cell
    out[3] = count(empty & (a ^ b ^ c ^ d) & ~((a & b) | (c & d))) / 4  # dead ends
    out[4] = count(empty & (~(a | b) | ~(c | d))) / 8  # channels one cell wide
    out[5] = count((empty ^ a) & (c ^ down(a, 8)) & (empty ^ c) & NOT_LAST_COLUMN & down(inside, 9)) / 4  # checkers
    out[6] = (count(board & a) + count(board & b) + count(board & c) + count(board & d)) / 16  # exposed sides
    out[7] = count(board & a & b & c & d) / 2  # lone blocks
    inner = _surrounded(inside)
    out[8], out[9] = count(board & inner) / 10, count(board & _surrounded(inner)) / 5


@compiled
def _lines(board: Word, inside: Word, size: int, out: np.ndarray) -> None:
    """How full the lines are, how short a stretch holds their gaps, and the room that clearing them would make."""
    empty, freed = inside & ~board, NONE
    squares = cubes = bare = nearly_full = one = two = three = four = five = six = 0
    for line in range(size):
        for cells, stride in ((up(FIRST_ROW, 8 * line), 1), (up(FIRST_COLUMN, line), 8)):
            filled, gaps = count(board & cells), down(empty & cells, lowest(empty & cells | _LAST))
            squares, cubes = squares + filled * filled, cubes + filled * filled * filled
            bare, nearly_full = bare + (filled == 0), nearly_full + (filled >= size - 2)
            one, two, three = (
                one + (gaps == ONE),
                two + (gaps < up(ONE, 2 * stride)),
                three + (gaps < up(ONE, 3 * stride)),
            )
            four, five = four + (gaps < up(ONE, 4 * stride)), five + (gaps < up(ONE, 5 * stride))
            six += gaps < up(ONE, 6 * stride)
            freed |= cells * np.uint64(gaps < up(ONE, 3 * stride))
    out[0], out[1], out[2], out[3] = squares / 128, cubes / 768, bare / 6, nearly_full / 2
    out[4], out[5], out[6], out[7], out[8], out[9] = one, two / 2, three / 2, four / 3, five / 4, six / 5
    empty |= freed & inside
    out[10], out[11] = three == 0, _ROOM[count(places(empty, _SQUARE3))]
    out[12] = _ROOM[min(count(places(empty, _SLAB_H)), count(places(empty, _SLAB_V)))]
    out[13] = count(inside & ~empty) / 16


@compiled
def _spread(spots: Word, height: int, width: int) -> Word:
    """The cells that a rectangle of sides 2 or 3 covers, over all of its places."""
    row = spots | up(spots, 1) | up(spots, width - 1)
    return row | up(row, 8) | up(row, 8 * (height - 1))


@compiled
def _room_for_four(empty: Word, pieces: tuple) -> tuple[float, float]:
    a, b = _ROOM[count(places(empty, pieces[0]))], _ROOM[count(places(empty, pieces[1]))]
    c, d = _ROOM[count(places(empty, pieces[2]))], _ROOM[count(places(empty, pieces[3]))]
    return (a + b + c + d) / 4, min(a, b, c, d)


@compiled
def _space(empty: Word, out: np.ndarray) -> None:
    """The room for awkward shapes."""
    square, wide, tall = places(empty, _SQUARE3), places(empty, _SLAB_H), places(empty, _SLAB_V)
    out[0], out[1], out[2] = _ROOM[count(square)], square == NONE, count(_spread(square, 3, 3)) / 16
    out[3], out[4] = (_ROOM[count(wide)] + _ROOM[count(tall)]) / 2, _ROOM[min(count(wide), count(tall))]
    out[5] = count(_spread(wide, 2, 3) | _spread(tall, 3, 2)) / 16
    out[6] = _ROOM[min(count(places(empty, _BAR_H)), count(places(empty, _BAR_V)))]
    out[7] = count(empty & ~_spread(places(empty, _SQUARE2), 2, 2)) / 8
    out[8], out[9] = _room_for_four(empty, _BIG_CORNERS)
    out[10], out[11] = _room_for_four(empty, _BIG_TEES)
    ells, jays = _room_for_four(empty, _ELLS), _room_for_four(empty, _JAYS)
    out[12], out[13], out[14] = (ells[0] + jays[0]) / 2, min(ells[1], jays[1]), _room_for_four(empty, _ZIGZAGS)[0]


@compiled
def _covered(spots: Word, piece: Word) -> tuple[Word, Word]:
    """The cells that some placement of the piece covers, and those that every placement does."""
    some, every = NONE, ALL if spots else NONE
    rest = piece
    while rest:
        some |= up(spots, lowest(rest))
        rest &= rest - ONE
    while spots and every:
        every &= up(piece, lowest(spots))
        spots &= spots - ONE
    return some, every


@compiled
def _fits_then(board: Word, first: Word, second: Word, inside: Word) -> bool:
    spots = places(inside & ~board, first)
    while spots:
        if places(inside & ~cleared(board | up(first, lowest(spots)), inside), second):
            return True
        spots &= spots - ONE
    return False


@compiled
def _hand(board: Word, pieces: tuple[Word, Word, Word], inside: Word, lookahead: bool, out: np.ndarray) -> None:
    """The room for the pieces that are left."""
    left = cells = stuck = most = clash = 0
    least, reach, needed = 64, NONE, NONE
    for piece in pieces:
        if piece:
            spots = places(inside & ~board, piece)
            some, every = _covered(spots, piece)
            left, cells, stuck = left + 1, cells + count(piece), stuck + (spots == NONE)
            least, most = min(least, count(spots)), max(most, count(spots))
            clash, reach, needed = clash + count(needed & every), reach | some, needed | every
    lost = left > 0 and stuck == left
    if lookahead and left == 2:
        first, second = pieces[0] if pieces[0] else pieces[1], pieces[2] if pieces[2] else pieces[1]
        lost = not (_fits_then(board, first, second, inside) or _fits_then(board, second, first, inside))
    out[0], out[1], out[2] = left == 0, left == 1, cells / 8
    out[3], out[4], out[5], out[6] = _ROOM[least] * (left > 0), _ROOM[most], stuck, lost
    out[7], out[8] = clash > 0, _ROOM[max(0, count(reach) - cells)]


@compiled
def describe(positions: np.ndarray, size: int, inside: Word, lookahead: bool) -> np.ndarray:
    """[n, 4] positions to [n, FEATURES]."""
    out = np.empty((len(positions), FEATURES), np.float32)
    row = np.empty(FEATURES, np.float32)
    texture, lines, space, hand = row[_TEXTURE:_LINES], row[_LINES:_SPACE], row[_SPACE:_HAND], row[_HAND:]
    for index in range(len(positions)):
        board = positions[index, 0]
        _texture(board, inside, size, texture)
        _lines(board, inside, size, lines)
        _space(inside & ~board, space)
        _hand(board, (positions[index, 1], positions[index, 2], positions[index, 3]), inside, lookahead, hand)
        for feature in range(FEATURES):
            out[index, feature] = row[feature]
    return out
