"""The page: results, each run's own picture, learning curves and settings."""

import json
from collections.abc import Callable, Iterable

import numpy as np

from selftaught.report import charts
from selftaught.report.markup import Html, joined, table, tag
from selftaught.report.pictures import pictures_of
from selftaught.report.runs import Curve, Run

_AXES = {"train/tokens": "tokens", "train/env_steps": "environment steps", "train/examples": "examples"}
_HEADLINES = (
    *("val/loss", "train/loss", "eval/stages_mean", "eval/return_mean", "rollout/return_mean", "rollout/length_mean"),
    *("val/return_mean", "train/return_last", "train/modelled_return_last", "rollout/reward", "round/pass@1"),
)
_ITEMISED = ("topic_", "program_")
_CHARTS = 80
_HEAD = Html("""<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1b1f24; background: white; max-width: 1240px; margin: 2em auto;
       padding: 0 1em; overflow-wrap: anywhere }
h2 { border-bottom: 1px solid #d5d9de; margin-top: 1.6em }
img { max-width: 100%; vertical-align: top }
table { border-collapse: collapse; overflow-wrap: normal; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .25em 1.2em .25em 0; border-bottom: 1px solid #eceef1 }
pre { margin: 0; font-size: 12px; white-space: pre-wrap; overflow-wrap: anywhere; min-width: 20em; max-height: 16em;
      overflow-y: auto }
summary { cursor: pointer; margin: .8em 0; color: #0b5cad }
.wide { overflow-x: auto }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 380px), 1fr)); gap: 1em }
</style>
""")


def page(runs: list[Run], report: Callable[[float], None]) -> str:
    title = ", ".join(run.name for run in runs[:4]) + (f" and {len(runs) - 4} more" if len(runs) > 4 else "")
    body = [tag("h1", title), _results(runs), tag("h2", "Learning curves"), _curves(runs, report)]
    for run in runs:
        if pictures := pictures_of(run):
            body += [tag("h2", run.name), *pictures]
    document = joined([tag("head", _HEAD, tag("title", title)), tag("body", *body, _settings(runs))])
    return f'<!doctype html>\n<html lang="en">\n{document}</html>\n'


def _folded(summary: str, content: Html) -> Html:
    return tag("details", tag("summary", summary), content)


def _side_by_side(runs: list[Run], rows: Iterable[list[object]]) -> Html:
    return table(["", *(run.name for run in runs)], rows)


def _results(runs: list[Run]) -> Html:
    rows: list[list[object]] = [["Last logged step", *(run.step for run in runs)]]
    if names := sorted({name for run in runs for name in run.results if name.count("/") == 1}):
        rows += [["Step tested", *(run.results.get("step") for run in runs)]]
        rows += [[name, *(run.results.get(name) for run in runs)] for name in names]
    return _side_by_side(runs, rows)


def _curves(runs: list[Run], report: Callable[[float], None]) -> Html:
    names = {name for run in runs for name in run.curves if name.count("/") < 2 and not name.startswith(_ITEMISED)}
    names -= {"epoch", *_AXES}
    if not names:
        return tag("p", "Nothing has been logged yet.")
    first = [name for name in _HEADLINES if name in names] or sorted(names, key=lambda name: "throughput" in name)[:6]
    ordered = [*first, *sorted(names - set(first))]
    drawn = []
    for name in ordered[:_CHARTS]:
        drawn.append(_overlaid(runs, name))
        report(len(drawn) / min(len(ordered), _CHARTS))
    parts = [tag("div", *drawn[: len(first)], style="grid")]
    if others := drawn[len(first) :]:
        parts.append(_folded(f"{len(others)} more metrics", tag("div", *others, style="grid")))
    if len(ordered) > _CHARTS:
        parts.append(tag("p", f"metrics.csv has {len(ordered) - _CHARTS} more."))
    return joined(parts)


def _overlaid(runs: list[Run], name: str) -> Html:
    """Against the experience consumed, where all the runs count it alike, since their steps may differ in size."""
    having = [run for run in runs if name in run.curves]
    axis = next(
        (each for each in _AXES if all(each in run.curves and "train/round" not in run.curves for run in having)), None
    )
    curves: dict[str, Curve | None] = dict.fromkeys(run.name for run in runs)
    for run in having:
        steps, values = run.curves[name]
        curves[run.name] = Curve(steps if axis is None else np.interp(steps, *run.curves[axis]), values)
    return charts.lines(name, "step" if axis is None else _AXES[axis], curves)


def _settings(runs: list[Run]) -> Html:
    def shown(run: Run, key: str) -> str | None:
        value = run.settings.get(key)
        return (
            value
            if isinstance(value, str) or key not in run.settings
            else json.dumps(value, ensure_ascii=False, default=str)
        )

    keys = dict.fromkeys(key for run in runs for key in run.settings)
    rows: list[list[object]] = [[key, *(shown(run, key) for run in runs)] for key in keys]
    if not rows:
        return Html()
    parts = [tag("h2", "Settings")]
    if len(runs) > 1:
        differing = [row for row in rows if len(set(row[1:])) > 1]
        parts.append(_side_by_side(runs, differing) if differing else tag("p", "The runs have the same settings."))
    return joined([*parts, _folded("All settings", _side_by_side(runs, rows))])
