"""A board in one 64-bit word: cell (row, column) is bit 8·row + column. `inside` marks the cells that a board has."""

import logging
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import event
from numba.extending import intrinsic

Word = Any
"""A `np.uint64`. Mixed with a signed integer, one turns into a float, so constants are words too."""

NONE, ONE, ALL = np.uint64(0), np.uint64(1), np.uint64(2**64 - 1)
FIRST_ROW, FIRST_COLUMN = np.uint64(0xFF), np.uint64(0x0101010101010101)
NOT_FIRST_COLUMN, NOT_LAST_COLUMN = ~FIRST_COLUMN, ~np.uint64(0x8080808080808080)

compiled = njit(cache=True, nogil=True, error_model="numpy")


class _Notice(event.Listener):
    """Explains the pause before the first game on a machine."""

    given = False

    def on_start(self, started: Any) -> None:
        if not self.given and started.data["dispatcher"].__module__.startswith(__package__):
            self.given = True
            logging.getLogger(__name__).info("Compiling the game for this machine, which takes a while once.")

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _Notice())


def inside_of(size: int) -> Word:
    return np.uint64(sum((2**size - 1) << 8 * row for row in range(size)))


@intrinsic
def count(context: Any, word: Any) -> Any:
    """The number of set bits."""
    return types.int64(types.uint64), lambda _, builder, signature, values: builder.ctpop(values[0])


@intrinsic
def lowest(context: Any, word: Any) -> Any:
    """The position of the lowest set bit."""
    defined_at_zero = ir.Constant(ir.IntType(1), 0)
    return types.int64(types.uint64), lambda _, builder, signature, values: builder.cttz(values[0], defined_at_zero)


@compiled
def up(word: Word, bits: int) -> Word:
    return word << np.uint64(bits)


@compiled
def down(word: Word, bits: int) -> Word:
    return word >> np.uint64(bits)


@compiled
def neighbours(cells: Word) -> tuple[Word, Word, Word, Word]:
    """`cells` moved one step in each direction."""
    return down(cells, 1) & NOT_LAST_COLUMN, up(cells, 1) & NOT_FIRST_COLUMN, down(cells, 8), up(cells, 8)


@compiled
def places(empty: Word, piece: Word) -> Word:
    """The cells at which the top left of the piece's box can go."""
    one_right = down(empty, 1) & NOT_LAST_COLUMN
    columns = (empty, one_right, down(one_right, 1) & NOT_LAST_COLUMN)
    found = ALL
    for row in range(3):
        for column in range(3):
            # Without a branch: all ones where the piece has no cell.
            found &= down(columns[column], 8 * row) | ((down(piece, 8 * row + column) & ONE) - ONE)
    return found


@compiled
def full_lines(board: Word, inside: Word) -> tuple[Word, Word]:
    """Full rows, as cells of the first column, and full columns, as cells of the first row."""
    rows = columns = board | ~inside
    for step in (4, 2, 1):
        rows &= down(rows, step)
        columns &= down(columns, 8 * step)
    return rows & FIRST_COLUMN & inside, columns & FIRST_ROW & inside


@compiled
def cleared(board: Word, inside: Word) -> Word:
    rows, columns = full_lines(board, inside)
    return board & ~(rows * FIRST_ROW | columns * FIRST_COLUMN)


@compiled
def sides_facing(cells: Word, others: Word) -> int:
    a, b, c, d = neighbours(cells)
    return count(a & others) + count(b & others) + count(c & others) + count(d & others)


@compiled
def contact(piece: Word, board: Word, inside: Word) -> tuple[int, int]:
    """Of a placed piece's outer sides, how many touch a wall or a filled cell, and how many there are."""
    outer = 4 * count(piece) - sides_facing(piece, piece)
    return outer - sides_facing(piece, inside & ~board & ~piece), outer


@compiled
def regions(empty: Word) -> tuple[int, int, int]:
    """The number of connected empty regions, the size of the largest, and the cells in those of up to three."""
    number = largest = holes = 0
    while empty:
        region, before = up(ONE, lowest(empty)), NONE
        while region != before:
            a, b, c, d = neighbours(region)
            before, region = region, (region | a | b | c | d) & empty
        size = count(region)
        number, largest, holes = number + 1, max(largest, size), holes + size * (size <= 3)
        empty &= ~region
    return number, largest, holes
