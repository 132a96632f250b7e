"""Which runs are seeds of one variant, and what to call it."""

import json
from collections import Counter, defaultdict
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

from selftaught.report.runs import Run

SEED = "seed_everything"
# How a run is watched, saved and paused, and where it leaves things. None of it changes what the run learns.
_INCIDENTAL = (
    *(SEED, "run_dir", "ckpt_path", "branch_from", "threads", "checkpoint.", "throughput.", "data.accept_changes"),
    *("data.store", "data.num_workers"),
    *("data.record_to", "data.samples_to", "data.adapted_to", "trainer.logger", "trainer.default_root_dir"),
    *("trainer.max_steps", "trainer.max_time", "trainer.log_every_n_steps", "trainer.enable_", "trainer.profiler"),
    *("trainer.val_check_interval", "trainer.check_val_every_n_epoch", "trainer.num_sanity_val_steps"),
)
# Settings that name the training data and the test data at once, so that a test's digests cover both.
_DIGESTED = ("data.corpus", "data.problems")
_NAME_LENGTH = 40


class Variant(NamedTuple):
    name: str
    runs: list[Run]


def shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def variants_of(runs: list[Run]) -> list[Variant]:
    """In the order of their first runs. Two runs with one seed are no sample of seeds, so they stay apart."""
    by_content = all(run.inputs and not run.tests["test.json"].changes for run in runs)
    groups: dict[Hashable, list[Run]] = defaultdict(list)
    for run in runs:
        groups[run.path.resolve().parent if run.variant else _key(run, by_content)].append(run)
    parts = []
    for group in groups.values():
        seeds = {shown(run.settings[SEED]) for run in group if SEED in run.settings}
        parts += [group] if group[0].variant or len(seeds) == len(group) else [[run] for run in group]
    parts.sort(key=lambda part: runs.index(part[0]))
    names = [_name(part, parts) for part in parts]
    counts = Counter(names)
    return [
        Variant(name if counts[name] == 1 else _by_runs(part), part) for name, part in zip(names, parts, strict=True)
    ]


def _essential(run: Run) -> dict[str, str]:
    own = (str(run.path.resolve()), str(run.path))
    settings = {key: shown(value) for key, value in run.settings.items() if not key.startswith(_INCIDENTAL)}
    return {
        key: text.replace(f"{own[0]}/", "{run_dir}/").replace(f'"{own[1]}/', '"{run_dir}/')
        for key, text in settings.items()
    }


def _key(run: Run, by_content: bool) -> Hashable:
    """Data at another path is other data, unless the digests in the runs' tests say that it is the same."""
    settings = _essential(run)
    if by_content:
        settings = {key: text for key, text in settings.items() if key not in _DIGESTED}
    branch = run.branch and (run.branch.step, run.branch.skip_steps, shown(run.branch.changes))
    return frozenset(settings.items()), by_content and shown(run.inputs), branch


def _by_runs(runs: list[Run]) -> str:
    return runs[0].name + f" and {len(runs) - 1} more" * (len(runs) > 1)


def _name(runs: list[Run], everyone: list[list[Run]]) -> str:
    if runs[0].variant or len(runs) == 1:
        return runs[0].variant or runs[0].name
    others = [other for other in everyone if other is not runs]
    folders = {Path(run.name).parent for run in runs}
    if len(folders) == 1 and not folders & {Path(), *(Path(run.name).parent for other in others for run in other)}:
        return str(folders.pop())
    own, theirs = _essential(runs[0]), [_essential(other[0]) for other in others]
    differing = [key for key in own if any(key in each and each[key] != own[key] for each in theirs)]
    name = ", ".join(f"{key.partition('.')[2] or key}={_short(own[key])}" for key in differing)
    return name if 0 < len(name) <= _NAME_LENGTH else _by_runs(runs)


def _short(text: str) -> str:
    return text.rpartition(".")[2] if text.startswith("selftaught.") else text
