"""Charts as SVG images. Their labels stay text, which the browser draws in any script."""

import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from selftaught.machine.console import printable
from selftaught.report.markup import Html, image
from selftaught.report.runs import Curve

_POINTS = 600
_COLOURS = [matplotlib.colormaps["tab20"]((2 * number + number // 10) % 20) for number in range(20)]
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False, "font.size": 9}


def _label(text: str) -> str:
    text = " ".join(printable(text).split())
    return text if len(text) <= 40 else f"{text[:12]}…{text[-27:]}"


@contextmanager
def _drawing(title: str, across: str, size: tuple[float, float], done: list[Html]) -> Iterator[Axes]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(size, layout="constrained")
        axes = figure.add_subplot(xlabel=across)
        axes.set_title(printable(title), loc="left", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        yield axes
        figure.savefig(svg := io.BytesIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Type", "Format")))
    done.append(image(svg.getvalue(), "svg+xml", title))


def _thinned(values: np.ndarray) -> np.ndarray:
    """Means of neighbouring points, along the last axis."""
    length = values.shape[-1]
    starts = np.arange(0, length, -(-length // _POINTS))
    return np.add.reduceat(values, starts, axis=-1) / np.diff(starts, append=length)


def _count_across(axes: Axes) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def lines(title: str, across: str, curves: Mapping[str, Curve | None], wide: bool = False) -> Html:
    """A name keeps its colour by its place in `curves`, so give None for one that has nothing here."""
    done: list[Html] = []
    with _drawing(title, across, (8, 3.2) if wide else (4.2, 2.7), done) as axes:
        for number, curve in enumerate(curves.values()):
            if curve is not None:
                marker = "o" if len(curve.steps) <= 30 else ""
                axes.plot(*_thinned(np.array(curve)), color=_COLOURS[number % 20], marker=marker, markersize=3)
        _count_across(axes)
        axes.grid(alpha=0.25)
        if len(curves) > 1 or wide:
            names = [_label(name) for name, curve in curves.items() if curve is not None]
            where: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if wide else {}
            axes.legend(axes.lines, [f" {name}" for name in names], fontsize=8, frameon=False, **where)
    return done[0]


def shares(title: str, steps: np.ndarray, parts: Mapping[str, np.ndarray]) -> Html:
    done: list[Html] = []
    with _drawing(title, "step", (8, 3.6), done) as axes:
        heights = _thinned(np.array(list(parts.values())))
        if len(steps) == 1:
            steps, heights = np.array([0, *steps]), heights.repeat(2, 1)
        bands = axes.stackplot(_thinned(steps), heights, colors=_COLOURS)
        names = [f" {_label(name)}" for name in parts]
        axes.legend(bands[::-1], names[::-1], fontsize=8, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
        axes.margins(0)
        _count_across(axes)
    return done[0]


def ratios(title: str, across: str, values: Mapping[str, float]) -> Html:
    """Bars that start from 1."""
    done: list[Html] = []
    ordered = sorted(values.items(), key=lambda each: each[1])
    with _drawing(title, across, (8, 1 + 0.22 * len(ordered)), done) as axes:
        colours = [_COLOURS[0 if value >= 1 else 1] for _, value in ordered]
        bars = axes.barh(range(len(ordered)), [value - 1 for _, value in ordered], left=1, color=colours)
        axes.bar_label(bars, [f"{value:.3f}" for _, value in ordered], padding=3, fontsize=8)
        axes.set_yticks(range(len(ordered)), [_label(name) for name, _ in ordered])
        axes.axvline(1, color="black", linewidth=0.8)
        axes.use_sticky_edges = False
        axes.margins(0.12, 0.02)
    return done[0]
