"""A program ready for experiments: its hot loops, and what each choice of factors does to it."""

import math
import os
import shutil
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from selftaught.errors import UserError
from selftaught.unroll import estimates, inputs, processes, ratios
from selftaught.unroll.builder import Builder
from selftaught.unroll.features import observation_of
from selftaught.unroll.loops import HOT, Loop, find_loops
from selftaught.unroll.program_files import Program
from selftaught.unroll.ratios import Verdict
from selftaught.unroll.remarks import Effect
from selftaught.unroll.runs import Runner, WrongRunError
from selftaught.unroll.settings import Settings
from selftaught.unroll.source import FACTORS, MAIN, Position, quoted, read_source
from selftaught.unroll.store import Store, digest_of, host
from selftaught.unroll.toolchain import Toolchain, ToolError

Choice = tuple[int, ...]
"""An action for each tuned loop."""
PENALTY = -math.log(2)
"""A candidate that fails counts as twice as slow."""
CONFIRMING = 5
"""A winner is remeasured with this many times the pairs."""


class NoLoopsError(UserError):
    """The program has nothing to tune."""


class Build(NamedTuple):
    code: str | None
    """Equal for equal machine code. None if the choice does not compile."""
    effects: list[Effect]
    """For each tuned loop."""


class Measurement(NamedTuple):
    gain: float
    failure: str | None = None


