"""The grid of overrides that `selftaught throughput` tries, from a recipe's `throughput` key and from flags."""

import itertools
import math
from typing import Any, NamedTuple

import torch
import yaml

from selftaught.cli.configs import Layer
from selftaught.errors import UserError
from selftaught.machine.hardware import cores

Overrides = dict[str, Any]
_DEFAULT = {"trainer.accelerator": ["cpu", "cuda", "mps"], "threads": [1, "all"]}
_POINT_LIMIT = 500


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
    axes, shorten = dict(map(_axis, flags)) or section.get("grid") or _DEFAULT, section.get("shorten") or {}
    if not (isinstance(axes, dict) and isinstance(shorten, dict)):
        raise UserError("throughput's grid and shorten must each map settings, such as data.batch_size, to values.")
    axes = {str(key): _possible(key, each if isinstance(each, list) else [each]) for key, each in axes.items()}
    if (size := math.prod(map(len, axes.values()))) > _POINT_LIMIT:
        raise UserError(f"The grid has {size:,} points, and the limit is {_POINT_LIMIT}.")
    return Grid([dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())], shorten)


def _axis(flag: str) -> tuple[str, Any]:
    key, _, values = flag.partition("=")
    try:
        parsed = yaml.safe_load(f"[{values}]")
    except yaml.YAMLError:
        parsed = None
    if not (key and parsed):
        raise UserError(f"--grid takes a setting and its values, as in data.batch_size=8,16, not {flag!r}.")
    return key.replace(".init_args", ""), parsed


def _possible(key: str, values: list[Any]) -> list[Any]:
    """Without the devices and cores that this machine lacks."""
    kept = values
    if key == "threads":
        kept = [cores() if each == "all" else each for each in values]
        kept = [each for each in kept if not isinstance(each, int) or each <= cores()]
    elif key == "trainer.accelerator":
        present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
        kept = [each for each in values if present.get(str(each), True)]
    if not kept:
        raise UserError(f"This machine has none of the grid's values for {key}: {values}.")
    return [each for place, each in enumerate(kept) if each not in kept[:place]]
