"""Draws a game: each piece keeps its colour, and the lines that a move clears light up before they go."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from selftaught.blockblast import engine
from selftaught.blockblast.shapes import FAMILIES, SHAPES

Colour = tuple[int, int, int]
_WIDTH, _MARGIN, _HEADER, _TRAY = 360, 20, 56, 104
_SMOOTHING = 2  # drawn at twice the size, then shrunk
_BACKGROUND, _EMPTY, _GIVEN, _TEXT, _FLASH = (
    (24, 28, 48),
    (40, 46, 74),
    (120, 128, 160),
    (226, 230, 245),
    (255, 250, 225),
)
_PALETTE = [
    (245, 101, 101),
    (246, 173, 85),
    (236, 201, 75),
    (72, 187, 120),
    (56, 190, 200),
    (86, 150, 245),
    (170, 125, 240),
]
_COLOURS = {shape.bits: _PALETTE[list(FAMILIES).index(shape.family) % len(_PALETTE)] for shape in SHAPES}


def _cells(word: int) -> list[tuple[int, int]]:
    return [divmod(bit, 8) for bit in range(word.bit_length()) if word >> bit & 1]


def _blend(colour: Colour, other: Colour, share: float) -> Colour:
    red, green, blue = (round(a + (b - a) * share) for a, b in zip(colour, other, strict=True))
    return red, green, blue


class Painter:
    def __init__(self, size: int) -> None:
        self.size = size
        self.font = ImageFont.load_default(20 * _SMOOTHING)
        self.start(np.zeros(engine.WORDS, np.uint64))

    def start(self, game: np.ndarray) -> None:
        self.game = game.tolist()
        self.colours = dict.fromkeys(_cells(self.game[engine.BOARD]), _GIVEN)
        self.placed: list[tuple[int, int]] = []
        self.over = False

    def move(self, game: np.ndarray, action: int, over: bool) -> None:
        before, self.game, self.over = self.game, game.tolist(), over
        self.colours = {cell: self.colours.get(cell, _GIVEN) for cell in _cells(before[engine.BOARD])}
        self.placed = []
        if self.game[engine.PLACED] > before[engine.PLACED]:
            slot, spot = divmod(action, self.size**2)
            piece = before[engine.HAND + slot]
            self.placed = _cells(piece << spot // self.size * 8 + spot % self.size)
            self.colours |= dict.fromkeys(self.placed, _COLOURS[piece])

    def paint(self) -> np.ndarray:
        image = Image.new(
            "RGB", (_WIDTH * _SMOOTHING, (_HEADER + _WIDTH - 2 * _MARGIN + _TRAY) * _SMOOTHING), _BACKGROUND
        )
        draw = ImageDraw.Draw(image)
        labels = (f"Stage {self.game[engine.STAGES]}", "Game over" if self.over else f"Lines {self.game[engine.LINES]}")
        for x, label, anchor in zip((_MARGIN, _WIDTH - _MARGIN), labels, ("lm", "rm"), strict=True):
            draw.text((x * _SMOOTHING, _HEADER * _SMOOTHING / 2), label, _TEXT, self.font, anchor)
        side, remaining = (_WIDTH - 2 * _MARGIN) / self.size, _cells(self.game[engine.BOARD])
        for row, column in np.ndindex(self.size, self.size):
            colour = self.colours.get((row, column), _EMPTY)
            if colour != _EMPTY and (row, column) not in remaining:
                colour = _blend(colour, _FLASH, 0.75)
            _block(draw, _MARGIN + column * side, _HEADER + row * side, side, colour, (row, column) in self.placed)
        for slot in range(3):
            if self.game[engine.AVAILABLE] >> slot & 1:
                self._paint_piece(draw, slot, self.game[engine.HAND + slot])
        return np.asarray(image.reduce(_SMOOTHING))

    def _paint_piece(self, draw: ImageDraw.ImageDraw, slot: int, piece: int) -> None:
        cells, side = _cells(piece), 22
        height, width = np.max(cells, axis=0) + 1
        left = _MARGIN + (_WIDTH - 2 * _MARGIN) * (slot + 0.5) / 3 - width * side / 2
        top = _HEADER + _WIDTH - 2 * _MARGIN + (_TRAY - height * side) / 2
        for row, column in cells:
            _block(draw, left + column * side, top + row * side, side, _COLOURS[piece], False)


def _block(draw: ImageDraw.ImageDraw, x: float, y: float, side: float, colour: Colour, outlined: bool) -> None:
    left, top, right, bottom = (_SMOOTHING * each for each in (x + 1, y + 1, x + side - 1, y + side - 1))
    radius = side * _SMOOTHING / 6
    if colour != _EMPTY:
        draw.rounded_rectangle((left, top, right, bottom), radius, _blend(colour, _BACKGROUND, 0.35))
        bottom -= radius * 0.6
    draw.rounded_rectangle((left, top, right, bottom), radius, colour, _FLASH if outlined else None, 2 * _SMOOTHING)
