"""What a run directory holds, read without disturbing a job that is writing to it."""

import csv
import json
import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from selftaught.errors import UserError
from selftaught.files.text import open_text, read_text
from selftaught.files.yaml_files import flatten, read_yaml


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


@dataclass
class Run:
    name: str
    path: Path
    settings: dict[str, Any]
    curves: dict[str, Curve]
    results: dict[str, float | None]
    """Of the latest `test`."""

    @property
    def step(self) -> int:
        return int(max((curve.steps[-1] for curve in self.curves.values()), default=0))


def read_runs(paths: list[Path]) -> list[Run]:
    """Each is named by as little of its path as tells it from the others."""
    full = {path.resolve(): path for path in paths}
    depths = range(1, max(len(path.parts) for path in full) + 1)
    depth = next(each for each in depths if len({path.parts[-each:] for path in full}) == len(full))
    return [_read(str(Path(*resolved.parts[-depth:])), path) for resolved, path in full.items()]


def _read(name: str, path: Path) -> Run:
    config, metrics, results = (path / file for file in ("config.yaml", "metrics.csv", "test.json"))
    if not (metrics.is_file() or (config.is_file() and (path / "checkpoints").is_dir())):
        raise UserError(f"{path} is not a run directory: it has no metrics.csv. Name the --run_dir of a `fit`.")
    settings = read_yaml(config) if config.is_file() else {}
    if not isinstance(settings, dict):
        raise UserError(f"{config} does not hold a run's settings.")
    curves = _curves(metrics) if metrics.is_file() else {}
    return Run(name, path, flatten(settings), curves, _results(results) if results.is_file() else {})


def _curves(path: Path) -> dict[str, Curve]:
    points = defaultdict(list)
    with open_text(path) as stream:
        # A last line without its end is being written, or was when the job died.
        rows = csv.DictReader(line for line in stream if line.endswith("\n") and line.strip())
        try:
            if rows.fieldnames and "step" not in rows.fieldnames:
                raise UserError(f"{path} has no column `step`. It must be comma-separated, as `fit` wrote it.")
            for row in rows:
                for name, cell in row.items():
                    with suppress(TypeError, ValueError):
                        point = float(row["step"]), float(cell)
                        if name != "step" and all(map(math.isfinite, point)):
                            points[name].append(point)
        except csv.Error as error:
            raise UserError(f"{path}, line {rows.line_num}: {error}.") from error
    return {name: Curve(*np.transpose(pairs)) for name, pairs in points.items()}


def _results(path: Path) -> dict[str, float | None]:
    with suppress(ValueError, RecursionError):
        results = json.loads(read_text(path))
        if isinstance(results, dict) and all(isinstance(each, int | float | None) for each in results.values()):
            return results
    raise UserError(f"{path} is not what `test` wrote. Remove it, or run `test` again.")