class Subject:
    """A result depends on the choice alone, never on what was asked before."""

    def __init__(self, program: Program, settings: Settings) -> None:
        self.program, self.settings = program, settings
        self.store = Store(settings.store)
        self.builder = builder = Builder(program, Toolchain(settings))
        self._baseline = builder.link("baseline")
        self._twin = Path(shutil.copy(self._baseline, builder.folder / "twin"))
        sources = [*map(read_source, [program.source, *builder.further]), *map(os.fsencode, builder.flags)]
        sources += [path.read_bytes() for path in builder.headers]
        self.runner = Runner(program, builder.toolchain, self._baseline, inputs.data_files(program, sources))
        linked = [path for path in inputs.linked_files(builder.flags, program.folder) if path not in builder.headers]
        self.files = {"source": [program.source], "further source": builder.further, "header": builder.headers}
        self.files |= {"library": linked, "stdin": [program.stdin] if program.stdin else [], "data": self.runner.read}
        self.inputs = inputs.digests(program, builder.flags, self.files)
        """A digest of each thing that the user gave it, by name."""
        self.hot_loops = find_loops(builder, self.runner)
        # The counts betray a change of input that neither the arguments nor the outputs show.
        self._work = digest_of(self.runner.inputs, [(each.entries, each.features["trips"]) for each in self.hot_loops])
        self._linked = digest_of(self._baseline)
        # Only where there are any, so that other programs keep the keys under which their results are stored.
        if beside := [*self.runner.others, *(path for path in linked if path.suffix in (".so", ".dylib"))]:
            self._work = digest_of(self._work, beside)
        self.loops = [loop for loop in self.hot_loops if not loop.skipped][: settings.max_loops]
        """Those that are tuned."""
        if not self.loops:
            raise NoLoopsError(self._why_none())
        target = {"aarch64": settings.machine == "aarch64", "modelled": settings.modelled}
        target["other_machine"] = settings.machine not in ("x86_64", "aarch64")
        self.observations = np.stack([observation_of(loop.features | target) for loop in self.loops])
        self.untouched: Choice = (0,) * len(self.loops)
        self._builds = {self.untouched: Build(builder.baseline.code, self._of_loops(builder.baseline.effects))}
        self._measurements = {None: Measurement(PENALTY, "does not compile"), builder.baseline.code: Measurement(0.0)}

    def changed(self) -> list[str]:
        """The names of the inputs that are no longer as they were."""
        now = inputs.digests(self.program, self.builder.flags, self.files)
        return [name for name, digest in self.inputs.items() if now[name] != digest]

    def _remember(self, kind: str, key: list[Any], work: Callable[[], Any]) -> Any:
        return self.store.remember(kind, digest_of(self.builder.rest, *key), self.program.name, work)

    def _why_none(self) -> str:
        message = f"{self.program.source} has no loop to tune"
        if self.hot_loops:
            return message + ":" + "".join(f"\n  {self.place(loop)} {loop.skipped}" for loop in self.hot_loops)
        return (
            f"{message}: after optimisation, none runs {HOT:.0%} of its instructions. Loops in further sources, and in "
            f"processes that end by _exit, do not count. {self.runner.complaint}"
        ).rstrip()

    def place(self, loop: Loop) -> str:
        file = self.program.source if loop.start.file == MAIN else loop.start.file
        return f"{os.path.basename(file)}:{loop.start.line}:{loop.start.column}"

    def _factors(self, choice: Choice) -> dict[Position, int]:
        return {loop.start: FACTORS[action] for loop, action in zip(self.loops, choice, strict=True) if action}

    def _of_loops(self, effects: dict[Position, Effect]) -> list[Effect]:
        return [effects.get(loop.start, Effect()) for loop in self.loops]

    def text(self, choice: Choice) -> bytes:
        """For experiments, in which the compiler's remarks must keep their positions."""
        return self.builder.source.with_pragmas(self._factors(choice), numbered=True)

    def written(self, choice: Choice, numbered: bool = False) -> bytes:
        """For the user."""
        text = self.builder.source.with_pragmas(self._factors(choice), numbered)
        return text.replace(quoted(MAIN), quoted(self.builder.name))

    def build(self, choice: Choice) -> Build:
        def compile_it() -> tuple[str | None, list[Any]]:
            try:
                code, effects = self.builder.compile(self.text(choice))
            except ToolError:
                return None, []
            return code, [(loop.start, effects[loop.start]) for loop in self.hot_loops if loop.start in effects]

        if choice not in self._builds:
            key = [self.builder.text, [loop.start for loop in self.hot_loops], sorted(self._factors(choice).items())]
            code, effects = self._remember("build", key, compile_it)
            self._builds[choice] = Build(code, self._of_loops({Position(*at): Effect(*each) for at, each in effects}))
        return self._builds[choice]

    @property
    def _protocol(self) -> list[Any]:
        settings = self.settings
        how = [self.builder.text, settings.cpu] if settings.modelled else [settings.pairs, settings.runner]
        return [self._linked, self._work, host(), *how]

    def measure(self, choice: Choice) -> Measurement:
        """The same code as the baseline's gains exactly nothing, and is not run."""
        if (code := self.build(choice).code) not in self._measurements:
            kind = "estimate" if self.settings.modelled else "times"
            result = self._remember(kind, [code, *self._protocol], lambda: self._try(self.text(choice)))
            if isinstance(result, str):
                self._measurements[code] = Measurement(PENALTY, result)
            else:
                gain = self._modelled(result) if self.settings.modelled else np.median(ratios.gains_of(result))
                self._measurements[code] = Measurement(float(gain))
        return self._measurements[code]

    def reward(self, choice: Choice) -> float:
        gain, failure = self.measure(choice)
        return gain if failure or (gain and abs(gain) > self.noise_floor) else 0.0

    def _try(self, text: bytes) -> Any:
        """Raw times, or an estimate, or how the candidate failed twice: once may be a busy host or a lost link."""
        for _ in range(2):
            try:
                candidate = self._executable(text, "candidate")
                if self.settings.modelled:
                    return estimates.estimate(self.builder, text, self._modelled_loops)
                return self.runner.interleave([self._baseline, candidate], self.settings.pairs)
            except WrongRunError as error:
                failure = str(error)
                self.runner.require_steady(self._baseline)  # output that follows the clock is no candidate's fault
        return failure

    def _executable(self, text: bytes, name: str) -> Path:
        """Built, and run once to check it unless a timing will."""
        self.builder.compile(text)
        executable = self.builder.link(name)
        if self.settings.modelled:
            with processes.alone():
                self.runner.checked(executable)
        return executable

    @property
    def _modelled_loops(self) -> list[Loop]:
        return [loop for loop in self.hot_loops if not loop.skipped]

    @cached_property
    def _baseline_estimate(self) -> estimates.Estimate:
        def work() -> estimates.Estimate:
            return estimates.estimate(self.builder, self.text(self.untouched), self._modelled_loops)

        return estimates.Estimate(*self._remember("estimate", self._protocol, work))

    def _modelled(self, stored: Sequence[Any]) -> float:
        baseline, candidate = self._baseline_estimate, estimates.Estimate(*stored)
        share = min(1.0, sum(loop.share for loop in self._modelled_loops))
        growth = max(0, candidate.text_bytes - baseline.text_bytes) / 1024
        return -math.log(1 - share + share * candidate.cycles / baseline.cycles) - self.settings.size_penalty * growth

    @cached_property
    def noise_floor(self) -> float:
        """Of one measurement, from timing the baseline against a copy of itself."""
        if self.settings.modelled:
            return 0.0

        def work() -> list[list[float]]:
            try:
                return self.runner.interleave([self._baseline, self._twin], 3 * self.settings.pairs)
            except WrongRunError as error:
                raise self.runner.unsteady(error) from None

        return ratios.noise_floor(ratios.gains_of(self._remember("noise", self._protocol, work)), self.settings.pairs)

    def confirm(self, choices: Sequence[Choice], numbered: bool = True, times: int = CONFIRMING) -> list[Verdict]:
        """Build and time afresh, all in the same rounds. Raises `WrongRunError` if a candidate misbehaves."""
        distinct = {code: choice for choice in choices if (code := self.build(choice).code)}
        distinct.pop(self.builder.baseline.code, None)
        verdicts = {None: Verdict(PENALTY, PENALTY, PENALTY), self.builder.baseline.code: Verdict(0.0, 0.0, 0.0)}
        try:
            built = [
                self._executable(self.written(each, numbered), f"final-{n}") for n, each in enumerate(distinct.values())
            ]
            if self.settings.modelled:
                verdicts |= {code: Verdict(*[self.measure(choice).gain] * 3) for code, choice in distinct.items()}
            elif built:
                rounds = self.runner.interleave([self._baseline, self._twin, *built], times * self.settings.pairs)
                for column, code in enumerate(distinct, start=2):
                    verdicts[code] = ratios.verdict_of(ratios.gains_of(rounds, column), ratios.gains_of(rounds))
        except WrongRunError:
            self.runner.require_steady(self._baseline)
            raise
        return [verdicts[self.build(choice).code] for choice in choices]


_alive: "weakref.WeakValueDictionary[Any, Subject]" = weakref.WeakValueDictionary()


def subject_of(program: Program, settings: Settings) -> Subject:
    """Environments that exist at the same time share one."""
    key = program, settings, os.getpid()
    if (subject := _alive.get(key)) is None or subject.changed():
        subject = _alive[key] = Subject(program, settings)
    return subject
