"""One run of a comparison: its arguments to `fit`, the settings that those come to, and how far it has got."""

import argparse
import json
import os
import tempfile
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from selftaught.cli import configs, jobs
from selftaught.errors import UserError, explained
from selftaught.files.text import read_text
from selftaught.files.yaml_files import flatten, load_settings
from selftaught.run.comparisons import Typed

_FREE = (
    *("checkpoint", "data.accept_changes", "data.num_workers"),
    *(f"trainer.{name}" for name in ("max_steps", "max_time", "logger", "enable_progress_bar", "log_every_n_steps")),
)
"""Settings that say where a run pauses or how it is watched, and may differ when a comparison resumes."""


def arguments_of(variant: Typed, names: list[str], flags: list[str]) -> list[str]:
    """A variant's configs and flags follow the shared ones, except that a recipe comes before shared overlays."""
    text = variant.get("config", "null")
    own = (
        []
        if text == "null"
        else [str(each) for each in load_settings(text, "--vary")]
        if text.startswith("[")
        else [text]
    )
    names = [*own, *names] if _has_recipe(own) > _has_recipe(names) else [*names, *own]
    keys = sorted(variant.keys() - {"config"}, key=lambda key: (key.count("."), key))  # a class before its settings
    return [*(f"--config={name}" for name in names), *flags, *(f"--{key}={variant[key]}" for key in keys)]


def _has_recipe(names: list[str]) -> bool:
    models = [configs.read(configs.find(name)).get("model") for name in names]
    return any(isinstance(model, dict) and "class_path" in model for model in models)


@dataclass
class Trial:
    path: Path
    seed: int
    arguments: list[str]
    settings: dict[str, Any] = field(default_factory=dict)
    """All of them but the seed, by dotted key, once `resolve` has run."""
    failure: str | None = None
    # What `look` has found in the run directory:
    saved: dict[str, Any] = field(default_factory=dict)
    step: int | None = None
    finished: bool = False
    tested_at: int | None = None
    inputs: Any = None
    """Digests of the data that it was tested on."""

    def __post_init__(self) -> None:
        self.arguments = [each.replace("{seed}", str(self.seed)) for each in self.arguments]

    @property
    def seeded(self) -> list[str]:
        return [*self.arguments, f"--seed_everything={self.seed}"]

    @property
    def ranks(self) -> int | None:
        """On each node. None if that depends on the machine."""
        devices = self.settings["trainer.devices"]
        return len(devices) if isinstance(devices, list) else int(devices) if str(devices).isdecimal() else None

    @property
    def log(self) -> Path:
        return self.path.with_name(f"log-{self.seed}.txt")

    @property
    def tested(self) -> bool:
        """At its newest checkpoint. A tested run's checkpoints may have been deleted to make room."""
        return self.tested_at is not None and self.step in (self.tested_at, None)

    @property
    def trained(self) -> bool:
        """Whether `fit` would have nothing to do."""
        if self.step is None:
            return self.tested
        return self.finished or 0 <= self.settings.get("trainer.max_steps", -1) <= self.step

    def _flag(self, name: str) -> str | None:
        """One that is no setting, and that `fit` therefore does not print."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument(f"--{name}", f"--{name.replace('_', '-')}")
        return getattr(parser.parse_known_args(self.arguments)[0], name)

    def look(self) -> None:
        from selftaught.run import branches, checkpoints, settings

        self.tested_at = None
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            result = json.loads(read_text(self.path / "test.json"))
            scored = result.get("scored", {})
            if not (scored.get("changes") or os.path.isabs(scored.get("checkpoint") or "")):  # or it is another test
                self.tested_at, self.inputs = int(result["step"]), scored.get("inputs")
        try:
            if (path := checkpoints.CheckpointFolder(self.path).newest()) is None:
                self.saved = flatten(settings.in_file(self.path) or {}) if self.tested else {}
                return
            checkpoint = checkpoints.load(path)
            self.step = checkpoint["global_step"]
            if (branches.record_of(self.path) or {}).get("step") == self.step:  # the checkpoint is still the parent's
                return
            self.saved = flatten(settings.stored(checkpoint, path) or {})
            stopped = checkpoints.early_stop(checkpoint.get("callbacks", {}).values())
            self.finished = bool(stopped or checkpoint.get(checkpoints.HEADER, {}).get("finished"))
        except UserError as error:
            self.failure = self.failure or str(error)

    def require_unchanged(self) -> None:
        """A run that was trained under other settings must not stand in the table under these."""
        from selftaught.run import branches, directory, settings

        if not (self.saved and self.settings):
            return
        changes = {
            key: pair
            for key, pair in settings.changes(self.saved, self.settings | {"seed_everything": self.seed}).items()
            if not _is_same_input(*pair) and not any(f"{key}.".startswith(f"{free}.") for free in _FREE)
        }
        parent, skipped = self._flag("branch_from"), self._flag("skip_steps")
        if parent and self.step is not None:
            with explained("This comparison's runs branched otherwise", UserError, remedy="Give another --out."):
                branches.Origin(directory.Directory(self.path), parent, skipped)
        elif not parent and (record := branches.record_of(self.path)):
            changes["branch_from"] = record["branch_from"], None
        if changes:
            raise UserError(
                f"{self.path} was trained under other settings:{settings.listing(changes)}\n"
                "Give the settings that it had, or another --out. Nothing was changed."
            )


def _is_same_input(saved: Any, given: Any) -> bool:
    """A path was stored in full. If nothing is there now, the input has moved."""
    if not (isinstance(saved, str) and isinstance(given, str) and os.path.isabs(saved)):
        return False
    given = os.path.abspath(os.path.expanduser(given))
    return saved == given or (not os.path.exists(saved) and os.path.basename(saved) == os.path.basename(given))


def resolve(trials: list[Trial], at_once: int) -> None:
    """Ask `fit` for each one's settings. Without `threads` a run gets one, so that no result depends on --jobs."""

    def ask(alike: list[Trial], folder: Path) -> jobs.Job:
        arguments = ["fit", *alike[0].seeded, f"--run_dir={folder / 'run'}", "--print_config"]
        failure = yield jobs.Command(arguments, folder / "log", folder / "out")
        # A user's module may print as it is imported.
        printed = "".join(read_text(folder / "out").partition("seed_everything:")[1:])
        settings = {} if failure else flatten(yaml.safe_load(printed))
        for trial in alike:
            trial.failure = failure
            trial.settings = {
                key: value for key, value in settings.items() if key not in ("seed_everything", "run_dir")
            }
            if not failure and settings["threads"] is None:
                trial.settings["threads"] = 1
                trial.arguments.append("--threads=1")

    groups = defaultdict(list)
    for trial in trials:
        groups[tuple(trial.arguments)].append(trial)
    with tempfile.TemporaryDirectory() as scratch:
        jobs.run_all((ask(each, Path(scratch, str(place))) for place, each in enumerate(groups.values())), at_once)
