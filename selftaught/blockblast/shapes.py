"""The 39 pieces and the 11 pools, with what the adaptive dealer knows about each piece."""

from typing import NamedTuple

import numpy as np

SIMPLE, MEDIUM, HARD = range(3)


class Family(NamedTuple):
    complexity: int
    preference: tuple[float, float]
    """The adaptive dealer's liking at the start of a game, and its change by the end of the ramp."""
    drawings: dict[str, str]
    """By name suffix, with `/` between rows."""


FAMILIES = {
    "dot": Family(SIMPLE, (1, 0), {"": "#"}),
    "bar2": Family(SIMPLE, (2.55, -0.35), {"h": "##", "v": "#/#"}),
    "bar3": Family(SIMPLE, (2.55, -0.35), {"h": "###", "v": "#/#/#"}),
    "square2": Family(SIMPLE, (2.15, 0), {"": "##/##"}),
    "square3": Family(SIMPLE, (0.42, 0.45), {"": "###/###/###"}),
    "slab": Family(SIMPLE, (1.9, 0.2), {"h": "###/###", "v": "##/##/##"}),
    "corner": Family(MEDIUM, (1.15, 0), {"nw": "##/#.", "ne": "##/.#", "sw": "#./##", "se": ".#/##"}),
    "ell": Family(MEDIUM, (1, 0.35), {"0": "#./#./##", "90": "###/#..", "180": "##/.#/.#", "270": "..#/###"}),
    "jay": Family(MEDIUM, (1, 0.35), {"0": ".#/.#/##", "90": "#../###", "180": "##/#./#.", "270": "###/..#"}),
    "big_corner": Family(
        MEDIUM, (0.52, 0.3), {"nw": "###/#../#..", "ne": "###/..#/..#", "sw": "#../#../###", "se": "..#/..#/###"}
    ),
    "diagonal": Family(HARD, (0.1, 0.06), {"falling": "#./.#", "rising": ".#/#."}),
    "tee": Family(HARD, (0.62, 0.75), {"up": ".#./###", "down": "###/.#.", "left": ".#/##/.#", "right": "#./##/#."}),
    "ess": Family(HARD, (0.56, 0.68), {"h": ".##/##.", "v": "#./##/.#"}),
    "zed": Family(HARD, (0.56, 0.68), {"h": "##./.##", "v": ".#/##/#."}),
    "big_tee": Family(
        HARD, (0.62, 0.75), {"down": "###/.#./.#.", "up": ".#./.#./###", "right": "#../###/#..", "left": "..#/###/..#"}
    ),
}


class Shape(NamedTuple):
    name: str
    family: str
    bits: int
    """Cell (row, column) is bit 8·row + column, as on the board."""

    @property
    def size(self) -> int:
        """0 for up to three cells, 1 for four, 2 for more."""
        return min(2, max(0, self.bits.bit_count() - 3))


def to_bits(rows: list[str]) -> int:
    return sum(
        1 << 8 * row + column for row, cells in enumerate(rows) for column, cell in enumerate(cells) if cell == "#"
    )


SHAPES = [
    Shape(f"{name}_{suffix}".rstrip("_"), name, to_bits(drawing.split("/")))
    for name, family in FAMILIES.items()
    for suffix, drawing in family.drawings.items()
]
BITS = {shape.name: shape.bits for shape in SHAPES}


def _of_families(*names: str) -> list[Shape]:
    return [shape for shape in SHAPES if shape.family in names]


POOLS = {
    "all": [shape for shape in SHAPES if shape.name != "dot"],
    **{
        name: [shape for shape in SHAPES if FAMILIES[shape.family].complexity == complexity]
        for complexity, name in enumerate(["simple", "medium_complexity", "hard"])
    },
    **{
        name: [shape for shape in SHAPES if shape.size == size]
        for size, name in enumerate(["small", "medium_size", "large"])
    },
    "simple_small": _of_families("bar2", "bar3", "square2"),
    "mini_small": _of_families("dot", "bar2", "bar3", "diagonal", "corner"),
    "mini_large": _of_families("square2", "square3", "ell", "jay"),
}
POOLS["mini"] = POOLS["mini_small"] + POOLS["mini_large"]


def dealer_table(pool: str, complexity_weights: list[float]) -> np.ndarray:
    """For each shape of the pool: its size class, then two linear factors as (value at the start, change)."""
    ramps = (-0.24, 0.95, 3.4)
    rows = []
    for shape in POOLS[pool]:
        complexity, preference, _ = FAMILIES[shape.family]
        if shape.family == "corner" and pool in ("mini", "mini_small"):
            preference = (1, 0)
        weight = complexity_weights[complexity]
        rows.append([shape.size, weight, weight * ramps[complexity], *preference])
    return np.array(rows, np.float64)
