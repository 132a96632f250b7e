"""Axes such as `data.batch_size=8,16`, and the grid that `selftaught throughput` makes of them or reads in a recipe."""

import itertools
import json
import math
from contextlib import suppress
from typing import Any, NamedTuple

from selftaught.cli.configs import Layer
from selftaught.errors import UserError
from selftaught.files import scalars
from selftaught.files.yaml_files import load_settings
from selftaught.machine.hardware import cores

Overrides = dict[str, Any]
_DEFAULT = {"trainer.accelerator": ["cpu", "cuda", "mps"], "threads": [1, "all"]}
_POINT_LIMIT = 500
_CLOSERS = {"[": "]", "{": "}", '"': '"', "'": "'"}


class Choice(NamedTuple):
    text: str
    """As it was typed, without its quotes."""
    value: Any
    """What JSON can hold of it."""


class Grid(NamedTuple):
    points: list[Overrides]
    shorten: Overrides
    """Applied while timing only, to make a cycle of the workload brief."""


def read_grid(layers: list[Layer], flags: list[str]) -> Grid:
    """`flags` such as `data.batch_size=8,16` take the place of the configs' grid."""
    section: Any = {}
    for layer in layers:
        if not isinstance(own := layer.get("throughput") or {}, dict) or own.keys() - {"grid", "shorten"}:
            raise UserError("throughput takes `grid`, which maps settings to lists of values, and `shorten`.")
        section |= own
    given = {key: [each.value for each in choices] for key, choices in read_axes(flags, "--grid").items()}
    axes, shorten = given or section.get("grid") or _DEFAULT, section.get("shorten") or {}
    if not (isinstance(axes, dict) and isinstance(shorten, dict)):
        raise UserError("throughput's grid and shorten must each map settings, such as data.batch_size, to values.")
    axes = {str(key): _possible(key, each if isinstance(each, list) else [each]) for key, each in axes.items()}
    return Grid(points_of(axes), shorten)


def points_of(axes: dict[str, list[Any]]) -> list[dict[str, Any]]:
    """Every combination. The last axis changes fastest."""
    if (size := math.prod(map(len, axes.values()))) > _POINT_LIMIT:
        raise UserError(f"The grid has {size:,} points, and the limit is {_POINT_LIMIT}.")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def read_axes(flags: list[str], option: str) -> dict[str, list[Choice]]:
    """Each flag is `KEY=A,B`. A comma inside brackets, braces or quotes belongs to its value."""
    axes: dict[str, list[Choice]] = {}
    for flag in flags:
        key, _, values = flag.partition("=")
        key = key.strip().removeprefix("--").replace(".init_args", "")
        if not (key and (choices := _choices(values))):
            raise UserError(
                f"{option} takes a setting and its values, as in data.batch_size=8,16, not {flag!r}. "
                "No value may be empty, and one in brackets or quotes must be valid YAML."
            )
        if key in axes:
            raise UserError(f"{option} names {key} twice. Give all of its values at once, with commas between them.")
        axes[key] = choices
    return axes


def _choices(values: str) -> list[Choice]:
    choices, pending = [], ""
    for piece in values.strip().removesuffix(",").split(","):
        if not (text := (pending + piece).strip()):
            return []
        pending += f"{piece},"
        if text[0] not in _CLOSERS:
            choices.append(Choice(text, None if text == "null" else _as_json(scalars.meaning(text), text)))
        elif text[-1] == _CLOSERS[text[0]] and (enclosed := _enclosed(text)):
            choices.append(enclosed)
        else:
            continue
        pending = ""
    return [] if pending else choices


def _as_json(value: Any, text: str) -> Any:
    with suppress(TypeError, ValueError):
        return json.loads(json.dumps(value, allow_nan=False))
    return text


def _enclosed(text: str) -> Choice | None:
    with suppress(UserError):
        value = load_settings(text, "")
        return Choice(value if isinstance(value, str) else text, _as_json(value, text))
    return None


def _possible(key: str, values: list[Any]) -> list[Any]:
    """Without the devices and cores that this machine lacks."""
    kept = values
    if key == "threads":
        kept = [cores() if each == "all" else each for each in values]
        kept = [each for each in kept if not isinstance(each, int) or each <= cores()]
    elif key == "trainer.accelerator":
        import torch  # it takes seconds

        present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
        kept = [each for each in values if present.get(str(each), True)]
    if not kept:
        raise UserError(f"This machine has none of the grid's values for {key}: {values}.")
    return [each for place, each in enumerate(kept) if each not in kept[:place]]
